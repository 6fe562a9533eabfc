"""Whole steps in PyTorch's own graphs. `torch_frontend/test_graphs.py` also runs on a GPU."""

import copy

import pytest

from narrowcast_backends import dispatch
from support import RECIPES, STEADY, every_recipe

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(
    dispatch.current().backend is None or not torch.cuda.is_available(), reason="needs a GPU"
)


def block():
    import narrowcast.torch as te

    return te.TransformerLayer(256, 512, 4, params_dtype=torch.bfloat16, attention_dropout=0)


@every_recipe
def test_a_step_in_a_plain_graph(name):
    import narrowcast.torch as te
    from torch_support import assert_equal, randn, step

    layer = te.LayerNormMLP(256, 512, params_dtype=torch.bfloat16)
    x, g = randn(128, 256).bfloat16(), randn(128, 256, seed=1).bfloat16()
    with torch.cuda.stream(torch.cuda.Stream()):
        step(layer, RECIPES[name], x, g)
    torch.cuda.synchronize()
    eager = copy.deepcopy(layer)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step(layer, RECIPES[name], x, g)
    for seed in range(3):
        x.mul_(2)
        torch.manual_seed(seed)
        graph.replay()
        torch.manual_seed(seed)
        assert_equal(results, step(eager, RECIPES[name], x, g))
    assert_equal(layer.state_dict(), eager.state_dict())


def test_a_graph_that_would_never_move_its_scales_is_refused():
    from torch_support import linear, quantized, randn

    layer, x = linear(), randn(16, 24)
    refused = pytest.raises(RuntimeError, match="would never move them")
    with refused, quantized("delayed"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        layer(x + 1)


@pytest.mark.parametrize("name", ["delayed", "current", "block"])
def test_reduce_overhead(name):
    import narrowcast.torch as te
    from torch_support import assert_equal, randn, step

    eager = te.LayerNormMLP(256, 512, params_dtype=torch.bfloat16)
    compiled = copy.deepcopy(eager)
    compiled.compile(mode="reduce-overhead", fullgraph=True)
    for seed in range(5):
        torch.compiler.cudagraph_mark_step_begin()
        x = randn(128, 256, seed=seed).bfloat16() * (seed + 1)
        assert_equal(step(compiled, name, x), step(eager, name, x))
    assert_equal(compiled.state_dict(), eager.state_dict())


def test_a_graphed_transformer_layer():
    import narrowcast.torch as te
    from torch_support import error, quantized, randn

    eager, x = block(), randn(128, 2, 256).bfloat16().requires_grad_()
    graphed = copy.deepcopy(eager)
    te.make_graphed_callables(graphed, (x,), enabled=True, recipe=STEADY["delayed"])
    for seed in range(3):
        results = []
        for layer in graphed, eager:
            torch.manual_seed(seed)
            with quantized("delayed"):
                y = layer(x)
            results.append([y, *torch.autograd.grad(y, [x, *layer.parameters()], x.detach())])
        assert torch.equal(results[0][0], results[1][0])
        assert error(results[0][1], results[1][1]) < 0.02  # Attention's backward sums with atomics.


def test_offload_frees_memory_and_never_waits():
    import narrowcast.torch as te
    from torch_support import quantized, randn

    layers, x, held = [block() for _ in range(4)], randn(1024, 4, 256).bfloat16(), []
    for enabled in False, False, True, True:
        (context, sync), y = te.get_cpu_offload_context(enabled, 2, 4), x
        before = torch.cuda.memory_allocated()
        torch.cuda.set_sync_debug_mode("error" if held else "default")
        try:
            for layer in layers:
                with quantized("current"), context:
                    y = layer(y)
                y = sync(y)
            held.append(torch.cuda.memory_allocated() - before)
            y.sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert held[3] < 0.6 * held[1]


def test_arguments_on_the_cpu_are_fixed_and_a_shared_pool_is_watched():
    import narrowcast.torch as te
    from torch_support import randn

    x, pool = randn(16, 32, grad=True), torch.cuda.graph_pool_handle()
    scaled = te.make_graphed_callables(torch.mul, (x, torch.tensor(2.0)), pool=pool)
    squashed = te.make_graphed_callables(torch.tanh, (x,), pool=pool)
    with pytest.raises(ValueError, match="fixed to the sample's values"):
        scaled(x, torch.tensor(3.0))
    with pytest.raises(RuntimeError, match="has been overwritten"):
        squashed(scaled(x, torch.tensor(2.0))).sum().backward()
