"""One product of a layer: `y = x @ w.T + bias`, and its gradients.

Each of `x`, `w` and the gradient of `y` arrives as the operands of a prologue. The first two may
instead be held as codes.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from narrowcast_core.host import Array, Arrays, Host
from narrowcast_core.layers.exchange import Times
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
    shape: tuple[int, int] = 0, 0
    """Known only where it is split over devices."""
    turn: Callable[[Arrays], Arrays] | None = None
    """Makes the second copy from the first, if that has been left until it is needed."""

    def side(self, quantized: bool, copy: int) -> Arrays:
        """As an operand: that copy's codes and scales or, alone, its values."""
        if not quantized:
            return (self.values,)
        return self.turn(self.copies.rows) if copy and self.turn else self.copies[copy]


@dataclass(frozen=True)
class Products:
    """One configuration of a product and its gradients. It works out its ops once, so keep it.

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
        postponed: in place of dw, backward gives the six arrays from which to compute it later.
        turned: the products can read a matrix with one scale either way, so it gets one copy.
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
    postponed: bool = False
    turned: bool = False

    def _reading(self, product: Product, tensor: int, copy: int) -> Product:
        """`product`, whose right operand is that copy of that tensor, under the Cast it has."""
        return replace(product, rhs=self._quantizers[tensor].casts[copy] or product.rhs)

    @functools.cached_property
    def _fprop(self) -> Matmul | None:
        if not (self.plan and self.plan.fprop):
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
        product = self._reading(self.plan.wgrad.swapped(), GRAD, 1).swapped()
        product = self._reading(product, INPUT, 1)
        return Matmul(product.swapped() if self.input_major else product, self.dw)

    @functools.cached_property
    def _quantizers(self) -> tuple[Quantizer | Holder, Quantizer | Holder, Quantizer]:
        x, w, g = self.plan.pairs(bool(self.dx), bool(self.dw)) if self.plan else [(None, None)] * 3
        slot, (of_x, of_w, of_g) = self.first_slot, self.prologues
        (held_x, held_w), make = self.held, functools.partial(Quantizer, turn=self.turned)
        return (
            Holder(held_x, x) if held_x else make(x, slot + INPUT, of_x, defer=self.keep_input),
            Holder(held_w, w)
            if held_w
            else make(w, slot + WEIGHT, of_w, self.input_major, defer=self.keep_weight),
            make(g, slot + GRAD, of_g, sums=self.db),
        )

    def _quantizer(self, tensor: int) -> Quantizer | Holder:
        return self._quantizers[tensor]

    @functools.cached_property
    def _precise(self) -> bool:
        """Whether a gradient is computed in high precision."""
        return bool((self.dx and not self._dgrad) or (self.dw and not self._wgrad))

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

    def quantized(self) -> list[Product]:
        return [op.product for op in (self._fprop, self._dgrad, self._wgrad) if op]

    def delayed_maxima(self) -> tuple[float, ...]:
        """For each row of the state, the format maximum that it is fitted to; 0 if it is unused."""
        pairs = self.plan.pairs() if self.plan else [(None, None)] * 3
        return tuple(Quantizer(casts, 0, PLAIN).op.delayed_max for casts in pairs)

    def _kept(self, copies: Copies, product: Matmul | None) -> Arrays:
        """The codes that this gradient's product will need of a tensor."""
        return copies.cols if product else copies.rows if self._dequantizes else ABSENT


