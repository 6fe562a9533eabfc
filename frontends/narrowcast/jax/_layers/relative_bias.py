"""T5's relative bias on the attention logits."""

from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
from flax.linen.linear import default_embed_init
from jax.sharding import PartitionSpec

from narrowcast.jax import _partition, _sequences
from narrowcast.jax._collectives import own_part
from narrowcast.jax._context_parallel import Context
from narrowcast.jax._host import HOST
from narrowcast.jax._layers import shards
from narrowcast.jax._layers.base import Axes, Initializer, Layer, Parameter, Parts
from narrowcast.jax._logical import resolve
from narrowcast_core.attention import relative
from narrowcast_core.checks import check_integer, check_size
from narrowcast_core.host import Array


def dealt_bias(
    place: Context, mask_type: str, given: Any, module: Any, length: int, bidirectional: bool
) -> Array:
    """Under context parallelism, a relative bias for the caller's queries and for all the keys."""
    if _sequences.reordered(place, mask_type, given):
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
        # The bias depends only on key - query, so look up one value for each diagonal. Rows one
        # shorter than that list then shift it into place, and backward is a sum, not a scatter.
        period = q_seqlen + k_seqlen + 1
        diagonal = jnp.arange(period)
        ahead = jnp.where(diagonal < k_seqlen, diagonal, diagonal - period) - query_offset
        buckets = relative.buckets(HOST, ahead, self.num_buckets, self.max_distance, bidirectional)
        values = table[:, buckets]
        rows = jnp.tile(values, (1, q_seqlen))[:, : q_seqlen * (period - 1)]
        return rows.reshape(1, len(table), q_seqlen, period - 1)[..., :k_seqlen]
