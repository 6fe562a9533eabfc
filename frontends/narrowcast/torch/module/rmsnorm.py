"""RMSNorm on its own."""

from narrowcast.torch.module._norm import NormModule

__all__ = ["RMSNorm"]


class RMSNorm(NormModule):
    """`x / sqrt(mean(x**2) + eps) * weight`. The arguments are those of `LayerNorm`."""

    _KIND = "rmsnorm"
