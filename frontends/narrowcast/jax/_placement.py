"""How one call of a quantized layer lies on a mesh, and the Host that runs it there."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from narrowcast.jax import _manual, _partition
from narrowcast.jax._folded import Fold, Folded, as_folded, folded_shape, unwrapped
from narrowcast.jax._host import JaxHost, can_be_split, run_by_rule
from narrowcast.jax._mesh import (
    Entry,
    MeshResource,
    current_mesh,
    devices_along,
    global_mesh_resource,
    is_active,
)
from narrowcast_backends.dispatch import Device, Dispatcher
from narrowcast_core.cast import Cast
from narrowcast_core.host import Array, Arrays
from narrowcast_core.layers.operands import Held
from narrowcast_core.numerics.delayed import GRAD, INPUT, TENSORS, WEIGHT
from narrowcast_core.ops.op import Op, stored_labels
from narrowcast_core.ops.quantize import Quantize
from narrowcast_core.ops.transpose import Transpose

LETTERS = "mk", "kn", "n", "fo", "o", "k", "k"
"""The axes of a layer's operands. `n` has an activation's branches, and `f` is one of them."""
_HELD_LETTERS = "mk", "nk", "of"


class Side(NamedTuple):
    """The axes that make up one axis of a matrix, and how each is split where products read it."""

    sizes: Sequence[int]
    entries: Sequence[Entry]


class Placement(NamedTuple):
    """By default, that of a layer on one device.

    Args:
        folds: by letter. Without any, the operands are plain matrices.
        tight: see `SplitOp`.
        gathered: the tensors, by their rows of the delayed state, that products will gather.
        spreads: for each of those rows, how `shard_map` has split the tensor.
    """

    folds: tuple[tuple[str, Fold], ...] = ()
    tight: bool = False
    gathered: frozenset[int] = frozenset()
    spreads: tuple[_manual.Spread, ...] = ()

    def _of(self, letters: str) -> tuple[Fold, ...]:
        return tuple(dict(self.folds).get(letter, Fold()) for letter in letters)

    def shaped(self, x: Array, letters: str, sizes: dict[str, int]) -> Array:
        """`x`, whose axes are in order, in the shape that the layer takes."""
        return x.reshape(folded_shape([sizes[letter] for letter in letters], self._of(letters)))

    def wrapped(self, x: Array, letters: str) -> Any:
        """What `shaped` gave, as the Host takes it."""
        return Folded(x, self._of(letters)) if self.folds and x is not None else x

    def held(self, codes: Arrays, held: Sequence[Held | None], sizes: dict[str, int]) -> Arrays:
        """The same for the stored arrays of the operands that are held."""
        if not self.folds:
            return codes
        labels = [
            label
            for each, letters in zip(held, _HELD_LETTERS, strict=True)
            if each
            for cast, order in ((each.first, letters), (each.second, letters[::-1]))
            for label in stored_labels(cast, order)
        ]

        def fold(x: Array, letters: str) -> Folded:
            codes = x.dtype.name if x.dtype.name.startswith("float8") else None
            if codes:
                x = lax.bitcast_convert_type(x, jnp.uint8)
                x = x[:, : sizes[letters[1]]] if self.tight else x
            return _refolded(x, self._of(letters), codes)

        return tuple(None if x is None else fold(x, s) for x, s in zip(codes, labels, strict=True))

    @property
    def on_mesh(self) -> bool:
        return bool(self.folds or self.spreads)

    def host(self, dispatcher: Dispatcher, device: Device) -> JaxHost:
        return _MeshHost(dispatcher, device, self) if self.on_mesh else JaxHost(dispatcher, device)


def has_mesh(operands: Any) -> bool:
    return bool(max(_partition.mesh_of(operands).size, current_mesh().size) > 1)


def is_partitioned(operands: Any, on_kernels: bool) -> bool:
    """Without a mesh, XLA may yet have one. It can split the reference's operations by itself."""
    empty = any(leaf.size == 0 for leaf in jax.tree.leaves(operands))
    return can_be_split() and (on_kernels or has_mesh(operands)) and not empty


def folded(sides: dict[str, Side], casts: Iterable[Cast], gated: bool) -> Placement:
    """For a layer that XLA will partition."""
    casts = list(casts)
    tight = not any(c.packed or c.hadamard or c.block not in ((0, 0), (1, 0)) for c in casts)
    runs = (n or 1 for cast in casts for n in (*cast.block, cast.width(1)))
    run = 1 if tight else math.lcm(*runs)
    folds = {letter: Fold.of(*side, run) for letter, side in sides.items()}
    folds["n"] = folds["n"]._replace(branches=gated and bool(folds["n"].outer))
    return Placement(tuple(folds.items()), tight)


