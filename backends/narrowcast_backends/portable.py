"""Products by the framework's own scaled product: hipBLASLt on AMD, cuBLASLt on NVIDIA."""

from narrowcast_backends.runtime import Launcher, Route
from narrowcast_backends.target import DeclinedError, Target
from narrowcast_core.capabilities import emulation_reason
from narrowcast_core.host import Arrays, Specs
from narrowcast_core.ops.matmul import Matmul, add_terms

ROW_SCALED = "sm89", "sm90", "gfx942", "gfx950"
"""Where PyTorch's product takes a scale for each row; it then wants E4M3, and gives bfloat16."""


def check_blas(op: Matmul, specs: Specs, target: Target) -> None:
    """What both vendors' libraries ask of an FP8 product."""
    if reason := emulation_reason(target.arch, op.product):
        raise DeclinedError(reason)
    if op.product.lhs.element.mantissa == op.product.rhs.element.mantissa == 2:
        raise DeclinedError("the BLAS has no E5M2 x E5M2 product")
    if (n := op.sizes(specs)[1]) % 16:
        raise DeclinedError(f"the BLAS needs an output width divisible by 16, got {n}")


def route(op: Matmul, specs: Specs, target: Target) -> Route:
    check_blas(op, specs, target)
    lhs, rhs = op.product.lhs, op.product.rhs
    if lhs.turned or rhs.turned:
        raise DeclinedError("the framework's product takes only rows along the summed axis")
    by_rows = lhs.block == rhs.block == (1, 0) and lhs.format == rhs.format
    if not lhs.block == rhs.block == (0, 0) and not (
        by_rows and op.dtype == "bfloat16" and target.arch in ROW_SCALED
    ):
        raise DeclinedError("the framework's product does not take these scales")

    def product(host: Launcher, arrays: Arrays) -> Arrays:
        a, a_scale, _, b, b_scale, _, bias, into = arrays
        # Neither library adds an fp32 bias to an FP8 product.
        fused, late = (None, bias) if op.dtype == "float32" else (bias, None)
        y = host.scaled_dot(a, a_scale, b, b_scale, fused, op.dtype, op.product.fast_accumulate)
        return (add_terms(host, y, late, into, op.dtype),)

    return product
