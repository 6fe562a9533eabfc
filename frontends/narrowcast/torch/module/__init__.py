"""The layers."""

from narrowcast.torch.module.linear import Linear

__all__ = ["Linear"]
