"""A cuBLASLt product, as data."""

import enum
from dataclasses import dataclass
from typing import Any

import numpy as np

from narrowcast_core.arranged import swizzled_shape, unswizzle
from narrowcast_core.cast import cdiv, round_up
from narrowcast_core.formats import E4M3, E8M0_VALUES, ELEMENTS


class Scale(enum.IntEnum):
    """`cublasLtMatmulMatrixScale_t`, from cublasLt.h."""

    NONE = -1
    """Ours, for operands in high precision."""
    TENSOR = 0
    VEC16_UE4M3 = 1
    VEC32_UE8M0 = 2
    ROW = 3
    VEC128 = 4
    BLK128X128 = 5

    @property
    def run(self) -> int:
        """The values that a one-byte scale covers; 0 for the other modes."""
        return {Scale.VEC16_UE4M3: 16, Scale.VEC32_UE8M0: 32}.get(self, 0)

    def shape(self, rows: int, k: int) -> tuple[int, int]:
        """The row-major array of scales that the library reads for an operand `[rows, k]`."""
        if self.run:
            return swizzled_shape(rows, cdiv(k, self.run))
        if self is Scale.VEC128:
            return cdiv(k, 128), round_up(rows, 4)
        if self is Scale.BLK128X128:
            return cdiv(rows, 128), round_up(cdiv(k, 128), 4)
        return rows if self is Scale.ROW else 1, 1


@dataclass(frozen=True)
class Problem:
    """`out[m, n] = lhs[m, k] @ rhs[n, k].T`, all row-major. `accumulate` adds into `out`.

    With `factors`, alpha and beta are on the device. A `turned` side is `[k, m]` or `[k, n]`.
    """

    m: int
    n: int
    k: int
    lhs: str
    rhs: str
    lhs_scale: Scale
    rhs_scale: Scale
    out: str
    fast_accumulate: bool
    bias: bool
    accumulate: bool
    factors: bool = False
    turned: tuple[bool, bool] = False, False


@dataclass(frozen=True)
class Gemm:
    """Its buffers: lhs, its scales, rhs, its scales, the bias, the output, the workspace, the
    factors. The output's position stands in for any of the last that is not needed.
    """

    problem: Problem
    workspace: int
    buffers: tuple[int, ...]

    def model(self, view: Any, *addresses: int) -> None:
        """What the library is documented to compute, for the interpreter."""
        p = self.problem

        def operand(
            codes: int, scales: int, rows: int, name: str, mode: Scale, turned: bool
        ) -> Any:
            if mode is Scale.NONE:
                return view(codes, (rows, p.k), name).astype("float32")
            element, shape = ELEMENTS[name], (p.k, rows) if turned else (rows, p.k)
            stored = view(codes, (shape[0], shape[1] * element.bits // 8), "uint8")
            if element.bits == 4:
                stored = np.stack([stored & 15, stored >> 4], -1).reshape(shape)
            values = np.array(element.values, np.float32)[stored.T if turned else stored]
            return values * _spread(view, scales, mode, rows, p.k)[:rows, : p.k]

        lhs, lhs_scale, rhs, rhs_scale, bias, result, _, factors = addresses
        alpha, beta = view(factors, (8,), "float32")[::4] if p.factors else (1, p.accumulate)
        y = operand(lhs, lhs_scale, p.m, p.lhs, p.lhs_scale, p.turned[0])
        y = alpha * (y @ operand(rhs, rhs_scale, p.n, p.rhs, p.rhs_scale, p.turned[1]).T)
        out = view(result, (p.m, p.n), p.out)
        if p.bias:
            y += view(bias, (p.n,), p.out).astype("float32")
        out[...] = y + beta * out.astype("float32") if beta else y


def _spread(view: Any, address: int, mode: Scale, rows: int, k: int) -> Any:
    """The scales, to broadcast against an operand's values."""
    scale = view(address, mode.shape(rows, k), "uint8" if mode.run else "float32")
    if mode.run:
        table = E8M0_VALUES if mode is Scale.VEC32_UE8M0 else E4M3.values
        return np.array(table, np.float32)[unswizzle(scale)].repeat(mode.run, 1)
    if mode is Scale.VEC128:
        return scale.T.repeat(128, 1)
    return scale.repeat(128, 0).repeat(128, 1) if mode is Scale.BLK128X128 else scale
