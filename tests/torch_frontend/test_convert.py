"""`convert` on stock PyTorch models: what it keeps and leaves, and the recipe that it binds."""

import copy
import functools
import io
import re

import pytest
import torch
from functorch.compile import aot_function, nop
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.utils import parametrizations, parametrize
from torch.utils.checkpoint import checkpoint

import narrowcast.torch as te
from narrowcast.recipe import DelayedScaling
from narrowcast.torch import _delayed
from support import STEADY, every_recipe, limits
from torch_support import DEVICE, assert_equal, error, history, linear, quantized, randn

DELAYED = DelayedScaling(margin=1, amax_history_len=3)
both_modes = pytest.mark.parametrize("reentrant", [False, True])


def convert(model, recipe="current", skip=(), **options):
    return te.convert(model, STEADY.get(recipe, recipe), skip, emulate=True, **options)


def report_of(model, **options):
    reports = []
    convert(model, report=reports.append, **options)
    return reports[0]


class Net(nn.Module):
    """It calls one block twice. With a `wrap`, that call is a checkpoint."""

    def __init__(self, layer=nn.Linear, wrap=None):
        super().__init__()
        self.block = nn.Sequential(layer(32, 48), nn.Tanh(), layer(48, 32))
        self.head, self.wrap = layer(32, 32, bias=False), wrap
        self.to(DEVICE)
        for i, parameter in enumerate(self.parameters()):
            parameter.data = randn(*parameter.shape, seed=i) / 6

    def forward(self, x):
        x = self.block(x)
        return self.head(self.wrap(self.block, x) if self.wrap else self.block(x))


def train(model, forward=None, steps=2):
    """Two microbatches in flight: every output and gradient, and the state after each pass."""
    seen = []
    for i in range(steps):
        xs = [randn(20, 32, seed=i).mul(size + i).requires_grad_() for size in (3, 1)]
        ys = [(model if forward is None else forward)(x) for x in xs]
        for x, y in zip(xs[::-1], ys[::-1], strict=True):
            model.zero_grad()
            y.square().sum().backward()
            seen += [y.detach(), x.grad, *(p.grad for p in model.parameters())]
            seen += [v.clone() for v in model.state_dict().values() if v.shape[-1] > 48]
    return seen


@functools.cache
def native(recipe):
    """The same training by narrowcast's own layers, inside `autocast`."""
    model = Net(te.Linear)
    seen = train(model, quantized(recipe)(model))
    return seen if recipe in ("delayed", DELAYED) else [v for v in seen if v.shape[-1] <= 48]


def saving(reentrant):
    return functools.partial(checkpoint, use_reentrant=reentrant)


@every_recipe
def test_equals_native_layers_in_autocast(name):
    assert_equal(train(convert(Net(), name)), native(name))


def test_keeps_objects_keys_ties_hooks_and_flags():
    shared, embedding = nn.Linear(32, 32), nn.Embedding(50, 32)
    model = nn.Sequential(
        embedding,
        nn.LayerNorm(32, elementwise_affine=False),
        shared,
        nn.LayerNorm(32, bias=False),
        nn.Linear(32, 32).requires_grad_(False).eval(),
        shared,
        nn.Linear(32, 50, bias=False),
    ).to(DEVICE)
    model[6].weight = embedding.weight
    calls, tokens = [], torch.arange(40, device=DEVICE)
    handle = shared.register_forward_hook(lambda *_: calls.append(1))
    before, stock = [*model.modules(), *model.parameters()], copy.deepcopy(model)

    assert convert(model) is model
    assert list(map(id, before)) == list(map(id, [*model.modules(), *model.parameters()]))
    assert list(model.state_dict()) == list(stock.state_dict())
    assert model[6].weight is embedding.weight
    assert model[6].bias is None
    assert not model[4].training
    got = model(tokens)
    assert len(calls) == 2
    handle.remove()
    want = stock(tokens)
    assert 0 < error(got, want) < 0.1
    with te.autocast(enabled=False):
        assert_equal(model(tokens), want)
    assert len(calls) == 4

    got.square().sum().backward()
    want.square().sum().backward()
    assert model[4].weight.grad is None
    assert error(embedding.weight.grad, stock[0].weight.grad) < limits("current")[1]


