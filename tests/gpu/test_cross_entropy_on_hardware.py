"""The cross entropy at a real size: its memory, offsets past int32, and CUDA graphs."""

import pytest

from narrowcast_backends import dispatch

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(
    dispatch.current().backend is None or not torch.cuda.is_available(), reason="needs a GPU"
)


def step(x, target):
    from narrowcast.torch import parallel_cross_entropy

    loss = parallel_cross_entropy(x, target, 0.1)
    return loss, *torch.autograd.grad(loss.sum(), x)


def assert_like_stock(got, x, target):
    x = x.detach().requires_grad_()
    options = {"label_smoothing": 0.1, "reduction": "none"}
    loss = torch.nn.functional.cross_entropy(x.float(), target, **options)
    torch.testing.assert_close(got, (loss, *torch.autograd.grad(loss.sum(), x)))


@pytest.mark.parametrize("vocabulary", [128256, 128003])
def test_a_large_view_takes_only_the_memory_of_its_gradient(vocabulary):
    if torch.cuda.mem_get_info()[0] < 10 * 2**30:
        pytest.skip("needs 10 GiB")
    whole = torch.randn(8500, 2, 128256, dtype=torch.bfloat16, device="cuda")
    x = whole.transpose(0, 1)[..., :vocabulary].requires_grad_()
    target = torch.randint(vocabulary, x.shape[:2], device="cuda")
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    loss, dx = step(x, target)
    assert torch.cuda.max_memory_allocated() - before < 1.01 * x.nbytes
    assert_like_stock((loss[1, -64:], dx[1, -64:]), x[1, -64:], target[1, -64:])


def test_a_cuda_graph_follows_new_targets():
    x = torch.randn(64, 50257, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    target = torch.zeros(64, dtype=torch.int64, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        step(x, target)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = step(x, target)
    target.random_(50257)[::3] = -100
    graph.replay()
    assert_like_stock(got, x, target)
