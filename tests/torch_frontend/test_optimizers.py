"""The optimizers on high-precision weights, against PyTorch's."""

import contextlib
import copy
import io
import math
import warnings

import pytest
import safetensors.torch
import torch

from narrowcast.torch import _upload, optimizers
from narrowcast.torch.optimizers import FusedAdam, FusedSGD, _base, _state, multi_tensor_applier
from torch_support import DEVICE, assert_equal, error, randn

BF16, FP16, FP8 = torch.bfloat16, torch.float16, torch.uint8
NARROW = {
    "remainders": {"store_param_remainders": True, "exp_avg_dtype": BF16, "exp_avg_sq_dtype": BF16},
    "fp16": {"master_weight_dtype": FP16, "exp_avg_dtype": FP16, "exp_avg_sq_dtype": FP16},
    "fp8": {"exp_avg_dtype": FP8, "exp_avg_sq_dtype": FP8, "capturable": True},
}


def awkward(dtype=torch.float32):
    """A matrix, a scalar, an empty one, channels-last, one with gaps, and one off the boundary."""
    shapes = (5, 16), (), (0, 3), (2, 3, 4, 2), (6, 8), (33,)
    a, b, c, d, e, f = (randn(math.prod(s)).view(s).to(dtype) for s in shapes)
    tensors = a, b, c, d.contiguous(memory_format=torch.channels_last), e[:, ::2], f[1:]
    return [torch.nn.Parameter(x) for x in tensors]


def widened(params):
    return [torch.nn.Parameter(p.detach().float().clone()) for p in params]


