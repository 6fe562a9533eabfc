"""One product of a layer: `y = x @ w.T + bias`, and its gradients.

Each of `x`, `w` and the gradient of `y` arrives as the operands of a prologue.
"""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

from narrowcast_core.cast import Cast
from narrowcast_core.host import Array, Arrays, Host
from narrowcast_core.numerics.delayed import GRAD, INPUT, WEIGHT
from narrowcast_core.ops.apply import Apply
from narrowcast_core.ops.dequantize import Dequantize
from narrowcast_core.ops.matmul import Matmul, add_terms
from narrowcast_core.ops.prologue import PLAIN, Prologue
from narrowcast_core.ops.quantize import Quantize
from narrowcast_core.plan import Plan

_ABSENT = None, None, None
CODES = 6
"""The arrays in a `Copies`, and in what a product saves for backward."""


class Copies(NamedTuple):
    """A tensor's quantized copies, each as codes, scales and tensor scale."""

    rows: Arrays
    cols: Arrays


class Gradient(NamedTuple):
    """The gradient of `y`, in the forms that backward needs."""

    copies: Copies
    values: Array
    db: Array


class _Quantizer:
    """A `Quantize` op, with all that the hot path would otherwise ask of it worked out."""

    def __init__(
        self,
        casts: tuple[Cast | None, Cast | None],
        slot: int,
        prologue: Prologue,
        swap: bool = False,
        defer: bool = False,
        sums: str | None = None,
    ) -> None:
        rows, cols = casts[::-1] if swap else casts
        second = int(not swap)
        self.op = Quantize(rows, cols, slot, prologue, sums, second if defer and casts[1] else None)
        self.later = self.op.resume(second)
        self.swap, self.needed = swap, bool(rows or cols)
        self.delayed = bool(self.op.delayed_max)

    def __call__(
        self, host: Host, source: Arrays, state: Array, key: Array
    ) -> tuple[Copies, Array, Array]:
        """The copies, the state, and any column sums."""
        if not self.needed:
            return Copies(_ABSENT, _ABSENT), state, None
        # The key goes to every op, used or not, so that a compiler draws it in the forward pass.
        given = state if self.delayed else None
        out = host.run(self.op, source[0], given, key, None, None, *source[1:])
        copies = Copies(out[3:6], out[:3]) if self.swap else Copies(out[:3], out[3:6])
        return copies, out[6] if self.delayed else state, out[7]

    def cols(self, host: Host, source: Arrays, saved: Arrays, key: Array) -> Arrays:
        """The second copy: as it was saved or, if it was deferred, made now."""
        if saved[0] is not None:
            return saved
        notes = (saved[1], None) if self.swap else (None, saved[1])
        out = host.run(self.later, source[0], None, key, *notes, *source[1:])
        return out[:3] if self.swap else out[3:6]


