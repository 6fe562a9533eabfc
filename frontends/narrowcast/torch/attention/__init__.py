"""Attention."""

from narrowcast.torch.attention.dot_product_attention import DotProductAttention
from narrowcast.torch.attention.inference import CacheFullError, InferenceParams
from narrowcast.torch.attention.multi_head_attention import MultiheadAttention
from narrowcast.torch.attention.rope import RotaryPositionEmbedding
from narrowcast_backends.attention import last_choice

__all__ = [
    "CacheFullError",
    "DotProductAttention",
    "InferenceParams",
    "MultiheadAttention",
    "RotaryPositionEmbedding",
    "last_choice",
]
