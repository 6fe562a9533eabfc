"""One product for each group of rows, `y = x @ w[group].T + bias[group]`, and its gradients.

Weights come as one array with a leading axis, or as one matrix for each group. Held ones come as
the stack of their first copies, then that of their second.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple, cast

from narrowcast_core.cast import Cast
from narrowcast_core.host import Array, Arrays, Host
from narrowcast_core.layers.linear import Products
from narrowcast_core.layers.operands import Copies, Holder, Quantizer
from narrowcast_core.layout import ABSENT
from narrowcast_core.numerics.delayed import GRAD, INPUT, WEIGHT
from narrowcast_core.ops.apply import Apply
from narrowcast_core.ops.dequantize import Dequantize
from narrowcast_core.ops.grouped.codes import GroupedDequantize, GroupedTranspose
from narrowcast_core.ops.grouped.products import GroupedMatmul, GroupedWgrad
from narrowcast_core.ops.grouped.quantize import GroupedQuantize
from narrowcast_core.ops.grouped.slabs import Groups
from narrowcast_core.ops.prologue import PLAIN
from narrowcast_core.ops.quantize import SUMS, Quantize
from narrowcast_core.ops.transpose import Transpose

_grouped = functools.lru_cache(maxsize=1024)(GroupedQuantize)


class _Grouping(NamedTuple):
    """The Host that a `Quantizer` is given, so that it quantizes each group's rows or weight."""

    host: Host
    groups: int
    tables: Arrays

    def run(self, op: Quantize, *arrays: Array) -> Arrays:
        return self.host.run(_grouped(op, self.groups), *arrays[:5], *self.tables, *arrays[5:])


def _source(w: Arrays) -> Arrays:
    """As `GroupedQuantize` takes weights."""
    return (w[0], *w) if w[1:] else w


def _plain(matrices: Arrays) -> Arrays:
    return tuple(array for x in matrices for array in (x, None, None))


def _values(host: Host, how: Cast, dtype: str, stack: Arrays, cols: int, tables: Arrays) -> Array:
    return host.run(GroupedDequantize(Dequantize(how, dtype), cols), *stack, *tables)[0]


class Gradient(NamedTuple):
    copies: Copies
    values: Arrays
    db: Array


