"""Attention on cuDNN, and in plain arithmetic a chunk of queries at a time."""

import os
import re

import jax
import jax.numpy as jnp
from jax import lax

from narrowcast.jax._host import JaxHost, device_of
from narrowcast_backends.attention import Site, route
from narrowcast_core.attention import plain
from narrowcast_core.attention.call import UNBOUNDED, Call
from narrowcast_core.attention.operands import PADDING, Operands
from narrowcast_core.attention.visibility import cleared, crossed, located, visible
from narrowcast_core.host import Array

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


def _cudnn_obstacle(query: Array, key: Array, hidden: Array) -> str:
    s, t = query.shape[1], key.shape[1]
    if hidden is not None and (s % 2 or t % 2):
        return "with a mask it needs even lengths"
    if hidden is not None and hidden.shape[2:] != (s, t):
        return "it would make this mask dense"
    if s == 1 or t == 1:
        return "it has no backward pass for a single query or key"
    try:
        from jax._src.cudnn.fused_attention_stablehlo import check_cudnn_version

        check_cudnn_version()
    except (ImportError, RuntimeError) as error:
        return str(error)
    return ""


def choose(call: Call, query: Array, key: Array, hidden: Array) -> str:
    device = device_of(query)
    obstacles = (("cudnn", _cudnn_obstacle(query, key, hidden)),) if device.kind == "gpu" else ()
    deterministic = bool(_DETERMINISTIC.search(os.environ.get("XLA_FLAGS", "")))
    return route(call, Site("jax", device, deterministic, obstacles))


def run(kernel: str, call: Call, x: Operands, rng: Array) -> Result:
    x = located(ARITHMETIC, call, x)
    if kernel != "cudnn":
        return _chunked(call, x, rng)
    # A traced function may yet be given arrays that live on the CPU.
    return lax.platform_dependent(  # type: ignore[no-any-return]
        x, cuda=lambda x: (_cudnn(call, x), None), default=lambda x: _chunked(call, x, rng)
    )


def _cudnn(call: Call, x: Operands) -> Array:
    size = -(-max(call.key_size, call.value_size) // 8) * 8
    operands = [
        jnp.pad(a, [(0, 0)] * 3 + [(0, size - a.shape[3])]) for a in (x.query, x.key, x.value)
    ]

    def attend(**how: Array) -> Array:
        out = jax.nn.dot_product_attention(
            *operands, scale=call.scale, implementation="cudnn", **how
        )
        return out[..., : call.value_size]

    # cuDNN's result for a row that sees nothing is undefined. So it sees something, and is cleared.
    if call.masked:
        seen = visible(call, *crossed(x), x.hidden)
        blind = ~seen.any(3, keepdims=True)
        return jnp.where(blind.transpose(0, 2, 1, 3), 0, attend(mask=seen | blind))
    window = None if call.left == UNBOUNDED else (call.left, 0)
    if call.sequences == "whole":
        return attend(is_causal=call.banded, local_window_size=window)
    s, t = ((a.segment != PADDING).sum(1, dtype=jnp.int32) for a in (x.queries, x.keys))
    out = attend(
        is_causal=call.banded,
        local_window_size=window,
        query_seq_lengths=jnp.maximum(s, 1),
        key_value_seq_lengths=jnp.maximum(t, 1),
    )
    return cleared(ARITHMETIC, out, x.queries)  # With no keys, it saw one of value zero.


def _plain(call: Call, x: Operands, rng: Array) -> Result:
    def drop(weights: Array) -> Array:
        kept = jax.random.bernoulli(rng, 1 - call.dropout, weights.shape)
        return weights * (kept / (1 - call.dropout)).astype(weights.dtype)

    return plain.attend(ARITHMETIC, call, x, drop)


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
        widths = [(0, count * size - s if i == axis else 0) for i in range(a.ndim)]
        a = jnp.pad(a, widths, "edge")  # Copies of the last query change no largest logit.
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
