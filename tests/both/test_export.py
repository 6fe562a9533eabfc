"""`narrowcast export`: what it writes, what it takes, and what it never destroys."""

import json
import os
import shutil
import signal
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

import narrowcast as nc
import narrowcast.torch as te
from export_formats import (
    UP,
    build,
    config_in,
    same_bytes,
    tensors_in,
    transformers,
    weights_in,
    write,
)
from narrowcast.cli import main
from narrowcast.torch import export
from narrowcast.torch.export import _output, _quantize, _source
from support import STEADY
from torch_support import assert_equal, error

INDEX = "model.safetensors.index.json"
QKV = [f"model.layers.0.self_attn.{part}_proj" for part in "qkv"]


@pytest.fixture(scope="module")
def model():
    made = build(dtype=torch.bfloat16, tie_word_embeddings=True, attention_bias=True)
    made.get_submodule(QKV[1]).weight.data *= 3  # So that a shared scale shows.
    return made


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    """Each matrix has a shard of its own."""
    folder = tmp_path_factory.mktemp("llama")
    model.save_pretrained(folder, max_shard_size="40KB")
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    return folder


@pytest.fixture
def source(saved, tmp_path):
    return Path(shutil.copytree(saved, tmp_path / "source"))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run(capsys):
    def run(*arguments):
        capsys.readouterr()
        assert main(["export", *map(str, arguments), "--json"]) == 0
        captured = capsys.readouterr()
        assert "\r" not in captured.err  # No progress bar off a terminal.
        return json.loads(captured.out)

    return run


@pytest.fixture
def refused(capsys, tmp_path):
    """It fails with one line, and changes nothing."""

    def snapshot():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    def refused(message, *arguments):
        before = snapshot()
        capsys.readouterr()
        assert main(["export", *map(str, arguments)]) == 1
        captured = capsys.readouterr()
        assert (captured.out, captured.err.count("\n")) == ("", 1)
        assert message in captured.err
        assert snapshot() == before

    return refused


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("flags", "cast"),
    [
        ("", nc.Cast("e4m3", (128, 128), "pow2")),
        ("--scales float32", nc.Cast("e4m3", (128, 128))),
        ("--recipe current", nc.Cast("e4m3")),
        ("--recipe current --scales pow2", nc.Cast("e4m3", scale="pow2")),
        ("--recipe delayed --layout vllm", nc.Cast("e4m3")),
        ("--recipe row", nc.Cast("e4m3", (1, 0), "pow2")),
        ("--recipe row --scales float32", nc.Cast("e4m3", (1, 0))),
        ("--recipe mxfp8", nc.Cast("e4m3", (1, 32), "mx_round_up")),
        ("--recipe mxfp8 --layout modelopt", nc.Cast("e4m3", (1, 32), "mx_round_up")),
        ("--recipe nvfp4 --disable-2d-quantization", nc.Cast("e2m1", (1, 16), "nvfp4")),
        ("--recipe nvfp4 --layout modelopt", nc.Cast("e2m1", (16, 16), "nvfp4")),
    ],
)
def test_each_layout_holds_our_values(flags, cast, model, saved, out, run, monkeypatch):
    monkeypatch.setattr(_quantize, "_BAND", {"cpu": 1, "cuda": 1})  # 128 rows at a time.
    report = run(saved, out, *flags.split())
    found, tensors, originals = weights_in(out), tensors_in(out), tensors_in(saved)
    assert len(found) == 7
    assert ("vllm" in flags) == (f"{UP}.weight_scale" in tensors and cast.block == (0, 0))
    # Layers that an engine fuses are quantized as one.
    for group in QKV, [UP, UP.replace("up", "gate")], [UP.replace("up", "down")]:
        whole = torch.cat([originals[f"{name}.weight"] for name in group])
        want = nc.quantize(whole, cast).dequantize(torch.float32)
        rtol = 2e-7 * ("2d" in flags)  # That layout divides by the tensor scale's reciprocal.
        torch.testing.assert_close(torch.cat([found[n] for n in group]), want, rtol=rtol, atol=0)
    errors = {name: error(found[name], originals[f"{name}.weight"].float()) for name in found}
    assert {row["name"]: row["error"] for row in report["layers"]} == pytest.approx(errors, 1e-4)
    rest = {key: x for key, x in originals.items() if key.removesuffix(".weight") not in found}
    same_bytes({key: tensors[key] for key in rest}, rest)

    config = config_in(out)
    listed = config.pop("quantization_config")
    assert config == config_in(saved)
    keys = ["modules_to_not_convert", "ignored_layers"] if "fmt" in listed else ["ignore"]
    assert [listed[key] for key in keys] == [["lm_head"]] * len(keys)
    index = json.loads((out / INDEX).read_text())
    assert index["weight_map"].keys() == tensors.keys()
    assert index["metadata"]["total_size"] == sum(x.nbytes for x in tensors.values())
    copied = {"config.json", "generation_config.json", "chat_template.jinja", INDEX}
    assert {path.name for path in out.iterdir()} == copied | {*index["weight_map"].values()}
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1


