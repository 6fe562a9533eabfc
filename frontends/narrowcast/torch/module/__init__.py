"""The layers."""

from narrowcast.torch.module.layernorm import LayerNorm
from narrowcast.torch.module.layernorm_linear import LayerNormLinear
from narrowcast.torch.module.layernorm_mlp import LayerNormMLP
from narrowcast.torch.module.linear import Linear
from narrowcast.torch.module.rmsnorm import RMSNorm

__all__ = ["LayerNorm", "LayerNormLinear", "LayerNormMLP", "Linear", "RMSNorm"]
