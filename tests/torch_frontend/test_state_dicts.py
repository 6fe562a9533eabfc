"""State dicts with quantized weights: what they hold, and what they load into."""

import copy
import io
import pickletools
import zipfile

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict

import narrowcast as nc
import narrowcast.torch as te
from narrowcast.recipe import DelayedScaling
from narrowcast.torch import checkpoints
from narrowcast_backends import dispatch
from narrowcast_core.checks import UnsupportedError
from support import RECIPES, every_recipe, limits
from torch_saving_support import refused, snapshot, stored, values
from torch_support import DEVICE, assert_equal, error, fp32_step, linear, mlp, randn, scales, step


def other_mlp():
    return nn.Sequential(linear(32, 48, seed=5), nn.Tanh(), linear(48, 32, seed=6))


def stock_mlp():
    return nn.Sequential(nn.Linear(32, 48), nn.Tanh(), nn.Linear(48, 32)).to(DEVICE)


def on(arch):
    return dispatch.using(dispatch.Dispatcher("reference", arch))


@every_recipe
def test_a_state_dict_is_plain_tensors_that_alias_the_model(name):
    model, file = stored(name), io.BytesIO()
    state = model.state_dict()
    torch.save(state, file)
    opcodes = pickletools.genops(zipfile.ZipFile(file).read("archive/data.pkl"))
    assert not any("narrowcast" in str(argument) for _, argument, _ in opcodes)
    assert {type(x) for x in (*snapshot(model).values(), state["0.weight"].clone())} == {
        torch.Tensor
    }
    assert model.state_dict(keep_vars=True)["0.weight"] is model[0].weight

    saved = safetensors.torch.load(safetensors.torch.save(state))
    filled = stored(name, other_mlp)
    for key, entry in filled.state_dict().items():
        entry.copy_(saved[key])
    assert_equal(step(filled, name, randn(7, 32)), step(model, name, randn(7, 32)))
    with pytest.raises(RuntimeError, match=r"size mismatch for 0\.weight"):
        stock_mlp().load_state_dict(saved, strict=False)


@pytest.mark.parametrize(
    "write",
    [
        lambda entry, w: entry.data.__setitem__(..., w),
        lambda entry, w: (entry.__setitem__(slice(8), w[:8]), entry.data[8:].copy_(w[8:])),
        lambda entry, w: entry.copy_(w.requires_grad_()),
        lambda entry, w: [a.copy_(b) for a, b in zip(entry.chunk(2), w.chunk(2), strict=True)],
        lambda entry, w: [a.copy_(w[:, 8 * i :][:, :8]) for i, a in enumerate(entry.split(8, 1))],
        lambda entry, w: torch.add(entry * 0, w, out=entry),
        lambda entry, w: entry.view(2, 20, 32).copy_(w.view(2, 20, 32)),
        lambda entry, w: nn.init.zeros_(entry).__setitem__(w != 0, w.flatten()),
    ],
)
def test_values_written_to_an_entry_reach_both_copies(write):
    layer, want = (stored("mxfp8", linear, inputs=32) for _ in range(2))
    w = randn(40, 32).sign() * 0.25 * torch.arange(1, 33, device=DEVICE).remainder(4).add(1)
    want.weight.quantize_(w)
    write(layer.state_dict()["weight"], w.clone())
    assert_equal(layer.state_dict(), want.state_dict())
    assert_equal(layer.state_dict()["weight"].dequantize(), w)


def test_an_entry_written_to_another_brings_its_scales():
    source, layer = stored("current", linear, seed=1), stored("current", linear)
    layer.state_dict()["weight"].data[:] = source.state_dict()["weight"].data[:]
    assert_equal(values(layer), values(source))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["current", "mxfp8"])
def test_arithmetic_on_an_entry_uses_the_weights_values(name):
    layer, other = stored(name, linear), stored(name, linear, seed=1)
    state, w = layer.state_dict(), values(layer)["weight"]
    mean = (state["weight"] + other.state_dict()["weight"].detach()) / 2
    assert_equal(mean, (w + values(other)["weight"]) / 2)
    other.load_state_dict(state | {"weight": 2 * state["weight"]})
    assert error(other.weight.float(), 2 * w) < 1e-6
    for key, x in snapshot(layer).items():  # Comparing draws no warning.
        torch.testing.assert_close(state[key], x, rtol=1e-3, atol=0)
        assert not (state[key] - x).any()


