"""Attention in plain arithmetic: the specification, and the fallback for a chunk of queries."""

import math
from collections.abc import Callable

from narrowcast_core.attention.call import Call
from narrowcast_core.attention.operands import Arithmetic, Operands
from narrowcast_core.attention.visibility import biased, crossed, visible
from narrowcast_core.host import Array

CHUNK = 256
"""Queries at a time. The fallback holds this many rows of logits, and redoes them in backward."""


def grouped(x: Array, groups: int) -> Array:
    """`[b, s, h, d]` as `[b, s, groups, heads of a group, d]`."""
    b, s, h, d = x.shape
    return x.reshape(b, s, groups, h // groups, d)


def products(host: Arithmetic, call: Call, query: Array, key: Array) -> Array:
    """`[b, h, s, t]`, in fp32."""
    (b, s, h, _), (_, t, g, _) = query.shape, key.shape
    return host.einsum("bsgrd,btgd->bgrst", grouped(query, g), key, call.dtype).reshape(b, h, s, t)


def logits(host: Arithmetic, call: Call, x: Operands) -> Array:
    """Scaled and biased, and -inf where hidden. `x` is `located`."""
    queries, keys = crossed(x)
    scaled = products(host, call, x.query, x.key) * call.scale
    found = biased(call, scaled, queries, keys, x.bias, x.slopes)
    seen = visible(call, queries, keys, x.hidden)
    return found if seen is None else host.xp.where(seen, found, -math.inf)


def weighted(host: Arithmetic, call: Call, weights: Array, value: Array) -> Array:
    """`[b, s, h, value size]`, in fp32."""
    (b, h, s, t), (_, _, g, e) = weights.shape, value.shape
    out = host.einsum("bgrst,btgd->bsgrd", weights.reshape(b, g, h // g, s, t), value, call.dtype)
    return out.reshape(b, s, h, e)


def attend(
    host: Arithmetic, call: Call, x: Operands, drop: Callable[[Array], Array]
) -> tuple[Array, Array]:
    """The output, `[b, s, h, value size]`, and if asked for, each head's largest visible logit.

    `x` is `located`. `drop` applies dropout to the weights. A query that sees nothing gives zeros.
    """
    xp, scores = host.xp, logits(host, call, x)
    top = maximum(host, host.detach(scores), (3,))[..., None]
    largest = host.astype(maximum(host, top, (0, 2, 3)), call.dtype) if call.max_logit else None
    sinks = None if x.sinks is None else x.sinks[None, :, None, None]
    if sinks is not None:
        top = xp.maximum(top, host.detach(sinks))
    top = xp.where(top == -math.inf, 0.0, top)
    weights = xp.exp(scores - top)
    total = weights.sum(3)[..., None]
    if sinks is not None:
        total = total + xp.exp(sinks - top)
    weights = weights / xp.where(total == 0, 1.0, total)

    if call.dropout:
        weights = drop(weights)
    return host.astype(weighted(host, call, weights, x.value), call.dtype), largest


def maximum(host: Arithmetic, x: Array, axes: tuple[int, ...]) -> Array:
    """-inf over nothing, where the frameworks would raise."""
    return x.sum(axes) - math.inf if any(n == 0 for n in x.shape) else host.xp.amax(x, axes)
