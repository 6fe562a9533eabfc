"""The little that the core and the backends need from a framework."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

from narrowcast_core.formats import FLOAT_MAX

if TYPE_CHECKING:
    from narrowcast_core.collectives import Collectives
    from narrowcast_core.ops.op import Op

Array: TypeAlias = Any
"""A torch tensor or a JAX array. None stands for an operand or a result that is absent."""
Arrays: TypeAlias = tuple[Array, ...]


class Spec(NamedTuple):
    """A contiguous array's shape, and its dtype as both frameworks name it."""

    shape: tuple[int, ...]
    dtype: str


Specs: TypeAlias = tuple[Spec | None, ...]


def check_float(name: str, dtype: str) -> None:
    if dtype not in FLOAT_MAX:
        raise TypeError(f"{name} has dtype {dtype}; convert it to one of {', '.join(FLOAT_MAX)}")


class Host(Protocol):
    @property
    def xp(self) -> Any:
        """`torch` or `jax.numpy`. Use only what the two spell alike, with positional axes."""

    @property
    def collectives(self) -> Collectives: ...

    def run(self, op: Op, *arrays: Array) -> Arrays:
        """Runs `op` on the backend for its operands' device."""

    def spec(self, x: Array) -> Spec: ...

    def dtype_name(self, dtype: Any) -> str: ...

    def contiguous(self, x: Array) -> Array: ...

    def astype(self, x: Array, dtype: str) -> Array: ...

    def bitcast(self, x: Array, dtype: str) -> Array:
        """Between dtypes of one size."""

    def constant(self, values: Sequence[Any] | float, dtype: str, like: Array) -> Array:
        """On the device of `like`."""

    def arange(self, size: int, like: Array) -> Array:
        """int32, on the device of `like`."""

    def pad(self, x: Array, rows: int, cols: int) -> Array:
        """Grows a matrix to `[rows, cols]` with zeros."""

    def take(self, table: Array, index: Array) -> Array:
        """`table[index]`, for a uint8 index."""

    def rows(self, x: Array, index: Array) -> Array:
        """`x[index]`, of any dtype, for integers that are in range."""

    def add_rows(self, x: Array, index: Array, size: int) -> Array:
        """`size` rows: each sums those of `x` whose `index`, which is in range, names it."""

    def put(self, x: Array, index: Array, value: Array) -> Array:
        """`x`, with `value` at that one index. It may take the memory of `x`."""

    def scan(
        self, step: Callable[[Arrays, Arrays], tuple[Arrays, Arrays]], carry: Arrays, xs: Arrays
    ) -> tuple[Arrays, Arrays]:
        """`carry, y = step(carry, x)` along axis 0, which is not empty. The `y` come stacked."""

    def divide(self, a: Array | float, b: Array) -> Array:
        """One IEEE division. Both frameworks may turn `/` into a reciprocal and a product."""

    def settle(self, x: Array) -> Array:
        """`x`, rounded to its dtype: a compiler may not regroup or widen arithmetic across it."""

    def after(self, x: Array, other: Array) -> Array:
        """`x`, of which a compiler may make no use until it has computed `other`."""

    def column_sums(self, x: Array, dtype: str) -> Array:
        """Summed in fp32, as `dtype`."""

    def sigmoid(self, x: Array) -> Array: ...

    def dot(self, a: Array, b: Array, dtype: str, bias: Array = None) -> Array:
        """`a @ b.T + bias` as `dtype`, summed in fp32. All three share a high-precision dtype."""

    def scaled_dot(
        self,
        a: Array,
        a_scale: Array,
        b: Array,
        b_scale: Array,
        bias: Array,
        dtype: str,
        fast: bool,
    ) -> Array:
        """The framework's FP8 product `a @ b.T + bias`, with scales `[1, 1]` or `[rows, 1]`."""