def members(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


def train(optimizer, steps, idle=lambda step, i: False, size=1):
    for step in steps:
        for i, p in enumerate(members(optimizer)):
            grad = (randn(p.numel(), seed=1 + step) * size).bfloat16().view(p.shape)
            p.grad = None if idle(step, i) else grad.to(p.dtype)
        optimizer.step()
    return optimizer


def snapshot(optimizer):
    saved = copy.deepcopy(optimizer.state_dict())
    counts = [int(group.get("step", 0)) for group in saved["param_groups"]]
    return [p.detach().clone() for p in members(optimizer)], saved["state"], counts


PAIRS = {
    "adamw": (FusedAdam, {}, torch.optim.AdamW, {"betas": (0.8, 0.99), "eps": 1e-3}),
    "capturable": (FusedAdam, {"capturable": True}, torch.optim.AdamW, {}),
    "adam": (FusedAdam, {"adam_w_mode": False}, torch.optim.Adam, {}),
    "sgd": (FusedSGD, {}, torch.optim.SGD, {}),
    "damped": (FusedSGD, {}, torch.optim.SGD, {"momentum": 0.9, "dampening": 0.3}),
    "nesterov": (FusedSGD, {}, torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
}


def pair(name, dtype=torch.float32, **extra):
    ours, own, stock, shared = PAIRS[name]

    def build(kind, params, **options):
        groups = [{"params": params[:3], "weight_decay": 0}, {"params": params[3:], "lr": 0.02}]
        return kind(groups, lr=0.05, weight_decay=0.1, **shared, **options)

    params = awkward(dtype)
    return build(ours, params, **own, **extra), build(stock, widened(params))


def sometimes(step, i):
    """One starts late, one pauses, and for a step the second group does."""
    return (i == 0 and step < 2) or (i == 1 and step == 1) or (i >= 3 and step == 2)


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


def test_under_capture_a_table_is_patched_from_what_was_last_sent(monkeypatch):
    used, fresh = (_upload.Mirror(torch.int64, DEVICE) for _ in range(2))
    sent, values = used.holding([1, 2, 3]), [1, 2**62 + 1, 0]
    assert used.holding([1, 2, 3]) is sent
    monkeypatch.setattr(_upload, "is_capturing", lambda device: True)
    monkeypatch.setattr(_upload, "upload", None)
    assert used.holding(values).tolist() == fresh.holding(values).tolist() == values
    assert sent.tolist() == [1, 2, 3]


@contextlib.contextmanager
def as_if_capturing():
    with pytest.MonkeyPatch.context() as patch:
        for module in _base, _state:
            patch.setattr(module, "is_capturing", lambda device: True)
        yield


def lasting(optimizer):
    owners = *optimizer.param_groups, *optimizer.state.values()
    return [x for owner in owners for x in owner.values() if isinstance(x, torch.Tensor)]


def warmed_up():
    """Its second parameter has its own count."""
    params = [torch.nn.Parameter(randn(16).bfloat16()) for _ in range(2)]
    optimizer = FusedAdam(params, 0.1, master_weights=True, capturable=True)
    initial = copy.deepcopy(optimizer.state_dict())
    return train(optimizer, range(2), lambda step, i: step < i), initial


@pytest.mark.parametrize("how", ["load", "initialize"])
def test_a_reset_after_a_capture_is_in_the_graphs_memory(how):
    optimizer, initial = warmed_up()
    with as_if_capturing():
        held = lasting(train(optimizer, [2]))
    if how == "load":
        optimizer.load_state_dict(initial)
        assert optimizer.param_groups[0]["step"] == 0
    for p in members(optimizer):
        if how == "initialize":
            optimizer.initialize_state(p)
        assert not optimizer.state[p]["exp_avg_sq"].any()
        assert_equal(optimizer.state[p]["master_param"], p.detach().float())
    assert optimizer.state[p]["step"] == 0
    assert set(map(id, lasting(optimizer))) == set(map(id, held))


def test_a_capture_after_a_load_makes_no_state():
    """A replay would make it again, and so count the same step for ever."""
    optimizer, _ = warmed_up()
    optimizer.load_state_dict(optimizer.state_dict())
    held = lasting(optimizer)
    with as_if_capturing():
        assert list(map(id, lasting(train(optimizer, [2])))) == list(map(id, held))
        with pytest.raises(RuntimeError, match="same parameters"):
            train(optimizer, [3], lambda step, i: i == 0)
        optimizer.param_groups[0]["lr"] = 0.5
        with pytest.raises(RuntimeError, match="fill_"):
            train(optimizer, [3])


@pytest.mark.backend
def test_a_parameter_that_shrinks_in_place_is_not_overrun():
    p = torch.nn.Parameter(whole := torch.zeros(4, 16, device=DEVICE))
    optimizer = train(FusedSGD([p], 1.0, 0.9), [0])
    p.data, rest = p.data[:2], whole[2:].clone()
    with pytest.raises(ValueError, match=r"\(2, 16\), and its momentum_buffer \(4, 16\)"):
        train(optimizer, [1])
    del optimizer.state[p]
    train(optimizer, [1])
    assert_equal(whole[2:], rest)


@pytest.mark.parametrize("dtype", [torch.float32, FP16])
def test_state_as_megatron_makes_and_moves_it(dtype):
    def build(seed):
        p = torch.nn.Parameter(randn(40, seed=seed).half())
        optimizer = FusedAdam([p], master_weights=True, exp_avg_dtype=dtype)
        optimizer.state[p].update(exp_avg=torch.zeros_like(p), exp_avg_sq=torch.zeros_like(p))
        return p, train(optimizer, [seed], size=10**seed)

    (p, first), (q, second) = build(0), build(2)
    assert [first.state[p][k].dtype for k in ("exp_avg", "exp_avg_sq")] == [dtype, torch.float32]
    for name in first.state[p]:
        second.set_scaled_state(q, name, first.get_unscaled_state(p, name))
    assert_equal(snapshot(train(second, [1])), snapshot(train(first, [1])))


def test_a_write_to_the_weight_reaches_its_master():
    p = torch.nn.Parameter(randn(16).bfloat16())
    optimizer = train(FusedAdam([p], master_weights=True), [0])
    want = optimizer.state[p]["master_param"].clone()
    with torch.no_grad():
        p[:4] = want[:4] = 7
    optimizer.param_groups[0]["lr"] = 0
    assert_equal(train(optimizer, [1]).state[p]["master_param"], want)


def test_state_by_name():
    p, wide = torch.nn.Parameter(randn(4, 9).bfloat16()), randn(3, grad=True)
    optimizer = FusedAdam([p, wide], 0.0, master_weights=True, **NARROW["fp8"])
    optimizer.initialize_state(p, False)
    assert_equal(optimizer.get_unscaled_state(p, "master_param"), p.detach().float())
    values = randn(4, 9, seed=1)
    for name in "exp_avg", "master_param":
        optimizer.set_scaled_state(p, name, values)
    assert 0 < error(optimizer.get_unscaled_state(p, "exp_avg"), values) < 0.04
    assert_equal(members(train(optimizer, [0]))[0], values.bfloat16())
    assert optimizer.state[wide]["master_param"].data_ptr() == wide.data_ptr()
    with pytest.raises(ValueError, match=r"shape \(4, 9\)"):
        optimizer.set_scaled_state(p, "exp_avg", values.T)
    with pytest.raises(ValueError, match="does not hold"):
        optimizer.get_unscaled_state(values, "exp_avg")


def through_torch_save(saved):
    torch.save(saved, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def through_safetensors(saved):
    flat = {f"{i}.{k}": x for i, state in saved["state"].items() for k, x in state.items()}
    state = {}
    for key, x in safetensors.torch.load(safetensors.torch.save(flat)).items():
        state.setdefault(int(key.split(".")[0]), {})[key.split(".")[1]] = x
    return {"state": state, "param_groups": copy.deepcopy(saved["param_groups"])}


@pytest.mark.parametrize("name", ["fp32", "sgd", *NARROW])
def test_resumes_bit_for_bit(name):
    def fresh():
        kind = "damped" if name == "sgd" else "adamw"
        return pair(kind, BF16, master_weights=True, **NARROW.get(name, {}))[0]

    first = train(fresh(), range(2), sometimes)
    others = [copy.deepcopy(first), fresh(), fresh()]
    others[1].load_state_dict(through_torch_save(first.state_dict()))
    others[2].load_state_dict(through_safetensors(others[1].state_dict()))
    for other in others[1:]:  # The weights come second, which must not cost the masters a bit.
        with torch.no_grad():
            torch._foreach_copy_(members(other), members(first))
    want = snapshot(train(first, range(2, 4), sometimes))
    for other in others:
        assert_equal(snapshot(train(other, range(2, 4), sometimes)), want)


@pytest.mark.parametrize("name", ["adamw", "capturable", "adam", "damped"])
def test_loads_pytorchs_state(name):
    ours, stock = pair(name)
    ours.load_state_dict(train(stock, range(3), sometimes).state_dict())
    with torch.no_grad():
        torch._foreach_copy_(members(ours), members(stock))
    torch.testing.assert_close(*(members(train(each, [3, 4])) for each in (ours, stock)))


@pytest.mark.parametrize("name", NARROW)
def test_loads_transformer_engines_state_into_other_dtypes(name):
    """Its state is unscaled float32, and its count is the group's."""
    master = randn(64)
    master[0] = 1 + 2**-8  # A tie, which the weight has rounded down.
    state = {"exp_avg": randn(64, seed=1), "exp_avg_sq": randn(64).abs(), "master_param": master}
    group = {"lr": 0.0, "bias_correction": True, "betas": (0.9, 0.999), "eps": 1e-8}
    group |= {"weight_decay": 0.0, "step": torch.tensor([7], dtype=torch.int32), "params": [0]}
    p = torch.nn.Parameter(master.bfloat16())
    optimizer = FusedAdam([p], master_weights=True, **NARROW[name])
    optimizer.load_state_dict({"state": {0: state}, "param_groups": [group]})
    assert optimizer.state[p]["exp_avg"].dtype == NARROW[name]["exp_avg_dtype"]
    assert error(optimizer.get_unscaled_state(p, "exp_avg"), state["exp_avg"]) < 0.04
    wide = FusedAdam([p], master_weights=True)
    wide.load_state_dict(optimizer.state_dict())
    torch.testing.assert_close(wide.state[p]["master_param"], master, rtol=2**-11, atol=0)
    assert train(optimizer, [0]).param_groups[0]["step"] == 8


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda s: s.pop("state"), "expected an optimizer's"),
        (lambda s: s["param_groups"].pop(), r"groups of \[3\]"),
        (lambda s: s["param_groups"][1].update(amsgrad=True), "amsgrad"),
        (lambda s: s["param_groups"][1].update(decoupled_weight_decay=False), "adam_w_mode=False"),
        (lambda s: s["state"][5].update(exp_avg=torch.zeros(3)), r"parameter 5: exp_avg .* \(3,\)"),
        (lambda s: s["state"][5].pop("exp_avg_sq"), "it holds exp_avg,"),
        (lambda s: s["state"][5].update(exp_avg=torch.zeros(32, dtype=FP8)), "no exp_avg_scale"),
        (lambda s: s.update(train(pair("damped")[0], [0]).state_dict()), "no betas"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(spoil, message):
    optimizer = train(pair("adamw")[0], [0])
    saved = copy.deepcopy(optimizer.state_dict())
    before = snapshot(train(optimizer, [1]))
    spoil(saved)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert_equal(snapshot(optimizer), before)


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
