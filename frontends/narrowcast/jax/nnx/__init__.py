"""Flax NNX modules."""

from narrowcast.jax._state import Scaling
from narrowcast.jax.nnx._linear import Linear
from narrowcast.jax.nnx._products import make_dot_general_cls, make_einsum_cls

__all__ = ["Linear", "Scaling", "make_dot_general_cls", "make_einsum_cls"]
