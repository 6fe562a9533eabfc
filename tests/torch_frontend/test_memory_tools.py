"""Checkpoints, offload, postponed gradients and calibration: each gives the bits of a plain run."""

import copy
import functools
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import narrowcast.torch as te
import ranks
import torch_graph_model
from narrowcast.recipe import DelayedScaling
from narrowcast.torch import _capture
from support import RECIPES
from torch_parallel_support import context, pair
from torch_support import DEVICE, assert_equal, history, linear, mlp, quantized, randn, scales


def in_flight(model, name, call, after=lambda: None, count=2):
    """Two steps, each with several microbatches in flight."""
    torch.manual_seed(3)
    seen = []
    for step in range(2):
        xs, ys = [randn(32, 64, seed=4 * step + i, grad=True) for i in range(count)], []
        for x in xs:
            with context(RECIPES.get(name)):
                ys.append(call(model, x))
        for y in ys:
            y.square().sum().backward()
        after()
        seen += *ys, *(x.grad for x in xs)
    gradients = [getattr(p, "main_grad", p.grad) for p in model.parameters()]
    return seen, gradients, model.state_dict()


class Streams:
    """Another library's tracker."""

    def __init__(self):
        self.states = {"own": torch.Generator().manual_seed(1).get_state()}

    def get_states(self):
        return self.states

    def set_states(self, states):
        self.states = states

    def draw(self, x):
        generator = torch.Generator().set_state(self.states["own"])
        noise = torch.rand(x.shape, generator=generator)
        self.states["own"] = generator.get_state()
        return noise.to(x.device)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("name", ["delayed", "nvfp4"])
def test_checkpoint_with_microbatches_in_flight(name, reentrant):
    results = []
    for wrap in False, True:
        streams = Streams()

        def block(model, x, *, streams=streams, extra):
            y = torch.nn.functional.dropout(model(x * streams.draw(x)), 0.5)
            return {"y": y * extra["gain"], "label": "text"}

        options = {"use_reentrant": reentrant, "get_rng_state_tracker": lambda s=streams: s}
        run = functools.partial(te.checkpoint, block, **options) if wrap else block
        call = lambda model, x, run=run: run(model, x, extra={"gain": x.tanh()})["y"]  # noqa: E731
        results.append((in_flight(mlp(64), name, call), streams.states))
    assert_equal(*results)


def test_a_checkpoint_of_plain_data_still_trains_and_compiles():
    model, x = mlp(), randn(8, 32)
    want = torch.autograd.grad(model(x).sum(), model[0].weight)[0]
    compiled = torch.compile(lambda x: te.checkpoint(model, x), backend="aot_eager", fullgraph=True)
    for call in functools.partial(te.checkpoint, model), compiled:
        model.zero_grad()
        call(x).sum().backward()
        assert_equal(model[0].weight.grad, want)
    assert not te.checkpoint(model.requires_grad_(False), x).requires_grad


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_fills_the_callers_containers_once(reentrant):
    def block(x, notes):
        notes.append(x.detach().sum())
        return x.sin() * len(notes)

    x, notes = randn(4, grad=True), []
    first = te.checkpoint(block, x, notes, use_reentrant=reentrant)
    (first + te.checkpoint(block, x, notes, use_reentrant=reentrant)).sum().backward()
    assert len(notes) == 2
    torch.testing.assert_close(x.grad, 3 * x.cos())


def stack():
    torch.manual_seed(0)
    return torch.nn.ModuleList(te.TransformerLayer(64, 128, 2) for _ in range(3))


def through(layers, x, context, sync):
    x = x.view(16, 2, 64)
    for layer in layers:
        with context:
            x = layer(x)
        x = sync(x)
    return x


@pytest.mark.parametrize("name", [None, "delayed", "mxfp8"])
def test_offload_changes_no_bit(name):
    results = []
    for enabled in False, True:
        context, sync = te.get_cpu_offload_context(enabled, 2, 3)
        call = functools.partial(through, context=context, sync=sync)
        results.append(in_flight(stack(), name, call))
    assert_equal(*results)


class Saves(torch.autograd.Function):
    """Saves two views of a tensor of its own, and notes when that is freed."""

    @staticmethod
    def forward(ctx, x, notes, marked=False):
        own = torch.cat([x, 2 * x], 1)
        notes.append(weakref.ref(own.untyped_storage()))
        ctx.save_for_backward(own[:, :64], own[:, 64:].T)
        if marked:
            te.mark_not_offload(own)
        return x.square()

    @staticmethod
    def backward(ctx, g):
        first, second = ctx.saved_tensors
        assert first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
        return g * second.T, None, None


