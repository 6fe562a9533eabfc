"""Moves a layer's weights and delayed scales between narrowcast's PyTorch and Flax modules.

The target keeps its dtypes and devices, and stays quantized or plain. Where both sides have the
same Casts, it gets the same codes. Layers that do not match raise, and nothing is changed.
"""

from narrowcast._extras import require

require("torch", "torch")
require("jax", "jax", "flax")

from narrowcast.interop._move import flax_to_torch, torch_to_flax

__all__ = ["flax_to_torch", "torch_to_flax"]
