"""The rotary embedding, from a Flax layer's options."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import jax.numpy as jnp
import numpy as np

from narrowcast.jax import _sequences
from narrowcast.jax._context_parallel import Context
from narrowcast.jax.rope import apply_rotary_pos_emb
from narrowcast_core.checks import check_choice
from narrowcast_core.host import Array


def check_rotary(size: int, windows: Any, group_method: str) -> None:
    check_choice("rotary_pos_emb_group_method", group_method, ("consecutive", "alternate"))
    if size % 2:
        raise ValueError(f"the rotary embedding turns pairs, so head_dim must be even; got {size}")
    pair = isinstance(windows, Sequence) and len(windows) == 2
    if not pair or not all(isinstance(x, Real) and float(x) > 0 for x in windows):
        raise ValueError(
            f"rotary_pos_emb_windows must be two positive time scales, such as (1, 10000); "
            f"got {windows!r}"
        )


def dealt(place: Context, mask_type: str, given: Any, q: Array, k: Array) -> tuple[Array, Array]:
    """Under context parallelism, the positions of the queries and of the keys."""
    if packed := _sequences.reordered(place, mask_type, given):
        return packed[0], packed[-1]
    return place.places(q.shape[1]), place.places(k.shape[1])


def rotate(x: Array, places: Array, windows: Sequence[float], group_method: str) -> Array:
    """The rotary embedding of `[b, s, h, d]`, whose positions are `[s]` or `[b, s]`."""
    size = x.shape[3]
    consecutive = group_method == "consecutive"
    scales = windows[0] * (windows[1] / windows[0]) ** (np.arange(0, size, 2) / size)
    scales = np.repeat(scales, 2) if consecutive else np.tile(scales, 2)
    angles = (
        jnp.atleast_2d(places).T[:, :, None, None] / scales.astype(np.float32)[None, None, None]
    )
    return apply_rotary_pos_emb(x, angles.astype(jnp.float32), interleaved=consecutive)
