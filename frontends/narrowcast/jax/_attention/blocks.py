"""One block of queries and keys, forward and backward, on cuDNN or in plain arithmetic."""

import inspect
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap

from narrowcast.jax._attention.arithmetic import ARITHMETIC, dropping
from narrowcast.jax._attention.cudnn import padded
from narrowcast.jax._context_parallel import Context
from narrowcast_core.attention import blocks
from narrowcast_core.attention.blocks import Partial
from narrowcast_core.attention.call import Call
from narrowcast_core.attention.operands import Operands
from narrowcast_core.attention.visibility import crossed, visible
from narrowcast_core.host import Array, Arrays


def _cudnn() -> Any:
    """JAX's public function rounds the log-sum-exp to 16 bits, and cannot be given another."""
    from jax._src.cudnn import fused_attention_stablehlo

    return fused_attention_stablehlo


_BACKWARD = (
    *("scale", "seed", "dropout_rate", "variadic_args", "mask_type", "layout"),
    *("sliding_window_length", "is_training", "return_residual", "res", "grad_output"),
)


def has_backward() -> bool:
    try:
        rule = _cudnn()._dot_product_attention_bwd_rule
    except (ImportError, AttributeError):
        return False
    return tuple(inspect.signature(rule).parameters) == _BACKWARD


def cudnn_obstacle(place: Context, call: Call, x: Operands) -> str:
    if call.bias_array:
        return "under context parallelism it takes no bias"
    for a in x.query, x.key:
        if (total := place.total(a.shape[1])) % (4 * place.group.size):
            return f"under context parallelism {total} tokens would give it blocks of odd length"
    return "" if has_backward() else f"JAX {jax.__version__} has no backward pass for a block"


def _seen(call: Call, x: Operands) -> Array:
    seen = visible(call, *crossed(x), x.hidden)
    return jnp.broadcast_to(seen, (*seen.shape[:2], x.query.shape[1], x.key.shape[1]))


def _mask_type(mask: str) -> Any:
    return _cudnn().MaskType["CAUSAL" if mask == "causal" else "NO_MASK"]


def attend(kernel: str, call: Call, mask: str, x: Operands, rng: Array) -> tuple[Partial, Array]:
    if kernel != "cudnn":
        return blocks.attend(ARITHMETIC, call, x, dropping(call, rng))

    def fused(operands: Arrays, seen: Array) -> Any:
        how = {"scale": call.scale, "mask_type": _mask_type(mask), "return_residual": True}
        return _cudnn().dot_product_attention(*operands, mask=seen, **how)

    operands = padded(call, x.query, x.key, x.value)
    seen, blind = None, jnp.zeros((1, 1, 1), bool)
    if mask == "dense":  # The result of a row that sees nothing is undefined, so it sees all.
        seen = _seen(call, x)
        blind = ~seen.any(3)
        seen |= blind[..., None]
    # As for a whole call, JAX's own batching rule cannot be trusted.
    out, lse = sequential_vmap(fused)(operands, seen)
    blind, lse = blind.swapaxes(1, 2), lse.swapaxes(1, 2)
    out = jnp.where(blind[..., None], 0, out[..., : call.value_size])
    return Partial(out, jnp.where(blind, -jnp.inf, lse)), None


def gradients(
    kernel: str, call: Call, mask: str, x: Operands, rng: Array, merged: Partial, grad: Array
) -> Arrays:
    """Of the query, the key, the value and any bias, as `blocks.gradients` gives them."""
    if kernel != "cudnn":
        return blocks.gradients(ARITHMETIC, call, x, merged, grad, dropping(call, rng))

    def fused(operands: Arrays, seen: Array, lse: Array) -> Any:
        cudnn, unused, (q, k, v, out, grad) = _cudnn(), jnp.zeros(0, call.dtype), operands
        bias = unused if seen is None else cudnn.combine_bias_and_mask(None, seen, q.dtype)
        return cudnn._dot_product_attention_bwd_rule(
            scale=call.scale,
            seed=0,
            dropout_rate=0.0,
            variadic_args=(seen is not None, False),
            mask_type=_mask_type(mask),
            layout=cudnn.AttentionLayout.BTNH.value,
            sliding_window_length=None,
            is_training=True,
            return_residual=False,
            res=(q, k, v, bias, *[unused] * 6, lse, out),
            grad_output=grad,
        )[:3]

    operands = padded(call, x.query, x.key, x.value, merged.out, grad)
    lse = jnp.where(merged.lse == -jnp.inf, 0, merged.lse).swapaxes(1, 2)
    found = sequential_vmap(fused)(operands, _seen(call, x) if mask == "dense" else None, lse)
    return *(d[..., : a.shape[3]] for d, a in zip(found, x[:3], strict=True)), None
