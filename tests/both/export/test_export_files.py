"""`narrowcast export`: the files that it takes, and those that it never destroys."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

import narrowcast as nc
from export_formats import (
    INDEX,
    UP,
    same_bytes,
    tensors_in,
    weights_in,
)
from narrowcast.cli import main
from narrowcast.torch import export
from narrowcast.torch.export import _output, _source


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def test_files_as_people_have_them(model, source, tmp_path, out, run):
    run(source, out)
    want = tensors_in(out)
    for name, encoding in ("config.json", "utf-8-sig"), (INDEX, "utf-16"):
        content = dict(reversed(json.loads((source / name).read_text()).items()))
        (source / name).write_text(json.dumps(content, indent=1), encoding, newline="\r\n")
    (source / "tokenizer_config.json").write_text('{"é": 1}', "utf-16")
    for name in "optimizer.pt", "consolidated.safetensors", "model.gguf", "trainer_state.json":
        (source / name).write_text("{}")
    (snapshot := tmp_path / "snapshot").mkdir()
    for path in source.iterdir():
        (snapshot / path.name).symlink_to(path)
    before = {path.name for path in out.iterdir()}
    run(snapshot, out, "--force")
    same_bytes(tensors_in(out), want)
    assert {path.name for path in out.iterdir()} - before == {"tokenizer_config.json"}
    assert not any(path.is_symlink() for path in out.iterdir())
    assert json.loads((out / "tokenizer_config.json").read_text("utf-8")) == {"é": 1}

    model.config.save_pretrained(tmp_path / "old")
    torch.save(model.state_dict(), tmp_path / "old" / "pytorch_model.bin")
    run(tmp_path / "old", out, "--force")
    same_bytes(tensors_in(out), want | {"lm_head.weight": model.lm_head.weight.data})


def test_a_hub_name_fetches_one_form_of_the_weights(saved, out, run, refused, monkeypatch):
    asked = []

    def download(name, allow_patterns, ignore_patterns):
        asked.extend(allow_patterns)
        if name != "someone/llama":
            raise OSError("404 Client Error")
        return saved

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert len(run("someone/llama", out)["layers"]) == 7
    assert {path.name for path in saved.glob("*.safetensors")} < set(asked)
    assert not any("bin" in pattern for pattern in asked)
    refused("there is no folder 'lama', and no model of that name", "lama", out, "--force")
    asked.clear()
    monkeypatch.chdir(out.parent)
    for mistyped in "./lama", "/models/lama", "a/b/lama", "out/lama", "~/lama", "":
        refused(f"there is no folder {mistyped!r}\n", mistyped, "other")
    assert not asked


def shard_of(source):
    return source / json.loads((source / INDEX).read_text())["weight_map"][f"{UP}.weight"]


def point_at(name):
    return lambda at: edit(at / INDEX, lambda index: index["weight_map"].update(extra=name))


def rewrite(change):
    def apply(at):
        tensors = change(tensors_in(at))
        save_file(tensors, at / "model.safetensors")

    return apply


def spoil(value):
    return rewrite(lambda all: all | {f"{UP}.weight": all[f"{UP}.weight"].fill_diagonal_(value)})


def pickled(content):
    return lambda at: ((at / INDEX).unlink(), torch.save(content, at / "pytorch_model.bin"))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda at: os.truncate(shard_of(at), 9000), "if it was cut short"),
        (lambda at: shard_of(at).unlink(), "is not in"),
        (lambda at: point_at(shard_of(at).name)(at), "the index puts 'extra' in"),
        (point_at("../other.safetensors"), "outside the model's folder"),
        (lambda at: point_at(str(shard_of(at)))(at), "outside the model's folder"),
        (point_at("C:other.safetensors"), "outside the model's folder"),
        (point_at(3), "needs a 'weight_map'"),
        (lambda at: (at / INDEX).unlink(), "has no model.safetensors"),
        (lambda at: (at / "config.json").unlink(), "has no file config.json"),
        (lambda at: (at / "config.json").write_text("[" * 10**5), "is not valid JSON"),
        (lambda at: (at / "config.json").write_text("[]"), "must hold a JSON object"),
        (lambda at: os.truncate(at / INDEX, 10**6), "bytes; the limit is"),
        (
            lambda at: edit(at / "config.json", lambda c: c.update(num_hidden_layers=10**9)),
            "the limit is 4096",
        ),
        (
            lambda at: edit(at / "config.json", lambda c: c.update(quantization_config={"a": 4})),
            "is quantized already",
        ),
        (rewrite(lambda all: {key: x.to(torch.int8) for key, x in all.items()}), "of torch.int8"),
        (spoil(float("nan")), f"{UP!r} holds an inf or a NaN"),
        (spoil(-float("inf")), f"{UP!r} holds an inf or a NaN"),
        (spoil(3.38e38), "would round to an inf"),
        (pickled({"weight": Path()}), "holds more than tensors"),
    ],
)
def test_a_damaged_source_is_refused(damage, message, source, out, refused, monkeypatch):
    monkeypatch.setattr(_source, "MAX_JSON_BYTES", 10**5)
    damage(source)
    refused(message, source, out)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--recipe mxfp4", "those that have one are delayed, current, row, block, mxfp8, nvfp4"),
        ("--layout modelopt", "must be 'transformers' or 'vllm'"),
        ("--recipe mxfp8 --scales pow2", "--scales goes with"),
        ("--disable-2d-quantization", "goes with --recipe nvfp4"),
        ("--skip dwon_proj", "--skip 'dwon_proj' matches no linear layer"),
    ],
)
def test_bad_options_are_refused(flags, message, saved, out, refused):
    refused(message, saved, out, *flags.split())


def test_a_missing_extra_is_named(saved, out, refused, monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors", None)
    refused("install narrowcast[export]", saved, out)


def test_force_replaces_no_source_and_no_other_model(source, tmp_path, out, run, refused):
    out.mkdir()
    run(source, out)
    refused("pass --force", source, out)
    (tmp_path / "link").symlink_to(source)
    for holder in source, tmp_path, tmp_path / "link", source / "absent" / "..":
        refused("holds the source", source, holder, "--force")
    refused("is a file", source, source / "config.json", "--force")
    other = shutil.copytree(source, tmp_path / "other")
    refused("a model that is not quantized", source, other, "--force")
    refused("must be a folder's path", source, "", "--force")
    shard = shard_of(source)
    shard.symlink_to(shard.rename(out / "only-copy"))
    refused("holds the source", source, out, "--force")


def test_a_folder_that_must_stay_keeps_its_other_files(
    model, saved, tmp_path, out, run, refused, monkeypatch
):
    out.mkdir()
    monkeypatch.chdir(out)
    run(saved, ".")
    assert Path("config.json").exists()
    monkeypatch.chdir(tmp_path)
    (out / ".git").mkdir()
    for name in "notes.txt", ".git/HEAD":
        (out / name).write_text("mine")
    model.save_pretrained(tmp_path / "whole")
    refused("pass --force", tmp_path / "whole", out)
    with monkeypatch.context() as patch:
        patch.setattr("safetensors.torch.save_file", Mock(side_effect=SafetensorError("No space")))
        refused("No space", tmp_path / "whole", out, "--force")

    replace, frozen = Path.replace, tmp_path / "frozen"

    def freeze(path, target):
        """What a kill would leave, just before the last file."""
        if path.name == "config.json":
            shutil.copytree(out, frozen)
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", freeze)
        run(tmp_path / "whole", out, "--force")
    assert not (frozen / "config.json").exists()
    run(tmp_path / "whole", frozen, "--force")
    written = {"config.json", "generation_config.json", "model.safetensors"}
    for folder in out, frozen:
        assert {*os.listdir(folder)} == written | {".git", "notes.txt", "chat_template.jinja"}
        assert (folder / "notes.txt").read_text() == (folder / ".git/HEAD").read_text() == "mine"


@pytest.mark.parametrize("stop", ["full disk", signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("replacing", [False, True])
def test_a_stopped_run_leaves_all_as_it_was(stop, replacing, saved, out, run, monkeypatch):
    def fail(*arguments):
        if stop == "full disk":
            raise SafetensorError("No space left on device")
        signal.raise_signal(stop)

    old = run(saved, out) and tensors_in(out) if replacing else None
    monkeypatch.setattr("safetensors.torch.save_file", fail)
    interrupt = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        status = main(["export", str(saved), str(out), "--force", "--recipe", "current"])
    except SystemExit as ended:
        status = ended.code
    finally:
        signal.signal(signal.SIGINT, interrupt)
    assert status == (1 if stop == "full disk" else 128 + stop)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert list(out.parent.iterdir()) == [out] * replacing
    if replacing:
        same_bytes(tensors_in(out), old)


def test_a_killed_run_is_cleared_up(saved, tmp_path, out, run, refused, monkeypatch):
    """A copy of the disk, at the worst moment, is what a kill would leave."""
    run(saved, out)
    old, rename, frozen = tensors_in(out), Path.rename, tmp_path / "frozen"

    def freeze(path, target):
        if path.name == "new":
            shutil.copytree(path.parent, frozen / path.parent.name)
            refused("another export is writing", saved, out)
        return rename(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", freeze)
        run(saved, out, "--force", "--recipe", "current")
    assert not (frozen / "out").exists()
    assert main(["export", str(saved), str(frozen / "out")]) == 1  # The old one is back.
    same_bytes(tensors_in(frozen / "out"), old)
    assert list(frozen.iterdir()) == [frozen / "out"]


def test_a_large_file_is_written_in_shards(model, tmp_path, out, monkeypatch):
    model.save_pretrained(tmp_path / "whole")
    monkeypatch.setattr(_output, "MAX_SHARD_BYTES", 50_000)
    with pytest.warns(export.ExportWarning, match="layout='vllm'"):
        report = export.quantize_checkpoint(tmp_path / "whole", out, nc.recipe.DelayedScaling())
    sizes = [path.stat().st_size for path in out.glob("*.safetensors")]
    assert max(sizes) < 52_000 < report.bytes < sum(sizes)
    assert len(weights_in(out)) == len(report.layers) == 7
