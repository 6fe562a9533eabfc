"""Transformer Engine's path to these names."""

from narrowcast.torch.tensor import NVFP4Quantizer, NVFP4Tensor

__all__ = ["NVFP4Quantizer", "NVFP4Tensor"]
