"""Runs that are saved and resumed, and the files of `narrowcast.torch.checkpoints`."""

import copy
import io
import json
import os

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import narrowcast.torch as te
from narrowcast.torch import checkpoints
from narrowcast.torch.checkpoints import CheckpointError
from support import RECIPES, every_recipe
from torch_saving_support import refused, snapshot, stored, values
from torch_support import DEVICE, assert_equal, linear, mlp, randn


def network():
    layers = te.LayerNormMLP(16, 32), nn.Dropout(0.1), te.Linear(16, 24, bias=False)
    return nn.Sequential(*layers)


def run(name, quantize, seed):
    torch.manual_seed(seed)
    model = stored(name if quantize else None, network)
    if quantize:
        return model, te.optimizers.FusedAdam(model.parameters(), 0.01, master_weights=True)
    return model, torch.optim.AdamW(model.parameters(), 0.01)


def train(model, optimizer, name, steps):
    for i in steps:
        with te.autocast(recipe=RECIPES[name], emulate=True):
            y = model(randn(16, 16, seed=i) * (1 + i % 3))
        y.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return snapshot(model), snapshot(optimizer)["state"]


def through_our_file(old, make, path):
    checkpoints.save(path, *old)
    checkpoints.load(path, *(new := make()))
    return new


def through_torch_save(old, make, path):
    generator = torch.get_device_module(DEVICE) if DEVICE.type != "cpu" else torch
    torch.save([*(part.state_dict() for part in old), generator.get_rng_state()], path)
    new, (*states, stream) = make(), torch.load(path, weights_only=True)
    for part, state in zip(new, states, strict=True):
        part.load_state_dict(state)
    generator.set_rng_state(stream)
    return new


@every_recipe
@pytest.mark.parametrize("quantize", [False, True])
def test_a_resumed_run_continues_bit_for_bit(name, quantize, tmp_path):
    want = train(*run(name, quantize, 0), name, range(6))
    resumed = run(name, quantize, 0)
    train(*resumed, name, range(3))
    for way in through_our_file, through_torch_save:  # With no forward pass between them.
        resumed = way(resumed, lambda: run(name, quantize, 1), tmp_path / way.__name__)
    assert_equal(train(*resumed, name, range(3, 6)), want)


def test_the_state_is_no_larger_after_300_steps_than_after_3():
    layer, x, sizes = linear(4, 4), randn(2, 4), []
    for i in range(1, 301):
        with te.autocast(recipe=RECIPES["delayed"], emulate=True):
            layer(x * i)
        if i in (3, 300):
            torch.save(layer.state_dict(), file := io.BytesIO())
            sizes.append(file.tell())
    assert sizes[0] == sizes[1]


@pytest.fixture
def trained(tmp_path):
    model, optimizer = run("delayed", False, 0)
    train(model, optimizer, "delayed", range(1))
    checkpoints.save(tmp_path / "run.safetensors", model, optimizer)
    train(model, optimizer, "delayed", range(1))
    return tmp_path / "run.safetensors", model, optimizer


def test_extra_state_comes_back_as_it_was(tmp_path):
    base = torch.arange(6.0)
    extra = {"step": np.int64(3), 4: (None, "é", [torch.inf, True]), "dtype": torch.bfloat16}
    views = {"base": base, "part": base[2:], "turned": base.view(2, 3).T, "none": base[:0]}
    path, quantized = tmp_path / "new folder" / "run", stored("mxfp4", linear).weight
    checkpoints.save(path, mlp(), extra=extra | {"views": views, "quantized": quantized})
    back = checkpoints.load(path, mlp())
    assert_equal(back.pop("views"), views)
    assert_equal(back.pop("quantized").float(), quantized.detach().float().cpu())
    assert back == extra


def test_ties_are_stored_once_and_a_stock_model_loads_the_file(tmp_path):
    def tied(kind):
        model = nn.Sequential(nn.Embedding(40, 32), kind(32, 32), nn.BatchNorm1d(32), kind(32, 40))
        model[3].weight = model[0].weight
        return model.to(DEVICE)

    source, stock = stored("block", tied, kind=te.Linear), tied(nn.Linear)
    checkpoints.save(tmp_path / "run", source)
    assert "3.weight" not in safetensors.torch.load_file(tmp_path / "run")
    checkpoints.load(tmp_path / "run", stock)
    assert_equal(values(stock), values(source))


