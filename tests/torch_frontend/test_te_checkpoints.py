"""Transformer Engine's checkpoints, written here by stand-ins for its classes."""

import io
import os
import pickle
import sys
import types
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import torch

import narrowcast.torch as te
from narrowcast.torch import checkpoints
from narrowcast.torch.checkpoints import CheckpointError
from torch_saving_support import refused, stored
from torch_support import assert_equal, error, fp32_step, history, linear, randn, scales, step

PACKAGE = "transformer_engine.pytorch.tensor"
CLASSES = {}


def stand_in(module, name, **members):
    kind = CLASSES[module, name] = type(name, (), {"__module__": module, **members})
    return kind


def tensor_class(module, name):
    def _make_in_reduce_ex(cls):
        raise AssertionError

    return stand_in(
        f"{PACKAGE}.{module}",
        name,
        __init__=lambda self, *args: setattr(self, "args", args),
        __reduce_ex__=lambda self, _: (type(self)._make_in_reduce_ex, self.args),
        _make_in_reduce_ex=classmethod(_make_in_reduce_ex),
    )


Delayed = stand_in("transformer_engine.common.recipe", "DelayedScaling")
Current = stand_in("transformer_engine.common.recipe", "Float8CurrentScaling")
E4M3 = stand_in("transformer_engine_torch", "DType", __getstate__=lambda _: 7)()
Float8 = tensor_class("float8_tensor", "Float8Tensor")
MXFP8 = tensor_class("mxfp8_tensor", "MXFP8Tensor")
Blockwise = tensor_class("float8_blockwise_tensor", "Float8BlockwiseQTensor")
NVFP4 = tensor_class("nvfp4_tensor", "NVFP4Tensor")


def installed():
    """Their modules exist only while something is written."""
    names = "transformer_engine", *(module for module, _ in CLASSES)
    modules = {name: types.ModuleType(name) for name in names}
    for (module, name), kind in CLASSES.items():
        setattr(modules[module], name, kind)
    return mock.patch.dict(sys.modules, modules)


def pickled(value):
    with installed():
        return torch.tensor(list(pickle.dumps(value)), dtype=torch.uint8)


def archived(value):
    with installed():
        torch.save(value, file := io.BytesIO())
    return file


def fields(forward, backward, top=448, margin=0):
    """Each slot has seen half of its amax, and then all of it. One of 0 was never used."""
    state = {"recipe": Delayed(), "extra_fp8_variables": {"num_gemms": 1, "fp8_max_fwd": top}}
    state["recipe"].margin = margin
    for side, amaxes, largest in ("fwd", forward, top), ("bwd", backward, 57344):
        amax = torch.tensor(amaxes, dtype=torch.float32)
        state[f"scale_{side}"] = torch.where(amax > 0, largest / 2**margin / amax, 1)
        state[f"amax_history_{side}"] = torch.stack([0 * amax, 0 * amax, amax / 2, amax])
    return state


def weights():
    return dict(torch.nn.Linear(24, 40).state_dict())


@pytest.mark.parametrize("form", [pickled, archived, dict])
def test_the_scales_of_a_linear_layer(form):
    layer = linear()
    layer.load_state_dict(weights() | {"_extra_state": form(fields([4, 2, 0], [8, 0]))})
    assert scales(layer) == [112, 224, 7168]
    assert [history(layer, row) for row in range(3)] == [[2, 4], [1, 2], [4, 8]]
    step(layer, "delayed", torch.ones_like(randn(7, 24)))
    assert history(layer, 0) == [2, 4, 1]


def test_the_scales_of_an_op():
    state, op = fields([4, 2], [8]), te.ops.BasicLinear(24, 40)
    passes = {
        name: {key: value for key, value in state.items() if not key.endswith(other)}
        for name, other in (("forward", "bwd"), ("backward", "fwd"))
    }
    op.load_state_dict({"weight": op.weight, "_extra_state": pickled(passes)})
    assert scales(op) == [112, 224, 7168]


@pytest.mark.parametrize(
    ("release", "backward"), [(1, [32, 0, 16, 0]), (2.0, [32, 16, 0, 0]), (2.8, [16, 0, 32, 0])]
)
def test_the_scales_of_an_mlp(release, backward):
    layer, state = te.LayerNormMLP(16, 32), fields([1, 2, 0, 4, 8, 0], backward)
    if release == 1:
        del state["recipe"]
    layer.load_state_dict(layer.state_dict() | {"_extra_state": pickled(state)})
    assert [history(layer, row)[-1] for row in range(6)] == [1, 2, 16, 4, 8, 32]


@pytest.mark.parametrize(
    "slots", [([1, 2, 0, 4, 8, 0], [16, 0, 32, 0]), ([1, 4, 2, 8, 0, 0], [16, 32, 0, 0])]
)
def test_the_scales_of_a_grouped_layer_in_either_order(slots):
    layer = te.GroupedLinear(2, 16, 32)
    layer.load_state_dict(layer.state_dict() | {"_extra_state": pickled(fields(*slots))})
    assert [history(layer, row)[-1] for row in range(6)] == [1, 2, 16, 4, 8, 32]


@pytest.mark.parametrize(("top", "margin"), [(448, 0), (240, 0), (240, 1)])
def test_the_format_that_a_scale_was_fitted_to_is_recovered(top, margin):
    layer, x, g = linear(), randn(32, 24) * 1000, randn(32, 40) / 1e6
    amaxes = [float(t.detach().abs().max()) for t in (x, layer.weight, g)]
    layer.set_extra_state(pickled(fields([*amaxes[:2], 0], [amaxes[2], 0], top, margin)))
    assert layer.get_extra_state()[:, 1].tolist() == [top, top, 57344]
    for got, want in zip(step(layer, "delayed", x, g), fp32_step(layer, x, g), strict=True):
        assert error(got, want) < 0.1


