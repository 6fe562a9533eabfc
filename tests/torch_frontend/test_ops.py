"""The built-in ops, and their fusion into the modules' own functions."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import narrowcast.torch as te
from narrowcast import Cast
from narrowcast.recipe import Plan, Product, Rule, Rules
from narrowcast.torch import ops
from narrowcast_backends import interpreter
from ranks import run
from support import RECIPES
from torch_fsdp_support import fully_shard, init_device_mesh
from torch_support import DEVICE, assert_equal, quantized, randn, step

DITHERED = Product(Cast("e4m3", scale="delayed", stochastic=True), Cast("e4m3", scale="delayed"))
ALL = RECIPES | {"off": None, "dithered": Plan(DITHERED, DITHERED, DITHERED)}
SIZES = torch.tensor([5, 0, 9], device=DEVICE)


def mlp(**options):
    torch.manual_seed(0)
    parts = ops.Linear(24, 64, **options), ops.SwiGLU(), ops.Linear(32, 24, **options)
    return ops.Sequential(ops.LayerNorm(24, device=options.get("device")), *parts)


def experts():
    first, second = (
        ops.GroupedLinear(3, 24, 64, bias=False),
        ops.GroupedLinear(3, 32, 24, bias=False),
    )
    return ops.Sequential(first, ops.ScaledSwiGLU(), second)


def fill(model):
    with torch.no_grad():
        for i, p in enumerate(model.parameters()):
            p.copy_(randn(*p.shape, seed=i) / 4)
    return model


def train(model, recipe, *extras, forward=None, steps=2):
    """Each step's output and gradients, then all the delayed scales."""
    seen = []
    for i in range(steps):
        torch.manual_seed(i)
        model.zero_grad()
        x = randn(14, 24, seed=i, grad=True)
        with te.autocast(recipe is not None, recipe=recipe, emulate=True):
            y = (forward or model)(x, *extras)
        y.backward(randn(*y.shape, seed=7 + i))
        seen += y.detach(), x.grad, *(p.grad for p in model.parameters())
    return [*seen, torch.cat([m._scaling for m in model.modules() if hasattr(m, "_scaling")])]


def pairs(name, stored=False):
    """Ops and their extra inputs, then the module and its own."""
    with te.quantized_model_init(stored, ALL[name], emulate=True):
        made = (
            mlp(),
            te.LayerNormMLP(24, 32, activation="swiglu"),
            experts(),
            te.GroupedMLP(3, 24, 32),
        )
    dense, dense_module, grouped, grouped_module = map(fill, made)
    probs = randn(14).abs()
    yield (dense,), (dense_module,)
    yield (grouped, SIZES, probs, SIZES), (grouped_module, SIZES, probs)


@pytest.mark.parametrize(
    ("name", "stored"), [*((name, False) for name in ALL), ("delayed", True), ("nvfp4", True)]
)
def test_fused_ops_have_the_bits_of_the_modules(name, stored):
    for pair in pairs(name, stored):
        assert_equal(*(train(model, ALL[name], *extras) for model, *extras in pair))


def test_calibration_and_rules_reach_both_products():
    for pair in pairs("delayed"):
        for model, *extras in pair:
            with te.autocast(False, calibrating=True, recipe=ALL["delayed"]):
                model(randn(14, 24), *extras)
        assert_equal(*(train(model, ALL["delayed"], *extras, steps=1) for model, *extras in pair))
    (model,), (module,) = next(pairs("off"))
    got = train(te.name_layers(model), Rules(ALL["row"], [Rule("3.*", ALL["delayed"])]), steps=1)
    assert_equal(
        got,
        train(te.name_layers(module), Rules(ALL["row"], [Rule("*fc2", ALL["delayed"])]), steps=1),
    )


@pytest.mark.backend
def test_fused_ops_launch_the_kernels_of_the_modules(monkeypatch):
    launched, stock = [], interpreter._rewritten
    monkeypatch.setattr(interpreter, "_rewritten", lambda f: launched.append(f) or stock(f))
    results = []
    for model, *extras in next(pairs("delayed")):
        seen = train(model, ALL["delayed"], *extras, steps=1)
        kernels = [f.__name__ for f in launched if f.__name__.endswith("_kernel")]
        results.append((seen, kernels))
        launched.clear()
    assert_equal(results[0][0], results[1][0])
    assert results[0][1] == results[1][1]


