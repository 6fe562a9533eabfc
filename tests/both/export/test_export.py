"""`narrowcast export`: what it writes, for each layout and architecture."""

import json
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch

import narrowcast as nc
import narrowcast.torch as te
from export_formats import (
    INDEX,
    QKV,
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
from narrowcast.torch.export import _quantize
from support import STEADY
from torch_support import assert_equal, error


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
