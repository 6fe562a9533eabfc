"""Attention in plain arithmetic: the specification, and the fallback for a chunk of queries."""

import math
from collections.abc import Callable

from narrowcast_core.attention.call import Call
from narrowcast_core.attention.operands import Arithmetic, Operands
from narrowcast_core.attention.visibility import biased, crossed, visible
from narrowcast_core.host import Array

CHUNK = 256
"""Queries at a time. The fallback holds this many rows of logits, and redoes them in backward."""


def attend(
    host: Arithmetic, call: Call, x: Operands, drop: Callable[[Array], Array]
) -> tuple[Array, Array]:
    """The output, `[b, s, h, value size]`, and if asked for, each head's largest visible logit.

    `x` is `located`. `drop` applies dropout to the weights. A query that sees nothing gives zeros.
    """
    xp, (b, s, h, d), (_, t, g, e) = host.xp, x.query.shape, x.value.shape
    grouped = x.query.reshape(b, s, g, h // g, d)
    logits = host.einsum("bsgrd,btgd->bgrst", grouped, x.key, call.dtype).reshape(b, h, s, t)
    queries, keys = crossed(x)
    logits = biased(call, logits * call.scale, queries, keys, x.bias, x.slopes)
    if (seen := visible(call, queries, keys, x.hidden)) is not None:
        logits = xp.where(seen, logits, -math.inf)

    top = _maximum(host, host.detach(logits), (3,))[..., None]
    largest = host.astype(_maximum(host, top, (0, 2, 3)), call.dtype) if call.max_logit else None
    sinks = None if x.sinks is None else x.sinks[None, :, None, None]
    if sinks is not None:
        top = xp.maximum(top, host.detach(sinks))
    top = xp.where(top == -math.inf, 0.0, top)
    weights = xp.exp(logits - top)
    total = weights.sum(3)[..., None]
    if sinks is not None:
        total = total + xp.exp(sinks - top)
    weights = weights / xp.where(total == 0, 1.0, total)

    if call.dropout:
        weights = drop(weights)
    out = host.einsum("bgrst,btgd->bsgrd", weights.reshape(b, g, h // g, s, t), x.value, call.dtype)
    return host.astype(out.reshape(b, s, h, e), call.dtype), largest


def _maximum(host: Arithmetic, x: Array, axes: tuple[int, ...]) -> Array:
    """-inf over nothing, where the frameworks would raise."""
    return x.sum(axes) - math.inf if any(n == 0 for n in x.shape) else host.xp.amax(x, axes)
