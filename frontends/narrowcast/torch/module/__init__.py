"""The layers."""

from narrowcast.torch.module.fp8_padding import Fp8Padding
from narrowcast.torch.module.fp8_unpadding import Fp8Unpadding
from narrowcast.torch.module.grouped_linear import GroupedLinear
from narrowcast.torch.module.grouped_mlp import GroupedMLP
from narrowcast.torch.module.layernorm import LayerNorm
from narrowcast.torch.module.layernorm_linear import LayerNormLinear
from narrowcast.torch.module.layernorm_mlp import LayerNormMLP
from narrowcast.torch.module.linear import Linear
from narrowcast.torch.module.rmsnorm import RMSNorm

__all__ = [
    "Fp8Padding",
    "Fp8Unpadding",
    "GroupedLinear",
    "GroupedMLP",
    "LayerNorm",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "RMSNorm",
]
