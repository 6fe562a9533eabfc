"""Checks of the functional layers' arguments."""

import math
from typing import Any

import jax.numpy as jnp

from narrowcast.jax._quantized import Quantized, dequantized, is_quantized
from narrowcast.jax.quantize import QuantizerSet
from narrowcast_core.host import Array, Arrays, check_float
from narrowcast_core.numerics.norms import Norm


def as_operand(x: Any, dtype: Any = None) -> Any:
    """An array, unless it is quantized."""
    if not is_quantized(x):
        return jnp.asarray(x, dtype)
    return Quantized._of(x if dtype is None else x.astype(dtype))._local()


def as_operands(**operands: Any) -> Arrays:
    """For what a product reads, which may be quantized."""
    arrays = {name: None if x is None else as_operand(x) for name, x in operands.items()}
    for name, x in arrays.items():
        if x is not None:
            check_float(name, x.dtype.name)
    return tuple(arrays.values())


def as_floats(**operands: Any) -> Arrays:
    return tuple(map(dequantized, as_operands(**operands)))


def check_set(quantizer_set: object, groups: int | None = None) -> None:
    if not isinstance(quantizer_set, QuantizerSet):
        raise TypeError(
            f"quantizer_set must come from QuantizerFactory.create_set; got {quantizer_set!r}"
        )
    due = () if groups is None else (groups,)
    if quantizer_set.x and (found := quantizer_set.x.scale.shape[:-1]) != due:
        raise ValueError(
            f"this product needs a quantizer set from create_set(n_groups={groups}), but the "
            f"delayed state of this one has the leading axes {found}"
        )


def check_pair(name: str, value: Any) -> tuple[Any, ...]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise ValueError(f"{name} must be a pair, with an entry for each of the two products")
    return tuple(value)


def check_bias(bias: Array, features: tuple[int, ...]) -> None:
    if bias is not None and bias.shape not in (features, (math.prod(features),)):
        raise ValueError(f"bias must have shape {features}; got {bias.shape}")


def check_kernel(x: Array, kernel: Array, bias: Array) -> None:
    """For a product over the last axis of `x` and the first of `kernel`."""
    if x.ndim == 0 or kernel.shape[:1] != x.shape[-1:]:
        raise ValueError(
            f"the last axis of x, of shape {x.shape}, must be the first of the kernel, of shape "
            f"{kernel.shape}"
        )
    check_bias(bias, kernel.shape[1:])


def check_norm(
    x: Array, gamma: Array, beta: Array, kind: str | None, zero_centered: bool, epsilon: float
) -> Norm | None:
    norm = None if kind is None else Norm.of(kind, epsilon, zero_centered)
    for name, vector, used in ("gamma", gamma, norm), ("beta", beta, norm and norm.centered):
        if vector is not None and not used:
            raise ValueError(f"norm_type={kind!r} has no {name}; pass None")
        if vector is not None and vector.shape != x.shape[-1:]:
            raise ValueError(f"{name} must have shape {x.shape[-1:]}; got {vector.shape}")
    if norm and x.ndim == 0:
        raise ValueError("a norm needs an axis to run over; got a scalar")
    return norm
