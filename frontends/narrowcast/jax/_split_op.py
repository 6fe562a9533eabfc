"""An op on global arrays, and what each device runs for a given way of splitting them.

Each axis of each array is a *factor*, named from the op's `axes`. A factor stays split only if its
shards cut no block; otherwise it is gathered, so the codes never depend on the number of devices.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from narrowcast.jax._collectives import largest
from narrowcast.jax._folded import Fold, Folded, folded_shape
from narrowcast.jax._mesh import Names
from narrowcast_core.cast import round_up
from narrowcast_core.host import Array, Arrays, Host, Spec, Specs
from narrowcast_core.ops.matmul import Matmul
from narrowcast_core.ops.op import Axes, Op, Shard
from narrowcast_core.ops.prologue import Activated, ActivationGradient
from narrowcast_core.ops.transpose import Transpose

_FP8_WIDTH = 16
_ADDED = 6
"""From here on, a product's operands are added to its result."""


class Place(NamedTuple):
    """An operand or a result, by its position. Its factors' names begin with their letters."""

    index: int  # type: ignore[assignment]
    dtype: str
    shape: tuple[int, ...]
    factors: tuple[str, ...]
    folds: tuple[Fold, ...]
    turned: bool = False
    mapped: tuple[bool, ...] = ()
    """For each `vmap` around the op, the outermost first, whether this has an axis for it."""

    @property
    def carrier(self) -> str:
        """Codes travel as bytes, since XLA may widen FP8 for a collective."""
        return "uint8" if self.dtype.startswith("float8") else self.dtype


class Splitting(NamedTuple):
    """The mesh axes of each factor. `scattered` splits a product's sum further, as it is taken."""

    factors: Mapping[str, Names]
    scattered: Mapping[str, Names]

    def of(self, place: Place, summed: bool) -> list[Names]:
        more = self.scattered if summed else {}
        return [self.factors.get(f, ()) + more.get(f, ()) for f in place.factors]


def _gated(op: Op) -> bool:
    prologue = getattr(op, "prologue", None)
    return isinstance(prologue, Activated) and bool(prologue.activation.second)


def _axes(op: Any, specs: Specs, first: Folded) -> Axes:
    if _gated(op) and first.folds[1].branches:  # Then each branch splits as a lone one would.
        lone = replace(op.prologue.activation, second=None)
        op = replace(op, prologue=replace(op.prologue, activation=lone))
    return op.axes(specs)  # type: ignore[no-any-return]


def _padded(spec: Spec) -> Spec:
    if not spec.dtype.startswith("float8"):
        return spec
    return spec._replace(shape=(spec.shape[0], round_up(spec.shape[1], _FP8_WIDTH)))


@dataclass(frozen=True)
class SplitOp:
    """Make one with `of`.

    Args:
        units: for each factor that can be split, the most shards that it can have.
        tight: no cast has blocks, and the global codes have no padding. Each device pads its own,
            so shards may have any size.
        sizes: for each letter, those of its factors.
    """

    op: Op
    arity: tuple[int, int]
    operands: tuple[Place, ...]
    results: tuple[Place, ...]
    units: Mapping[str, int]
    tight: bool
    sizes: Mapping[str, tuple[int, ...]]

    @staticmethod
    def of(op: Op, arrays: Sequence[Folded | None], tight: bool) -> "SplitOp":
        present = [(i, x) for i, x in enumerate(arrays) if x is not None]
        specs = operand_specs(arrays, tight)
        axes, due = _axes(op, specs, present[0][1]), op.infer(specs)
        along: dict[str, tuple[Fold, int]] = {}
        for i, x in present:
            for letter, fold, size in zip(
                axes.inputs[i], x.in_order(x.folds), x.shape, strict=True
            ):
                along.setdefault(letter, (fold, size))
        along.pop(".", None)
        if "c" in along and _gated(op) and not isinstance(op.prologue, ActivationGradient):  # type: ignore[attr-defined]
            along["c"] = Fold((), along["c"][0].in_products[-1:]), along["c"][1] // 2

        def factors(labels: str, folds: Sequence[Fold]) -> Iterator[str]:
            for letter, fold in zip(labels, folds, strict=True):
                yield from (
                    "." if fold.branches else f"{letter}{i}" for i in range(len(fold.outer))
                )
                yield letter

        def operand(i: int, x: Folded) -> Place:
            names = tuple(factors(x.in_order(axes.inputs[i]), x.folds))
            return Place(i, x.dtype.name, x.array.shape, names, x.folds, x.turned)

        def result(i: int, spec: Spec) -> Place:
            sides = zip(axes.outputs[i], spec.shape, strict=True)
            found = [(along.get(letter, (Fold(), size)), size) for letter, size in sides]
            folds = tuple(fold for (fold, _), _ in found)
            shape = folded_shape([true if tight else size for (_, true), size in found], folds)
            return Place(i, spec.dtype, shape, tuple(factors(axes.outputs[i], folds)), folds)

        operands = tuple(operand(i, x) for i, x in present)
        results = tuple(result(i, spec) for i, spec in enumerate(due) if spec)
        multiples = dict.fromkeys(axes.multiples, 1) if tight else axes.multiples
        if tight and isinstance(op, Transpose):
            op, multiples = replace(op, padding=0), {"r": 1, "c": 1}
        units = _units((*operands, *results), multiples)
        sizes = {letter: fold.shape(size) for letter, (fold, size) in along.items()}
        return SplitOp(op, (len(arrays), len(due)), operands, results, units, tight, sizes)

    @property
    def is_product(self) -> bool:
        return isinstance(self.op, Matmul)

    def follows_sum(self, operand: Place) -> bool:
        return self.is_product and operand.index >= _ADDED

    def mapped(self, size: int, batched: Sequence[bool]) -> "SplitOp":
        """Under one more `vmap`."""
        factor = f"v{len(self.results[0].mapped)}"

        def more(place: Place, has: bool) -> Place:
            return place._replace(
                shape=(size,) * has + place.shape,
                factors=(factor,) * has + place.factors,
                mapped=(has, *place.mapped),
            )

        return replace(
            self,
            operands=tuple(map(more, self.operands, batched)),
            results=tuple(more(place, True) for place in self.results),
            units={factor: size, **self.units},
        )

    def on_shards(self, host: Host, splitting: Splitting) -> Callable[..., Arrays]:
        """The function of one device's operands, as their carriers, that gives its results."""

        def run(*arrays: Array) -> Arrays:
            operands: list[Array] = [None] * self.arity[0]
            for place, x in zip(self.operands, arrays, strict=True):
                x = Folded(host.bitcast(x, place.dtype), place.folds, place.turned).joined()
                shape = _padded(host.spec(x)).shape if self.tight else x.shape
                operands[place.index] = x if shape == x.shape else host.pad(x, *shape)
            results = self.op.run_shard(host, _Shard(self, splitting), tuple(operands))
            return tuple(
                host.bitcast(_refolded(results[p.index], p, splitting.of(p, True)), p.carrier)
                for p in self.results
            )

        levels = reversed(list(zip(*(place.mapped for place in self.operands), strict=True)))
        in_axes = (tuple(0 if has else None for has in level) for level in levels)
        return functools.reduce(jax.vmap, in_axes, run)


