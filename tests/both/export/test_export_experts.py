"""Experts in checkpoints and refits, against transformers' own checkpoint with them apart."""

import warnings

import pytest
import torch

import narrowcast.torch as te
from export_formats import (
    TOKENS,
    build,
    config_in,
    same_bytes,
    tensors_in,
    transformers,
    weights_in,
    weights_of,
    write,
)
from narrowcast.recipe import Rule, Rules
from narrowcast.torch import export
from narrowcast_core.ops.dequantize import values
from narrowcast_core.ops.grouped.products import GroupedMatmul
from support import STEADY
from torch_support import assert_equal, error

pytestmark = [
    pytest.mark.filterwarnings("ignore::narrowcast.torch.export.ExportWarning"),
    pytest.mark.skipif(torch.cuda.is_available(), reason="these watch the reference on the CPU"),
]
OWN, STORED = "model.layers.0.mlp", "model.layers.0.block_sparse_moe"


def moe(family="mixtral", inner=32, experts=3):
    sizes = {"num_local_experts": experts}
    if family.startswith("qwen"):
        sizes = {"num_experts": experts, "moe_intermediate_size": inner}
        sizes |= {"shared_expert_intermediate_size": 32} if family == "qwen2_moe" else {}
    model = build(family, 32, inner, num_experts_per_tok=2, **sizes)
    for stack in (x.data for x in model.parameters() if x.dim() == 3):
        stack[1] *= 5  # So that a scale that is shared, or another expert's, shows.
        stack[:, -8:] *= 3
    return model


def stacked(model, folder):
    model.save_pretrained(folder, save_original_format=False)
    assert any(x.dim() == 3 for x in tensors_in(folder).values())
    return folder


def rebuilt(found, expert):
    return torch.cat([found[f"{STORED}.experts.{expert}.{leaf}"] for leaf in ("w1", "w3")])


@pytest.mark.parametrize(
    ("family", "recipe", "layout"),
    [
        ("mixtral", "block", None),
        ("mixtral", "nvfp4", "modelopt"),
        ("qwen2_moe", "current", "vllm"),
        ("qwen2_moe", "mxfp8", None),
        ("qwen3_moe", "row", None),
        ("qwen3_moe", "nvfp4", None),
    ],
)
def test_every_source_gives_one_checkpoint(family, recipe, layout, tmp_path):
    model = moe(family)
    model.save_pretrained(tmp_path / "apart")
    want, got = (
        export.quantize_checkpoint(source, tmp_path / f"{i}", recipe, layout=layout).out
        for i, source in enumerate([tmp_path / "apart", stacked(model, tmp_path / "stacked")])
    )
    export.save_pretrained(model, tmp_path / "live", recipe, layout=layout)
    for folder in got, tmp_path / "live":
        same_bytes(tensors_in(folder), tensors_in(want))
        assert config_in(folder)["quantization_config"] == config_in(want)["quantization_config"]
    exact, found = tensors_in(tmp_path / "apart"), weights_in(got)
    assert sum(".experts." in name for name in found) == 9
    assert all(error(x, exact[f"{name}.weight"]) < 0.2 for name, x in found.items())
    assert not any(name.endswith("gate") for name in found)


def test_transformers_reads_a_converted_mixtral(tmp_path, out):
    export.save_pretrained(te.convert(moe(inner=128), STEADY["block"]), out)
    left = config_in(out)["quantization_config"]["ignored_layers"]
    assert left == ["lm_head", f"{STORED}.gate", f"{OWN}.gate"]
    reader = transformers.FineGrainedFP8Config(dequantize=True)
    loaded, info = transformers.AutoModelForCausalLM.from_pretrained(
        out, quantization_config=reader, output_loading_info=True
    )
    assert not any(info.values())
    got = loaded.get_submodule(OWN).experts.gate_up_proj.data
    assert_equal(got[1], rebuilt(weights_in(out), 1))


@pytest.mark.parametrize("name", ["delayed", "current", "row", "block", "mxfp8", "nvfp4"])
def test_refit_gives_the_experts_their_own_codes(name, monkeypatch):
    model = te.convert(moe(inner=128), STEADY[name])
    model(TOKENS, labels=TOKENS).loss.backward()  # Delayed scales now lag behind the weights.
    for weight in model.parameters():
        weight.data *= 0.7
    layout = "modelopt" if name == "nvfp4" else None
    tensors = dict(export.named_tensors(model, layout=layout))
    found = weights_of(tensors, export.quantization_config(model, layout=layout))
    assert f"{STORED}.gate.weight" in tensors
    assert not any(OWN in key for key in tensors)
    used, reference = [], GroupedMatmul.reference

    def spy(op, host, arrays):
        members = ([None if x is None else x[e] for x in arrays[6:9]] for e in range(3))
        used.append([values(host, op.product.rhs, *each) for each in members])
        return reference(op, host, arrays)

    monkeypatch.setattr(GroupedMatmul, "reference", spy)
    monkeypatch.setattr("narrowcast.torch._host._resolve", te._host._resolve.__wrapped__)
    model(TOKENS)
    assert_equal(used[0], [rebuilt(found, e) for e in range(3)])
    assert_equal(used[1], [found[f"{STORED}.experts.{e}.w2"] for e in range(3)])


def test_a_gate_that_ends_inside_a_block():
    model = moe(inner=24)
    want = dict(export.named_tensors(model, STEADY["block"]))
    te.convert(model, STEADY["block"])
    with pytest.raises(ValueError, match=r"experts.0.w2.* 24 inputs do not fill"):
        export.named_tensors(model, "nvfp4")
    with pytest.warns(export.ExportWarning, match="w1' and 5 more are quantized apart"):
        same_bytes(dict(export.named_tensors(model)), want)


