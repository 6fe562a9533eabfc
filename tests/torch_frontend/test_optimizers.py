"""The optimizers on high-precision weights, against PyTorch's."""

import math
import warnings

import pytest
import torch

from narrowcast.torch import optimizers
from narrowcast.torch.optimizers import FusedAdam, FusedSGD, multi_tensor_applier
from torch_optimizer_support import (
    BF16,
    FP16,
    NARROW,
    PAIRS,
    awkward,
    members,
    pair,
    snapshot,
    sometimes,
    train,
    widened,
)
from torch_support import DEVICE, assert_equal, error, randn


@pytest.mark.parametrize(
    "name", [pytest.param("adamw", marks=pytest.mark.backend), *list(PAIRS)[1:]]
)
def test_matches_pytorch_with_groups_a_schedule_and_missing_gradients(name):
    both = pair(name)
    for optimizer in both:
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
        for step in range(4):
            train(optimizer, [step], sometimes)
            schedule.step()
    torch.testing.assert_close(*map(members, both), rtol=1e-6, atol=1e-6)
    assert [int(group["step"]) for group in both[0].param_groups] == [4, 3]


def test_without_bias_correction_and_with_late_decay():
    p, q = (torch.nn.Parameter(torch.full((1,), 2.0, device=DEVICE)) for _ in range(2))
    p.grad = q.grad = torch.full_like(p, 3.0)
    FusedAdam([p], 0.1, (0.5, 0.75), bias_correction=False).step()
    assert p.item() == pytest.approx(2 - 0.1 * 1.5 / 1.5)
    sgd = FusedSGD([q], 0.1, 0.5, weight_decay=0.5, wd_after_momentum=True)
    assert sgd.step(lambda: torch.is_grad_enabled()) is True
    assert (q.item(), sgd.state[q]["momentum_buffer"].item()) == pytest.approx((1.6, 3))


@pytest.mark.parametrize(("name", "dtype"), [("adamw", BF16), ("nesterov", FP16)])
def test_master_weights_follow_fp32(name, dtype):
    ours, stock = (train(each, range(4)) for each in pair(name, dtype, master_weights=True))
    masters = [ours.state[p]["master_param"] for p in members(ours)]
    torch.testing.assert_close(masters, members(stock), rtol=1e-6, atol=1e-6)
    assert_equal(members(ours), [master.to(dtype) for master in masters])


def test_a_remainder_completes_the_weight_to_the_master():
    whole, split = (
        train(pair("adamw", BF16, master_weights=True, store_param_remainders=flag)[0], range(3))
        for flag in (False, True)
    )
    for p, q in zip(members(whole), members(split), strict=True):
        remainder = split.get_unscaled_state(q, "master_param")
        assert remainder.dtype == torch.int16
        bits = q.detach().float().view(torch.int32) + remainder
        assert_equal(bits.view(torch.float32), whole.state[p]["master_param"])
    q.grad.view(torch.int16).fill_(0x7FFF)  # A NaN that rounding up would carry over to zero.
    split.step()
    assert q.isnan().all()


@pytest.mark.parametrize("name", NARROW)
def test_narrow_state_keeps_small_gradients_and_slow_decay(name):
    """Unscaled, these squares are zero in float16. Rounded to the nearest, they never decay."""
    p = torch.nn.Parameter(randn(512).bfloat16())
    options = {"lr": 1e-3, "eps": 1e-20, "weight_decay": 0}
    ours = FusedAdam([p], master_weights=True, **options, **NARROW[name])
    stock = torch.optim.AdamW(widened([p]), **options)
    for optimizer in ours, stock:
        train(train(optimizer, range(10), size=1e-7), range(100), size=1e-12)
    (q,) = members(stock)
    ratio = ours.get_unscaled_state(p, "exp_avg_sq") / stock.state[q]["exp_avg_sq"]
    assert ratio.mean().item() == pytest.approx(1, abs=0.02)
    assert error(p, q) < 3e-3
    assert ours.state[p]["exp_avg"].dtype == NARROW[name]["exp_avg_dtype"]


def test_a_small_second_moment_beside_a_large_one_never_becomes_zero():
    p = torch.nn.Parameter(torch.zeros(32, device=DEVICE))
    optimizer = FusedAdam([p], lr=1.0, **NARROW["fp8"])
    for small in 1e-4, 0.0:
        p.grad = torch.tensor([1.0] + [small] * 31, device=DEVICE)
        optimizer.step()
    assert p.abs().max() < 2.2


def test_a_large_tensor_is_stepped_in_pieces_as_it_would_be_whole(monkeypatch):
    def run(threads):
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
        return snapshot(train(FusedAdam([randn(2**17 + 40, grad=True)], **NARROW["fp8"]), [0]))

    assert_equal(run(1), run(2))


def test_tied_parameters():
    def run(kind, **options):
        p = torch.nn.Parameter(randn(32))
        return train(kind([p, torch.nn.Parameter(p.data)], weight_decay=0.1, **options), range(2))

    torch.testing.assert_close(members(run(FusedAdam)), members(run(torch.optim.AdamW)))
    p, q = randn(8, grad=True), randn(8, grad=True)
    with pytest.warns(UserWarning, match="duplicate"):
        train(FusedAdam([p, p], betas=(0, 0)), [0])
    q.grad = p.grad
    FusedAdam([q], betas=(0, 0)).step()
    assert_equal(p, q)
    p = torch.nn.Parameter(randn(8).bfloat16())
    with pytest.raises(ValueError, match="share their memory"):
        train(FusedAdam([p, torch.nn.Parameter(p.data)], master_weights=True), [0])


