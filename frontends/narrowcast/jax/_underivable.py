"""Raises where JAX would differentiate the ops, and get a gradient of zero from them."""

from collections.abc import Callable
from typing import Any, NoReturn

import jax

from narrowcast_core.checks import UnsupportedError


def refusing(message: str) -> Callable[[Any], Any]:
    """An identity function of any pytree, whose derivative raises with `message`."""

    @jax.custom_jvp
    def identity(tree: Any) -> Any:
        return tree

    @identity.defjvp
    def refuse(*_: Any) -> NoReturn:
        raise UnsupportedError(message)

    return identity
