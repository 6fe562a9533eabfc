"""Which products go to cuBLASLt, and how their operands are presented to it."""

from dataclasses import replace

from narrowcast_backends import portable
from narrowcast_backends.backend import Backend
from narrowcast_backends.cuda.gemm import Gemm, Problem, Scale
from narrowcast_backends.kernels import dequantize, pad, swizzle
from narrowcast_backends.program import Buffer, Program
from narrowcast_backends.runtime import Executable, Launcher, Route
from narrowcast_backends.target import DeclinedError, Target
from narrowcast_core.capabilities import ARCHITECTURES, emulation_reason, microscaling
from narrowcast_core.cast import round_up
from narrowcast_core.host import Arrays, Spec, Specs
from narrowcast_core.ops.dequantize import Dequantize
from narrowcast_core.ops.matmul import Matmul, add_terms
from narrowcast_core.plan import Product

_MODES = {
    (0, 0): Scale.TENSOR,
    (1, 0): Scale.ROW,
    (1, 128): Scale.VEC128,
    (128, 128): Scale.BLK128X128,
}
_EVERYWHERE = {(Scale.TENSOR, Scale.TENSOR)}
_ON_HOPPER = _EVERYWHERE | {
    (Scale.ROW, Scale.ROW),
    (Scale.VEC128, Scale.VEC128),
    (Scale.VEC128, Scale.BLK128X128),
    (Scale.BLK128X128, Scale.VEC128),
}


def _modes(product: Product, arch: str, k: int) -> tuple[Scale, Scale]:
    lhs, rhs = product.lhs, product.rhs
    kind = microscaling(product)
    if all(cast.scale == "pow2" and all(cast.block) for cast in (lhs, rhs)):
        kind = "mxfp8"  # Each scale is repeated for every 32 values.
    if kind in ARCHITECTURES[arch].microscaled:
        # FP4 needs 32 for its rows of 16 bytes (cuBLAS's manual, "Tensor Core Usage"). For MXFP8
        # it is caution: Transformer Engine's quantizer.cpp never gives the library part of a block.
        if kind == "mxfp4" or k % 32:
            raise DeclinedError("cuBLASLt takes MXFP8 and NVFP4, in whole blocks of 32")
        return (Scale.VEC16_UE4M3,) * 2 if kind == "nvfp4" else (Scale.VEC32_UE8M0,) * 2
    modes = _MODES.get(lhs.block), _MODES.get(rhs.block)
    if modes not in (_ON_HOPPER if arch == "sm90" else _EVERYWHERE):
        raise DeclinedError(f"cuBLASLt takes no blocks of {lhs.block} by {rhs.block} on {arch}")
    return _MODES[lhs.block], _MODES[rhs.block]


def _is_decoded(op: Matmul, specs: Specs, target: Target) -> bool:
    """Whether to emulate it as a bfloat16 product, which holds a code times a byte scale exactly.

    With few rows, reading the weight takes the time, and the Triton product reads only its codes.
    """
    lhs, rhs, (m, n, _) = op.product.lhs, op.product.rhs, op.sizes(specs)
    alike = lhs.byte_scales and rhs.byte_scales and lhs.packed == rhs.packed
    fits = m > target.tiles.matmul_skinny.rows and n % 16 == 0 and op.dtype != "float16"
    return alike and fits and emulation_reason(target.arch, op.product) is not None


def _problem(op: Matmul, specs: Specs, target: Target) -> Problem:
    lhs, rhs, (m, n, k) = op.product.lhs, op.product.rhs, op.sizes(specs)
    if _is_decoded(op, specs, target):
        formats, modes = ("bfloat16", "bfloat16"), (Scale.NONE, Scale.NONE)
    else:
        portable.check_blas(op, specs, target)
        formats, modes = (lhs.format, rhs.format), _modes(op.product, target.arch, k)
    if modes[0] == Scale.VEC16_UE4M3 and op.dtype == "float16":
        # cuBLAS's manual allows it, but Transformer Engine refuses it, so few can have run it.
        raise DeclinedError("NVFP4 with a float16 result is not given to cuBLASLt")
    wide_blocks = modes[0] in (Scale.VEC128, Scale.BLK128X128)
    padded = round_up(m, 8) if wide_blocks else m  # As Transformer Engine found those to need.
    takes_bias = op.dtype != "float32"  # An fp32 output takes only a bfloat16 one.
    return Problem(
        m=padded,
        n=n,
        k=k,
        lhs=formats[0],
        rhs=formats[1],
        lhs_scale=modes[0],
        rhs_scale=modes[1],
        out=op.dtype,
        fast_accumulate=op.product.fast_accumulate and not lhs.block[1],
        bias=specs[6] is not None and takes_bias,
        accumulate=specs[7] is not None and padded == m,
        factors=bool(specs[2] or specs[5]),
        turned=(lhs.turned, rhs.turned),
    )


class Cuda(Backend):
    name = "cuda"

    def blas(self, op: Matmul, specs: Specs, device: int) -> Route:
        problem = _problem(op, specs, self.runtime.target(device))
        executable = Executable(self._program(op, problem, device), self.runtime, device)
        wanted = executable.program.operands
        if wanted == specs:
            return executable

        def staged(host: Launcher, arrays: Arrays) -> Arrays:
            """Pads what is too small for the library, and adds what it cannot."""
            sides = zip(arrays[:6], specs, wanted, strict=False)
            padded = [
                x if not due or due == own else host.pad(x, *due.shape) for x, own, due in sides
            ]
            terms = list(zip(arrays[6:], wanted[6:], strict=True))
            (y,) = executable(host, (*padded, *(spec and term for term, spec in terms)))
            bias, into = (None if spec else term for term, spec in terms)
            return (add_terms(host, y[: op.sizes(specs)[0]], bias, into, op.dtype),)

        return staged

    def _program(self, op: Matmul, p: Problem, device: int) -> Program:
        out, lhs, rhs = Spec((p.m, p.n), p.out), op.product.lhs, op.product.rhs
        terms = Spec((p.n,), p.out) if p.bias else None, out if p.accumulate else None
        program = Program((*lhs.stored(p.m, p.k), *rhs.stored(p.n, p.k), *terms))
        *operands, bias, into = program.inputs()
        sizes, run = (p.m, p.n, p.k), p.lhs_scale.run
        *scales, factors = swizzle.append(program, op.product, sizes, run, p.accumulate)
        a, b, a_scale, b_scale = filter(None, (*operands[::3], *scales))
        if p.lhs_scale is Scale.NONE:
            target = self.runtime.target(device)
            # They stay rotated, and the tensor scales go into alpha.
            first, second = (Dequantize(replace(c, hadamard=None), p.lhs) for c in (lhs, rhs))
            a = dequantize.append(program, first, (a, a_scale, None), target)
            b = dequantize.append(program, second, (b, b_scale, None), target)
        elif not run:
            a_scale = pad.append(program, a_scale, p.lhs_scale.shape(p.m, p.k)[1])
            b_scale = pad.append(program, b_scale, p.rhs_scale.shape(p.n, p.k)[1])
        y = into or program.allocate(out)
        size = self.runtime.workspace(p, device)
        workspace = program.allocate(Spec((size,), "uint8")) if size else y
        buffers: tuple[Buffer, ...] = a, a_scale, b, b_scale, bias or y, y, workspace, factors or y
        program.steps.append(Gemm(p, size, tuple(buffer.position for buffer in buffers)))
        return program.returning(y)


BACKEND = Cuda
