"""The mixture of experts, as a Linen module."""

import jax.numpy as jnp
from flax import linen as nn

from narrowcast.jax._layers import moe
from narrowcast.jax.flax._base import Module
from narrowcast_core.host import Array

__all__ = ["MoE"]


class MoE(Module, moe.MoE):
    @nn.nowrap
    def _router_bias(self) -> Array:
        if not (self.has_variable("router", "router_bias") or self.is_mutable_collection("router")):
            raise ValueError(
                "expert_bias=True needs the collection 'router': pass all the variables to apply"
            )
        return self.variable(
            "router", "router_bias", jnp.zeros, self.num_experts, jnp.float32
        ).value
