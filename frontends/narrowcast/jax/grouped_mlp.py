"""A two-layer perceptron for each group of rows, as one function."""

from collections.abc import Mapping, Sequence

from narrowcast.jax import _experts
from narrowcast.jax._operands import as_floats, as_operands, check_pair
from narrowcast.jax.quantize import QuantizerSet, noop_quantizer_set
from narrowcast_core.host import Array
from narrowcast_core.numerics import activations

__all__ = ["grouped_mlp"]


def grouped_mlp(
    x: Array,
    kernels: Sequence[Array],
    group_sizes: Array | Sequence[int],
    probs: Array = None,
    *,
    activation_type: Sequence[str] = ("silu", "linear"),
    activation_params: Mapping[str, float] | None = None,
    quantizer_sets: Sequence[QuantizerSet] = (noop_quantizer_set, noop_quantizer_set),
    sr_rng: Array = None,
) -> Array:
    """`grouped_dense(activation(grouped_dense(x)) * probs)`. Those functions' arguments apply.

    When quantized, the activation's output is never written in high precision.

    Args:
        kernels: `[E, H, n, F]`, for an activation of `n` branches, and `[E, F, H]`.
        probs: each row's routing probability, `[T]` or `[T, 1]`.
        quantizer_sets: one for each product.
    """
    function = activations.from_branches(activation_type, activation_params)
    (w, w2), sets = check_pair("kernels", kernels), check_pair("quantizer_sets", quantizer_sets)
    (x, probs), (w, w2) = as_floats(x=x, probs=probs), as_operands(kernel=w, kernel_2=w2)
    if x.ndim != 2:
        raise ValueError(f"x must be [T, H]; got shape {x.shape}")
    (rows, width), n = x.shape, function.branches
    if w2.ndim != 3 or w.shape != (w2.shape[0], width, n, w2.shape[1]):
        raise ValueError(
            f"for {activation_type!r} and x of shape {x.shape}, kernels must be "
            f"[E, {width}, {n}, F] and [E, F, H]; got {w.shape} and {w2.shape}"
        )
    if probs is not None:
        if probs.shape not in ((rows,), (rows, 1)):
            raise ValueError(f"probs must have a value for each of {rows} rows; got {probs.shape}")
        probs = probs.reshape(rows)
    site = _experts.Site.of(sets, (w, w2), x, x.dtype, function)
    return _experts.grouped(site, x, group_sizes, (w, w2), sets, sr_rng, probs=probs)
