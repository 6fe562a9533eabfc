"""Stock checkpoints and torch.compile give eager's bits, state included."""

import functools
import gc

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import narrowcast.torch as te
from narrowcast.recipe import DelayedScaling
from narrowcast.torch._delayed import Region
from narrowcast.torch._host import capabilities
from support import RECIPES, every_recipe
from torch_support import DEVICE, assert_equal, error, history, linear, mlp, quantized, randn

both_modes = pytest.mark.parametrize("reentrant", [False, True])


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def train(model, forward, steps=3, rows=lambda step: 20):
    """Two microbatches in flight, whose backward passes come outside `autocast`, last first."""
    torch.manual_seed(1)
    seen = []
    for i in range(steps):
        xs = [randn(rows(i), 32, seed=i).mul(size + i).requires_grad_() for size in (1, 3)]
        ys = [forward(x) for x in xs]
        for x, y in zip(xs[::-1], ys[::-1], strict=True):
            model.zero_grad()
            y.square().sum().backward()
            seen += [y.detach(), x.grad, *(p.grad for p in model.parameters())]
            seen += [value.clone() for value in model.state_dict().values()]
    return seen


def within(name, function):
    return quantized(RECIPES.get(name, name))(function)


def plain(name, **options):
    model = mlp()
    return train(model, within(name, model), **options)


def saving(reentrant, function, **options):
    return functools.partial(checkpoint, function, use_reentrant=reentrant, **options)


def compiled(function, backend="aot_eager"):
    return torch.compile(function, fullgraph=True, backend=backend)


@every_recipe
@both_modes
def test_checkpoint_inside_and_around_autocast(name, reentrant):
    inside, around, want = mlp(), mlp(), plain(name)
    assert_equal(train(inside, within(name, saving(reentrant, inside))), want)
    assert_equal(train(around, saving(reentrant, within(name, around))), want)


@pytest.mark.backend
@both_modes
@pytest.mark.parametrize("inner", [False, True])
def test_nested_checkpoints_with_several_regions(reentrant, inner):
    def build(model, outer, wrap):
        first, second = within("delayed", wrap(model[0])), wrap(within("delayed", model[2]))
        return outer(lambda x: first(second(model[1](first(x)))))

    a, b = mlp(), mlp()
    want = train(a, build(a, lambda f: f, lambda f: f), steps=2)
    got = train(
        b, build(b, functools.partial(saving, reentrant), functools.partial(saving, inner)), steps=2
    )
    assert_equal(got, want)


@both_modes
def test_a_replay_ignores_the_autocast_around_backward(reentrant):
    def run(wrap):
        model, x = mlp(), randn(7, 32, grad=True)
        with quantized("delayed"):
            hidden = wrap(model[0])(x)
            with te.autocast(enabled=False):
                y = wrap(model[2])(hidden)
            with quantized("mxfp4"):
                y.square().sum().backward()
        return x.grad, model[2].weight.grad, model.state_dict()

    assert_equal(run(functools.partial(saving, reentrant)), run(lambda f: f))


def test_replays_under_other_hooks_and_of_layers_that_need_no_gradient():
    def run(wrap):
        frozen, gain = linear(32, 32).requires_grad_(False), randn(32, grad=True)

        def block(x):
            with torch.autograd.graph.save_on_cpu():
                hidden = frozen(x)
            return (hidden * gain).sin()

        with quantized("delayed"):
            y = wrap(block)(randn(7, 32))
        return torch.autograd.grad(y.sum(), gain)

    assert_equal(run(functools.partial(saving, False)), run(lambda f: f))


def test_selective_checkpoint():
    model = mlp()
    contexts = functools.partial(
        create_selective_checkpoint_contexts, [torch.ops.aten.tanh.default]
    )
    assert_equal(
        train(model, within("delayed", saving(False, model, context_fn=contexts))), plain("delayed")
    )


@both_modes
def test_checkpoint_with_cached_weights_and_fused_accumulation(reentrant):
    def run(wrap):
        layer = linear(32, 32, fuse_wgrad_accumulation=True)
        layer.weight.main_grad = torch.ones_like(layer.weight)
        for first in True, False, True, False:
            f = wrap(functools.partial(layer, is_first_microbatch=first))
            with quantized("delayed"):
                y = f(f(randn(7, 32, grad=True)))
            y.sum().backward()
        return layer.weight.main_grad, layer.state_dict()

    assert_equal(run(functools.partial(saving, reentrant)), run(lambda f: f))


@both_modes
def test_what_replays_need_is_freed_with_the_graph(reentrant):
    def regions():
        return sum(type(o) is Region for o in gc.get_objects())

    model = mlp()
    gc.collect()
    before = regions()
    ys = [within("delayed", saving(reentrant, model))(randn(7, 32, grad=True)) for _ in range(3)]
    assert regions() == before + 3
    ys.pop().sum().backward()
    del ys
    assert regions() == before


