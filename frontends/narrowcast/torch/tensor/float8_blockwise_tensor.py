"""Transformer Engine's path to these names."""

from narrowcast.torch.tensor import Float8BlockQuantizer, Float8BlockwiseQTensor

__all__ = ["Float8BlockQuantizer", "Float8BlockwiseQTensor"]
