"""The dense layers, the norms, and the products for stock layers, as Linen modules."""

from typing import Any

from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT

from narrowcast.jax._layers import dense, mlp, norm, products
from narrowcast.jax.flax._base import Module
from narrowcast_core.plan import Recipe

__all__ = [
    "DenseGeneral",
    "LayerNorm",
    "LayerNormDenseGeneral",
    "LayerNormMLP",
    "make_dot_general_cls",
    "make_einsum_cls",
]


class DenseGeneral(Module, dense.DenseGeneral):
    pass


class LayerNorm(Module, norm.LayerNorm):
    pass


class LayerNormDenseGeneral(Module, norm.LayerNormDenseGeneral):
    pass


class LayerNormMLP(Module, mlp.LayerNormMLP):
    pass


class DotGeneral(Module, products.DotGeneral):
    _collection = OVERWRITE_WITH_GRADIENT


class Einsum(Module, products.Einsum):
    _collection = OVERWRITE_WITH_GRADIENT


def make_dot_general_cls(recipe: Recipe | None, emulate: bool = False) -> type[Any]:
    """A module class that is called like `lax.dot_general`, for a stock layer's `dot_general_cls`.

    It ignores `autocast`. Delayed state goes in the collection "_overwrite_with_gradient".

    Args:
        recipe: None is MXFP8 where it is native, else current scaling.
        emulate: allows a recipe that is not native on this GPU, which otherwise raises.
    """
    return products.bind(DotGeneral, recipe, emulate)


def make_einsum_cls(recipe: Recipe | None, emulate: bool = False) -> type[Any]:
    """As `make_dot_general_cls`, but called like `jnp.einsum`, with an input and then a weight."""
    return products.bind(Einsum, recipe, emulate)
