"""The keys and values of earlier tokens, for `decode=True`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import checkify

from narrowcast.jax import _partition
from narrowcast.jax.attention import SequenceDescriptor
from narrowcast_core.attention.cache import CacheFullError
from narrowcast_core.host import Array


def _write(held: Array, at: Array, new: Array) -> Array:
    def write(held: Array, at: Array, new: Array) -> Array:
        return held.at[:, at].set(new.astype(held.dtype), mode="drop", unique_indices=True)

    return _partition.keeping_split(write, jnp.asarray(held), at, new)


def _lengths(x: Any) -> Array:
    """Those of a descriptor that has one length a row, for queries and keys alike; else None."""
    padded = isinstance(x, SequenceDescriptor) and len(x.seqlens) == 1 and not x.seq_offsets
    return x.seqlens[0] if padded else None


def opening(x: Any, count: int, capacity: int) -> Any:
    """Of a mask or a bias for a whole cache, the part among its first `count` tokens."""
    if (lengths := _lengths(x)) is not None:
        return SequenceDescriptor.from_seqlens(jnp.minimum(lengths, count))
    sides = getattr(x, "shape", ())[-2:]
    return x[(..., *(slice(count if n == capacity else n) for n in sides))] if sides else x


class Cache(NamedTuple):
    """Its fields are named as the variables are. Keys and values are `[b, capacity, groups, d]`."""

    cached_key: Array
    cached_value: Array
    cache_index: Array
    """How many tokens it has been given."""

    @staticmethod
    def empty(shape: tuple[int, ...], dtype: Any, like: Array = None) -> "Cache":
        """On Explicit mesh axes, it is split as the keys `like` are."""
        split = like is not None and any(_partition.explicit_spec(like))
        sharding = jax.typeof(like).sharding if split else None
        keys, values = (jnp.zeros(shape, dtype, out_sharding=sharding) for _ in range(2))
        return Cache(keys, values, jnp.zeros((), jnp.int32))

    @property
    def capacity(self) -> int:
        return int(self.cached_key.shape[1])

    def positions(self, count: int) -> Array:
        """Those of the next `count` tokens."""
        return self.cache_index + jnp.arange(count)

    def _check(self, key: Array) -> None:
        held, count = self.cached_key.shape, key.shape[1]
        if (key.shape[0], *key.shape[2:]) != (held[0], *held[2:]):
            raise ValueError(
                f"the KV cache has the shape {held}, which does not fit keys of shape {key.shape}; "
                "make it with this batch size"
            )
        message = (
            f"the KV cache is full: it holds {self.capacity} tokens, and this step needs {{}}. "
            "Make it with a longer input"
        )
        traced = isinstance(self.cache_index, jax.core.Tracer)
        if (needed := count + (0 if traced else int(self.cache_index))) > self.capacity:
            raise CacheFullError(message.format(needed))
        if traced:
            total = self.cache_index + count
            checkify.debug_check(total <= self.capacity, message, total)

    def appended(self, key: Array, value: Array) -> "Cache":
        """Tokens that do not fit raise where the index is known. Otherwise see `spoil_overflow`."""
        self._check(key)
        at = self.positions(key.shape[1])
        keys, values = _write(self.cached_key, at, key), _write(self.cached_value, at, value)
        return Cache(keys, values, self.cache_index + key.shape[1])

    def spoil_overflow(self, y: Array) -> Array:
        """`[b, s, hidden]` for the next tokens, with NaN for those that do not fit."""
        fits = self.positions(y.shape[1]) < self.capacity
        return jnp.where(fits[None, :, None], y, jnp.nan)

    def rows(self, x: Any, count: int) -> Any:
        """Of a mask or a bias with a row for every position, those of the next `count` tokens."""
        if (lengths := _lengths(x)) is not None:
            queries = jnp.clip(lengths - self.cache_index, 0, count)
            return SequenceDescriptor.from_seqlens((queries, lengths))
        if getattr(x, "ndim", 0) < 2 or x.shape[-2] in (1, count) or x.shape[-2] != self.capacity:
            return x
        return jnp.take(x, self.positions(count), -2, mode="clip")
