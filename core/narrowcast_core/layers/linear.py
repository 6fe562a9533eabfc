"""The linear layer: `y = x @ w.T + bias`, and its two gradients."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

from narrowcast_core.cast import Cast
from narrowcast_core.checks import UnsupportedError
from narrowcast_core.host import Array, Arrays, Host
from narrowcast_core.numerics.delayed import GRAD, INPUT, WEIGHT
from narrowcast_core.ops.dequantize import Dequantize
from narrowcast_core.ops.matmul import Matmul, add_terms
from narrowcast_core.ops.quantize import Quantize
from narrowcast_core.plan import Plan
from narrowcast_core.value import Value

_ABSENT = None, None, None


class Copies(NamedTuple):
    """A tensor's quantized copies, each as codes, scales and tensor scale."""

    rows: Arrays
    cols: Arrays


class _Quantizer:
    """A `Quantize` op, with all that the hot path would otherwise ask of it worked out."""

    def __init__(self, rows: Cast | None, cols: Cast | None, slot: int, swap: bool = False) -> None:
        self.op = Quantize(cols, rows, slot) if swap else Quantize(rows, cols, slot)
        self.swap, self.needed = swap, bool(rows or cols)
        self.delayed = bool(self.op.delayed_max)

    def __call__(self, host: Host, x: Array, state: Array, key: Array) -> tuple[Copies, Array]:
        if not self.needed:
            return Copies(_ABSENT, _ABSENT), state
        # The key goes to every op, used or not, so that a compiler draws it in the forward pass.
        out = host.run(self.op, x, state if self.delayed else None, key, None, None)
        copies = Copies(out[3:6], out[:3]) if self.swap else Copies(out[:3], out[3:6])
        return copies, out[6] if self.delayed else state


@dataclass(frozen=True, eq=False)
class Linear(Value):
    """One configuration of the layer. It works out its ops once, so keep it.

    `state` is the delayed state and `key` the random key; each is None where the plan has no use
    for it. Both passes return the state with their amaxes recorded.

    Args:
        plan: None computes everything in high precision.
        dtype: of the output, the bias, and the operands of high-precision products.
        dx, dw, db: the dtype of each gradient, or None if it is not wanted.
        input_major: the weight is `[in, out]`, as in Flax, not `[out, in]`.
        keep_input: saves the input itself, and quantizes it again in backward.
    """

    plan: Plan | None
    dtype: str
    dx: str | None
    dw: str | None
    db: str | None
    input_major: bool = False
    keep_input: bool = False

    def __post_init__(self) -> None:
        if self.keep_input and self.plan and self.plan.delayed:
            raise UnsupportedError(
                "save_original_input=True cannot be used with delayed scaling, whose scale moves "
                "before backward; choose another recipe"
            )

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
    def _quantizers(self) -> tuple[_Quantizer, _Quantizer, _Quantizer, _Quantizer]:
        """For the input, the weight, the gradient, and a kept input."""
        plan, absent = self.plan, (None, None)
        x, w = (plan.fprop.lhs, plan.fprop.rhs) if plan else absent
        g, w_t = (plan.dgrad.lhs, plan.dgrad.rhs) if plan and plan.dgrad and self.dx else absent
        g_t, x_t = (plan.wgrad.lhs, plan.wgrad.rhs) if plan and plan.wgrad and self.dw else absent
        return (
            _Quantizer(x, None if self.keep_input else x_t, INPUT),
            _Quantizer(w, w_t, WEIGHT, swap=self.input_major),
            _Quantizer(g, g_t, GRAD),
            _Quantizer(None, x_t if self.keep_input else None, INPUT),
        )

    def delayed_maxima(self) -> tuple[float, ...]:
        """For each row of the state, the format maximum that it is fitted to; 0 if it is unused."""
        whole = replace(self, dx=self.dtype, dw=self.dtype)
        return tuple(quantizer.op.delayed_max for quantizer in whole._quantizers[:3])

    def with_dw(self, dtype: str | None) -> "Linear":
        """For a backward pass that accumulates dw in another dtype, or no longer wants it."""
        return _with_dw(self, dtype)

    def quantize_weight(
        self, host: Host, w: Array, state: Array, key: Array
    ) -> tuple[Copies, Array]:
        return self._quantizers[WEIGHT](host, w, state, key)

    def forward(
        self,
        host: Host,
        x: Array,
        w: Array,
        bias: Array,
        state: Array,
        key: Array,
        weight: Copies | None = None,
    ) -> tuple[Array, Arrays, Array]:
        """The output, what `backward` needs, and the state. `weight` is `w`, already quantized."""
        inputs, state = self._quantizers[INPUT](host, x, state, key)
        if weight is None:
            weight, state = self.quantize_weight(host, w, state, key)
        if bias is not None:
            bias = host.astype(bias, self.dtype)
        if self._fprop:
            (y,) = host.run(self._fprop, *inputs.rows, *weight.rows, bias, None)
        else:
            y = self._dot(host, x, w.T if self.input_major else w, self.dtype)
            y = add_terms(host, y, bias, None, self.dtype)
        saved_x = self._save(self._wgrad, inputs, x) if self.dw else _ABSENT
        saved_w = self._save(self._dgrad, weight, w) if self.dx else _ABSENT
        return y, (*saved_x, *saved_w), state

    def _save(self, gradient: Matmul | None, copies: Copies, original: Array) -> Arrays:
        if gradient is None and self.plan and self.plan.dequantize_saved:
            return copies.rows
        return (original, None, None) if gradient is None or copies.cols[0] is None else copies.cols

    def backward(
        self,
        host: Host,
        g: Array,
        saved: Arrays,
        features: int,
        state: Array,
        key: Array,
        into: Array = None,
    ) -> tuple[Array, Array, Array, Array]:
        """dx, dw, db and the state. `features` is the input's width; dw includes any `into`."""
        x, w = saved[:3], saved[3:]
        grads, state = self._quantizers[GRAD](host, g, state, key)
        dx = dw = None
        if self._dgrad:
            (dx,) = host.run(self._dgrad, *grads.rows, *w, None, None)
        elif self.dx:
            dx = self._dot(host, g, self._restore(host, w, WEIGHT, features).T, self.dx)
        if self._wgrad:
            if self.keep_input:
                x = self._quantizers[3](host, x[0], None, key)[0].cols
            sides = (*x, *grads.cols) if self.input_major else (*grads.cols, *x)
            (dw,) = host.run(self._wgrad, *sides, None, into)
        elif self.dw:
            a, b = g.T, self._restore(host, x, INPUT, features).T
            dw = self._dot(host, *((b, a) if self.input_major else (a, b)), self.dw)
            dw = add_terms(host, dw, None, into, self.dw)
        return dx, dw, host.column_sums(g, self.db) if self.db else None, state

    def _restore(self, host: Host, saved: Arrays, slot: int, features: int) -> Array:
        """An operand of a high-precision gradient, as `[any, features]`."""
        if saved[1] is None or self.plan is None:
            return saved[0].T if slot == WEIGHT and self.input_major else saved[0]
        cast = self.plan.fprop.rhs if slot == WEIGHT else self.plan.fprop.lhs
        return host.run(Dequantize(cast, self.dtype), *saved)[0][:, :features]

    def _dot(self, host: Host, a: Array, b: Array, dtype: str) -> Array:
        return host.dot(host.astype(a, self.dtype), host.astype(b, self.dtype), dtype)


@functools.lru_cache(maxsize=256)
def _with_dw(layer: Linear, dtype: str | None) -> Linear:
    return replace(layer, dw=dtype)
