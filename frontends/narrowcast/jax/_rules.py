"""Tells XLA's partitioner how to split an op, which it would otherwise gather whole."""

import hashlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from narrowcast import __version__
from narrowcast.jax import _partition
from narrowcast.jax._mesh import Entry, Names
from narrowcast.jax._split_op import Place, SplitOp, Splitting
from narrowcast_core.host import Array, Arrays, Host

Seen = Sequence[tuple[Place, Sequence[Names]]]
"""Arrays, each with the mesh axes that XLA has given its axes."""


def _in_products(place: Place) -> list[Entry]:
    return [None] * sum(place.mapped) + [e for fold in place.folds for e in fold.in_products]


def _limits(whole: SplitOp) -> dict[str, Names]:
    """The only mesh axes that a product's factors may have, where the caller has said."""
    return {
        factor: entry
        for place in (whole.operands if whole.is_product else ())
        for factor, entry in zip(place.factors, _in_products(place), strict=True)
        if entry is not None
    }


def _notation(whole: SplitOp, mesh: Any) -> str:
    """Shardy's. Shardings spread between the axes that have one name."""
    limits, unrelated = _limits(whole), (f"x{i}" for i in itertools.count())
    sizes = [size for size in mesh.shape.values() if size > 1] or [1]
    fitting = (f for f, units in whole.units.items() if any(units % size == 0 for size in sizes))
    shared = {factor for factor in fitting if limits.get(factor) != ()}

    def names(place: Place, related: bool) -> str:
        return " ".join(f if related and f in shared else next(unrelated) for f in place.factors)

    operands = (names(place, not whole.follows_sum(place)) for place in whole.operands)
    return f"{', '.join(operands)} -> {', '.join(names(place, True) for place in whole.results)}"


def _decoded(x: Any, mesh: Any) -> list[Names]:
    """The whole mesh axes that split each axis of `x`. JAX's own reading fails on parts of one."""
    found: list[list[tuple[int, str]]] = [[] for _ in x.shape]
    sharding = getattr(x, "sharding", None) and x.sharding._to_xla_hlo_sharding(x.ndim)
    if sharding is None or not sharding.is_tiled():
        return [()] * x.ndim
    tiles = sharding.tile_assignment_dimensions()
    order = np.argsort(sharding.tile_assignment_devices()).reshape(mesh.axis_sizes)
    place = np.stack(np.unravel_index(order, tiles), -1)  # Of each device's tile.
    for axis, name in enumerate(mesh.axis_names):
        steps = np.unique(np.diff(place, axis=axis).reshape(-1, len(tiles)), axis=0)
        if len(steps) == 1 and np.count_nonzero(steps) == 1 and steps.argmax() < x.ndim:
            found[steps.argmax()].append((-steps.max(), name))
    return [tuple(name for _, name in sorted(each)) for each in found]


def _wishes(seen: Seen) -> Iterator[tuple[str, Names]]:
    return (wish for place, names in seen for wish in zip(place.factors, names, strict=True))


def _choose(whole: SplitOp, operands: Seen, results: Seen, sizes: Mapping[str, int]) -> Splitting:
    """An op follows its operands. A product follows its result, unless both split their sum."""
    limits, chosen = _limits(whole), dict[str, Names]()

    def grant(wishes: Iterable[tuple[str, Names]]) -> None:
        for factor, wanted in wishes:
            taken = {name for names in chosen.values() for name in names}
            names: Names = ()
            for name in wanted if factor in whole.units and factor not in chosen else ():
                fits = whole.units[factor] % math.prod(map(sizes.__getitem__, (*names, name))) == 0
                if fits and name not in taken and name in limits.get(factor, wanted):
                    names += (name,)
            if names:
                chosen[factor] = names

    if not whole.is_product:
        grant(_wishes(operands))
        return Splitting(chosen, {})
    codes = [each for each in operands if each[0].index in (0, 3)]
    lhs, rhs = (dict(_wishes([each])) for each in codes)
    summed = [factor for factor in lhs if factor[0] == "k"]
    grant((factor, tuple(n for n in lhs[factor] if n in rhs[factor])) for factor in summed)
    grant(_wishes(results))
    grant(sorted(_wishes(codes), key=lambda wish: wish[0] in summed))
    free, scattered = [name for factor in summed for name in chosen.get(factor, ())], {}
    ((place, wanted),) = results
    for factor, size, names in zip(place.factors, place.shape, wanted, strict=True):
        had = chosen.get(factor, ())
        more = tuple(itertools.takewhile(free.__contains__, names[len(had) :]))
        fits = size % math.prod(map(sizes.__getitem__, had + more)) == 0
        if more and fits and names[: len(had)] == had and factor[0] in "mn":
            scattered[factor] = more
    return Splitting(chosen, scattered)


