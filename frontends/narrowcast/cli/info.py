"""Show the devices, the backend, library versions, and which recipes are native."""

import argparse
import importlib
import importlib.metadata
import platform
from typing import Any

from narrowcast import __version__, capabilities
from narrowcast.cli._output import table
from narrowcast_backends import dispatch
from narrowcast_core.capabilities import ARCHITECTURES, dotted
from narrowcast_core.recipes import RECIPES

_PACKAGES = "torch", "jax", "flax", "triton", "cuda-bindings", "hip-python"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--arch", help="ask about this architecture, such as sm90 or gfx942")


def _versions(dispatcher: dispatch.Dispatcher) -> dict[str, str]:
    found = {"narrowcast": __version__, "python": platform.python_version()}
    for package in _PACKAGES:
        for distribution in importlib.metadata.distributions(name=package):
            found.setdefault(package, distribution.version)
    found |= {name: dotted(version) for name, version in dispatcher.versions.items()}
    if "cuda" in dispatcher.drivers:
        try:
            found["cublasLt"] = dotted(
                importlib.import_module("narrowcast_backends.cuda.cublaslt").version()
            )
        except Exception as error:
            found["cublasLt"] = f"not found ({type(error).__name__})"
    return found


def machine() -> dict[str, Any]:
    dispatcher = dispatch.current()
    gpus = [gpu for driver in dispatcher.drivers.values() for gpu in driver.gpus]
    return {
        "arch": capabilities().arch,
        "backend": dispatcher.name,
        "interpreted": dispatcher.interpreted,
        "devices": [gpu._asdict() for gpu in gpus],
        "versions": _versions(dispatcher),
        "blas_refusals": list(dispatcher.backend.refusals) if dispatcher.backend else [],
        "not_loaded": {
            name: why for name, why in dispatcher.errors.items() if name != dispatcher.name
        },
    }


def describe(report: dict[str, Any]) -> str:
    devices = ", ".join(f"{gpu['name']} ({gpu['arch']})" for gpu in report["devices"])
    rows = [
        ("arch", report["arch"] if report["arch"].isprintable() else repr(report["arch"])),
        ("backend", report["backend"] + ", in Triton's interpreter" * report["interpreted"]),
        ("devices", devices or "no GPU found"),
        ("versions", ", ".join(" ".join(pair) for pair in report["versions"].items())),
        *((name, f"not loaded: {why}") for name, why in report["not_loaded"].items()),
        *(("BLAS refused", note) for note in report["blas_refusals"]),
    ]
    return table(rows)


def run(options: argparse.Namespace) -> dict[str, Any]:
    asked = capabilities(options.arch)
    report = machine() | {"arch": asked.arch}
    if options.arch is not None:  # The backend that would serve it, not this machine's.
        served = dispatch.vendor_of(asked.arch) if asked.arch in ARCHITECTURES else "reference"
        report |= {"backend": served, "interpreted": False}
    recipes = {name: asked.supports(recipe)._asdict() for name, recipe in RECIPES.items()}
    return report | {"recipes": recipes}


def render(report: dict[str, Any]) -> str:
    rows = [
        (name, "native" if entry["native"] else "emulated", entry["reason"])
        for name, entry in report["recipes"].items()
    ]
    return f"{describe(report)}\n\n{table([('recipe', 'runs', 'why'), *rows])}"
