"""Quantized layers for PyTorch, with the interface of `transformer_engine.pytorch`."""

from narrowcast._extras import require

require("torch", "torch")

from narrowcast.torch import attention, export, fp8, module, quantization, transformer
from narrowcast.torch._convert import convert
from narrowcast.torch.attention import (
    DotProductAttention,
    InferenceParams,
    MultiheadAttention,
    RotaryPositionEmbedding,
)
from narrowcast.torch.module import LayerNorm, LayerNormLinear, LayerNormMLP, Linear, RMSNorm
from narrowcast.torch.quantization import (
    autocast,
    fp8_autocast,
    get_default_recipe,
    get_device_compute_capability,
    is_bf16_available,
    is_fp8_available,
    is_fp8_block_scaling_available,
    is_mxfp8_available,
    is_nvfp4_available,
)
from narrowcast.torch.transformer import TransformerLayer

__all__ = [
    "DotProductAttention",
    "InferenceParams",
    "LayerNorm",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "MultiheadAttention",
    "RMSNorm",
    "RotaryPositionEmbedding",
    "TransformerLayer",
    "attention",
    "autocast",
    "convert",
    "export",
    "fp8",
    "fp8_autocast",
    "get_default_recipe",
    "get_device_compute_capability",
    "is_bf16_available",
    "is_fp8_available",
    "is_fp8_block_scaling_available",
    "is_mxfp8_available",
    "is_nvfp4_available",
    "module",
    "quantization",
    "transformer",
]
