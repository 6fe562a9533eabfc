"""The optimizers, where only a real GPU can show it: graphs, waits, size and speed."""

import copy

import pytest

from narrowcast_backends import dispatch

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available()
    or dispatch.current().backend is None
    or dispatch.current().interpreted,
    reason="needs a GPU",
)


def build(name, **options):
    """A layer, whose weight is quantized under that recipe, if any; and its optimizer."""
    import narrowcast.torch as te
    from support import STEADY
    from torch_support import linear

    with te.quantized_model_init(bool(name), STEADY.get(name), emulate=True):
        layer = linear(256, 200, params_dtype=torch.bfloat16)
    return layer, te.optimizers.FusedAdam(layer.parameters(), master_weights=True, **options)


def fill(layer, source):
    """New gradients, at new addresses."""
    for p in layer.parameters():
        p.grad = source[: p.numel()].view(p.shape).clone()


@pytest.mark.parametrize("name", [None, "delayed", "current", "block"])
def test_a_replay_is_a_step(name):
    (layer, graphed), (twin, eager) = (build(name, capturable=True) for _ in range(2))
    source = torch.randn(256 * 200, dtype=torch.bfloat16, device="cuda")
    for each, optimizer in (layer, graphed), (twin, eager):
        fill(each, source)
        optimizer.step()
    saved = copy.deepcopy(eager.state_dict())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        fill(layer, source)
        graphed.step()
    for step, lr in enumerate((1e-2, 0.5, 1e-3)):
        source.normal_()
        for optimizer in graphed, eager:
            if step == 2:
                optimizer.load_state_dict(saved)
            optimizer.param_groups[0]["lr"].fill_(lr)
        graph.replay()
        fill(twin, source)
        eager.step()
    assert graphed.param_groups[0]["step"] == 2
    got, want = (
        (each.weight.detach().float(), optimizer.state_dict()["state"])
        for each, optimizer in ((layer, graphed), (twin, eager))
    )
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.parametrize(("capturable", "message"), [(False, "capturable"), (True, "one step")])
def test_a_capture_that_would_replay_wrongly_is_refused(capturable, message):
    layer, optimizer = build(None, capturable=capturable)
    source = torch.ones(256 * 200, dtype=torch.bfloat16, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        fill(layer, source)
        with pytest.raises(RuntimeError, match=message):
            optimizer.step()


def test_scaling_can_be_captured():
    from narrowcast.torch.optimizers import multi_tensor_scale

    flag, xs = torch.zeros(1, dtype=torch.int32, device="cuda"), [torch.ones(99, device="cuda")]
    multi_tensor_scale(0, flag, [xs, xs], 2.0)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        multi_tensor_scale(0, flag, [xs, xs], 2.0)
    graph.replay()
    graph.replay()
    assert xs[0].eq(8).all()


def test_a_scaled_step_does_not_synchronise():
    import narrowcast.torch as te

    with te.quantized_model_init(emulate=True):
        layer = te.Linear(256, 200)
    optimizer, scaler = te.optimizers.FusedAdam(layer.parameters()), torch.amp.GradScaler()
    source = torch.ones(256 * 200, device="cuda")
    try:
        for step, factor in enumerate((1, torch.inf, 1)):
            torch.cuda.set_sync_debug_mode("error" if step else "default")
            fill(layer, scaler.scale(source * factor))
            scaler.step(optimizer)
            scaler.update()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert optimizer.param_groups[0]["step"] == 2


def test_a_parameter_past_two_to_the_31_elements():
    from narrowcast.torch.optimizers import FusedSGD

    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GiB of free memory")
    p = torch.zeros(2**31 + 4096, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    p.grad = torch.ones_like(p)
    FusedSGD([p], 0.5).step()
    assert p[0] == p[2**31] == p[-1] == -0.5
