"""The keys and values of earlier tokens, for `decode=True`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import checkify

from narrowcast_core.attention.cache import CacheFullError
from narrowcast_core.host import Array


class Cache(NamedTuple):
    """Its fields are named as the variables are. Keys and values are `[b, capacity, groups, d]`."""

    cached_key: Array
    cached_value: Array
    cache_index: Array
    """How many tokens it has been given."""

    @staticmethod
    def empty(shape: tuple[int, ...], dtype: jnp.dtype) -> "Cache":
        return Cache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype), jnp.zeros((), jnp.int32))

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
        keys, values = (
            jnp.asarray(held)
            .at[:, at]
            .set(new.astype(held.dtype), mode="drop", unique_indices=True)
            for held, new in ((self.cached_key, key), (self.cached_value, value))
        )
        return Cache(keys, values, self.cache_index + key.shape[1])

    def spoil_overflow(self, y: Array) -> Array:
        """`[b, s, ...]` for the next tokens, with NaN for those that do not fit."""
        fits = self.positions(y.shape[1]) < self.capacity
        return jnp.where(fits.reshape(1, -1, *[1] * (y.ndim - 2)), y, jnp.nan)

    def rows(self, x: Array, count: int) -> Array:
        """Of a mask or a bias with a row for every position, those of the next `count` tokens."""
        if getattr(x, "ndim", 0) < 2 or x.shape[-2] in (1, count) or x.shape[-2] != self.capacity:
            return x
        return jnp.take(x, self.positions(count), -2, mode="clip")
