"""The arrays of an attention call, and what it needs from a framework to compute on them."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeAlias

from narrowcast_core.host import Array

PADDING = -1
"""The segment of a token that belongs to no sequence."""

Along: TypeAlias = Callable[[Array, int], Array]
"""An array and one of its axes -> an array."""


class Arithmetic(Protocol):
    """Like a Host, but gradients flow through it."""

    @property
    def xp(self) -> Any: ...

    def astype(self, x: Array, dtype: str) -> Array: ...

    def arange(self, size: int, like: Array) -> Array:
        """int32, on the device of `like`."""

    def detach(self, x: Array) -> Array: ...

    def einsum(self, subscripts: str, a: Array, b: Array, dtype: str) -> Array:
        """Summed in fp32, as fp32. The operands may be rounded to `dtype` first."""

    def search(self, ordered: Array, values: Array) -> Array:
        """Row by row, how many of `ordered` are at most each of `values`."""

    def gather(self, table: Array, index: Array) -> Array:
        """Row by row, `table[index]`."""


class Tokens(NamedTuple):
    """Where each query, or each key, stands. Both arrays are `[batch or 1, tokens]`."""

    position: Array
    """Among the keys of its sequence."""
    segment: Array = None
    """Which of its row's sequences it is in, or PADDING. None if each row is one sequence."""

    def map(self, f: Callable[[Array], Array]) -> "Tokens":
        return Tokens(f(self.position), None if self.segment is None else f(self.segment))


class Operands(NamedTuple):
    """Axes are batch, queries or keys (s, t), heads or groups, and the size of a head."""

    query: Array
    """`[b, s, h, d]`."""
    key: Array
    """`[b, t, g, d]`. Query head `i` reads group `i // (h / g)`."""
    value: Array
    queries: Any = None
    """Tokens. They may be absent for whole rows, until `visibility.located` fills them in."""
    keys: Any = None
    hidden: Array = None
    """True where hidden; four axes that broadcast to `[b, h, s, t]`, as the next two have."""
    bias: Array = None
    slopes: Array = None
    """ALiBi's, the same for every key."""
    sinks: Array = None
    """`[h]`, fp32: the logit of one more key, whose value is zero."""

    def along_queries(self, f: Along) -> "Operands":
        """Applies `f` to each array that has an axis of queries."""
        return self._along(f, 2)._replace(
            query=f(self.query, 1), queries=self.queries.map(lambda x: f(x, 1))
        )

    def along_keys(self, f: Along) -> "Operands":
        return self._along(f, 3)._replace(
            key=f(self.key, 1), value=f(self.value, 1), keys=self.keys.map(lambda x: f(x, 1))
        )

    def _along(self, f: Along, axis: int) -> "Operands":
        hidden, bias, slopes = (
            x if x is None or x.shape[axis] == 1 else f(x, axis)
            for x in (self.hidden, self.bias, self.slopes)
        )
        return self._replace(hidden=hidden, bias=bias, slopes=slopes)
