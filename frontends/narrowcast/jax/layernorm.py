"""LayerNorm and RMSNorm on their own. XLA fuses and differentiates them."""

import jax
import jax.numpy as jnp

from narrowcast.jax import _partition
from narrowcast.jax._host import HOST
from narrowcast.jax._operands import as_floats, check_norm
from narrowcast_core.host import Array
from narrowcast_core.ops.prologue import widen

__all__ = ["layernorm"]


def layernorm(
    x: Array,
    gamma: Array,
    beta: Array,
    norm_type: str | None,
    zero_centered_gamma: bool = False,
    epsilon: float = 1e-6,
) -> Array:
    """The norm over the last axis, computed in fp32, in the dtype of `x`.

    Args:
        gamma, beta: the gain and the shift. Either may be None; for RMSNorm, `beta` must be.
        norm_type: "layernorm", "rmsnorm", or None to return `x`.
        zero_centered_gamma: adds 1 to `gamma`.
    """
    x, gamma, beta = as_floats(x=x, gamma=gamma, beta=beta)
    norm = check_norm(x, gamma, beta, norm_type, zero_centered_gamma, epsilon)
    if norm is None:
        return x

    @jax.checkpoint  # Backward would otherwise hold fp32 copies.
    def compute(*operands: Array) -> Array:
        v, gain, shift = widen(HOST, operands)
        return jnp.astype(norm.value(v, norm.statistics(HOST, v), gain, shift), x.dtype)

    return _partition.keeping_split(compute, x, gamma, beta)