@pytest.mark.parametrize(
    ("skip", "left"),
    [
        ("head", ["head"]),
        (["block"], ["block.0", "block.2"]),
        (("2", "h*d"), ["block.2", "head"]),
        ("block.[01]", ["block.0"]),
        (re.compile(r"\d$"), ["block.0", "block.2"]),
        (re.compile("he").match, ["head"]),
        (lambda name: name.endswith("0"), ["block.0"]),
        ([lambda name, layer: layer.in_features == 48, "head"], ["block.2", "head"]),
    ],
)
def test_skip(skip, left):
    model = Net()
    assert report_of(model, skip=skip).left == dict.fromkeys(left, "matched by skip")
    assert [name for name, layer in model.named_modules() if type(layer) is nn.Linear] == left


def test_skip_prefers_the_root_and_knows_every_name_of_a_shared_layer():
    shared = nn.Linear(4, 4)
    model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), shared), shared)
    assert report_of(model, skip=["0", "2"]).converted == ["1.0"]


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"skip": "haed"}, ValueError, "matches no module; did you mean 'head'"),
        ({"skip": re.compile("block$")}, ValueError, "matches no linear layer"),
        ({"skip": ".*head"}, ValueError, "re.compile for a regular expression"),
        ({"skip": lambda module, fqn: fqn == "head"}, TypeError, "the name first"),
        ({"skip": [3]}, TypeError, "name patterns.*got 3"),
        ({"skip": nn.Linear}, TypeError, "name patterns"),
        ({"skip": lambda: True}, TypeError, r"\(name, layer\)"),
        ({"skip": lambda name: 1 / (name != "head") == 0}, ZeroDivisionError, "by zero"),
        ({"recipe": DelayedScaling}, TypeError, "must be an instance"),
        ({"report": "yes"}, TypeError, "report must be"),
    ],
)
def test_a_failure_changes_nothing(options, kind, message):
    model = Net()
    with pytest.raises(kind, match=message):
        convert(model, **options)
    assert repr(model) == repr(Net())
    assert_equal(model(randn(3, 32)), Net()(randn(3, 32)))


def test_nothing_to_convert():
    with pytest.raises(TypeError, match="got dict"):
        convert({})
    with pytest.warns(UserWarning, match="no linear layer in Tanh"):
        convert(nn.Tanh())


class Labelled(nn.Linear):
    label = "mine"


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_leaves_what_it_would_change_and_says_why(capsys):
    layers = {
        "labelled": Labelled(32, 32),
        "doubled": Doubled(32, 32),
        "patched": nn.Linear(32, 32),
        "lazy": nn.LazyLinear(32),
        "wide": nn.Linear(32, 32, dtype=torch.float64),
        "attention": nn.MultiheadAttention(32, 2),
        "stack": nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)),
    }
    layers["patched"].forward = torch.sin
    convert(nn.ModuleDict(layers), report=True)
    assert capsys.readouterr().out.splitlines() == [
        "3 of 8 linear layers use Float8CurrentScaling",
        "  converted labelled",
        "  converted stack.* (2)",
        "  left      doubled: Doubled has its own forward",
        "  left      patched: its forward has been replaced",
        "  left      lazy: it is lazy; run the model once first",
        "  left      wide: its weight is torch.float64",
        "  left      attention.out_proj: nn.MultiheadAttention reads its weight without calling it",
    ]
    assert copy.deepcopy(layers["labelled"]).label == "mine"
    assert type(type(layers["labelled"])(4, 4)) is Labelled


def test_jagged_input():
    layer, x = convert(Net().head), randn(7, 32)
    nested = torch.nested.nested_tensor([x[:2], x[2:]], layout=torch.jagged)
    assert_equal((nested + layer(nested)).values(), x + layer(x))


def test_the_encoders_fast_path_does_not_bypass_the_layers():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True, device=DEVICE)
    model, x = nn.TransformerEncoder(layer, 2), randn(2, 6, 32)
    padding = torch.arange(6, device=DEVICE) >= torch.tensor([[6], [4]], device=DEVICE)
    stock = model(x, src_key_padding_mask=padding)
    want = convert(model, "mxfp4")(x, src_key_padding_mask=padding)
    with torch.no_grad():
        got = model.eval()(x, src_key_padding_mask=padding)
    assert error(got, want) < 1e-3 < error(got, stock)


