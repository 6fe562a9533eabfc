"""Transformer Engine's path to these names."""

from narrowcast.torch.tensor import MXFP8Quantizer, MXFP8Tensor

__all__ = ["MXFP8Quantizer", "MXFP8Tensor"]
