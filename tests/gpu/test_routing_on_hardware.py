"""What only a real GPU can show of routing: no wait, a graph's replay, and the same bits."""

import pytest

from narrowcast_backends import dispatch

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() or dispatch.current().interpreted, reason="needs a GPU"
)


@pytest.mark.parametrize(("experts", "k"), [(8, 2), (256, 8)])
def test_a_graph_follows_the_routing(experts, k):
    import narrowcast.torch as te

    x, g = torch.randn(2, 4099, 2064, dtype=torch.bfloat16, device="cuda")
    logits = torch.randn(len(x), experts, device="cuda")

    def step():
        leaves = x.detach().requires_grad_(), logits.detach().requires_grad_()
        probs, mask = te.router.fused_topk_with_score_function(leaves[1], k, True)
        rows, row_map = te.moe_permute(leaves[0], mask, k * len(x))
        y = te.moe_unpermute(rows, row_map, probs)
        return rows, mask, y, *torch.autograd.grad(y, leaves, g)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # A wait would raise.
        replayed = step()
    logits.normal_()
    graph.replay()
    assert all(map(torch.equal, replayed, step()))
    rows, mask, y, *_ = replayed
    assert torch.equal(rows, x[mask.T.nonzero()[:, 1]])
    total = logits.softmax(1).topk(k).values.sum(1, keepdim=True)
    torch.testing.assert_close(y, (x * total).bfloat16())
