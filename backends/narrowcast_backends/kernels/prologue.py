"""Reads a tile through a prologue. Every kernel that takes one calls `load` or `load_both`."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from narrowcast_backends.kernels import tiles
from narrowcast_backends.kernels.activations import curve
from narrowcast_backends.program import Buffer, Width
from narrowcast_core.host import Spec
from narrowcast_core.ops.prologue import MAX_OPERANDS, Activated, Normalized, Prologue, Stacked


@dataclass(frozen=True)
class Formula:
    """What the kernel is told of a prologue, when it is compiled."""

    kind: str
    prologue: Any
    dtype: Any
    starts: tuple[int, ...]
    """The first row of each stacked part."""
    keeps_zero: bool
    """Whether the zeros that are read past the edges come out as zeros by themselves."""
    aligned: bool
    """Whether the halves of a gated activation are multiples of 16 wide."""


def _keeps_zero(prologue: Prologue) -> bool:
    if not isinstance(prologue, Activated):
        return not isinstance(prologue, Normalized)
    curves = filter(None, (prologue.activation.first, prologue.activation.second))
    return all(curve.kind != "sigmoid" and not curve.offset for curve in curves)


class Source(NamedTuple):
    """A prologue on a program's buffers."""

    spec: Spec
    arguments: dict[str, Any]
    """Those of `load`, for a kernel to pass on."""

    @property
    def is_gated_gradient(self) -> bool:
        """And has no factors for its rows, which `load_both` does not take."""
        return bool(self.arguments["half"] and self.arguments["x1"] and not self.arguments["x2"])

    @staticmethod
    def of(prologue: Prologue, buffers: Sequence[Buffer | None]) -> "Source":
        spec = prologue.infer(tuple(buffer and buffer.spec for buffer in buffers))
        shapes = [buffer.spec.shape for buffer in buffers if buffer]
        gated = isinstance(prologue, Activated) and prologue.activation.second
        heights = (shape[0] for shape in shapes[:-1]) if isinstance(prologue, Stacked) else ()
        starts = tuple(itertools.accumulate(heights, initial=0))
        dtype, aligned = getattr(tl, spec.dtype), bool(gated) and shapes[0][1] % 32 == 0
        padded = [*buffers, *[None] * (MAX_OPERANDS - len(buffers))]
        arguments: dict[str, Any] = dict(zip(("x", "x1", "x2", "x3"), padded, strict=True))
        arguments |= {
            "rows": spec.shape[0],
            "cols": Width(spec.shape[1]),
            "half": Width(shapes[0][1] // 2) if gated else None,
            "FORMULA": Formula(
                type(prologue).__name__, prologue, dtype, starts, _keeps_zero(prologue), aligned
            ),
        }
        return Source(spec, arguments)


@triton.jit
def amplify(
    v: tl.tensor, gain: tl.tensor, c: tl.tensor, cols: tl.tensor, NORM: tl.constexpr
) -> tl.tensor:
    if gain is not None:
        factor = tiles.load_row(gain, c, cols)
        v *= factor + 1 if NORM.zero_centered else factor
    return v


@triton.jit
def standardize(
    v: tl.tensor, statistics: tl.tensor, r: tl.tensor, rows: tl.tensor, NORM: tl.constexpr
) -> tl.tuple:
    """Also the reciprocals of the rows' deviations."""
    mean, inverse = tiles.load_pairs(statistics, r, rows)
    return (v - mean if NORM.centered else v) * inverse, inverse


@triton.jit
def affine(
    v: tl.tensor, gain: tl.tensor, shift: tl.tensor, c: tl.tensor, cols: tl.tensor,
    NORM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    v = amplify(v, gain, c, cols, NORM)
    if shift is not None:
        v += tiles.load_row(shift, c, cols)
    return v


@triton.jit
def _below(
    v: tl.tensor, part: tl.tensor, r: tl.tensor, c: tl.tensor, rows: tl.tensor, cols: tl.tensor,
    FORMULA: tl.constexpr, N: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`v`, with the rows that part `N` holds read from it."""
    if part is not None:
        START: tl.constexpr = FORMULA.starts[N]
        end = rows if len(FORMULA.starts) == N + 1 else FORMULA.starts[N + 1]
        pointers, inside = tiles.address(part, r - START, c, end - START, cols)
        v = tl.load(pointers, inside & (r >= START)[:, None], v)
    return v


@triton.jit
def _activate(
    h: tl.tensor, r: tl.tensor, j: tl.tensor, inside: tl.tensor, width: tl.tensor,
    FORMULA: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Columns `j` of the activation, which is so wide, and its slope along each branch."""
    FIRST: tl.constexpr = FORMULA.prologue.activation.first
    SECOND: tl.constexpr = FORMULA.prologue.activation.second
    pointers = h + r.to(tl.int64)[:, None] * width * (1 if SECOND is None else 2) + j[None, :]
    value, slope = curve(tl.load(pointers, inside, 0.0).to(tl.float32), FIRST)
    if SECOND is None:
        slopes = (slope,)
    else:
        b, b_slope = curve(tl.load(pointers + width, inside, 0.0).to(tl.float32), SECOND)
        value, slopes = value * b, (slope * b, b_slope * value)  # type: ignore[assignment]
    return value, slopes


@triton.jit
def _activated(
    h: tl.tensor, g: tl.tensor, r: tl.tensor, c: tl.tensor, rows: tl.tensor, cols: tl.tensor,
    half: tl.tensor, FORMULA: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The activation of `h` or, given the gradient `g` of that, the gradient of `h`."""
    inside, j, width = tiles.inside(r, c, rows, cols), c, cols
    if half is not None and g is not None:
        # Both halves of the gradient read the same values. Their tiles run together, so the
        # second read comes from the cache.
        j, width = c - tl.where(c < half, 0, half), half
        if FORMULA.aligned:  # Triton 3.9 cannot tell, and would load one value at a time.
            j = tl.max_contiguous(tl.multiple_of(j, 16), 16)
    v, slopes = _activate(h, r, j, inside, width, FORMULA)
    if g is not None:
        v = tl.load(tiles.address(g, r, j, rows, width)[0], inside, 0.0).to(tl.float32)
        v *= slopes[0] if half is None else tl.where((c < half)[None, :], slopes[0], slopes[1])
    return v


@triton.jit
def _rounded(v: tl.tensor, inside: tl.tensor, FORMULA: tl.constexpr) -> tl.tensor:
    if not FORMULA.keeps_zero:
        v = tl.where(inside, v, 0.0)
    return v.to(FORMULA.dtype).to(tl.float32)


@triton.jit
def load_both(
    h: tl.tensor, g: tl.tensor, r: tl.tensor, c: tl.tensor, rows: tl.tensor, width: tl.tensor,
    FORMULA: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """As `load` gives them: a tile of an activation, and that of each branch's gradient."""
    inside = tiles.inside(r, c, rows, width)
    value, slopes = _activate(h, r, c, inside, width, FORMULA)
    grad = tiles.load_wide(g, r, c, rows, width)
    gradients = (_rounded(grad * slopes[0], inside, FORMULA),)
    if len(slopes) == 2:
        gradients = gradients[0], _rounded(grad * slopes[1], inside, FORMULA)  # type: ignore[assignment]
    return _rounded(value, inside, FORMULA), gradients


@triton.jit
def load(
    x: tl.tensor, x1: tl.tensor, x2: tl.tensor, x3: tl.tensor, r: tl.tensor, c: tl.tensor,
    rows: tl.tensor, cols: tl.tensor, half: tl.tensor, FORMULA: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Rows `r` and columns `c` of the result: rounded, then as fp32, with zeros past the edges."""
    if FORMULA.kind == "Plain":
        v = tiles.load_wide(x, r, c, rows, cols)
    elif FORMULA.kind == "Stacked":
        v = tl.zeros([r.shape[0], c.shape[0]], FORMULA.dtype)
        v = _below(v, x, r, c, rows, cols, FORMULA, 0)
        v = _below(v, x1, r, c, rows, cols, FORMULA, 1)
        v = _below(v, x2, r, c, rows, cols, FORMULA, 2)
        v = _below(v, x3, r, c, rows, cols, FORMULA, 3).to(tl.float32)
    else:
        if FORMULA.kind == "Added":
            v = tiles.load_wide(x, r, c, rows, cols) + tiles.load_wide(x1, r, c, rows, cols)
        elif FORMULA.kind == "Normalized":
            NORM: tl.constexpr = FORMULA.prologue.norm
            v = standardize(tiles.load_wide(x, r, c, rows, cols), x1, r, rows, NORM)[0]
            v = affine(v, x2, x3, c, cols, NORM)
        else:
            v = _activated(x, x1, r, c, rows, cols, half, FORMULA)
            if x2 is not None:
                v *= tl.load(x2 + r, r < rows, 0.0).to(tl.float32)[:, None]
        v = _rounded(v, tiles.inside(r, c, rows, cols), FORMULA)
    return v
