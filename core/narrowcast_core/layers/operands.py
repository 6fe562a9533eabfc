"""Where a product's operands come from: quantized as it runs, or held as codes already."""

from dataclasses import replace
from typing import NamedTuple, TypeAlias

from narrowcast_core.arranged import Turned, arranged
from narrowcast_core.cast import Cast
from narrowcast_core.host import Array, Arrays, Host
from narrowcast_core.layout import ABSENT
from narrowcast_core.ops.dequantize import Dequantize
from narrowcast_core.ops.prologue import Prologue
from narrowcast_core.ops.quantize import Quantize
from narrowcast_core.ops.transpose import transposed
from narrowcast_core.quantized import Quantized, as_matrix, copy_of

Casts: TypeAlias = tuple[Cast | None, Cast | None]
"""Of a tensor as the forward product reads it, and of its transpose. None where none is needed."""

NO_MAXIMA = None, None


class Copies(NamedTuple):
    """A tensor's quantized copies, each as codes, scales and tensor scale."""

    rows: Arrays
    cols: Arrays


class Held(NamedTuple):
    """An input or a weight that arrives as the six arrays of a `Layout`.

    The first copy is `[any, features]`, as the forward product reads it.
    """

    first: Cast
    second: Cast | None
    features: int

    @staticmethod
    def of(q: Quantized) -> tuple["Held", Arrays] | None:
        """With the arrays. None if only the transpose is held, in blocks that cannot turn."""
        layout, features = q._layout, as_matrix(q.shape, q._split)[1]
        if not layout.transposed:
            return Held(layout.first, layout.second, features), q._stored
        cast = layout.second or layout.first
        rows = copy_of(q, cast, False)
        return rows and (Held(cast, layout.first, features), (*rows, *q._stored[:3]))


def _turns(first: Cast | None, second: Cast | None) -> bool:
    return second is not None and first in (None, second) and second.plain_tensor


def _unvouched(cast: Cast | None) -> Cast | None:
    """Held scales may have been loaded from a file, and so need not be powers of two."""
    return replace(cast, scale="float32") if cast and cast.scale == "pow2" else cast


class Quantizer:
    """A `Quantize` op, with all that the hot path would otherwise ask of it worked out."""

    def __init__(
        self,
        casts: Casts,
        slot: int,
        prologue: Prologue,
        swap: bool = False,
        defer: bool = False,
        sums: str | None = None,
        turn: bool = False,
    ) -> None:
        """With `turn`, one copy serves as both, if it has one scale and none is deferred."""
        one = casts[1]
        self.casts, self.once = casts, turn and not defer and _turns(*casts)
        if self.once and one:
            self.casts, casts = (casts[0], arranged(Turned, one)), (one, None)
        rows, cols = casts[::-1] if swap else casts
        self._second = second = int(swap == self.once)  # Which of the op's copies backward reads.
        self.op = Quantize(rows, cols, slot, prologue, sums, second if defer and casts[1] else None)
        self.later = self.op.resume(second)
        self.swap, self.needed = swap, bool(rows or cols)
        self.delayed = bool(self.op.delayed_max)

    def __call__(
        self, host: Host, source: Arrays, state: Array, key: Array, maxima: Arrays = NO_MAXIMA
    ) -> tuple[Copies, Array, Array]:
        """The copies, the state, and any column sums. `maxima` are those of `op.amax`, if known."""
        if not self.needed:
            return Copies(ABSENT, ABSENT), state, None
        # The key goes to every op, used or not, so that a compiler draws it in the forward pass.
        given = state if self.delayed else None
        key = self._key(host, self.op, source, key)
        out = host.run(self.op, source[0], given, key, *maxima, *source[1:])
        copies = Copies(out[3:6], out[:3]) if self.swap else Copies(out[:3], out[3:6])
        if self.once:
            copies = Copies(copies.rows, copies.rows)
        return copies, out[6] if self.delayed else state, out[7]

    def cols(self, host: Host, source: Arrays, saved: Arrays, key: Array) -> Arrays:
        """The second copy: as it was saved or, if it was deferred, made now."""
        if saved[0] is not None:
            return saved
        notes = (None, saved[1]) if self._second else (saved[1], None)
        key = self._key(host, self.later, source, key)
        out = host.run(self.later, source[0], None, key, *notes, *source[1:])
        return out[3:6] if self._second else out[:3]

    def _key(self, host: Host, op: Quantize, source: Arrays, key: Array) -> Array:
        return key


class Holder:
    """Stands where a `Quantizer` would, and gives the held codes, whatever their Cast.

    Only a Hadamard transform must be the plan's, since it cancels with the other operand's. A copy
    that is missing or has another one is made from the first copy's values.
    """

    once = False

    def __init__(self, held: Held, wanted: Casts) -> None:
        (first, second, _), (rows, cols) = held, wanted
        given = _unvouched(first), _unvouched(second)
        self.held = held
        self.keeps = (
            rows is None or rows.hadamard == first.hadamard,
            bool(cols and second and cols.hadamard == second.hadamard),
        )
        self.turns = bool(cols and not cols.hadamard and first.mirrors)
        if rows:
            rows = given[0] if self.keeps[0] else rows.standalone()
        if cols:
            cols = given[1] if self.keeps[1] else given[0] if self.turns else cols.standalone()
        self.casts = rows, cols

    def __call__(
        self, host: Host, source: Arrays, state: Array, key: Array, maxima: Arrays = NO_MAXIMA
    ) -> tuple[Copies, Array, Array]:
        """In place of the second copy comes what backward will make it from."""
        rows = source[:3]
        if not self.keeps[0]:
            rows = self._again(host, Quantize(self.casts[0], None), rows)[:3]
        return Copies(rows, source[3:] if self.keeps[1] else source[:3]), state, None

    def cols(self, host: Host, source: Arrays, saved: Arrays, key: Array) -> Arrays:
        if self.keeps[1]:
            return saved
        if self.turns:
            return transposed(host, self.held.first, saved, self.held.features)
        return self._again(host, Quantize(None, self.casts[1]), saved)[3:6]

    def values(self, host: Host, first: Arrays, dtype: str) -> Array:
        """The first copy, dequantized."""
        cast, _, features = self.held
        (x,) = host.run(Dequantize(cast, dtype), *first)
        return x if cast.width(features) == features else x[:, :features]

    def _again(self, host: Host, op: Quantize, first: Arrays) -> Arrays:
        return host.run(op, self.values(host, first, "float32"), None, None, None, None)
