"""One product of a layer: `y = x @ w.T + bias`, and its gradients.

Each of `x`, `w` and the gradient of `y` arrives as the operands of a prologue. The first two may
instead be held as codes.
"""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

from narrowcast_core.host import Array, Arrays, Host
from narrowcast_core.layers.operands import Copies, Held, Holder, Quantizer
from narrowcast_core.layout import ABSENT
from narrowcast_core.numerics.delayed import GRAD, INPUT, WEIGHT
from narrowcast_core.ops.apply import Apply
from narrowcast_core.ops.dequantize import Dequantize
from narrowcast_core.ops.matmul import Matmul, add_terms
from narrowcast_core.ops.prologue import PLAIN, Prologue
from narrowcast_core.plan import Plan, Product

CODES = 6
"""The arrays in a `Copies`, and in what a product saves for backward."""


class Gradient(NamedTuple):
    """The gradient of `y`, in the forms that backward needs."""

    copies: Copies
    values: Array
    db: Array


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
        held: for the input and the weight, how it arrives if that is as codes.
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
    held: tuple[Held | None, Held | None] = None, None

    def _reading(self, product: Product, tensor: int, copy: int) -> Product:
        """`product`, whose right operand is that copy of that tensor, under the Cast it has."""
        return replace(product, rhs=self._quantizers[tensor].casts[copy] or product.rhs)

    @functools.cached_property
    def _fprop(self) -> Matmul | None:
        if self.plan is None:
            return None
        product = self._reading(self.plan.fprop.swapped(), INPUT, 0).swapped()
        return Matmul(self._reading(product, WEIGHT, 0), self.dtype)

    @functools.cached_property
    def _dgrad(self) -> Matmul | None:
        if not (self.plan and self.plan.dgrad and self.dx):
            return None
        return Matmul(self._reading(self.plan.dgrad, WEIGHT, 1), self.dx)

    @functools.cached_property
    def _wgrad(self) -> Matmul | None:
        if not (self.plan and self.plan.wgrad and self.dw):
            return None
        product = self._reading(self.plan.wgrad, INPUT, 1)
        return Matmul(product.swapped() if self.input_major else product, self.dw)

    @functools.cached_property
    def _quantizers(self) -> tuple[Quantizer | Holder, Quantizer | Holder, Quantizer]:
        x, w, g = self.plan.pairs(bool(self.dx), bool(self.dw)) if self.plan else [(None, None)] * 3
        slot, (of_x, of_w, of_g) = self.first_slot, self.prologues
        held_x, held_w = self.held
        return (
            Holder(held_x, x)
            if held_x
            else Quantizer(x, slot + INPUT, of_x, defer=self.keep_input),
            Holder(held_w, w)
            if held_w
            else Quantizer(w, slot + WEIGHT, of_w, self.input_major, defer=self.keep_weight),
            Quantizer(g, slot + GRAD, of_g, sums=self.db),
        )

    @functools.cached_property
    def _dequantizes(self) -> bool:
        return bool(self.plan and self.plan.dequantize_saved)

    @functools.cached_property
    def reads_input(self) -> bool:
        """Whether backward needs the original."""
        wanted = self.dw and not self.held[INPUT]
        return bool(wanted) and (self.keep_input if self._wgrad else not self._dequantizes)

    @functools.cached_property
    def reads_weight(self) -> bool:
        wanted = self.dx and not self.held[WEIGHT]
        return bool(wanted) and (self.keep_weight if self._dgrad else not self._dequantizes)

    def delayed_maxima(self) -> tuple[float, ...]:
        """For each row of the state, the format maximum that it is fitted to; 0 if it is unused."""
        pairs = self.plan.pairs() if self.plan else [(None, None)] * 3
        return tuple(Quantizer(casts, 0, PLAIN).op.delayed_max for casts in pairs)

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
        saved_x = self._save(INPUT, self._wgrad, x, inputs) if self.dw else ABSENT
        saved_w = self._save(WEIGHT, self._dgrad, w, weight) if self.dx else ABSENT
        return y, (*saved_x, *saved_w), state

    def _save(self, tensor: int, product: Matmul | None, source: Arrays, copies: Copies) -> Arrays:
        if self.held[tensor] and not product:
            return source[:3]
        return copies.cols if product else copies.rows if self._dequantizes else ABSENT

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
        if isinstance(holder := self._quantizers[tensor], Holder):
            return holder.values(host, source[:3], self.dtype)
        prologue = self.prologues[tensor]
        values = source[0] if prologue == PLAIN else host.run(Apply(prologue), *source)[0]
        return values.T if tensor == WEIGHT and self.input_major else values

    def _restore(
        self, host: Host, tensor: int, source: Arrays, saved: Arrays, features: int
    ) -> Array:
        """The same for a high-precision gradient, which may be meant to use the codes."""
        if self.held[tensor]:
            return self._original(host, tensor, saved)
        if self.plan is None or not self.plan.dequantize_saved:
            return self._original(host, tensor, source)
        cast = self.plan.fprop.rhs if tensor == WEIGHT else self.plan.fprop.lhs
        return host.run(Dequantize(cast, self.dtype), *saved)[0][:, :features]

    def _dot(self, host: Host, a: Array, b: Array, dtype: str, bias: Array = None) -> Array:
        return host.dot(host.astype(a, self.dtype), host.astype(b, self.dtype), dtype, bias)
