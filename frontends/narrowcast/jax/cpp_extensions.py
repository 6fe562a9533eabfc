"""Scripts import this module of Transformer Engine's. Here the ops need no compiled extension.

It also stands for the package `transformer_engine_jax`, which they ask about the GPU.
"""

from narrowcast.jax.dense import CollectiveOp, CollectiveOpSet, noop_collective_op_set
from narrowcast.jax.quantize import get_device_compute_capability

__all__ = [
    "CollectiveOp",
    "CollectiveOpSet",
    "get_device_compute_capability",
    "noop_collective_op_set",
]
