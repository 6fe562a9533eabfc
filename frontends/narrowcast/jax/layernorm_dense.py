"""A norm and a linear layer, as one function."""

from typing import Any

from narrowcast.jax._chain import Contraction, chain
from narrowcast.jax._constraints import constrained
from narrowcast.jax._logical import Logical
from narrowcast.jax._operands import as_floats, as_operands, check_kernel, check_norm, check_set
from narrowcast.jax._overlap import CollectiveOpSet, noop_collective_op_set, split_for
from narrowcast.jax.dense import dense
from narrowcast.jax.layernorm import layernorm
from narrowcast.jax.quantize import QuantizerSet, noop_quantizer_set
from narrowcast_core.host import Array
from narrowcast_core.layers.fused import Form
from narrowcast_core.layers.parallel import ROW

__all__ = ["layernorm_dense"]


def layernorm_dense(
    x: Array,
    kernel: Array,
    gamma: Array,
    beta: Array,
    bias: Array = None,
    norm_type: str | None = "layernorm",
    zero_centered_gamma: bool = False,
    epsilon: float = 1e-6,
    *,
    transpose_batch_sequence: bool = False,
    layernorm_input_axes: Logical = None,
    dot_input_axes: Logical = None,
    kernel_axes: Logical = None,
    collective_op_set: CollectiveOpSet = noop_collective_op_set,
    quantizer_set: QuantizerSet = noop_quantizer_set,
    sr_rng: Array = None,
    return_layernorm_output: bool = False,
) -> Any:
    """`dense(layernorm(x))`, for `x[..., H]` and `kernel[H, ...]`. Their arguments apply.

    When quantized, the norm's output is never written in high precision, unless
    `return_layernorm_output` asks for `(result, that output)`.

    Args:
        layernorm_input_axes: logical axis names of `x`, applied as a sharding constraint.
        dot_input_axes, kernel_axes: the `input_axes` and `kernel_axes` of `dense`.
    """
    check_set(quantizer_set)
    x, kernel = as_operands(x=x, kernel=kernel)
    bias, gamma, beta = as_floats(bias=bias, gamma=gamma, beta=beta)
    check_kernel(x, kernel, bias)
    x = constrained("the input", x, layernorm_input_axes)
    split = split_for(collective_op_set, x, kernel, transpose_batch_sequence)
    if quantizer_set._setting and not return_layernorm_output and not (split and split.mode == ROW):
        form = Form(
            check_norm(x, gamma, beta, norm_type, zero_centered_gamma, epsilon), split=split
        )
        operands = x, constrained("the kernel", kernel, kernel_axes), bias, None, None, gamma, beta
        names = dot_input_axes, kernel_axes, None, None, not transpose_batch_sequence
        axes = Contraction.of_last_axis(x, kernel, *names)
        return chain(form, operands, axes, (quantizer_set,), sr_rng)
    normed = layernorm(x, gamma, beta, norm_type, zero_centered_gamma, epsilon)
    x = x if norm_type is None else normed
    y = dense(
        x,
        kernel,
        bias,
        ((-1,), (0,)),
        transpose_batch_sequence=transpose_batch_sequence,
        input_axes=dot_input_axes,
        collective_op_set=collective_op_set,
        kernel_axes=kernel_axes,
        quantizer_set=quantizer_set,
        sr_rng=sr_rng,
    )
    return (y, normed) if return_layernorm_output else y
