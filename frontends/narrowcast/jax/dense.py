"""The linear layer as a function, alone and for groups of rows."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from narrowcast.jax import _experts, _partition, _recipes_in_step
from narrowcast.jax._chain import Contraction, chain
from narrowcast.jax._constraints import constrained
from narrowcast.jax._logical import Logical
from narrowcast.jax._operands import as_floats, as_operands, check_bias, check_set
from narrowcast.jax._overlap import CollectiveOp, CollectiveOpSet, noop_collective_op_set, split_for
from narrowcast.jax._quantized import is_quantized
from narrowcast.jax.quantize import QuantizerSet, noop_quantizer_set
from narrowcast_core.checks import UnsupportedError, check_defaults
from narrowcast_core.host import Array, check_float
from narrowcast_core.layers.fused import Form

__all__ = ["CollectiveOp", "CollectiveOpSet", "dense", "grouped_dense", "noop_collective_op_set"]


def _order(name: str, x: Array, contracted: int | Sequence[int]) -> tuple[list[int], list[int]]:
    """The axes that are kept, and those that are summed."""
    axes = [contracted] if isinstance(contracted, int) else list(contracted)
    summed = [axis % x.ndim for axis in axes if -x.ndim <= axis < x.ndim]
    if len(set(summed)) != len(axes):
        raise ValueError(f"cannot sum {name}, of shape {x.shape}, over axes {contracted}")
    return [axis for axis in range(x.ndim) if axis not in summed], summed


def dense(
    x: Array,
    kernel: Array,
    bias: Array = None,
    contracting_dims: tuple[Sequence[int], Sequence[int]] = ((1,), (0,)),
    *,
    transpose_batch_sequence: bool = False,
    input_axes: Logical = None,
    kernel_axes: Logical = None,
    output_axes: Logical = None,
    collective_op_set: CollectiveOpSet = noop_collective_op_set,
    quantizer_set: QuantizerSet = noop_quantizer_set,
    sr_rng: Array = None,
) -> Array:
    """`tensordot(x, kernel, contracting_dims) + bias`, in the dtype of `x`.

    It ignores `autocast`, and quantizes only as `quantizer_set` says. Either operand may be
    quantized already, and its codes are then used as they are.

    Args:
        input_axes, kernel_axes, output_axes: logical axis names, applied as sharding constraints.
            The input's apply where the product reads it, so what they gather is its codes.
        collective_op_set: overlaps the product with a collective along the sequence, which is the
            second axis of `x`; the first, if it is a matrix or with `transpose_batch_sequence`.
        quantizer_set: from `QuantizerFactory.create_set`. Its gradient is its next value.
        sr_rng: a random key for stochastic rounding. Without one, the seed is a hash of `x`.
    """
    check_set(quantizer_set)
    (x, kernel), (bias,) = as_operands(x=x, kernel=kernel), as_floats(bias=bias)
    x_kept, x_summed = _order("x", x, contracting_dims[0])
    w_kept, w_summed = _order("kernel", kernel, contracting_dims[1])
    summed = [x.shape[axis] for axis in x_summed]
    if summed != [kernel.shape[axis] for axis in w_summed]:
        raise ValueError(
            f"x of shape {x.shape} and kernel of shape {kernel.shape} must agree on "
            f"contracting_dims={contracting_dims}"
        )
    features = tuple(kernel.shape[axis] for axis in w_kept)
    check_bias(bias, features)
    kernel = constrained("the kernel", kernel, kernel_axes)
    names = input_axes, kernel_axes, None, output_axes, not transpose_batch_sequence
    axes = Contraction(x_kept, x_summed, w_summed, w_kept, *names)
    split = split_for(collective_op_set, x, kernel, transpose_batch_sequence)
    if split or quantizer_set._setting or is_quantized(x) or is_quantized(kernel):
        operands = x, kernel, bias, None, None, None, None
        return chain(Form(split=split), operands, axes, (quantizer_set,), sr_rng)
    _recipes_in_step.check(None, (x, kernel))

    def product(x: Array, w: Array, bias: Array) -> Array:
        x = constrained("the input", x, input_axes)
        y = lax.dot_general(x, w.astype(x.dtype), ((x_summed, w_summed), ((), ())))
        if bias is not None:
            y += lax.broadcast_to_rank(bias.astype(x.dtype).reshape(features), y.ndim)
        return constrained("the result", y, output_axes)

    return _partition.automatically(product, (x, kernel, bias), axes.explicit_result(x, kernel))


def grouped_dense(
    x: Array,
    kernel: Array,
    group_sizes: Array | Sequence[int],
    contracting_dims: tuple[Sequence[int], Sequence[int]] = ((1,), (1,)),
    bias: Array = None,
    *,
    kernel_amax: Array = None,
    precision: Any = lax.Precision.DEFAULT,
    preferred_element_type: Any = None,
    group_offset: Array = None,
    quantizer_set: QuantizerSet = noop_quantizer_set,
    kernel_fsdp_info: tuple[str | None, int] = (None, -1),
    sr_rng: Array = None,
) -> Array:
    """`dense` of each run of the rows of `x`, `[T, K]`, with its own kernel and bias.

    Args:
        kernel, bias: `[E, K, N]` and `[E, N]`. The kernel may be a stack of quantized ones.
        group_sizes: the rows of each run. A JAX array of them may leave rows over, which are not
            read and give zeros; others must sum to T.
        precision: a hint. Operands in fp32 are always multiplied in full precision.
        preferred_element_type: the result's dtype; by default, that of `x`.
        quantizer_set: from `QuantizerFactory.create_set(n_groups=E)`.
    """
    check_defaults(
        "grouped_dense",
        kernel_amax=(kernel_amax, None),
        group_offset=(group_offset, None),
        kernel_fsdp_info=(tuple(kernel_fsdp_info), (None, -1)),
    )
    (x, bias), (kernel,) = as_floats(x=x, bias=bias), as_operands(kernel=kernel)
    if x.ndim != 2 or kernel.ndim != 3:
        raise ValueError(f"x must be [T, K] and kernel [E, K, N]; got {x.shape} and {kernel.shape}")
    summed = _order("x", x, contracting_dims[0]), _order("kernel", kernel, contracting_dims[1])
    if any(axes != [1] for _, axes in summed):
        raise UnsupportedError(
            f"grouped_dense does not support contracting_dims={contracting_dims}; transpose the "
            "operands to [T, K] and [E, K, N]"
        )
    groups, width, features = kernel.shape
    if x.shape[1] != width:
        raise ValueError(
            f"x of shape {x.shape} needs a kernel [E, {x.shape[1]}, N]; got {kernel.shape}"
        )
    if bias is not None and bias.shape != (groups, features):
        raise ValueError(f"bias must have shape {(groups, features)}; got {bias.shape}")
    dtype = jnp.dtype(x.dtype if preferred_element_type is None else preferred_element_type)
    check_float("preferred_element_type", dtype.name)
    site = _experts.Site.of((quantizer_set,), (kernel,), x, jnp.promote_types(x.dtype, dtype))
    return _experts.grouped(site, x, group_sizes, (kernel,), (quantizer_set,), sr_rng, bias).astype(
        dtype
    )
