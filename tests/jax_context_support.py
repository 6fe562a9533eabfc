"""Runs the oracle's cases with their rows split over a mesh."""

import collections
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import narrowcast.jax as te
from attention_oracle import packing
from narrowcast.jax.attention import SequenceDescriptor, dot_product_attention

ROLES = {"d": "dp_resource", "c": "cp_resource", "t": "tp_resource"}


def mesh_of(how, **sizes):
    kind = AxisType.Explicit if how == "explicit" else AxisType.Auto
    devices = jax.devices()[: math.prod(sizes.values())]
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (kind,) * len(sizes), devices=devices)


def roles(*names):
    return te.sharding.global_shard_guard(te.MeshResource(**{ROLES[name]: name for name in names}))


def dealt(length, size, order):
    """Which token goes where."""
    tokens = np.arange(length)
    if order == "striped":
        return np.concatenate([tokens[rank::size] for rank in range(size)])
    chunks = np.split(tokens, 2 * size) if order == "balanced" else ()
    return np.hstack([(*chunks[r], *chunks[-1 - r]) for r in range(size)]) if chunks else tokens


def sent(compiled):
    """For each kind of collective, the floating-point numbers in all its results."""
    counts = collections.Counter()
    kinds = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    for shapes, kind in re.findall(rf"= (.*?) ({kinds})(?:-start)?\(", compiled.as_text()):
        for shape in re.findall(r"f\d+\[([\d,]*)\]", shapes):
            counts[kind] += math.prod(map(int, re.findall(r"\d+", shape)))
    return counts


def _mapped(attend, size):
    def mapped(*operands):
        parts = (a.reshape(len(a), size, -1, *a.shape[2:]) for a in operands[:3])
        each = jax.vmap(lambda *a: attend(*a, *operands[3:]), 1, 1, axis_name="c")
        out, largest = each(*parts)
        return jax.lax.collapse(out, 1, 3), largest[:, 0]

    return mapped


def run(case, how="auto", order="", strategy="ring", packed=0, dtype=np.float32, **sizes):
    """What `assert_matches` takes, and the compiled step.

    `how` is "auto", "explicit", "manual", "partly" manual, "unnamed" for no MeshResource, or
    "mapped" for `vmap` on one device. `packed` is the length of one row for all the sequences.
    """
    (q, k, v, bias, sinks), grad, hidden = case.arrays()
    d, c, t = (name if name in sizes else None for name in "dct")
    size, count = sizes.get("c", 1), len(case.queries)
    rows, columns = (dealt(packed or a.shape[1], size, order) for a in (q, k))
    shapes = [a.shape for a in (grad, q, k, v)]
    given, given_spec = hidden[:, :, rows][..., columns] if not packed else None, P(d, None, c)
    if packed:
        _, tokens, places = packing(case.queries, 1)

        def pack(x, fill):
            row = np.full((1, packed, *x.shape[2:]), fill, x.dtype)
            row[0, places] = x[tokens]
            return row

        q, k, v, grad = pack(q, np.nan), pack(k, np.nan), pack(v, np.nan), pack(grad, 1)
        ids, positions = np.indices((count, max(case.queries)))
        given = pack(ids + 1, 0)[:, rows], pack(positions, 0)[:, rows]
        given, given_spec = SequenceDescriptor.from_segment_ids_and_pos(*given), P(d, c)
    elif case.mask != "arbitrary":
        given = SequenceDescriptor.from_seqlens(tuple(map(np.array, case.lengths)))
        given_spec = P(d)
    bias = bias if packed else bias[:, :, rows][..., columns]
    arrays = [a.astype(dtype) for a in (q[:, rows], k[:, columns], v[:, columns], bias, sinks)]
    keys = P(d, c, t if k.shape[2] % sizes.get("t", 1) == 0 else None)
    specs = P(d, c, t), keys, keys, P(None, t, None if packed else c), P(t), given_spec

    def attend(q, k, v, bias, sinks, given):
        result = dot_product_attention(
            *(q, k, v, given, bias if "scale" in case.bias else None),
            attn_mask_type=case.mask,
            attn_bias_type=case.bias,
            window_size=case.window,
            softmax_type=case.softmax,
            softmax_offset=sinks if case.softmax == "learnable" else None,
            return_max_logit=case.max_logit,
            context_parallel_axis=c or "",
            context_parallel_causal_load_balanced=bool(order),
            context_parallel_strategy=strategy,
        )
        out, largest = result if case.max_logit else (result, jnp.zeros(q.shape[2]))
        return out, jax.lax.pmax(largest, d) if d and how == "manual" else largest

    if how in ("manual", "partly"):
        names = set(sizes) if how == "manual" else {c or d}

        def within(spec):
            return P(*(name if name in names else None for name in spec))

        ends = {"in_specs": specs, "out_specs": (specs[0], P(t))}
        attend = jax.shard_map(attend, axis_names=names, **jax.tree.map(within, ends))

    if how == "mapped":
        attend, sizes = _mapped(attend, size), dict.fromkeys(sizes, 1)

    def step(grad, *operands):
        *floats, given = operands
        out, pullback, largest = jax.vjp(lambda *a: attend(*a, given), *floats, has_aux=True)
        return out, largest, pullback(grad)

    with jax.set_mesh(mesh_of(how, **sizes)), roles(*(() if how == "unnamed" else sizes)):
        placed = jax.device_put((grad[:, rows].astype(dtype), *arrays, given), (specs[0], *specs))
        compiled = jax.jit(step, out_shardings=(specs[0], P(t), specs[:5])).lower(*placed).compile()
        out, largest, grads = jax.tree.map(lambda x: np.asarray(x, np.float32), compiled(*placed))

    def restored(x, order, shape):
        x = x[:, np.argsort(order)]
        if not packed:
            return x
        whole = np.zeros(shape, np.float32)
        whole[tokens] = x[0, places]
        return whole

    out, *rest = map(restored, (out, *grads[:3]), (rows, rows, columns, columns), shapes)
    d_bias = grads[3] if packed else grads[3][:, :, np.argsort(rows)][..., np.argsort(columns)]
    return (out, largest, (*rest, d_bias, grads[4])), compiled
