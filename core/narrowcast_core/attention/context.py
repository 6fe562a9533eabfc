"""Context parallelism: which tokens each rank of a group holds, and what a ring's steps see.

Each sequence is cut into `2 * size` chunks, and rank `r` holds chunk `r` and then chunk
`2 * size - 1 - r`: its two *halves*. Under a causal mask every rank then has the same work.

A rank may be a number, a traced value, or an array that broadcasts. `bounds`, `[b, sequences + 1]`,
say where the sequences of the whole packed rows start, and are multiples of `multiple(size)`. What
comes before the first or after the last is cut like one more sequence. Without `bounds` a row is
one sequence. `like` is any array on the device where the result belongs.
"""

from typing import Any, NamedTuple

from narrowcast_core.attention.operands import Arithmetic
from narrowcast_core.host import Array


def multiple(size: int) -> int:
    """What the length of a sequence, with its padding, must be a multiple of."""
    return 2 * size if size > 1 else 1


def check_length(name: str, length: int, size: int) -> None:
    """`length` counts the tokens of all the ranks."""
    if length % multiple(size):
        raise ValueError(
            f"context parallelism over {size} ranks gives each of them two equal chunks, so {name} "
            f"must be a multiple of {multiple(size)} tokens long in all; got {length}. Pad it"
        )


def chunks(rank: Any, size: int) -> tuple[Any, Any]:
    """The chunks that are a rank's halves."""
    return rank, 2 * size - 1 - rank


def position(offset: Any, count: Any, rank: Any, size: int) -> Any:
    """Where in its sequence a token stands that is at `offset` among the rank's `count` of it."""
    return offset + rank * (count // 2) + (offset >= count // 2) * (size - 1 - rank) * count


def _spans(
    host: Arithmetic, total: int, parts: int, like: Array, bounds: Array
) -> tuple[Array, Any, Any]:
    """In a row that has one of `parts` of each sequence: each token's offset in its part, where
    that starts, and its length."""
    xp, count = host.xp, total // parts
    index = host.arange(count, like)[None]
    if bounds is None:
        return index, 0, count
    zero = bounds[:, :1] * 0
    edges = xp.concatenate([zero, bounds // parts, zero + count], axis=1)
    found = host.search(edges[:, 1:], xp.broadcast_to(index, (edges.shape[0], count)))
    start = host.gather(edges, found)
    return index - start, start, host.gather(edges, found + 1) - start


def held(
    host: Arithmetic, total: int, rank: Any, size: int, like: Array, bounds: Array = None
) -> Array:
    """`[b or 1, total / size]`: which of a row's `total` tokens a rank holds."""
    offset, start, count = _spans(host, total, size, like, bounds)
    return start * size + position(offset, count, rank, size)


def restoring(host: Arithmetic, total: int, size: int, like: Array, bounds: Array = None) -> Array:
    """`[b or 1, total]`: where each token is when the ranks' rows are joined, in rank order."""
    offset, start, length = _spans(host, total, 1, like, bounds)
    if size == 1:
        return start + offset
    width = length // (2 * size)
    chunk = offset // width
    second = chunk >= size
    rank = host.xp.where(second, 2 * size - 1 - chunk, chunk)
    return rank * (total // size) + start // size + second * width + offset % width


def in_chunk(
    host: Arithmetic, total: int, chunk: Any, count: int, like: Array, bounds: Array = None
) -> Array:
    """`[b or 1, total / count]`: the tokens in one of each sequence's `count` chunks.

    With a `count` of 2, and a rank's own `total` and `bounds`, these are its halves.
    """
    offset, start, width = _spans(host, total, count, like, bounds)
    return start * count + chunk * width + offset


def source(rank: Any, step: Any, size: int) -> Any:
    """Whose keys a rank has after `step` shifts of a ring, each to the next rank."""
    return (rank - step) % size


class Pair(NamedTuple):
    """A half of the rank's queries, and a half of the keys that it has. Each is 0 or 1."""

    queries: Any
    keys: Any
    diagonal: bool = False
    """Whether they are the same tokens, and need the causal mask. Otherwise all see all."""


OWN_PAIRS = Pair(0, 0, True), Pair(1, 1, True), Pair(1, 0)
"""All that a causal mask leaves of a rank's own keys."""


def visiting_pairs(rank: Any, owner: Any) -> tuple[Pair, Pair]:
    """All that it leaves of another rank's. The shapes never vary, so no branch is needed."""
    half = (owner > rank) * 1
    return Pair(1, 0), Pair(half, half)
