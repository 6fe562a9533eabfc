"""Says where the sequences lie in a batch."""

from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from narrowcast.jax._attention.arithmetic import ARITHMETIC
from narrowcast.jax._context_parallel import Context
from narrowcast.jax._readable import read
from narrowcast_core.attention.call import check_mask_type
from narrowcast_core.attention.operands import PADDING, Tokens
from narrowcast_core.attention.visibility import in_rows, in_spans
from narrowcast_core.host import Array, Arrays

_search = jax.vmap(jnp.searchsorted)


def _sides(name: str, value: Any, axes: int) -> Arrays:
    """The queries' array and the keys'; or one, if it serves both."""
    sides = value if isinstance(value, tuple) else (value,)
    if len(sides) == 2 and sides[0] is sides[1]:
        sides = sides[:1]
    arrays = tuple(jnp.asarray(side) for side in sides)
    if len(arrays) not in (1, 2) or any(
        a.ndim != axes or a.dtype.kind not in "iub" for a in arrays
    ):
        got = ", ".join(f"{a.dtype}{list(a.shape)}" for a in arrays)
        raise ValueError(
            f"{name} must be an integer array with {axes} axes, or a pair of them for queries and "
            f"keys; got {got}"
        )
    return tuple(a.astype(jnp.int32) for a in arrays)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SequenceDescriptor:
    """The padding or the packing of a batch; a pytree. Make one with a `from_` method.

    Each of their arguments is an array that serves queries and keys, or a pair of arrays.
    """

    seqlens: Arrays = ()
    seq_offsets: Arrays = ()
    segment_ids: Arrays = ()
    segment_pos: Arrays = ()

    @classmethod
    def from_seqlens(cls, seqlens: Any) -> Self:
        """One sequence a row, with padding after it. `seqlens` is `[b]`."""
        return cls(_sides("seqlens", seqlens, 1))

    @classmethod
    def from_seqlens_and_offsets(cls, seqlens: Any, seq_offsets: Any) -> Self:
        """Up to `n` a row: `[b, n]` lengths, and `[b, n + 1]` ascending starts; then -1."""
        return cls(_sides("seqlens", seqlens, 2), _sides("seq_offsets", seq_offsets, 2))

    @classmethod
    def from_segment_ids_and_pos(cls, segment_ids: Any, segment_pos: Any = None) -> Self:
        """`[b, s]`: each token's sequence, from 1, or 0 for padding; and its position in it."""
        positions = () if segment_pos is None else _sides("segment_pos", segment_pos, 2)
        return cls(segment_ids=_sides("segment_ids", segment_ids, 2), segment_pos=positions)


def is_packed(given: SequenceDescriptor) -> bool:
    return bool(given.seq_offsets or given.segment_ids)


def is_shared(given: SequenceDescriptor) -> bool:
    """Whether queries and keys have one description."""
    return all(len(field) < 2 for field in vars(given).values())


def check(given: SequenceDescriptor, batch: int, sizes: tuple[int, int]) -> None:
    """Checks shapes; and values too, where the host can read them."""
    if not given.seqlens and not given.segment_ids:
        raise ValueError("this SequenceDescriptor is empty; make it with a from_ method")
    for side, what, size in zip((0, -1), ("queries", "keys"), sizes, strict=True):
        count = given.seqlens[0].shape[1:] if given.seqlens else ()
        wanted = {
            "seqlens": (batch, *count),
            "seq_offsets": (batch, *(n + 1 for n in count)),
            "segment_ids": (batch, size),
            "segment_pos": (batch, size),
        }
        for name, field in vars(given).items():
            if field and field[side].shape != wanted[name]:
                raise ValueError(
                    f"{name} must have shape {wanted[name]} for the {what}; got {field[side].shape}"
                )
        spans = [read(f[side], wait=True) for f in (given.seqlens, given.seq_offsets) if f]
        if spans and all(span is not None for span in spans):
            _check_spans(what, size, *spans)


def _check_spans(what: str, size: int, lengths: Array, offsets: Array = None) -> None:
    if offsets is None:
        if ((lengths < 0) | (lengths > size)).any():
            raise ValueError(f"seqlens must be from 0 to the {size} {what}; got {lengths.tolist()}")
        return
    starts, limits = offsets[:, :-1], np.where(offsets < 0, size, np.minimum(offsets, size))[:, 1:]
    if ((lengths > 0) & ((starts < 0) | (starts + lengths > limits))).any():
        raise ValueError(
            f"each sequence must end before the next starts, and within the {size} {what}; "
            f"got seqlens {lengths.tolist()} and seq_offsets {offsets.tolist()}"
        )


