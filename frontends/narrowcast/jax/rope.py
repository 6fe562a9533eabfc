"""The rotary position embedding."""

import jax.numpy as jnp

from narrowcast.jax import _partition
from narrowcast.jax._host import HOST
from narrowcast.jax._readable import read
from narrowcast_core.host import Array
from narrowcast_core.layers.rope import Positions
from narrowcast_core.ops.rope import Rope

__all__ = ["apply_rotary_pos_emb"]


def apply_rotary_pos_emb(
    t: Array,
    freqs: Array,
    tensor_format: str = "bshd",
    start_positions: Array = None,
    interleaved: bool = False,
    cu_seqlens: Array = None,
) -> Array:
    """`t`, with each pair of a head's channels turned by the angle for its token's position.

    Args:
        t: `[b, s, h, d]`, `[s, b, h, d]` or packed `[t, h, d]`, as `tensor_format` says.
        freqs: angles, `[positions, 1, 1, dim]` or `[positions, dim]`. Channels past `dim` are left
            alone. A token whose traced position it does not cover becomes NaN.
        start_positions: `[b]`, the position of each sequence's first token.
        interleaved: pairs neighbours, not channel `i` with `i + dim / 2`.
        cu_seqlens: `[b + 1]`, where each packed sequence starts, and the last ends.
    """
    t, freqs = jnp.asarray(t), jnp.asarray(freqs)
    given = [None if x is None else jnp.asarray(x) for x in (start_positions, cu_seqlens)]
    positions = Positions(tensor_format, *given)
    positions.check(HOST, t, freqs)
    if positions.on_device and all(x is None or read(x) is not None for x in given):
        positions.check_values(t.shape, freqs.shape[0])

    # The plain form: XLA fuses it with the slices of a projection, which a kernel needs copied.
    def rotate(t: Array, freqs: Array, *given: Array) -> Array:
        tables = Positions(tensor_format, *given).tables(HOST, t, freqs)
        return Rope(bool(interleaved)).reference(HOST, (t, *tables))[0]

    return _partition.keeping_split(rotate, t, freqs, *given)