def operand_specs(arrays: Sequence[Any], tight: bool) -> Specs:
    """As the op sees them."""
    specs = (None if x is None else Spec(x.shape, x.dtype.name) for x in arrays)
    return tuple(_padded(spec) if spec and tight else spec for spec in specs)


def _units(places: Sequence[Place], multiples: Mapping[str, int]) -> dict[str, int]:
    sizes: dict[str, list[int]] = {}
    for place in places:
        for factor, size in zip(place.factors, place.shape, strict=True):
            sizes.setdefault(factor, []).append(size)
    units = {}
    for letter, multiple in multiples.items():
        for factor in (factor for factor in sizes if factor[0] == letter):
            count, rest = divmod(sizes[factor][0], multiple if factor == letter else 1)
            units[factor] = 1 if rest else math.gcd(count, *sizes[factor])
    return {factor: count for factor, count in units.items() if count > 1}


def _refolded(x: Array, place: Place, names: Sequence[Names]) -> Array:
    """One device's result, without the padding that only its shard needed."""
    sides = list(zip(place.shape, names, strict=True))[sum(place.mapped) :]
    shape = [size // math.prod(map(lax.axis_size, axes)) for size, axes in sides]
    joined = Folded(jax.ShapeDtypeStruct(shape, x.dtype), place.folds).shape
    return x[tuple(map(slice, joined))].reshape(shape)


class _Shard(Shard):
    def __init__(self, whole: SplitOp, splitting: Splitting) -> None:
        self._whole, self._splitting = whole, splitting

    def _names(self, letters: str) -> Names:
        factors = self._splitting.factors
        mine = (f for f in self._whole.units if f[0] in letters and f in factors)
        return tuple(name for factor in mine for name in factors[factor])

    def splits(self, letters: str) -> bool:
        return bool(self._names(letters))

    def index(self, letter: str) -> Array:
        return lax.axis_index(self._names(letter)) if self.splits(letter) else jnp.int32(0)

    def place(self, letter: str, size: int) -> tuple[Array, tuple[tuple[int, int], ...]]:
        sizes = self._whole.sizes.get(letter, ())
        factors = [*(f"{letter}{i}" for i in range(len(sizes) - 1)), letter]
        origin, gaps, run, stride = jnp.int32(0), [], 1, 1
        for factor, whole in reversed(list(zip(factors, sizes, strict=False))):
            names = self._splitting.factors.get(factor, ())
            part = whole // math.prod(map(lax.axis_size, names))
            if names:
                origin += lax.axis_index(names) * part * stride
            if names and factor != factors[0]:
                gaps.append((run * part, (whole - part) * stride))
            run, stride = run * part, stride * whole
        return origin, tuple(gaps)

    def max(self, x: Array, letters: str) -> Array:
        return largest(x, self._names(letters))

    def sum(self, x: Array, letters: str) -> Array:
        names, scattered = self._names(letters), self._splitting.scattered
        if scattered:
            (place,) = self._whole.results
            x = _refolded(x, place, self._splitting.of(place, False))
            for axis, factor in enumerate(place.factors[sum(place.mapped) :]):
                if more := scattered.get(factor):
                    x = lax.psum_scatter(x, more, scatter_dimension=axis, tiled=True)
                    names = tuple(name for name in names if name not in more)
            x = Folded(x, place.folds).joined()
        return lax.psum(x, names) if names else x
