"""What tensor-parallel layers send, when they wait for it, and what they hold."""

import pytest
import torch
import torch.distributed as dist

import narrowcast.torch as te
from narrowcast.torch import _collectives
from narrowcast.torch._collectives import TorchCollectives
from narrowcast.torch._layer_host import LayerHost
from narrowcast_core.ops.matmul import Matmul
from ranks import Wire, run
from torch_parallel_support import context
from torch_support import randn, saved_tensors

ROWS, HIDDEN = 128, 128
"""Of each rank's input."""


def mlp(**options):
    parallel = {"tp_group": dist.group.WORLD, "set_parallel_mode": True, "sequence_parallel": True}
    layer = te.LayerNormMLP(HIDDEN, 64, params_dtype=torch.bfloat16, **parallel, **options)
    return layer, randn(ROWS, HIDDEN).bfloat16().requires_grad_()


def count_bytes():
    n, world = ROWS * HIDDEN, dist.get_world_size()
    # Each gather of x, or of the gradient, and the scales that go with it.
    gathers = {
        None: [2 * n] * 3,
        "delayed": [n, 4] * 3,
        "current": [n] * 3,
        "row": [n, 4 * ROWS, n] * 2,
        "block": [n, n // 32] * 4,
        "mxfp8": [n, n // 32] * 4,
        "mxfp4": [n // 2, n // 32] * 4,
        "nvfp4": [n // 2, n // 16] * 4,
    }
    layer, x = mlp()
    for name, sizes in gathers.items():
        with Wire() as wire:
            with context(name):
                y = layer(x)
            y.backward(x.detach())
        assert sorted(s.size for s in wire if s.kind == "all_gather") == sorted(sizes), name
        assert [s.size for s in wire if s.dtype == "BFloat16" and s.kind == "all_reduce"] == [
            2 * n * world
        ] * 2
        # One for each product in each pass; delayed scaling has one for the whole step.
        maxima = {"current": 4, "row": 4, "nvfp4": 4, "delayed": 1}.get(name, 0)
        assert sum(sent.dtype == "Int" for sent in wire) == maxima, name


@pytest.mark.parametrize("world", [2, 4])
def test_bytes_on_the_wire(world):
    run(world, count_bytes)


def record_events():
    """In this rank's own process. A collective goes by its kind and its number."""
    events, names = [], {}

    def spy(owner, method, note):
        real = getattr(owner, method)

        def call(self, *arguments):
            result = real(self, *arguments)
            note(arguments[0], result)
            return result

        setattr(owner, method, call)

    def starts(kind):
        def note(_, started):
            names[id(started)] = f"{kind}{len(names)}", started
            events.append(names[id(started)][0])

        return note

    spy(TorchCollectives, "all_gather", starts("gather"))
    spy(TorchCollectives, "reduce_scatter", starts("sum"))
    spy(
        TorchCollectives,
        "wait",
        lambda x, _: id(x) in names and events.append(f"/{names[id(x)][0]}"),
    )
    spy(LayerHost, "run", lambda op, _: isinstance(op, Matmul) and events.append("@"))
    return events


def order_of_events():
    te.initialize_ub([2 * ROWS, HIDDEN], 2, ub_cfgs={"fc1_fprop": {"num_splits": 2}})
    with pytest.raises(RuntimeError, match="destroy_ub"):
        te.initialize_ub([2 * ROWS, HIDDEN], 2)
    (layer, x), events = mlp(ub_overlap_ag=True, ub_overlap_rs=True), record_events()
    with context("current"):
        y = layer(x)
    y.backward(x.detach())
    order = " ".join(events)
    te.destroy_ub()
    events.clear()
    with context("current"):
        layer(x)
    assert events.count("@") == 8
    return order


def test_collectives_start_before_and_end_after_the_products_that_they_overlap():
    fc1 = "gather0 gather1 /gather0 @ /gather1 @"
    fc2 = "@ sum2 @ sum3 /sum2 /sum3"
    fc2_backward = "gather4 gather5 /gather4 @ /gather5 @ @"
    fc1_backward = "gather6 @ sum7 /gather6 @ /sum7"
    assert run(2, order_of_events) == [f"{fc1} {fc2} {fc2_backward} {fc1_backward}"] * 2


def held_for_backward():
    _collectives._gather_on_cpu = torch.ops._c10d_functional.all_gather_into_tensor  # As on a GPU.
    x = randn(ROWS, HIDDEN, grad=True)
    parallel = {"tp_group": dist.group.WORLD, "parallel_mode": "column", "sequence_parallel": True}
    layer = te.Linear(HIDDEN, 8, **parallel)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for model, name in (layer, None), (layer, "current"), (layer, "mxfp8"), (compiled, None):
        with context(name):
            saved = saved_tensors(lambda model=model: model(x))
        assert max(t.nbytes for t in saved) == (x.numel() if name else x.nbytes), name


def test_only_a_ranks_own_rows_are_saved():
    run(2, held_for_backward)