def test_what_leaves_the_device_and_when():
    x, notes, alive = randn(32, 64, grad=True), [], []
    (context, sync), y = te.get_cpu_offload_context(True, 3, 5), x
    for i in range(5):
        with context:
            y = Saves.apply(y.tanh().clone(), notes, i == 1)
        y = sync(y)
        alive.append([j for j, note in enumerate(notes) if note() is not None])
    assert alive == [[0], [0, 1], [1, 2], [1, 2, 3], [1, 3, 4]]
    want = functools.reduce(lambda y, _: y.tanh().square(), range(5), x)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x) for each in (y, want)))

    context, sync, control = te.get_cpu_offload_context(True, None, 1, manual_synchronization=True)
    with context:
        y = Saves.apply(x, notes)
    with pytest.raises(RuntimeError, match=r"call start_offload_layer\(0\)"):
        control.release_activation_forward_gpu_memory(0)
    control.start_offload_layer(0)
    assert notes[-1]() is not None
    control.release_activation_forward_gpu_memory(0)
    assert notes[-1]() is None
    control.start_reload_layer(0)
    assert_equal(torch.autograd.grad(sync(y).sum(), x)[0], 2 * x)
    with pytest.raises(ValueError, match="there is no layer 1"):
        control.start_reload_layer(1)
    with context:
        y = x.exp()
    y.add_(1)
    with pytest.raises(RuntimeError, match="changed in place"):
        y.sum().backward()
    with pytest.raises(ValueError, match="num_layers must be an integer from 0 to 2; got 3"):
        te.get_cpu_offload_context(True, 3, 3)


def test_offload_leaves_a_slice_of_a_data_set_and_freed_memory_alone():
    context, _, control = te.get_cpu_offload_context(True, None, 1, manual_synchronization=True)
    data, gain = randn(16, 32, 64), randn(64, grad=True)
    with context:
        y = data[3] * gain
    control.start_offload_layer(0), control.release_activation_forward_gpu_memory(0)
    assert y.grad_fn._saved_self.data_ptr() == data[3].data_ptr()
    for early in True, False:  # As FSDP does to a view of a parameter.
        weight = data[0].clone()
        with context:
            y = weight * gain
        weight.untyped_storage().resize_(0 if early else weight.nbytes)
        control.start_offload_layer(0)
        weight.untyped_storage().resize_(0)
        control.release_activation_forward_gpu_memory(0)
        weight.untyped_storage().resize_(weight.nbytes)
        weight.data.fill_(1)
        assert torch.autograd.grad(y.sum(), gain)[0].eq(32).all()


@pytest.mark.parametrize("reentrant", [True, False])
def test_offload_inside_a_checkpoint_and_in_a_copy(reentrant):
    x = y = randn(32, 64, grad=True)
    context, sync = te.get_cpu_offload_context(True, 1, 3)

    def block(x):
        with context:
            x = x.sin()
        return sync(x)

    for _ in range(3):
        y = te.checkpoint(block, y, use_reentrant=reentrant)
    y.sum().backward()
    assert_equal(x.grad, torch.autograd.grad(x.sin().sin().sin().sum(), x)[0])
    y = block(x)
    assert not copy.deepcopy(context)._layers


LAYERS = {
    "parts": functools.partial(te.LayerNormLinear, 64, 48, parameters_split=("a", "b")),
    "linear": functools.partial(te.Linear, 64, 48),
    "mlp": functools.partial(te.LayerNormMLP, 64, 48, activation="swiglu"),
    "grouped": functools.partial(te.GroupedLinear, 2, 64, 48),
}


@pytest.mark.parametrize(
    ("kind", "name", "fused"),
    [
        ("parts", "nvfp4", False),
        ("linear", None, False),
        pytest.param("mlp", "delayed", True, marks=pytest.mark.backend),
        ("mlp", None, False),
        ("grouped", "delayed", False),
        ("grouped", "block", True),
    ],
)
def test_postponed_weight_gradients(kind, name, fused):
    results = []
    for delay in False, True:
        torch.manual_seed(0)
        layer = LAYERS[kind](delay_wgrad_compute=delay, fuse_wgrad_accumulation=fused)
        weights = [p for p in layer.parameters() if p.dim() == 2]
        for weight in weights if fused else ():
            weight.main_grad = torch.zeros_like(weight)

        def finish(layer=layer, delay=delay):
            if delay:
                with pytest.raises(RuntimeError, match="still owes"):
                    torch.optim.SGD(layer.parameters()).step()
            layer.backward_dw(), layer.backward_dw()

        call = lambda f, x: f(x, [20, 12]) if kind == "grouped" else f(x)  # noqa: E731
        results.append(in_flight(layer, name, call, finish))
    assert_equal(*results)


@pytest.mark.parametrize("kind", ["linear", "mlp", "grouped"])
def test_a_computed_weight_gets_its_gradient_in_backward(kind):
    results = []
    for delay in False, True:
        torch.manual_seed(0)
        layer = LAYERS[kind](delay_wgrad_compute=delay)
        name = {"linear": "weight", "mlp": "fc2_weight", "grouped": "weight1"}[kind]
        torch.nn.utils.parametrizations.weight_norm(layer, name)
        call = lambda f, x: f(x, [20, 12]) if kind == "grouped" else f(x)  # noqa: E731
        results.append(in_flight(layer, "current", call, layer.backward_dw))
    assert_equal(*results)


