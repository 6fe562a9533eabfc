"""Which products go to cuBLASLt, and how their operands are presented to it."""

from narrowcast_backends import portable
from narrowcast_backends.backend import Backend
from narrowcast_backends.cuda.gemm import Gemm, Problem, Scale
from narrowcast_backends.kernels import pad
from narrowcast_backends.program import Program
from narrowcast_backends.runtime import Executable, Launcher, Route
from narrowcast_backends.target import DeclinedError
from narrowcast_core.cast import round_up
from narrowcast_core.host import Arrays, Spec, Specs
from narrowcast_core.ops.matmul import Matmul, add_terms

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


def _problem(op: Matmul, specs: Specs, arch: str) -> Problem:
    lhs, rhs = op.product.lhs, op.product.rhs
    modes = _MODES.get(lhs.block), _MODES.get(rhs.block)
    if modes not in (_ON_HOPPER if arch == "sm90" else _EVERYWHERE):
        raise DeclinedError(f"cuBLASLt takes no blocks of {lhs.block} by {rhs.block} on {arch}")
    m, n, k = op.sizes(specs)
    blocks = lhs.block[1] > 0
    padded = round_up(m, 8) if blocks else m  # As Transformer Engine found block scales to need.
    takes_bias = op.dtype != "float32"  # An fp32 output takes only a bfloat16 one.
    return Problem(
        m=padded,
        n=n,
        k=k,
        lhs=lhs.format,
        rhs=rhs.format,
        lhs_scale=_MODES[lhs.block],
        rhs_scale=_MODES[rhs.block],
        out=op.dtype,
        fast_accumulate=op.product.fast_accumulate and not blocks,
        bias=specs[6] is not None and takes_bias,
        accumulate=specs[7] is not None and padded == m,
    )


class Cuda(Backend):
    name = "cuda"

    def blas(self, op: Matmul, specs: Specs, device: int) -> Route:
        target = self.runtime.target(device)
        portable.check_blas(op, specs, target)
        problem = _problem(op, specs, target.arch)
        executable = Executable(self._program(op, problem, device), self.runtime, device)
        wanted = executable.program.operands
        if wanted == specs:
            return executable

        def staged(host: Launcher, arrays: Arrays) -> Arrays:
            """Pads what is too small for the library, and adds what it cannot."""
            sides = zip(arrays[:6], wanted[:6], strict=True)
            padded = [spec and host.pad(array, *spec.shape) for array, spec in sides]
            terms = list(zip(arrays[6:], wanted[6:], strict=True))
            (y,) = executable(host, (*padded, *(spec and term for term, spec in terms)))
            bias, into = (None if spec else term for term, spec in terms)
            return (add_terms(host, y[: arrays[0].shape[0]], bias, into, op.dtype),)

        return staged

    def _program(self, op: Matmul, p: Problem, device: int) -> Program:
        out, lhs, rhs = Spec((p.m, p.n), p.out), op.product.lhs, op.product.rhs
        terms = Spec((p.n,), p.out) if p.bias else None, out if p.accumulate else None
        program = Program((*lhs.stored(p.m, p.k), *rhs.stored(p.n, p.k), *terms))
        *operands, bias, into = program.inputs()
        a, a_scale, b, b_scale = filter(None, operands)
        a_scale = pad.append(program, a_scale, p.lhs_scale.shape(p.m, p.k)[1])
        b_scale = pad.append(program, b_scale, p.rhs_scale.shape(p.n, p.k)[1])
        y = into or program.allocate(out)
        size = self.runtime.workspace(p, device)
        workspace = program.allocate(Spec((size,), "uint8")) if size else y
        buffers = a, a_scale, b, b_scale, bias or y, y, workspace
        program.steps.append(Gemm(p, size, tuple(buffer.position for buffer in buffers)))
        return program.returning(y)


BACKEND = Cuda
