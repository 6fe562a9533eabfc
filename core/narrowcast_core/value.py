"""Frozen values that are named by their content."""

import functools
import hashlib


class Value:
    """Base of `@dataclass(frozen=True, eq=False)` classes that key the hot path's caches.

    The name is computed once, and is the same in every process, so it can also stand for the value
    in a compiled graph.
    """

    @functools.cached_property
    def name(self) -> str:
        digest = hashlib.sha256(repr(self).encode()).hexdigest()[:20]
        return f"{type(self).__name__.lower()}_{digest}"

    def __hash__(self) -> int:
        return hash(self.name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Value) and self.name == other.name