@pytest.mark.filterwarnings("error")
def test_states_without_scales_load_quietly():
    empty = torch.empty(0, dtype=torch.uint8)
    for state in empty, None, pickled(None), archived(None), pickled({"recipe": Current()}):
        layer = linear()
        step(layer, "delayed", randn(7, 24))
        layer.load_state_dict(weights() | {"_extra_state": state})
        assert scales(layer) == [1, 1, 1]


def test_scales_that_are_of_no_use_start_afresh_with_a_warning():
    layer = linear()
    for state in fields([torch.inf, 1, 0], [1, 0]), {"recipe": Delayed()}:
        with pytest.warns(RuntimeWarning, match="start afresh: _extra_state"):
            layer.load_state_dict(weights() | {"_extra_state": pickled(state)})
        assert scales(layer) == [1, 1, 1]


def test_garbage_is_refused_and_nothing_in_it_runs(tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    class NestedCall:
        def __reduce__(self):
            return torch.storage._load_from_bytes, (pickle.dumps(Call()),)

    layer, good = linear(), fields([4, 2, 0], [8, 0])
    whole, noise = pickled(good), torch.arange(256, dtype=torch.uint8)
    mismatched = fields([1] * 6, [1] * 4), good | {"scale_bwd": Call()}, Call(), NestedCall()
    cut = whole[:1], whole[: len(whole) // 2], whole[:-1]
    for state in *map(pickled, mismatched), *cut, noise, archived(Call()), "text", torch.ones(5):
        with refused("Remove that key", layer):
            layer.load_state_dict(weights() | {"_extra_state": state})
    layer.load_state_dict(weights() | {"_extra_state": pickled(good | {"recipe": Call()})})
    assert scales(layer) == [112, 224, 7168]

    torch.save({"model": weights(), "args": Call()}, tmp_path / "file.pt")
    with refused("holds a pickled .*mkdir", layer):
        checkpoints.load(tmp_path / "file.pt", layer)
    assert not (tmp_path / "ran").exists()


def decoded(codes, kind):
    return torch.tensor(codes.numpy().view(getattr(ml_dtypes, kind)).astype(np.float32))


def quantized_weights():
    """Of 160 x 160, each with its values. Scales are padded as TE pads them."""
    generator, shape, dtype = (
        torch.Generator().manual_seed(0),
        torch.Size([160, 160]),
        torch.float32,
    )

    def random(low, high, *size):
        return torch.randint(low, high, size, generator=generator, dtype=torch.uint8)

    def spread(scales, high, wide):
        return scales.repeat_interleave(high, 0).repeat_interleave(wide, 1)[:160, :160]

    codes = random(0, 127, *shape) | random(0, 2, *shape) << 7
    fp8, exponents = decoded(codes, "float8_e4m3fn"), random(110, 120, 256, 8)
    tiles, runs = random(1, 9, 2, 4) / 64, random(1, 9, 2, 160) / 64
    nibbles, steps = random(0, 16, *shape), random(30, 90, 256, 12)
    packed, amax = nibbles[:, ::2] | nibbles[:, 1::2] << 4, torch.tensor([2688 / 8])
    yield Float8(codes, E4M3, torch.tensor([0.25]), dtype, shape), fp8 / 4
    yield (
        MXFP8(codes, exponents, None, None, E4M3, dtype, shape, Current()),
        fp8 * spread(2 ** (exponents - 127.0), 1, 32),
    )
    for given, square, want in (
        (tiles, True, spread(tiles, 128, 128)),
        (runs, False, spread(runs.T, 1, 128)),
    ):
        yield Blockwise(shape, codes, given, None, None, E4M3, dtype, None, square), fp8 * want
    yield (
        NVFP4(shape, packed, steps, None, None, amax, None, None, dtype, None),
        decoded(nibbles, "float4_e2m1fn") * spread(decoded(steps, "float8_e4m3fn"), 1, 16) / 8,
    )


def test_a_file_with_quantized_weights(tmp_path):
    path, layer = tmp_path / "te.pt", linear(160, 160, bias=False)
    for weight, want in quantized_weights():
        state = {"weight": weight, "_extra_state": archived(fields([4, 2, 0], [8, 0]))}
        path.write_bytes(archived({"model": state, "iteration": 7}).getvalue())
        assert checkpoints.load(path, layer) == {"iteration": 7}
        assert_equal(layer.weight.detach().cpu(), want)
        assert scales(layer) == [112, 224, 7168]


def test_weights_whose_meaning_is_in_doubt(tmp_path):
    path, layer = tmp_path / "te.pt", stored("current", linear, inputs=16, outputs=8, bias=False)
    codes = torch.arange(128, dtype=torch.uint8).view(8, 16)
    path.write_bytes(
        archived({"weight": Float8(codes, E4M3, torch.ones(1), torch.float32)}).getvalue()
    )
    with refused("pass fnuz=True", layer):
        checkpoints.load(path, layer)
    assert_equal(
        checkpoints.read(path, fnuz=True)["weight"].float(), decoded(codes, "float8_e4m3fnuz")
    )

    swizzled = MXFP8(codes, codes, None, None, E4M3, torch.float32, codes.shape, None, True)
    path.write_bytes(archived({"weight": swizzled}).getvalue())
    with pytest.raises(CheckpointError, match="save it dequantized"):
        checkpoints.read(path)
