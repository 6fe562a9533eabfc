"""Attention on cuDNN, and in plain arithmetic a chunk of queries at a time."""

import functools
import math
import os
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import sequential_vmap

from narrowcast.jax._host import JaxHost, device_of
from narrowcast_backends.attention import FP8, Site, route, route_backward
from narrowcast_core.attention import plain
from narrowcast_core.attention.call import UNBOUNDED, Call
from narrowcast_core.attention.operands import PADDING, Operands
from narrowcast_core.attention.visibility import as_addend, cleared, located
from narrowcast_core.host import Array, Arrays

_DETERMINISTIC = re.compile(r"--xla_gpu_(deterministic|exclude_nondeterministic)_ops(?!=(false|0))")
Result = tuple[Array, Array]


class _Arithmetic(JaxHost):
    def detach(self, x: Array) -> Array:
        return lax.stop_gradient(x)

    def einsum(self, subscripts: str, a: Array, b: Array, dtype: str) -> Array:
        exact = lax.Precision.HIGHEST if dtype == "float32" else None
        a, b = a.astype(dtype), b.astype(dtype)
        return jnp.einsum(subscripts, a, b, precision=exact, preferred_element_type=jnp.float32)

    def search(self, ordered: Array, values: Array) -> Array:
        return jax.vmap(lambda a, v: jnp.searchsorted(a, v, side="right"))(ordered, values)

    def gather(self, table: Array, index: Array) -> Array:
        return jnp.take_along_axis(table, index, 1)


ARITHMETIC = _Arithmetic()


def cudnn_obstacle(call: Call, x: Operands) -> str:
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


def _cudnn_missing() -> str:
    try:
        from jax._src.cudnn.fused_attention_stablehlo import check_cudnn_version

        check_cudnn_version()
    except (ImportError, RuntimeError) as error:
        return str(error)
    return ""


def choose(call: Call, query: Array, obstacle: Callable[[], str]) -> tuple[str, Call]:
    """The framework's kernel, and the call. If that is still in FP8, the kernel is for backward.

    `obstacle` gives any reason, in the operands or the mesh, why cuDNN cannot take the call.
    """
    device = device_of(query)
    obstacles = (("cudnn", obstacle() or _cudnn_missing()),) if device.kind == "gpu" else ()
    deterministic = bool(_DETERMINISTIC.search(os.environ.get("XLA_FLAGS", "")))
    site = Site("jax", device, deterministic, obstacles)
    if (kernel := route(call, site)) == FP8:
        return route_backward(call, site), call
    return kernel, call._replace(fp8="", fp8_output=False)


def run(kernel: str, call: Call, x: Operands, rng: Array) -> Result:
    x = located(ARITHMETIC, call, x)
    if kernel != "cudnn":
        return _chunked(call, x, rng)
    fused: Callable[[Operands], Array] = functools.partial(_cudnn, call)
    # JAX's batching rule fails on a broadcast mask, and mixes up the gradients of a shared bias.
    # Its older form also fails on any operand that is not mapped.
    if call.masked or call.bias_array or jax.__version_info__ < (0, 11, 2):
        fused = _looped_under_vmap(fused)
    # A traced function may yet be given arrays that live on the CPU.
    return lax.platform_dependent(  # type: ignore[no-any-return]
        x, cuda=lambda x: (fused(x), None), default=lambda x: _chunked(call, x, rng)
    )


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


def padded_for_cudnn(call: Call, *arrays: Array) -> Arrays:
    """Lengths are made even, since JAX refuses the backward pass of odd ones."""
    size = -(-max(call.key_size, call.value_size) // 8) * 8
    return tuple(
        jnp.pad(a, [(0, 0), (0, a.shape[1] % 2), (0, 0), (0, size - a.shape[3])]) for a in arrays
    )


def _cudnn(call: Call, x: Operands) -> Array:
    (b, s), t = x.query.shape[:2], x.key.shape[1]
    operands = padded_for_cudnn(call, x.query, x.key, x.value)

    def attend(**how: Array) -> Array:
        out = jax.nn.dot_product_attention(
            *operands, scale=call.scale, implementation="cudnn", **how
        )
        return out[:, :s, :, : call.value_size]

    if call.masked or call.bias_array:
        addend, blind = as_addend(ARITHMETIC, call, x, jnp.zeros((1, 1, s, t), call.dtype))
        addend = jnp.pad(addend, [(0, 0), (0, 0), (0, s % 2), (0, 0)])
        addend = jnp.pad(addend, [(0, 0)] * 3 + [(0, t % 2)], constant_values=-math.inf)
        hidden = addend < -(2**14)  # JAX has a finite stand-in for -inf that cuDNN can take.
        out = attend(
            bias=jnp.where(hidden, 0, addend) if call.bias_array else None,
            mask=~hidden,
            # The mask says so too, but this lets the kernel skip half of it.
            is_causal=call.sequences == "whole" and call.right == 0 and call.square,
        )
        return jnp.where(blind.transpose(0, 2, 1, 3), 0, out)
    window = None if call.left == UNBOUNDED else (call.left, 0)
    attend_band = functools.partial(attend, is_causal=call.banded, local_window_size=window)
    if call.sequences == "whole":
        if t % 2 == 0 or (call.banded and s <= t):  # No query sees an added key.
            return attend_band()
        return attend_band(key_value_seq_lengths=jnp.full(b, t, jnp.int32))
    # The result of a row that sees nothing is undefined. So it sees a zero, and is cleared.
    queries, keys = (
        jnp.maximum((a.segment != PADDING).sum(1, dtype=jnp.int32), 1) for a in (x.queries, x.keys)
    )
    out = attend_band(query_seq_lengths=queries, key_value_seq_lengths=keys)
    return cleared(ARITHMETIC, out, x.queries)


def dropping(call: Call, rng: Array) -> Callable[[Array], Array]:
    def drop(weights: Array) -> Array:
        kept = jax.random.bernoulli(rng, 1 - call.dropout, weights.shape)
        return weights * (kept / (1 - call.dropout)).astype(weights.dtype)

    return drop


def _plain(call: Call, x: Operands, rng: Array) -> Result:
    return plain.attend(ARITHMETIC, call, x, dropping(call, rng))


def _chunked(call: Call, x: Operands, rng: Array) -> Result:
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
