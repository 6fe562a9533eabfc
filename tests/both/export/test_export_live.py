"""Loading quantized checkpoints, and a live model's codes for an engine's refit."""

import copy

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils._python_dispatch import TorchDispatchMode

import narrowcast as nc
import narrowcast.torch as te
from export_formats import (
    TOKENS,
    UP,
    build,
    config_in,
    same_bytes,
    tensors_in,
    transformers,
    weights_in,
    weights_of,
    write,
)
from narrowcast.torch import export
from narrowcast_backends import dispatch
from narrowcast_core.ops.dequantize import values
from narrowcast_core.ops.matmul import Matmul
from support import STEADY
from torch_support import assert_equal, error

pytestmark = [
    pytest.mark.filterwarnings("ignore::narrowcast.torch.export.ExportWarning"),
    pytest.mark.skipif(torch.cuda.is_available(), reason="these watch the reference on the CPU"),
]
LAYOUTS = [
    ("block", None),
    ("current", "transformers"),
    ("current", "vllm"),
    ("row", None),
    ("mxfp8", "compressed-tensors"),
    ("nvfp4", "compressed-tensors"),
    ("nvfp4", "modelopt"),
]


@pytest.fixture(scope="module")
def ragged():
    return build(width=160, inner=144, tie_word_embeddings=True, mlp_bias=True)


@pytest.fixture(scope="module")
def saved(ragged, tmp_path_factory):
    ragged.save_pretrained(folder := tmp_path_factory.mktemp("ragged"), max_shard_size="200KB")
    return folder


@pytest.fixture(scope="module")
def exported(saved, tmp_path_factory):
    recipe = nc.recipe.Float8BlockScaling(use_f32_scales=True)
    return export.quantize_checkpoint(saved, tmp_path_factory.mktemp("block"), recipe).out


@pytest.fixture
def gfx942():
    with dispatch.using(dispatch.Dispatcher("reference", "gfx942")):
        yield


@pytest.fixture
def multiplied(monkeypatch):
    """The weights that a forward pass multiplies by: all their rows of codes, and of values."""

    def watch(model):
        codes, rows, reference = [], [], Matmul.reference

        def spy(op, host, arrays):
            codes.append(arrays[3].view(torch.uint8))
            rows.append(values(host, op.product.rhs, *arrays[3:6]))
            return reference(op, host, arrays)

        with monkeypatch.context() as patch:
            patch.setattr(Matmul, "reference", spy)
            patch.setattr("narrowcast.torch._host._resolve", te._host._resolve.__wrapped__)
            model(TOKENS)
        return codes, rows

    return watch


def assert_loaded(model, folder, rtol=0.0):
    for name, want in weights_in(folder).items():
        torch.testing.assert_close(
            model.get_submodule(name).weight.float(), want, rtol=rtol, atol=0
        )


@pytest.mark.parametrize(("recipe", "layout"), LAYOUTS)
def test_loading_keeps_the_codes(recipe, layout, ragged, saved, tmp_path):
    out = export.quantize_checkpoint(saved, tmp_path / "out", recipe, layout=layout).out
    model = export.from_pretrained(out)
    assert_loaded(model, out, rtol=2e-7 * (recipe == "nvfp4"))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert not hasattr(model.config, "quantization_config")
    limit = 0.4 if recipe == "nvfp4" else 0.1
    assert 0 < error(model(TOKENS).logits, ragged(TOKENS).logits) < limit
    model(TOKENS, labels=TOKENS).loss.backward()
    assert all(weight.grad.any() for weight in model.parameters())

    export.save_pretrained(model, tmp_path / "again", layout=layout)
    same_bytes(tensors_in(tmp_path / "again"), tensors_in(out))
    assert config_in(tmp_path / "again") == config_in(out)
    with pytest.raises(ValueError, match="holds the source"):
        export.save_pretrained(model, out, force=True)


def test_no_weight_is_ever_in_high_precision(exported):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            made = func(*args, **kwargs or {})
            if type(made) is torch.Tensor and not made.is_meta and "empty" not in str(func):
                assert made.numel() < 144 * 160 or made.element_size() == 1, func
            return made

    with Watch():
        model = export.from_pretrained(exported)
    assert model.get_submodule(UP).weight.cast == nc.Cast("e4m3", (128, 128), "float32")


def test_loading_into_a_model(ragged, exported):
    model = copy.deepcopy(ragged)
    before = list(model.parameters())
    assert export.load_checkpoint(model, exported, dequantize=True) is model
    assert type(model.get_submodule(UP).weight) is torch.nn.Parameter
    assert_loaded(model, exported)
    assert_equal(model(TOKENS).logits, export.from_pretrained(exported, dequantize=True)(TOKENS)[0])
    export.load_checkpoint(torch.compile(model), exported, "mxfp8")  # The codes stay the file's.
    assert model.get_submodule(UP).weight.cast.block == (128, 128)
    assert "MXFP8" in repr(model)
    assert_loaded(model, exported)
    assert all(old is new for old, new in zip(before, model.parameters(), strict=True))


