"""The counterparts of the Linen modules."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from flax import nnx

from narrowcast.jax._layers import (
    attention,
    dense,
    mlp,
    multi_head,
    norm,
    relative_bias,
    shards,
    transformer,
)
from narrowcast.jax._layers.base import as_tuple
from narrowcast.jax._layers.cache import Cache
from narrowcast.jax.nnx._base import Module
from narrowcast_core.checks import check_size


class DenseGeneral(Module, dense.DenseGeneral):
    """`in_features` has the size of each axis that is summed."""

    def __init__(self, in_features: int | Sequence[int], *arguments: Any, **options: Any) -> None:
        widths = tuple(check_size("in_features", size) for size in as_tuple(in_features))
        self._build(widths, *arguments, **options)


class _OneInput(Module):
    def __init__(self, in_features: int, *arguments: Any, **options: Any) -> None:
        self._build((check_size("in_features", in_features),), *arguments, **options)


class _Sized(Module):
    """Its options give all its sizes."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._build((), *arguments, **options)


class LayerNorm(_OneInput, norm.LayerNorm):
    pass


class LayerNormDenseGeneral(_OneInput, norm.LayerNormDenseGeneral):
    pass


class LayerNormMLP(_OneInput, mlp.LayerNormMLP):
    pass


class DotProductAttention(_Sized, attention.DotProductAttention):
    pass


class RelativePositionBiases(_Sized, relative_bias.RelativePositionBiases):
    pass


class MultiHeadAttention(Module, multi_head.MultiHeadAttention):
    """It is cross attention only if given `in_kv_features`, the width of `inputs_kv`."""

    def __init__(
        self, in_features: int, *arguments: Any, in_kv_features: int | None = None, **options: Any
    ) -> None:
        if in_kv_features is not None:
            check_size("in_kv_features", in_kv_features)
        self._build((check_size("in_features", in_features), in_kv_features), *arguments, **options)
        self.in_kv_features = in_kv_features

    @classmethod
    def _with_widths(cls, widths: tuple[Any, ...], **options: Any) -> Module:
        return cls(widths[0], in_kv_features=widths[1], **options)

    def _made_for(self) -> str:
        return "self" if self.in_kv_features is None else "cross"

    def init_cache(self, input_shape: Sequence[int], dtype: Any = None) -> None:
        """An empty KV cache for as many tokens as such an input has.

        Its dtype is by default that of the computation, if one was given; else float32.
        """
        if len(input_shape) != 3:
            raise ValueError(f"input_shape must be [batch, sequence, hidden]; got {input_shape}")
        heads, order = shards.of_heads(self._heads()), -1 if self.transpose_batch_sequence else 1
        shape = *input_shape[:2][::order], heads.groups, heads.size
        dtype = next(x for x in (dtype, self.dtype, jnp.float32) if x is not None)
        for name, value in Cache.empty(shape, dtype)._asdict().items():
            setattr(self, name, nnx.Cache(value))

    def _load_cache(self) -> Cache:
        if not hasattr(self, "cache_index"):
            raise ValueError("decode=True needs a KV cache; call init_cache(input_shape) first")
        return Cache(*(getattr(self, name)[...] for name in Cache._fields))

    def _store_cache(self, cache: Cache) -> None:
        for name, value in cache._asdict().items():
            getattr(self, name).set_value(value)


class TransformerLayer(Module, transformer.TransformerLayer):
    """`encoded_features` is the width of a decoder's `encoded`; by default, `hidden_size`."""

    def __init__(
        self, *arguments: Any, encoded_features: int | None = None, **options: Any
    ) -> None:
        if encoded_features is not None:
            check_size("encoded_features", encoded_features)
        self._build((encoded_features,), *arguments, **options)

    def init_cache(self, input_shape: Sequence[int], dtype: Any = None) -> None:
        """Self attention's `init_cache`."""
        getattr(self, self._attention_name).init_cache(input_shape, dtype)
