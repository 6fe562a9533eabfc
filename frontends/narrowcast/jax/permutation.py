"""Sorting tokens by expert, and back. Leading axes are joined into one of tokens.

Values that the host holds are checked. A token that a wrong traced one leaves without a row comes
back as NaN. Under `shard_map` each device sorts its own tokens; otherwise all are sorted together.
"""

import jax.numpy as jnp

from narrowcast.jax._host import HOST
from narrowcast.jax._readable import read
from narrowcast.jax._routing import collect, room, spread
from narrowcast_core.host import Array
from narrowcast_core.layers import routing
from narrowcast_core.ops.permute import owners
from narrowcast_core.ops.sort import SortChunks
from narrowcast_core.quantized import as_matrix

__all__ = ["sort_chunks_by_index", "token_combine", "token_dispatch"]


def _rows(name: str, x: Array) -> Array:
    if x is None:
        return None
    if (x := jnp.asarray(x)).ndim < 2:
        raise ValueError(f"{name} must be [..., tokens, n]; got shape {x.shape}")
    return x.reshape(as_matrix(x.shape))


def token_dispatch(
    inp: Array,
    routing_map: Array,
    num_out_tokens: int,
    probs: Array = None,
    align_size: int | None = None,
) -> tuple[Array, Array, Array, Array, Array]:
    """A row for each token that each expert gets, by expert and then by token.

    Returns the rows, their entries of `probs`, `row_id_map`, `pad_offsets`, and the int32 count of
    each expert's rows.

    Args:
        routing_map: a mask `[..., experts]`.
        num_out_tokens: at least the mask's sum. Spare rows are zero.
        align_size: pads each expert's rows to a multiple of this, with zeros, and adds room for
            the most that could take. Without it, `pad_offsets` is None.
    """
    rows = routing.whole_number("num_out_tokens", num_out_tokens, 0)
    slots, counts = routing.sort_mask(HOST, _rows("routing_map", routing_map))
    if (known := read(counts)) is not None:
        routing.check_room(int(known.sum()), rows)
    offsets = None
    if align_size is not None:
        align = routing.whole_number("align_size", align_size, 1)
        rows = (rows + len(counts) * (align - 1)) // align * align
        counts, offsets = routing.padding(HOST, counts, align)
    places = routing.shifted(HOST, slots, offsets)
    out, moved = spread(_rows("inp", inp), places, rows, _rows("probs", probs))
    return out, moved, slots, offsets, counts


def token_combine(
    inp: Array, row_id_map: Array, merging_probs: Array = None, pad_offsets: Array = None
) -> Array:
    """`[tokens, width]`: the sum of each token's rows, in fp32, in the order of the experts.

    Args:
        merging_probs: a weight for each row, shaped as the routing map was.
        pad_offsets: from `token_dispatch`, if `inp` still has its padding.
    """
    inp, slots = _rows("inp", inp), jnp.asarray(row_id_map)
    slots = slots[:, None] if slots.ndim == 1 else slots
    slots = routing.shifted(HOST, slots, None if pad_offsets is None else jnp.asarray(pad_offsets))
    out = collect(inp, slots, _rows("merging_probs", merging_probs))[0]
    if (known := read(slots)) is not None:
        routing.check_rows(int(known.max(initial=-1)) + 1, len(inp))
    return out


def sort_chunks_by_index(
    inp: Array, split_sizes: Array, sorted_indices: Array
) -> tuple[Array, Array]:
    """`inp`, cut into chunks of `split_sizes` rows, which are joined in the order `sorted_indices`.

    The second result is where each row went, with which `token_combine` undoes it. Traced sizes
    may leave spare rows at the end, and those become zero.
    """
    inp, given = _rows("inp", inp), (split_sizes, sorted_indices)
    (sources,) = HOST.run(SortChunks(), *map(jnp.asarray, given), room(len(inp)))
    sizes, order = (None if x is None else x.tolist() for x in map(read, given))
    routing.check_chunks(sizes, order, len(inp))
    return collect(inp, sources)[0], owners(HOST, sources, len(inp))
