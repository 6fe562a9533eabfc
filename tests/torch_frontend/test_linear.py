"""Shapes, dtypes and awkward values, under every recipe."""

import pytest
import torch

import narrowcast as nc
import narrowcast.torch as te
from narrowcast.recipe import Float8BlockScaling, MXFP4BlockScaling, MXFP8BlockScaling
from support import RECIPES, STATELESS, every_recipe, limits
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


def assert_close(name, got, want):
    output, gradient = limits(name)
    assert 0 < error(got[0], want[0]) < output
    for a, b in zip(got[1:], want[1:], strict=True):
        assert error(a, b) < gradient


@pytest.mark.backend
@every_recipe
def test_any_shape(name):
    for shape in (7, 24), (1, 24), (24,), (3, 5, 24):
        layer, x, g = linear(), randn(*shape), randn(*shape[:-1], 40)
        assert_close(name, step(layer, RECIPES[name], x, g), fp32_step(layer, x, g))
    for shape in (0, 24), (2, 0, 24):
        y, dx, dw, db = step(layer, RECIPES[name], randn(*shape))
        assert (y.shape, dx.shape) == ((*shape[:-1], 40), shape)
        assert_equal([dw, db], [torch.zeros_like(p) for p in layer.parameters()])


@pytest.mark.backend
@every_recipe
def test_zeros_stay_zeros(name):
    for which in range(3):
        for where in slice(None), 3, (slice(None), 3):
            layer, x, g = linear(), randn(7, 24), randn(7, 40)
            (x, layer.weight.data, g)[which][where] = 0
            for got, want in zip(
                step(layer, RECIPES[name], x, g), fp32_step(layer, x, g), strict=True
            ):
                assert got.isfinite().all()
                assert not got[want == 0].any()


@pytest.mark.backend
@every_recipe
def test_strided_operands_equal_their_copies(name):
    offset = randn(7 * 24 + 1)[1:].view(7, 24)
    for x in randn(24, 7).t(), randn(7, 48)[:, ::2], randn(9, 30)[2:, 3:27], offset:
        ones = torch.ones((), device=DEVICE).expand(7, 40)
        want = step(
            linear(), name, x.clone(memory_format=torch.contiguous_format), ones.contiguous()
        )
        assert_equal(step(linear(), name, x, ones), want)


@pytest.mark.backend
@every_recipe
@pytest.mark.parametrize("odd", [torch.inf, torch.nan])
def test_a_non_finite_value_reaches_all_that_it_is_summed_into(name, odd):
    x, g = randn(7, 24), randn(7, 40)
    x[2, 5] = g[4, 7] = odd
    y, dx, dw, _ = step(linear(), RECIPES[name], x, g)
    assert all(t.isnan().all() for t in (y[2], dx[4], dw[:, 5], dw[7]))


