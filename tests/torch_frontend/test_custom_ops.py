"""Users' own ops and fusions."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import narrowcast.torch as te
import torch_graph_model
from narrowcast.torch import ops
from narrowcast.torch.ops import _fusions
from support import STEADY
from torch_support import DEVICE, assert_equal, history, quantized, randn, step


@pytest.fixture(autouse=True)
def _no_fusions(monkeypatch):
    monkeypatch.setattr(_fusions, "REGISTERED", [])


class Scale(ops.BasicOperation):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.tensor(1.5, device=DEVICE))

    def op_forward(self, ctx, input_, shift=0, **unused):
        ctx.save_for_backward(kept := input_.clone())
        ctx.scale = self.scale.clone()
        self.watched = weakref.ref(kept), weakref.ref(ctx.scale)
        self.wanted = ctx.requires_grad
        return self.scale * input_ + shift

    def op_backward(self, ctx, grad_output):
        return ctx.scale * grad_output, [(ctx.saved_tensors[0] * grad_output).sum()]


class Axpy(ops.FusedOperation):
    def fuser_forward(self, basic_op_ctxs, input_, basic_op_extra_inputs, **unused):
        return self.basic_ops[0].scale * input_ + basic_op_extra_inputs[1][0], [(), ()]


class AddedGradient(ops.FusedOperation):
    """Of `AddExtraInput` and `ReLU`."""

    def fuser_backward(self, basic_op_ctxs, grad_output, **unused):
        g = grad_output * (basic_op_ctxs[1].saved_tensors[0] > 0)
        return g, [(), ()], [(g,), ()]


class LinearSiLU(ops.FusedOperation):
    def fuser_forward(self, basic_op_ctxs, input_, **unused):
        basic_op_ctxs[0].save_for_backward(input_, w := self.basic_ops[0].weight)
        basic_op_ctxs[1].save_for_backward(h := input_ @ w.T)
        return F.silu(h), [(), ()]

    def fuser_backward(self, basic_op_ctxs, grad_output, **unused):
        (x, w), (h,) = (ctx.saved_tensors for ctx in basic_op_ctxs)
        g = torch.ops.aten.silu_backward(grad_output, h)
        return g @ w, [(g.T @ x,), ()], [(), ()]


class InTurn(ops.FusedOperation):
    """Runs each op's own forward pass."""

    def fuser_forward(self, basic_op_ctxs, input_, **unused):
        for op, ctx in zip(self.basic_ops, basic_op_ctxs, strict=True):
            input_ = op.op_forward(ctx, input_)
        return input_, [()] * len(basic_op_ctxs)


def fusing(fused, *kinds):
    def fuse(given, *, recipe):
        for i in range(len(given)):
            if tuple(map(type, run := given[i : i + len(kinds)])) == kinds:
                return [*given[:i], fused(run), *given[i + len(kinds) :]]
        return given

    return fuse


def test_a_custom_op_and_what_it_saved():
    model, x = ops.Sequential(ops.GELU(), op := Scale()), randn(5, 8, grad=True)
    y = model(x)
    want = op.scale * F.gelu(x, approximate="tanh")
    for keep in True, False:
        assert all(kept() is not None for kept in op.watched)
        got = torch.autograd.grad(y, [x, op.scale], x, retain_graph=keep)
    torch.testing.assert_close(got, torch.autograd.grad(want, [x, op.scale], x))
    assert all(kept() is None for kept in op.watched)
    with pytest.raises(RuntimeError, match="a second time"):
        y.backward(x)
    with torch.no_grad():
        assert_equal(op(x, shift=2), 1.5 * x + 2)
    assert not op.wanted
    torch._dynamo.reset()
    assert_equal(torch.compile(model, backend="eager")(x), y)


