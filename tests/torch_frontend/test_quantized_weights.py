"""Layers whose weights or inputs are codes already, against those that quantize as they run."""

import copy
import functools
import io

import pytest
import torch
from torch import nn

import narrowcast as nc
import narrowcast.torch as te
from narrowcast.recipe import (
    CustomRecipe,
    Float8CurrentScaling,
    MXFP4BlockScaling,
    MXFP8BlockScaling,
    Plan,
    Product,
)
from narrowcast.torch.tensor import RoundedUpdateWarning
from support import STEADY
from torch_support import (
    DEVICE,
    assert_equal,
    error,
    fp32_step,
    linear,
    quantized,
    randn,
    saved_tensors,
    step,
)

STATELESS = [name for name in STEADY if name != "delayed"]
E4M3 = te.DType.kFloat8E4M3


def stored(recipe, build=linear, **options):
    with te.quantized_model_init(recipe=STEADY.get(recipe, recipe), emulate=True, **options):
        return build()


def fused_mlp(**options):
    torch.manual_seed(0)
    return te.LayerNormMLP(24, 40, activation="swiglu", **options)


def held_bytes(weight):
    arrays = (getattr(weight, name) for name in weight.__tensor_flatten__()[0])
    return sum(array.untyped_storage().nbytes() for array in arrays)


def limit(*recipes):
    return 0.3 if any("fp4" in recipe for recipe in recipes) else 0.1


@pytest.mark.parametrize(
    "recipe",
    [
        pytest.param(name, marks=[pytest.mark.backend] * (name in ("block", "nvfp4")))
        for name in STATELESS
    ],
)
def test_a_stored_weight_gives_the_bits_of_one_that_is_quantized_on_each_call(recipe):
    x = randn(7, 24)
    assert_equal(step(stored(recipe), recipe, x), step(linear(), recipe, x))


@pytest.mark.parametrize(
    "recipe",
    [
        "current",
        "mxfp8",
        MXFP4BlockScaling(use_hadamard=True),
        Float8CurrentScaling(backward_override="dequantized"),
    ],
)
def test_so_do_those_of_an_mlp(recipe):
    x = randn(2, 5, 24)
    assert_equal(step(stored(recipe, fused_mlp), recipe, x), step(fused_mlp(), recipe, x))


@pytest.mark.parametrize("recipe", STEADY)
def test_a_weight_works_under_any_recipe_or_none_and_is_never_rounded_again(recipe):
    with torch.no_grad():
        layer = stored(recipe)
    x, g = randn(33, 24), randn(33, 40, seed=9)
    want = fp32_step(layer, x, g)
    for other in STEADY:
        got = step(layer, other, x)
        assert max(map(error, got, want)) < limit(recipe, other)
    with quantized("mxfp8"):
        rounded = te.MXFP8Quantizer(E4M3)(x).dequantize()
        torch.testing.assert_close(layer(x), fp32_step(layer, rounded, g)[0])
    x.requires_grad_()
    y = layer(x)
    torch.testing.assert_close([y, *torch.autograd.grad(y, [x, *layer.parameters()], g)], want)


@pytest.mark.parametrize("recipe", STEADY)
def test_the_memory_that_a_weight_holds(recipe):
    build = functools.partial(linear, 256, 384, params_dtype=torch.bfloat16)
    with torch.no_grad():
        forward = held_bytes(stored(recipe, build).weight) / (2 * 256 * 384)
    assert forward <= (0.30 if "fp4" in recipe else 0.55)
    layer, x = stored(recipe, build), randn(4, 256, grad=True).bfloat16()
    copies = 2 if recipe in ("row", "mxfp8", "mxfp4") else 1
    assert held_bytes(layer.weight) / (2 * 256 * 384) == pytest.approx(copies * forward, rel=0.01)
    own = {array.data_ptr() for array in layer.weight._arrays() if array is not None}
    with quantized(recipe):
        extra = [t for t in saved_tensors(lambda: layer(x)) if t.data_ptr() not in own]
    assert sum(t.nbytes for t in extra) < 8192


