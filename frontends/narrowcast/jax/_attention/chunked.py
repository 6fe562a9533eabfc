"""The plain form, a chunk of queries at a time, so that memory is linear in the sequence."""

import jax
import jax.numpy as jnp
from jax import lax

from narrowcast.jax._attention.arithmetic import ARITHMETIC, Result, dropping
from narrowcast_core.attention import plain
from narrowcast_core.attention.call import UNBOUNDED, Call
from narrowcast_core.attention.operands import Operands
from narrowcast_core.host import Array


def _plain(call: Call, x: Operands, rng: Array) -> Result:
    return plain.attend(ARITHMETIC, call, x, dropping(call, rng))


def attend(call: Call, x: Operands, rng: Array) -> Result:
    s, t = x.query.shape[1], x.key.shape[1]
    if s <= plain.CHUNK or call.empty:
        return _plain(call, x, rng)
    count = -(-s // plain.CHUNK)
    size = -(-s // count)
    width = t
    if call.sequences == "whole" and UNBOUNDED not in (call.left, call.right):
        width = min(call.left + size + call.right, t)

    # What varies with the query is scanned over, so that its gradient is written only once.
    stacks: list[Array] = []

    def stack(a: Array, axis: int) -> int:
        # Copies of the last query change no largest logit. jnp.pad would make them by slicing
        # every axis, so that its gradient would send the batch and the heads between devices.
        if extra := count * size - s:
            a = jnp.concatenate(
                [a, lax.slice_in_dim(a, s - 1, s, 1, axis).repeat(extra, axis)], axis
            )
        a = a.reshape(*a.shape[:axis], count, size, *a.shape[axis + 1 :])
        stacks.append(jnp.moveaxis(a, axis, 0))
        return len(stacks) - 1

    x.along_queries(stack)
    # Their gradients add up in fp32.
    x = x._replace(key=x.key.astype(jnp.float32), value=x.value.astype(jnp.float32))

    @jax.checkpoint
    def chunk(arguments: tuple[Array, list[Array]]) -> Result:
        index, parts = arguments[0], iter(arguments[1])
        part = x.along_queries(lambda a, axis: next(parts))
        if width < t:
            low = jnp.clip(part.queries.position[0, 0] - call.left, 0, t - width)
            part = part.along_keys(lambda a, axis: lax.dynamic_slice_in_dim(a, low, width, axis))
        return _plain(call, part, jax.random.fold_in(rng, index) if call.dropout else None)

    out, largest = lax.map(chunk, (jnp.arange(count), stacks))
    out = jnp.moveaxis(out, 0, 1).reshape(-1, count * size, *out.shape[3:])[:, :s]
    return out, largest.max(0) if call.max_logit else None
