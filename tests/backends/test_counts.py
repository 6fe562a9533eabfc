"""What the benchmark's layers launch, move and hold on Hopper. A change may only lower these."""

import runpy
from collections import Counter

import pytest

import narrowcast as nc
from narrowcast_backends import dispatch
from narrowcast_backends.program import Launch
from support import RECIPES, ROOT

COUNTS = runpy.run_path(str(ROOT / "benchmarks" / "counts.py"))
LINEAR, _, MLP = COUNTS["LAYERS"]
BF16_PEAK = 3056


def counted(layer, name):
    return COUNTS["count"](COUNTS["passes"](layer, name))


@pytest.mark.parametrize(("name", "reads"), [("delayed", 1), ("current", 2), ("block", 1)])
def test_a_linear_layer_moves_no_more_than_it_must(name, reads):
    elements = 16384 * 4096 + 14336 * 4096 + 16384 * 14336
    least = elements * (2 * reads + 2) / 2**20  # In as bfloat16, and out as two copies of codes.
    assert least <= counted(LINEAR, name).moved < 1.02 * least


@pytest.mark.parametrize(
    ("name", "launches", "moved", "peak"),
    [
        ("delayed", 18, 6100, 0.75 * BF16_PEAK),
        ("current", 24, 8950, 0.75 * BF16_PEAK),
        ("block", 18, 6600, 2600),
    ],
)
def test_an_mlp(name, launches, moved, peak):
    forward, backward = COUNTS["passes"](MLP, name)
    counts = COUNTS["count"]((forward, backward))
    assert counts.launches == launches
    assert counts.moved < moved
    assert counts.held <= 1100
    assert counts.peak < peak
    # In high precision: the two products' outputs, their inputs' gradients, and the results.
    wide = [s.shape for s in forward.fresh + backward.fresh if s.dtype == "bfloat16"]
    assert [shape[1] for shape in wide if shape[0] == 16384] == [28672, 4096, 14336, 4096, 4096]


def test_the_documented_counts_are_these():
    assert COUNTS["table"]() in (ROOT / "docs" / "performance.md").read_text()


@pytest.mark.parametrize(("name", "most"), [("delayed", 40), ("current", 48), ("block", 36)])
def test_a_llama_block_copies_nothing(name, most):
    torch = pytest.importorskip("torch")
    from narrowcast.cli.bench import llama, workload

    dispatcher, steps = dispatch.Dispatcher("cuda", "sm90"), []
    dispatcher.backend.runtime.bind = lambda step, device: lambda *_: steps.append(step)
    layer = llama.FusedBlock(workload.Block(2, 256, 512, 1024, 4, 2)).cpu().bfloat16()
    layer.angles = layer.angles.cpu()
    x = torch.zeros(2, 256, 512, dtype=torch.bfloat16, requires_grad=True)
    g = torch.zeros_like(x)
    with dispatch.using(dispatcher), torch.profiler.profile(record_shapes=True) as profile:
        with nc.torch.autocast(recipe=RECIPES[name]):
            y = layer(x)
        y.backward(g)
    assert sum(not isinstance(step, Launch) for step in steps) == 12
    assert len(steps) <= most

    def in_attention(event):
        return bool(event) and ("scaled_dot" in event.name or in_attention(event.cpu_parent))

    writers = "aten::add", "aten::add_", "aten::cat", "aten::copy_", "aten::mul", "aten::zero_"
    large = Counter(
        event.name.removesuffix("_")
        for event in profile.events()
        if event.name in writers and not in_attention(event)
        if event.name == "aten::cat" or torch.Size(event.input_shapes[0]).numel() >= 2**17
    )
    assert large == {"aten::add": 2}  # Attention's residual, in each pass.
