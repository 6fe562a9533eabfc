"""The routing ops, with their gradients. All shapes are static.

`slots` say which row holds each copy of each token: see `narrowcast_core.ops.permute`.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from narrowcast.jax import _partition
from narrowcast.jax._host import HOST
from narrowcast_core.host import Array, Arrays, check_float
from narrowcast_core.layers import routing
from narrowcast_core.layers.routing import COLLECT, SPREAD
from narrowcast_core.ops.top_k import Router, TopK, TopKGradient


def room(rows: int) -> Array:
    """Tells an op a number of rows. Nothing reads it."""
    return jnp.zeros(rows, jnp.uint8)


def _top_k_forward(router: Router, logits: Array, bias: Array) -> tuple[Arrays, Arrays]:
    results = HOST.run(TopK(router), logits, bias)
    return results, (logits, results[1])


def _top_k_backward(router: Router, saved: Arrays, gradients: Arrays) -> Arrays:
    return *HOST.run(TopKGradient(router), gradients[0], *saved), None


def _spread_forward(rows: int, x: Array, values: Array, slots: Array) -> tuple[Arrays, Array]:
    return HOST.run(SPREAD, x, slots, room(rows), values, None, None)[:2], slots


def _spread_backward(rows: int, slots: Array, gradients: Arrays) -> Arrays:
    return *HOST.run(COLLECT, gradients[0], slots, None, gradients[1]), None


def _collect_forward(
    rows: int, y: Array, values: Array, weights: Array, slots: Array
) -> tuple[Arrays, Arrays]:
    saved = slots, weights, None if weights is None else y
    return HOST.run(COLLECT, y, slots, weights, values), saved


def _collect_backward(rows: int, saved: Arrays, gradients: Arrays) -> Arrays:
    (slots, weights, y), (g, to_values) = saved, gradients
    return *HOST.run(SPREAD, g, slots, room(rows), to_values, weights, y), None


def _split(x: Array, spec: Any) -> Array:
    """`x`, split so over the mesh's Explicit axes."""
    if x is None or _partition.explicit_spec(x) == tuple(spec):
        return x
    return jax.sharding.reshard(
        x, jax.NamedSharding(_partition.mesh_of((x,)), PartitionSpec(*spec))
    )


def _differentiable(forward: Any, backward: Any) -> Any:
    """The first argument is static. Each gradient is split as its operand is."""

    @functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
    def function(specs: Any, static: Any, *arrays: Array) -> Any:
        return forward(static, *arrays)[0]

    function.defvjp(
        lambda specs, *arguments: forward(*arguments),
        lambda specs, *arguments: tuple(map(_split, backward(*arguments), specs)),
    )

    def call(static: Any, *arrays: Array) -> Any:
        specs = tuple(None if x is None else _partition.explicit_spec(x) for x in arrays)
        return function(specs, static, *_partition.alike(arrays))

    return call


_top_k = _differentiable(_top_k_forward, _top_k_backward)
_spread = _differentiable(_spread_forward, _spread_backward)
_collect = _differentiable(_collect_forward, _collect_backward)


def top_k(logits: Array, bias: Array, router: Router) -> Arrays:
    """The results of `TopK`. The bias gets no gradient."""
    return _top_k(router, logits, bias)  # type: ignore[no-any-return]


def sort_by_expert(indices: Array, experts: int) -> Arrays:
    """From `[tokens, k]`, the slots, and int32 `[experts]`: the rows of each. -1 is no expert."""
    return routing.sort_indices(HOST, indices, experts)


def spread(x: Array, slots: Array, rows: int, probs: Array = None) -> Arrays:
    """The tokens in so many rows, and each row's entry of `probs`, which is shaped as `slots`."""
    check_float("inp", x.dtype.name)
    return _spread(rows, x, probs, slots)  # type: ignore[no-any-return]


def collect(y: Array, slots: Array, weights: Array = None, values: Array = None) -> Arrays:
    """Each token's sum of its rows, weighted or not; and `values`, one a row, shaped as `slots`."""
    check_float("inp", y.dtype.name)
    out, values = _collect(y.shape[0], y, values, weights, slots)
    by_token, by_width = _partition.explicit_spec(slots), _partition.explicit_spec(y)
    return _split(out, _partition.product_spec(by_token, [0], by_width, [1])), values
