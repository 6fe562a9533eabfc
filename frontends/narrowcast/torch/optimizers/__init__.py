"""Optimizers that keep master weights, and rewrite quantized weights as they update them."""

from narrowcast.torch.optimizers.fused_adam import FusedAdam
from narrowcast.torch.optimizers.fused_sgd import FusedSGD
from narrowcast.torch.optimizers.multi_tensor_apply import (
    MultiTensorApply,
    multi_tensor_applier,
    multi_tensor_l2norm,
    multi_tensor_scale,
    multi_tensor_scale_tensor,
)

__all__ = [
    "FusedAdam",
    "FusedSGD",
    "MultiTensorApply",
    "multi_tensor_applier",
    "multi_tensor_l2norm",
    "multi_tensor_scale",
    "multi_tensor_scale_tensor",
]