def test_what_was_fused():
    (hooked := ops.Bias(8)).register_forward_hook(lambda *_: None)
    tail = (
        ops.RMSNorm(24),
        ops.Linear(24, 8),
        ops.SwiGLU(glu_interleave_size=2),
        ops.BasicLinear(4, 8),
    )
    assert (mlp() + [torch.nn.Tanh(), *tail, hooked]).explain().splitlines() == [  # noqa: RUF005
        "LayerNorm, BasicLinear, Bias, SwiGLU, BasicLinear, Bias: fused as LayerNormMLP",
        "Tanh: not fused, since it is no op",
        "RMSNorm, BasicLinear, Bias: fused as LayerNormLinear",
        "SwiGLU",
        "BasicLinear",
        "Bias: not fused, since it has hooks or its own forward",
    ]


def test_an_op_keeps_its_scales_whatever_it_is_fused_with():
    fused, apart = fill(mlp()), fill(mlp())
    want = train(apart, ALL["delayed"], forward=lambda x: apart[3](apart[2](apart[:2](x))))
    torch.testing.assert_close(train(fused, ALL["delayed"]), want)
    assert list(fused.state_dict()) == [
        *("0.weight", "0.bias"),
        *(
            f"{i}.basic_ops.{key}"
            for i in (1, 3)
            for key in ("0.weight", "0._extra_state", "1.bias")
        ),
    ]
    empty = {f"{key}._extra_state": torch.empty(0).byte() for key in ("0", "1.basic_ops.1", "2")}
    (loaded := mlp()).load_state_dict(fused.state_dict() | empty)
    torch.save(fused, file := io.BytesIO())
    copies = copy.deepcopy(fused), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    want = train(fused, ALL["delayed"], steps=1)
    for other in loaded, *copies:
        assert_equal(train(other, ALL["delayed"], steps=1), want)


def test_checkpoints_and_the_compiler():
    want = train(fill(mlp()), ALL["delayed"])
    for reentrant in False, True:
        model = fill(mlp())
        replayed = lambda x: checkpoint(model, x, use_reentrant=reentrant)  # noqa: B023, E731
        assert_equal(train(model, ALL["delayed"], forward=replayed), want)

    def build():
        rest = ops.GEGLU(), ops.L2Normalization(), ops.Bias(12), ops.AddExtraInput()
        return fill(mlp() + experts() + rest)

    extras = SIZES, randn(14).abs(), SIZES, randn(14, 12)
    torch._dynamo.reset()
    compiled = torch.compile(model := build(), fullgraph=True, backend="aot_eager")
    got = train(model, ALL["delayed"], *extras, forward=compiled)
    assert_equal(got, train(build(), ALL["delayed"], *extras))


def swiglu(x):
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def clamped(x):
    gate, up = x.chunk(2, -1)
    return (gate := gate.clamp(max=0.5)) * torch.sigmoid(1.702 * gate) * (up.clamp(-0.5, 0.5) + 1)