def test_shards_that_part_a_weight_from_its_scales(tmp_path):
    source, model = stored("mxfp8"), stored("mxfp8", device="meta").to_empty(device=DEVICE)
    shards = {key: f"{i % 2}.safetensors" for i, key in enumerate(source.state_dict())}
    for shard in set(shards.values()):
        part = {key: x for key, x in source.state_dict().items() if shards[key] == shard}
        safetensors.torch.save_file(part, tmp_path / shard)
    (tmp_path / "model.index.json").write_text(json.dumps({"weight_map": shards}))
    checkpoints.load(tmp_path / "model.index.json", model)
    assert_equal(model.state_dict(), source.state_dict())


def test_a_failed_save_leaves_the_old_file(trained, monkeypatch):
    path, model, _ = trained
    old = path.read_bytes()
    with pytest.raises(TypeError, match="extra/args is a range"):
        checkpoints.save(path, model, extra={"args": range(3)})
    monkeypatch.setattr(os, "fsync", lambda _: os.close(-1))
    with pytest.raises(OSError, match="Bad file"):
        checkpoints.save(path, model)
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], old)


def test_a_damaged_or_newer_file_changes_nothing(trained):
    path, model, optimizer = trained
    whole, stream = path.read_bytes(), torch.get_rng_state()
    torch.save({"model": model.state_dict()}, pickled := io.BytesIO())
    for data, message in [
        (whole.replace(b'\\"version\\":1', b'\\"version\\":2', 1), "version 2 .* upgrade"),
        (whole[:-1], "truncated or damaged"),
        (whole[:200], "truncated or damaged"),
        (pickled.getvalue()[:-30], "truncated or damaged"),
        (pickled.getvalue(), "holds no optimizer state"),
        (b"", "it is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "it begins b'version https://git-lfs"),
    ]:
        path.write_bytes(data)
        with refused(message, model, optimizer):
            checkpoints.load(path, model, optimizer)
    assert_equal(torch.get_rng_state(), stream)


def test_a_file_of_another_run_changes_nothing(trained):
    path, model, optimizer = trained
    parameters = list(model.parameters())
    for other, message in [
        (torch.optim.AdamW(parameters[1:]), r"groups have \[7\] parameters, not \[6\]"),
        (torch.optim.AdamW(parameters[::-1]), "exp_avg of parameter 0 has shape"),
        (torch.optim.SGD(parameters), "another kind of optimizer"),
    ]:
        with refused(message, model, other):
            checkpoints.load(path, model, other)
    model[2] = te.Linear(16, 8, bias=False)
    with refused(r"size mismatch for 2\.weight", model, optimizer):
        checkpoints.load(path, model, optimizer)
    del model[2]
    with refused(r'Unexpected key.*"2\.weight"', model):
        checkpoints.load(path, model)
    checkpoints.load(path, model, strict=False)
    assert_equal(model[0].fc1_weight.cpu(), checkpoints.read(path)["0.fc1_weight"])


def test_a_model_on_the_meta_device(trained):
    path, model, _ = trained
    empty, stream = copy.deepcopy(model).to("meta"), torch.get_rng_state()
    with pytest.raises(CheckpointError, match="to_empty"):
        checkpoints.load(path, empty)
    empty.load_state_dict(checkpoints.read(path), assign=True)
    checkpoints.load(path, model, generators=False)
    assert_equal(empty.state_dict(), model.cpu().state_dict())
    assert_equal(torch.get_rng_state(), stream)


def test_wrappers_leave_no_prefix_in_a_file(tmp_path):
    def wrapped(model):
        return torch.compile(nn.DataParallel(model), backend="eager")

    source, path = stored("current", linear, seed=1), tmp_path / "run"
    checkpoints.save(path, wrapped(source))
    torch.save(wrapped(source).state_dict(), prefixed := tmp_path / "prefixed")
    for file, wrap in (path, lambda model: model), (path, wrapped), (prefixed, wrapped):
        checkpoints.load(file, wrap(layer := stored("current", linear)))
        assert_equal(layer.state_dict(), source.state_dict())
    with refused('Unexpected key.*"_orig_mod.module.weight"', layer):
        checkpoints.load(prefixed, layer, strict=False)
