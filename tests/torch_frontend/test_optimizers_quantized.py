"""The optimizers on quantized weights."""

import copy
import io

import numpy as np
import pytest
import torch

import narrowcast as nc
import narrowcast.torch as te
import oracle
from narrowcast.torch.optimizers import FusedAdam, FusedSGD
from support import STEADY, every_recipe, limits
from torch_support import assert_equal, error, linear, quantized, randn


def layer_under(name, seed=0, keep=False):
    options = {"preserve_high_precision_init_val": keep, "emulate": True}
    with te.quantized_model_init(bool(name), STEADY.get(name), **options):
        return linear(64, 40, seed, params_dtype=torch.bfloat16)


def train(layer, optimizer, name, steps):
    for step in steps:
        with quantized(name or "current"):
            y = layer(randn(8, 64, seed=step).bfloat16())
        y.float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


def push(optimizer, weight, steps):
    for step in steps:
        weight.grad = randn(*weight.shape, seed=step).to(weight.dtype)
        optimizer.step()
    return optimizer.state[weight]["master_param"]


def arrays(weight):
    return [x.view(torch.uint8).clone() for x in weight._arrays() if x is not None]


@every_recipe
def test_the_master_follows_adamw_and_both_copies_follow_the_master(name):
    weight = layer_under(name).weight
    plain = torch.nn.Parameter(weight.detach().float())
    addresses = [x.data_ptr() for x in weight._arrays() if x is not None]
    optimizer = FusedAdam([weight], 0.05, weight_decay=0.1)  # It needs no master_weights=True.
    stock = torch.optim.AdamW([plain], 0.05, weight_decay=0.1)
    for step in range(3):
        master, plain.grad = push(optimizer, weight, [step]), weight.grad.float()
        stock.step()
    torch.testing.assert_close(master, plain.detach(), rtol=1e-6, atol=1e-6)
    assert addresses == [x.data_ptr() for x in weight._arrays() if x is not None]
    if name == "delayed":
        fresh = nc.quantize(master, weight.cast, multiplier=1 / weight.scales())
        assert_equal(weight.codes(), fresh.codes())
    else:
        want = oracle.quantize(master.cpu().numpy(), weight.cast)[0]
        np.testing.assert_array_equal(weight.codes().cpu(), want)
        assert_equal(arrays(weight), arrays(weight.detach().clone().quantize_(master)))


@pytest.mark.parametrize("name", ["delayed", "block", "nvfp4"])
def test_steps_far_under_the_spacing_of_codes_add_up(name):
    weight = layer_under(name).weight
    start, weight.grad = weight.detach().float(), torch.ones(weight.shape).to(weight)
    optimizer = FusedSGD([weight], 2e-3)
    for _ in range(25):
        optimizer.step()
    torch.testing.assert_close(optimizer.state[weight]["master_param"], start - 0.05)
    assert error(weight.detach(), start - 0.05) < limits(name)[0]


def test_a_delayed_scale_never_saturates_and_moves_only_when_it_must():
    weight = layer_under("delayed").weight
    optimizer, scales = FusedSGD([weight], 0.0), []
    weight.quantize_(torch.zeros(weight.shape))
    for lr in 1e-6, 1e-8, 1e4, 1.0:
        optimizer.param_groups[0]["lr"] = lr
        assert error(weight.detach(), master := push(optimizer, weight, [len(scales)])) < 0.04
        assert weight.detach().float().abs().max() > 0.93 * master.abs().max()
        scales.append(weight.scales().item())
    assert scales[0] == scales[1] < scales[2] == scales[3]
    optimizer.param_groups[0].update(lr=1e-20, weight_decay=0.999999e20)
    master = push(optimizer, weight, [0])
    assert error(weight.detach(), master) < 0.04


def test_a_delayed_scale_of_zero_does_not_stand():
    """The kernel would multiply by its inverse."""
    weight = layer_under("delayed").weight
    for x in weight._arrays()[:2]:
        x.view(torch.uint8).zero_()
    push(FusedSGD([weight], 0.0), weight, [0])
    assert weight.scales() > 0
    assert not weight.detach().float().any()


@pytest.mark.filterwarnings("ignore:Step runs on")
def test_a_weight_that_no_kernel_takes_is_stepped_apart():
    with te.quantized_model_init(recipe=STEADY["current"], emulate=True):
        weights = [linear(width, 16).weight for width in (32, 48, 64)]
    for weight in weights:
        weight.grad = torch.ones(weight.shape).to(weight)
    (optimizer := FusedAdam(weights, exp_avg_dtype=torch.uint8)).step()
    assert [len(batch._entries) for batch in optimizer._plan[0]._batches] == [2, 1]


