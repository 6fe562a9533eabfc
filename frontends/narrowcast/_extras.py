"""Optional dependencies."""

import importlib.util


def installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def require(extra: str, *modules: str) -> None:
    for module in modules:
        if not installed(module):
            message = f"{module} is not installed; install narrowcast[{extra}] to get it"
            raise ModuleNotFoundError(message, name=module)
