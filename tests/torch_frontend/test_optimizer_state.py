"""The optimizers' state: under a graph capture, by name, and saved and loaded."""

import contextlib
import copy
import io

import pytest
import safetensors.torch
import torch

from narrowcast.torch import _upload
from narrowcast.torch.optimizers import FusedAdam, FusedSGD, _base, _state
from torch_optimizer_support import (
    BF16,
    FP8,
    FP16,
    NARROW,
    members,
    pair,
    snapshot,
    sometimes,
    train,
)
from torch_support import DEVICE, assert_equal, error, randn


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