ALONE = [
    (ops.GELU(), lambda x: F.gelu(x, approximate="tanh")),
    (ops.QGELU(), lambda x: x * torch.sigmoid(1.702 * x)),
    (ops.ReLU(), F.relu),
    (ops.SReLU(), lambda x: F.relu(x) ** 2),
    (ops.SiLU(), F.silu),
    (ops.GLU(), lambda x: F.glu(x.roll(4, -1))),
    (ops.GEGLU(), lambda x: F.gelu(x[..., :4], approximate="tanh") * x[..., 4:]),
    (ops.QGEGLU(), lambda x: x[..., :4] * torch.sigmoid(1.702 * x[..., :4]) * x[..., 4:]),
    (ops.ReGLU(), lambda x: F.relu(x[..., :4]) * x[..., 4:]),
    (ops.SReGLU(), lambda x: F.relu(x[..., :4]) ** 2 * x[..., 4:]),
    (ops.SwiGLU(glu_interleave_size=2), lambda x: swiglu(x[..., [0, 1, 4, 5, 2, 3, 6, 7]])),
    (ops.ClampedSwiGLU(limit=0.5), clamped),
    (ops.ScaledSwiGLU(), lambda x, p: swiglu(x) * p[..., None]),
    (ops.ScaledSReLU(), lambda x, p: F.relu(x) ** 2 * p[..., None]),
    (ops.ScaledClampedQGeGLU(limit=0.5), lambda x, p: clamped(x) * p[..., None]),
    (ops.L2Normalization(), lambda x: F.normalize(x, dim=-1)),
    (ops.RMSNorm(8), lambda x: F.rms_norm(x, (8,), eps=1e-5)),
    (ops.ConstantScale(3), lambda x: 3 * x),
    (ops.Reshape((-1, 4)), lambda x: x.reshape(-1, 4)),
    (ops.Identity(), lambda x: x),
    (ops.Quantize(backward=True), lambda x: x),
    (ops.Dropout(0.5), lambda x: F.dropout(x, 0.5)),
]


@pytest.mark.parametrize("rows", [3, 0])
def test_each_op_against_pytorch(rows):
    for op, stock in ALONE:
        # A subclass with a pass of its own runs the two passes apart, as a user's fusion does.
        passes = {"op_forward": lambda *a, **k: ops.Identity.op_forward(*a, **k)}
        (apart := copy.copy(op)).__class__ = type("Apart", (type(op),), passes)
        results = []
        for function in stock, op, apart:
            given = [randn(2, rows, 8, grad=True), randn(2, rows, grad=True)][
                : 1 + op.num_extra_inputs
            ]
            torch.manual_seed(0)
            y = function(*given)
            results.append([y, *torch.autograd.grad(y, given, randn(*y.shape, seed=1))])
        torch.testing.assert_close(results[1:], results[:1] * 2, msg=repr(op))


def test_residuals_and_dtypes():
    linear = ops.Linear(24, 24, dtype=torch.bfloat16)
    model = ops.Sequential(ops.MakeExtraOutput(), ops.RMSNorm(24), linear, ops.AddExtraInput())
    x, other = randn(5, 24), randn(5, 24, seed=1)
    y, again = model(x, other)
    assert again is x
    normed = model[1](x).bfloat16()
    assert_equal(y, F.linear(normed, linear.weight, linear.bias) + other)
    with pytest.raises(TypeError, match=r"takes 1 extra inputs, for \[AddExtraInput\]; got 0"):
        model(x)
    linear.weight = tied = torch.nn.Parameter(randn(24, 24))
    assert linear.basic_ops[0].weight is tied
    assert ops.Linear(4, 4, bias=False).bias is None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_fused_bias_of_another_dtype(dtype):
    product, bias = ops.BasicLinear(8, 8, dtype=dtype), ops.Bias(8, dtype=torch.float16)
    model, x = fill(ops.Sequential(product, bias)), randn(5, 8).to(dtype)
    assert_equal(model(x), F.linear(x, product.weight, bias.bias.to(dtype)))


def test_settings_that_change_after_the_first_call():
    for build, extras in (mlp, ()), (experts, (SIZES, randn(14), SIZES)):
        want, model = fill(build()), fill(build())
        model(randn(14, 24), *extras)
        last, other = (getattr(m[-1], "basic_ops", m[-1:])[0] for m in (model, want))
        last.fuse_wgrad_accumulation = True
        for p in last.parameters():
            p.main_grad = torch.zeros_like(p)
        for each in want, model:
            train(each, None, *extras, steps=1)
        got = [p.main_grad for p in last.parameters()]
        torch.testing.assert_close(got, [p.grad for p in other.parameters()])


def test_experts_with_other_sizes_for_each_product():
    model, x, probs, others = fill(experts()), randn(14, 24), randn(14), SIZES.flip(0)
    h = model[1](model[0](x, SIZES), probs)
    assert_equal(model(x, SIZES, probs, others), model[2](h, others))