@every_recipe
def test_compile_equals_eager_and_compiles_once(name):
    model, counter = mlp(), CompileCounterWithBackend("aot_eager")
    assert_equal(
        train(model, within(name, compiled(model, counter)), steps=4), plain(name, steps=4)
    )
    assert counter.frame_count == 1


@pytest.mark.backend
@pytest.mark.parametrize("name", ["delayed", "block"])
def test_inductor_with_changing_rows(name):
    def run(wrap):
        model = torch.nn.Sequential(linear(32, 48, bias=False), linear(48, 32, bias=False))
        return train(model, within(name, wrap(model)), steps=4, rows=lambda i: (20, 33, 64, 7)[i])

    counter = CompileCounterWithBackend("inductor")
    assert_equal(run(functools.partial(compiled, backend=counter)), run(lambda f: f))
    # The second has a symbolic row count. A chip that reads 64 rows turned has a third for them.
    assert counter.frame_count == 2 + capabilities()._turns(RECIPES[name].plan())


@both_modes
@pytest.mark.parametrize("name", ["delayed", "nvfp4"])
def test_compile_and_checkpoint_nested_either_way(name, reentrant):
    a, b, c, want = mlp(), mlp(), mlp(), plain(name)
    assert_equal(train(a, within(name, saving(reentrant, compiled(a)))), want)
    assert_equal(train(b, saving(reentrant, within(name, compiled(b)))), want)
    whole = compiled(lambda x: checkpoint(c, x, use_reentrant=reentrant))
    assert_equal(train(c, within(name, whole)), want)


def test_a_compiled_model_follows_the_recipe():
    model, twin, x = mlp(), mlp(), randn(7, 32)
    fast = compiled(model)
    recipes = (
        "current",
        "mxfp4",
        DelayedScaling(),
        DelayedScaling(2),
        DelayedScaling(amax_history_len=1500),
    )
    for recipe in (*recipes, *recipes):
        assert_equal(within(recipe, fast)(x), within(recipe, twin)(x))
        assert_equal(fast(x), twin(x))
    assert_equal(model.state_dict(), twin.state_dict())


def test_autocast_inside_the_compiled_function():
    model, twin, x = mlp(), mlp(), randn(7, 32)

    def forward(x, recipe):
        with te.autocast(recipe=recipe, emulate=True):
            return model(x)

    for name in "current", "block", "current":
        assert_equal(compiled(forward)(x, RECIPES[name]), within(name, twin)(x))
    assert_equal(compiled(within("row", model))(x), within("row", twin)(x))
    with pytest.raises(torch._dynamo.exc.Unsupported, match="around the compiled function"):
        compiled(forward)(x, RECIPES["delayed"])
    for _ in range(2):
        got = torch.compile(forward, backend="aot_eager")(x, RECIPES["delayed"])
        assert_equal(got, within("delayed", twin)(x))
    assert len(history(model[0], 0)) == 2


@pytest.mark.parametrize("name", ["current", "delayed"])
def test_a_graph_break_inside_autocast(name):
    def run(wrap):
        model = mlp()

        def forward(x):
            with te.autocast(recipe=RECIPES[name], emulate=True):
                hidden = model[0](x)
                torch._dynamo.graph_break()
                return model[2](torch.compiler.disable(model[:2])(x) + hidden)

        return train(model, wrap(forward))

    assert_equal(run(functools.partial(torch.compile, backend="aot_eager")), run(lambda f: f))


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_compile_with_cached_weights_fused_accumulation_and_torch_autocast(backend):
    def run(wrap):
        layer = linear(32, 48, bias=False, fuse_wgrad_accumulation=True)
        layer.weight.main_grad = torch.ones_like(layer.weight)
        f, seen = wrap(layer), []
        for first in True, False, False, True, False:
            with torch.autocast(DEVICE.type, torch.bfloat16), quantized("delayed"):
                y = f(randn(2, 5, 32, seed=len(seen)), is_first_microbatch=first)
            y.backward(y.detach())
            seen += [y, layer.weight.main_grad.clone()]
            layer.weight.data.mul_(0.9)
        assert layer.weight.grad is None
        return seen

    for got, want in zip(
        run(functools.partial(compiled, backend=backend)), run(lambda f: f), strict=True
    ):
        assert error(got, want.float()) < 1e-6


@pytest.mark.parametrize("routed", [False, True])
def test_a_row_count_that_depends_on_data(routed):
    model, x = te.MoE(32, 32, 2, 1) if routed else mlp(), randn(20, 32, grad=True)
    chosen = torch.arange(20, device=DEVICE) % 3 > 0

    def forward(x):
        return model(x[chosen])[0] if routed else model(x[chosen])

    results = []
    for run in forward, torch.compile(forward, fullgraph=True, backend="aot_eager"):
        y = within("current", run)(x)
        results.append([y, *torch.autograd.grad(y.square().sum(), [x, *model.parameters()])])
    assert_equal(*results)


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    model, x = mlp(), randn(20, 32)
    with quantized("current"):
        exported, want = torch.export.export(model, (x,), strict=strict), model(x)
    assert not torch.equal(want, model(x))
    assert torch.equal(exported.module()(x), want)
