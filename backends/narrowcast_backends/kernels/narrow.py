"""`narrowcast_core.numerics.narrow`, inside a kernel.

A *run* is rows of consecutive values: where each row starts, and how many values it has.
"""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from narrowcast_backends.kernels import batch, elements, noise
from narrowcast_backends.kernels.elements import as_bits, as_float
from narrowcast_backends.target import Target
from narrowcast_core.formats import E4M3, Element
from narrowcast_core.host import Spec
from narrowcast_core.numerics import narrow

_BLOCK, _PERIOD, _NAN = map(tl.constexpr, (narrow.BLOCK, narrow.PERIOD, narrow.QUIET_NAN))


@dataclass(frozen=True)
class Stored:
    """What the kernel is told of an array, when it is compiled."""

    dtype: Any
    aligned: bool
    dropped: int = 0
    """The bits of fp32 that random rounding takes off."""
    emax: int = 0
    tiny: float = 0.0
    element: Element | None = None
    """Of its codes, if it is FP8."""
    native: Any = None

    @staticmethod
    def plain(spec: Spec | None, aligned: bool) -> "Stored | None":
        return spec and Stored(getattr(tl, spec.dtype), aligned)

    @staticmethod
    def state(spec: Spec | None, aligned: bool, target: Target) -> "Stored | None":
        if spec is None or spec.dtype not in narrow.FORMATS:
            return Stored.plain(spec, aligned)
        mantissa, emax, tiny = narrow.FORMATS[spec.dtype]
        element = E4M3 if spec.dtype == "uint8" else None
        native = elements.triton_type("e4m3") if element and "e4m3" in target.converts else None
        dtype, dropped = getattr(tl, spec.dtype), (1 << (23 - mantissa)) - 1
        return Stored(dtype, aligned, dropped, emax, tiny, element, native)


@triton.jit
def address(
    entry: tl.tensor, start: tl.tensor, length: tl.tensor, COLS: tl.constexpr, HOW: tl.constexpr
) -> tl.tuple:
    DTYPE: tl.constexpr = HOW.dtype
    c = tl.arange(0, COLS)[None, :]
    pointers = batch.pointer(entry, DTYPE, HOW.aligned) + start[:, None] + c
    inside = c < length[:, None]
    if HOW.aligned:  # Triton 3.9 cannot tell, and would load one value at a time.
        pointers, inside = tl.multiple_of(pointers, [1, 16]), tl.max_constancy(inside, [1, 16])
    return pointers, inside


@triton.jit
def _scales(entry: tl.tensor, start: tl.tensor, length: tl.tensor, COLS: tl.constexpr) -> tl.tuple:
    j = tl.arange(0, COLS // _BLOCK)[None, :]
    first = batch.pointer(entry + 1, tl.uint8, False) + start[:, None] // _BLOCK
    return first + j, j * _BLOCK < length[:, None]


@triton.jit
def _blocks(v: tl.tensor) -> tl.tensor:
    return tl.reshape(v, [v.shape[0], v.shape[1] // _BLOCK, _BLOCK])


@triton.jit
def _times_power(v: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    return tl.reshape(_blocks(v) * as_float(exponent << 23)[:, :, None], v.shape)


@triton.jit
def _widen(stored: tl.tensor, HOW: tl.constexpr) -> tl.tensor:
    E: tl.constexpr = HOW.element
    return stored.to(tl.float32) if E is None else elements.decode(stored, E)


@triton.jit
def load(
    entry: tl.tensor, start: tl.tensor, length: tl.tensor, COLS: tl.constexpr, HOW: tl.constexpr
) -> tl.tensor:
    """As fp32, with zeros past the edges. `entry` holds its address, and the next its scales'."""
    pointers, inside = address(entry, start, length, COLS, HOW)
    v = _widen(tl.load(pointers, inside, 0), HOW)
    if HOW.emax:
        where, exists = _scales(entry, start, length, COLS)
        v = _times_power(v, tl.load(where, exists, 0).to(tl.int32))
    return v


@triton.jit
def store(
    v: tl.tensor, entry: tl.tensor, start: tl.tensor, length: tl.tensor, count: tl.tensor,
    HOW: tl.constexpr, STREAM: tl.constexpr, KEEP_POSITIVE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns what `load` will."""
    COLS: tl.constexpr = v.shape[1]
    DTYPE: tl.constexpr = HOW.dtype
    E: tl.constexpr = HOW.element
    NATIVE: tl.constexpr = HOW.native
    finite = tl.abs(v) < float("inf")
    if HOW.emax:
        amax = tl.max(_blocks(tl.where(finite, tl.abs(v), 0.0)), 2)
        exponent = tl.maximum((as_bits(amax) >> 23) - HOW.emax, 1)
        where, exists = _scales(entry, start, length, COLS)
        tl.debug_barrier()  # Other threads read the scale that this one replaces.
        tl.store(where, exponent.to(tl.uint8), exists)
        scaled = _times_power(v, 254 - exponent)
        v = tl.where(v > 0, tl.maximum(scaled, HOW.tiny), scaled) if KEEP_POSITIVE else scaled
    if HOW.dropped:
        index = (start.to(tl.int32)[:, None] + tl.arange(0, COLS)[None, :]) & (_PERIOD - 1)
        random = noise.mix(index ^ noise.mix(count.to(tl.int32) * 4 + STREAM))
        v = tl.where(finite, as_float((as_bits(v) + (random & HOW.dropped)) & ~HOW.dropped), v)
    stored = v.to(DTYPE) if E is None else elements.encode(tl.fma(v, 0.0, v), None, E, NATIVE)
    pointers, inside = address(entry, start, length, COLS, HOW)
    tl.store(pointers, stored, inside)
    v = _widen(stored, HOW)
    if HOW.emax:
        v = _times_power(v, exponent)
    return v


@triton.jit
def join(weight: tl.tensor, remainder: tl.tensor) -> tl.tensor:
    """Both are fp32."""
    exact = as_float(as_bits(weight) + remainder.to(tl.int32))
    return tl.where((weight == 0) & (remainder < 0), 0.0, exact)


@triton.jit
def split(v: tl.tensor) -> tl.tuple:
    bits = tl.where(v == v, as_bits(v), _NAN)
    return as_float((bits + 0x8000) & ~0xFFFF), bits.to(tl.int16)
