"""Tells the frameworks' arrays apart, without loading either."""

import sys

_CLASSES = ("torch", "Tensor"), ("jax", "Array")


def framework_of(x: object) -> str | None:
    """The name of the one whose array `x` is, if any."""
    kinds = ((name, getattr(sys.modules.get(name), kind, ())) for name, kind in _CLASSES)
    return next((name for name, kind in kinds if isinstance(x, kind)), None)
