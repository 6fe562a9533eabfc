"""The attention core, and the helpers for its context parallelism."""

from narrowcast.torch.attention.dot_product_attention.dot_product_attention import (
    DotProductAttention,
)

__all__ = ["DotProductAttention"]