def test_a_subclass_keeps_what_it_overrides():
    class Doubled(ops.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    class Shifted(ops.BasicLinear):
        def op_forward(self, ctx, input_, **unused):
            return super().op_forward(ctx, input_) + 1

    model, x = ops.Sequential(Doubled(8, 8), Shifted(8, 4), ops.Bias(4)), randn(5, 8)
    assert_equal(model(x), F.linear(2 * F.linear(x, model[0].weight), model[1].weight) + 1)


def test_built_in_ops_release_what_they_saved():
    class Held:
        def __init__(self, x):
            self.x = x.detach()
            alive.add(self)

    alive = weakref.WeakSet()
    model = ops.Sequential(
        ops.RMSNorm(8), ops.Linear(8, 8), ops.GLU(), ops.Linear(4, 8), ops.GELU()
    )
    with quantized("delayed"), torch.autograd.graph.saved_tensors_hooks(Held, lambda held: held.x):
        y = model(randn(5, 8))
    assert alive
    gc.disable()
    try:
        y.sum().backward()
        assert not alive
        gone = weakref.ref(model)
        del model
        assert gone() is None
    finally:
        gc.enable()


def test_fusions_that_overlap_in_the_two_passes():
    first = ops.BasicLinear(8, 8), ops.SiLU(), ops.Bias(8), ops.ConstantScale(2.0)
    model = ops.Sequential(*first, ops.AddExtraInput(), ops.ReLU(), ops.MakeExtraOutput())

    def results(forward=model):
        given = randn(5, 8, grad=True), randn(5, 8, seed=1, grad=True)
        outputs = forward(*given)
        return *outputs, *torch.autograd.grad(outputs, [*given, *model.parameters()], given)

    want = results()
    ops.register_backward_fusion(fusing(AddedGradient, ops.AddExtraInput, ops.ReLU))
    ops.register_forward_fusion(fusing(InTurn, ops.Bias, ops.ConstantScale))
    ops.register_forward_fusion(fusing(Axpy, ops.ConstantScale, ops.AddExtraInput), prepend=True)
    ops.register_forward_backward_fusion(fusing(LinearSiLU, ops.BasicLinear, ops.SiLU))
    assert model.explain().splitlines() == [
        "BasicLinear, SiLU: fused as LinearSiLU",
        "Bias",
        "ConstantScale, AddExtraInput, ReLU: forward as Axpy, ReLU; "
        "backward as ConstantScale, AddedGradient",
        "MakeExtraOutput",
    ]
    torch.testing.assert_close(results(), want)
    torch.testing.assert_close(results(lambda *x: checkpoint(model, *x, use_reentrant=False)), want)
    torch._dynamo.reset()
    torch.testing.assert_close(results(torch.compile(model, backend="eager")), want)
    untouched = ops.Sequential(ops.Linear(8, 8), ops.GELU())
    compiled = torch.compile(untouched, fullgraph=True, backend="eager")
    gc.freeze()  # As large trainers do. It hides objects from `gc.get_objects`.
    try:
        assert_equal(compiled(want[0].detach()), untouched(want[0].detach()))
    finally:
        gc.unfreeze()


@pytest.mark.parametrize("name", ["delayed", "block"])
def test_a_product_whose_passes_run_apart(name):
    def train():
        torch.manual_seed(0)
        model = ops.Sequential(ops.LayerNorm(24), ops.BasicLinear(24, 16))
        model[1].weight.register_hook(lambda g: 2 * g)
        with torch.autocast(DEVICE.type, torch.bfloat16):
            seen = [step(model, name, randn(7, 24, seed=i)) for i in range(2)]
        return seen, torch.tensor([history(model[1], row) for row in range(3)])

    want, recipes = train(), []
    ops.register_forward_fusion(lambda given, recipe: recipes.append(recipe) or [InTurn(given)])
    assert_equal(train(), want)
    assert recipes == [STEADY[name]]


def test_a_forward_fusion_cannot_leave_delayed_scales_behind():
    ops.register_forward_fusion(fusing(LinearSiLU, ops.BasicLinear, ops.SiLU))
    with pytest.raises(NotImplementedError, match="delayed scales never move"):
        step(ops.Sequential(ops.BasicLinear(8, 8), ops.SiLU()), "delayed", randn(5, 8))


def test_a_product_that_runs_again_cannot_be_graphed_with_delayed_scales(monkeypatch):
    if DEVICE.type == "cpu":
        monkeypatch.setattr("narrowcast.torch._capture.Capturer", torch_graph_model.Capturer)
    ops.register_forward_fusion(lambda given, recipe: [InTurn(given)])
    options = {"enabled": True, "recipe": STEADY["delayed"], "emulate": True}
    with pytest.raises(NotImplementedError, match="delayed scales that have moved"):
        te.make_graphed_callables(ops.Linear(8, 8), (randn(5, 8),), **options)


def apart(kind):
    """A subclass with a pass of its own runs the two passes apart, as in a user's fusion."""
    return type("Apart", (kind,), {"op_forward": lambda *a, **k: kind.op_forward(*a, **k)})


@pytest.mark.parametrize("how", ["postponed", "tied", "parametrized"])
def test_passes_that_run_apart_reach_every_weight(how):
    results = []
    for kind in ops.GroupedLinear, apart(ops.GroupedLinear):
        torch.manual_seed(0)
        op = kind(2, 8, 8, delay_wgrad_compute=how == "postponed")
        if how == "tied":
            op.weight1 = op.weight0
        if how == "parametrized":
            torch.nn.utils.parametrizations.weight_norm(op, "weight0")
        op(randn(5, 8), [2, 3]).square().sum().backward()
        op.backward_dw()
        results.append([p.grad for p in op.parameters()])
    assert_equal(*results)


def test_a_sum_that_broadcasts_the_input():
    class Both(ops.FusedOperation):
        def fuser_forward(self, basic_op_ctxs, input_, basic_op_extra_inputs, **unused):
            h = self.basic_ops[0].op_forward(basic_op_ctxs[0], input_)
            extras = basic_op_extra_inputs[1:]
            y, _ = self.basic_ops[1].fuser_forward(
                basic_op_ctxs[1:], h, basic_op_extra_inputs=extras
            )
            return y, [(), ()]

    ops.register_forward_fusion(lambda given, recipe: [Both(given)])
    x = randn(8, grad=True)
    ops.Sequential(ops.ReLU(), ops.AddExtraInput())(x, randn(3, 8)).sum().backward()
    assert_equal(x.grad, 3.0 * (x > 0))


def test_a_fusion_may_save_in_any_of_its_contexts():
    class Both(ops.FusedOperation):
        def fuser_forward(self, basic_op_ctxs, input_, **unused):
            basic_op_ctxs[0].save_for_backward(h := input_.relu(), None)
            return self.basic_ops[1].scale * h, [(), ()]

        def fuser_backward(self, basic_op_ctxs, grad_output, **unused):
            h, _ = basic_op_ctxs[0].saved_tensors
            return None, [(), ((h * grad_output).sum(),)], [(), ()]

    ops.register_forward_backward_fusion(lambda given, recipe: [Both(given)])
    ops.Sequential(ops.ReLU(), op := Scale())(x := randn(8)).sum().backward()
    assert_equal(op.scale.grad, x.relu().sum())


@pytest.mark.parametrize(
    "op", [apart(ops.Identity)(), apart(ops.MakeExtraOutput)(), ops.Quantize(False, True)]
)
def test_editing_an_output_leaves_the_input_alone(op):
    x = randn(4, 8, grad=True)
    with quantized("current"):
        outputs = op(h := x * 1)
    outputs = outputs if op.num_extra_outputs else (outputs,)
    for y in outputs:
        y.mul_(2)
    assert_equal([h, *outputs], [x, *[2 * x] * len(outputs)])


class Forgetful(ops.FusedOperation):
    def fuser_forward(self, basic_op_ctxs, input_, **unused):
        return input_, [(), ()]


@pytest.mark.parametrize(
    ("fusion", "message"),
    [
        (
            lambda given: given[:1],
            r"dropped ReLU: it was given \[GELU, ReLU\] and returned \[GELU\]",
        ),
        (lambda given: [*given, given[0]], "added GELU"),
        (lambda given: [InTurn([given[0], ops.ReLU()])], "dropped ReLU and added ReLU"),
        (lambda given: [InTurn(given[::-1])], "reordered the ops"),
        (lambda given: None, "must return a list of operations; got None"),
        (lambda given: [AddedGradient(given)], "a AddedGradient with no fuser_forward"),
        (lambda given: [Forgetful(given)], "ReLU's backward needs its input"),
        (lambda given: [Forgetful(given[:1]), given[1]], r"outputs for each of \[GELU\]"),
    ],
)
def test_a_faulty_fusion(fusion, message):
    ops.register_forward_fusion(lambda given, recipe: fusion(given))
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        ops.Sequential(ops.GELU(), ops.ReLU())(randn(2, 4, grad=True)).sum().backward()


@pytest.mark.parametrize(
    ("results", "message"),
    [
        (lambda g: g, r"must return \(grad_input, parameter_grads\)"),
        (lambda g: (g, ()), r"parameter gradients .* of lengths \[1\]; got \[0\]"),
        (lambda g: (g, g.sum()), "got no such sequences"),
    ],
)
def test_a_faulty_backward(results, message):
    (op := Scale()).op_backward = lambda ctx, g: results(g)
    with pytest.raises((ValueError, TypeError), match=message):
        op(randn(2, 4)).sum().backward()
