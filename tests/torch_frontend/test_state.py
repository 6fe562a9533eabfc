"""Delayed scaling's state: when it moves, and how it is copied, saved and loaded."""

import copy
import io
import pickle
import threading
from dataclasses import dataclass

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import narrowcast.torch as te
import oracle
from narrowcast.recipe import DelayedScaling, Float8CurrentScaling, Format, Recipe
from narrowcast.torch.fp8 import FP8GlobalStateManager
from support import RECIPES, every_recipe, plan_here
from torch_support import (
    DEVICE,
    assert_equal,
    error,
    fp32_step,
    history,
    linear,
    mlp,
    quantized,
    randn,
    scales,
    step,
)


@pytest.mark.backend
@pytest.mark.parametrize(
    ("length", "margin", "algo"),
    [(1024, 0, "max"), (3, 1, "max"), (1, 0, "max"), (2000, 2, "most_recent")],
)
def test_scales_follow_the_oracle(length, margin, algo):
    recipe, layer = DelayedScaling(margin, Format.HYBRID, length, algo), linear(32, 16, bias=False)
    plan = plan_here(recipe)
    names = plan.fprop.lhs.format, plan.fprop.rhs.format, plan.dgrad.lhs.format
    states = [oracle.Delayed(oracle.largest(name), length, margin, algo) for name in names]
    for i, size in enumerate([1, 8, 2, 0, 0.5, 0.25, 1]):
        tensors = randn(9, 32, seed=i) * size, layer.weight.detach(), randn(9, 16, seed=i) / (i + 1)
        got = step(layer, recipe, tensors[0], tensors[2])
        x, w, g = (
            s.values(t.cpu().numpy(), n) for s, t, n in zip(states, tensors, names, strict=True)
        )
        for result, want in zip(got, (x @ w.T, g @ w, g.T @ x), strict=True):
            assert oracle.error(result.cpu(), want) < 1e-3 if want.any() else not result.any()
        for state in states:
            state.update()
        assert scales(layer) == [state.s for state in states]
        assert history(layer, 0) == [amax for amax in states[0].h if amax]


def test_the_recipes_own_functions():
    def halved(amax, scale, top, recipe):
        return top / amax / 2**recipe.margin / 2

    recipe = DelayedScaling(1, Format.HYBRID, 4, lambda h: h.sum(), halved)
    layer = linear(device="cpu")
    for size in 1, 3:
        with quantized(recipe):
            layer(torch.full((2, 24), float(size)))
    assert scales(layer)[0] == 448 / 4 / 4


def test_scales_move_once_as_the_outermost_region_ends_and_only_when_training():
    layer, idle, x = linear(), linear(), torch.ones(2, 24, device=DEVICE)
    with quantized("delayed"):
        with quantized("delayed"):
            layer(2 * x)
        assert scales(layer)[0] == 1
        layer(x)
    assert (scales(layer)[::2], history(layer, 0)) == ([224, 1], [2])
    for mode in torch.no_grad, torch.inference_mode:
        with mode(), quantized("delayed"):
            layer(4 * x)
        assert scales(layer)[0] == 224
    assert scales(idle) == [1, 1, 1]


def test_changing_recipe_from_step_to_step():
    layer, x = linear(), randn(32, 24)
    step(layer, DelayedScaling(), 8 * x)
    step(layer, DelayedScaling(amax_history_len=1), x)
    assert scales(layer)[0] == pytest.approx(448 / x.abs().max().item())
    for recipe in "mxfp8", "current", Float8CurrentScaling(fp8_format=Format.E4M3):
        assert_equal(step(layer, recipe, x), step(linear(), recipe, x))


@pytest.mark.backend
def test_a_scale_fitted_to_one_format_is_refitted_to_another():
    layer, x, g = linear(), randn(32, 24), randn(32, 40)
    step(layer, DelayedScaling(), x, g)
    got = step(layer, DelayedScaling(fp8_format=Format.E4M3), x, g)
    assert error(got[1], fp32_step(layer, x, g)[1]) < 0.06


def test_an_exception_leaves_nothing_behind():
    layer, x = linear(), randn(7, 24)

    def fail_in_forward():
        with quantized("delayed"):
            layer(100 * x)
            raise KeyError

    with pytest.raises(KeyError):
        fail_in_forward()
    assert not FP8GlobalStateManager.is_fp8_enabled()
    assert_equal(layer.state_dict(), linear().state_dict())

    inp = randn(7, 24, grad=True) * 1
    inp.register_hook(lambda _: {}[0])
    with quantized("delayed"):
        y = layer(inp)
    with pytest.raises(KeyError) as kept:
        y.sum().backward()
    step(layer, "delayed", x)
    assert kept.value
    assert scales(layer)[2] != 1


@every_recipe
def test_copies_continue_alike_and_apart(name):
    model, x = mlp(), randn(7, 32)
    for i in range(2):
        step(model, name, x * (i + 1))
    file = io.BytesIO()
    torch.save([model, model.state_dict()], file)
    pickled, state = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    loaded, assigned = mlp(), mlp(device="meta")
    loaded.load_state_dict(state)
    assigned.load_state_dict(copy.deepcopy(state), assign=True)
    before = copy.deepcopy(model.state_dict())
    results = [
        step(twin, name, 5 * x) for twin in (copy.deepcopy(model), pickled, loaded, assigned)
    ]
    assert_equal(model.state_dict(), before)
    assert_equal(results, [step(model, name, 5 * x)] * 4)