@pytest.mark.parametrize("first", [True, False], ids=["before", "after"])
def test_parametrizations(first):
    layer, plain, x = Net().head, Net().head, randn(7, 32)
    steps = parametrizations.weight_norm, convert, convert
    for apply in steps if first else steps[::-1]:
        apply(layer)
    layer.parametrizations.weight.original0.data *= 2
    plain.weight.data = layer.weight.detach()
    want = convert(plain)(x)
    assert_equal(copy.deepcopy(layer)(x), want)
    layer(x).sum().backward()
    assert all(parameter.grad.any() for parameter in layer.parameters())
    parametrize.remove_parametrizations(layer, "weight")
    assert_equal(layer(x), want)


def test_converting_again_replaces_the_recipe_and_skip():
    model = convert(convert(Net(), "delayed", "block.0"), "row", "head")
    once = convert(Net(), "row", "head")
    assert repr(model) == repr(once)
    assert_equal(train(model), train(once))
    assert not list(convert(model, skip="*").buffers())
    assert not model._forward_pre_hooks
    assert_equal(train(model), train(Net()))


def test_a_part_may_have_its_own_recipe():
    model, twin = convert(Net(), DELAYED), Net(te.Linear)
    convert(model.head, "delayed")
    blocks = quantized(DELAYED)(lambda x: twin.block(twin.block(x)))
    want = train(twin, lambda x: quantized("delayed")(twin.head)(blocks(x)))
    assert_equal(train(model), want)


def test_native_layers_are_bound_too():
    model, x = nn.Sequential(linear(32, 32), linear(32, 32, seed=1)), randn(7, 32)
    want = model[1](quantized("block")(model[0])(x))
    convert(model, "block", skip="1")
    assert_equal(model(x), want)
    assert_equal(model[1](model[0](x)), want)


@pytest.mark.parametrize("skip", [(), "layernorm_mlp"])
def test_a_transformer_layer_fuses_its_residual_unless_the_mlp_is_skipped(skip, monkeypatch):
    model, x, calls = te.TransformerLayer(32, 48, 2, device=DEVICE).eval(), randn(5, 2, 32), []
    mlp, fused = model.layernorm_mlp, te.LayerNormMLP._with_residual
    monkeypatch.setattr(type(mlp), "_with_residual", lambda *a: calls.append(1) or fused(*a))
    got = convert(model, skip=skip)(x)
    assert len(calls) == (not skip)
    mlp.forward = te.autocast(not skip, recipe=STEADY["current"], emulate=True)(mlp.forward)
    torch.testing.assert_close(got, quantized("current")(model)(x))


def test_copies_train_alike_and_apart():
    model, file = convert(Net(), DELAYED), io.BytesIO()
    train(model)
    torch.save(model, file)
    file.seek(0)
    loaded = convert(Net(), DELAYED)
    loaded.load_state_dict(model.state_dict())
    copies = copy.deepcopy(model), torch.load(file, weights_only=False), loaded
    results = [train(each) for each in copies]
    assert_equal(results, [train(model)] * 3)


def test_only_delayed_scaling_adds_keys():
    stock, model = Net().state_dict(), convert(Net())
    added = {"block.0._extra_state", "block.2._extra_state", "head._extra_state"}
    assert convert(Net(), "delayed").state_dict().keys() - stock.keys() == added
    convert(Net(), "delayed").load_state_dict(stock)
    assert_equal(train(model, quantized("delayed")(model))[-3:], native("delayed")[-3:])
    assert model.state_dict().keys() - stock.keys() == added
    convert(Net()).load_state_dict(model.state_dict())


def test_on_the_meta_device():
    model = convert(Net().to("meta"), DELAYED).to_empty(device=DEVICE)
    model.load_state_dict(Net().state_dict())
    assert_equal(train(model), native(DELAYED))


def test_one_update_for_each_outermost_call(monkeypatch):
    launches, update = [], _delayed._update
    monkeypatch.setattr(_delayed, "_update", lambda *op: launches.append(op) or update(*op))
    model, x = convert(Net(), "delayed"), randn(7, 32)
    for count, part in enumerate([model, model.block, model.block[0], model.block[0].forward], 1):
        part(x)
        assert len(history(model.block[0], 1)) == len(launches) == count
    with torch.no_grad():
        model(x)
    assert len(launches) == 4


