"""Which blocks of one device's queries and another's keys are worth computing."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from narrowcast.jax._attention.arithmetic import ARITHMETIC
from narrowcast.jax._context_parallel import Context
from narrowcast_core.attention import context, plain
from narrowcast_core.attention.call import Call
from narrowcast_core.attention.operands import Operands, Tokens
from narrowcast_core.attention.visibility import visible_blocks
from narrowcast_core.host import Array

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
