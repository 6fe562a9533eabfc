"""Quantized layers for JAX, with the interface of `transformer_engine.jax`."""

from narrowcast._extras import require

require("jax", "jax", "flax")

from narrowcast.jax import (
    activation,
    attention,
    dense,
    flax,
    layernorm,
    layernorm_dense,
    layernorm_mlp,
    nnx,
    quantize,
    rope,
    sharding,
)
from narrowcast.jax._autocast import autocast, fp8_autocast
from narrowcast.jax._state import COLLECTION as NVTE_FP8_COLLECTION_NAME
from narrowcast.jax._state import next_state, shared, update_collections
from narrowcast.jax.sharding import MeshResource

__all__ = [
    "NVTE_FP8_COLLECTION_NAME",
    "MeshResource",
    "activation",
    "attention",
    "autocast",
    "dense",
    "flax",
    "fp8_autocast",
    "layernorm",
    "layernorm_dense",
    "layernorm_mlp",
    "next_state",
    "nnx",
    "quantize",
    "rope",
    "sharding",
    "shared",
    "update_collections",
]
