"""Meshes of virtual devices, and the collectives in a compiled program."""

import math
import re
from typing import NamedTuple

import jax
from jax.sharding import AxisType, NamedSharding

from narrowcast.jax.sharding import global_shard_guard

_COLLECTIVE = re.compile(
    r"= (.*?) (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(?:-start)?\("
)
_ARRAY = re.compile(r"([a-z]+(\d*)\w*)\[([\d,]*)\]")


class Moved(NamedTuple):
    """One result of a collective, on one device."""

    kind: str
    dtype: str
    shape: tuple[int, ...]
    bytes: int


def make_mesh(kind=AxisType.Auto, **sizes):
    return jax.make_mesh((*sizes.values(),), (*sizes,), (kind,) * len(sizes))


def collectives(compiled, *kinds):
    found = []
    for results, kind in _COLLECTIVE.findall(compiled.as_text()):
        for dtype, bits, sizes in _ARRAY.findall(results):
            shape = tuple(map(int, filter(None, sizes.split(","))))
            found.append(Moved(kind, dtype, shape, math.prod(shape) * int(bits or 8) // 8))
    return [each for each in found if each.kind in kinds or not kinds]


def put(mesh, tree, specs):
    """`specs` has a PartitionSpec for each leaf, or is a prefix."""
    return jax.device_put(tree, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))


def compiled_on(mesh, resource, function, *arguments):
    with jax.set_mesh(mesh), global_shard_guard(resource):
        return jax.jit(function).lower(*arguments).compile()


def gathered_bytes(compiled):
    return sum(each.bytes for each in collectives(compiled, "all-gather"))
