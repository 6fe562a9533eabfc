"""Which tokens a rank holds under context parallelism, and what each step of a ring sees."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from narrowcast_core.attention import blocks, context
from narrowcast_core.attention.blocks import Partial

HOST = SimpleNamespace(
    xp=np,
    detach=lambda x: x,
    arange=lambda size, like: np.arange(size),
    search=lambda ordered, values: (ordered[:, None] <= values[..., None]).sum(2),
    gather=lambda table, index: np.take_along_axis(table, index, 1),
)


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("units", [None, [0, 3, 3, 4, 7], [1, 2, 5]])
def test_a_rank_holds_a_chunk_from_each_end_of_each_sequence(size, units):
    total = 14 * size
    bounds = units and np.array([units]) * 2 * size
    cut = [np.split(x, 2 * size) for x in np.split(np.arange(total), bounds[0] if units else [])]
    rows = [np.concatenate([[*x[r], *x[-1 - r]] for x in cut]) for r in range(size)]
    for rank, row in enumerate(rows):
        assert context.held(HOST, total, rank, size, None, bounds).tolist() == [row.tolist()]
        for half, chunk in enumerate(context.chunks(rank, size)):
            (found,) = context.in_chunk(HOST, total, chunk, 2 * size, None, bounds)
            (own,) = context.in_chunk(HOST, 14, half, 2, None, units and bounds // size)
            assert found.tolist() == row[own].tolist() == [i for x in cut for i in x[chunk]]
    (order,) = context.restoring(HOST, total, size, None, bounds)
    assert np.concatenate(rows)[order].tolist() == list(range(total))


def test_one_rank_holds_any_length():
    assert context.held(HOST, 7, 0, 1, None, np.array([[0, 3, 4]])).tolist() == [list(range(7))]


@pytest.mark.parametrize("size", [1, 2, 5])
def test_a_causal_ring_meets_each_visible_pair_of_chunks_once(size):
    met = []
    for rank, step in itertools.product(range(size), repeat=2):
        owner = context.source(rank, step, size)
        for pair in context.visiting_pairs(rank, owner) if step else context.OWN_PAIRS:
            i, j = context.chunks(rank, size)[pair.queries], context.chunks(owner, size)[pair.keys]
            assert pair.diagonal == (i == j)
            met.append((i, j))
    assert sorted(met) == [(i, j) for i in range(2 * size) for j in range(i + 1)]


def test_merging_is_exact_for_blind_huge_and_broken_rows():
    a = Partial(np.array([[1.0], [0], [0], [1]]), np.array([1000, -np.inf, -np.inf, np.nan]))
    b = Partial(np.array([[5.0], [2], [0], [1]]), np.array([1000 + np.log(3), -900, -np.inf, 0]))
    out, lse = blocks.merge(HOST, a, b)
    np.testing.assert_allclose(out[:, 0], [4, 2, 0, np.nan])
    np.testing.assert_allclose(lse, [1000 + np.log(4), -900, -np.inf, np.nan])
