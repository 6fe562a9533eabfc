"""The core's split products, against the same layer on one device."""

import torch
import torch.distributed as dist

import narrowcast as nc
import narrowcast.torch as te
from narrowcast.recipe import Plan, Product
from narrowcast.torch import _functional
from narrowcast.torch._collectives import as_group
from narrowcast_core.layers.parallel import Split
from ranks import run
from support import RECIPES
from torch_support import randn

_TILES, _WHOLE = nc.Cast("e4m3", (32, 32)), nc.Cast("e4m3")
_ODD = nc.Cast("e2m1", (1, 0), stochastic=True)
PLANS = RECIPES | {
    "none": None,
    "tiles": Plan(*[Product(_TILES, _TILES)] * 3),
    "stochastic": Plan(*[Product(_ODD, _ODD)] * 3),
    "precise dw": Plan(Product(_WHOLE, _WHOLE), Product(_WHOLE, _WHOLE), None),
    "precise y": Plan(None, Product(_WHOLE, _WHOLE), Product(_TILES, _TILES)),
    "dequantized": Plan(Product(_TILES, _WHOLE), None, None, dequantize_saved=True),
}


def shard(x, axis):
    return x if axis is None else x.chunk(dist.get_world_size(), axis)[dist.get_rank()]


def summed(x):
    dist.all_reduce(x)
    return x


def step(name, kind, tensors, g, split, frozen):
    owner = te.LayerNormMLP(1, 1)
    tensors = {k: t.clone().requires_grad_(k not in frozen) for k, t in tensors.items()}
    x, w, b, w2, b2, gain = map(tensors.get, ("x", "w", "b", "w2", "b2", "gain"))
    norm = None if gain is None else _functional.Norm("rmsnorm", gain, None, 1e-5)
    torch.manual_seed(1)
    with te.autocast(name != "none", recipe=PLANS[name], emulate=True):
        if kind == "mlp":
            y = _functional.mlp(owner, x, [w], [b], w2, b2, "relu", norm, split=split)
        else:
            y = _functional.dense(
                owner, x, [w], [b], norm, keep_input="kept" in frozen, split=split
            )
    y.backward(g)
    return {"y": y.detach()} | {k: t.grad for k, t in tensors.items() if k not in frozen}


def compare(name, kind, rows, sequence=False, chunks=1, outside=False, frozen=()):
    world = dist.get_world_size()
    wide, s = (128 if name == "block" else 32) * world, 0 if sequence else None
    x, g = randn(rows * world, wide if kind == "row" else 24), randn(rows * world, 24, seed=1)
    if kind == "row":
        tensors = {"x": x, "w": randn(24, wide, seed=2), "b": randn(24)}
        axes, partial = {"x": 1, "w": 1, "y": s}, ["b"] * sequence + ["y"] * outside
    else:
        tensors = {"x": x, "w": randn(wide, 24, seed=2), "b": randn(wide), "gain": randn(24)}
        axes, partial = {"x": s, "w": 0, "b": 0, "y": 1}, ["gain"] * sequence
        partial += ["x", "gain"] * outside
    if kind == "column":
        g = randn(rows * world, wide, seed=1)
    if kind == "mlp":
        tensors |= {"w2": randn(24, wide, seed=3), "b2": randn(24, seed=4)}
        axes, partial = axes | {"w2": 1, "y": s}, partial + ["b2"] * sequence + ["y"] * outside
    mode = "row" if kind == "row" else "column"
    split = Split(as_group(dist.group.WORLD), mode, sequence, chunks, outside)
    shards = {k: shard(t, axes.get(k)) for k, t in tensors.items()}
    want = step(name, kind, tensors, g, None, frozen)
    got = step(name, kind, shards, shard(g, axes["y"]), split, frozen)
    for k, value in got.items():
        expected = shard(want[k], axes.get(k))
        value = summed(value) if k in partial else value
        where = name, kind, rows, split, frozen, k
        assert value.shape == expected.shape, where
        # fp32 sums in another order, and nothing else.
        assert (value - expected).norm() <= 2e-6 * expected.norm(), where


def every_split(names):
    for name in names:
        for kind in "column", "row":
            compare(name, kind, 5)
            compare(name, kind, 128 if name == "block" else 32, sequence=True, chunks=3)
            for rows in 0, 5, 16:
                compare(name, kind, rows, sequence=True)
        compare(name, "mlp", 32, sequence=True, chunks=2)


def test_split_products_match_one_device():
    run(2, every_split, list(PLANS))


def options():
    for name in "none", "current", "mxfp8":
        for kind in "column", "row", "mlp":
            compare(name, kind, 5, outside=True)
            compare(name, kind, 5, chunks=2)
            for frozen in (
                ["x", "gain"],
                ["w", "w2"],
                ["x", "gain", "w", "b"][: 3 + (kind == "mlp")],
                ["kept"],
            ):
                compare(name, kind, 32, sequence=True, chunks=2, frozen=frozen)


def test_sums_left_to_the_caller_and_frozen_operands():
    run(2, options)
