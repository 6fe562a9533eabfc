"""Transformer Engine's path to these names."""

from narrowcast.torch.tensor import Float8Tensor

__all__ = ["Float8Tensor"]
