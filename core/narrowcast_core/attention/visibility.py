"""Which keys a query sees, and what is added to its logits.

Every mask type, layout and cache comes down to a segment and a position for each token. `visible`
and `biased` are elementwise, so they serve whole matrices and a fused kernel's scalars alike.
"""

import functools
import math
import operator

from narrowcast_core.attention.call import UNBOUNDED, Call
from narrowcast_core.attention.operands import PADDING, Arithmetic, Operands, Tokens
from narrowcast_core.host import Array


def visible(call: Call, query: Tokens, key: Tokens, hidden: Array = None) -> Array:
    """Whether `query` sees `key`; None if it always does."""
    terms = [] if hidden is None else [~hidden]
    if query.segment is not None:
        terms += [query.segment == key.segment, query.segment != PADDING]
    if call.left != UNBOUNDED:
        terms.append(key.position >= query.position - call.left)
    if call.right != UNBOUNDED:
        terms.append(key.position <= query.position + call.right)
    return functools.reduce(operator.and_, terms) if terms else None


def biased(
    call: Call, logit: Array, query: Tokens, key: Tokens, bias: Array, slope: Array
) -> Array:
    """`logit` is already scaled."""
    if bias is not None:
        logit = logit + (bias * call.scale if call.bias == "pre_scale_bias" else bias)
    if slope is not None:
        logit = logit - slope * abs(query.position - key.position)
    return logit


def crossed(x: Operands) -> tuple[Tokens, Tokens]:
    """The queries and the keys, shaped to broadcast to `[b, h, s, t]`."""
    return x.queries.map(lambda a: a[:, None, :, None]), x.keys.map(lambda a: a[:, None, None, :])


def as_addend(host: Arithmetic, call: Call, x: Operands, zero: Array) -> tuple[Array, Array]:
    """The bias and all masks as one array to add to the logits, and which rows see nothing.

    `x` is `located`, and `zero` has the call's dtype, and the smallest shape that the kernel takes.
    Kernels differ on a row that sees nothing, so here it sees all, and the caller must clear it.
    """
    xp, (queries, keys) = host.xp, crossed(x)
    addend = biased(call, zero, queries, keys, x.bias, None)
    if (seen := visible(call, queries, keys, x.hidden)) is not None:
        addend = xp.where(seen, addend, -math.inf)
    top = xp.amax(host.detach(addend), 3)[..., None]
    blind = top == -math.inf
    if x.bias is not None:  # A row far from 0 would not survive 16 bits. No shift alters a softmax.
        addend = addend - xp.where(abs(top) > 256, top, 0.0)
    return host.astype(xp.where(blind, 0.0, addend), call.dtype), blind


def located(host: Arithmetic, call: Call, x: Operands) -> Operands:
    """Gives whole rows their positions, and others zeros for padding, which may have held NaN."""
    if x.queries is None:
        s, t = x.query.shape[1], x.key.shape[1]
        queries = host.arange(s, x.query)[None] + (t - s if call.bottom_right else 0)
        return x._replace(queries=Tokens(queries), keys=Tokens(host.arange(t, x.key)[None]))
    query, key, value = (
        cleared(host, a, tokens)
        for a, tokens in ((x.query, x.queries), (x.key, x.keys), (x.value, x.keys))
    )
    return x._replace(query=query, key=key, value=value)


def cleared(host: Arithmetic, x: Array, tokens: Tokens) -> Array:
    """`[b, s, h, d]`, with zeros for padding."""
    if tokens.segment is None:
        return x
    return host.xp.where((tokens.segment != PADDING)[:, :, None, None], x, 0.0)


def in_rows(host: Arithmetic, real: Array, first: Array = None) -> Tokens:
    """One sequence a row: the tokens where `real`, counted from 0 or from `first`, `[b]`."""
    position = host.xp.cumsum(real, 1) - 1
    if first is not None:
        position = position + first[:, None]
    return Tokens(host.astype(position, "int32"), host.astype(real, "int32") - 1)


def in_spans(
    host: Arithmetic, size: int, starts: Array, lengths: Array, first: Array = None
) -> Tokens:
    """Several sequences in each row of `size`. The arrays are `[b, sequences]`; `starts` ascend."""
    index = host.xp.broadcast_to(host.arange(size, starts), (starts.shape[0], size))
    segment = host.xp.clip(host.search(starts, index) - 1, 0, None)
    position = index - host.gather(starts, segment)
    real = (position >= 0) & (position < host.gather(lengths, segment))
    if first is not None:
        position = position + host.gather(first, segment)
    return Tokens(position, host.astype(host.xp.where(real, segment, PADDING), "int32"))


def key_range(call: Call, start: int, stop: int, queries: int, keys: int) -> tuple[int, int]:
    """Bounds on the indices of the keys that the queries from `start` to `stop` can see."""
    if call.sequences != "whole":
        return 0, keys
    shift = keys - queries if call.bottom_right else 0
    low = 0 if call.left == UNBOUNDED else min(max(start + shift - call.left, 0), keys)
    return low, keys if call.right == UNBOUNDED else min(max(stop + shift + call.right, low), keys)


def visible_blocks(
    host: Arithmetic, call: Call, queries: Tokens, keys: Tokens
) -> tuple[Array, Array]:
    """For each pair of blocks: whether any query may see a key, and whether surely all see all.

    Tokens are `[b, blocks, size]`, with segments. Only each block's extremes are compared, so
    nothing as large as the logits is formed.
    """
    xp, far = host.xp, 2**30

    def extremes(tokens: Tokens, axis: int) -> tuple[Tokens, Tokens, Array]:
        real = tokens.segment != PADDING
        low = tokens.map(lambda a: xp.amin(xp.where(real, a, far), 2))
        high = tokens.map(lambda a: xp.amax(xp.where(real, a, -far), 2))
        uniform = xp.all(real, 2) & (low.segment == high.segment)

        def spread(a: Array) -> Array:
            return a[:, :, None] if axis == 1 else a[:, None, :]

        return low.map(spread), high.map(spread), spread(uniform)

    (q_low, q_high, q_uniform), (k_low, k_high, k_uniform) = extremes(queries, 1), extremes(keys, 2)
    some = (q_low.segment <= k_high.segment) & (k_low.segment <= q_high.segment)
    if call.left != UNBOUNDED:
        some = some & (k_high.position >= q_low.position - call.left)
    if call.right != UNBOUNDED:
        some = some & (k_low.position <= q_high.position + call.right)
    corners = visible(call, q_low, k_high) & visible(call, q_high, k_low)
    return some, q_uniform & k_uniform & corners
