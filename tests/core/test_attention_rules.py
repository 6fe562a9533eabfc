"""The shortcuts that let kernels skip keys, and the KV cache's ledger."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from narrowcast_core.attention.cache import CacheFullError, Ledger
from narrowcast_core.attention.call import Call, alibi_slopes
from narrowcast_core.attention.operands import Tokens
from narrowcast_core.attention.visibility import key_range, visible, visible_blocks

BANDS = [(-1, -1), (-1, 0), (5, 0), (9, 6), (2, -1)]


def call(left, right, **fields):
    return Call("float32", 1, 1, 8, 8, left=left, right=right, **fields)


@pytest.mark.parametrize("band", BANDS)
def test_blocks_are_skipped_and_trusted_only_where_right(band):
    rng = np.random.default_rng(0)
    segment = np.sort(rng.integers(0, 2, (20, 48)))
    segment[rng.random(segment.shape) < 0.03] = segment[::2, 40:] = -1
    keys = Tokens(np.arange(48) - (segment == 0).sum(1, keepdims=True) * (segment == 1), segment)
    queries = keys._replace(position=keys.position + rng.integers(-3, 4, (20, 1)))
    seen = visible(
        call(*band), queries.map(lambda a: a[:, :, None]), keys.map(lambda a: a[:, None])
    ).reshape(20, 12, 4, 12, 4)
    blocks = (tokens.map(lambda a: a.reshape(20, 12, 4)) for tokens in (queries, keys))
    some, every = visible_blocks(SimpleNamespace(xp=np), call(*band), *blocks)
    np.testing.assert_array_equal(every, seen.all((2, 4)))
    assert not (seen.any((2, 4)) & ~some).any()
    assert some.sum() < 1.5 * seen.any((2, 4)).sum()


@pytest.mark.parametrize("band", BANDS)
def test_the_range_of_keys_is_exact(band):
    left, right = (99 if n < 0 else n for n in band)
    for t, corner, start in itertools.product((4, 12, 30), (False, True), (0, 3, 9)):
        positions = [i + (t - 12) * corner for i in range(start, start + 3)]
        seen = [j for j in range(t) if any(-left <= j - i <= right for i in positions)]
        found = key_range(call(*band, bottom_right=corner), start, start + 3, 12, t)
        assert list(range(*found)) == seen


def test_slopes_are_those_of_the_alibi_paper():
    eight, twelve, sixteen = (alibi_slopes(np.arange(n)).tolist() for n in (8, 12, 16))
    assert eight == [2.0**-i for i in range(1, 9)]
    assert twelve == eight + sixteen[:8:2]


def test_no_page_is_lent_twice_moved_or_lost():
    rng, ledger, refusals = np.random.default_rng(0), Ledger(4, 20, 9, 3), 0
    for _ in range(300):
        before = dict(ledger.entries)
        step = {int(name): int(rng.integers(6)) for name in rng.permutation(5)[: rng.integers(6)]}
        lengths = {
            name: n + (before[name].length if name in before else 0) for name, n in step.items()
        }
        pages = sum(-(-n // 3) for n in lengths.values())
        if len(step) > 4 or pages > 9 or max(lengths.values(), default=0) > 20:
            refusals += 1
            with pytest.raises(CacheFullError):
                ledger.advance(step)
            assert ledger.entries == before
            continue
        assert ledger.advance(step) == [lengths[name] - n for name, n in step.items()]
        lent = {page for entry in ledger.entries.values() for page in entry.pages}
        assert len(lent & set(range(9))) == pages
        for name in before.keys() & step.keys():
            assert ledger.entries[name].pages[: len(before[name].pages)] == before[name].pages
    assert 0 < refusals < 150