@dataclass(frozen=True)
class Grouped(Products):
    """The state has three rows for each group, from `first_slot` on. No input is held."""

    groups: int = 1

    @functools.cached_property
    def _forward_op(self) -> GroupedMatmul:
        if self._fprop:
            return GroupedMatmul(self._fprop.product, self.dtype)
        return GroupedMatmul(self.dtype, self.dtype, self.input_major and not self.held[WEIGHT])

    @functools.cached_property
    def _dx_op(self) -> GroupedMatmul:
        if self._dgrad:
            return GroupedMatmul(self._dgrad.product, self._dgrad.dtype)
        as_given = self.input_major and not (self.held[WEIGHT] or self._dequantizes)
        return GroupedMatmul(self.dtype, self.dx or self.dtype, not as_given)

    @functools.cached_property
    def _dw_op(self) -> GroupedWgrad:
        product = self._wgrad.product if self._wgrad else self.dtype
        return GroupedWgrad(product, self.dw or self.dtype)

    @functools.cached_property
    def needs_weights(self) -> bool:
        """Whether backward reads them as they were given."""
        return bool(self.dx and (self.held[WEIGHT] or self.reads_weight))

    def _over(self, host: Host, tables: Arrays = (None, None)) -> Host:
        return cast(Host, _Grouping(host, self.groups, tables))

    def _rows(self, host: Host, groups: Groups, tensor: int) -> tuple[Quantizer, Host]:
        return cast(Quantizer, self._quantizers[tensor]), self._over(host, groups[:2])

    def _held_copy(self, host: Host, holder: Holder, w: Arrays, copy: int) -> Arrays:
        first, (how, _, features) = w[: len(w) // 2], holder.held
        if holder.keeps[copy]:
            return w[len(first) :] if copy else first
        if copy and holder.turns:
            return host.run(
                GroupedTranspose(Transpose(how, how.width(features) - features)), *first
            )
        op = Quantize(None, holder.casts[1]) if copy else Quantize(holder.casts[0], None)
        values = _values(host, how, "float32", first, features, ABSENT)
        return self._over(host).run(op, values, None, None, None, None)[3 * copy : 3 * copy + 3]

    def quantize_weights(
        self, host: Host, w: Arrays, state: Array, key: Array
    ) -> tuple[Copies, Array]:
        quantizer = self._quantizers[WEIGHT]
        if isinstance(quantizer, Holder):
            return Copies(self._held_copy(host, quantizer, w, 0), ABSENT), state
        return quantizer(self._over(host), _source(w), state, key)[:2]

    def forward(
        self,
        host: Host,
        groups: Groups,
        x: Arrays,
        w: Arrays,
        bias: Array,
        state: Array,
        key: Array,
        weight: Copies | None = None,
    ) -> tuple[Array, Arrays, Array]:
        """The output, six arrays to save, and the state. `weight` is `w`, already quantized."""
        quantizer, grouping = self._rows(host, groups, INPUT)
        inputs, state, _ = quantizer(grouping, x, state, key)
        if weight is None:
            weight, state = self.quantize_weights(host, w, state, key)
        if self._fprop:
            sides = *inputs.rows, *weight.rows
        else:
            sides = *self._computed(host, INPUT, x), *self._weight_values(host, w)
        bias = None if bias is None else host.astype(bias, self.dtype)
        (y,) = host.run(self._forward_op, groups.slabs, groups.places, bias, *sides)
        saved_x = self._kept(inputs, self._wgrad) if self.dw else ABSENT
        saved_w = self._kept(weight, self._dgrad) if self.dx and not self.held[WEIGHT] else ABSENT
        return y, (*saved_x, *saved_w), state

    def _computed(self, host: Host, tensor: int, source: Arrays) -> Arrays:
        prologue = self.prologues[tensor]
        return _plain(source if prologue == PLAIN else host.run(Apply(prologue), *source)[:1])

    def _weight_values(self, host: Host, w: Arrays) -> Arrays:
        if held := self.held[WEIGHT]:
            w = (_values(host, held.first, self.dtype, w[: len(w) // 2], held.features, ABSENT),)
        return _plain(w)

    def take_gradient(
        self, host: Host, groups: Groups, g: Arrays, state: Array, key: Array
    ) -> tuple[Gradient, Array]:
        """The first half of backward, after which `g` can be freed."""
        quantizer, grouping = self._rows(host, groups, GRAD)
        copies, state, db = quantizer(grouping, g, state, key)
        if self.db and db is None:
            db = grouping.run(quantizer.op, g[0], None, None, None, None, *g[1:])[SUMS]
        values = self._computed(host, GRAD, g) if self._precise else ABSENT
        return Gradient(copies, values, db), state

    def backward(
        self,
        host: Host,
        groups: Groups,
        g: Gradient,
        x: Arrays,
        w: Arrays,
        saved: Arrays,
        features: int,
        key: Array,
        into: Arrays = (),
    ) -> tuple[Array, Arrays]:
        """dx; and dw, as one array or, if a stack is given to add it `into`, as that."""
        dx, dw = None, into
        if self.dx:
            lhs = g.copies.rows if self._dgrad else g.values
            rhs = self._saved_weights(host, w, saved[3:], features, key)
            (dx,) = host.run(self._dx_op, groups.slabs, groups.places, None, *lhs, *rhs)
            del rhs
        if self.dw:
            lhs = g.copies.cols if self._wgrad else g.values
            rhs = self._saved_input(host, groups, x, saved[:3], features, key)
            sides = (*rhs, *lhs) if self.input_major else (*lhs, *rhs)
            operands = *groups[:2], *sides
            dw = operands if self.postponed else self.weight_gradient(host, operands, into)
        return dx, dw

    def weight_gradient(self, host: Host, operands: Arrays, into: Arrays) -> Arrays:
        return host.run(self._dw_op, *operands, *into)

    def observe(
        self, host: Host, groups: Groups, x: Arrays, w: Arrays, state: Array, key: Array
    ) -> Array:
        """The state, with the amaxes that `forward` would record."""
        quantizer, grouping = self._rows(host, groups, INPUT)
        return self.quantize_weights(host, w, quantizer(grouping, x, state, key)[1], key)[1]

    def _saved_weights(
        self, host: Host, w: Arrays, saved: Arrays, features: int, key: Array
    ) -> Arrays:
        quantizer = self._quantizers[WEIGHT]
        if isinstance(quantizer, Holder):
            return (
                self._held_copy(host, quantizer, w, 1)
                if self._dgrad
                else self._weight_values(host, w)
            )
        if self._dgrad:
            return quantizer.cols(self._over(host), _source(w), saved, key)
        if self.plan and self._dequantizes:
            w = (_values(host, self.plan._forward.rhs, self.dtype, saved, features, ABSENT),)
        return _plain(w)

    def _saved_input(
        self, host: Host, groups: Groups, x: Arrays, saved: Arrays, features: int, key: Array
    ) -> Arrays:
        if self._wgrad:
            quantizer, grouping = self._rows(host, groups, INPUT)
            return quantizer.cols(grouping, x, saved, key)
        if self.plan and self._dequantizes:
            return _plain(
                (_values(host, self.plan._forward.lhs, self.dtype, saved, features, groups),)
            )
        return self._computed(host, INPUT, x)
