"""Attention whose two products are in FP8, and the codes that it reads.

Each head has a power-of-two scale for every BLOCK tokens. So the codes do not depend on how the
batch and the heads are split, and what they stand for is exact in bfloat16: a backward pass in that
dtype finds the logits that the forward pass had.
"""

import math
from dataclasses import dataclass

from narrowcast_core.attention.call import UNBOUNDED, Call
from narrowcast_core.attention.operands import Tokens
from narrowcast_core.attention.visibility import visible
from narrowcast_core.cast import Cast, cdiv
from narrowcast_core.host import Array, Arrays, Host, Spec, Specs, check_float
from narrowcast_core.numerics import elements, scales
from narrowcast_core.ops.op import Axes, Op

BLOCK = 128
_SPLIT = {"b": 1, "h": 1}
_CODES = "bh..", "bh."


def head_cast(element: str) -> Cast:
    """Of a head's `[tokens, size]`. The floor keeps the ratio of two scales well within fp32."""
    return Cast(element, (BLOCK, 0), "pow2", 1e-12)


def _labels(sequence_first: bool) -> str:
    return ".bh." if sequence_first else "b.h."


def _grown(host: Host, x: Array, axis: int, size: int) -> Array:
    shape = list(x.shape)
    shape[axis] = size - shape[axis]
    if not shape[axis]:
        return x
    zeros = host.xp.broadcast_to(host.constant(0, host.spec(x).dtype, x), shape)
    return host.xp.concatenate([x, zeros], axis)


def _blocks(host: Host, x: Array) -> Array:
    """`[b, h, tokens, size]` -> `[b, h, blocks, BLOCK, size]`."""
    b, h, tokens, size = x.shape
    count = cdiv(tokens, BLOCK)
    return _grown(host, x, 2, count * BLOCK).reshape(b, h, count, BLOCK, size)


def _tokens(x: Array, tokens: int) -> Array:
    """The inverse."""
    b, h, count, _, size = x.shape
    return x.reshape(b, h, count * BLOCK, size)[:, :, :tokens]


def _values(host: Host, cast: Cast, codes: Array, scale: Array, transposed: bool) -> Array:
    """In fp32, as `_blocks`."""
    x = elements.decode(host, host.contiguous(host.bitcast(codes, "uint8")), cast.element)
    return _blocks(host, host.xp.swapaxes(x, 2, 3) if transposed else x) * scale[..., None, None]


def _check_codes(name: str, cast: Cast, specs: Specs, transposed: bool) -> tuple[int, ...]:
    """The batch, the heads, the tokens and the size, padding included."""
    codes, scale = specs
    if codes is not None and len(codes.shape) == 4 and codes.dtype == cast.element.dtype:
        b, h, *matrix = codes.shape
        tokens, size = matrix[::-1] if transposed else matrix
        if matrix[1] % 16 == 0 and scale == ((b, h, cdiv(tokens, BLOCK)), "float32"):
            return b, h, tokens, size
    raise ValueError(f"{name} is stored as {specs}, which QuantizeHeads does not produce")


@dataclass(frozen=True, eq=False)
class QuantizeHeads(Op):
    """`[b, tokens, h, size]` -> codes `[b, h, tokens, size]`, and scales `[b, h, blocks]`.

    The codes' last axis is padded with zeros to 16.

    Args:
        transposed: the codes are `[b, h, size, tokens]`, for a product that sums over the tokens.
        sequence_first: the operand is `[tokens, b, h, size]`.
    """

    cast: Cast
    transposed: bool = False
    sequence_first: bool = False

    def infer(self, specs: Specs) -> Specs:
        (x,) = specs
        if x is None or len(x.shape) != 4:
            raise ValueError(f"heads must have four axes; got {x}")
        check_float("the heads to quantize", x.dtype)
        b, tokens, h, size = x.shape
        b, tokens = (tokens, b) if self.sequence_first else (b, tokens)
        rows, cols = (size, tokens) if self.transposed else (tokens, size)
        codes = Spec((b, h, rows, self.cast.width(cols)), self.cast.element.dtype)
        return codes, Spec((b, h, cdiv(tokens, BLOCK)), "float32")

    def reference(self, host: Host, arrays: Arrays) -> Arrays:
        xp, element = host.xp, self.cast.element
        x = xp.moveaxis(host.astype(arrays[0], "float32"), int(not self.sequence_first), 2)
        tokens, x = x.shape[2], _blocks(host, x)
        size = xp.abs(x)
        amax = xp.amax(xp.nan_to_num(size, nan=0.0, posinf=math.inf), (3, 4))
        found = scales.from_amax(host, self.cast, amax, None, "float32")
        code = elements.round_size(host, size * found.multiplier[..., None, None], element)
        code = _tokens(elements.add_sign(host, code, x, size < math.inf, element), tokens)
        code = xp.swapaxes(code, 2, 3) if self.transposed else code
        code = host.contiguous(_grown(host, code, 3, self.cast.width(code.shape[3])))
        return elements.pack(host, code, element), found.scale

    def axes(self, specs: Specs) -> Axes:
        return Axes((_labels(self.sequence_first),), _CODES, _SPLIT)


