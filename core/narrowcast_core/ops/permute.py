"""Copying each token to its experts' rows, and summing the copies back.

Both go by `slots`, int32 `[tokens, choices]`: the row that holds each copy. A negative slot is no
copy. One past the last row is a copy that was lost, and its token comes back as NaN. No two slots
name the same row.
"""

from dataclasses import dataclass

from narrowcast_core.formats import FLOAT_MAX
from narrowcast_core.host import Array, Arrays, Host, Spec, Specs, check_float
from narrowcast_core.ops.op import Axes, Op
from narrowcast_core.ops.prologue import check_operand


def _matrices(x: Spec | None, slots: Spec | None) -> tuple[Spec, Spec]:
    if x is None or len(x.shape) != 2:
        raise ValueError(f"only the rows of a matrix can be permuted; got {x}")
    if slots is None or len(slots.shape) != 2 or slots.dtype != "int32":
        raise ValueError(f"the map of rows must be an int32 matrix; got {slots}")
    return x, slots


def _check_floats(name: str, spec: Spec | None, shape: tuple[int, ...]) -> None:
    check_operand(name, spec, *shape, optional=True)


def _take(host: Host, x: Array, index: Array) -> Array:
    """`x[index]` of a matrix, for a vector of indices; zeros where there is no such row."""
    rows, cols = x.shape
    inside = (index >= 0) & (index < rows)
    return host.rows(host.pad(x, rows + 1, cols), host.xp.where(inside, index, rows))


def _column(x: Array) -> Array:
    return x.reshape(-1)[:, None]


def owners(host: Host, slots: Array, rows: int) -> Array:
    """For each row, the position in the flattened `slots` that names it, or -1."""
    flat = slots.reshape(-1)
    index = host.xp.where((flat >= 0) & (flat < rows), flat, rows)
    return host.add_rows(host.arange(flat.shape[0], flat) + 1, index, rows + 1)[:rows] - 1


@dataclass(frozen=True, eq=False)
class Spread(Op):
    """`x`, slots, room, values, weights, `y` -> the rows, their values, and the dots.

    `x` is `[tokens, width]`, of any dtype. `room` is any vector with an entry for each row: only
    its length is read, which can then be symbolic. A row that no slot names is zero. The rest is
    optional, and `values` and `weights` are shaped as `slots`. Each copy takes its value along,
    and is multiplied by its weight. The dots are those of each token with its rows of `y`.

    It is the gradient of `Collect`, and the dots are that of its weights.
    """

    def infer(self, specs: Specs) -> Specs:
        (x, slots), (room, values, weights, y) = _matrices(*specs[:2]), specs[2:]
        if x.shape[0] != slots.shape[0]:
            raise ValueError(f"there are {x.shape[0]} tokens, but the map has {slots.shape[0]}")
        if room is None or len(room.shape) != 1 or (y and not weights):
            raise ValueError(f"{self} needs a vector for its room, and weights for any dots")
        out = Spec((room.shape[0], x.shape[1]), x.dtype)
        _check_floats("the probabilities", values, slots.shape)
        _check_floats("the probabilities", weights, slots.shape)
        _check_floats("the permuted tokens", y, out.shape)
        if weights:
            check_float("a weighted token", x.dtype)
        return out, values and Spec(room.shape, values.dtype), y and weights

    def reference(self, host: Host, arrays: Arrays) -> Arrays:
        x, slots, room, values, weights, y = arrays
        owner, dots = owners(host, slots, room.shape[0]), None
        out = _take(host, x, owner // max(slots.shape[1], 1))
        if weights is not None:
            wide = host.astype(out, "float32")
            if y is not None:
                dots = _column((wide * host.astype(y, "float32")).sum(1))
                dots = _take(host, dots, slots.reshape(-1)).reshape(slots.shape)
                dots = host.astype(dots, host.spec(weights).dtype)
            weight = host.astype(_take(host, _column(weights), owner), "float32")
            out = host.astype(wide * weight, host.spec(x).dtype)
        return out, None if values is None else _take(host, _column(values), owner)[:, 0], dots

    def axes(self, specs: Specs) -> Axes:
        wide = ".." if specs[-1] else ".h"
        return Axes((wide, "..", ".", "..", "..", ".."), (wide, ".", ".."), {"h": 1})


@dataclass(frozen=True, eq=False)
class Collect(Op):
    """`y`, slots, weights, values -> each token's sum of its rows of `y`, and the slots' values.

    The sum is in fp32, in the order of the rows, each times its weight if there are any. `values`
    has one for each row. With one slot a token and no weights, this is a plain gather: `y` may
    have any dtype, and rows may repeat.
    """

    @staticmethod
    def copies(specs: Specs) -> bool:
        return specs[2] is None and _matrices(*specs[:2])[1].shape[1] == 1

    def infer(self, specs: Specs) -> Specs:
        (y, slots), (weights, values) = _matrices(*specs[:2]), specs[2:]
        _check_floats("the probabilities", weights, slots.shape)
        _check_floats("the probabilities", values, y.shape[:1])
        if not self.copies(specs):
            check_float("a token to sum", y.dtype)
        return Spec((slots.shape[0], y.shape[1]), y.dtype), values and Spec(
            slots.shape, values.dtype
        )

    def reference(self, host: Host, arrays: Arrays) -> Arrays:
        y, slots, weights, values = arrays
        xp, (tokens, choices), dtype = host.xp, slots.shape, host.spec(y).dtype
        if weights is None and choices == 1:
            out = _take(host, y, slots[:, 0])
        else:
            owner, terms = owners(host, slots, y.shape[0]), host.astype(y, "float32")
            if weights is not None:
                terms = terms * host.astype(_take(host, _column(weights), owner), "float32")
            token = xp.where(owner < 0, tokens, owner // max(choices, 1))
            out = host.astype(host.add_rows(terms, token, tokens + 1)[:tokens], dtype)
        lost = slots >= y.shape[0]
        if dtype in FLOAT_MAX:
            out = xp.where(lost.any(1)[:, None], xp.nan, out)
        if values is not None:
            values = _take(host, _column(values), slots.reshape(-1)).reshape(slots.shape)
            values = xp.where(lost, xp.nan, values)
        return out, values

    def axes(self, specs: Specs) -> Axes:
        return Axes((".h", "..", "..", "."), (".h", ".."), {"h": 1})
