"""Context parallelism's options, and the devices that share each row."""

import enum
from typing import Any, NamedTuple

import jax.numpy as jnp

from narrowcast.jax import _mesh, _partition
from narrowcast.jax._collectives import own_part
from narrowcast_core.attention import context
from narrowcast_core.checks import check_choice, check_flag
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
        return dual_chunks(total, self.group.size) if self.balanced else jnp.arange(total)

    def places(self, length: int) -> Array:
        """`[length]`: the place in its row of each token that the caller sees."""
        self.check_length("the sequence", length)
        order = self.order(self.total(length))
        return own_part(order, 0, self.group.name) if self.local else order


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


def resolve(axis: Any, balanced: Any, strategy: Any, x: Array, decoding: bool) -> Context | None:
    """From the `context_parallel_*` options, for `x`, `[b, s, ...]`. None if rows are whole."""
    ring = check_options(axis, balanced, strategy)
    name, mesh = axis or _mesh.global_mesh_resource().cp_resource, _partition.mesh_around(x)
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


def dual_chunks(total: int, size: int) -> Array:
    """`Context.order`, when `size` devices each hold two chunks of a row."""
    count = total // size
    return context.position(jnp.arange(count), count, jnp.arange(size)[:, None], size).reshape(-1)
