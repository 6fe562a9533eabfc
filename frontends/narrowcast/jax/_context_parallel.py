"""Context parallelism's options, and the order in which it deals tokens to the devices."""

import enum
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from narrowcast.jax import _mesh, _partition
from narrowcast_core.attention import context
from narrowcast_core.checks import check_choice, check_flag, check_integer, check_size
from narrowcast_core.collectives import Group
from narrowcast_core.host import Array

OPTIONS = (
    "context_parallel_axis",
    "context_parallel_causal_load_balanced",
    "context_parallel_strategy",
)


class CPStrategy(enum.Enum):
    """How keys and values reach the other devices' queries. The default is RING."""

    DEFAULT = 0
    ALL_GATHER = 1
    RING = 2


class ReorderStrategy(enum.Enum):
    """How tokens are dealt to `n` devices, so that a causal mask leaves each the same work.

    DualChunkSwap gives device `i` chunks `i` and `2n - 1 - i` of `2n`. Striped, which is for packed
    rows, deals them out in turn.
    """

    DualChunkSwap = 0
    Striped = 1


class Context(NamedTuple):
    """The devices that share each row."""

    group: Group
    balanced: bool
    ring: bool
    local: bool
    """Whether the caller is inside `shard_map`, and sees one device's tokens."""

    def total(self, length: int) -> int:
        """A whole row's length, from the one that the caller sees."""
        return length * self.group.size if self.local else length

    def check_length(self, name: str, length: int) -> None:
        size = self.group.size
        if self.balanced:
            context.check_length(name, self.total(length), size)
        elif self.total(length) % size:
            raise ValueError(
                f"context parallelism splits {name} over the {size} devices of the mesh axis "
                f"{self.group.name!r}, so it must be a multiple of {size} tokens long; "
                f"got {length}. Pad it"
            )

    def order(self, total: int) -> Array:
        """`[total]`: the place in its row of each token, when the devices' parts are joined."""
        return _dual_chunks(total, self.group.size) if self.balanced else jnp.arange(total)

    def own(self, x: Array, axis: int) -> Array:
        """Inside `shard_map`: this device's part of an axis that has all the tokens."""
        count = x.shape[axis] // self.group.size
        return lax.dynamic_slice_in_dim(x, lax.axis_index(self.group.name) * count, count, axis)

    def places(self, length: int) -> Array:
        """`[length]`: the place in its row of each token that the caller sees."""
        self.check_length("the sequence", length)
        order = self.order(self.total(length))
        return self.own(order, 0) if self.local else order


def options_of(layer: Any) -> dict[str, Any]:
    return {name: getattr(layer, name) for name in OPTIONS}


def check_options(axis: Any, balanced: Any, strategy: Any) -> bool:
    """Whether the strategy is the ring."""
    if not isinstance(axis, str | None):
        raise TypeError(f"context_parallel_axis must be the name of one mesh axis; got {axis!r}")
    check_flag("context_parallel_causal_load_balanced", balanced)
    name = strategy.upper() if isinstance(strategy, str) else strategy
    name = strategy.name if isinstance(strategy, CPStrategy) else name
    check_choice("context_parallel_strategy", name, tuple(CPStrategy.__members__))
    return bool(name != "ALL_GATHER")


def mesh_of(x: Array) -> Any:
    """The abstract mesh that is in force, or else the one that `x` is on. It may be empty."""
    mesh = _mesh.current_mesh()
    return _partition.mesh_of((x,)) if mesh.empty else mesh


def resolve(axis: Any, balanced: Any, strategy: Any, x: Array, decoding: bool) -> Context | None:
    """From the `context_parallel_*` options, for `x`, `[b, s, ...]`. None if rows are whole."""
    ring = check_options(axis, balanced, strategy)
    name, mesh = axis or _mesh.global_mesh_resource().cp_resource, mesh_of(x)
    local = _mesh.bound_size(name)
    if not name or (mesh.empty and not local):
        if balanced:
            missing = "a mesh: call it under jax.set_mesh" if name else "a context_parallel_axis"
            raise ValueError(
                "with context_parallel_causal_load_balanced=True the order of the tokens depends "
                f"on the number of devices, so it needs {missing}"
            )
        return None
    if not local:
        _mesh.check_axes("context_parallel_axis", name, mesh)
    group = Group(name, local or mesh.shape[name])
    # A MeshResource alone does not rule out decoding: that is left to the partitioner.
    if group.size == 1 or (not (axis or balanced or local) and (decoding or x.shape[1] == 1)):
        return None
    if decoding:
        raise ValueError(
            f"context parallelism, here over {name!r}, takes no KV cache or query_offset; decode "
            "without the context_parallel options, and with whole rows on each device"
        )
    return Context(group, balanced, ring, bool(local))


def of_layer(layer: Any, x: Array, decoding: bool) -> Context | None:
    axis, balanced, strategy = options_of(layer).values()
    return resolve(axis, balanced, strategy, x, decoding)


def _dual_chunks(total: int, size: int) -> Array:
    count = total // size
    return context.position(jnp.arange(count), count, jnp.arange(size)[:, None], size).reshape(-1)


def _reorder(x: Array, strategy: Any, size: Any, axis: Any, stripe: Any, inverse: bool) -> Array:
    x = jnp.asarray(x)
    check_choice("strategy", strategy, tuple(ReorderStrategy))
    size = check_size("cp_size", size)
    axis = check_integer("seq_dim", axis, -x.ndim, x.ndim - 1) % x.ndim
    total = x.shape[axis]
    if strategy is ReorderStrategy.DualChunkSwap:
        if stripe is not None:
            raise ValueError(f"stripe_size={stripe!r} goes only with ReorderStrategy.Striped")
        context.check_length(f"axis {axis}", total, size)
    else:
        stripe = 1 if stripe is None else check_size("stripe_size", stripe)
        if total % (size * stripe):
            raise ValueError(
                f"with cp_size={size} and stripe_size={stripe}, axis {axis} must be a multiple of "
                f"{size * stripe} tokens long; got {total}. Pad it"
            )

    def permute(x: Array) -> Array:
        if stripe is None:
            order = _dual_chunks(total, size)
        else:
            turns = jnp.arange(total).reshape(total // (size * stripe), size, stripe)
            order = turns.swapaxes(0, 1).reshape(total)
        return jnp.take(x, jnp.argsort(order) if inverse else order, axis, unique_indices=True)

    return _partition.automatically(permute, (x,), PartitionSpec(*_partition.explicit_spec(x)))


def reorder_causal_load_balancing(
    tensor: Array,
    strategy: ReorderStrategy,
    cp_size: int,
    seq_dim: int,
    stripe_size: int | None = None,
) -> Array:
    """Puts whole rows in the order that `context_parallel_causal_load_balanced=True` expects.

    `stripe_size` is how many tokens Striped deals at a time; by default, one.
    """
    return _reorder(tensor, strategy, cp_size, seq_dim, stripe_size, False)


def inverse_reorder_causal_load_balancing(
    tensor: Array,
    strategy: ReorderStrategy,
    cp_size: int,
    seq_dim: int,
    stripe_size: int | None = None,
) -> Array:
    """Undoes `reorder_causal_load_balancing` with the same arguments."""
    return _reorder(tensor, strategy, cp_size, seq_dim, stripe_size, True)