@pytest.mark.parametrize("how", ["step", "unscale first", "argument"])
@pytest.mark.parametrize("name", ["adamw", "damped"])
def test_grad_scaler(name, how, monkeypatch):
    ours, plain = pair(name)[0], pair(name)[0]
    scaler = torch.amp.GradScaler(DEVICE.type, init_scale=1024.0)
    monkeypatch.setattr(scaler, "_maybe_opt_step", None)  # That is the way which waits.
    for step, overflows in (0, True), (0, False), (1, True), (1, False):
        before = snapshot(ours)
        for p in members(ours):
            p.grad = scaler.scale(randn(p.numel(), seed=1 + step).bfloat16().float().view(p.shape))
        p.grad[0] += math.inf if overflows else 0
        if how == "unscale first":
            scaler.unscale_(ours)
        with warnings.catch_warnings(action="error"):
            ours.step(grad_scaler=scaler) if how == "argument" else scaler.step(ours)
        scaler.update()
        if overflows and step:
            assert_equal(snapshot(ours), before)
    assert_equal(snapshot(ours), snapshot(train(plain, range(2))))
    assert scaler.get_scale() == 256


def test_decoupled_gradients():
    p, q = torch.nn.Parameter(randn(9).bfloat16()), torch.nn.Parameter(randn(9).bfloat16().float())
    ours = FusedAdam([p, idle := randn(2, grad=True)], master_weights=True, use_decoupled_grad=True)
    p.grad, p.decoupled_grad, q.grad = torch.ones_like(p), randn(9, seed=1), randn(9, seed=1)
    ours.step()
    torch.optim.Adam([q]).step()
    torch.testing.assert_close(ours.state[p]["master_param"], q.detach())
    assert idle not in ours.state
    ours.zero_grad(set_to_none=False)
    assert not p.decoupled_grad.any()
    p.decoupled_grad = randn(8)
    with pytest.raises(ValueError, match=r"decoupled_grad is \(8,\)"):
        ours.step()
    ours.zero_grad()
    assert p.decoupled_grad is None


@pytest.mark.backend
def test_arrays_may_move_between_steps():
    """And autograd notices the step."""
    ours, stock = (kind([randn(32, grad=True)], 0.1) for kind in (FusedAdam, torch.optim.Adam))
    for optimizer in ours, stock:
        (p,) = members(train(optimizer, [0]))
        p.data, stale = p.data.clone(), p * p
        train(optimizer, [1]).state[p]["exp_avg"] = torch.ones_like(p)
        train(optimizer, [2])
        p.grad = randn(33)[1:]
        optimizer.step()
        with pytest.raises(RuntimeError, match="inplace"):
            stale.sum().backward()
    torch.testing.assert_close(members(ours), members(stock))


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (FusedAdam, {"amsgrad": True}, "amsgrad=True"),
        (FusedAdam, {"lr": -1}, "lr must be"),
        (FusedAdam, {"betas": (0.9, 1)}, "betas"),
        (FusedAdam, {"exp_avg_dtype": torch.int8}, "exp_avg_dtype"),
        (FusedSGD, {}, "lr must be"),
        (FusedSGD, {"lr": 1, "nesterov": True}, "needs a momentum"),
    ],
)
def test_bad_arguments(kind, options, message):
    with pytest.raises(ValueError, match=message):
        kind(awkward(), **options)


def test_bad_parameters():
    table = torch.nn.Embedding(4, 2, sparse=True)
    table(torch.tensor([1])).sum().backward()
    with pytest.raises(RuntimeError, match="sparse=False"):
        FusedAdam(table.parameters()).step()
    with pytest.raises(TypeError, match="float64"):
        train(FusedAdam(awkward(torch.float64)), [0])
    for dtype, lr in (BF16, 1e-5), (FP16, 5e-6):
        with pytest.warns(RuntimeWarning, match="master_weights=True"):
            FusedAdam(awkward(dtype), lr=lr)


@pytest.mark.backend
def test_clipping_as_megatron_does_it():
    grads = [p.detach() for p in awkward()[2:] + awkward(BF16)[:2]]
    flag = torch.zeros(1, dtype=torch.int32, device=DEVICE)
    want = torch.stack([g.float().norm() for g in grads])
    total, each = multi_tensor_applier(optimizers.multi_tensor_l2norm, flag, [grads], True)
    torch.testing.assert_close((total, each), (want.norm()[None], want))
    want = [(g.float() * (1 / total[0])).to(g.dtype) for g in grads]
    multi_tensor_applier(optimizers.multi_tensor_scale_tensor, flag, [grads, grads], 1 / total)
    assert_equal(grads, want)
    assert not flag
    grads[-1].fill_(math.inf)
    multi_tensor_applier(optimizers.multi_tensor_scale, flag, [grads[-1:], [randn(1)[0]]], 0.5)
    assert flag
    total, each = multi_tensor_applier(optimizers.multi_tensor_l2norm, flag.zero_(), [grads], False)
    assert (flag.item(), total.item(), len(each)) == (1, math.inf, 0)
    assert multi_tensor_applier(optimizers.multi_tensor_l2norm, flag, [[]], False)[0] == 0