@pytest.mark.parametrize("recipe", STATELESS)
def test_an_output_in_codes_is_what_the_next_layer_would_make(recipe):
    first, second = linear(), linear(40, 24, seed=1)

    def run(fp8_output):
        def both(x):
            h = first(x, fp8_output=fp8_output)
            assert isinstance(h, te.QuantizedTensor) == fp8_output
            return second(h)

        both.parameters = nn.Sequential(first, second).parameters
        return step(both, recipe, randn(3, 5, 24))

    assert_equal(run(True), run(False))
    assert type(first(randn(3, 24), fp8_output=True)) is torch.Tensor


@pytest.mark.parametrize("recipe", ["delayed", "nvfp4"])
def test_any_layer_takes_an_input_in_codes(recipe):
    q = te.MXFP8Quantizer(E4M3, columnwise=False)(randn(24, 24))
    for layer in linear(), te.LayerNormLinear(24, 8), fused_mlp(), te.RMSNorm(24):
        for x in q, q.t(), q[:0]:
            want = step(copy.deepcopy(layer), recipe, x.dequantize())
            got = step(copy.deepcopy(layer), recipe, x)
            for a, b in zip(got, want, strict=True):
                assert type(a) is torch.Tensor
                assert error(a, b) < limit(recipe) if b.any() else torch.equal(a, b)


def test_a_transformer_block_with_weights_in_parts_is_close():
    def build():
        torch.manual_seed(0)
        return te.TransformerLayer(32, 64, 4, hidden_dropout=0, attention_dropout=0)

    layer, x = stored("block", build), randn(6, 2, 32)
    matrices = [p for p in layer.parameters() if p.dim() == 2]
    assert [type(p) for p in matrices] == [te.Float8BlockwiseQTensor] * 6
    got, want = step(layer, "block", x), step(build(), "block", x)
    assert max(error(a, b) for a, b in zip(got, want, strict=True) if a.dim() > 1) < 0.1


@pytest.mark.parametrize("empty_first", [False, True])
def test_built_on_the_meta_device(empty_first):
    options = {"preserve_high_precision_init_val": True}
    layer = stored("mxfp8", functools.partial(fused_mlp, device="meta"), **options)
    weight = layer.fc1_weight
    assert weight.is_meta
    if empty_first:
        layer.to_empty(device=DEVICE)
    torch.manual_seed(0)
    layer.reset_parameters()
    assert layer.fc1_weight is weight
    assert_equal(weight.get_high_precision_init_val(), fused_mlp().fc1_weight.detach().cpu())
    assert_equal(step(layer, "mxfp8", randn(3, 24)), step(fused_mlp(), "mxfp8", randn(3, 24)))
    weight.clear_high_precision_init_val()
    layer.fc2_weight.data.copy_(layer.fc2_weight.dequantize())
    assert weight.get_high_precision_init_val() is None
    assert layer.fc2_weight.get_high_precision_init_val() is None
    assert not hasattr(stored("mxfp8").weight, "get_high_precision_init_val")


def test_contexts_nest_and_end():
    with te.fp8_model_init(recipe=STEADY["current"], emulate=True):
        assert te.quantization.FP8GlobalStateManager.with_fp8_parameters()
        with te.quantized_model_init(enabled=False):
            assert type(linear().weight) is nn.Parameter
        assert [type(p) for p in linear().parameters()] == [te.Float8Tensor, nn.Parameter]
    assert type(linear().weight) is nn.Parameter


def test_casting_and_copying_a_module_keep_the_codes():
    layer = stored("row")
    weight, codes = layer.weight, layer.weight.codes()
    weight.main_grad = "kept"
    values = weight.float()
    assert_equal(layer.type(torch.half).weight.float(), values)
    assert layer.bfloat16().share_memory().weight is weight
    assert (weight.dtype, weight.main_grad, weight.is_shared()) == (torch.bfloat16, "kept", True)
    assert_equal(weight.codes(), codes)
    torch.save(layer, file := io.BytesIO())
    x = randn(3, 24).bfloat16()
    for other in copy.deepcopy(layer), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        assert_equal(step(other, "row", x), step(layer, "row", x))
        other.weight.data.zero_()
        assert_equal(weight.codes(), codes)