def _spec(place: Place, splitting: Splitting, summed: bool) -> PartitionSpec:
    return PartitionSpec(*(names or None for names in splitting.of(place, summed)))


def _specs(whole: SplitOp, splitting: Splitting) -> tuple[tuple[PartitionSpec, ...], ...]:
    """Of the operands, and of the results."""
    return (
        tuple(_spec(place, splitting, whole.follows_sum(place)) for place in whole.operands),
        tuple(_spec(place, splitting, True) for place in whole.results),
    )


def _by_partitioner(whole: SplitOp, host: Host, around: Any, left: Any) -> Callable[..., Arrays]:
    def partition(mesh: Any, operands: Sequence[Any], results: Sequence[Any]) -> tuple[Any, ...]:
        # JAX shows no mesh inside `shard_map`, or if none of the program's arguments is on it.
        if around.manual_axes or (mesh.empty and not around.empty):
            devices = np.reshape(operands[0].sharding._device_assignment, around.axis_sizes)
            mesh = Mesh(devices, around.axis_names)
        seen_on = left if around.manual_axes else mesh  # XLA shows only the axes that are left.
        seen = [
            [(place, _decoded(x, seen_on)) for place, x in zip(*side, strict=True)]
            for side in ((whole.operands, operands), (whole.results, results))
        ]
        splitting = _choose(whole, seen[0], seen[1], mesh.shape)

        def local(*arrays: Array) -> Any:
            # Under the caller's Explicit mesh, JAX would constrain the shards' own shardings.
            with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
                return whole.on_shards(host, splitting)(*arrays)

        given, made = jax.tree.map(lambda s: NamedSharding(seen_on, s), _specs(whole, splitting))
        return mesh, local, made, given

    # The inner `jit` holds the constants, which `custom_partitioning` does not allow.
    call = custom_partitioning(lambda *arrays: jax.jit(_unsplit(whole, host))(*arrays))
    call.def_partition(
        partition=partition,
        infer_sharding_from_operands=lambda *given: partition(*given)[2],  # Without Shardy.
        sharding_rule=lambda mesh, *_: _notation(whole, mesh),
        decode_shardings=False,
    )

    def named(*arrays: Array) -> Any:
        return call(*arrays)

    # The program holds only the rule's address, which JAX's persistent cache may be told to ignore.
    # It would then take ops of the same shapes for one another, were it not for this name.
    content = repr((__version__, whole, host))
    named.__name__ = f"op_{hashlib.sha256(content.encode()).hexdigest()[:20]}"
    return jax.jit(named)


def _by_names(whole: SplitOp, host: Host, around: Any) -> Callable[..., Arrays]:
    """Splits every op as the layer's products are to be split, and gathers any other axis."""
    seen = [
        [(place, [entry or () for entry in _in_products(place)]) for place in side]
        for side in (whole.operands, whole.results)
    ]
    splitting = _choose(whole, seen[0], seen[1], around.shape)
    given, made = _specs(whole, splitting)
    options: Any = {"axis_names": set(around.auto_axes), "check_vma": False}
    run = jax.shard_map(whole.on_shards(host, splitting), in_specs=given, out_specs=made, **options)
    return _varying_alike(run)


def partitioned(whole: SplitOp, host: Host) -> Callable[..., Arrays]:
    """The op as a function of its operands' carriers, which `host` runs on each device's shards."""
    around = jax.sharding.get_abstract_mesh()
    sizes = {name: around.shape[name] for name in around.auto_axes if around.shape[name] > 1}
    if around.manual_axes and len(sizes) != 1:  # A rule could not tell those axes apart.
        call = _by_names(whole, host, around)
    else:
        call = _by_partitioner(whole, host, around, AbstractMesh((*sizes.values(),), (*sizes,)))
    batchable = jax.custom_batching.custom_vmap(call)

    @batchable.def_vmap
    def _(size: int, batched: Sequence[bool], *arrays: Array) -> tuple[Arrays, tuple[bool, ...]]:
        run = (partitioned if size else _unsplit)(whole.mapped(size, batched), host)
        return run(*arrays), (True,) * len(whole.results)

    return batchable


def _unsplit(whole: SplitOp, host: Host) -> Callable[..., Arrays]:
    return _varying_alike(whole.on_shards(host, Splitting({}, {})))


def _varying_alike(function: Callable[..., Arrays]) -> Callable[..., Arrays]:
    """JAX takes the results of a custom call to be the same on every device."""

    def run(*arrays: Array) -> Arrays:
        varying = _partition.varying_axes(*arrays)
        return tuple(_partition.vary(x, varying) for x in function(*arrays))

    return run
