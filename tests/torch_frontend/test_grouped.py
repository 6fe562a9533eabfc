"""The grouped layers, against a plain loop over experts."""

import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import narrowcast.torch as te
from narrowcast.recipe import Float8BlockScaling, Float8CurrentScaling, MXFP8BlockScaling
from narrowcast_backends import dispatch
from support import RECIPES, STEADY, limits
from torch_support import DEVICE, assert_equal, error, quantized, randn, saved_tensors

SIZES = [5, 133, 0, 1]
# A GPU's matrix units keep about 14 bits; on a CPU only the order of an fp32 sum differs.
SUMMATION = 1e-3 if DEVICE.type == "cuda" else 2e-6
OTHERS = {
    "none": None,
    "2-D input": Float8BlockScaling(x_block_scaling_dim=2, w_block_scaling_dim=1),
    "high precision": Float8CurrentScaling(backward_override="high_precision"),
    "dequantized": MXFP8BlockScaling(backward_override="dequantized"),
}


def context(name):
    recipe = OTHERS.get(name, name)
    return te.autocast(enabled=False) if recipe is None else quantized(recipe)


def grouped(groups=4, inputs=40, outputs=24, **options):
    torch.manual_seed(0)
    layer = te.GroupedLinear(groups, inputs, outputs, **options)
    for name, bias in layer.named_parameters():
        if "bias" in name:
            bias.data.normal_(std=0.1)
    return layer


def on_device(sizes):
    return torch.tensor(sizes, device=DEVICE, dtype=torch.int32)


def run(layer, name, x, *arguments, **keywords):
    """The output, then the gradients of the input and the parameters."""
    x = x.detach().requires_grad_()
    with context(name):
        y = layer(x, *arguments, **keywords)
    g = randn(*y.shape, seed=9).to(y.dtype)
    return [y.detach(), *torch.autograd.grad(y, [x, *layer.parameters()], g)]


class Loop(torch.nn.Module):
    """A `Linear` for each expert, with that layer's parameters."""

    def __init__(self, layer):
        super().__init__()
        self.own = torch.nn.ParameterList(layer.parameters())
        self.experts = [te.Linear(layer.in_features, layer.out_features) for _ in SIZES]
        for i, expert in enumerate(self.experts):
            expert.weight, expert.bias = getattr(layer, f"weight{i}"), getattr(layer, f"bias{i}")

    def forward(self, x, sizes):
        return torch.cat([f(rows) for f, rows in zip(self.experts, x.split(sizes), strict=True)])


def assert_near(got, want, tolerance=SUMMATION):
    for a, b in zip(got, want, strict=True):
        assert error(a, b) < tolerance if b.any() else a.shape == b.shape and not a.any()


@pytest.mark.parametrize("name", [*STEADY, *OTHERS])
def test_each_expert_is_a_linear_on_its_rows(name):
    layer = grouped(save_original_input=name in ("delayed", "row"))
    loop = Loop(layer)
    for step in range(1 + 2 * (name == "delayed")):
        x = randn(sum(SIZES), 40, seed=step) * torch.arange(1.0, 140, device=DEVICE)[:, None]
        assert_near(run(layer, name, x, on_device(SIZES)), run(loop, name, x, SIZES))
    want = torch.cat([expert.state_dict()["_extra_state"] for expert in loop.experts])
    assert_equal(layer.state_dict()["_extra_state"], want)


def test_random_rounding_is_a_linears_too():
    layer, x = grouped(), randn(sum(SIZES), 40)
    torch.manual_seed(1)
    got = run(layer, RECIPES["nvfp4"], x, SIZES)
    rows, expert = x[5:138].clone().requires_grad_(), Loop(layer).experts[1]
    torch.manual_seed(1)
    with quantized(RECIPES["nvfp4"]):
        expert(rows).backward(randn(139, 24, seed=9)[5:138])
    assert_near([got[1][5:138], got[3]], [rows.grad, expert.weight.grad])


@pytest.mark.parametrize("name", STEADY)
def test_a_large_expert_leaves_the_others_alone(name):
    sizes, x = [5, 133, 1], randn(139, 64)
    layer = grouped(3, 64, 48, init_method=torch.nn.init.xavier_normal_)
    first, want = run(copy.deepcopy(layer), name, x, sizes), run(layer, "none", x, sizes)
    for i, (a, b) in enumerate(zip(first[0].split(sizes), want[0].split(sizes), strict=True)):
        assert error(a, b) < limits(name)[0]
        assert error(first[2 + i], want[2 + i]) < limits(name)[1]
    x[5:138] *= 1000
    second = run(layer, name, x, sizes)
    for i in 0, 2:
        assert_equal(
            *([r[0].split(sizes)[i], r[1].split(sizes)[i], r[2 + i]] for r in (first, second))
        )