@pytest.mark.backend
@pytest.mark.parametrize("name", ["delayed", "block", "nvfp4"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_with_and_without_torch_autocast(name, dtype):
    x, g = randn(20, 24).to(dtype), randn(20, 48).to(dtype)
    layer = linear(24, 48, params_dtype=dtype)
    layer.bias.data += 0.5
    got = step(layer, name, x, g)
    assert {t.dtype for t in got} == {dtype}
    assert_close(name, got, fp32_step(layer, x, g))

    layer = linear(24, 48)
    with torch.autocast(DEVICE.type, dtype):
        got = step(layer, name, x.float(), g)
    assert [t.dtype for t in got] == [dtype, *[torch.float32] * 3]
    assert_close(name, got, fp32_step(layer, x, g))
    assert error(got[3], g.float().sum(0)) < 1e-6


@every_recipe
def test_grad_scaler_skips_an_overflow_and_recovers(name):
    layer, x, g = linear(bias=False), randn(32, 24), randn(32, 40)
    optimizer, scaler = torch.optim.SGD(layer.parameters(), 0.1), torch.amp.GradScaler(DEVICE.type)
    before, spoiled = layer.weight.detach().clone(), g.clone()
    spoiled[3, 3] = torch.inf
    for gradient, moves in (spoiled, False), (g, True):
        optimizer.zero_grad()
        with quantized(name):
            y = layer(x)
        scaler.scale((y * gradient).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        assert torch.equal(layer.weight, before) != moves
    assert error(layer.weight.grad, g.T @ x) < limits(name)[1]


def test_outside_autocast_it_is_nn_linear():
    stock, layer, x = torch.nn.Linear(24, 40, device=DEVICE), linear(), randn(3, 5, 24)
    layer.load_state_dict(stock.state_dict(), strict=True)
    assert_equal(layer(x), stock(x))
    with quantized("current"), te.autocast(enabled=False):
        assert_equal(layer(x), stock(x))


@pytest.mark.parametrize("name", STATELESS)
def test_retain_graph_doubles(name):
    layer, x = linear(), randn(7, 24, grad=True)
    with quantized(RECIPES[name]):
        loss = layer(x).square().sum()
    loss.backward(retain_graph=True)
    once = [2 * x.grad, 2 * layer.weight.grad]
    loss.backward()
    assert_equal([x.grad, layer.weight.grad], once)


def test_stochastic_rounding_follows_the_seed_and_moves_on():
    layer, x, runs = linear(), randn(32, 24), []
    for seed in 0, None, 0:
        if seed is not None:
            torch.manual_seed(seed)
        runs.append(step(layer, RECIPES["nvfp4"], x))
    assert_equal(runs[0], runs[2])
    assert_equal(runs[0][0], runs[1][0])
    assert not torch.equal(runs[0][1], runs[1][1])


@pytest.mark.backend
@every_recipe
def test_only_the_needed_codes_and_scales_are_saved(name):
    layer, x = linear(128, 128, bias=False), randn(256, 128)
    per_element = 0.6 if "fp4" in name else 1.04
    for train_x, train_w in (True, True), (True, False), (False, True), (False, False):
        layer.requires_grad_(train_w)
        with quantized(name):
            saved = saved_tensors(lambda wanted=train_x: layer(x.requires_grad_(wanted)))
        needed = x.numel() * train_w + layer.weight.numel() * train_x
        assert needed / 2 <= sum(t.nbytes for t in saved) <= needed * per_element


@pytest.mark.backend
def test_the_output_can_be_changed_in_place():
    for shape in (7, 32), (3, 5, 32):
        x = randn(*shape, grad=True)
        with quantized("block"):
            linear(32, 32)(x).relu_().sum().backward()
        assert x.grad.isfinite().all()


@pytest.mark.backend
@pytest.mark.parametrize("kind", [Float8BlockScaling, MXFP8BlockScaling])
def test_backward_override(kind):
    layer, x, g = linear(), randn(7, 24), randn(7, 40)
    got = step(layer, kind(backward_override="high_precision"), x, g)
    assert_equal(got[0], step(layer, kind(), x, g)[0])
    torch.testing.assert_close(got[1:], fp32_step(layer, x, g)[1:])

    fprop = nc.capabilities().resolve(kind(), emulate=True).fprop
    x_q, w_q = (
        nc.quantize(x, fprop.lhs).dequantize(),
        nc.quantize(layer.weight, fprop.rhs).dequantize(),
    )
    got = step(layer, kind(backward_override="dequantized"), x, g)
    torch.testing.assert_close(got[1:3], [g @ w_q, g.T @ x_q])


def test_dequantized_backward_undoes_a_hadamard_transform():
    layer, x, g = linear(), randn(32, 24), randn(32, 40)
    recipe = MXFP4BlockScaling(use_hadamard=True, backward_override="dequantized")
    assert_close("mxfp4", step(layer, recipe, x, g), fp32_step(layer, x, g))


@pytest.mark.parametrize("name", RECIPES)
def test_save_original_input(name):
    layer, x = linear(save_original_input=True), randn(7, 24, grad=True)
    assert_equal(step(layer, name, x), step(linear(), name, x))
    with quantized(name):
        assert any(t is x for t in saved_tensors(lambda: layer(x)))


def test_return_bias_and_no_bias():
    layer, x = linear(return_bias=True), randn(7, 24)
    layer.bias.data += 3
    with quantized("current"):
        (y, bias), plain = layer(x), linear()(x)
        assert linear(bias=False, return_bias=True)(x)[1].numel() == 0
    assert_equal([y, bias], [plain, layer.bias])
    assert linear(bias=False).bias.numel() == 0
    assert set(linear(bias=False).state_dict()) == {"weight", "_extra_state"}


@pytest.mark.parametrize("split", [("q_", "k"), {"q": 8, "k": 32}])
def test_parameters_split(split):
    parts, whole, x = linear(parameters_split=split), linear(), randn(7, 24)
    assert [name for name, _ in parts.named_parameters()] == [
        "q_weight",
        "k_weight",
        "q_bias",
        "k_bias",
    ]
    whole.weight.data = torch.cat([parts.q_weight, parts.k_weight]).detach()
    y, dx, *rest = step(parts, "current", x)
    assert_equal([y, dx, torch.cat(rest[:2]), torch.cat(rest[2:])], step(whole, "current", x))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: te.Linear(0, 4), "in_features .* got 0"),
        (lambda: te.Linear(4, 4, params_dtype=torch.float64), "float64"),
        (lambda: te.Linear(4, 4, dtype=torch.float32), "params_dtype"),
        (lambda: te.Linear(4, 5, parameters_split=("a", "b")), "out_features=5"),
        (lambda: te.Linear(4, 4, parameters_split=("a", "a_")), "distinct"),
        (lambda: linear()(randn(3, 25)), r"in_features=24; got shape \(3, 25\)"),
        (lambda: linear()(randn(3, 24).bfloat16()), "torch.bfloat16 .* torch.autocast"),
        (lambda: linear()(randn(3, 24).to("meta")), "on meta"),
        (lambda: linear()(randn(3, 24), fp8_grad=True), "fp8_grad=True"),
        (lambda: step(linear().double(), "current", randn(3, 24).double()), "float64"),
        (lambda: te.autocast(recipe="delayed"), "got 'delayed'"),
        (lambda: te.autocast(RECIPES["row"]), "first argument"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_a_second_derivative_is_refused():
    x = randn(7, 24, grad=True)
    with quantized("current"):
        y = linear()(x)
    with pytest.raises(NotImplementedError, match="create_graph"):
        torch.autograd.grad(y.sum(), x, create_graph=True)