def test_averaging_or_casting_the_stored_arrays_warns():
    layer = stored("current", linear)
    state, kept = layer.state_dict(), snapshot(layer)
    for misuse in (
        lambda: kept["weight.scales"].add_(state["weight.scales"].detach(), alpha=0.1),
        lambda: torch._foreach_lerp_([kept["weight.scales"]], [state["weight.scales"]], 0.1),
        lambda: kept["weight"] + state["weight"],
        lambda: state["weight.scales"].to(torch.bfloat16),
    ):
        with pytest.warns(RuntimeWarning, match="dequantize_state_dict"):
            misuse()

    entry, before = state["weight.scales"], snapshot(layer)
    with pytest.warns(RuntimeWarning):
        mean = 0.5 * entry + 0.5 * kept["weight.scales"]
    for misuse in lambda: entry.mul_(0.5), lambda: entry.data.copy_(mean):
        with pytest.raises(UnsupportedError, match="dequantize_state_dict"):
            misuse()
    assert_equal(layer.state_dict(), before)


@pytest.mark.parametrize("name", ["current", "mxfp8"])
def test_codes_under_another_weights_scales_are_refused(name):
    layer, other = stored(name, linear), stored(name, linear, seed=1)
    other.weight.quantize_(5 * other.weight.float())
    live, saved = layer.state_dict, snapshot
    for state, given in (
        (live(), saved(other)),
        (live(), other.state_dict()),
        (saved(layer), other.state_dict()),
    ):
        with refused("replaced without the weight's other keys", layer):
            layer.load_state_dict(state | {"weight": given["weight"]})
    layer.load_state_dict(other.state_dict() | {"weight": saved(other)["weight"]})
    assert_equal(values(layer), values(other))


def test_a_state_dict_updated_from_another_recipes():
    layer, source = stored("nvfp4", linear), stored("current", linear, seed=1)
    layer.load_state_dict(layer.state_dict() | snapshot(source))
    assert error(layer.weight.float(), source.weight.float()) < 0.3


def test_a_weight_whose_key_was_removed_is_missing():
    model, state = stored("mxfp8", other_mlp), snapshot(source := stored("mxfp8"))
    want = values(source) | {"2.weight": values(model)["2.weight"]}
    del state["2.weight"]
    result = model.load_state_dict(state, strict=False)
    assert (result.missing_keys, result.unexpected_keys) == (["2.weight"], [])
    assert_equal(values(model), want)


def test_scales_start_afresh_at_the_same_address():
    layer = linear()
    for extra in {}, {"_extra_state": None}:
        step(layer, "delayed", randn(7, 24))
        held = layer.get_extra_state()  # As a CUDA graph would.
        layer.load_state_dict(nn.Linear(24, 40).state_dict() | extra)
        assert layer.get_extra_state() is held
        assert scales(layer) == [1, 1, 1]


def test_a_pickled_view_must_lie_within_its_arrays():
    restore, (header, arrays, view, *rest) = (
        stored("row", linear).weight.detach()[8:].__reduce_ex__(2)
    )
    assert restore(header, arrays, view, *rest).shape == (32, 24)
    with pytest.raises(checkpoints.CheckpointError, match="damaged"):
        restore(header, arrays, (*view[:2], view[2] + 24), *rest)


@every_recipe
def test_loading_under_every_other_recipe_and_none(name):
    source = stored(name)
    state, want = snapshot(source), values(source)
    for other in RECIPES:
        model = stored(other, other_mlp)
        model.load_state_dict(state)
        for key in "0.weight", "2.weight":
            assert error(values(model)[key], want[key]) <= (
                0 if other == name else limits(other)[0]
            )
    plain, stock = other_mlp(), stock_mlp()
    plain.load_state_dict(state)
    stock.load_state_dict(checkpoints.dequantize_state_dict(state))
    assert_equal([values(plain), values(stock)], [want] * 2)

    model = stored(name, other_mlp)
    model.load_state_dict(mlp().state_dict())
    assert_equal(model.state_dict(), state)


@pytest.mark.parametrize("name", ["row", "mxfp8", "mxfp4"])
def test_one_copy_loads_into_two_and_back(name):
    with torch.no_grad():
        one, back = stored(name, linear), stored(name, linear, seed=1)
    two, x, g = stored(name, linear, seed=2), randn(32, 24), randn(32, 40)
    assert two.state_dict().keys() - one.state_dict().keys() == {
        "weight.second_codes",
        "weight.second_scales",
    }
    two.load_state_dict(one.state_dict())
    back.load_state_dict(two.state_dict())
    assert_equal(back.state_dict(), one.state_dict())
    assert error(step(two, name, x, g)[1], fp32_step(one, x, g)[1]) < limits(name)[1]


def test_another_dtype_keeps_the_codes():
    source, layer = stored("block", linear, params_dtype=torch.bfloat16), stored("block", linear)
    layer.load_state_dict(source.state_dict())
    assert layer.weight.dtype is torch.float32
    assert_equal(values(layer), values(source))
    assert checkpoints.dequantize_state_dict(source.state_dict())["weight"].dtype is torch.bfloat16