def tokens(
    given: SequenceDescriptor, sizes: tuple[int, int], bottom_right: bool
) -> tuple[Tokens, Tokens]:
    if given.segment_ids:
        return _from_segments(given, bottom_right)
    lengths = [
        jnp.clip(given.seqlens[side], 0, size) for side, size in zip((0, -1), sizes, strict=True)
    ]
    first = lengths[1] - lengths[0] if bottom_right else None

    def side(i: int, first: Array) -> Tokens:
        if not given.seq_offsets:
            return in_rows(ARITHMETIC, jnp.arange(sizes[i])[None] < lengths[i][:, None], first)
        starts = given.seq_offsets[i][:, :-1]
        return in_spans(
            ARITHMETIC, sizes[i], jnp.where(starts < 0, sizes[i], starts), lengths[i], first
        )

    return side(0, first), side(-1, None)


def joined(given: SequenceDescriptor, place: Context) -> SequenceDescriptor:
    """Inside `shard_map`: with the ids and the positions of all the devices' tokens."""
    ids, positions = (
        tuple(ARITHMETIC.collectives.all_gather(a.T, place.group).T for a in field)
        for field in (given.segment_ids, given.segment_pos)
    )
    return replace(given, segment_ids=ids, segment_pos=positions)


def check_balanced(given: SequenceDescriptor, packed_layout: bool) -> None:
    if (packed_layout or is_packed(given)) and not given.segment_pos:
        raise ValueError(
            "with context_parallel_causal_load_balanced=True, only segment_pos can say how packed "
            "tokens were reordered; make the SequenceDescriptor with from_segment_ids_and_pos, "
            "from ids and positions that were reordered with the tokens"
        )


def dealt(
    given: SequenceDescriptor | None, sizes: tuple[int, int], bottom_right: bool, place: Context
) -> tuple[Tokens, Tokens]:
    """`tokens` for whole rows, in the order of the devices. `sizes` are those the caller sees."""
    sizes = place.total(sizes[0]), place.total(sizes[1])
    rows, columns = map(place.order, sizes)
    if given is None:
        return Tokens(rows[None] + bottom_right * (sizes[1] - sizes[0])), Tokens(columns[None])
    queries, keys = tokens(given, sizes, bottom_right)
    if given.segment_ids or not place.balanced:
        return queries, keys
    return queries.map(lambda a: a[:, rows]), keys.map(lambda a: a[:, columns])


def _from_segments(given: SequenceDescriptor, bottom_right: bool) -> tuple[Tokens, Tokens]:
    def count(ids: Array) -> Array:
        """How many of `ids` are in each query's segment."""
        ordered, wanted = jnp.sort(ids), given.segment_ids[0]
        return ARITHMETIC.search(ordered, wanted) - _search(ordered, wanted)

    def side(i: int) -> Tokens:
        ids = given.segment_ids[i]
        if given.segment_pos:
            position = given.segment_pos[i]
        elif len(given.segment_ids) == 1:  # Only differences within a segment matter.
            position = jnp.broadcast_to(jnp.arange(ids.shape[1]), ids.shape)
        else:
            position = jnp.argsort(jnp.argsort(ids)) - _search(jnp.sort(ids), ids)
        return Tokens(position, jnp.where(ids > 0, ids, PADDING))

    queries = side(0)
    if bottom_right and len(given.segment_ids) == 2:
        shift = count(given.segment_ids[1]) - count(given.segment_ids[0])
        queries = queries._replace(position=queries.position + shift)
    return queries, side(-1)


def mask_shift(hidden: Array, sizes: tuple[int, int]) -> Array:
    """`[b or 1]`: how many more keys than queries there are, up to the last that a mask uses."""

    def length(others: tuple[int, int], size: int) -> Array:
        used = jnp.where(hidden.all(others), 0, jnp.arange(1, size + 1)[None])
        return used.max(1, initial=0)

    return length((1, 2), sizes[1]) - length((1, 3), sizes[0])


def reordered(place: Context, mask_type: str, given: Any) -> Arrays:
    """The positions of packed tokens, if only they tell how the tokens were reordered."""
    kind = check_mask_type(mask_type)
    read = (kind.padding or kind.arbitrary) and isinstance(given, SequenceDescriptor)
    return given.segment_pos if read and place.balanced else ()
