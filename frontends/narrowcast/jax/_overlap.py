"""Products that overlap the collectives of sequence parallelism.

The core has their mathematics. It runs inside a `shard_map`: the caller's, or else one made here.
"""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from narrowcast.jax._constraints import entries_for
from narrowcast.jax._logical import BATCH_AXES, SEQLEN_CP_AXES, SEQLEN_TP_AXES
from narrowcast.jax._mesh import current_mesh, global_mesh_resource, is_active
from narrowcast.jax._quantized import is_quantized
from narrowcast_core.checks import UnsupportedError, check_choice, check_integer
from narrowcast_core.collectives import Group
from narrowcast_core.host import Array, Arrays
from narrowcast_core.layers.fused import BIAS, W2, W, X
from narrowcast_core.layers.parallel import COLUMN, ROW, Split


class CollectiveOp(enum.Enum):
    """What a product does along the sequence: gathers its input, or scatters its result's sum."""

    NONE = enum.auto()
    ALL_GATHER = enum.auto()
    REDUCE_SCATTER = enum.auto()


@dataclass(frozen=True)
class CollectiveOpSet:
    """The collective that overlaps a forward product. Backward overlaps the other one.

    Attributes:
        chunks: how many pieces it goes in. Each travels while another is multiplied.
    """

    forward: CollectiveOp
    chunks: int = 4

    def __post_init__(self) -> None:
        check_choice("forward_collective_op", self.forward, tuple(CollectiveOp))
        check_integer("chunks", self.chunks, 1, 1024)

    @staticmethod
    def create(forward_collective_op: CollectiveOp, *, chunks: int = 4) -> "CollectiveOpSet":
        """The set for a product whose forward pass overlaps this collective."""
        return CollectiveOpSet(forward_collective_op, chunks)


class _IfManual(CollectiveOpSet):
    """A collective that is left to the partitioner, unless `shard_map` has taken its axis."""


noop_collective_op_set = CollectiveOpSet(CollectiveOp.NONE)
GATHER = CollectiveOpSet(CollectiveOp.ALL_GATHER)
SCATTER = CollectiveOpSet(CollectiveOp.REDUCE_SCATTER)
NOT_OVERLAPPED = _IfManual(GATHER.forward, 1), _IfManual(SCATTER.forward, 1)


def _maps_itself(x: Array, kernel: Any, transposed: bool) -> bool:
    """Whether `on_shards` can take these. If not, the partitioner makes the same collectives."""
    decoding = x.ndim > 1 and x.shape[int(x.ndim > 2 and not transposed)] == 1
    branches = is_quantized(kernel) and kernel.ndim > 2  # They lie one after another.
    empty = 0 in x.shape  # JAX 0.11's compiler can crash on that.
    # JAX cannot pass residuals out of a `shard_map` inside another.
    return not (decoding or branches or empty or current_mesh().manual_axes)


def split_for(given: object, x: Array, kernel: Any, transposed: bool) -> Split | None:
    """None if there is nothing to overlap, as without a mesh."""
    if not isinstance(given, CollectiveOpSet):
        raise TypeError(f"collective_op_set must come from CollectiveOpSet.create; got {given!r}")
    if given.forward is CollectiveOp.NONE or (mesh := current_mesh()).empty:
        return None
    name = global_mesh_resource().tpsp_resource
    if isinstance(given, _IfManual) and name not in mesh.manual_axes:
        return None
    if name is None:
        raise ValueError(
            f"{given.forward} runs along the mesh axis of sequence parallelism; name it, as in "
            "autocast(mesh_resource=MeshResource(tpsp_resource='model'))"
        )
    if not is_active(name) or not (name in mesh.manual_axes or _maps_itself(x, kernel, transposed)):
        return None
    mode = COLUMN if given.forward is CollectiveOp.ALL_GATHER else ROW
    return Split(Group(name, mesh.shape[name]), mode, True, given.chunks)


