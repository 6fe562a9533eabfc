"""The same weights and inputs give the same codes in PyTorch and JAX."""

import jax
import numpy as np
import pytest
import torch

import narrowcast as nc
import oracle
from jax_support import layer, quantizers, step
from narrowcast.cli.check import with_jax, with_torch
from support import every_recipe, normal
from torch_support import linear, quantized, saved_tensors


def as_bytes(x):
    return (
        x.cpu().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
        if isinstance(x, torch.Tensor)
        else np.asarray(x)
    ).tobytes()


@every_recipe
def test_layers_save_the_same_codes_for_three_steps(name):
    w, ours, q = normal(48, 150) / 12, linear(150, 48, bias=False), quantizers(name)
    ours.weight.data.copy_(torch.tensor(w))
    pullback = jax.jit(lambda x, w, q: jax.vjp(lambda x, w, q: layer(x, w, None, q), x, w, q)[1])
    run = jax.jit(step(layer))
    for i in range(3):
        x, g = normal(133, 150, seed=i) * (i + 1), normal(133, 48, seed=i)
        inp, outputs = torch.tensor(x, device=ours.weight.device, requires_grad=True), []
        with quantized(name):
            saved = saved_tensors(lambda: outputs.append(ours(inp)))  # noqa: B023
        held = {as_bytes(leaf) for leaf in jax.tree.leaves(pullback(x, w.T, q))}
        assert len(saved) >= 4
        assert {as_bytes(t) for t in saved} <= held
        y, dx, dw, _, q = run(g, x, w.T, None, q)
        gradients = torch.autograd.grad(outputs[0], (inp, ours.weight), inp.new_tensor(g))
        for a, b in zip((outputs[0], *gradients), (y, dx, dw.T), strict=True):
            assert oracle.error(with_torch.numpy(a), b) < (1e-3 if a.is_cuda else 1e-6)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_same_seed_rounds_alike(dtype):
    cast = nc.recipe.NVFP4BlockScaling().plan().wgrad.lhs.transposed()
    a, b = (
        f.numpy(nc.quantize(f.move(f.array(normal(70, 33), dtype)), cast, seed=5).codes())
        for f in (with_torch, with_jax)
    )
    np.testing.assert_array_equal(a, b)
