"""The norms, LayerNormLinear and LayerNormMLP."""

import copy
import functools
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import narrowcast.torch as te
from narrowcast import Cast
from narrowcast.cli.bench import llama, workload
from narrowcast.recipe import Plan, Product
from narrowcast.torch import _functional
from narrowcast.torch._host import HOST
from narrowcast_backends import memory
from narrowcast_core.numerics import activations
from narrowcast_core.ops.apply import Apply
from narrowcast_core.ops.prologue import Activated, ActivationGradient
from support import RECIPES, every_recipe, limits
from torch_support import DEVICE, assert_equal, error, quantized, randn, saved_tensors, step

CURVES = {
    "gelu": functools.partial(F.gelu, approximate="tanh"),
    "qgelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": F.relu,
    "srelu": lambda x: F.relu(x) ** 2,
    "silu": F.silu,
}
GATES = {"geglu": "gelu", "qgeglu": "qgelu", "reglu": "relu", "sreglu": "srelu", "swiglu": "silu"}
CLAMP = {"limit": 0.75, "alpha": 1.3}


def stock_activation(name, h):
    if name in CURVES:
        return CURVES[name](h)
    gate, up = h.chunk(2, -1)
    if name == "clamped_swiglu":
        gate = gate.clamp(max=0.75)
        return gate * torch.sigmoid(1.3 * gate) * (up.clamp(-0.75, 0.75) + 1)
    return (torch.sigmoid(gate) if name == "glu" else CURVES[GATES[name]](gate)) * up


def stock_norm(layer, x, gain, shift):
    gain = gain + layer.zero_centered_gamma
    if shift is None:
        return F.rms_norm(x, gain.shape, gain, layer.eps)
    return F.layer_norm(x, gain.shape, gain, shift, layer.eps)


def stock(layer, x):
    if isinstance(layer, te.LayerNorm | te.RMSNorm):
        return stock_norm(layer, x, layer.weight, layer.bias)
    x = stock_norm(layer, x, layer.layer_norm_weight, layer.layer_norm_bias)
    if isinstance(layer, te.LayerNormMLP):
        biases = (layer.fc1_bias, layer.fc2_bias) if layer.use_bias else (None, None)
        h = stock_activation(layer.activation, F.linear(x, layer.fc1_weight, biases[0]))
        return F.linear(h, layer.fc2_weight, biases[1])
    parts = zip(layer.weight_names, layer.bias_names, strict=True)
    return torch.cat([F.linear(x, getattr(layer, w), getattr(layer, b)) for w, b in parts], -1)


def gradients(y, x, layer):
    wanted = [t for t in (x, *layer.parameters()) if t.requires_grad]
    return [y.detach(), *torch.autograd.grad(y, wanted, randn(*y.shape, seed=9).to(y.dtype))]


def stock_step(layer, x):
    x = x.detach().requires_grad_()
    return gradients(stock(layer, x), x, layer)


def trained(layer):
    """With no parameter at a value that would hide its being ignored."""
    with torch.no_grad():
        for i, p in enumerate(layer.parameters()):
            noise = randn(*p.shape, seed=i)
            p.copy_(noise * p.shape[1] ** -0.5 if p.dim() == 2 else p + 0.2 * noise)
    return layer


def mlp(activation="swiglu", **options):
    return trained(te.LayerNormMLP(24, 40, activation=activation, **options))


def norm_linear(**options):
    return trained(te.LayerNormLinear(24, 40, **options))


LAYERS = {
    "LayerNorm": lambda **options: te.LayerNorm(24, **options),
    "RMSNorm": lambda **options: te.RMSNorm(24, **options),
    "LayerNormLinear": lambda **options: te.LayerNormLinear(24, 40, **options),
    "LayerNormMLP": lambda **options: te.LayerNormMLP(24, 40, activation="geglu", **options),
}
every_layer = pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)


def assert_close(got, want):
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


