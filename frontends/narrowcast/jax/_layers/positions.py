"""How attention learns of positions: a relative bias, or a rotation."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax.linen.linear import default_embed_init
from jax.sharding import PartitionSpec

from narrowcast.jax import _partition, _sequences
from narrowcast.jax._collectives import own_part
from narrowcast.jax._context_parallel import Context
from narrowcast.jax._layers import shards
from narrowcast.jax._layers.base import Axes, Initializer, Layer, Parameter, Parts
from narrowcast.jax._logical import resolve
from narrowcast.jax.rope import apply_rotary_pos_emb
from narrowcast_core.attention.call import check_mask_type
from narrowcast_core.checks import check_choice, check_integer, check_size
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


def _reordered(place: Context, mask_type: str, given: Any) -> tuple[Array, ...]:
    """The positions of packed tokens, if only they tell how the tokens were reordered."""
    kind = check_mask_type(mask_type)
    read = (kind.padding or kind.arbitrary) and isinstance(given, _sequences.SequenceDescriptor)
    return given.segment_pos if read and place.balanced else ()


def dealt(place: Context, mask_type: str, given: Any, q: Array, k: Array) -> tuple[Array, Array]:
    """Under context parallelism, the positions of the queries and of the keys."""
    if packed := _reordered(place, mask_type, given):
        return packed[0], packed[-1]
    return place.places(q.shape[1]), place.places(k.shape[1])


def dealt_bias(
    place: Context, mask_type: str, given: Any, module: Any, length: int, bidirectional: bool
) -> Array:
    """Under context parallelism, a relative bias for the caller's queries and for all the keys."""
    if _reordered(place, mask_type, given):
        raise ValueError(
            "the relative bias cannot follow packed tokens that were reordered for context "
            "parallelism; set enable_relative_embedding=False, or leave the tokens in order"
        )
    total = place.total(length)
    rows, columns = place.places(length)[:, None], place.order(total)[None]
    if isinstance(module, RelativePositionBiases):  # The middle row has every distance.
        whole = module(1, 2 * total, bidirectional, query_offset=total)
        rows, columns = 0, total + columns - rows
    else:
        whole = module(total, total, bidirectional)
    out = PartitionSpec(*_partition.explicit_spec(whole)[:2])
    return _partition.automatically(
        lambda a, i, j: a[:, :, i, j], (whole, jnp.asarray(rows), columns), out
    )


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
    _sharded: bool = field(default=False, repr=False)
    """Whether, inside `shard_map`, it gives only a device's heads."""

    def __post_init__(self) -> None:
        check_size("num_attention_heads", self.num_attention_heads)
        check_integer("num_buckets", self.num_buckets, 4, 2**31 - 1)
        check_size("max_distance", self.max_distance)

    def _parts(self) -> Parts:
        shape = self.num_attention_heads, self.num_buckets
        whole = Parameter(shape, self.embedding_init, self.embedding_axes)
        group = shards.tensor_group(self._sharded)
        # The table is small, and is split only if the user has a rule for its heads.
        split = group and any(group.name in (entry or ()) for entry in resolve(whole.axes[:1]))
        return {"rel_embedding": shards.cut(whole, 0, group if split else None)}

    def __call__(
        self, q_seqlen: int, k_seqlen: int, bidirectional: bool = True, *, query_offset: Array = 0
    ) -> Array:
        """`[1, heads, q_seqlen, k_seqlen]`.

        Args:
            bidirectional: gives half of the buckets to keys after the query.
            query_offset: the position of the first query among the keys; a scalar.
        """
        table = self._input(self._bind(self._parts())["rel_embedding"])
        if len(table) == self.num_attention_heads and (group := shards.tensor_group(self._sharded)):
            table = own_part(table, 0, group.name)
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