def test_a_weight_that_changes_before_backward_is_noticed():
    layer = stored("current")
    with quantized("current"):
        y = layer(randn(3, 24, grad=True))
    layer.weight.quantize_(randn(40, 24))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_microbatches_accumulate_into_main_grad():
    build = functools.partial(linear, fuse_wgrad_accumulation=True)
    layers = stored("block", build), build()
    for layer in layers:
        layer.weight.main_grad = torch.ones(40, 24, device=DEVICE)
        for i in range(3):
            with quantized("block"):
                layer(randn(3, 24, seed=i), is_first_microbatch=i == 0).sum().backward()
    assert_equal(*(layer.weight.main_grad for layer in layers))


@pytest.mark.parametrize(
    "make",
    [
        functools.partial(torch.optim.SGD, lr=0.1),
        functools.partial(torch.optim.AdamW, foreach=True),
        functools.partial(torch.optim.AdamW, fused=True),
        torch.optim.RMSprop,
    ],
)
def test_a_stock_optimizer_warns(make):
    layer = stored("current")
    layer(randn(3, 24)).sum().backward()
    with pytest.warns(RoundedUpdateWarning, match="FusedAdam"):
        make(layer.parameters()).step()


@pytest.mark.parametrize("recipe", ["delayed", "mxfp8"])
def test_compiled_and_checkpointed(recipe):
    def build():
        return nn.ModuleList([linear(), linear(40, 24, seed=1)])

    def run(layers, x):
        h = torch.utils.checkpoint.checkpoint(layers[0], x, use_reentrant=False, fp8_output=True)
        return layers[1](h)

    results = []
    for function in run, torch.compile(run, fullgraph=True, backend="aot_eager"):
        layers = stored(recipe, build)
        model = functools.partial(function, layers)
        model.parameters = layers.parameters
        results.append([step(model, recipe, randn(rows, 24)) for rows in (5, 6, 7)])
    assert_equal(*results)


def test_a_compiled_layer_takes_codes_of_any_number_of_rows():
    layer, quantizer = stored("mxfp8"), te.MXFP8Quantizer(E4M3)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager", dynamic=True)
    with quantized("mxfp8"), torch.no_grad():
        for x in quantizer(randn(5, 24)), quantizer(randn(7, 24)):
            assert_equal(compiled(x), layer(x))


def stock():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(24, 40), nn.Tanh(), nn.Linear(40, 24), linear(24, 8)).to(DEVICE)


@pytest.mark.parametrize("recipe", ["block", "mxfp4"])
def test_convert_quantizes_the_weights_in_place(recipe):
    model, options = stock(), {"recipe": STEADY[recipe], "emulate": True}
    before = list(model.parameters())
    te.convert(model, **options, quantize_weights=True, preserve_high_precision_init_val=True)
    assert all(a is b for a, b in zip(before, model.parameters(), strict=True))
    assert [isinstance(p, te.QuantizedTensor) for p in before] == [True, False] * 3
    assert_equal(model[0].weight.get_high_precision_init_val(), stock()[0].weight.detach().cpu())
    x = randn(5, 24)
    assert_equal(step(model, recipe, x), step(te.convert(stock(), **options), recipe, x))
    assert isinstance(model.half()[0].weight, te.QuantizedTensor)


