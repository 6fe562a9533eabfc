"""Tensor-parallel layers beside the same layers on one device. These run inside `ranks.run`."""

import torch
import torch.distributed as dist

import narrowcast.torch as te
from support import STEADY
from torch_support import randn


def shard(x, axis, sections=1):
    """This rank's part of each of some equal sections of an axis."""
    if axis is None or axis < 0:
        return x
    parts = [s.chunk(dist.get_world_size(), axis)[dist.get_rank()] for s in x.chunk(sections, axis)]
    return torch.cat(parts, axis)


def shard_like(model, name, whole):
    owner, _, key = name.rpartition(".")
    activation = getattr(model.get_submodule(owner), "activation", "")
    gated = key.startswith("fc1") and activation.endswith("glu")
    return shard(whole, getattr(model.get_parameter(name), "partition_dim", None), 1 + gated)


def pair(kind, *sizes, parallel, **options):
    """A whole layer with random parameters, and this rank's shard of it."""
    torch.manual_seed(0)
    whole = kind(*sizes, **options)
    part = kind(*sizes, **options, **{"tp_group": dist.group.WORLD} | parallel)
    with torch.no_grad():
        for i, (name, p) in enumerate(whole.named_parameters()):
            p.copy_(randn(*p.shape, seed=i) * (p.shape[-1] ** -0.5 if p.dim() == 2 else 1))
            part.get_parameter(name).copy_(shard_like(part, name, p))
    return whole, part


def context(name):
    return te.autocast(name is not None, recipe=STEADY.get(name, name), emulate=True)


def gradients(model, name, x, g, call=None):
    model.zero_grad()
    x = x.clone().requires_grad_()
    torch.manual_seed(1)
    with context(name):
        y = (model if call is None else call)(x)
    y.backward(g)
    if group := getattr(model, "tp_group", None):
        te.distributed.sum_sequence_parallel_grads(model, group)
    return {"y": y.detach(), "x": x.grad} | {k: p.grad for k, p in model.named_parameters()}


def assert_near(got, want, where, tolerance=1e-5):
    """By default, what fp32 sums in another order come to over a few products."""
    assert got.shape == want.shape, where
    error, size = (got - want).norm(), want.norm()
    assert error <= tolerance * size, (where, error / size)


def compare(whole, part, name, x, axes, width=None, call=lambda model: model):
    """`axes` are those along which the input and the output are split."""
    g = randn(*x.shape[:-1], width or x.shape[-1], seed=7).to(x)
    want = gradients(whole, name, x, g, call(whole))
    got = gradients(part, name, shard(x, axes[0]), shard(g, axes[1]), call(part))
    for key, axis in zip("xy", axes, strict=True):
        assert_near(got.pop(key), shard(want.pop(key), axis), (name, key))
    for key, value in want.items():
        if value is None:
            assert got[key] is None
        elif not key.endswith(("key_bias", "k_norm.bias")):  # Softmax ignores those.
            assert_near(got[key], shard_like(part, key, value), (name, key))
