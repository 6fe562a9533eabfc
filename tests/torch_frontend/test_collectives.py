"""The Host's collectives, and how ranks compare notes."""

import math

import pytest
import torch
import torch.distributed as dist

import ranks
from narrowcast.torch import _collectives as collectives
from narrowcast.torch._agreement import agree
from narrowcast.torch._collectives import as_group
from narrowcast.torch._host import HOST


def _collectives():
    wire, group, rank = HOST.collectives, as_group(dist.group.WORLD), dist.get_rank()
    x = torch.arange(4.0) + 4 * rank
    codes = x.to(torch.float8_e4m3fn)
    sizes = torch.tensor([rank, -math.nan if rank == 2 else 1, math.inf if rank else 0.0])
    with ranks.Wire() as sent:
        started = [
            wire.all_reduce(x, group),
            wire.reduce_scatter(x, group),
            wire.all_gather(codes, group),
            wire.all_to_all(codes, group),
            wire.shift(codes, group),
            wire.all_max(sizes, group),
        ]
        got = [wire.wait(each).float().tolist() for each in started]
    assert got[:5] == [
        [24, 28, 32, 36],
        [24 + 4 * rank],
        list(range(16)),
        list(range(rank, 16, 4)),
        [(i + 4 * rank - 4) % 16 for i in range(4)],
    ]
    assert str(got[5]) == "[3.0, nan, inf]"
    assert sent.bytes("all_gather") == 4

    agree(dist.group.WORLD, "a layer", {"rows": 3, "dtype": torch.float32})
    with pytest.raises(ValueError, match="same rows on every rank; got 3 on ranks 0, 1, 3; 5 on"):
        agree(dist.group.WORLD, "a layer", {"dtype": "alike", "rows": 5 if rank == 2 else 3})
    for rows in range(50):  # As batches of varying length do.
        agree(dist.group.WORLD, "a layer", {"rows": rows})
    dist.barrier()
    assert dist.group.WORLD.get_group_store().num_keys() < 30


def test_collectives_and_agreement():
    ranks.run(4, _collectives)


def _gathers(backend):
    wire, group, rank = HOST.collectives, as_group(dist.group.WORLD), dist.get_rank()

    @torch.compiler.allow_in_graph
    def twice(x):
        started = [wire.all_gather(x * n, group) for n in (1, 2)]
        return sum(map(wire.wait, started))

    def coalesces(gather, rows):
        whole = torch.arange(6.0 * rows).view(2 * rows, 3)
        part = whole[rank * rows : (rank + 1) * rows].clone()
        gather(part)  # Compiles it.
        with torch.profiler.profile() as profile:
            assert torch.equal(gather(part), 3 * whole)
        return any("coalesced" in event.name for event in profile.events())

    gather = torch.compile(twice, fullgraph=True, backend=backend) if backend else twice
    found = [coalesces(gather, 2), coalesces(twice, 0)]
    collectives._gather_on_cpu = torch.ops._c10d_functional.all_gather_into_tensor  # As on a GPU.
    return [*found, coalesces(twice, 2)]


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_no_gather_is_coalesced_under_gloo(backend):
    """Those kill a rank, about once in a thousand tensor-parallel steps."""
    assert ranks.run(2, _gathers, backend) == [[False, False, True]] * 2
