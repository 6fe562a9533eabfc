"""Transformer Engine's path to these names."""

from narrowcast.torch.tensor import Float8CurrentScalingQuantizer, Float8Quantizer, Float8Tensor

__all__ = ["Float8CurrentScalingQuantizer", "Float8Quantizer", "Float8Tensor"]
