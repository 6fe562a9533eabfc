"""How attention learns of positions: a relative bias, or a rotation."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax.linen.linear import default_embed_init

from narrowcast.jax._layers.base import Axes, Initializer, Layer, Parameter, Parts, check_size
from narrowcast.jax.rope import apply_rotary_pos_emb
from narrowcast_core.checks import check_choice, check_integer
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


def rotate(x: Array, start: Array, windows: Sequence[float], group_method: str) -> Array:
    """The rotary embedding of `[b, s, h, d]`, whose first token is at the position `start`."""
    _, length, _, size = x.shape
    consecutive = group_method == "consecutive"
    scales = windows[0] * (windows[1] / windows[0]) ** (np.arange(0, size, 2) / size)
    scales = np.repeat(scales, 2) if consecutive else np.tile(scales, 2)
    angles = (start + jnp.arange(length))[:, None] / scales.astype(np.float32)[None]
    return apply_rotary_pos_emb(x, angles.astype(jnp.float32), interleaved=consecutive)


def _buckets(count: int, max_distance: int) -> Any:
    """The bucket of each distance up to `max_distance`: half exact, and half logarithmic."""
    exact, distance = count // 2, np.arange(max_distance + 1)
    # T5's epsilon settles the distances that fall on a boundary.
    ratio = np.maximum(distance, exact) / exact + np.finfo(np.float32).eps
    far = exact + (np.log(ratio) / np.log(max_distance / exact) * (count - exact)).astype(np.int32)
    return np.where(distance < exact, distance, np.minimum(far, count - 1))


@dataclass(eq=False, repr=False)
class RelativePositionBiases(Layer):
    """T5's bias on the attention logits. Its parameter is `rel_embedding`, `[heads, buckets]`.

    Attributes:
        max_distance: all distances from this one on share the last bucket.
    """

    num_buckets: int
    max_distance: int
    num_attention_heads: int
    embedding_init: Initializer = default_embed_init
    embedding_axes: Axes = ("heads", "relpos_buckets")
    dtype: Any = jnp.float32

    def __post_init__(self) -> None:
        check_size("num_attention_heads", self.num_attention_heads)
        check_integer("num_buckets", self.num_buckets, 4, 2**31 - 1)
        check_size("max_distance", self.max_distance)

    def _parts(self) -> Parts:
        shape = self.num_attention_heads, self.num_buckets
        return {"rel_embedding": Parameter(shape, self.embedding_init, self.embedding_axes)}

    def __call__(
        self, q_seqlen: int, k_seqlen: int, bidirectional: bool = True, *, query_offset: Array = 0
    ) -> Array:
        """`[1, heads, q_seqlen, k_seqlen]`.

        Args:
            bidirectional: gives half of the buckets to keys after the query.
            query_offset: the position of the first query among the keys; a scalar.
        """
        table = self._input(self._bind(self._parts())["rel_embedding"])
        count = self.num_buckets // 2 if bidirectional else self.num_buckets
        if self.max_distance <= count // 2:
            raise ValueError(
                f"max_distance={self.max_distance} must exceed {count // 2}, the distances that "
                f"num_buckets={self.num_buckets} tells apart exactly"
            )
        # The bias depends only on key - query, so look up one value for each diagonal. Rows one
        # shorter than that list then shift it into place, and backward is a sum, not a scatter.
        period = q_seqlen + k_seqlen + 1
        diagonal = jnp.arange(period)
        ahead = jnp.where(diagonal < k_seqlen, diagonal, diagonal - period) - query_offset
        distance = jnp.abs(ahead) if bidirectional else jnp.maximum(-ahead, 0)
        buckets = jnp.asarray(_buckets(count, self.max_distance))
        bucket = buckets[jnp.minimum(distance, self.max_distance)]
        values = table[:, bucket + count * (ahead > 0) if bidirectional else bucket]
        rows = jnp.tile(values, (1, q_seqlen))[:, : q_seqlen * (period - 1)]
        return rows.reshape(1, len(table), q_seqlen, period - 1)[..., :k_seqlen]