@pytest.mark.parametrize(
    ("block", "leaf", "scale"),
    [
        ([128, 128], "weight_scale_inv", torch.tensor([[3.0, 5], [7, 9]]).bfloat16()),
        ([128, 128], "weight_scale_inv", torch.tensor([[1.0, 2], [4, 8]]).to(torch.float8_e8m0fnu)),
        ([64, 256], "weight_scale_inv", torch.tensor([[3.0], [5], [7]])),
        (None, "weight_scale", torch.tensor([3.0])),
        (None, "weight_scale", torch.arange(130.0)[:, None]),
    ],
)
@pytest.mark.parametrize("fnuz", [False, True])
def test_other_writers_checkpoints(block, leaf, scale, fnuz, tmp_path, request):
    """With every finite code, ragged edges, and an activation's scale."""
    if fnuz:
        request.getfixturevalue("gfx942")
    codes = (torch.arange(130 * 131) % 256).view(130, 131).byte()
    codes = codes.where(codes & 0x7F != 0x7F, 0).view(torch.float8_e4m3fn)
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": block}}
    tensors = {"0.weight": codes, f"0.{leaf}": scale, "0.input_scale": torch.ones(())}
    model = torch.nn.Sequential(torch.nn.Linear(131, 130, bias=False, device="meta"))
    export.load_checkpoint(model, write(tmp_path / "theirs", config, tensors), emulate=True)
    spread = scale.float()
    for axis, side in enumerate(block or ()):
        spread = spread.repeat_interleave(side, axis).narrow(axis, 0, codes.shape[axis])
    assert model[0].weight.cast.format == "e4m3" + "fnuz" * fnuz
    assert_equal(model[0].weight.float(), codes.float() * spread)
    assert (
        error(model(torch.ones(1, 131).tril(64)), (codes.float() * spread)[:, :65].sum(1)[None])
        < 0.01
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({f"{UP}.weight_scale_inv": None}, "has no scale"),
        ({f"{UP}.weight_scale_inv": torch.ones(1, 1)}, "That is not E4M3 with"),
        ({f"{UP}.weight_scale_inv": torch.full((2, 2), torch.nan)}, "negative or not finite"),
        ({f"{UP}.weight_zero_point": torch.ones(1)}, "tensors that the model lacks"),
        ({"model.norm.weight": None}, "lacks tensors that the model needs: 'model.norm.weight'"),
        ({"model.norm.weight": torch.ones(3)}, r"is \(3,\) in the checkpoint, and \(160,\)"),
        ({"lm_head.weight": torch.ones(16, 160)}, "in the checkpoint they differ"),
        ({"quantization_config": {"quant_method": "gptq"}}, "the quant_method 'gptq'"),
        ({"quantization_config": None}, "has no quantization_config"),
    ],
)
@pytest.mark.parametrize("dequantize", [False, True])
def test_an_error_leaves_the_model(change, message, dequantize, ragged, exported, tmp_path):
    config, tensors = config_in(exported), tensors_in(exported)
    (config if "quantization_config" in change else tensors).update(change)
    folder = write(tmp_path / "bad", config, {k: x for k, x in tensors.items() if x is not None})
    model = copy.deepcopy(ragged)
    with pytest.raises(ValueError, match=message):
        export.load_checkpoint(model, folder, dequantize=dequantize)
    same_bytes(model.state_dict(), ragged.state_dict())
    assert repr(model) == repr(ragged)


def assert_refit_matches(model, multiplied, recipe=None, **options):
    """Returns the number of products."""
    state = copy.deepcopy(dict(model.named_buffers()))
    tensors = dict(export.named_tensors(model, recipe, **options))
    config = export.quantization_config(model, recipe, **options)
    same_bytes(dict(model.named_buffers()), state)
    codes, rows = multiplied(te.autocast(recipe=recipe)(model) if recipe else model)
    found = weights_of(tensors, config)
    names = [name for name, _ in model.named_modules() if name in found]
    assert len(names) == 7
    assert_equal([row for x in rows for row in x], [row for name in names for row in found[name]])
    given = (tensors[f"{name}.weight"].view(torch.uint8).flatten() for name in names)
    assert_equal(torch.cat([x.flatten() for x in codes]), torch.cat(list(given)))
    plain = {name for name in tensors if "weight_scale" not in name}
    assert plain == {name for name, _ in model.named_parameters()}
    return len(codes)


