"""What the core asks of a framework's collectives."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol, TypeAlias

from narrowcast_core.host import Array

Started: TypeAlias = Any
"""A collective in flight. It must be waited for, and its operand not changed until then."""


class Group(NamedTuple):
    """A PyTorch process group, by its name, or a JAX mesh axis inside `shard_map`."""

    name: str
    size: int


class Collectives(Protocol):
    """Each only starts, so that work can overlap it. Those that do not add take any dtype."""

    def index(self, group: Group) -> int | Array:
        """This device's rank. JAX knows it only as a traced scalar."""

    def all_reduce(self, x: Array, group: Group) -> Started:
        """The sum."""

    def all_max(self, x: Array, group: Group) -> Started:
        """Of fp32 magnitudes. They are compared as integers, so that a NaN always wins."""

    def all_gather(self, x: Array, group: Group) -> Started:
        """Every rank's `x`, joined along axis 0."""

    def reduce_scatter(self, x: Array, group: Group) -> Started:
        """This rank's part, along axis 0, of the sum."""

    def all_to_all(self, x: Array, group: Group) -> Started:
        """Part `i` of axis 0 goes to rank `i`, and comes from it."""

    def shift(self, x: Array, group: Group, by: int = 1) -> Started:
        """Around the ring: the `x` of the rank that is `by` before this one."""

    def wait(self, started: Started) -> Array: ...