def test_a_replaced_entry_wins_over_the_keys_beside_it():
    layer, w = stored("nvfp4", linear), randn(40, 24)
    for given in w, te.QuantizedTensor(nc.quantize(w, nc.Cast("e4m3"))):
        layer.load_state_dict(stored("mxfp8", linear).state_dict() | {"weight": given})
        assert error(layer.weight.float(), w) < 0.3


@pytest.mark.parametrize("saved", [None, "delayed", "mxfp8"])
@pytest.mark.parametrize("held", [None, "delayed", "mxfp8"])
def test_assigning_keeps_the_way_that_the_model_holds_its_weights(saved, held):
    source, model, copied = stored(saved), stored(held, device="meta"), stored(held, other_mlp)
    step(source, "delayed", randn(7, 32))
    model[2].requires_grad_(False)
    model.load_state_dict(snapshot(source), assign=True)
    copied.load_state_dict(source.state_dict())
    assert type(model[0].weight) is type(copied[0].weight)
    assert [p.requires_grad for p in model.parameters()] == [True, True, False, False]
    assert_equal(model.state_dict(), copied.state_dict())


@pytest.mark.parametrize("assign", [False, True])
def test_the_initial_values_follow_a_load(assign):
    layer, plain = stored("current", linear, preserve=True), linear(seed=1)
    layer.load_state_dict(plain.state_dict(), assign=assign)
    assert_equal(layer.weight.get_high_precision_init_val(), plain.weight.detach().cpu())
    layer.load_state_dict(stored("current", linear, seed=2).state_dict(), assign=assign)
    assert layer.weight.get_high_precision_init_val() is None


def test_converted_layers_and_ours_load_each_others_state():
    source = te.convert(stock_mlp(), RECIPES["delayed"], emulate=True, quantize_weights=True)
    source(randn(7, 32)).sum().backward()
    ours = stored("delayed")
    converted = te.convert(stock_mlp().to("meta"), RECIPES["delayed"], quantize_weights=True)
    ours.load_state_dict(source.state_dict())
    converted.load_state_dict(snapshot(ours), assign=True)
    assert_equal([ours.state_dict(), converted.state_dict()], [source.state_dict()] * 2)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_fills_the_model_in_place(tmp_path):
    source, model = stored("mxfp8"), stored("mxfp8", other_mlp)
    step(source, "delayed", randn(7, 32))
    dcp.save(get_model_state_dict(source), checkpoint_id=tmp_path)
    dcp.load(get_model_state_dict(model), checkpoint_id=tmp_path)
    assert_equal(model.state_dict(), source.state_dict())


def test_tied_weights_through_safetensors(tmp_path):
    def tied(seed):
        model = nn.Sequential(linear(32, 32, seed=seed), linear(32, 32))
        model[1].weight = model[0].weight
        return model

    source, model = stored("mxfp8", tied, seed=1), stored("mxfp8", tied, seed=2)
    safetensors.torch.save_model(source, tmp_path / "tied")
    safetensors.torch.load_model(model, tmp_path / "tied")
    assert_equal(model.state_dict(), source.state_dict())
    model = stored("mxfp8", tied, seed=3)
    checkpoints.load(tmp_path / "tied", model)
    assert_equal(model.state_dict(), source.state_dict())


@pytest.mark.parametrize("fnuz", [False, True])
@pytest.mark.parametrize("name", ["e4m3", "e5m2"])
@pytest.mark.parametrize("block", [(0, 0), (1, 0), (128, 128)])
def test_every_finite_code_means_the_same_to_the_other_vendor(fnuz, name, block):
    kind = "fnuz" if fnuz else "fn" * (name == "e4m3")
    table = np.arange(256, dtype=np.uint8).view(getattr(ml_dtypes, f"float8_{name}{kind}"))
    codes = np.where(np.isfinite(table), np.arange(256), 0).astype(np.uint8).reshape(8, 32)
    want = torch.tensor(table[codes].astype(np.float32) * np.float32(0.37))
    product = nc.recipe.Product(*[nc.Cast(name, block)] * 2)

    def build(arch):
        with on(arch), te.quantized_model_init(recipe=nc.recipe.Plan(product, None, None)):
            return te.Linear(32, 8, device="cpu")

    arches = ("gfx942", "sm90") if fnuz else ("sm90", "gfx942")
    source, there, back = (build(arch) for arch in (*arches, arches[0]))
    assert there.weight.cast.format == name + "fnuz" * (not fnuz)
    state = source.state_dict()
    state["weight"].copy_(torch.tensor(codes).view(8, 2, 16))
    state["weight.scales"].fill_(0.37)
    there.load_state_dict(state)
    back.load_state_dict(there.state_dict())
    for layer in there, back:
        # FNUZ's range is a little wider than OCP's, by half of the smallest step.
        slack = 0.37 * float(table[1]) * 1.001 if fnuz else 0
        torch.testing.assert_close(layer.weight.float(), want, rtol=0, atol=slack)