@pytest.mark.parametrize("name", ["delayed", "current", "row", "block", "mxfp8", "nvfp4"])
@pytest.mark.parametrize("form", ["fused", "hooked", "stored"])
def test_refit_gives_the_forward_pass_its_own_codes(name, form, multiplied):
    model = build(width=32, inner=128)
    model.get_submodule(UP).weight.data *= 3
    te.convert(model, STEADY[name], quantize_weights=form == "stored")
    if form == "hooked":
        model.get_submodule(UP).register_forward_hook(lambda *_: None)
    model(TOKENS, labels=TOKENS).loss.backward()  # Delayed scales now lag behind the weights.
    for weight in model.parameters() if form != "stored" else ():
        weight.data *= 0.7
    layout = "modelopt" if name == "nvfp4" else None
    assert assert_refit_matches(model, multiplied, layout=layout) == 7 - (form == "fused")


def test_blocks_never_straddle_gate_and_up(multiplied):
    reports = []
    model = te.convert(build(width=32, inner=160), STEADY["block"], report=reports.append)
    assert reports[0].unfused == {"model.layers.0": "gate_proj's rows do not fill whole blocks"}
    assert assert_refit_matches(model, multiplied) == 7
    square = nc.recipe.MXFP8BlockScaling(enable_2d_quantization=True)
    assert assert_refit_matches(model, multiplied, square) == 6
    assert assert_refit_matches(te.convert(model, square), multiplied, STEADY["block"]) == 7


def test_refit_follows_the_autocast_around_it(multiplied):
    model = te.convert(build(width=32, inner=128), STEADY["block"])
    with te.autocast(recipe=STEADY["mxfp8"]):
        assert assert_refit_matches(model, multiplied) == 6


def test_on_gfx942(exported, saved, tmp_path, multiplied, gfx942):
    recipe = nc.recipe.Float8BlockScaling(use_f32_scales=True)
    out = export.quantize_checkpoint(saved, tmp_path / "out", recipe).out
    same_bytes(tensors_in(out), tensors_in(exported))
    model = te.convert(build(width=32, inner=128), STEADY["current"], emulate=True)
    codes, rows = multiplied(model)
    own = dict(export.named_tensors(model, keep_fnuz=True))[f"{UP}.weight"]
    assert own.dtype == torch.float8_e4m3fnuz
    assert_equal(own.view(torch.uint8), codes[4][128:])
    found = weights_of(dict(export.named_tensors(model)), export.quantization_config(model))
    assert error(found[UP], rows[4][128:]) < 1e-5  # Only the smallest codes have no OCP form.


@pytest.mark.parametrize(("recipe", "layout"), LAYOUTS)
def test_an_unconverted_model_is_quantized_as_its_files_are(
    recipe, layout, ragged, saved, tmp_path
):
    out = export.quantize_checkpoint(saved, tmp_path / "out", recipe, layout=layout).out
    same_bytes(dict(export.named_tensors(ragged, recipe, layout=layout)), tensors_in(out))


def test_refit_is_lazy_and_never_reads_a_value():
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func.overloadpacket.__name__)
            return func(*args, **kwargs or {})

    model, seen = te.convert(build(width=32, inner=128), STEADY["delayed"]), []
    with Watch():
        pairs = export.named_tensors(model)
        assert not seen
        next(pairs)
        first = len(seen)
        assert not any(tensor.requires_grad for _, tensor in pairs)
    assert len(seen) > 5 * first
    assert not {"_local_scalar_dense", "equal", "nonzero", "is_nonzero"} & set(seen)


def test_wrappers_are_seen_through(tmp_path):
    model = te.convert(build(width=32, inner=128), STEADY["block"])
    want = dict(export.named_tensors(model))
    model.model.layers[0] = checkpoint_wrapper(torch.compile(model.model.layers[0]))
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        wrapped = torch.compile(torch.nn.parallel.DistributedDataParallel(model))
        same_bytes(dict(export.named_tensors(wrapped)), want)
        assert export.quantization_config(wrapped)["ignored_layers"] == ["lm_head"]
    finally:
        torch.distributed.destroy_process_group()


def test_what_an_engine_cannot_take_is_refused():
    def refused(model, message, *arguments):
        with pytest.raises(ValueError, match=message):
            export.named_tensors(model, *arguments)

    model = build(width=32, inner=48)
    refused(model, "pass recipe=")
    refused(te.convert(model, STEADY["mxfp4"]), "no checkpoint layout")
    refused(model, "down_proj.* 48 inputs do not fill blocks of 32", "mxfp8")
    te.convert(te.convert(model, STEADY["block"]).model.layers[0].mlp, STEADY["current"])
    refused(model, "mixes block and tensor")
    with pytest.warns(export.ExportWarning, match="rounds them again"):
        export.named_tensors(model, "current", layout="vllm")
    peft = pytest.importorskip("peft")
    refused(peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])), "merge them")
    config = transformers.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=2)
    refused(te.convert(transformers.GPT2Model(config)), "Conv1D")
    refused(te.LayerNormMLP(16, 16), "several matrices", "block")
    refused(torch.nn.Linear(4, 4, device="meta"), "no values", "block")
