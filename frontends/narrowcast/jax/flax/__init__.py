"""Flax Linen modules, with the interface of `transformer_engine.jax.flax`.

`dtype` is the parameters'; a result takes its input's. Products are quantized inside `autocast`.
"""

from narrowcast.jax._logical import extend_logical_axis_rules
from narrowcast.jax.flax._weights import quantize_params
from narrowcast.jax.flax.module import (
    DenseGeneral,
    LayerNorm,
    LayerNormDenseGeneral,
    LayerNormMLP,
    make_dot_general_cls,
    make_einsum_cls,
)
from narrowcast.jax.flax.moe import MoE
from narrowcast.jax.flax.transformer import (
    DotProductAttention,
    MultiHeadAttention,
    RelativePositionBiases,
    TransformerLayer,
    TransformerLayerType,
)

__all__ = [
    "DenseGeneral",
    "DotProductAttention",
    "LayerNorm",
    "LayerNormDenseGeneral",
    "LayerNormMLP",
    "MoE",
    "MultiHeadAttention",
    "RelativePositionBiases",
    "TransformerLayer",
    "TransformerLayerType",
    "extend_logical_axis_rules",
    "make_dot_general_cls",
    "make_einsum_cls",
    "quantize_params",
]