@pytest.mark.backend
@pytest.mark.parametrize("activation", activations.NAMED)
def test_each_activation_matches_the_stock_one(activation):
    parameters = CLAMP if activation == "clamped_swiglu" else None
    layer, x = mlp(activation, activation_params=parameters), randn(7, 24)
    assert_close(gradients(layer(x.requires_grad_()), x, layer), stock_step(layer, x))


@pytest.mark.backend
@pytest.mark.parametrize("norm", [te.LayerNorm, te.RMSNorm])
@pytest.mark.parametrize(
    ("shape", "axes", "zero_centered"),
    [((3, 50, 24), 1, True), ((2, 3, 5), 2, False), ((3, 8200), 1, False), ((1,), 1, False)],
)
def test_norms_match_the_stock_ones(norm, shape, axes, zero_centered):
    layer = trained(norm(shape[-axes:], 1e-3, zero_centered_gamma=zero_centered))
    x = (randn(*shape) + 3).requires_grad_()
    assert_close(gradients(layer(x), x, layer), stock_step(layer, x))


@every_recipe
@pytest.mark.parametrize("normalization", ["LayerNorm", "RMSNorm"])
def test_quantized_layers_are_within_the_recipes_error(name, normalization):
    options, x = {"normalization": normalization, "zero_centered_gamma": True}, randn(64, 24)
    split = {"q": 16, "k": 8, "v": 16}
    # An error passes through two products of an MLP and, in its gates, multiplies another.
    for layer, depth in (norm_linear(parameters_split=split, **options), 1), (mlp(**options), 2):
        errors = list(map(error, step(layer, name, x), stock_step(layer, x)))
        assert 0.01 < errors[0] < depth * limits(name)[0]
        assert max(errors[1:]) < depth * limits(name)[1]


class Activate(torch.autograd.Function):
    SWIGLU = activations.from_name("swiglu")

    @staticmethod
    def forward(ctx, h):
        ctx.save_for_backward(h)
        return HOST.run(Apply(Activated(Activate.SWIGLU)), h)[0]

    @staticmethod
    def backward(ctx, g):
        return HOST.run(Apply(ActivationGradient(Activate.SWIGLU)), *ctx.saved_tensors, g)[0]


class Unfused(torch.nn.Module):
    """Writes every intermediate, and holds the codes that the fused layer makes again."""

    def __init__(self, fused):
        super().__init__()
        self.norm, self.fc1, self.fc2 = te.LayerNorm(24), te.Linear(24, 80), te.Linear(40, 24)
        self.to(fused.fc1_weight.dtype)
        for mine, theirs in zip(self.parameters(), fused.parameters(), strict=True):
            mine.data.copy_(theirs)

    def forward(self, x):
        return self.fc2(Activate.apply(self.fc1(self.norm(x))))


E4M3 = Product(Cast("e4m3"), Cast("e4m3"))
PARTLY = {
    "forward only": Plan(E4M3, None, None),
    "no wgrad": Plan(E4M3, E4M3, None, dequantize_saved=True),
    "no dgrad": Plan(E4M3, None, E4M3),
}


@pytest.mark.backend
@pytest.mark.parametrize("name", [*RECIPES, *PARTLY])
def test_fusing_changes_no_bit(name, monkeypatch):
    """Delayed scales move between forward and backward, and backward must not see that."""
    monkeypatch.setattr(memory, "SHARED_BELOW", 256)  # So temporaries are freed, as large ones are.
    fused, recipe = mlp(params_dtype=torch.bfloat16), PARTLY.get(name, name)
    unfused = Unfused(fused)
    for seed in range(3 if name == "delayed" else 1):
        x = randn(19, 24, seed=seed).bfloat16()
        assert_equal(step(fused, recipe, x), step(unfused, recipe, x))
        assert_equal(fused._scaling, torch.cat([unfused.fc1._scaling, unfused.fc2._scaling]))


