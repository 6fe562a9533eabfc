"""Experts on a GPU: nothing waits for the sizes, a CUDA graph follows the routing, NCCL."""

import copy

import pytest

from narrowcast_backends import dispatch

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(
    dispatch.current().backend is None or not torch.cuda.is_available(), reason="needs a GPU"
)


def step(layer, name, x):
    from torch_parallel_support import context

    with context(name):
        y, loss = layer(x)
    return [y, *torch.autograd.grad(y.float().square().sum() + loss, list(layer.parameters()))]


def moe(**options):
    import narrowcast.torch as te

    return te.MoE(256, 384, 16, 2, aux_loss_coeff=0.1, params_dtype=torch.bfloat16, **options)


@pytest.mark.parametrize("single", [False, True])
@pytest.mark.parametrize("name", [None, "current", "block"])
def test_a_graph_follows_the_routing(name, single):
    from torch_support import assert_equal, randn

    layer, x = moe(single_grouped_weight=single), randn(700, 256).bfloat16()
    with torch.cuda.stream(torch.cuda.Stream()):
        step(layer, name, x)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step(layer, name, x)
    for seed in 1, 2:
        x.copy_(randn(700, 256, seed=seed))
        graph.replay()
        assert_equal(results, step(layer, name, x))


@pytest.mark.parametrize("name", ["delayed", "row"])
def test_nothing_waits_and_inductor_takes_it_whole(name):
    from torch_support import error, randn

    eager, x = moe(), randn(700, 256).bfloat16()
    compiled = copy.deepcopy(eager)
    compiled.compile(fullgraph=True)
    for mode in "default", "error":
        torch.cuda.set_sync_debug_mode(mode)
        try:
            got, want = step(compiled, name, x), step(eager, name, x)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert max(map(error, got, want)) < 2**-6


def test_inductors_cuda_graphs_take_separate_weights():
    from torch_support import error, randn

    eager = moe()
    compiled = copy.deepcopy(eager)
    compiled.compile(fullgraph=True, mode="reduce-overhead")
    for seed in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        x = randn(700, 256, seed=seed).bfloat16()
        assert max(map(error, step(compiled, "row", x), step(eager, "row", x))) < 2**-6


def a_group_of_one():
    from torch_support import error, randn

    x = randn(700, 256).bfloat16()
    for name in None, "delayed", "block":
        whole, split = moe(), moe(ep_group=torch.distributed.group.WORLD)
        split.load_state_dict(whole.state_dict())
        got, want = step(split, name, x), step(whole, name, x)
        assert torch.equal(got[0], want[0])
        assert max(map(error, got, want)) < 0.06  # Tokens that are sent as codes round twice.


def test_expert_parallelism_over_nccl():
    import ranks

    ranks.run(1, a_group_of_one, gpu=True, timeout=900)
