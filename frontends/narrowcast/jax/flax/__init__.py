"""Flax Linen modules, with the interface of `transformer_engine.jax.flax`."""

from narrowcast.jax.flax.module import DenseGeneral, make_dot_general_cls, make_einsum_cls

__all__ = ["DenseGeneral", "make_dot_general_cls", "make_einsum_cls"]
