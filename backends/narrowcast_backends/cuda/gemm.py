"""A cuBLASLt product, as data."""

import enum
from dataclasses import dataclass
from typing import Any

from narrowcast_core.cast import cdiv, round_up
from narrowcast_core.formats import ELEMENTS


class Scale(enum.IntEnum):
    """`cublasLtMatmulMatrixScale_t`, from cublasLt.h."""

    TENSOR = 0
    ROW = 3
    VEC128 = 4
    BLK128X128 = 5

    def shape(self, rows: int, k: int) -> tuple[int, int]:
        """The row-major array of fp32 scales that the library reads for an operand `[rows, k]`."""
        if self is Scale.VEC128:
            return cdiv(k, 128), round_up(rows, 4)
        if self is Scale.BLK128X128:
            return cdiv(rows, 128), round_up(cdiv(k, 128), 4)
        return rows if self is Scale.ROW else 1, 1


@dataclass(frozen=True)
class Problem:
    """`out[m, n] = lhs[m, k] @ rhs[n, k].T`, all row-major. `accumulate` adds into `out`."""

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


@dataclass(frozen=True)
class Gemm:
    """Its buffers: lhs, its scales, rhs, its scales, the bias, the output, the workspace.

    The output's position stands in for a bias or a workspace that is not needed.
    """

    problem: Problem
    workspace: int
    buffers: tuple[int, ...]

    def model(self, view: Any, *addresses: int) -> None:
        """What the library is documented to compute, for the interpreter."""
        p = self.problem

        def operand(codes: int, scales: int, rows: int, element: str, mode: Scale) -> Any:
            scale = view(scales, mode.shape(rows, p.k), "float32")
            if mode is Scale.VEC128:
                scale = scale.T.repeat(128, 1)
            elif mode is Scale.BLK128X128:
                scale = scale.repeat(128, 0).repeat(128, 1)
            values = view(codes, (rows, p.k), ELEMENTS[element].dtype).astype("float32")
            return values * scale[:rows, : p.k]

        lhs, lhs_scale, rhs, rhs_scale, bias, result, _ = addresses
        y = operand(lhs, lhs_scale, p.m, p.lhs, p.lhs_scale)
        y = y @ operand(rhs, rhs_scale, p.n, p.rhs, p.rhs_scale).T
        out = view(result, (p.m, p.n), p.out)
        if p.bias:
            y += view(bias, (p.n,), p.out).astype("float32")
        out[...] = y + out.astype("float32") if p.accumulate else y
