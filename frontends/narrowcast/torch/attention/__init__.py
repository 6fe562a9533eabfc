"""Attention."""

from narrowcast.torch.attention.rope import RotaryPositionEmbedding

__all__ = ["RotaryPositionEmbedding"]