@pytest.mark.parametrize("arches", [("sm90", "gfx942"), ("gfx942", "sm90")])
@pytest.mark.parametrize("held", [None, "delayed"])
def test_delayed_scales_carry_over_to_the_other_vendor(arches, held):
    x, g, recipe = randn(32, 24).cpu() * 100, randn(32, 40).cpu() / 1e6, DelayedScaling()
    with on(arches[0]):
        source = stored(held, linear, device="cpu")
        step(source, recipe, x, g)
    with on(arches[1]):
        layer = stored(held, linear, device="cpu", seed=1)
        layer.load_state_dict(source.state_dict())
        got = step(layer, recipe, x, g)
    for result, want, limit in zip(got, fp32_step(source, x, g), (0.06, 0.1, 0.1), strict=False):
        assert error(result, want) < limit


def newer(entry):
    if entry.dtype is torch.uint8:
        text = bytes(entry.tolist()).replace(b'"version":1', b'"version":2')
        return torch.tensor(list(text), dtype=torch.uint8)
    return torch.tensor([-2.0, 0, 0])


FAULTS = {
    "newer weight": ("2.weight.header", newer, "2.weight.header is in version 2"),
    "newer scales": ("2._extra_state", newer, "2._extra_state is in version 2"),
    "cut header": ("2.weight.header", lambda x: x[:90], "truncated or damaged"),
    "cut codes": ("2.weight", lambda x: x[:-1], r"2.weight is truncated.*\(31, 3, 16\)"),
    "cut history": ("2._extra_state", lambda x: x[:, :-1], "truncated"),
    "cast scales": ("2.weight.scales", lambda x: x.half(), "got torch.float16"),
    "no header": ("2.weight.header", None, "2.weight.header is missing"),
    "no copy": ("2.weight.second_codes", None, "second_codes is missing"),
    "no codes": ("2.weight", None, 'Missing key.*"2.weight"'),
    "stray array": ("2.weight.tensor_scale", lambda _: torch.ones(1), "does not belong"),
    "other shape": ("2.weight", lambda _: torch.ones(3, 3), "size mismatch for 2.weight"),
    "no bias": ("2.bias", None, 'Missing key.*"2.bias"'),
    "stray key": ("2.gain", lambda _: torch.ones(1), 'Unexpected key.*"2.gain"'),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_the_last_layer_changes_nothing(fault, tmp_path):
    key, damage, message = FAULTS[fault]
    state = snapshot(stored("row"))
    entry = state.pop(key, None)
    if damage:
        state[key] = damage(entry)
    model = stored("row", other_mlp)
    with refused(message, model):
        model.load_state_dict(state)

    # A stock layer is loaded before any of ours, unless `convert` or `load` has seen the model.
    state = {f"1.{key}": x for key, x in state.items()} | {"0.weight": randn(4, 32)}
    converted = te.convert(nn.Sequential(nn.Embedding(4, 32), stock_mlp()).to(DEVICE))
    with refused(message.replace('"2', '"1.2').replace("for 2", "for 1.2"), converted):
        converted.load_state_dict(state)
    model = nn.Sequential(nn.Embedding(4, 32, device=DEVICE), model)
    torch.save(state, tmp_path / "state.pt")
    with refused(message.replace('"2', '"1.2').replace("for 2", "for 1.2"), model):
        checkpoints.load(tmp_path / "state.pt", model)


def test_the_users_hooks_may_still_mend_a_state_dict():
    def mend(module, state, prefix, *_):
        state.pop(f"{prefix}_extra_state")
        for key in [key for key in state if ".kernel" in key]:
            state[key.replace("kernel", "weight")] = state.pop(key)

    source, model = stored("mxfp8"), stored("mxfp8", other_mlp)
    model[2].register_load_state_dict_pre_hook(mend)
    model.register_load_state_dict_post_hook(lambda _, keys: keys.unexpected_keys.clear())
    state = {key.replace("2.weight", "2.kernel"): x for key, x in source.state_dict().items()}
    model.load_state_dict(state | {"2._extra_state": "garbage", "step": 3})
    assert_equal(model.state_dict(), source.state_dict())


@every_recipe
def test_copies_of_a_model_with_quantized_weights_continue_alike_and_apart(name):
    model, x, file = stored(name), randn(7, 32), io.BytesIO()
    step(model, name, x)
    torch.save([model, model.state_dict()], file)
    twins = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)[0]
    before, results = snapshot(model), [step(twin, name, 3 * x) for twin in twins]
    for twin in twins:
        twin.load_state_dict(other_mlp().state_dict())
        assert scales(twin[0]) == [1, 1, 1]
    assert_equal(model.state_dict(), before)
    assert_equal(results, [step(model, name, 3 * x)] * 2)