@pytest.mark.parametrize("name", ["delayed", "mxfp8"])
def test_the_master_starts_from_the_initial_values_while_they_hold(name):
    layer = layer_under(name, keep=True)
    initial = layer.weight.get_high_precision_init_val().float().to(layer.weight.device)
    assert_equal(push(FusedAdam(layer.parameters(), 0.0), layer.weight, [0]), initial)
    layer, other = layer_under(name, keep=True), layer_under(name, seed=1)
    optimizer = FusedAdam(layer.parameters(), 0.0, master_weights=True, store_param_remainders=True)
    for _ in range(2):  # Loaded before the first step, then after it.
        layer.load_state_dict(other.state_dict())
        assert_equal(push(optimizer, layer.weight, [0]), other.weight.detach().float())
        other = layer_under(name, seed=2)


@pytest.mark.parametrize("name", ["delayed", "mxfp4"])
def test_a_step_does_not_undo_a_clamp(name):
    weight = layer_under(name).weight
    push(optimizer := FusedSGD([weight], 1e-3), weight, [0])
    optimizer.param_groups[0]["lr"] = 0
    want = weight.detach().clamp_(-0.04, 0.04).float()
    push(optimizer, weight, [1])
    assert error(weight.detach(), want) < 0.01


@pytest.mark.parametrize("name", ["current", "nvfp4"])
def test_small_steps_survive_a_mask_at_every_step(name):
    weight = layer_under(name).weight
    start, weight.grad = weight.detach().float(), torch.ones(weight.shape).to(weight)
    optimizer = FusedSGD([weight], 1e-4)
    with pytest.warns(RuntimeWarning, match="edit optimizer.state"):  # noqa: PT031
        for _ in range(9):
            weight.detach()[0, :4].zero_()
            optimizer.step()
    moved = start - optimizer.state[weight]["master_param"]
    assert moved.median().item() == pytest.approx(9e-4, rel=0.2)


@every_recipe
def test_resumes_bit_for_bit_with_the_model_loaded_second(name):
    def build(seed):
        layer = layer_under(name, seed)
        return layer, FusedAdam(layer.parameters(), 0.02, exp_avg_dtype=torch.uint8)

    layer, optimizer = build(0)
    train(layer, optimizer, name, range(2))
    torch.save((layer.state_dict(), optimizer.state_dict()), file := io.BytesIO())
    saved, resumed = torch.load(io.BytesIO(file.getvalue()), weights_only=True), build(1)
    resumed[1].load_state_dict(saved[1])
    resumed[0].load_state_dict(saved[0])
    runs = [(layer, optimizer), resumed, copy.deepcopy((layer, optimizer))]
    ends = [(train(*run, name, [2]).state_dict()["state"], arrays(run[0].weight)) for run in runs]
    assert_equal(ends[1:], ends[:1] * 2)


@pytest.mark.parametrize(("was", "now"), [("block", "nvfp4"), (None, "delayed"), ("row", None)])
def test_state_loads_under_another_recipe(was, now):
    old, new = layer_under(was), layer_under(now, seed=1)
    first, second = (FusedAdam(each.parameters(), master_weights=True) for each in (old, new))
    train(old, first, was, [0])
    new.load_state_dict(old.state_dict())
    second.load_state_dict(first.state_dict())
    master = push(first, old.weight, [1])
    assert_equal(push(second, new.weight, [1]), master)
    assert error(new.weight.detach(), master) < limits(now or "")[0]


@pytest.mark.parametrize("name", [pytest.param("current", marks=pytest.mark.backend), "delayed"])
def test_a_skipped_step_leaves_the_codes_and_autograd_notices_a_real_one(name):
    layer = layer_under(name)
    optimizer, before = FusedAdam([layer.weight], 0.1), arrays(layer.weight)
    scaler = torch.amp.GradScaler(layer.weight.device.type)
    layer.weight.grad_dtype = None
    layer.weight.grad = scaler.scale(randn(40, 64) / 0)
    scaler.step(optimizer)
    assert_equal(arrays(layer.weight), before)
    assert optimizer.param_groups[0]["step"] == 0
    with quantized(name):
        y = layer(randn(8, 64, grad=True).bfloat16())
    push(optimizer, layer.weight, [0])
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()