def test_half_a_shared_expert_is_warned_of():
    model = te.convert(moe("qwen2_moe"), STEADY["row"], "gate_proj")
    with pytest.warns(export.ExportWarning, match="fuse '.*shared_expert.up_proj' with a layer"):
        export.named_tensors(model)


def test_experts_that_are_left(tmp_path, out):
    model = moe()
    model.save_pretrained(tmp_path / "apart")
    export.quantize_checkpoint(stacked(model, tmp_path / "stacked"), out, skip="experts.1.w2")
    exact = {k: x for k, x in tensors_in(tmp_path / "apart").items() if STORED in k}
    same_bytes({k: x for k, x in tensors_in(out).items() if STORED in k}, exact)
    config = config_in(out)["quantization_config"]
    listed = {f"{OWN}.experts", f"{STORED}.experts", *(k.removesuffix(".weight") for k in exact)}
    assert listed < {*config["ignored_layers"]}
    te.convert(model, STEADY["block"], "experts")
    same_bytes(dict(export.named_tensors(model)), tensors_in(out))
    assert export.quantization_config(model) == config
    assert "recipe" not in repr(export.from_pretrained(out).get_submodule(OWN))
    te.convert(model, Rules(STEADY["block"], [Rule("*.experts.*", None)]))
    same_bytes(dict(export.named_tensors(model)), tensors_in(out))
    assert export.quantization_config(model) == config
    te.convert(model, Rules(STEADY["block"], [Rule("*.down_proj", None)]))
    with pytest.raises(ValueError, match="one format, and down_proj is in high precision"):
        export.named_tensors(model)


@pytest.mark.parametrize("apart", [True, False])
def test_delayed_state_is_no_stack_of_experts(apart, tmp_path, out):
    te.convert(moe(), STEADY["delayed"]).save_pretrained(tmp_path / "m", save_original_format=apart)
    assert any(key.endswith("experts._extra_state") for key in tensors_in(tmp_path / "m"))
    export.quantize_checkpoint(tmp_path / "m", out)
    left = config_in(out)["quantization_config"]["ignored_layers"]
    assert left == ["lm_head", f"{STORED}.gate", f"{OWN}.gate"]


def test_experts_beside_weights_that_training_stored(tmp_path, out):
    model = te.convert(moe(), STEADY["current"], "o_proj", quantize_weights=True)
    report = export.quantize_checkpoint(stacked(model, tmp_path / "tuned"), out, STEADY["current"])
    assert len(report.layers) == 3 + 9
    same_bytes(tensors_in(out), dict(export.named_tensors(model)))


@pytest.mark.parametrize("skip", [(), "self_attn"])
def test_loaded_experts_are_converted(skip, tmp_path, out):
    export.quantize_checkpoint(stacked(moe(experts=11), tmp_path / "moe"), out, "mxfp8", skip=skip)
    with pytest.warns(export.ExportWarning, match="held in high precision"):
        model = export.from_pretrained(out)
    experts, want = model.get_submodule(OWN).experts, weights_in(out)
    assert "recipe=MXFP8BlockScaling" in repr(experts)
    assert_equal(experts.gate_up_proj.data[10], rebuilt(want, 10))
    model(TOKENS, labels=TOKENS).loss.backward()
    assert experts.down_proj.grad.any()
    again = weights_of(dict(export.named_tensors(model)), export.quantization_config(model))
    same_bytes(again, want)
    with warnings.catch_warnings(action="error"):
        assert "recipe" not in repr(export.from_pretrained(out, dequantize=True))


def test_experts_with_no_gate(tmp_path, out):
    """This config holds an inf, too."""
    sizes = {"n_routed_experts": 2, "moe_intermediate_size": 32, "head_dim": 16}
    sizes |= {"moe_shared_expert_intermediate_size": 32, "layers_block_type": ["moe"]}
    model = build("nemotron_h", 32, 32, **sizes)
    report = export.quantize_checkpoint(stacked(model, tmp_path / "moe"), out)
    assert sum(".experts." in layer.name for layer in report.layers) == 4
    assert (
        error(
            *(
                x.state_dict()["model.layers.0.mixer.experts.up_proj"]
                for x in (export.from_pretrained(out), model)
            )
        )
        < 0.04
    )


def test_stacks_that_cannot_be_written(tmp_path, out, refused):
    source = stacked(moe(), tmp_path / "moe")
    config, tensors, key = config_in(source), tensors_in(source), f"{OWN}.experts.down_proj"
    short = write(tmp_path / "short", config, tensors | {key: tensors[key][:2]})
    refused("is (2, 32, 32), and the config calls for (3, 32, 32)", short, out)
    extra = {f"{STORED}.experts.0.w2.weight": torch.ones(32, 32)}
    refused("both hold", write(tmp_path / "twice", config, tensors | extra), out)
    tensors[key][2, 0, 0] = torch.nan
    refused("experts.2.w2' holds an inf or a NaN", write(tmp_path / "nan", config, tensors), out)
    granite = te.convert(moe("granitemoe"))
    with pytest.raises(ValueError, match="no known names one by one"):
        export.named_tensors(granite, "block")
    left = export.quantization_config(te.convert(granite, skip="experts"), "block")
    assert f"{STORED}.experts" in left["ignored_layers"]