def test_converting_keeps_hooks_and_starts_again_from_the_first_values():
    model, calls = stock(), []
    model[0].weight.register_hook(lambda _: calls.append("gradient"))
    model[0].weight.register_post_accumulate_grad_hook(lambda _: calls.append("accumulated"))
    options = {"emulate": True, "quantize_weights": True, "preserve_high_precision_init_val": True}
    for recipe in "mxfp4", "block":
        te.convert(model, STEADY[recipe], **options)
    direct = te.convert(stock(), STEADY["block"], **options)
    assert_equal(*(m[0].weight.codes() for m in (model, direct)))
    assert_equal(*(m[0].weight.get_high_precision_init_val() for m in (model, direct)))
    model(randn(3, 24)).sum().backward()
    assert calls == ["gradient", "accumulated"]


def test_convert_leaves_a_weight_that_an_embedding_shares():
    model, reports = nn.Sequential(nn.Embedding(8, 8), *map(nn.Linear, [8] * 3, [8] * 3)), []
    model[1].weight, model[3].weight = model[0].weight, model[2].weight
    te.convert(model, quantize_weights=True, report=reports.append)
    assert reports[0].unquantized == {"1": "its weight is also that of 0"}
    assert type(model[1].weight) is nn.Parameter
    assert model[3].weight is model[2].weight
    assert isinstance(model[3].weight, te.QuantizedTensor)


@pytest.mark.parametrize("recipe", STEADY)
def test_lora_trains_on_frozen_codes(recipe):
    base = nn.ModuleList([stock()[0], stock()[2]]).requires_grad_(False)
    with torch.no_grad():
        te.convert(base, STEADY[recipe], emulate=True, quantize_weights=True)
    codes = [layer.weight.codes() for layer in base]
    a = [nn.Parameter(randn(layer.in_features, 4) / 5) for layer in base]
    b = [nn.Parameter(torch.zeros(4, layer.out_features, device=DEVICE)) for layer in base]
    optimizer, losses = torch.optim.Adam(a + b, 0.02), []
    for _ in range(8):
        h = randn(16, 24)
        for layer, down, up in zip(base, a, b, strict=True):
            h = layer(h) + h @ down @ up
        optimizer.zero_grad()
        losses.append((h - 1).square().mean())
        losses[-1].backward()
        assert all(up.grad.any() for up in b)
        optimizer.step()
    assert losses[-1] < 0.9 * losses[0]
    assert_equal([layer.weight.codes() for layer in base], codes)


def test_a_custom_recipe_asks_for_each_tensor_of_each_layer():
    roles, row = set(), nc.Cast("e5m2", (1, 0))

    def factory(role):
        roles.add((role.module_type, role.tensor_type, role.name))
        return row if role.name == "mlp.fc2" else te.MXFP8Quantizer(E4M3)

    recipe, x = CustomRecipe(qfactory=factory), randn(5, 24)
    assert_equal(step(linear(), recipe, x), step(linear(), "mxfp8", x))
    layer = fused_mlp(name="mlp", bias=False)
    assert {type(p) for p in stored(recipe, lambda: fused_mlp(name="mlp")).parameters()} == {
        nn.Parameter,
        te.MXFP8Tensor,
        te.QuantizedTensor,
    }
    first, second = te.LayerNormLinear(24, 80, bias=False), te.Linear(40, 24, bias=False)
    first.weight, second.weight = layer.fc1_weight, layer.fc2_weight
    with quantized(MXFP8BlockScaling()):
        gate, up = first(x).chunk(2, -1)
    with quantized(Plan(*[Product(row, row)] * 3)):
        want = second(nn.functional.silu(gate) * up)
    with quantized(recipe):
        torch.testing.assert_close(layer(x), want)
        assert_equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))
    tensors, names = ("input", "weight", "grad_output"), ("", "mlp.fc1", "mlp.fc2")
    assert roles == {("linear", tensor, name) for tensor in tensors for name in names}


def test_a_factory_that_gives_no_quantizer_is_refused():
    with pytest.raises(TypeError, match="must return a quantizer"):
        CustomRecipe(qfactory=lambda role: None)
    with pytest.raises(ValueError, match="use DelayedScaling"):
        CustomRecipe(qfactory=lambda role: nc.Cast("e4m3", scale="delayed"))