@pytest.mark.parametrize("name", [*STEADY, "none"])
def test_idle_experts_get_zeros_and_spare_rows_count_for_nothing(name):
    for sizes in [0, 9, 0], [0, 0, 0]:
        y, dx, *gradients = run(grouped(3), name, randn(sum(sizes), 40), sizes)
        assert (y.shape, dx.shape) == ((sum(sizes), 24), (sum(sizes), 40))
        assert [bool(each.any()) for each in gradients] == [size > 0 for size in sizes] * 2

    x, g = randn(32, 40), randn(32, 24)
    x[20:] = g[20:] = torch.nan
    results = []
    for rows in 32, 20:
        layer, given = grouped(1), x[:rows].clone().requires_grad_()
        with context(name):
            y = layer(given, on_device([20]))
        y.backward(g[:rows])
        assert not y[20:].any()
        assert not given.grad[20:].any()
        state = layer.state_dict()["_extra_state"]
        results.append([y[:20], given.grad[:20], layer.weight0.grad, layer.bias0.grad, state])
    assert_equal(*results)


def test_stacked_parameters_and_returned_biases():
    apart, x = grouped(), randn(139, 40)
    one = grouped(single_grouped_weight=True, single_grouped_bias=True)
    assert [*one.state_dict()] == ["weight", "bias", "_extra_state"]
    assert_equal(one.weight[3], apart.weight3)  # Each matrix is initialised as if it were alone.
    one.load_state_dict(apart.state_dict())
    (again := te.GroupedLinear(4, 40, 24)).load_state_dict(one.state_dict())
    assert_equal(again.state_dict(), apart.state_dict())
    y, dx, *rest = run(apart, "current", x, SIZES)
    assert_equal(
        run(one, "current", x, SIZES), [y, dx, torch.stack(rest[:4]), torch.stack(rest[4:])]
    )
    one.return_bias = True
    with quantized("current"):
        out, biases = one(x.view(139, 1, 40), SIZES)
    added = torch.stack(biases).repeat_interleave(torch.tensor(SIZES, device=DEVICE), 0)
    torch.testing.assert_close(out[:, 0] + added, y)


