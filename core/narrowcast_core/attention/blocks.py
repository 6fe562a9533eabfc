"""Attention over one block of the keys at a time.

Each block gives an output and a log-sum-exp, by which they are merged. Given the merged two, each
block's gradients are found by themselves, and add up.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from narrowcast_core.attention import plain
from narrowcast_core.attention.call import Call
from narrowcast_core.attention.operands import Arithmetic, Operands
from narrowcast_core.host import Array


class Partial(NamedTuple):
    """Attention over some of the keys. A query that sees none has zeros, and a `lse` of -inf."""

    out: Array
    """`[b, s, h, value size]`."""
    lse: Array
    """`[b, s, h]`, fp32: the logarithm of the softmax's denominator."""


def _logarithm(host: Arithmetic, total: Array, top: Array) -> tuple[Array, Array]:
    """From a sum of `exp(logit - top)`: what to divide its terms by, and the log-sum-exp."""
    divisor = host.xp.where(total == 0, 1.0, total)
    return divisor, host.xp.where(total == 0, -math.inf, top + host.xp.log(divisor))


def _finite(host: Arithmetic, top: Array) -> Array:
    return host.xp.where(top == -math.inf, 0.0, top)


def shares(host: Arithmetic, a: Array, b: Array) -> tuple[Array, Array, Array]:
    """From two log-sum-exps: the factor for each one's output, and the log-sum-exp of both."""
    top = _finite(host, host.detach(host.xp.maximum(a, b)))
    a, b = host.xp.exp(a - top), host.xp.exp(b - top)
    divisor, lse = _logarithm(host, a + b, top)
    return (a / divisor)[..., None], (b / divisor)[..., None], lse


def merge(host: Arithmetic, a: Partial, b: Partial) -> Partial:
    """Attention over the keys of both, in fp32."""
    of_a, of_b, lse = shares(host, a.lse, b.lse)
    return Partial(a.out * of_a + b.out * of_b, lse)


def with_sinks(host: Arithmetic, x: Partial, sinks: Array) -> Partial:
    """A sink is a block of one key, whose value is zero. `sinks` is `[h]`."""
    share, _, lse = shares(host, x.lse, sinks)
    return Partial(x.out * share, lse)


def attend(
    host: Arithmetic, call: Call, x: Operands, drop: Callable[[Array], Array]
) -> tuple[Partial, Array]:
    """One block in plain arithmetic and fp32, and each head's largest visible logit.

    `x` is `located`, and its sinks are left for `with_sinks`.
    """
    logits = plain.logits(host, call, x)
    top = plain.maximum(host, host.detach(logits), (3,))
    largest, top = plain.maximum(host, top, (0, 2)), _finite(host, top)
    weights = host.xp.exp(logits - top[..., None])
    divisor, lse = _logarithm(host, weights.sum(3), top)
    weights = weights / divisor[..., None]
    out = plain.weighted(host, call, drop(weights) if call.dropout else weights, x.value)
    return Partial(out, host.xp.swapaxes(lse, 1, 2)), largest


def _mean(host: Arithmetic, merged: Partial, grad: Array) -> Array:
    """`[b, s, h]`: the mean gradient of a query's weights, which the softmax takes off each."""
    return (host.astype(grad, "float32") * merged.out).sum(3)


def gradients(
    host: Arithmetic,
    call: Call,
    x: Operands,
    merged: Partial,
    grad: Array,
    drop: Callable[[Array], Array],
) -> tuple[Array, Array, Array, Array]:
    """One block's terms of the gradients of the query, the key, the value and a full-size bias.

    `merged` is over all blocks and the sinks, and `grad` is the gradient of its output. `drop` must
    drop the same weights each time, and the same as for `attend`.
    """
    xp, (b, s, h, _), (_, t, g, _) = host.xp, x.query.shape, x.key.shape

    def column(a: Array) -> Array:
        return xp.swapaxes(a, 1, 2)[..., None]

    def over_queries(matrix: Array, rows: Array) -> Array:
        matrix, rows = matrix.reshape(b, g, h // g, s, t), plain.grouped(rows, g)
        return host.einsum("bgrst,bsgrd->btgd", matrix, rows, call.dtype)

    weights = xp.exp(plain.logits(host, call, x) - column(_finite(host, merged.lse)))
    kept = drop(weights) if call.dropout else weights
    d_logits = kept * plain.products(host, call, grad, x.value)
    d_logits = d_logits - weights * column(_mean(host, merged, grad))
    scaled = d_logits * call.scale
    return (
        plain.weighted(host, call, scaled, x.key),
        over_queries(scaled, x.query),
        over_queries(kept, grad),
        scaled if call.bias == "pre_scale_bias" else d_logits,
    )


def sink_gradients(host: Arithmetic, merged: Partial, grad: Array, sinks: Array) -> Array:
    """These queries' terms of the gradient of `sinks`."""
    weights = host.xp.exp(sinks - _finite(host, merged.lse))
    return -(weights * _mean(host, merged, grad)).sum((0, 1))
