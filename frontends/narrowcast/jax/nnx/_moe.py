"""The mixture of experts, as an NNX module."""

from typing import Any

import jax.numpy as jnp
from flax import nnx

from narrowcast.jax._layers import moe
from narrowcast.jax.nnx._base import Module
from narrowcast_core.host import Array


class MoE(Module, moe.MoE):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._build((), *arguments, **options)
        if self.expert_bias:
            self.router_bias = nnx.Variable(jnp.zeros(self.num_experts, jnp.float32))

    def _router_bias(self) -> Array:
        return self.router_bias[...]
