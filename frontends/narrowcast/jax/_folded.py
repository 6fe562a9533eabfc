"""A matrix that keeps the axes it was made from.

The ops work on matrices. But if `[batch, sequence]` or `[branches, features]` is split along its
second axis, no sharding of the joined axis says so, and XLA would gather it. So on a mesh the
arrays keep those axes, and each device joins only its own shards.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from narrowcast.jax._mesh import Entry
from narrowcast_core.host import Array


class Fold(NamedTuple):
    """How one axis of a matrix is held: as the axes `outer`, and then one for the rest.

    Args:
        in_products: for each of those, the mesh axes that split it where a product reads it.
        branches: the outer axis is a gated activation's, which needs all of it on each device.
    """

    outer: tuple[int, ...] = ()
    in_products: tuple[Entry, ...] = (None,)
    branches: bool = False

    @staticmethod
    def of(sizes: Sequence[int], entries: Sequence[Entry], run: int) -> "Fold":
        """Trailing axes are joined until they hold whole runs, so that no block spans two."""
        cuts = (i for i in reversed(range(len(sizes))) if math.prod(sizes[i:]) % run == 0)
        cut = next(cuts, 0)
        inner = entries[cut] if entries and not any(entries[cut + 1 :]) else None
        return Fold(tuple(sizes[:cut]), (*entries[:cut], inner))

    def shape(self, size: int) -> tuple[int, ...]:
        return *self.outer, size // math.prod(self.outer)


def folded_shape(shape: Sequence[int], folds: Sequence[Fold]) -> tuple[int, ...]:
    return tuple(n for size, fold in zip(shape, folds, strict=True) for n in fold.shape(size))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Folded:
    """A matrix or a vector, with as much of an array's interface as the core's layers use.

    If `turned`, it stands for the transpose of what `array` and `folds` describe. With `codes`, the
    array holds the bytes of that dtype.
    """

    array: Array
    folds: tuple[Fold, ...] = field(metadata={"static": True})
    turned: bool = field(default=False, metadata={"static": True})
    codes: str | None = field(default=None, metadata={"static": True})

    def in_order(self, by_axis: Sequence[Any]) -> Any:
        """From the order of the axes that it stands for to that of `folds`, or back."""
        return by_axis[::-1] if self.turned else by_axis

    @property
    def shape(self) -> tuple[int, ...]:
        sizes = iter(self.array.shape)
        joined = [math.prod(next(sizes) for _ in range(len(f.outer) + 1)) for f in self.folds]
        return tuple(self.in_order(joined))

    @property
    def dtype(self) -> Any:
        return jnp.dtype(self.codes or self.array.dtype)

    @property
    def T(self) -> "Folded":
        return replace(self, turned=not self.turned)

    def astype(self, dtype: Any) -> "Folded":
        return replace(self, array=self.array.astype(dtype))

    def __getitem__(self, index: tuple[slice, slice]) -> "Folded":
        """`x[:, :columns]`, which drops the padding. An axis that has any is not folded."""
        return replace(self, array=self.array[..., index[1]])

    def joined(self) -> Array:
        x = self.array.reshape(self.in_order(self.shape))
        return x.T if self.turned else x

    def axes(self, axis: int) -> tuple[int, ...]:
        """Those of `array` that make up this one of a matrix."""
        cut, every = len(self.folds[0].outer) + 1, tuple(range(self.array.ndim))
        return self.in_order((every[:cut], every[cut:]))[axis]  # type: ignore[no-any-return]


def as_folded(x: Any) -> Any:
    return x if x is None or isinstance(x, Folded) else Folded(x, (Fold(),) * x.ndim)


def unwrapped(x: Any) -> Array:
    return x.array if isinstance(x, Folded) else x
