"""The checkpoints in tests/data, which every later release must open. Never write one again.

When the format's version changes, run this file as a script to add one.
"""

import gzip
import json
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch

import narrowcast as nc
import narrowcast.torch as te
from narrowcast.torch import checkpoints
from narrowcast_backends import dispatch
from support import RECIPES, ROOT
from torch_saving_support import stored
from torch_support import assert_equal, randn

NAMES = "delayed", "current", "row", "block", "mxfp8", "mxfp4", "nvfp4"
NARROW = {"exp_avg_dtype": torch.uint8, "exp_avg_sq_dtype": torch.bfloat16}
OPTIMIZERS = {
    "delayed": {},
    "nvfp4": NARROW | {"master_weight_dtype": torch.float16},
    "plain": {"store_param_remainders": True},
}
STATES = "exp_avg", "exp_avg_sq", "master_param"


def folder(version):
    return ROOT / "tests" / "data" / f"checkpoint-version-{version}"


def build():
    """Every way to hold a weight, and their optimizers. The first is `save`'s own."""

    def layer(cols=36, **options):
        return te.Linear(cols, 2, bias=False, device="cpu", **options)

    runs = nc.recipe.Float8BlockScaling(x_block_scaling_dim=1, w_block_scaling_dim=1)
    with dispatch.using(dispatch.Dispatcher("reference", "sm90")):
        layers = {name: stored(name, layer) for name in NAMES}
        with torch.no_grad():
            layers["one_copy"] = stored("mxfp8", layer)
        with te.quantized_model_init(recipe=runs, emulate=True):
            layers["runs"] = layer(130)
    with dispatch.using(dispatch.Dispatcher("reference", "gfx942")):
        layers["fnuz"] = stored("current", layer)
    layers["turned"], layers["plain"] = layer(), layer(params_dtype=torch.bfloat16)
    turned = nc.quantize(layers["turned"].weight.detach(), nc.Cast("e5m2", (0, 1)))
    layers["turned"].weight = torch.nn.Parameter(te.QuantizedTensor(turned))
    layers["mlp"] = te.LayerNormMLP(2, 2, device="cpu")
    optimizers = {
        name: te.optimizers.FusedAdam(layers[name].parameters(), master_weights=True, **options)
        for name, options in OPTIMIZERS.items()
    }
    return torch.nn.ModuleDict(layers), optimizers


def meaning(model, optimizers):
    found = {name: p.detach().float() for name, p in model.named_parameters()}
    for name, weight in model.named_parameters():
        if isinstance(weight, te.QuantizedTensor) and weight._layout.second:
            second = weight.detach().clone()
            second.update_usage(rowwise_usage=False)
            found[f"{name}, second copy"] = second.float()
    for name in "delayed", "mlp":
        state = model[name].get_extra_state()
        found |= {f"{name} multipliers": state[:, 0], f"{name} amaxes": state[:, -2:]}
    for name, optimizer in optimizers.items():
        found[f"{name} step"] = torch.tensor(float(optimizer.param_groups[0]["step"]))
        for key in STATES:
            found[f"{name} {key}"] = optimizer.get_unscaled_state(model[name].weight, key).float()
    return found | {"random": torch.rand(4)}


def write(into):
    torch.manual_seed(0)
    model, optimizers = build()
    for i in range(2):
        with te.autocast(recipe=RECIPES["delayed"], emulate=True):
            y = model["mlp"](model["delayed"](randn(4, 36, seed=i).cpu()))
        (y * randn(4, 2).cpu()).sum().backward()
        for name, optimizer in optimizers.items():
            model[name].weight.grad = randn(2, 36, seed=i).to("cpu", model[name].weight.dtype)
            optimizer.step()
    into.mkdir(parents=True)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        extra = {name: optimizers[name].state_dict() for name in ("nvfp4", "plain")}
        checkpoints.save(path := Path(scratch, "run"), model, optimizers["delayed"], extra=extra)
        (into / "run.safetensors.gz").write_bytes(gzip.compress(path.read_bytes(), mtime=0))
    torch.save(model["mxfp4"].weight.detach(), into / "tensor.pt")
    values = {key: x.tolist() for key, x in meaning(model, optimizers).items()}
    (into / "values.json.gz").write_bytes(gzip.compress(json.dumps(values).encode(), mtime=0))


def unpacked(version):
    data, values = (
        gzip.decompress((folder(version) / f"{name}.gz").read_bytes())
        for name in ("run.safetensors", "values.json")
    )
    return data, {key: torch.tensor(x) for key, x in json.loads(values).items()}


@pytest.mark.parametrize("version", range(1, checkpoints.VERSION + 1))
def test_each_version_opens(version, tmp_path):
    (data, want), (model, optimizers) = unpacked(version), build()
    (tmp_path / "run").write_bytes(data)
    for name, state in checkpoints.load(tmp_path / "run", model, optimizers["delayed"]).items():
        optimizers[name].load_state_dict(state)
    assert_equal(meaning(model, optimizers), want)
    pickled = torch.load(folder(version) / "tensor.pt", weights_only=True)
    assert_equal(pickled.float(), want["mxfp4.weight"])


def by_the_manual(codes, scales, tensor_scale, cast):
    name, (high, wide), codes = cast["format"], cast["block"], codes.reshape(len(codes), -1)
    if name == "e2m1":
        codes = np.stack([codes & 15, codes >> 4], 2).reshape(len(codes), -1)
    kind = {"e2m1": "float4_e2m1fn", "e4m3": "float8_e4m3fn"}.get(name, f"float8_{name}")
    if scales.dtype == np.uint8:
        nvfp4 = cast["scale"] == "nvfp4"
        scales = scales.view(ml_dtypes.float8_e4m3fn if nvfp4 else ml_dtypes.float8_e8m0fnu)
    elif high == 1 and wide:
        scales = scales.T
    rows, cols = np.indices(codes.shape)
    scales = scales.astype(np.float32)[rows // (high or 999), cols // (wide or 999)]
    return codes.view(getattr(ml_dtypes, kind)).astype(np.float32) * scales * tensor_scale


def test_version_1_is_as_the_manual_says():
    data, want = unpacked(1)
    arrays = {
        k: x.numpy()
        for k, x in safetensors.torch.load(data).items()
        if ".weight" in k and k != "plain.weight"
    }
    keys = [key.removesuffix(".header") for key in arrays if key.endswith(".header")]
    assert len(keys) == 11
    for key in keys:
        header = json.loads(arrays[f"{key}.header"].tobytes())
        copies = [(key, key, f"{key}.", header["first"], header["transposed"])]
        if header["second"]:
            prefix = f"{key}.second_"
            copies += [(f"{key}, second copy", f"{prefix}codes", prefix, header["second"], True)]
        for label, codes, prefix, cast, turned in copies:
            whole = arrays.get(f"{prefix}tensor_scale", np.float32(1))
            values = by_the_manual(arrays[codes], arrays[f"{prefix}scales"], whole, cast)
            rows, cols = header["shape"]
            assert_equal(torch.tensor(values.T if turned else values)[:rows, :cols], want[label])


if __name__ == "__main__":
    write(folder(checkpoints.VERSION))
