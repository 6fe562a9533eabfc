"""Scripts import this module of Transformer Engine's. Here the ops need no compiled extension.

It also stands for the package `transformer_engine_jax`, which they ask about the GPU.
"""

from narrowcast.jax.quantize import get_device_compute_capability

__all__ = ["get_device_compute_capability"]