def test_quantize():
    x, g, linear = randn(14, 24, grad=True), randn(14, 24, seed=1), ops.Linear(24, 8)
    with quantized("mxfp8"):
        q = ops.Quantize(backward=True)(x)
        assert isinstance(q, te.MXFP8Tensor)
        assert_equal(linear(q), linear(x))
        rounded = ops.Quantize()(g).dequantize()
    assert_equal(torch.autograd.grad(q.dequantize(), x, g)[0], rounded)


def test_accumulating_into_main_grad():
    want, model = fill(mlp()), fill(mlp(accumulate_into_main_grad=True))
    for i in 1, 3:
        model[i].weight.main_grad = torch.zeros_like(model[i].weight)
    for each in want, model:
        train(each, ALL["current"], steps=1)
    assert_equal([model[i].weight.main_grad for i in (1, 3)], [want[i].weight.grad for i in (1, 3)])


@pytest.mark.parametrize("how", ["to_empty", "first call"])
def test_ops_built_on_the_meta_device(how):
    with torch.device("meta"):
        model = mlp() + [ops.RMSNorm(24, zero_centered_gamma=True), ops.GroupedLinear(3, 24, 8)]  # noqa: RUF005
        assert model(torch.empty(14, 24), [5, 0, 9]).shape == (14, 8)
    if how == "to_empty":
        model.to_empty(device=DEVICE)
        for op in [*model, *model]:
            getattr(op, "reset_parameters", int)()
    model(randn(14, 24), SIZES).square().sum().backward()
    for name, p in model.named_parameters():
        assert p.grad.isfinite().all()
        if p.dim() == 1:
            assert (p == float(name == "0.weight")).all()
        else:
            assert 0 < p.abs().max() <= p.shape[1] ** -0.5
    for key, state in model.state_dict().items():
        if key.endswith("_extra_state"):
            assert (state[:, 0] == 1).all()
            assert not state[:, 1:].any()


def test_ops_on_the_meta_device_keep_what_is_loaded():
    model, x = mlp(device="meta"), randn(14, 24, grad=True)
    for reentrant in False, True:
        with pytest.raises(RuntimeError, match=r"call reset_parameters\(\) first"):
            checkpoint(model, x, use_reentrant=reentrant)
    model.load_state_dict((saved := fill(mlp())).state_dict())
    assert_equal(model(x), saved(x))


def on_two_ranks():
    rank, x = dist.get_rank(), randn(14, 24)
    whole = fill(mlp())
    for sequence in False, True:
        column = ops.Linear(24, 64, tensor_parallel_mode="column", sequence_parallel=sequence)
        row = ops.Linear(32, 24, tensor_parallel_mode="row", sequence_parallel=sequence)
        part = copy.deepcopy(ops.Sequential(column, ops.SwiGLU(), row))
        assert "\n" not in part.explain()
        gated = lambda t: t.unflatten(0, (2, 2, 16))[:, rank].flatten(0, 1)  # noqa: E731
        rows = (lambda t: t.chunk(2)[rank]) if sequence else (lambda t: t)
        cuts = rows, rows, gated, gated, lambda t: t.chunk(2, 1)[rank], lambda t: t
        for p, given, cut in zip(part.parameters(), whole[1:].parameters(), cuts[2:], strict=True):
            p.data.copy_(cut(given))
        want = [cut(t) for cut, t in zip(cuts, step(whole[1:], "current", x, x), strict=True)]
        torch.testing.assert_close(step(part, "current", rows(x), rows(x)), want)

    own = (x[:4] * (rank + 1)).requires_grad_()
    y = ops.Sequential(ops.AllGather(), ops.ReduceScatter(), ops.AllReduce())(own)
    torch.testing.assert_close([y, *torch.autograd.grad(y, own, x[4:8])], [6 * x[:4], 2 * x[4:8]])

    want, mesh = train(fill(mlp()), ALL["delayed"]), init_device_mesh("cpu", (2,))
    for opted in False, True:
        model = fully_shard(fill(mlp()), mesh=mesh)
        if opted:
            te.distributed.enable_quantized_all_gather(model, ALL["delayed"])
        got = train(model, ALL["delayed"])
        assert_equal([t.full_tensor() if hasattr(t, "full_tensor") else t for t in got], want)


def test_tensor_parallelism_collectives_and_fsdp():
    run(2, on_two_ranks)