def gathered(
    rows: Side, summed: Iterable[Entry], kept: Iterable[Entry], mlp: bool
) -> frozenset[int]:
    """The tensors that products may gather. The entries are of the first weight's."""
    resource, found = global_mesh_resource(), set[int]()
    if is_active(resource.fsdp_resource) or resource == MeshResource():
        found |= {WEIGHT, TENSORS + WEIGHT}
    name = resource.tpsp_resource
    if is_active(name) and any(entry is not None for entry in rows.entries):
        if any(name in (entry or ()) for entry in kept):
            found |= {INPUT, TENSORS + GRAD} if mlp else {INPUT}
        if any(name in (entry or ()) for entry in summed):
            found.add(GRAD)
    return frozenset(found)


class _MeshHost(JaxHost):
    def __init__(self, dispatcher: Dispatcher, device: Device, placement: Placement) -> None:
        super().__init__(dispatcher, device)
        self._dispatcher, self._device, self._placement = dispatcher, device, placement

    def run(self, op: Op, *arrays: Any) -> Arrays:
        placement = self._placement
        if isinstance(op, Transpose) and self._turns(WEIGHT, op.cast, arrays[0]) and not op.padding:
            return arrays[0].T, arrays[1].T
        if not isinstance(op, Quantize):
            return self._run(op, arrays)
        if op.rows == op.cols and self._turns(op.slot, op.rows, arrays[0]):
            out = self.run(replace(op, cols=None, deferred=None), *arrays)
            return *out[:3], out[0].T, out[1].T, None, *out[6:]
        if placement.spreads:
            arrays = _manual.with_global_amaxes(self, op, placement.spreads[op.slot], arrays)
        *copies, state, sums = self._run(op, arrays)
        if placement.folds:
            copies = [x and _read_by_products(x) for x in copies]
        return *copies, unwrapped(state), sums

    def _run(self, op: Op, arrays: Arrays) -> Arrays:
        if not self._placement.folds:
            return super().run(op, *arrays)
        operands = map(as_folded, lax.stop_gradient(arrays))
        return run_by_rule(op, self._dispatcher, self._device, self._placement.tight, *operands)  # type: ignore[no-any-return]

    def _turns(self, slot: int, cast: Cast | None, x: Folded) -> bool:
        """Whether one copy, and so one gather, serves both: the other is transposed after it."""
        if slot not in self._placement.gathered or not cast or cast.packed or cast.stochastic:
            return False
        return cast.mirrors and (self._placement.tight or all(cast.width(n) == n for n in x.shape))

    def dot(self, a: Any, b: Any, dtype: str, bias: Any = None) -> Any:
        if not self._placement.folds:
            return super().dot(a, b, dtype, bias)
        y = self._contract(a.array, b.array, (a.axes(1), b.axes(1)))
        if bias is not None:
            y += lax.broadcast_to_rank(bias.array, y.ndim)
        return Folded(y.astype(dtype), (a.in_order(a.folds)[0], b.in_order(b.folds)[0]))


def _refolded(x: Array, folds: tuple[Fold, ...], codes: str | None) -> Folded:
    """Of a stored array, whose shards are runs of its joined axes.

    XLA would gather it to split an inner axis instead. It need not, by way of the other side.
    """
    mesh, shape = current_mesh(), folded_shape(x.shape, folds)
    for side, fold in enumerate(folds):
        names = fold.in_products[-1] if fold.outer and not mesh.empty else None
        if names and x.shape[1 - side] % devices_along(mesh, names) == 0:
            for split in side, 1 - side:
                x = _partition.hinted(x, [None, names] if split else [names, None])
    return _read_by_products(Folded(x.reshape(shape), folds, False, codes))


def _read_by_products(x: Folded) -> Folded:
    """`x`, split as its folds say. A product's rule sees to the axes that must stay whole."""
    mesh, entries = current_mesh(), [entry for fold in x.folds for entry in fold.in_products]
    if mesh.empty:
        return x
    sides = zip(x.array.shape, entries, strict=True)
    entries = [
        None if size % devices_along(mesh, entry) else entry or None for size, entry in sides
    ]
    return replace(x, array=_partition.hinted(x.array, entries))