@pytest.mark.parametrize("name", ["current", "row", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("training", [True, False])
def test_quantized_weights(name, training):
    with (
        torch.set_grad_enabled(training),
        te.quantized_model_init(recipe=STEADY[name], emulate=True),
    ):
        layer = grouped()
    assert isinstance(layer.weight2, te.QuantizedTensor)
    for recipe in name, "none":
        assert_near(*(run(each, recipe, randn(139, 40), SIZES) for each in (layer, Loop(layer))))


@pytest.mark.backend
@pytest.mark.parametrize("single", [False, True])
def test_microbatches_accumulate_in_main_grad(single):
    layer, plain = (
        grouped(bias=False, single_grouped_weight=single, fuse_wgrad_accumulation=fused)
        for fused in (True, False)
    )
    for weight in layer.parameters():
        weight.main_grad = torch.full_like(weight, 7)
    for i in range(2):
        x = randn(139, 40, seed=i)
        with quantized("mxfp8"):
            ys = layer(x, SIZES, is_first_microbatch=i == 0), plain(x, SIZES)
        assert_equal(*ys)
        sum(y.square().sum() for y in ys).backward()
    assert all(weight.grad is None for weight in layer.parameters())
    assert_near([w.main_grad for w in layer.parameters()], [w.grad for w in plain.parameters()])


@pytest.mark.parametrize("name", ["none", "delayed", "block", "nvfp4"])
def test_the_mlp_is_two_linears_around_a_weighted_activation(name):
    mlp, linears = (
        te.GroupedMLP(4, 40, 16),
        [grouped(4, *s, bias=False) for s in ((40, 32), (16, 40))],
    )
    for i, layer in enumerate(linears):
        for e in range(4):
            setattr(layer, f"weight{e}", getattr(mlp, f"fc{i + 1}_weight{e}"))

    def composed(x, sizes, probs):
        gate, up = linears[0](x, sizes).chunk(2, 1)
        return linears[1](torch.nn.functional.silu(gate) * up * probs[:, None], sizes)

    for step in range(2):
        x, probs, results = randn(139, 40, seed=step, grad=True), randn(139, grad=True), []
        for function in mlp, composed:
            with context(name):
                y = function(x, SIZES, probs)
            results.append([y, *torch.autograd.grad(y, [x, probs, *mlp.parameters()], x.detach())])
        assert_near(*results, 1e-2 if name != "none" else 1e-5)  # A last bit may flip a code.
    with quantized("block"):
        held = saved_tensors(lambda: mlp(x, SIZES, probs))
    assert [t.shape for t in held if t.dtype == x.dtype and t.shape[0] == 139] == [
        (139, 32),
        (139,),
    ]


def test_a_checkpoint_and_a_compiled_graph_equal_eager_whatever_the_routing():
    eager = te.GroupedMLP(4, 40, 16)
    replayed, traced, graphs = copy.deepcopy(eager), copy.deepcopy(eager), []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    traced.compile(backend=backend, fullgraph=True)
    inner = replayed.forward
    replayed.forward = lambda *given: checkpoint(inner, *given, use_reentrant=False)
    for step, sizes in enumerate((SIZES, [139, 0, 0, 0], [30, 40, 50, 19])):
        given = "delayed", randn(139, 40, seed=step), on_device(sizes), randn(139)
        want = run(eager, *given)
        assert_equal(run(replayed, *given), want)
        assert_equal(run(traced, *given), want)
    assert len(graphs) == 1
    assert_equal(traced.state_dict(), eager.state_dict())


@pytest.mark.skipif(DEVICE.type == "cuda", reason="it counts the interpreter's launches")
@pytest.mark.parametrize(("name", "count"), [("block", 7), ("current", 13), ("row", 13)])
def test_launches_do_not_grow_with_the_experts(name, count, monkeypatch):
    launches = []
    monkeypatch.setattr("narrowcast_backends.interpreter._interpret", lambda *a: launches.append(a))
    for groups, single in (2, False), (50, False), (50, True):
        layer = te.GroupedLinear(groups, 17, 19, bias=False, single_grouped_weight=single)
        launches.clear()
        with dispatch.using(dispatch.Dispatcher("cuda", "sm90")):
            run(layer, name, randn(groups, 17), on_device([1] * groups))
        assert len(launches) == count


@pytest.mark.skipif(DEVICE.type == "cuda", reason="it runs no kernel")
def test_a_compiled_op_keeps_no_table_in_a_cuda_graphs_pool(monkeypatch):
    monkeypatch.setattr("narrowcast_backends.interpreter._interpret", lambda *_: None)
    monkeypatch.setattr("narrowcast.torch._launch._table", None)
    layer = torch.compile(grouped(2, bias=False), backend="aot_eager", fullgraph=True)
    with dispatch.using(dispatch.Dispatcher("cuda", "sm90")), torch.no_grad():
        assert layer(randn(3, 40), on_device([1, 2])).shape == (3, 24)


def test_no_layer_returns_a_view_on_which_fsdp_would_lose_its_hook():
    x = randn(4, 2, 32, grad=True)
    with quantized("current"):
        outputs = [te.MoE(32, 8, 2, 1)(x)[0], te.GroupedLinear(1, 32, 8)(x, [8])]
        outputs += [te.RMSNorm(32)(x), te.TransformerLayer(32, 32, 2, hidden_dropout=0)(x)]
    assert not any(y._is_view() for y in outputs)
    sum(y.mul_(2).sum() for y in outputs).backward()


def test_padding():
    x, pad, unpad = randn(139, 40, grad=True), te.Fp8Padding(4), te.Fp8Unpadding(4)
    padded, sizes = pad(x, SIZES)
    assert sizes == [16, 144, 0, 16]
    for rows, own in zip(padded.split(sizes), x.split(SIZES), strict=True):
        assert_equal(rows, torch.nn.functional.pad(own, (0, 0, 0, len(rows) - len(own))))
    assert_equal(unpad(padded, SIZES), x)
    assert_equal(torch.autograd.grad(unpad(padded, SIZES), x, x)[0], x)
    with quantized("mxfp8"):
        assert pad(x, SIZES)[1] == [32, 160, 0, 32]
    with pytest.raises(ValueError, match="pad to 176 rows, and the input has 139"):
        unpad(x, SIZES)
    for layer in pad, unpad:
        with pytest.raises(TypeError, match="inp must be a tensor; got list"):
            layer(SIZES, x)


def test_refusals():
    layer, x = grouped(3), randn(9, 40)
    for sizes, message in (
        ([4, 5], "a size for each of 3 groups; got 2"),
        ([4, -1, 6], "0 or more; got -1 for group 1"),
        (torch.tensor([4, -1, 6]), "0 or more; got -1 for group 1"),
        ([4, 4.0, 1], "integers"),
        ([4, 4, 0], "sum to the input's 9 rows; got 8"),
        (torch.tensor([4, 4, 4]), "sum to the input's 9 rows; got 12"),
        (torch.ones(3), "an integer for each of 3 groups"),
    ):
        with pytest.raises(ValueError, match=message):
            layer(x, sizes)
    with pytest.raises(ValueError, match="a float for each row"):
        te.GroupedMLP(3, 40, 8)(x, [3, 3, 3], randn(3))
    with pytest.raises(ValueError, match="would hold the bias 2 times"):
        grouped(parallel_mode="row", tp_size=2)
    with (
        pytest.raises(ValueError, match="stored one by one"),
        te.quantized_model_init(emulate=True),
    ):
        grouped(single_grouped_weight=True)
    assert grouped(parallel_mode="column", tp_size=2).weight3.shape == (12, 40)