def test_state_stays_fp32_and_keeps_its_size():
    layer = linear()
    size = layer.state_dict()["_extra_state"].shape
    step(layer, DelayedScaling(amax_history_len=16), randn(7, 24))
    before = layer.state_dict()["_extra_state"].clone()
    for change in layer.bfloat16, layer.half, lambda: layer.to("cpu", torch.float32):
        assert_equal(change().state_dict()["_extra_state"].cpu(), before.cpu())
    assert before.shape == size
    assert layer.state_dict()["weight"].data_ptr() == layer.weight.data_ptr()


def test_a_longer_history_loads_and_a_foreign_state_is_refused_whole():
    source, layer = linear(seed=1), linear()
    step(source, DelayedScaling(amax_history_len=2000), randn(7, 24))
    foreign = source.state_dict() | {"_extra_state": torch.ones(9, dtype=torch.uint8)}
    with pytest.raises(ValueError, match=r"torch.uint8 \(9,\)"):
        layer.load_state_dict(foreign)
    assert_equal(layer.state_dict(), linear().state_dict())
    layer.load_state_dict(source.state_dict())
    assert_equal(layer.state_dict(), source.state_dict())
    layer.load_state_dict(source.state_dict() | {"_extra_state": torch.empty(0, dtype=torch.uint8)})
    assert scales(layer) == [1, 1, 1]


@pytest.mark.parametrize("way", ["to_empty", "reset", "load", "assign"])
def test_meta_device(way):
    with torch.device("meta"):
        layer = linear()
        with quantized("delayed"):
            assert layer(torch.empty(3, 24)).shape == (3, 40)
    stock = {key: value for key, value in linear().state_dict().items() if key != "_extra_state"}
    if way in ("to_empty", "load"):
        layer.to_empty(device=DEVICE)
    if way in ("to_empty", "reset"):
        torch.manual_seed(0)
        layer.reset_parameters()
    else:
        layer.load_state_dict(stock, assign=way == "assign")
    assert_equal(layer.state_dict(), linear().state_dict())
    assert_equal(step(layer, "delayed", randn(7, 24)), step(linear(), "delayed", randn(7, 24)))


def test_the_default_initialisation():
    layer = te.Linear(256, 256)
    assert layer.weight.std().item() == pytest.approx(0.023, rel=0.02)
    assert not layer.bias.any()


def test_threads_keep_their_own_recipes():
    names, x = ("delayed", "block", "delayed"), randn(7, 32)
    models, results, barrier = [mlp() for _ in names], {}, threading.Barrier(3)
    for model in models:
        model[1].register_forward_hook(lambda *_: (barrier.wait(30), None)[1])

    def train(i):
        results[i] = [step(models[i], names[i], x * size) for size in (1, 2, 3)]

    threads = [threading.Thread(target=train, args=(i,)) for i in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for i, name in enumerate(names):
        alone = mlp()
        assert_equal(results[i], [step(alone, name, x * size) for size in (1, 2, 3)])


def test_new_weights_without_a_state_start_their_scales_afresh():
    layer = linear()
    step(layer, "delayed", randn(7, 24))
    layer.load_state_dict({"bias": layer.bias}, strict=False)
    assert scales(layer) != [1, 1, 1]
    layer.load_state_dict(torch.nn.Linear(24, 40).state_dict())
    assert scales(layer) == [1, 1, 1]


def test_scales_outlast_the_shard_that_brings_their_weights():
    source, layer = linear(), linear(seed=1)
    step(source, "delayed", randn(7, 24))
    for key in "_extra_state", "bias", "weight":
        layer.load_state_dict({key: source.state_dict()[key]}, strict=False)
    assert_equal(layer.state_dict(), source.state_dict())


def test_a_state_that_overflowed_in_half_precision_is_refused():
    layer = linear()
    step(layer, "delayed", randn(7, 24), randn(7, 40) / 100)
    with pytest.raises(ValueError, match="not positive and finite"):
        layer.load_state_dict({key: value.half() for key, value in layer.state_dict().items()})


def test_evaluating_inside_a_reentrant_checkpoint_moves_no_scale():
    layer = linear()
    with torch.no_grad():
        checkpoint(quantized("delayed")(layer), randn(7, 24, grad=True), use_reentrant=True)
    assert scales(layer) == [1, 1, 1]


def test_leaving_meta_keeps_ties_and_attributes():
    a, b = linear(device="meta", bias=False), linear(device="meta")
    b.weight, a.weight.label = a.weight, "tied"
    a.reset_parameters()
    b.reset_parameters()
    assert b.weight is a.weight
    assert (b.weight.label, b.weight.device, a.bias.device) == ("tied", DEVICE, DEVICE)


def test_a_lambda_initialiser_survives_a_copy_and_does_not_stop_a_save():
    layer = te.Linear(4, 4, init_method=lambda w: w.fill_(2))
    twin, loaded = copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))
    twin.weight.data.zero_()
    twin.reset_parameters()
    assert_equal([twin.weight, loaded.weight], [layer.weight] * 2)
    with pytest.raises(RuntimeError, match="could not be saved"):
        loaded.reset_parameters()


def test_a_users_recipe_class_is_read_at_each_entry():
    @dataclass
    class Scheduled(Recipe):
        name: str

        def plan(self):
            return RECIPES[self.name].plan()

    recipe, x = Scheduled(""), randn(7, 24)
    for recipe.name in "current", "mxfp4", "current":
        with te.autocast(recipe=recipe, emulate=True):
            y = linear()(x)
        assert_equal(y, step(linear(), recipe.name, x)[0])
