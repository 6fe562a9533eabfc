"""What the GPU backends share: the kernels, and the order in which products are tried."""

from __future__ import annotations

import abc
import warnings
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from narrowcast_backends import portable, user_kernel
from narrowcast_backends.kernels import (
    amax,
    apply,
    attention,
    cross_entropy,
    dequantize,
    heads,
    matmul,
    norm,
    permute,
    quantize,
    quantize_both,
    rescale,
    rope,
    row_dots,
    sort,
    step,
    top_k,
    transpose,
    update_scales,
)
from narrowcast_backends.kernels.grouped import codes, products, slabs
from narrowcast_backends.kernels.grouped import quantize as grouped_quantize
from narrowcast_backends.program import Program
from narrowcast_backends.runtime import Executable, Launcher, Route, Runtime
from narrowcast_backends.target import DeclinedError, RefusedError, Target
from narrowcast_core.host import Arrays, Specs
from narrowcast_core.ops.amax import Amax
from narrowcast_core.ops.apply import Apply
from narrowcast_core.ops.attention import Attend, DequantizeHeads, QuantizeHeads
from narrowcast_core.ops.cross_entropy import CrossEntropy, CrossEntropyGradient, JoinShards
from narrowcast_core.ops.dequantize import Dequantize
from narrowcast_core.ops.grouped.codes import GroupedDequantize, GroupedTranspose
from narrowcast_core.ops.grouped.products import GroupedMatmul, GroupedWgrad
from narrowcast_core.ops.grouped.quantize import GroupedQuantize
from narrowcast_core.ops.grouped.slabs import Slabs
from narrowcast_core.ops.matmul import Matmul
from narrowcast_core.ops.norm import Normalize, NormGradient
from narrowcast_core.ops.op import Op
from narrowcast_core.ops.permute import Collect, Spread
from narrowcast_core.ops.quantize import Quantize
from narrowcast_core.ops.quantize_both import QuantizeBoth
from narrowcast_core.ops.rescale import Rescale
from narrowcast_core.ops.rope import Rope
from narrowcast_core.ops.row_dots import RowDots
from narrowcast_core.ops.sort import SortByExpert, SortChunks
from narrowcast_core.ops.step import Step
from narrowcast_core.ops.top_k import TopK, TopKGradient
from narrowcast_core.ops.transpose import Transpose
from narrowcast_core.ops.update_scales import UpdateScales

KERNELS: Mapping[type[Op], Callable[[Any, Specs, Target], Program]] = {
    Amax: amax.lower,
    Apply: apply.lower,
    Attend: attention.lower,
    QuantizeHeads: heads.lower_quantize,
    DequantizeHeads: heads.lower_dequantize,
    CrossEntropy: cross_entropy.lower,
    CrossEntropyGradient: cross_entropy.lower_gradient,
    JoinShards: cross_entropy.lower_join,
    Normalize: norm.lower,
    NormGradient: norm.lower_gradient,
    Quantize: quantize.lower,
    QuantizeBoth: quantize_both.lower,
    Dequantize: dequantize.lower,
    GroupedDequantize: codes.lower_dequantize,
    GroupedMatmul: products.lower,
    GroupedQuantize: grouped_quantize.lower,
    GroupedTranspose: codes.lower_transpose,
    GroupedWgrad: products.lower_wgrad,
    Slabs: slabs.lower,
    RowDots: row_dots.lower,
    Matmul: matmul.lower,
    Rescale: rescale.lower,
    Rope: rope.lower,
    SortByExpert: sort.lower,
    SortChunks: sort.lower_chunks,
    Spread: permute.lower_spread,
    Collect: permute.lower_collect,
    Step: step.lower,
    TopK: top_k.lower,
    TopKGradient: top_k.lower_gradient,
    Transpose: transpose.lower,
    UpdateScales: update_scales.lower,
    user_kernel.UserKernel: user_kernel.lower,
}


def lower(op: Op, specs: Specs, target: Target) -> Program:
    """The op as launches of the shared kernels."""
    if type(op) not in KERNELS:
        raise DeclinedError("it has no kernel")
    return KERNELS[type(op)](op, specs, target)


class Backend(abc.ABC):
    name: ClassVar[str]

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.refusals: list[str] = []
        """Products that the BLAS should have taken, and why it did not."""

    @abc.abstractmethod
    def blas(self, op: Matmul, specs: Specs, device: int) -> Route:
        """The product by the vendor's library, or DeclinedError."""

    def _note_refusal(self, op: Matmul, reason: str) -> None:
        sides = " by ".join(f"{c.format} {c.block}" for c in (op.product.lhs, op.product.rhs))
        if (note := f"{sides} to {op.dtype}: {reason}") not in self.refusals:
            self.refusals.append(note)
            warnings.warn(
                f"using the slower Triton product for {note}", RuntimeWarning, stacklevel=2
            )

    def route(self, op: Op, specs: Specs, device: int, tuned: bool = True) -> Route:
        """The fastest way to run `op`, or DeclinedError. Untuned, it is the same on any vendor."""
        target = self.runtime.target(device)
        if isinstance(op, Matmul):
            try:
                return self.blas(op, specs, device) if tuned else portable.route(op, specs, target)
            except RefusedError as reason:
                self._note_refusal(op, str(reason))
            except DeclinedError:
                pass  # The Triton product is the usual route for these.
        executable = Executable(lower(op, specs, target), self.runtime, device)
        if not isinstance(op, Amax):
            return executable

        def finished(host: Launcher, arrays: Arrays) -> Arrays:
            return amax.finish(op, host, executable(host, arrays))

        return finished
