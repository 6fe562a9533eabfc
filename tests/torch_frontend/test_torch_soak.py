"""What a long run keeps, and how much the host does in each step."""

import gc
import runpy
import weakref

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import narrowcast as nc
import narrowcast.torch as te
from narrowcast.recipe import CustomRecipe
from narrowcast.torch import _layer_host, _watching
from narrowcast_backends import dispatch
from narrowcast_core.plan import Setting
from support import RECIPES, ROOT
from torch_support import DEVICE, assert_equal, linear, quantized, randn, step

pytestmark = pytest.mark.skipif(DEVICE.type != "cpu", reason="tests/gpu has the GPU's soak")


@pytest.fixture(scope="module")
def soak():
    gc.freeze()  # Or each collection would walk all that the earlier tests left.
    yield runpy.run_path(str(ROOT / "benchmarks" / "soak.py"))
    gc.unfreeze()


def test_nothing_keeps_growing(soak):
    result = soak["soak"](soak["with_torch"](block=False), 2000)
    assert result.growth() == {}
    assert result.losses[-24:].max() < result.losses[0] / 10


def test_nor_on_the_cuda_path(soak):
    with dispatch.using(soak["stubbed"]()):
        assert soak["soak"](soak["with_torch"](block=False), 400).growth() == {}


def test_a_leak_is_found(soak, monkeypatch):
    monkeypatch.setattr(_layer_host, "kept", [], raising=False)
    trainer = soak["with_torch"](block=False, names=["off"])

    def leaky(number):
        _layer_host.kept.append(torch.zeros(1))
        return trainer.step(number)

    grown = soak["soak"](trainer._replace(step=leaky), 200).growth()
    assert grown["narrowcast.torch._layer_host.kept"] == 100
    assert grown["device bytes"] == 400
    assert "Python objects" in grown


def test_a_new_function_is_kept_for_as_long_as_a_replay_needs_it(soak):
    def pass_under_others():
        for _ in range(300):
            with quantized(soak["custom"]()):
                pass

    layer, x, g = linear(name="first"), randn(7, 24, grad=True), randn(7, 40)
    recipe = CustomRecipe(lambda role: nc.Cast("e4m3", (1, 16)))
    want, function = step(layer, soak["custom"](), x, g), weakref.ref(recipe.qfactory)
    with quantized(recipe):
        pass_under_others()
        y = checkpoint(layer, x, use_reentrant=False)
    del recipe
    pass_under_others()
    soak["empty_caches"]()
    assert_equal(list(torch.autograd.grad(y, [x, *layer.parameters()], g)), want[1:])
    del y
    soak["empty_caches"]()
    assert function() is None


def test_an_op_outlives_a_dispatch_mode_only_in_a_graph(soak):
    layer, x = linear().requires_grad_(False), randn(7, 24)
    before = len(_layer_host._in_graphs)
    with quantized(CustomRecipe(lambda role: nc.Cast("e4m3", amax_epsilon=0.123))):
        with FlopCounterMode(display=False):
            want = layer(x)
        assert len(_layer_host._in_graphs) == before
        graph = make_fx(layer)(x)
    soak["empty_caches"]()
    assert_equal(graph(x), want)


def test_a_compiled_function_finds_a_recipe_that_the_collector_has_frozen(soak):
    layer, x, recipe = linear(), randn(7, 24), RECIPES["row"]  # Older than the fixture.

    def run(x):
        with te.autocast(recipe=recipe, emulate=True):
            return layer(x)

    assert_equal(torch.compile(run, backend="eager", fullgraph=True)(x), run(x))


def test_trials_of_new_recipes_are_forgotten(soak):
    modes = []
    for _ in range(100):
        for recipe in RECIPES["row"], soak["custom"]():
            with _watching.watching((Setting.of(recipe, True),)):
                modes.append(_watching._mode)
    assert len(set(modes[::2])) == 1  # So one graph serves them all.
    assert len(set(modes[1::2])) == 100
    assert len(_watching._CANDIDATES) == _watching._REMEMBERED


@pytest.mark.parametrize(
    ("name", "calls", "tensors"),
    [("delayed", 133, 11), ("current", 82, 9), ("row", 82, 9), ("block", 82, 9)],
)
def test_the_hosts_work_in_a_step(name, calls, tensors):
    benchmark = runpy.run_path(str(ROOT / "benchmarks" / "host_time.py"))
    with dispatch.using(benchmark["stubbed"]()):
        layer = te.Linear(512, 512, bias=False)
        counts = benchmark["training"](layer, 512, RECIPES[name]).facts()
    assert 0 < counts["calls"] <= calls
    assert 0 < counts["tensors"] <= tensors