@pytest.mark.parametrize("flags", ["", "--scales float32", "--recipe current"])
def test_transformers_reads_it(flags, saved, out, run):
    run(saved, out, *flags.split())
    reader = transformers.FineGrainedFP8Config(dequantize=True)
    loaded, info = transformers.AutoModelForCausalLM.from_pretrained(
        out, dtype=torch.float32, quantization_config=reader, output_loading_info=True
    )
    assert not any(info.values())
    for name, want in weights_in(out).items():
        assert_equal(loaded.get_submodule(name).weight.data, want)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("scales", ["pow2", "float32"])
def test_ragged_edges_and_a_zero_block(dtype, scales, tmp_path, out, run):
    ragged = build(width=192, inner=576, dtype=dtype)
    weight = ragged.get_submodule(UP).weight.data
    weight[128:256, :128] = 0
    ragged.save_pretrained(tmp_path / "ragged")
    report = run(tmp_path / "ragged", out, "--scales", scales)
    assert (out / "model.safetensors").exists()
    assert tensors_in(out)[f"{UP}.weight_scale_inv"].shape == (5, 2)
    want = nc.quantize(weight, nc.Cast("e4m3", (128, 128), scales)).dequantize(torch.float32)
    assert_equal(weights_in(out)[UP], want)
    assert [note.split()[0] for note in report["warnings"]] == ["transformers", "vLLM"]


def test_widths_that_fill_no_block_are_left(tmp_path, out, run):
    build(width=32, inner=48).save_pretrained(tmp_path / "narrow")
    report = run(tmp_path / "narrow", out, "--recipe", "mxfp8", "--skip", "k_proj")
    left = ["lm_head", "model.layers.0.mlp.down_proj", *sorted(QKV)]
    assert list(report["left"]) == config_in(out)["quantization_config"]["ignore"] == left
    assert len(weights_in(out)) == 3


def test_experts_and_routers(tmp_path, out, run):
    moe = build("qwen2_moe", num_experts=2, num_experts_per_tok=1, moe_intermediate_size=128,
                shared_expert_intermediate_size=128)  # fmt: skip
    moe.save_pretrained(tmp_path / "apart")
    mlp = "model.layers.0.mlp"
    left = ["lm_head", f"{mlp}.gate", f"{mlp}.shared_expert_gate"]
    assert list(run(tmp_path / "apart", out)["left"]) == left
    reader = transformers.FineGrainedFP8Config(dequantize=True)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(out, quantization_config=reader)
    want = weights_in(out)[f"{mlp}.experts.1.down_proj"]
    assert_equal(loaded.get_submodule(mlp).experts.down_proj[1].data, want)

    stacked = write(tmp_path / "stacked", config_in(tmp_path / "apart"), moe.state_dict())
    report = run(stacked, out, "--force")
    assert report["left"].keys() == {*left, f"{mlp}.experts"}
    assert "stacked experts are not quantized" in report["warnings"][0]
    key = f"{mlp}.experts.gate_up_proj"
    assert_equal(tensors_in(out)[key], moe.state_dict()[key])


def test_stacked_experts_under_older_names(tmp_path, out, run):
    build("granitemoe", width=16, inner=16, num_local_experts=2).save_pretrained(tmp_path / "moe")
    report = run(tmp_path / "moe", out)
    assert "model.layers.0.block_sparse_moe.input_linear.weight" in tensors_in(out)
    assert "model.layers.0.block_sparse_moe.experts" in report["left"]
    assert "stacked experts are not quantized" in report["warnings"][0]


