"""What only a real GPU can show of the ops: the module's bits, and a user's kernel in a graph."""

import runpy

import pytest

from narrowcast.recipe import DelayedScaling
from narrowcast_backends import dispatch
from support import ROOT

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() or dispatch.current().interpreted, reason="needs a GPU"
)


def test_fused_ops_have_the_bits_of_the_module():
    import narrowcast.torch as te
    from torch_support import assert_equal, randn, step

    parts = te.ops.Linear(512, 2048), te.ops.SwiGLU(), te.ops.Linear(1024, 512)
    fused = te.ops.Sequential(te.ops.LayerNorm(512), *parts).bfloat16()
    module = te.LayerNormMLP(512, 1024, activation="swiglu").bfloat16()
    for own, given in zip(module.parameters(), fused.parameters(), strict=True):
        own.data.copy_(given)
    for seed in range(3):
        x = randn(1031, 512, seed=seed).bfloat16()
        assert_equal(*(step(model, DelayedScaling(), x) for model in (fused, module)))


def test_a_users_kernel_in_a_graph_and_from_jax():
    jax = pytest.importorskip("jax")
    snake = runpy.run_path(str(ROOT / "examples" / "own_kernel.py"))["run_snake"]
    snake(x := torch.randn(4099, 33, device="cuda"))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = snake(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(y, x + torch.sin(2 * x) ** 2 / 2)
    from_jax = jax.device_get(jax.jit(snake)(x.cpu().numpy()))
    torch.testing.assert_close(torch.tensor(from_jax), y.cpu())
