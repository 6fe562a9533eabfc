"""One device's queries against one device's keys: the blocks worth computing, and their kernels."""

import inspect
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap

from narrowcast.jax._attention_kernels import ARITHMETIC, dropping, padded_for_cudnn
from narrowcast.jax._context_parallel import Context
from narrowcast_core.attention import blocks, context, plain
from narrowcast_core.attention.blocks import Partial
from narrowcast_core.attention.call import Call
from narrowcast_core.attention.operands import Operands, Tokens
from narrowcast_core.attention.visibility import crossed, visible, visible_blocks
from narrowcast_core.host import Array, Arrays

SIDE = 4096
"""The most tokens along a block that needs a mask of its own, which is then 32 MiB a row."""


class Blocks(NamedTuple):
    """Blocks of one shape, by their first query and first key."""

    rows: Array
    columns: Array
    height: int
    width: int
    mask: str
    """"none", "causal", or "dense" for whatever the tokens and the call say."""
    live: Array = None
    """Which of them to compute; None for all."""


def _half(length: int) -> int:
    return length if length % 2 else length // 2


def _divisor(length: int, most: int, step: int = 1) -> int:
    return next(n for n in range(min(length, most) // step * step, 0, -step) if length % n == 0)


def _grid(kernel: str, call: Call, x: Operands) -> list[Blocks]:
    """For any call. The tokens say which blocks are hidden whole, and which are seen whole."""
    s, t = x.query.shape[1], x.key.shape[1]
    if kernel == "cudnn":
        height, width = (_divisor(_half(n), SIDE, 2) for n in (s, t))
    else:
        height, width = _divisor(_half(s), plain.CHUNK), _divisor(_half(t), SIDE)

    def cut(tokens: Tokens, size: int) -> Tokens:
        segment = jnp.zeros_like(tokens.position) if tokens.segment is None else tokens.segment
        return Tokens(tokens.position, segment).map(lambda a: a.reshape(len(a), -1, size))

    some, every = visible_blocks(ARITHMETIC, call, cut(x.queries, height), cut(x.keys, width))
    some, every = some.any(0).ravel(), every.all(0).ravel()
    rows, columns = divmod(jnp.arange(len(some)), t // width)
    dense = Blocks(rows * height, columns * width, height, width, "dense", some)
    if kernel != "cudnn" or call.masked:
        return [dense]
    return [dense._replace(mask="none", live=every), dense._replace(live=some & ~every)]


def _regular(place: Context, call: Call, x: Operands, step: int) -> list[Blocks]:
    """For whole rows with a causal mask, or with none."""
    s, t, first = x.query.shape[1], x.key.shape[1], jnp.zeros(1, jnp.int32)
    if not call.banded or (step == 0 and not place.balanced):
        return [Blocks(first, first, s, t, "causal" if call.banded else "none")]
    rank = jax.lax.axis_index(place.group.name)
    owner = context.source(rank, step, place.group.size)
    if not place.balanced:
        return [Blocks(first, first, s, t, "none", (owner < rank)[None])]
    pairs, found = context.visiting_pairs(rank, owner) if step else context.OWN_PAIRS, []
    for mask, diagonal in ("causal", True), ("none", False):
        if halves := [pair[:2] for pair in pairs if pair.diagonal == diagonal]:
            rows, columns = jnp.array(halves, jnp.int32).T * (s // 2)
            found.append(Blocks(rows, columns, s // 2, s // 2, mask))
    return found


def schedule(kernel: str, place: Context, call: Call, x: Operands, step: int) -> list[Blocks]:
    """`x` has this device's queries, and the keys that a ring has brought after `step` shifts."""
    whole = call.sequences == "whole" and not call.masked
    if not whole or (call.banded and not (call.causal and call.square)):
        return _grid(kernel, call, x)
    found = _regular(place, call, x, step)
    if kernel == "cudnn":
        return found
    # The plain form reads its mask from the tokens, and takes a chunk of queries at a time.
    _, _, tall, width, _, live = found[0]
    rows = jnp.concatenate([each.rows for each in found])
    columns = jnp.concatenate([each.columns for each in found])
    height = _divisor(tall, plain.CHUNK)
    chunks = jnp.arange(0, tall, height)
    rows, columns = (rows[:, None] + chunks[None]).ravel(), columns.repeat(len(chunks))
    live = None if live is None else live.repeat(len(chunks))
    return [Blocks(rows, columns, height, width, "dense", live)]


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

    operands = padded_for_cudnn(call, x.query, x.key, x.value)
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

    operands = padded_for_cudnn(call, x.query, x.key, x.value, merged.out, grad)
    lse = jnp.where(merged.lse == -jnp.inf, 0, merged.lse).swapaxes(1, 2)
    found = sequential_vmap(fused)(operands, _seen(call, x) if mask == "dense" else None, lse)
    return *(d[..., : a.shape[3]] for d, a in zip(found, x[:3], strict=True)), None