@dataclass(frozen=True)
class Linear(Products):
    """`state` is the delayed state and `key` the random key; each is None where the plan has no use
    for it. Both passes return the state with their amaxes recorded.
    """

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
        y = self._output(host, w, weight, bias)(self._side(host, INPUT, x, inputs))
        return y, self._saved(x, w, inputs, weight), state

    def _side(self, host: Host, tensor: int, source: Arrays, copies: Copies) -> Arrays:
        """An operand of the forward product: its codes and scales or, alone, its values."""
        return copies.rows if self._fprop else (self._original(host, tensor, source),)

    def _output(self, host: Host, w: Arrays, weight: Copies, bias: Array) -> Times:
        op, rhs = self._fprop, self._side(host, WEIGHT, w, weight)
        if bias is not None:
            bias = host.astype(bias, self.dtype)
        if op:
            return lambda x: host.run(op, *x, *rhs, bias, None)[0]
        return lambda x: self._dot(host, x[0], rhs[0], self.dtype, bias)

    def _saved(self, x: Arrays, w: Arrays, inputs: Copies, weight: Copies) -> Arrays:
        saved_x = self._save(INPUT, self._wgrad, x, inputs) if self.dw else ABSENT
        saved_w = self._save(WEIGHT, self._dgrad, w, weight) if self.dx else ABSENT
        return *saved_x, *saved_w

    def _save(self, tensor: int, product: Matmul | None, source: Arrays, copies: Copies) -> Arrays:
        return source[:3] if self.held[tensor] and not product else self._kept(copies, product)

    def take_gradient(
        self, host: Host, g: Arrays, state: Array, key: Array
    ) -> tuple[Gradient, Array]:
        """The first half of backward, after which `g` can be freed."""
        copies, state, db = self._quantizers[GRAD](host, g, state, key)
        return self._gradient(host, g, copies, db, self._precise), state

    def _gradient(
        self, host: Host, g: Arrays, copies: Copies, db: Array, precise: bool
    ) -> Gradient:
        prologue, sums = self.prologues[GRAD], self.db if db is None else None
        values = g[0] if precise else None
        if sums or (precise and prologue != PLAIN):
            made, summed = host.run(Apply(prologue, sums), *g)
            values, db = values if made is None else made, summed if sums else db
        return Gradient(copies, values, db)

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
        if self.dx:
            dx = self.to_input(host, g, w, saved, features, key)
        if self.dw:
            dw = self.to_weight(host, g, self._saved_input(host, x, saved[:3], features, key), into)
        return dx, dw, g.db

    def to_input(
        self, host: Host, g: Gradient, w: Arrays, saved: Arrays, features: int, key: Array
    ) -> Array:
        times = self._input_gradient(host, w, saved[3:], features, key)
        return times(g.side(bool(self._dgrad), 0))

    def to_weight(self, host: Host, g: Gradient, x: Arrays, into: Array) -> Array:
        """`x` is the input as that product reads it."""
        return self._weight_gradient(host, g.side(bool(self._wgrad), 1), x, into)

    def _input_gradient(
        self, host: Host, w: Arrays, saved: Arrays, features: int, key: Array
    ) -> Times:
        if op := self._dgrad:
            w = self._quantizer(WEIGHT).cols(host, w, saved, key)
            return lambda g: host.run(op, *g, *w, None, None)[0]
        weight = self._restore(host, WEIGHT, w, saved, features)
        return lambda g: self._dot(host, g[0], weight.T, self.dx or self.dtype)

    def _saved_input(
        self, host: Host, x: Arrays, saved: Arrays, features: int, key: Array
    ) -> Arrays:
        if self._wgrad:
            return self._quantizer(INPUT).cols(host, x, saved, key)
        return (self._restore(host, INPUT, x, saved, features),)

    def _weight_gradient(self, host: Host, g: Arrays, x: Arrays, into: Array) -> Array:
        lhs, rhs = (x, g) if self.input_major else (g, x)
        sides = (*lhs, *rhs) if self._wgrad else (lhs[0], None, None, rhs[0], None, None)
        return sides if self.postponed else self.weight_gradient(host, sides, into)

    def weight_gradient(self, host: Host, sides: Arrays, into: Array) -> Array:
        if self._wgrad:
            return host.run(self._wgrad, *sides, None, into)[0]
        dtype = self.dw or self.dtype
        return add_terms(host, self._dot(host, sides[0].T, sides[3].T, dtype), None, into, dtype)

    def observe(self, host: Host, x: Arrays, w: Arrays, state: Array, key: Array) -> Array:
        """The state, with the amaxes that `forward` would record."""
        for quantizer, source in zip(self._quantizers, (x, w), strict=False):
            if isinstance(quantizer, Quantizer) and quantizer.delayed:
                state = quantizer(host, source, state, key)[1]
        return state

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
        cast = self.plan._forward.rhs if tensor == WEIGHT else self.plan._forward.lhs
        return host.run(Dequantize(cast, self.dtype), *saved)[0][:, :features]

    def _dot(self, host: Host, a: Array, b: Array, dtype: str, bias: Array = None) -> Array:
        return host.dot(host.astype(a, self.dtype), host.astype(b, self.dtype), dtype, bias)