@pytest.mark.parametrize("kind", [RuntimeError, KeyboardInterrupt])
def test_an_interrupted_call_leaves_no_recipe_in_force(kind):
    def fail(*_):
        raise kind

    model = convert(Net(), DELAYED)
    with model.head.register_forward_pre_hook(fail), pytest.raises(kind):
        model(100 * randn(7, 32))
    assert not te.fp8.FP8GlobalStateManager.is_fp8_enabled()
    assert_equal(train(model), native(DELAYED))


@both_modes
def test_checkpoints_inside_and_around(reentrant):
    inside, around = convert(Net(wrap=saving(reentrant)), DELAYED), convert(Net(), DELAYED)
    assert_equal(train(inside), native(DELAYED))
    assert_equal(train(around, functools.partial(saving(reentrant), around)), native(DELAYED))


@both_modes
def test_autocast_overrides_the_binding_in_replays_too(reentrant):
    model = convert(Net(), "mxfp4")
    forward = functools.partial(saving(reentrant), model)
    assert_equal(train(model, te.autocast(enabled=False)(forward)), train(Net()))
    assert_equal(train(model, quantized("row")(forward)), native("row"))


def whole(model, backend):
    return torch.compile(model, fullgraph=True, backend=backend)


def checkpoint_inside(model, backend):
    return whole(lambda x: saving(False)(model, x), backend)


def checkpoint_around(model, backend):
    return functools.partial(saving(True), whole(model, backend))


def one_layer(model, backend):
    model[0].compile(fullgraph=True, backend=backend)
    return model


def graph_break(model, backend):
    model[1].register_forward_hook(lambda *_: torch._dynamo.graph_break())
    return torch.compile(model, backend=backend)


@pytest.mark.parametrize(
    ("form", "recipe", "backend"),
    [
        (whole, DELAYED, "inductor"),
        (checkpoint_inside, "current", "aot_eager"),
        (checkpoint_around, DELAYED, "aot_eager"),
        (one_layer, DELAYED, "eager"),
        (graph_break, DELAYED, "eager"),
    ],
)
def test_compiled_equals_eager(form, recipe, backend):
    torch.compiler.reset()
    model, twin = (convert(nn.Sequential(Net().head, nn.Identity()), recipe) for _ in range(2))
    counter = CompileCounterWithBackend(backend)
    forward = form(model, counter)
    assert_equal(train(model, forward), train(twin))
    assert counter.frame_count == (2 if form is checkpoint_around else 1)  # With and without grad.
    if form is checkpoint_around:
        assert_equal(*(train(m, te.autocast(False)(f)) for m, f in [(model, forward), (twin,) * 2]))


def test_one_graph_gives_each_model_its_own_rule():
    def pair():
        return nn.Sequential(convert(Net().head, DELAYED), convert(Net().head, "delayed"))

    torch.compiler.reset()
    model = pair()
    assert_equal(train(model, whole(model, "aot_eager")), train(pair()))


def test_a_graph_without_a_recipe_cannot_train_delayed_scales():
    layer = linear(32, 32)
    tensors = dict(layer.named_parameters(), _scaling=layer._scaling)
    graph = aot_function(lambda own, x: torch.func.functional_call(layer, own, x), nop)
    with quantized("delayed"):
        graph(tensors, randn(7, 32))
    with pytest.raises(RuntimeError, match="must also run inside autocast"):
        graph(tensors, randn(7, 32)).sum().backward()


class LoRA(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(32, 32).requires_grad_(False)
        self.a, self.b = nn.Linear(32, 4, bias=False), nn.Linear(4, 32, bias=False)
        nn.init.zeros_(self.b.weight)

    def forward(self, x):
        return self.base(x) + self.b(self.a(x))


@every_recipe
def test_lora_on_frozen_layers(name):
    torch.manual_seed(0)
    model = convert(nn.Sequential(LoRA(), LoRA()).to(DEVICE), name)
    bases = [copy.deepcopy(list(layer.base.parameters())) for layer in model]
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.02), []
    for _ in range(5):
        optimizer.zero_grad()
        losses.append((model(randn(16, 32)) - randn(16, 32, seed=1)).square().sum())
        losses[-1].backward()
        assert all(layer.b.weight.grad.any() for layer in model)
        optimizer.step()
    assert losses[-1] < 0.95 * losses[0]
    assert_equal([list(layer.base.parameters()) for layer in model], bases)
