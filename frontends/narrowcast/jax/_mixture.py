"""A mixture of experts: the router, and each device's part in taking tokens through the experts."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from narrowcast.jax import _experts, _manual, _partition, _routing, _state, _watching
from narrowcast.jax._expert_exchange import Link, runs, send, send_back
from narrowcast.jax._experts import Site
from narrowcast.jax._mesh import (
    Names,
    current_mesh,
    data_axes,
    global_mesh_resource,
    names_in,
    tensor_axes,
)
from narrowcast.jax._quantized import is_quantized
from narrowcast.jax.quantize import QuantizerSet
from narrowcast_core.cast import Cast
from narrowcast_core.host import Array, Arrays
from narrowcast_core.layers import routing
from narrowcast_core.layers.mixture import Gate


class Mixture(NamedTuple):
    """What a call fixes. Tokens go to other devices as codes if there is a Cast `in_transit`."""

    gate: Gate
    site: Site
    in_transit: Cast | None


def expert_axis() -> str | None:
    """The mesh axis whose devices hold different experts, if there are several."""
    name = global_mesh_resource().ep_resource
    return name if current_mesh().shape.get(name, 1) > 1 else None


def experts_in_view(experts: int) -> int:
    """All of them or, where the caller's `shard_map` has split them, one device's."""
    name, mesh = expert_axis(), current_mesh()
    if experts % (devices := mesh.shape.get(name, 1)):
        raise ValueError(
            f"the {devices} devices along ep_resource={name!r} must split num_experts={experts} "
            "evenly"
        )
    return experts // devices if name in mesh.manual_axes else experts


def _on_device(
    call: Mixture,
    name: str | None,
    tokens: Arrays,
    kernels: Arrays,
    states: Any,
    rng: Array,
) -> Array:
    """`tokens` are this device's, with their probabilities and experts. `name` splits those."""
    shape, count = tokens[0].shape, math.prod(tokens[0].shape[:-1])
    varying = _partition.varying_axes(tokens, kernels, states, rng, name and lax.axis_index(name))
    x, probs, chosen = (
        _partition.vary(each.reshape(count, each.shape[-1]), varying) for each in tokens
    )
    rng = None if rng is None else _manual.own_key(rng, x, (*data_axes(), *names_in(name)))
    slots, sizes = _routing.sort_by_expert(chosen, call.gate.experts)
    if name:
        link, ends = (
            Link.of(name, count, call.gate.router.k, kernels[0].shape[0]),
            runs(sizes, name),
        )
        rows, probs = send(link, call.in_transit, call.site.host, x, probs, slots, *ends)
        sizes = ends[1].sizes.sum(0)
    else:
        rows, probs = _routing.spread(x, slots, slots.size, probs)
    rows = _experts.run(call.site, rows, sizes, kernels, states, rng, probs=probs)
    rows = send_back(link, rows, *ends) if name else rows
    return _routing.collect(rows, slots)[0].reshape(shape)


def _token_axes(shape: Sequence[int], sizes: Any, batch: Names, sequence: Names) -> list[Names]:
    """The mesh axes for each axis of tokens. One that divides none of them is left out."""
    left, entries = list(shape), [tuple[str, ...]()] * len(shape)
    for name in dict.fromkeys((*batch, *sequence)):
        order = range(len(shape))[:: 1 if name in batch else -1]
        axis = next((axis for axis in order if left[axis] % sizes[name] == 0), None)
        if axis is not None:
            left[axis] //= sizes[name]
            entries[axis] += (name,)
    return entries


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _on_shards(
    call: Mixture, mesh: Any, axes: tuple[Names, Names], tokens: Arrays, *held: Any
) -> Array:
    """`axes` prefer the first and the last axis of tokens. The experts' axis must split one."""
    name, shape = expert_axis(), tokens[0].shape
    count, entries = math.prod(shape[:-1]), _token_axes(shape[:-1], mesh.shape, *axes)
    if padded := bool(name) and not any(name in entry for entry in entries):
        entries, more = [(str(name),)], ((0, -count % mesh.shape[name]), (0, 0))
        tokens = tuple(
            jnp.pad(each.reshape(count, each.shape[-1]), more, constant_values=filler)
            for each, filler in zip(tokens, (0, 0, -1), strict=True)
        )
    by_token, by_expert = PartitionSpec(*(entry or None for entry in entries)), PartitionSpec(name)
    kernels = tuple(
        w._leaf_specs(by_expert, mesh) if is_quantized(w) else by_expert for w in held[0]
    )
    y = jax.shard_map(
        functools.partial(_on_device, call, name),
        mesh=mesh,
        in_specs=(by_token, kernels, by_expert, PartitionSpec()),
        out_specs=by_token,
    )(tokens, *held)
    return y[:count].reshape(shape) if padded else y


def _through_experts(call: Mixture, tokens: Arrays, *held: Any) -> Array:
    """Sorting is no work for the partitioner, which would give every device all the tokens."""
    mesh, name, resource = current_mesh(), expert_axis(), global_mesh_resource()
    if mesh.manual_axes:  # JAX cannot lower the gradient of one `shard_map` inside another.
        return _on_device(call, name if name in mesh.manual_axes else None, tokens, *held)
    batch, sequence = (
        tuple(n for n in names if mesh.shape.get(n, 1) > 1)
        for names in ((*data_axes(), name), (resource.cp_resource, *tensor_axes()))
    )
    if batch or sequence:
        return _on_shards(call, mesh, (batch, sequence), tokens, *held)
    return _on_device(call, None, tokens, *held)


def _compute(call: Mixture, x: Array, kernel: Array, bias: Array, *held: Any) -> Arrays:
    gate, exact = call.gate, lax.Precision.HIGHEST
    logits = jnp.matmul(x, kernel, precision=exact, preferred_element_type=jnp.float32)
    logits = logits.reshape(-1, gate.experts)
    probs, chosen, _ = _routing.top_k(logits, bias, gate.router)
    loss = jnp.zeros((), jnp.float32)
    if gate.scorer:
        scores, _, best = _routing.top_k(logits, None, gate.scorer)
        counts = best.sum(0, dtype=jnp.int32)
        sizes = len(logits), gate.experts, gate.router.k
        loss = routing.aux_loss(call.site.host, scores, counts, *sizes, gate.coeff)
    tokens = x, *(each.reshape(*x.shape[:-1], gate.router.k) for each in (probs, chosen))
    loads = jnp.zeros(gate.experts, jnp.int32).at[chosen].add(1)
    return _through_experts(call, tokens, *held), loss, loads


def mixture(
    call: Mixture,
    x: Array,
    router: Arrays,
    kernels: Arrays,
    sets: Sequence[QuantizerSet],
    rng: Array,
) -> Arrays:
    """The result, the auxiliary loss, and each expert's tokens. `router` is a kernel and a bias."""
    states = [_state.shared(quantizer_set._state) for quantizer_set in sets]
    out = PartitionSpec(*_partition.explicit_spec(x)), PartitionSpec(), PartitionSpec()
    compute = functools.partial(_compute, call)
    with _watching.scope(sets):
        return _partition.automatically(compute, (x, *router, kernels, states, rng), out)  # type: ignore[no-any-return]
