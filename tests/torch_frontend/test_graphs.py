"""`make_graphed_callables` against eager: with CUDA's graphs on a GPU, and else with a model."""

import copy
import io

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import narrowcast.torch as te
import torch_graph_model
from narrowcast.cli.bench import with_torch, workload
from support import RECIPES, every_recipe
from torch_support import DEVICE, assert_equal, linear, mlp, quantized, randn


@pytest.fixture
def graphs(monkeypatch):
    if DEVICE.type == "cpu":
        monkeypatch.setattr("narrowcast.torch._capture.Capturer", torch_graph_model.Capturer)


def graphed(model, name, *samples, **options):
    samples = tuple((x,) for x in samples) if isinstance(model, tuple) else samples
    recipe = RECIPES[name]
    return te.make_graphed_callables(
        model, samples, 1, enabled=True, recipe=recipe, emulate=True, **options
    )


def train(parts, name, microbatches=(None, None), passes_first=True):
    """Every output and gradient of three steps, then the state."""
    torch.manual_seed(5)
    model, seen = torch.nn.ModuleList(parts), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(3):
        for i, first in enumerate(microbatches):
            y = x = (randn(16, 32, seed=4 * step + i) * (step + 1)).requires_grad_()
            with quantized(RECIPES[name]):
                for part in parts:
                    y = part(y) if first is None else part(y, is_first_microbatch=first)
            y.tanh().sum().backward()
            seen += y.detach().clone(), x.grad
        for weight in model.parameters():
            weight.grad = weight.main_grad.clone() if hasattr(weight, "main_grad") else weight.grad
        seen += [weight.grad for weight in model.parameters()]
        optimizer.step(), optimizer.zero_grad()
    return seen, model.state_dict()


@every_recipe
def test_replays_have_the_eager_bits(name, graphs):
    parts = linear(32, 32), torch.nn.Sequential(te.LayerNormMLP(32, 48), torch.nn.Dropout(0.5))
    want, state = train(copy.deepcopy(parts), name), torch.get_rng_state()
    graphed(parts, name, *[randn(16, 32, grad=True) * 100] * 2)
    assert_equal(torch.get_rng_state(), state)
    assert_equal(train(parts, name), want)
    assert [graph.replays for graph in torch_graph_model.Capturer.graphs] in ([6] * 4, [])


@pytest.mark.parametrize("name", ["delayed", "nvfp4"])
def test_cached_weights_and_fused_accumulation(name, graphs):
    def build():
        layer = linear(32, 32, fuse_wgrad_accumulation=True)
        layer.weight.main_grad = torch.ones_like(layer.weight)
        layer.weight.grad_added_to_main_grad = False
        return layer

    layer = build()
    inside = graphed(
        torch.nn.Sequential(layer), name, randn(16, 32, grad=True), fp8_weight_caching=True
    )
    assert layer.weight.main_grad.eq(1).all()
    assert not layer.weight.grad_added_to_main_grad
    got, want = (train([each], name, (True, False, False)) for each in (inside, build()))
    assert_equal((got[0], list(got[1].values())), (want[0], list(want[1].values())))
    assert layer.weight.grad_added_to_main_grad
    assert [graph.replays for graph in torch_graph_model.Capturer.graphs] in ([3, 3, 6, 6], [])
    with pytest.raises(ValueError, match="pass is_first_microbatch"), quantized(name):
        inside(randn(16, 32))


def test_a_converted_model_keeps_its_recipe_and_its_copies_have_no_graphs(graphs):
    stock = torch.nn.Sequential(torch.nn.Linear(32, 32, device=DEVICE))
    model = te.convert(stock, RECIPES["delayed"], emulate=True)
    te.make_graphed_callables(model, (randn(16, 32),), 1)
    torch.save(model, file := io.BytesIO())
    others = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for seed in range(3):
        for each in model, *others:
            each(randn(16, 32, seed=seed)).square().sum().backward()
    for other in others:
        assert_equal(
            (other.state_dict(), other[0].weight.grad), (model.state_dict(), model[0].weight.grad)
        )


def test_other_modes_run_eagerly(graphs):
    model, x = mlp(), randn(16, 32, grad=True)
    eager = copy.deepcopy(model)
    graphed(model, "delayed", x)
    for reentrant in True, False:
        results = []
        for each in model, eager:
            with quantized("delayed"):
                y = checkpoint(each, x, use_reentrant=reentrant)
            y.sum().backward()
            results.append([y, each[0].weight.grad, each.state_dict()])
        assert_equal(*results)
    with torch.no_grad():
        assert_equal(model(x[:3]), eager(x[:3]))
    assert_equal(model.eval()(x[:3]), eager(x[:3]))


def test_misuse(graphs):
    first, second, x = linear(32, 32), linear(32, 32), randn(16, 32, grad=True)
    graphed((first, second), "current", x, x)
    with pytest.raises(ValueError, match=r"under Float8CurrentScaling.*; got no recipe"):
        first(x)
    with quantized("current"):
        with pytest.raises(ValueError, match=r"args\[0\] as .*\(16, 32\).*; got .*\(1, 32\)"):
            first(x[:1])
        with pytest.raises(ValueError, match=r"graphed with args\[0\]; pass those"):
            first(x, True)
        for y in first(second(x)), first(x) + first(x):
            with pytest.raises(RuntimeError, match="has been overwritten"):
                y.sum().backward()
        first.weight.data = first.weight.data.clone()
        with pytest.raises(RuntimeError, match="a parameter was moved"):
            first(x)
    with pytest.raises(ValueError, match="already been graphed"):
        graphed(first, "current", x)
    with pytest.raises(ValueError, match="pass allow_unused_input=True"):
        te.make_graphed_callables(lambda a, b: a * 2, (x, x))
    with pytest.raises(ValueError, match="an entry for each of the 2 callables"):
        te.make_graphed_callables((first, second), ((x,),))
    with pytest.raises(TypeError, match="pass only one"):
        te.make_graphed_callables(first, (x,), enabled=True, fp8_enabled=True)


