"""A norm and a two-layer perceptron, as one function."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax

from narrowcast.jax._chain import Contraction, chain
from narrowcast.jax._constraints import constrained
from narrowcast.jax._logical import Logical
from narrowcast.jax._operands import (
    as_floats,
    as_operands,
    check_bias,
    check_kernel,
    check_norm,
    check_pair,
    check_set,
)
from narrowcast.jax._overlap import CollectiveOpSet, noop_collective_op_set, pair, split_for
from narrowcast.jax._quantized import dequantized
from narrowcast.jax.activation import activation
from narrowcast.jax.dense import dense
from narrowcast.jax.layernorm import layernorm
from narrowcast.jax.quantize import QuantizerSet, noop_quantizer_set
from narrowcast_core.host import Array
from narrowcast_core.layers.fused import Form
from narrowcast_core.numerics import activations

__all__ = ["layernorm_mlp"]


def layernorm_mlp(
    x: Array,
    gamma: Array,
    beta: Array,
    kernels: Sequence[Array],
    biases: Sequence[Array] | None,
    norm_type: str | None,
    zero_centered_gamma: bool = False,
    epsilon: float = 1e-6,
    *,
    transpose_batch_sequence: bool = False,
    norm_input_axes: Logical = None,
    dot_1_input_axes: Logical = None,
    dot_2_input_axes: Logical = None,
    kernel_1_axes: Logical = None,
    kernel_2_axes: Logical = None,
    activation_type: Sequence[str] = ("gelu",),
    activation_params: Mapping[str, float] | None = None,
    collective_op_sets: Sequence[CollectiveOpSet] = (noop_collective_op_set,) * 2,
    quantizer_sets: Sequence[QuantizerSet] = (noop_quantizer_set, noop_quantizer_set),
    sr_rng: Array = None,
    return_layernorm_output: bool = False,
    add_residual: bool = False,
) -> Any:
    """`dense(activation(dense(layernorm(x))))`. The arguments of those functions apply.

    When both products have one recipe, the norm's and the activation's outputs are never written in
    high precision.

    Args:
        kernels: `[H, n, F]`, for an activation of `n` branches, and `[F, H]`.
        biases: `[n, F]` and `[H]`. Either, or the pair, may be None.
        norm_input_axes: logical axis names of `x`, and of the result, applied as constraints.
        dot_1_input_axes, dot_2_input_axes, kernel_1_axes, kernel_2_axes: for each product, the
            `input_axes` and `kernel_axes` of `dense`.
        collective_op_sets: an all-gather and then a reduce-scatter, to overlap the products.
        return_layernorm_output: returns `(result, the norm's output)`.
        add_residual: adds `x` to the result.
    """
    function = activations.from_branches(activation_type, activation_params)
    (w, w2), sets = check_pair("kernels", kernels), check_pair("quantizer_sets", quantizer_sets)
    bias, bias2 = (None, None) if biases is None else check_pair("biases", biases)
    x, w, w2 = as_operands(x=x, kernel=w, kernel_2=w2)
    bias, bias2, gamma, beta = as_floats(bias=bias, bias_2=bias2, gamma=gamma, beta=beta)
    for quantizer_set in sets:
        check_set(quantizer_set)
    if w2.ndim != 2 or w.shape[1:] != (function.branches, w2.shape[0]):
        raise ValueError(
            f"for {activation_type!r}, kernels must be [H, {function.branches}, F] and [F, H]; "
            f"got {w.shape} and {w2.shape}"
        )
    check_kernel(x, w, bias)
    check_bias(bias2, w2.shape[1:])
    if add_residual and w2.shape[1] != x.shape[-1]:
        raise ValueError(f"cannot add x, of shape {x.shape}, to rows of {w2.shape[1]} values")
    norm = norm_type, zero_centered_gamma, epsilon
    x = constrained("the input", x, norm_input_axes)
    w = constrained("the first kernel", w, kernel_1_axes)
    w2 = constrained("the second kernel", w2, kernel_2_axes)
    names = dot_1_input_axes, kernel_1_axes, dot_2_input_axes, norm_input_axes
    axes = Contraction.of_last_axis(x, w, *names, not transpose_batch_sequence)
    first, second = pair(collective_op_sets)
    split = split_for(first, x, w, transpose_batch_sequence)
    fused = bool(sets[0]._setting or split) and sets[0]._setting == sets[1]._setting
    fused = fused and first.chunks == second.chunks
    if fused and not return_layernorm_output:
        form = Form(check_norm(x, gamma, beta, *norm), function, bool(add_residual), split=split)
        return chain(form, (x, w, bias, w2, bias2, gamma, beta), axes, sets, sr_rng)

    normed = layernorm(x, gamma, beta, *norm)
    start = x if norm_type is None else normed
    if fused:
        operands = start, w, bias, w2, bias2, None, None
        y = chain(Form(None, function, split=split), operands, axes, sets, sr_rng)
    else:
        rngs = (None, None) if sr_rng is None else jax.random.split(sr_rng)
        h = dense(
            start,
            w,
            bias,
            ((-1,), (0,)),
            input_axes=dot_1_input_axes,
            kernel_axes=kernel_1_axes,
            transpose_batch_sequence=transpose_batch_sequence,
            collective_op_set=first,
            quantizer_set=sets[0],
            sr_rng=rngs[0],
        )
        a = activation(h, activation_type, activation_params)
        y = dense(
            a,
            w2,
            bias2,
            ((-1,), (0,)),
            input_axes=dot_2_input_axes,
            kernel_axes=kernel_2_axes,
            output_axes=norm_input_axes,
            transpose_batch_sequence=transpose_batch_sequence,
            collective_op_set=second,
            quantizer_set=sets[1],
            sr_rng=rngs[1],
        )
    y = dequantized(x) + y if add_residual else y
    return (y, normed) if return_layernorm_output else y
