"""Attention and the transformer block, as Linen modules."""

from flax import linen as nn

from narrowcast.jax._layers import attention, multi_head, relative_bias, transformer
from narrowcast.jax._layers.cache import Cache
from narrowcast.jax._layers.transformer import TransformerLayerType
from narrowcast.jax.flax._base import Module

__all__ = [
    "DotProductAttention",
    "MultiHeadAttention",
    "RelativePositionBiases",
    "TransformerLayer",
    "TransformerLayerType",
]


class DotProductAttention(Module, attention.DotProductAttention):
    pass


class MultiHeadAttention(Module, multi_head.MultiHeadAttention):
    @nn.nowrap
    def _made_for(self) -> str | None:
        if self.has_variable("params", "qkv"):
            return "self"
        return "cross" if self._packs_qkv() and self.has_variable("params", "query") else None

    @nn.nowrap
    def _load_cache(self) -> Cache | None:
        if not self.is_mutable_collection("cache"):
            raise ValueError("decode=True writes to the KV cache; pass mutable=['cache'] to apply")
        if not self.has_variable("cache", "cache_index"):
            return None
        return Cache(*(self.get_variable("cache", name) for name in Cache._fields))

    @nn.nowrap
    def _store_cache(self, cache: Cache) -> None:
        for name, value in cache._asdict().items():
            self.put_variable("cache", name, value)


class RelativePositionBiases(Module, relative_bias.RelativePositionBiases):
    pass


class TransformerLayer(Module, transformer.TransformerLayer):
    pass