@pytest.mark.backend
@pytest.mark.parametrize("parts", [(3, 70, 1, 6), (16,) * 5])
def test_a_weight_in_parts_is_the_stacked_weight(parts):
    whole, x = trained(te.LayerNormLinear(24, 80)), randn(7, 24)
    split = te.LayerNormLinear(24, 80, parameters_split=dict(zip("abcde", parts, strict=False)))
    gain, shift, w, b = whole.parameters()
    for mine, theirs in zip(
        split.parameters(), (gain, shift, *w.split(parts), *b.split(parts)), strict=True
    ):
        mine.data.copy_(theirs)
    got, n = step(split, "row", x), len(parts)
    assert_equal([*got[:4], torch.cat(got[4 : 4 + n]), torch.cat(got[-n:])], step(whole, "row", x))


@pytest.mark.parametrize("name", ["delayed", "row", "block", "nvfp4"])
def test_an_mlp_holds_only_its_first_output_and_the_norms_codes(name):
    layer, x = te.LayerNormMLP(128, 256, activation="swiglu"), randn(256, 128, grad=True)
    with quantized(name):
        saved = saved_tensors(lambda: layer(x))
    held = [t for t in saved if t is not x and not isinstance(t, torch.nn.Parameter)]
    assert sum(t.nbytes for t in held) < 256 * 512 * 4 + 256 * 128 * 1.25


@pytest.mark.parametrize("name", ["delayed", "block"])
@pytest.mark.parametrize("unfrozen", range(7))
def test_any_one_gradient_alone(name, unfrozen):
    want, layer, x = step(mlp(), name, randn(7, 24)), mlp(), randn(7, 24)
    for i, tensor in enumerate([x, *layer.parameters()]):
        tensor.requires_grad_(i == unfrozen)
    with quantized(name):
        y = layer(x)
    assert_equal(gradients(y, x, layer), [want[0], want[1 + unfrozen]])


@pytest.mark.backend
@pytest.mark.parametrize("normed", [False, True])
def test_the_fused_residual(normed):
    layer, x = mlp(), randn(7, 24, grad=True)
    weights = [layer.fc1_weight], [layer.fc1_bias], layer.fc2_weight, layer.fc2_bias
    arguments = layer, x, *weights, "swiglu", layer._norm() if normed else None
    with quantized("current"):
        fused, plain = _functional.mlp(*arguments, True), x + _functional.mlp(*arguments)
    got, want = ([y, *torch.autograd.grad(y, x, randn(7, 24, seed=9))] for y in (fused, plain))
    assert_equal(got, want)


@pytest.mark.backend
@pytest.mark.parametrize("activation", ["relu", "glu", "clamped_swiglu", "swiglu"])
def test_no_activation_hides_an_overflow(activation):
    function = activations.from_name(activation)
    for branch in range(function.branches):
        h = torch.ones(3, function.branches, device=DEVICE)
        h[:, branch] = torch.tensor([-torch.inf, torch.inf, torch.nan])
        assert not HOST.run(Apply(Activated(function)), h)[0].isfinite().any()


@every_layer
@pytest.mark.parametrize("shape", [(24,), (0, 24), (2, 0, 24), (3, 5, 24)])
def test_any_shape(make, shape):
    layer, x = trained(make()), randn(*shape)
    got, want = step(layer, "block", x), stock_step(layer, x)
    assert [t.shape for t in got] == [t.shape for t in want]
    assert all(t.isfinite().all() and (x.numel() or not t.any()) for t in got)


@pytest.mark.backend
@every_layer
def test_strided_inputs(make):
    layer, g = trained(make()), randn(1).expand(2, 3, 2, make()(randn(24)).shape[0])
    for x in (
        randn(2, 3, 2, 24).contiguous(memory_format=torch.channels_last),
        randn(2, 3, 2, 49)[..., 1::2],
    ):
        assert_equal(
            step(layer, "current", x, g), step(layer, "current", x.clone(), g.contiguous())
        )


