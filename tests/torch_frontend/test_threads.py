"""Threads under different recipes get the bits that each would get alone."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from narrowcast.recipe import DelayedScaling
from torch_support import DEVICE, assert_equal, mlp, quantized, randn, step

RECIPES = "delayed", "block", DelayedScaling(margin=2, amax_compute_algo="most_recent")


def train(model, recipe, reentrant, meet):
    """`meet` is called between the layers: in forward, in backward, and in any replay."""

    def between(module, inputs, y):
        meet()
        if y.requires_grad:
            y.register_hook(lambda _: meet())

    model[1].register_forward_hook(between)
    found = []
    for size in 1, 3, 2:
        x = (randn(7, 32) * size).requires_grad_()
        with quantized(recipe):
            y = model(x) if reentrant is None else checkpoint(model, x, use_reentrant=reentrant)
        y.backward(randn(7, 32, seed=size) / size)
        found += y.detach(), x.grad, {name: t.clone() for name, t in model.state_dict().items()}
    return [*found, *(p.grad for p in model.parameters())]


@pytest.mark.skipif(DEVICE.type != "cpu", reason="a GPU's backward passes share one thread")
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_passes_that_interleave(reentrant):
    barrier, models = threading.Barrier(len(RECIPES), timeout=60), [mlp() for _ in RECIPES]

    def meet():
        barrier.wait()

    with ThreadPoolExecutor(len(RECIPES)) as pool:
        runs = [
            pool.submit(train, model, recipe, reentrant, meet)
            for model, recipe in zip(models, RECIPES, strict=True)
        ]
    for run, recipe in zip(runs, RECIPES, strict=True):
        assert_equal(run.result(), train(mlp(), recipe, reentrant, lambda: None))


def test_one_thread_trains_while_another_compiles():
    x, models, found = randn(7, 32), [mlp(), mlp()], []

    def steps(model):
        return [*(step(model, "delayed", x * size) for size in (1, 3)), model.state_dict()]

    def backend(graph, inputs):
        with ThreadPoolExecutor(1) as pool:
            found.append(pool.submit(steps, models[0]).result())
        return graph

    compiled = torch.compile(lambda x: models[1](x), backend=backend, fullgraph=True)
    with quantized("block"):
        y = compiled(x)
    assert_equal(found, [steps(mlp())])
    assert_equal(y, step(mlp(), "block", x)[0])
