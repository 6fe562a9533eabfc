"""Quantized layers for JAX, with the interface of `transformer_engine.jax`."""

from narrowcast._extras import require

require("jax", "jax", "flax", "optax")

from narrowcast.jax import (
    activation,
    attention,
    cpp_extensions,
    cross_entropy,
    dense,
    flax,
    grouped_mlp,
    layernorm,
    layernorm_dense,
    layernorm_mlp,
    nnx,
    permutation,
    quantize,
    rope,
    router,
    sharding,
)
from narrowcast.jax._autocast import autocast, fp8_autocast
from narrowcast.jax._grad import grad, value_and_grad
from narrowcast.jax._inspect import Advisor, Inspector
from narrowcast.jax._optimizer import with_master_weights
from narrowcast.jax._residuals import SAVED_NAMES
from narrowcast.jax._restore import restore
from narrowcast.jax._state import COLLECTION as NVTE_FP8_COLLECTION_NAME
from narrowcast.jax._state import next_state, shared, update_collections
from narrowcast.jax._weights import leaf_shardings, quantize_kernel
from narrowcast.jax.sharding import MeshResource

__all__ = [
    "NVTE_FP8_COLLECTION_NAME",
    "SAVED_NAMES",
    "Advisor",
    "Inspector",
    "MeshResource",
    "activation",
    "attention",
    "autocast",
    "cpp_extensions",
    "cross_entropy",
    "dense",
    "flax",
    "fp8_autocast",
    "grad",
    "grouped_mlp",
    "layernorm",
    "layernorm_dense",
    "layernorm_mlp",
    "leaf_shardings",
    "next_state",
    "nnx",
    "permutation",
    "quantize",
    "quantize_kernel",
    "restore",
    "rope",
    "router",
    "sharding",
    "shared",
    "update_collections",
    "value_and_grad",
    "with_master_weights",
]