@every_layer
@pytest.mark.parametrize("zero_centered", [False, True])
def test_built_on_meta(make, zero_centered):
    layer = make(device="meta", zero_centered_gamma=zero_centered).to_empty(device=DEVICE)
    layer.reset_parameters()
    step(layer, "delayed", randn(7, 24))
    layer.reset_parameters()
    for name, p in layer.state_dict().items():
        if name == "_extra_state":
            assert (p[:, 0] == 1).all()
            assert not p[:, 1:].any()
        elif p.dim() == 1:
            assert (p == ("weight" in name and not zero_centered)).all()
    with quantized("delayed"):
        y = layer(randn(7, 24))
    y.backward(randn(*y.shape))
    assert all(p.grad.any() for p in layer.parameters())


def test_names_and_results_are_transformer_engines():
    layer = mlp(normalization="RMSNorm", bias=False, return_bias=True, return_layernorm_output=True)
    assert {name: tuple(p.shape) for name, p in layer.named_parameters()} == {
        "layer_norm_weight": (24,),
        "fc1_weight": (80, 24),
        "fc2_weight": (24, 40),
    }
    assert (layer.layer_norm_bias, layer(randn(24))[1].numel()) == (None, 0)
    te.RMSNorm(hidden_size=4).load_state_dict({"weight": randn(4), "_extra_state": torch.empty(0)})
    for make in mlp, norm_linear:
        layer, x = make(return_bias=True, return_layernorm_output=True), randn(7, 24, grad=True)
        y, bias, normed = layer(x)
        want = stock_norm(layer, x, layer.layer_norm_weight, layer.layer_norm_bias)
        assert_close(normed, want)
        assert_close(
            gradients((y + bias)[:, :24] * normed, x, layer),
            gradients(stock(layer, x)[:, :24] * want, x, layer),
        )


@every_layer
def test_torch_autocast(make):
    layer, x = trained(make()), randn(7, 24)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        got = step(layer, "current", x)
    assert [t.dtype for t in got] == [torch.bfloat16] + [torch.float32] * (len(got) - 1)
    assert max(map(error, got, stock_step(layer, x))) < 0.2


def train(model, forward, name, **options):
    """Three steps: everything that they give, and the state that they leave."""
    results = []
    for seed in range(3):
        x = (randn(7, 24, seed=seed) * 2**seed).requires_grad_()
        torch.manual_seed(seed)
        with te.autocast(recipe=RECIPES[name], emulate=True):
            y = forward(x, **options)
        y.backward(randn(*y.shape, seed=seed))
        results += y.detach(), x.grad
    grads = [getattr(p, "main_grad", p.grad) for p in model.parameters()]
    return [*results, *grads, *model.state_dict().values()]


def chain():
    split = te.LayerNormLinear(24, 24, eps=1e-3, parameters_split=("a", "b"))
    return trained(torch.nn.Sequential(split, mlp(), te.RMSNorm(24)))


@pytest.mark.parametrize("name", ["delayed", "nvfp4"])
def test_checkpoints_and_compile_change_nothing(name):
    want = train(model := chain(), model, name)
    for reentrant in False, True:
        replayed = functools.partial(checkpoint, model := chain(), use_reentrant=reentrant)
        assert_equal(train(model, replayed, name), want)
    (model := chain())[1].checkpoint = True
    assert_equal(train(model, model, name), want)
    torch._dynamo.reset()
    options = {"fullgraph": True, "backend": "aot_eager", "dynamic": name == "delayed"}
    assert_equal(train(model := chain(), torch.compile(model, **options), name), want)


def test_new_batch_sizes_and_lengths_share_a_compiled_graph():
    torch._dynamo.reset()
    compiled = torch.compile(model := chain(), fullgraph=True, backend="aot_eager")
    for i, shape in enumerate([(2, 3), (4, 5), (3, 17), (6, 2)]):
        with torch.compiler.set_stance("fail_on_recompile" if i > 1 else "default"):
            x = randn(*shape, 24)
            assert_equal(step(compiled, "block", x), step(model, "block", x))