@dataclass(frozen=True)
class Linear:
    """One configuration of the product. It works out its ops once, so keep it.

    `state` is the delayed state and `key` the random key; each is None where the plan has no use
    for it. Both passes return the state with their amaxes recorded.

    Args:
        plan: None computes everything in high precision.
        dtype: of the output, the bias, and the operands of high-precision products.
        dx, dw, db: the dtype of each gradient, or None if it is not wanted.
        input_major: the weight is `[in, out]`, as in Flax, not `[out, in]`.
        keep_input, keep_weight: backward makes that tensor's second copy from the original, with
            the forward pass's scales, so its codes are not held in between.
        prologues: of the input, the weight and the gradient.
        first_slot: the input's row of the state. The weight's and the gradient's follow it.
    """

    plan: Plan | None
    dtype: str
    dx: str | None
    dw: str | None
    db: str | None
    input_major: bool = False
    keep_input: bool = False
    keep_weight: bool = False
    prologues: tuple[Prologue, Prologue, Prologue] = PLAIN, PLAIN, PLAIN
    first_slot: int = 0

    @functools.cached_property
    def _fprop(self) -> Matmul | None:
        return Matmul(self.plan.fprop, self.dtype) if self.plan else None

    @functools.cached_property
    def _dgrad(self) -> Matmul | None:
        return (
            Matmul(self.plan.dgrad, self.dx) if self.plan and self.plan.dgrad and self.dx else None
        )

    @functools.cached_property
    def _wgrad(self) -> Matmul | None:
        if not (self.plan and self.plan.wgrad and self.dw):
            return None
        return Matmul(self.plan.wgrad.swapped() if self.input_major else self.plan.wgrad, self.dw)

    @functools.cached_property
    def _quantizers(self) -> tuple[_Quantizer, _Quantizer, _Quantizer]:
        x, w, g = self.plan.pairs(bool(self.dx), bool(self.dw)) if self.plan else [(None, None)] * 3
        slot, (of_x, of_w, of_g) = self.first_slot, self.prologues
        return (
            _Quantizer(x, slot + INPUT, of_x, defer=self.keep_input),
            _Quantizer(w, slot + WEIGHT, of_w, self.input_major, defer=self.keep_weight),
            _Quantizer(g, slot + GRAD, of_g, sums=self.db),
        )

    @functools.cached_property
    def _dequantizes(self) -> bool:
        return bool(self.plan and self.plan.dequantize_saved)

    @functools.cached_property
    def reads_input(self) -> bool:
        """Whether backward needs the original."""
        return bool(self.dw) and (self.keep_input if self._wgrad else not self._dequantizes)

    @functools.cached_property
    def reads_weight(self) -> bool:
        return bool(self.dx) and (self.keep_weight if self._dgrad else not self._dequantizes)

    def delayed_maxima(self) -> tuple[float, ...]:
        """For each row of the state, the format maximum that it is fitted to; 0 if it is unused."""
        whole = replace(self, dx=self.dtype, dw=self.dtype)
        return tuple(quantizer.op.delayed_max for quantizer in whole._quantizers)

    def quantize_weight(
        self, host: Host, w: Arrays, state: Array, key: Array
    ) -> tuple[Copies, Array]:
        return self._quantizers[WEIGHT](host, w, state, key)[:2]

    def forward(
        self,
        host: Host,
        x: Arrays,
        w: Arrays,
        bias: Array,
        state: Array,
        key: Array,
        weight: Copies | None = None,
    ) -> tuple[Array, Arrays, Array]:
        """The output, the codes to save, and the state. `weight` is `w`, already quantized."""
        inputs, state, _ = self._quantizers[INPUT](host, x, state, key)
        if weight is None:
            weight, state = self.quantize_weight(host, w, state, key)
        if bias is not None:
            bias = host.astype(bias, self.dtype)
        if self._fprop:
            (y,) = host.run(self._fprop, *inputs.rows, *weight.rows, bias, None)
        else:
            sides = self._original(host, INPUT, x), self._original(host, WEIGHT, w)
            y = self._dot(host, *sides, self.dtype, bias)
        saved_x = self._save(self._wgrad, inputs) if self.dw else _ABSENT
        saved_w = self._save(self._dgrad, weight) if self.dx else _ABSENT
        return y, (*saved_x, *saved_w), state

    def _save(self, product: Matmul | None, copies: Copies) -> Arrays:
        return copies.cols if product else copies.rows if self._dequantizes else _ABSENT

    def take_gradient(
        self, host: Host, g: Arrays, state: Array, key: Array
    ) -> tuple[Gradient, Array]:
        """The first half of backward, after which `g` can be freed."""
        copies, state, db = self._quantizers[GRAD](host, g, state, key)
        precise = (self.dx and not self._dgrad) or (self.dw and not self._wgrad)
        prologue, sums = self.prologues[GRAD], self.db if db is None else None
        values = g[0] if precise else None
        if sums or (precise and prologue != PLAIN):
            made, summed = host.run(Apply(prologue, sums), *g)
            values, db = values if made is None else made, summed if sums else db
        return Gradient(copies, values, db), state

    def backward(
        self,
        host: Host,
        g: Gradient,
        x: Arrays,
        w: Arrays,
        saved: Arrays,
        features: int,
        key: Array,
        into: Array = None,
    ) -> tuple[Array, Array, Array]:
        """dx, dw and db. `features` is the input's width; dw includes any `into`."""
        dx = dw = None
        if self._dgrad:
            w = self._quantizers[WEIGHT].cols(host, w, saved[3:], key)
            (dx,) = host.run(self._dgrad, *g.copies.rows, *w, None, None)
        elif self.dx:
            weight = self._restore(host, WEIGHT, w, saved[3:], features)
            dx = self._dot(host, g.values, weight.T, self.dx)
        if self._wgrad:
            x = self._quantizers[INPUT].cols(host, x, saved[:3], key)
            sides = (*x, *g.copies.cols) if self.input_major else (*g.copies.cols, *x)
            (dw,) = host.run(self._wgrad, *sides, None, into)
        elif self.dw:
            sides = g.values.T, self._restore(host, INPUT, x, saved[:3], features).T
            dw = self._dot(host, sides[self.input_major], sides[not self.input_major], self.dw)
            dw = add_terms(host, dw, None, into, self.dw)
        return dx, dw, g.db

    def _original(self, host: Host, tensor: int, source: Arrays) -> Array:
        """The input or the weight in high precision, as `[any, features]`."""
        prologue = self.prologues[tensor]
        values = source[0] if prologue == PLAIN else host.run(Apply(prologue), *source)[0]
        return values.T if tensor == WEIGHT and self.input_major else values

    def _restore(
        self, host: Host, tensor: int, source: Arrays, saved: Arrays, features: int
    ) -> Array:
        """The same for a high-precision gradient, which may be meant to use the codes."""
        if self.plan is None or not self.plan.dequantize_saved:
            return self._original(host, tensor, source)
        cast = self.plan.fprop.rhs if tensor == WEIGHT else self.plan.fprop.lhs
        return host.run(Dequantize(cast, self.dtype), *saved)[0][:, :features]

    def _dot(self, host: Host, a: Array, b: Array, dtype: str, bias: Array = None) -> Array:
        return host.dot(host.astype(a, self.dtype), host.astype(b, self.dtype), dtype, bias)