def pair(given: Any) -> tuple[CollectiveOpSet, ...]:
    """Checks those of an MLP."""
    sets = tuple(given) if isinstance(given, tuple | list) else (given,)
    ops = [each.forward if isinstance(each, CollectiveOpSet) else each for each in sets]
    if ops not in ([CollectiveOp.NONE] * 2, [GATHER.forward, SCATTER.forward]) or ops == [*sets]:
        raise ValueError(
            "collective_op_sets must be two CollectiveOpSets: ALL_GATHER and then REDUCE_SCATTER, "
            f"or both NONE; got {given!r}"
        )
    return sets


def _check_multiple(what: str, size: int, group: Group) -> None:
    if size % group.size:
        raise ValueError(
            f"the {group.size} devices along {group.name!r} must split {what} evenly; got {size}"
        )


def by_rank(x: Array, sequence: int, group: Group) -> Array:
    """With its tokens in the order of a gather: all of one device's, and then the next one's."""
    _check_multiple("the sequence", x.shape[sequence], group)
    parts = group.size, x.shape[sequence] // group.size
    apart = x.reshape(*x.shape[:sequence], *parts, *x.shape[sequence + 1 :])
    return jnp.moveaxis(apart, sequence, 0).reshape(x.shape)


def by_position(y: Array, sequence: int, group: Group) -> Array:
    """The reverse."""
    part = y.shape[sequence] // group.size
    apart = y.reshape(group.size, *y.shape[:sequence], part, *y.shape[sequence + 1 :])
    return jnp.moveaxis(apart, 0, sequence).reshape(y.shape)


def on_shards(
    layer: Callable[..., Array], split: Split, sequence: int, operands: Arrays, *rest: Any
) -> Array:
    """`layer(operands, *rest)`, on each device's shards."""
    x, w, mesh, name = operands[X], operands[W], current_mesh(), split.group.name
    tokens = x.ndim - 1
    names: list[Any] = [None] * x.ndim
    names[1 - sequence if tokens > 1 else 0] = BATCH_AXES
    names[sequence] = SEQLEN_CP_AXES, SEQLEN_TP_AXES
    _check_multiple("the sequence", x.shape[sequence], split.group)
    apart = [entry or () for entry in entries_for("the input", x.shape, names)[:tokens]]
    apart[sequence] = *(n for n in apart[sequence] if n != name), name
    whole = [tuple(n for n in entry if n != name) for entry in apart]
    features: list[Any] = [None] * (w.ndim - 2) + [name]
    specs: list[Any]
    if split.mode == ROW:
        specs, out = [[*whole, name], [name], [], [], [], [], []], apart
    else:
        specs = [apart, [None, *features], features, [name], [], [], []]
        out = whole + features if operands[W2] is None else apart
    _check_multiple("the features", w.shape[0 if split.mode == ROW else -1], split.group)
    bias = None if operands[BIAS] is None else operands[BIAS].reshape(w.shape[1:])
    operands = x, w, bias, *operands[W2:]

    def spec_of(each: Any, entries: list[Any]) -> Any:
        spec = PartitionSpec(*(entry or None for entry in entries))
        return each._leaf_specs(spec, mesh) if is_quantized(each) else spec

    in_specs = tuple(map(spec_of, operands, specs)), *[PartitionSpec()] * len(rest)
    mapped = jax.shard_map(layer, mesh=mesh, in_specs=in_specs, out_specs=spec_of(None, out))
    return mapped(operands, *rest)


def check_operands(operands: Arrays, x_kept: Sequence[int], w_summed: Sequence[int]) -> None:
    x = operands[X]
    if is_quantized(x) or x.ndim < 2 or [*x_kept] != [*range(x.ndim - 1)] or [*w_summed] != [0]:
        raise UnsupportedError(
            "an overlapped product sums the last axis of a plain x, which has a sequence, with the "
            f"first of the kernel; got shapes {x.shape} and {operands[W].shape}"
        )