@pytest.mark.skipif(DEVICE.type == "cuda", reason="needs a machine with no GPU")
def test_without_a_gpu_nothing_changes():
    layer = linear()
    assert graphed(layer, "delayed", randn(7, 24)) is layer
    assert "forward" not in vars(layer)


def test_the_benchmarks_of_graphs_memory_and_experts_run(graphs, monkeypatch):
    monkeypatch.setattr(workload, "ROUNDS", 1)
    monkeypatch.setattr(workload, "_BURST_SECONDS", 0)
    given = ["graph", "memory", "experts"], workload.INTERPRETED, "float32", {"row": RECIPES["row"]}
    experts, graph, memory = map(workload.race, with_torch.workloads(*given))
    assert max(result["speedup"] for name, result in experts.items() if name != "row") == 1
    assert list(graph) == ["float32", "row"]
    held = {name: result["mebibytes_after_forward"] for name, result in memory.items()}
    assert held["checkpoint"] < held["plain"] / 2


def test_a_parameter_before_the_graph_keeps_none_of_its_memory(graphs):
    results = []
    for layer in linear(32, 32), graphed(linear(32, 32), "current", randn(16, 32, grad=True)):
        position = torch.nn.Parameter(randn(16, 32))
        for seed in range(2):
            with quantized("current"):
                layer(position + randn(16, 32, seed=seed)).square().sum().backward()
        results.append(position.grad)
    assert_equal(*results)


def test_tied_fused_weights_hooks_and_a_checkpoint_inside(graphs):
    def build():
        parts = [linear(32, 32, fuse_wgrad_accumulation=True) for _ in range(2)]
        parts[1].weight = parts[0].weight
        parts[0].weight.main_grad = torch.zeros_like(parts[0].weight)
        parts[0].bias.register_hook(lambda g: 2 * g)
        return *parts, te.LayerNormMLP(32, 48, checkpoint=True)

    samples = [randn(16, 32, grad=True)] * 3
    parts = graphed(build(), "delayed", *samples, cache_quantized_params=True)
    assert_equal(*(train(each, "delayed", (True, False)) for each in (parts, build())))
    with quantized("delayed"):
        y = parts[0](samples[0], is_first_microbatch=False)
        y = parts[1](y, is_first_microbatch=True)
    with pytest.raises(RuntimeError, match="with the same is_first_microbatch"):
        y.sum().backward()


@pytest.mark.parametrize("part", ["container", "model", "layer"])
def test_converted_parts_keep_their_own_recipes(part, graphs):
    results = []
    for graph in False, True:
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(32, 32, device=DEVICE) for _ in range(2)))
        te.convert(model, RECIPES["current"], emulate=True)
        te.convert(model[1], RECIPES["delayed"], emulate=True)
        model = {"container": torch.nn.Sequential(model), "model": model, "layer": model[1]}[part]
        if graph:
            te.make_graphed_callables(model, (randn(16, 32),), 1)
        for seed in range(2):
            model(randn(16, 32, seed=seed)).square().sum().backward()
        results.append([model.state_dict(), [weight.grad for weight in model.parameters()]])
    assert_equal(*results)


def test_calibration_is_graphed_or_else_eager(graphs):
    layers, x = [linear(32, 32) for _ in range(3)], randn(16, 32)
    with torch.no_grad():
        te.make_graphed_callables(layers[1], (x * 9,), 1)
        te.make_graphed_callables(layers[2], (x * 9,), 1, calibrating=True, emulate=True)
        with te.autocast(False, calibrating=True, emulate=True):
            got = [(layer(x), layer.state_dict()) for layer in layers]
    assert_equal(got[1:], got[:1] * 2)
    assert sum(graph.replays for graph in torch_graph_model.Capturer.graphs) == x.is_cpu


def test_what_a_replay_would_get_wrong_is_refused(graphs):
    layer, x = linear(32, 32, fuse_wgrad_accumulation=True), randn(16, 32)
    layer.weight.main_grad = torch.zeros_like(layer.weight)
    for function, message in (
        (layer.forward, "would get no gradient"),
        (torch.relu_, "changes an argument in place"),
        (lambda x: te.checkpoint(torch.dropout, x, 0.5, True), "cannot draw random numbers"),
    ):
        with pytest.raises(ValueError, match=message):
            te.make_graphed_callables(function, (x,), 1)
    for change in (
        lambda: setattr(layer.weight, "main_grad", layer.weight.main_grad.clone()),
        lambda: layer.set_extra_state(torch.nn.functional.pad(layer.get_extra_state(), (0, 4))),
        lambda: layer.load_state_dict(layer.state_dict(), assign=True),
    ):
        te.make_graphed_callables(layer, (x,), 1)
        change()
        with pytest.raises(RuntimeError, match="graph it again"):
            layer(x)
        layer.reset()
    frozen, gain = te.make_graphed_callables(torch.tanh, (x,), 1), randn(32, grad=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        (frozen(x) * gain + frozen(2 * x)).sum().backward()
    frozen.reset()
    assert_equal(frozen(x[:2]), x[:2].tanh())


def test_backward_is_captured_outside_torch_autocast(graphs):
    def exact(x):
        with torch.autocast(DEVICE.type, enabled=False):
            return x @ x

    x = randn(8, 8, grad=True)
    with torch.autocast(DEVICE.type, cache_enabled=False):
        results = te.make_graphed_callables(exact, (x,), 1)(x), exact(x)
    assert_equal(*(torch.autograd.grad(y.square().sum(), x) for y in results))
