"""Checks of users' arguments. Every message names the value and the way out."""

from collections.abc import Collection
from numbers import Integral


class UnsupportedError(NotImplementedError, ValueError):
    """A request that is well formed, but that this version or this device cannot serve."""


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Compares types too, so that 1 does not pass for True."""
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{name} must be one of {listed}; got {value!r}")


def check_flag(name: str, value: object) -> None:
    check_choice(name, value, (False, True))


def check_integer(name: str, value: object, low: int, high: int) -> int:
    """Returns it as Python's own, since it may be NumPy's."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise ValueError(f"{name} must be an integer from {low} to {high}; got {value!r}")
    return int(value)


def check_size(name: str, value: object) -> int:
    """A count or a length, which is positive and fits 32 bits."""
    return check_integer(name, value, 1, 2**31 - 1)


def check_defaults(owner: str, **arguments: tuple[object, object]) -> None:
    """Refuses arguments that exist only for compatibility, given as `name=(value, default)`."""
    for name, (value, default) in arguments.items():
        if value is not default and (default is None or value != default):
            raise UnsupportedError(
                f"{owner} does not support {name}={value!r}; leave it at {default!r}"
            )