def test_each_backward_dw_serves_the_oldest_backward_pass():
    layer, x = linear(32, 32, delay_wgrad_compute=True, bias=False), randn(8, 32)
    plain = linear(32, 32, bias=False)
    want = torch.autograd.grad(plain(plain(x)).sum(), plain.weight)[0]
    layer(layer(x)).sum().backward()
    torch.compile(layer, backend="eager")(x).sum().backward()
    assert layer.weight.grad is None
    assert copy.deepcopy(layer).backward_dw() is None
    layer.backward_dw()
    assert_equal(layer.weight.grad, want)
    layer.backward_dw()
    torch.testing.assert_close(layer.weight.grad, want + x.sum(0))
    layer(x).sum().backward()
    x.zero_()
    with pytest.raises(RuntimeError, match="changed in place before backward_dw"):
        layer.backward_dw()


def test_calibration_fits_the_scales_in_high_precision():
    layers = linear(32, 32), te.LayerNormMLP(32, 48, activation="relu"), te.GroupedMLP(2, 32, 8)
    stock = te.convert(torch.nn.Sequential(torch.nn.Linear(32, 32, device=DEVICE)), emulate=True)
    x, exempt = 1000 * randn(16, 32), linear(32, 32)

    def run():
        return [layers[0](x), layers[1](x), layers[2](x, [9, 7]), stock(x)]

    with torch.no_grad():
        with te.autocast(enabled=False):
            want = run()
        with te.autocast(enabled=False, calibrating=True, recipe=DelayedScaling(), emulate=True):
            assert_equal(run(), want)
            with te.autocast(enabled=False):
                exempt(x)
        inner = torch.relu(torch.layer_norm(x, [32]) @ layers[1].fc1_weight.T)
        gate, up = (x[9:] @ layers[2].fc1_weight1.T).chunk(2, 1)
        for layer, row, values in (
            (layers[0], 0, x),
            (layers[0], 1, layers[0].weight),
            (layers[1], 3, inner),
            (layers[2], 9, torch.nn.functional.silu(gate) * up),
        ):
            assert history(layer, row) == pytest.approx([values.abs().max().item()], rel=1e-5)
        assert stock[0]._scaling[0, -1] == x.abs().max()
        assert scales(exempt) == [1, 1, 1]
        with te.autocast(calibrating=True, recipe=DelayedScaling(), emulate=True):
            y = layers[0](x)
    assert (y - want[0]).norm() < 0.06 * want[0].norm()  # With a scale of 1 it would saturate.
    assert len(history(layers[0], 0)) == 2


def on_two_ranks():
    x, sizes = randn(9, 3, 32, grad=True), []
    for reentrant in True, False:
        options = {"distribute_saved_activations": True, "use_reentrant": reentrant}
        results = []
        for call in lambda f, x: f(x), functools.partial(te.checkpoint, **options):
            model, given = mlp(), x.sin()[:, :, :]
            alive = weakref.ref(given.untyped_storage())
            with quantized("current"):
                y = call(model, given)
            del given
            sizes.append(alive() is None)
            y.square().sum().backward()
            results.append([x.grad, model[0].weight.grad])
            x.grad = None
        assert_equal(*results)
    assert sizes[1::2] == [True, True]

    split = {"set_parallel_mode": True, "sequence_parallel": True}
    layers = [
        pair(te.LayerNormMLP, 32, 64, parallel=split | {"delay_wgrad_compute": d})[1]
        for d in (False, True)
    ]
    for layer in layers:
        with quantized("current"):
            y = layer(randn(16, 32, seed=dist.get_rank()))
        y.square().sum().backward()
        layer.backward_dw()
    assert_equal(*([p.grad for p in layer.parameters()] for layer in layers))
    with pytest.raises(ValueError, match="DDP reduces gradients during backward"):
        DistributedDataParallel(linear(delay_wgrad_compute=True))(randn(4, 24))
    model = torch.nn.Sequential(linear(delay_wgrad_compute=True))
    model.forward = functools.partial(te.checkpoint, model[0])
    with pytest.raises(ValueError, match="DDP reduces gradients during backward"):
        DistributedDataParallel(model)(randn(4, 24))

    # Graphed, with the autocast inside: each rank's amaxes still reach the other.
    _capture.Capturer = torch_graph_model.Capturer
    layer, x = linear(), torch.full((4, 24), 2.0 + 2 * dist.get_rank())
    model = torch.nn.Sequential(layer)
    model.forward = quantized("delayed")(layer)
    te.make_graphed_callables(model, (x,), 1)(x).sum().backward()
    assert scales(layer)[0] == 112
    with pytest.raises(ValueError, match="would skip DDP's reduction"):
        te.make_graphed_callables(DistributedDataParallel(linear()), (x,))

    del layers, layer, model
    layer = linear()
    with torch.no_grad(), te.autocast(False, calibrating=True):
        layer(torch.full((4, 24), 2.0 + 2 * dist.get_rank()))
    assert scales(layer)[0] == 112


def test_on_two_ranks():
    ranks.run(2, on_two_ranks)
