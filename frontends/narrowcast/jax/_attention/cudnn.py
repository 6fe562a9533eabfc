"""A whole call on cuDNN, through JAX's own function."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap

from narrowcast.jax._attention.arithmetic import ARITHMETIC
from narrowcast_core.attention.call import UNBOUNDED, Call
from narrowcast_core.attention.operands import PADDING, Operands
from narrowcast_core.attention.visibility import as_addend, cleared
from narrowcast_core.host import Array, Arrays


def obstacle(call: Call, x: Operands) -> str:
    (b, s), t = x.query.shape[:2], x.key.shape[1]
    if given := [a.shape for a in (x.hidden, x.bias) if a is not None]:
        # They become one array, which backward keeps. It must be no larger than one of them.
        rows = 1 if call.sequences == "whole" else b
        if math.prod(jnp.broadcast_shapes((rows, 1, s, t), *given)) > max(map(math.prod, given)):
            if x.bias is not None:
                return "it would repeat the bias for each sequence, head or position"
            if given[0][2:] != (s, t):
                return "it would make this mask dense"
    return "it has no backward pass for a single query or key" if s == 1 or t == 1 else ""


def missing() -> str:
    try:
        from jax._src.cudnn.fused_attention_stablehlo import check_cudnn_version

        check_cudnn_version()
    except (ImportError, RuntimeError) as error:
        return str(error)
    return ""


def _looped_under_vmap(f: Callable[[Operands], Array]) -> Callable[[Operands], Array]:
    def forward(x: Operands) -> tuple[Array, Any]:
        structures = []  # No two traces give equal pullbacks, so only their leaves can loop.

        def flat(x: Operands) -> tuple[Array, list[Array]]:
            out, pullback = jax.vjp(f, x)
            structures.append(jax.tree.structure(pullback))
            return out, jax.tree.leaves(pullback)

        out, leaves = sequential_vmap(flat)(x)
        return out, jax.tree.unflatten(structures[0], leaves)

    looped = jax.custom_vjp(sequential_vmap(f))
    looped.defvjp(forward, sequential_vmap(lambda pullback, grad: pullback(grad)))
    return looped


def padded(call: Call, *arrays: Array) -> Arrays:
    """Lengths are made even, since JAX refuses the backward pass of odd ones."""
    size = -(-max(call.key_size, call.value_size) // 8) * 8
    return tuple(
        jnp.pad(a, [(0, 0), (0, a.shape[1] % 2), (0, 0), (0, size - a.shape[3])]) for a in arrays
    )


def _fused(call: Call, x: Operands) -> Array:
    (b, s), t = x.query.shape[:2], x.key.shape[1]
    operands = padded(call, x.query, x.key, x.value)

    def run(**how: Array) -> Array:
        out = jax.nn.dot_product_attention(
            *operands, scale=call.scale, implementation="cudnn", **how
        )
        return out[:, :s, :, : call.value_size]

    if call.masked or call.bias_array:
        addend, blind = as_addend(ARITHMETIC, call, x, jnp.zeros((1, 1, s, t), call.dtype))
        addend = jnp.pad(addend, [(0, 0), (0, 0), (0, s % 2), (0, 0)])
        addend = jnp.pad(addend, [(0, 0)] * 3 + [(0, t % 2)], constant_values=-math.inf)
        hidden = addend < -(2**14)  # JAX has a finite stand-in for -inf that cuDNN can take.
        out = run(
            bias=jnp.where(hidden, 0, addend) if call.bias_array else None,
            mask=~hidden,
            # The mask says so too, but this lets the kernel skip half of it.
            is_causal=call.sequences == "whole" and call.right == 0 and call.square,
        )
        return jnp.where(blind.transpose(0, 2, 1, 3), 0, out)
    window = None if call.left == UNBOUNDED else (call.left, 0)
    run_band = functools.partial(run, is_causal=call.banded, local_window_size=window)
    if call.sequences == "whole":
        if t % 2 == 0 or (call.banded and s <= t):  # No query sees an added key.
            return run_band()
        return run_band(key_value_seq_lengths=jnp.full(b, t, jnp.int32))
    # The result of a row that sees nothing is undefined. So it sees a zero, and is cleared.
    queries, keys = (
        jnp.maximum((a.segment != PADDING).sum(1, dtype=jnp.int32), 1) for a in (x.queries, x.keys)
    )
    out = run_band(query_seq_lengths=queries, key_value_seq_lengths=keys)
    return cleared(ARITHMETIC, out, x.queries)


def attend(call: Call, x: Operands) -> Array:
    """`x` is `located`."""
    fused: Callable[[Operands], Array] = functools.partial(_fused, call)
    # JAX's batching rule fails on a broadcast mask, and mixes up the gradients of a shared bias.
    # Its older form also fails on any operand that is not mapped.
    if call.masked or call.bias_array or jax.__version_info__ < (0, 11, 2):
        fused = _looped_under_vmap(fused)
    return fused(x)
