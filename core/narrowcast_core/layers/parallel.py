"""A product whose weight is split over devices: tensor and sequence parallelism.

                  weight's shard   forward                      backward
    column        output features  gathers x, if by sequence    sums dx; gathers x again
    row           input features   sums y                       gathers g, if by sequence

Under sequence parallelism each device has some rows of what the table gathers and sums. Gathers
carry codes, and only the device's own rows are saved.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from narrowcast_core.collectives import Group
from narrowcast_core.host import Array, Arrays, Host
from narrowcast_core.layers.exchange import Summed, Times
from narrowcast_core.layers.linear import Gradient, Linear
from narrowcast_core.layers.operands import Copies, Holder, Quantizer
from narrowcast_core.layers.shards import Sender, ShardQuantizer, Whole, global_maxima
from narrowcast_core.layout import ABSENT
from narrowcast_core.numerics.delayed import GRAD, INPUT, WEIGHT
from narrowcast_core.ops.matmul import Matmul

COLUMN, ROW = "column", "row"


class Split(NamedTuple):
    """How a layer is shared by the devices of a group, each of which passes its own shards.

    Amaxes are those of the whole tensors, but for delayed ones: each device records its own, and
    the caller maxes the states over the group before it updates their scales. A row product's bias
    is whole, and only the first device adds it. With `sequence`, the gradients of that bias and of
    a norm's parameters cover this device's rows, and the caller sums them.

    Args:
        mode: "column" or "row". An MLP is "column": its second product is then "row".
        sequence: a column product's input, and a row product's output, are split by rows.
        chunks: how many pieces a gather or a sum goes in, each overlapping another's product.
        outside: a row product's output, and a column product's input gradient, are left as this
            device's terms, for the caller to sum. So are the gradients of a norm before it.
    """

    group: Group
    mode: str
    sequence: bool = False
    chunks: int = 1
    outside: bool = False


@dataclass(frozen=True)
class Parallel(Linear):
    """`Linear`, on one device's shards."""

    split: Split = field(kw_only=True)

    def __post_init__(self) -> None:
        _, mode, sequence, chunks, outside = self.split
        if mode not in (COLUMN, ROW) or chunks < 1 or (sequence and outside):
            raise ValueError(f"cannot split a product as {self.split}")
        if self._gathered == INPUT and self.held[INPUT]:
            raise ValueError("an input that is split by sequence must not be quantized already")

    @property
    def _gathered(self) -> int | None:
        """The tensor, if any, whose rows are split."""
        return None if not self.split.sequence else INPUT if self.split.mode == COLUMN else GRAD

    @functools.cached_property
    def _shards(self) -> tuple[Quantizer | Holder, ...]:
        rows, (out, features) = "r" * self.split.sequence, "cr" if self.input_major else "rc"
        axes = (rows, out, "c") if self.split.mode == COLUMN else ("c", features, rows)
        return tuple(
            ShardQuantizer(whole, self.split.group, axis)
            if axis and isinstance(whole, Quantizer)
            else whole
            for whole, axis in zip(self._quantizers, axes, strict=True)
        )

    def _sender(self, rows: int) -> Sender:
        """The quantizer of the gathered tensor, for a shard of that many rows."""
        whole = self._quantizers[self._gathered or INPUT]
        assert isinstance(whole, Quantizer)
        return Sender.of(whole, self.split.group, rows, together=self._gathered == GRAD)

    def _quantizer(self, tensor: int) -> Quantizer | Holder:
        return self._shards[tensor]

    def quantize_weight(
        self, host: Host, w: Arrays, state: Array, key: Array
    ) -> tuple[Copies, Array]:
        (maxima,) = global_maxima(host, self.split.group, [(self._shards[WEIGHT], w)])
        return self._shards[WEIGHT](host, w, state, key, maxima)[:2]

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
        (group, mode, _, chunks, _), rows = self.split, x[0].shape[0]
        sender = self._sender(rows) if self._gathered == INPUT else None
        of_x, of_w = sender or self._shards[INPUT], self._shards[WEIGHT]
        maxima = global_maxima(host, group, [(of_x, x), (of_w, w)][: 1 if weight else 2])
        inputs, state, _ = of_x(host, x, state, key, maxima[0])
        whole = values = None
        if sender:
            if not self._fprop or sender.cut[0]:
                values = self._original(host, INPUT, x)
            whole = Whole(host, sender, Copies(inputs.rows, ABSENT), values, rows, key, chunks)
        if weight is None:
            weight, state, _ = of_w(host, w, state, key, maxima[1])
        if bias is not None and mode == ROW:
            bias = bias * (host.collectives.index(group) == 0)
        times = self._output(host, w, weight, bias)
        if whole:
            y = whole.times(times)
        elif mode == ROW:
            y = self._sum(host, self._fprop, self._side(host, INPUT, x, inputs), times, chunks)()
        else:
            y = times(self._side(host, INPUT, x, inputs))
        saved = self._saved(x, w, inputs, weight)
        if sender and self.dw and not self.reads_input and self._sends_values(sender):
            values = self._original(host, INPUT, x) if values is None else values
            saved = values, None, None, *saved[3:]
        return y, saved, state

    def _sum(
        self, host: Host, op: Matmul | None, lhs: Arrays, times: Times, chunks: int
    ) -> Callable[[], Array]:
        """Starts the sum of the devices' products, and returns what waits for it."""
        if self.split.outside:
            term = times(lhs)
            return lambda: term
        cast = op.product.lhs if op else None
        return Summed(host, self.split.group, cast, lhs, times, self.split.sequence, chunks).wait

    def _sends_values(self, sender: Sender) -> bool:
        """Whether backward gathers the input in high precision."""
        if self._wgrad or self._dequantizes:
            return sender.cut[1 if self._wgrad else 0]
        return True

    def take_gradient(
        self, host: Host, g: Arrays, state: Array, key: Array
    ) -> tuple[Gradient, Array]:
        if not (self.dx or self.dw):
            return super().take_gradient(host, g, state, key)
        of_g, precise, (rows, width) = self._shards[GRAD], self._precise, g[0].shape
        if self._gathered == GRAD:
            of_g = sender = self._sender(rows)
            precise = precise or any(sender.cut)
        (maxima,) = global_maxima(host, self.split.group, [(of_g, g)])
        copies, state, db = of_g(host, g, state, key, maxima)
        return self._gradient(host, g, copies, db, precise)._replace(shape=(rows, width)), state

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
        if self._gathered == GRAD and (self.dx or self.dw):
            return self._row_backward(host, g, x, w, saved, features, key, into)
        if self.split.mode == ROW:
            return super().backward(host, g, x, w, saved, features, key, into)
        # The input travels during the first product, and the input's gradient during the second.
        dx = dw = whole = None
        if self.dw and self.split.sequence:
            whole = self._gather_input(host, x, saved[:3], g, key)
        if self.dx:
            times = self._input_gradient(host, w, saved[3:], features, key)
            lhs, chunks = g.side(bool(self._dgrad), 0), 1 if self.dw else self.split.chunks
            dx = self._sum(host, self._dgrad, lhs, times, chunks)
        if self.dw:
            if whole is None:
                rhs = self._saved_input(host, x, saved[:3], features, key)
            elif self._wgrad:
                rhs = whole.cols(features)
            elif self._dequantizes:
                rhs = (self._restore(host, INPUT, x, whole.rows(), features),)
            else:
                rhs = (whole.values(),)
            dw = self.to_weight(host, g, rhs, into)
        return dx() if dx else None, dw, g.db

    def _gather_input(self, host: Host, x: Arrays, saved: Arrays, g: Gradient, key: Array) -> Whole:
        """Only once `g` has come, or a compiler would gather in forward, and hold the whole."""
        rows, (cue, *_) = g.shape[0] // self.split.group.size, g.side(bool(self._wgrad), 1)
        sender, copies, values = self._sender(rows), Copies(ABSENT, ABSENT), None
        if self._sends_values(sender):
            values = self._original(host, INPUT, x) if self.reads_input else saved[0]
            values = host.after(values, cue)
        else:
            *travelling, whole = sender.cols(host, x, saved, key) if self._wgrad else saved
            copy = *(host.after(array, cue) for array in travelling), whole
            copies = Copies(ABSENT, copy) if self._wgrad else Copies(copy, ABSENT)
        return Whole(host, sender, copies, values, rows, key)

    def _row_backward(
        self,
        host: Host,
        g: Gradient,
        x: Arrays,
        w: Arrays,
        saved: Arrays,
        features: int,
        key: Array,
        into: Array,
    ) -> tuple[Array, Array, Array]:
        """The gradient's second copy travels during the first product."""
        (rows, width), chunks = g.shape, self.split.chunks if self.dx else 1
        whole = Whole(host, self._sender(rows), g.copies, g.values, rows, key, chunks)
        dx = dw = None
        if self.dx:
            dx = whole.times(self._input_gradient(host, w, saved[3:], features, key))
        if self.dw:
            rhs = self._saved_input(host, x, saved[:3], features, key)
            lhs = whole.cols(width) if self._wgrad else (whole.values(),)
            dw = self._weight_gradient(host, lhs, rhs, into)
        return dx, dw, g.db
