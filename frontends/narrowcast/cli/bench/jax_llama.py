"""A linear layer, a Llama block and its MLP, in stock Flax and in narrowcast's layers.

The stock ones take Flax's `dot_general_cls`, which is how they run its FP8.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

import narrowcast.jax as te
from narrowcast.cli.bench.workload import EPSILON, Block
from narrowcast.jax._host import default_device, describe

_SWIGLU = "silu", "linear"


def stock_linear(outputs: int, dtype: str, dot_general_cls: Any = None) -> nn.Module:
    return nn.Dense(
        outputs, use_bias=False, dtype=dtype, param_dtype=dtype, dot_general_cls=dot_general_cls
    )


def _rotate(x: jax.Array) -> jax.Array:
    length, size = x.shape[1], x.shape[3]
    turns = np.tile(10000.0 ** -(np.arange(0, size, 2) / size), 2)
    angles = np.arange(length)[:, None, None] * turns
    cos, sin = (jnp.asarray(table(angles), x.dtype) for table in (np.cos, np.sin))
    first, second = jnp.split(x, 2, -1)
    return x * cos + jnp.concatenate([-second, first], -1) * sin


class _Stock(nn.Module):
    block: Block
    dtype: str
    dot_general_cls: Any = None

    @nn.nowrap
    def dense(self, x: jax.Array, outputs: int) -> Any:
        return stock_linear(outputs, self.dtype, self.dot_general_cls)(x)

    @nn.nowrap
    def norm(self, x: jax.Array) -> Any:
        return nn.RMSNorm(EPSILON, dtype=self.dtype, param_dtype=self.dtype)(x)


class StockMLP(_Stock):
    @nn.compact
    def __call__(self, x: jax.Array) -> Any:
        normed = self.norm(x)
        gate, up = (self.dense(normed, self.block.inner) for _ in range(2))
        return self.dense(nn.silu(gate) * up, self.block.hidden)


class StockBlock(_Stock):
    @nn.compact
    def __call__(self, x: jax.Array) -> Any:
        block, normed = self.block, self.norm(x)
        size = block.hidden // block.heads
        q, k, v = (
            self.dense(normed, heads * size).reshape(*x.shape[:2], heads, size)
            for heads in (block.heads, block.groups, block.groups)
        )
        attend = functools.partial(jax.nn.dot_product_attention, is_causal=True)
        # Unless it is told to, JAX does not use cuDNN, and writes out every logit.
        cudnn = describe(default_device()).arch.startswith("sm") and self.dtype != "float32"
        attended = attend(_rotate(q), _rotate(k), v, implementation="cudnn" if cudnn else None)
        x = x + self.dense(attended.reshape(x.shape), block.hidden)
        return x + StockMLP(block, self.dtype, self.dot_general_cls)(x)


def fused_mlp(block: Block, dtype: str) -> nn.Module:
    return te.flax.LayerNormMLP(
        block.inner, layernorm_type="rmsnorm", epsilon=EPSILON, activations=_SWIGLU, dtype=dtype
    )


def fused_block(block: Block, dtype: str) -> nn.Module:
    return te.flax.TransformerLayer(
        block.hidden,
        block.inner,
        block.heads,
        block.groups,
        layernorm_type="rmsnorm",
        layernorm_epsilon=EPSILON,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        mlp_activations=_SWIGLU,
        enable_relative_embedding=False,
        enable_rotary_pos_emb=True,
        rotary_pos_emb_group_method="alternate",
        scale_attn_logits=True,
        scaled_query_init=False,
        dtype=dtype,
    )
