"""Quantized tensors, and the quantizers that make them."""

from narrowcast.torch.tensor import _pickling  # noqa: F401 (it tells `torch.load` of its function)
from narrowcast.torch.tensor._dispatch import RoundedUpdateWarning
from narrowcast.torch.tensor._kinds import (
    DType,
    Float8BlockwiseQTensor,
    Float8Tensor,
    MXFP8Tensor,
    NVFP4Tensor,
)
from narrowcast.torch.tensor._quantizers import (
    Float8BlockQuantizer,
    Float8CurrentScalingQuantizer,
    Float8Quantizer,
    MXFP8Quantizer,
    NVFP4Quantizer,
    Quantizer,
)
from narrowcast.torch.tensor._tensor import QuantizedTensor

# Transformer Engine has a lighter base for each class, which scripts test for with `isinstance`.
QuantizedTensorStorage = QuantizedTensor
Float8TensorStorage = Float8Tensor
Float8BlockwiseQTensorStorage = Float8BlockwiseQTensor
MXFP8TensorStorage = MXFP8Tensor
NVFP4TensorStorage = NVFP4Tensor

__all__ = [
    "DType",
    "Float8BlockQuantizer",
    "Float8BlockwiseQTensor",
    "Float8BlockwiseQTensorStorage",
    "Float8CurrentScalingQuantizer",
    "Float8Quantizer",
    "Float8Tensor",
    "Float8TensorStorage",
    "MXFP8Quantizer",
    "MXFP8Tensor",
    "MXFP8TensorStorage",
    "NVFP4Quantizer",
    "NVFP4Tensor",
    "NVFP4TensorStorage",
    "QuantizedTensor",
    "QuantizedTensorStorage",
    "Quantizer",
    "RoundedUpdateWarning",
]