@pytest.mark.parametrize("compiled", [False, True])
def test_cached_weights_and_fused_accumulation(compiled):
    want, layer = train(plain := mlp(), plain, "block"), mlp(fuse_wgrad_accumulation=True)
    for weight in layer.fc1_weight, layer.fc2_weight:
        weight.main_grad = torch.zeros_like(weight)
    torch._dynamo.reset()
    forward = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    assert_equal(train(layer, forward, "block", is_first_microbatch=False), want)
    assert layer.fc1_weight.grad is layer.fc2_weight.grad is None
    before = layer.fc1_weight.main_grad.clone()
    with quantized("block"):
        layer(randn(7, 24)).backward(randn(7, 24), inputs=[layer.fc2_weight])
    assert_equal(layer.fc1_weight.main_grad, before)


@pytest.mark.parametrize("name", ["current", "forward only"])
def test_tied_weights_accumulate_both_gradients(name):
    plain, fused = (te.LayerNormMLP(24, 24, fuse_wgrad_accumulation=on) for on in (False, True))
    fused.fc1_weight.main_grad = torch.zeros_like(fused.fc1_weight)
    for layer in plain, fused:
        trained(layer).fc2_weight = layer.fc1_weight
        with quantized(PARTLY.get(name, name)):
            layer(randn(7, 24)).backward(randn(7, 24, seed=1))
    assert_equal(fused.fc1_weight.main_grad, plain.fc1_weight.grad)


def test_a_replay_uses_the_parameters_that_were_swapped_in():
    swapped = {name: (2 * p).detach().requires_grad_() for name, p in mlp().named_parameters()}
    outputs = (
        torch.func.functional_call(mlp(checkpoint=on), swapped, randn(7, 24))
        for on in (False, True)
    )
    assert_equal(*(torch.autograd.grad(y.square().sum(), [*swapped.values()]) for y in outputs))


def test_a_layer_without_biases_can_be_assigned_its_weights_then_moved_and_pickled():
    source, layer = (
        mlp(bias=False),
        te.LayerNormMLP(24, 40, activation="swiglu", bias=False, device="meta"),
    )
    layer.load_state_dict(source.state_dict(), assign=True)
    want = step(layer.to(DEVICE), "block", randn(7, 24), is_first_microbatch=True)
    assert_equal(step(pickle.loads(pickle.dumps(layer)), "block", randn(7, 24)), want)


def test_copies_carry_on_alike():
    train(model := chain(), model, "delayed")
    torch.save(model, file := io.BytesIO())
    loaded, x = chain(), randn(7, 24)
    loaded.load_state_dict(model.state_dict())
    copies = (
        copy.deepcopy(model),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
        loaded,
    )
    want = step(model, "delayed", x)
    for other in copies:
        assert_equal(step(other, "delayed", x), want)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: mlp("swish"), "got 'swish'"),
        (lambda: mlp(activation_params={"limit": 1}), "only the clamped"),
        (lambda: mlp("clamped_swiglu", activation_params={"limit": -1}), "got -1"),
        (lambda: mlp("clamped_swiglu", activation_params={"beta": 1}), "got 'beta'"),
        (lambda: mlp(normalization="BatchNorm"), "got 'BatchNorm'"),
        (lambda: mlp(tp_size=2), "set_parallel_mode=True"),
        (lambda: mlp()(randn(3, 25)), r"24; got shape \(3, 25\)"),
        (lambda: mlp()(randn(3, 24).bfloat16()), "torch.autocast"),
        (lambda: norm_linear(eps=-1), "got -1"),
        (lambda: te.LayerNorm(), "normalized_shape"),
        (lambda: te.LayerNorm(4, hidden_size=4), "only one"),
        (lambda: te.LayerNorm((2, 4))(randn(4, 2)), r"\(2, 4\); got \(4, 2\)"),
        (lambda: te.RMSNorm(4)(randn(4).long()), "int64"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_the_benchmarks_blocks_compute_the_same():
    block = workload.INTERPRETED.block
    with DEVICE:
        theirs, ours, x = (
            trained(llama.StockBlock(block)),
            llama.FusedBlock(block),
            randn(2, 16, 32),
        )
    values = torch.nn.utils.parameters_to_vector(theirs.parameters())
    torch.nn.utils.vector_to_parameters(values, ours.parameters())
    assert_close(ours(x), theirs(x))