def test_only_the_language_model_of_a_multimodal_one(tmp_path, out, run):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2}
    config = transformers.LlavaConfig(
        text_config={"model_type": "llama", "vocab_size": 16, **sizes},
        vision_config={"model_type": "clip_vision_model", "image_size": 14, **sizes},
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained(tmp_path / "llava")
    report = run(tmp_path / "llava", out)
    assert [row["name"].split(".")[0] for row in report["layers"]] == ["language_model"] * 7
    assert len(report["left"]) == 6 + 2 + 1  # The tower, the projector and the head.
    loaded = export.from_pretrained(out)
    assert sum(hasattr(weight, "codes") for weight in loaded.parameters()) == 7
    # compressed-tensors looks for the model's names, which here are not the stored ones.
    plain = {name for name, layer in loaded.named_modules() if type(layer) is torch.nn.Linear}
    assert len(plain) == 9
    assert plain < {*config_in(out)["quantization_config"]["ignored_layers"]}


def test_unknown_architectures_go_by_name(tmp_path, out, capsys):
    odd = "blocks.0.\x1b[2J\né.up_proj"
    names = odd, "blocks.0.mystery", "blocks.0.moe.router", "embed_tokens", "embed_out"
    tensors = {f"{name}.weight": torch.zeros(4, 4) for name in names}
    source = write(tmp_path / "new", {"model_type": "unheard_of"}, tensors)
    assert main(["export", str(source), str(out)]) == 0
    shown = capsys.readouterr().out
    assert "blocks.0.\\x1b[2J\\né.up_proj  4 x 4  0.00%" in shown
    assert "does not know the model_type 'unheard_of'" in shown
    assert list(weights_in(out)) == [odd]
    left = config_in(out)["quantization_config"]["ignored_layers"]
    assert left == ["blocks.0.moe.router", "blocks.0.mystery", "embed_out", "lm_head"]


@pytest.mark.parametrize(
    ("config", "name", "library"),
    [
        ({"model_type": "llama", "num_hidden_layers": 2}, UP, transformers),
        ({"model_type": "llama", "hidden_size": 192, "num_attention_heads": 7}, UP, transformers),
        ({"model_type": "llama"}, UP, None),
        ({"model_type": "llama"}, UP, SimpleNamespace(__version__="4.57.6")),
        ({"model_type": "unheard_of"}, "hidden", transformers),
        ({}, "hidden", None),
    ],
)
def test_a_folder_made_by_hand(config, name, library, tmp_path, out, run, monkeypatch):
    weight = torch.randn(576, 192, generator=torch.Generator().manual_seed(0))
    tensors = {f"{other}.weight": torch.ones(4, 192) for other in ("model.embed_tokens", "lm_head")}
    source = write(tmp_path / "few", config, tensors | {f"{name}.weight": weight})
    if library is not transformers:
        monkeypatch.setitem(sys.modules, "transformers", library)
        monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    report = run(source, out)
    assert list(report["left"]) == ["lm_head"]
    assert report["warnings"][0].endswith(("by their names alone", "and 12 more"))
    want = nc.quantize(weight, nc.Cast("e4m3", (128, 128), "pow2")).dequantize(torch.float32)
    same_bytes(weights_in(out), {name: want})


@pytest.mark.parametrize("recipe", ["block", "nvfp4"])
def test_weights_that_training_stored_keep_their_codes(recipe, tmp_path, out, run, refused):
    model = build(width=32, inner=48)
    te.convert(model, STEADY[recipe], "o_proj", emulate=True, quantize_weights=True)
    model.save_pretrained(tmp_path / "tuned", max_shard_size=1000)
    refused("the recipe that it was trained with", tmp_path / "tuned", out, "--recipe", "current")
    report = run(tmp_path / "tuned", out, "--recipe", recipe)
    assert [row["error"] for row in report["layers"]] == [0] * 6
    assert any("misreads them" in note for note in report["warnings"]) == (recipe == "nvfp4")
    with warnings.catch_warnings(action="ignore"):
        same_bytes(tensors_in(out), dict(export.named_tensors(model)))


def test_conv1d_is_refused(tmp_path, out, refused, monkeypatch):
    config = transformers.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "gpt2")
    refused("it is a Conv1D", tmp_path / "gpt2", out)
    monkeypatch.setitem(sys.modules, "transformers", None)
    refused("transformers cannot be imported", tmp_path / "gpt2", out)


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
