"""Flax Linen modules, with the interface of `transformer_engine.jax.flax`."""

from narrowcast.jax.flax._dense import DenseGeneral

__all__ = ["DenseGeneral"]
