"""Tells XLA's partitioner how to split an op, which it would otherwise gather whole.

The rule comes from the op's `axes`. An axis stays split only if its shards cut no block; otherwise
it is gathered, so that the codes never depend on the number of devices.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec

from narrowcast_core.host import Array, Arrays, Host, Spec, Specs
from narrowcast_core.ops.op import Op, Shard

Labelled = Sequence[tuple[str, Spec]]


class _Shard(Shard):
    def __init__(self, mesh_axes: Mapping[str, tuple[str, ...]]) -> None:
        self._mesh_axes = mesh_axes

    def _names(self, letters: str) -> tuple[str, ...]:
        return tuple(
            name for letter in sorted(set(letters)) for name in self._mesh_axes.get(letter, ())
        )

    def splits(self, letters: str) -> bool:
        return bool(self._names(letters))

    def index(self, letter: str) -> Array:
        return jax.lax.axis_index(self._names(letter)) if self.splits(letter) else jnp.int32(0)

    def max(self, x: Array, letters: str) -> Array:
        return jax.lax.pmax(x, self._names(letters)) if self.splits(letters) else x

    def sum(self, x: Array, letters: str) -> Array:
        return jax.lax.psum(x, self._names(letters)) if self.splits(letters) else x


def _units(arrays: Labelled, multiples: Mapping[str, int], mesh: Sequence[int]) -> dict[str, int]:
    """For each axis that can be split, the most shards that it can have."""
    units = {}
    for letter, multiple in multiples.items():
        sizes = [spec.shape[labels.index(letter)] for labels, spec in arrays if letter in labels]
        if sizes and sizes[0] % multiple == 0:
            units[letter] = math.gcd(sizes[0] // multiple, *sizes)
    return {letter: n for letter, n in units.items() if n > 1 and _takes_whole_axes(n, mesh)}


def _takes_whole_axes(units: int, mesh: Sequence[int]) -> bool:
    """Shardy would otherwise split by a part of a mesh axis, which JAX cannot hand to a rule."""
    return all(
        math.gcd(units, size) == 1
        or (units % size == 0 and _takes_whole_axes(units // size, [*mesh[:i], *mesh[i + 1 :]]))
        for i, size in enumerate(mesh)
    )


def _rule(
    inputs: Labelled, outputs: Labelled, units: Mapping[str, int]
) -> tuple[str, dict[str, int]]:
    """Shardy's notation. An axis is its letter's units, times a remainder of its own."""
    sizes: dict[str, int] = {}
    names = (f"f{i}" for i in itertools.count())

    def axis(letter: str, size: int) -> str:
        if letter not in units:
            return next(names)
        if size == units[letter]:
            return letter
        sizes[rest := next(names)] = size // units[letter]
        sizes[letter] = units[letter]
        return f"({letter} {rest})"

    sides = [
        ", ".join(" ".join(map(axis, labels, spec.shape)) for labels, spec in side)
        for side in (inputs, outputs)
    ]
    # A factor that is a whole axis somewhere takes its size from there, and may not be given one.
    whole = {
        letter
        for labels, spec in (*inputs, *outputs)
        for letter, size in zip(labels, spec.shape, strict=True)
        if size == units.get(letter)
    }
    return " -> ".join(sides), {name: size for name, size in sizes.items() if name not in whole}


def _assign(
    mesh: Any, operands: Sequence[Any], inputs: Labelled, units: Mapping[str, int]
) -> dict[str, tuple[str, ...]]:
    """The mesh axes of each letter: those of its first operand that fit, and are still free."""
    chosen: dict[str, tuple[str, ...]] = {}
    for letter, count in units.items():
        taken = {name for names in chosen.values() for name in names}
        operand, labels = next(
            (x, labels) for x, (labels, _) in zip(operands, inputs, strict=True) if letter in labels
        )
        entry = (*operand.sharding.spec, *[None] * len(labels))[labels.index(letter)]
        names: tuple[str, ...] = ()
        for name in filter(None, entry if isinstance(entry, tuple) else (entry,)):
            if name not in taken and count % math.prod(mesh.shape[n] for n in (*names, name)) == 0:
                names += (name,)
        chosen[letter] = names
    return chosen


def partitioned(op: Op, specs: Specs, host: Host, mesh: Any) -> Callable[..., Arrays]:
    """`op` as a function of its operands that `host` runs on each device's shards."""
    axes, results = op.axes(specs), op.infer(specs)
    inputs, outputs = (
        [(labels, spec) for labels, spec in zip(*side, strict=True) if spec]
        for side in ((axes.inputs, specs), (axes.outputs, results))
    )
    sizes = [jax.device_count()] if mesh.empty else list(mesh.axis_sizes)
    units = _units([*inputs, *outputs], axes.multiples, sizes)

    def per_shard(mesh_axes: Mapping[str, tuple[str, ...]]) -> Callable[..., Arrays]:
        def run(*arrays: Array) -> Arrays:
            return _present(op.run_shard(host, _Shard(mesh_axes), _placed(arrays, specs)))

        return run

    def partition(mesh: Any, operands: Sequence[Any], _: Any) -> tuple[Any, ...]:
        mesh_axes = _assign(mesh, operands, inputs, units)

        def shardings(side: Labelled) -> tuple[NamedSharding, ...]:
            each = ([mesh_axes.get(letter) or None for letter in labels] for labels, _ in side)
            return tuple(NamedSharding(mesh, PartitionSpec(*entries)) for entries in each)

        def local(*arrays: Array) -> Arrays:
            # Under the caller's Explicit mesh, JAX would constrain the shards' own shardings.
            with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
                return per_shard(mesh_axes)(*arrays)

        return mesh, local, shardings(outputs), shardings(inputs)

    call = custom_partitioning(per_shard({}))
    rule, factors = _rule(inputs, outputs, units)
    call.def_partition(partition=partition, sharding_rule=rule, **factors)
    batchable = jax.custom_batching.sequential_vmap(call)
    return lambda *arrays: _placed(batchable(*_present(arrays)), results)


