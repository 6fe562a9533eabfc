"""What only a real GPU can show."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import narrowcast as nc
from narrowcast.cli import main
from narrowcast_backends import dispatch

pytestmark = pytest.mark.skipif(
    dispatch.current().backend is None or dispatch.current().interpreted, reason="needs a GPU"
)
fp8_recipes = pytest.mark.parametrize("name", ["delayed", "current", "row", "block"])


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("needs a GPU build of PyTorch")
    return module


@pytest.fixture
def run(torch):
    """Two steps of a fresh layer on a device, with the results brought to the CPU."""
    from torch_support import linear, randn, step

    def run(name, device=0):
        layer = linear(256, 512, device="cpu").to(device)
        x, g = randn(200, 256).to(device), randn(200, 512).to(device)
        return [t.cpu() for t in [step(layer, name, x, g) for _ in range(2)][-1]]

    return run


def test_check():
    assert main(["check"]) == 0


@fp8_recipes
def test_a_second_gpu(torch, run, name):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    torch.testing.assert_close(run(name, 1), run(name, 0))
    assert torch.cuda.current_device() == 0


@fp8_recipes
def test_a_new_thread(torch, run, name):
    with ThreadPoolExecutor(1) as pool:
        torch.testing.assert_close(pool.submit(run, name).result(), run(name), rtol=0, atol=0)


def test_work_is_ordered_on_a_side_stream(torch):
    x = torch.zeros(256, 256, device="cuda")
    nc.quantize(x, nc.Cast("e4m3"))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        assert nc.quantize(x.fill_(448), nc.Cast("e4m3")).dequantize().eq(448).all()


@fp8_recipes
def test_a_step_does_not_synchronise(torch, name):
    from torch_support import linear, randn, step

    layer, x, g = linear(256, 512), randn(200, 256), randn(200, 512)
    step(layer, name, x, g)
    torch.cuda.set_sync_debug_mode("error")
    try:
        y = step(layer, name, x, g)[0]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert y.isfinite().all()


@fp8_recipes
def test_a_stored_weight_moves_to_the_gpu_and_runs_in_a_graph(torch, name):
    import narrowcast.torch as te
    from support import STEADY
    from torch_support import error, linear, quantized, randn

    with torch.no_grad(), te.quantized_model_init(recipe=STEADY[name], emulate=True):
        layer = linear(256, 512, device="cpu")
    values, x = layer.weight.dequantize().detach().cuda(), randn(16, 256)
    assert torch.equal(layer.cuda().weight.dequantize(), values)
    with torch.no_grad(), quantized(name):
        layer(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = layer(x)
    x.copy_(randn(16, 256, seed=1))
    layer.weight.quantize_(2 * values)
    graph.replay()
    assert error(y, 2 * x @ values.T) < 0.06


@pytest.mark.parametrize("block", [(0, 0), (128, 1)])
def test_a_tensor_past_two_to_the_31_elements(torch, block):
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs 20 GiB of free memory")
    x = torch.zeros(2**16 + 128, 2**15, dtype=torch.bfloat16, device="cuda")
    x[-128:].normal_()
    cast = nc.Cast("e4m3", block)
    assert torch.equal(
        nc.quantize(x, cast).dequantize()[-128:], nc.quantize(x[-128:], cast).dequantize()
    )
