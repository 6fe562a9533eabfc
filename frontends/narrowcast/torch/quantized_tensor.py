"""Transformer Engine's path to these names."""

from narrowcast.torch.tensor import QuantizedTensor, QuantizedTensorStorage, Quantizer

__all__ = ["QuantizedTensor", "QuantizedTensorStorage", "Quantizer"]