def _present(arrays: Arrays) -> Arrays:
    return tuple(x for x in arrays if x is not None)


def _placed(arrays: Arrays, specs: Specs) -> Arrays:
    remaining = iter(arrays)
    return tuple(spec and next(remaining) for spec in specs)


def mesh_of(arrays: Arrays) -> Any:
    """The abstract mesh that they are on. It is empty if their shardings are not yet known."""
    meshes = (jax.typeof(x).sharding.mesh for x in _present(arrays))
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())


def varying_axes(*arrays: Array) -> frozenset[str]:
    """Under `shard_map`, the mesh axes along which any of these differs from device to device."""
    return frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in _present(arrays)))


def vary(x: Array, axes: frozenset[str]) -> Array:
    missing = () if x is None else tuple(sorted(axes - varying_axes(x)))
    return jax.lax.pcast(x, missing, to="varying") if missing else x


def explicit_spec(x: Array) -> tuple[Any, ...]:
    """The Explicit mesh axes of each axis of `x`, which are part of its type."""
    spec = jax.typeof(x).sharding.spec
    return *spec, *[None] * (x.ndim - len(spec))


def product_spec(
    x: Sequence[Any], x_kept: Iterable[int], w: Sequence[Any], w_kept: Iterable[int]
) -> Any:
    """How a product is split over Explicit axes, from its operands' specs. `x` chooses first."""
    out = [x[axis] for axis in x_kept]
    out += [None if w[axis] in out else w[axis] for axis in w_kept]
    return PartitionSpec(*out)


def automatically(function: Callable[..., Any], arguments: Sequence[Any], out: Any) -> Any:
    """Calls `function` with any Explicit mesh axes left to the partitioner.

    `out` is the PartitionSpec of the result, or of each of them.
    """
    mesh = mesh_of(tuple(jax.tree.leaves(arguments)))
    if not mesh.explicit_axes:
        return function(*arguments)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=out)(
            *arguments
        )
