"""The products for stock layers, as NNX modules."""

from typing import Any

from flax import nnx

from narrowcast.jax._layers import products
from narrowcast.jax.nnx._base import Module
from narrowcast_core.plan import Recipe


class _Product(Module, products.Product):
    def __init__(self, *, rngs: nnx.Rngs | None = None) -> None:
        if self._bound.plan.delayed:
            self._add_scaling(self._bound.plan.history.length)
        self._add_rounding(rngs)


class DotGeneral(_Product, products.DotGeneral):
    pass


class Einsum(_Product, products.Einsum):
    pass


def make_dot_general_cls(recipe: Recipe | None, emulate: bool = False) -> type[Any]:
    """A module class whose instances are called like `lax.dot_general`. It ignores `autocast`.

    Give a stock layer an *instance*, as `dot_general=cls()`, so that it holds the delayed state:
    NNX builds a `dot_general_cls` anew in every call. `cls(rngs=rngs)` takes the stream "sr_rng".

    Args:
        recipe: None is MXFP8 where it is native, else current scaling.
        emulate: allows a recipe that is not native on this GPU, which otherwise raises.
    """
    return products.bind(DotGeneral, recipe, emulate)


def make_einsum_cls(recipe: Recipe | None, emulate: bool = False) -> type[Any]:
    """As `make_dot_general_cls`, but called like `jnp.einsum`, with an input and then a weight."""
    return products.bind(Einsum, recipe, emulate)