@dataclass(frozen=True, eq=False)
class DequantizeHeads(Op):
    """Codes and scales -> `[b, tokens, h, size]`, still padded."""

    cast: Cast
    dtype: str
    transposed: bool = False

    def infer(self, specs: Specs) -> Specs:
        check_float("the dequantized heads", self.dtype)
        b, h, tokens, size = _check_codes("the operand", self.cast, specs, self.transposed)
        return (Spec((b, tokens, h, size), self.dtype),)

    def reference(self, host: Host, arrays: Arrays) -> Arrays:
        codes, scale = arrays
        x = _values(host, self.cast, codes, scale, self.transposed)
        x = _tokens(x, codes.shape[2 + self.transposed])
        return (host.astype(host.xp.swapaxes(x, 1, 2), self.dtype),)

    def axes(self, specs: Specs) -> Axes:
        return Axes(_CODES, (_labels(False),), _SPLIT)


@dataclass(frozen=True, eq=False)
class Attend(Op):
    """Codes and scales of the query, the key and the transposed value -> the output, and its
    log-sum-exp `[b, h, s]`.

    A query's weights over each BLOCK of keys are scaled so that the largest is `top`, and rounded
    to the cast's format. The softmax's denominator sums them unrounded. A query that sees nothing
    has zeros, and a log-sum-exp of -inf. The fields are as in `Call`; `scale` is above 0.
    """

    cast: Cast
    dtype: str
    scale: float
    left: int = UNBOUNDED
    right: int = UNBOUNDED
    bottom_right: bool = False
    sequence_first: bool = False

    @property
    def top(self) -> float:
        return 2.0**self.cast.element.emax

    def infer(self, specs: Specs) -> Specs:
        check_float("attention's output", self.dtype)
        b, h, s, d = _check_codes("the query", self.cast, specs[:2], False)
        key = _, g, t, _ = _check_codes("the key", self.cast, specs[2:4], False)
        *value, e = _check_codes("the value", self.cast, specs[4:], True)
        if key != (b, g, t, d) or value != [b, g, self.cast.width(t)] or not g or h % g:
            raise ValueError(f"the query, key and value do not go together: {specs[::2]}")
        if s == 0 or t == 0 or not self.scale > 0:
            raise ValueError(f"it needs queries, keys and a scale; got {s}, {t} and {self.scale}")
        shape = (s, b, h, e) if self.sequence_first else (b, s, h, e)
        return Spec(shape, self.dtype), Spec((b, h, s), "float32")

    def reference(self, host: Host, arrays: Arrays) -> Arrays:
        xp, element = host.xp, self.cast.element
        q, k, v = (_values(host, self.cast, arrays[i], arrays[i + 1], i == 4) for i in (0, 2, 4))
        (b, h, s, d), (_, g, t, _), e = arrays[0].shape, arrays[2].shape, v.shape[4]
        call = Call(self.dtype, h, g, d, e, left=self.left, right=self.right)
        keys = host.arange(k.shape[2] * BLOCK, k).reshape(-1, BLOCK)

        def attend(carry: Arrays, given: Arrays) -> tuple[Arrays, Arrays]:
            rows, position = given
            band = visible(call, Tokens(position[:, None, None]), Tokens(keys))
            logits = xp.einsum("bgrsd,bgntd->bgrsnt", rows, k) * self.scale
            logits = xp.where(keys < t if band is None else band & (keys < t), logits, -math.inf)
            own = xp.clip(xp.amax(logits, 5), -3e38, None)
            weights = xp.exp(logits - own[..., None])
            code = elements.round_size(host, weights * self.top, element)
            parts = xp.einsum("bgrsnt,bgnte->bgrsne", elements.decode(host, code, element), v)
            largest = xp.amax(own, 4)
            share = xp.exp(own - largest[..., None])
            total = (weights.sum(5) * share).sum(4)
            out = (parts * share[..., None]).sum(4) / self.top
            out = out / xp.where(total == 0, 1.0, total)[..., None]
            return carry, (out, (largest + xp.log(total))[..., None])

        count = q.shape[2]
        rows = xp.moveaxis(q, 2, 0).reshape(count, b, g, h // g, BLOCK, d)
        position = host.arange(count * BLOCK, q).reshape(count, BLOCK) + (t - s) * self.bottom_right
        out, lse = (
            _tokens(xp.moveaxis(x.reshape(count, b, h, BLOCK, x.shape[-1]), 0, 2), s)
            for x in host.scan(attend, (), (rows, position))[1]
        )
        out = xp.moveaxis(out, 2, int(not self.sequence_first))
        return host.astype(out, self.dtype), lse[..., 0]

    def axes(self, specs: Specs) -> Axes:
        return Axes(_CODES * 3, (_labels(self.sequence_first), "bh."), _SPLIT)
