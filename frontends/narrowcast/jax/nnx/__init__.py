"""Flax NNX modules, quantized inside `autocast`.

Each counterpart of a Linen module takes its input's width, if the options do not give it, then the
same options, and `rngs`. As is usual in NNX, `param_dtype` is the parameters' dtype, and `dtype` is
that of the computation: by default, the input's.
"""

from narrowcast.jax._layers.transformer import TransformerLayerType
from narrowcast.jax._state import Scaling
from narrowcast.jax.nnx._base import name_layers
from narrowcast.jax.nnx._linear import Linear
from narrowcast.jax.nnx._modules import (
    DenseGeneral,
    DotProductAttention,
    LayerNorm,
    LayerNormDenseGeneral,
    LayerNormMLP,
    MultiHeadAttention,
    RelativePositionBiases,
    TransformerLayer,
)
from narrowcast.jax.nnx._moe import MoE
from narrowcast.jax.nnx._products import make_dot_general_cls, make_einsum_cls
from narrowcast.jax.nnx._weights import grad, quantize_params, value_and_grad

__all__ = [
    "DenseGeneral",
    "DotProductAttention",
    "LayerNorm",
    "LayerNormDenseGeneral",
    "LayerNormMLP",
    "Linear",
    "MoE",
    "MultiHeadAttention",
    "RelativePositionBiases",
    "Scaling",
    "TransformerLayer",
    "TransformerLayerType",
    "grad",
    "make_dot_general_cls",
    "make_einsum_cls",
    "name_layers",
    "quantize_params",
    "value_and_grad",
]
