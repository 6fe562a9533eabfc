"""The linear layer, for Linen."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from flax import linen as nn

from narrowcast.jax import _state
from narrowcast.jax._autocast import active
from narrowcast.jax.dense import dense
from narrowcast.jax.quantize import QuantizerSet
from narrowcast_core.checks import check_defaults, check_integer
from narrowcast_core.host import Array

_DEFAULT_KERNEL_INIT = nn.initializers.variance_scaling(1.0, "fan_in", "truncated_normal")


def _tuple(value: int | Sequence[int]) -> tuple[int, ...]:
    return tuple(value) if isinstance(value, Sequence) else (value,)


def quantizer_set(module: nn.Module) -> QuantizerSet:
    """The active recipe, with the module's variables for it, which `init` creates."""
    setting = active()
    if setting is None or not (plan := setting.plan).delayed:
        return QuantizerSet(setting, None)
    if not module.has_variable(_state.COLLECTION, "uses"):
        if not module.is_mutable_collection(_state.COLLECTION):
            raise ValueError(
                f"delayed scaling needs the collection {_state.COLLECTION!r}: call init inside the "
                "same autocast, and pass all the variables to apply"
            )
        for name, value in _state.initial(plan.history.length).items():
            module.put_variable(_state.COLLECTION, name, value)
    return QuantizerSet(
        setting, {name: module.get_variable(_state.COLLECTION, name) for name in _state.NAMES}
    )


class DenseGeneral(nn.Module):
    """A linear map over any axes, quantized inside `autocast`. The result has the input's dtype.

    Stochastic rounding draws from the RNG stream "sr_rng", if there is one.

    Attributes:
        features: the output axes.
        kernel_init, bias_init: by default, truncated normal by fan-in, and zeros.
        kernel_axes, bias_axes: logical names, with which the parameters are boxed.
        axis: the input axes to sum over.
        dtype: the parameters'.
        input_axes: logical names, applied to the input as a sharding constraint.
    """

    features: int | Sequence[int]
    _: dataclasses.KW_ONLY
    kernel_init: Callable[..., Array] | None = None
    kernel_axes: tuple[str | None, ...] = ()
    use_bias: bool = True
    bias_init: Callable[..., Array] = nn.initializers.zeros
    bias_axes: tuple[str | None, ...] = ()
    axis: int | Sequence[int] = -1
    dtype: Any = jnp.float32
    input_axes: tuple[str | None, ...] = ()
    transpose_batch_sequence: bool = False
    enable_low_rank_adaptation: bool = False
    low_rank_adaptation_dim: int = 32
    low_rank_adaptation_alpha: float | None = None

    def __post_init__(self) -> None:
        check_defaults(
            "DenseGeneral",
            transpose_batch_sequence=(self.transpose_batch_sequence, False),
            enable_low_rank_adaptation=(self.enable_low_rank_adaptation, False),
            low_rank_adaptation_dim=(self.low_rank_adaptation_dim, 32),
            low_rank_adaptation_alpha=(self.low_rank_adaptation_alpha, None),
        )
        for size in _tuple(self.features):
            check_integer("features", size, 1, 2**31 - 1)
        super().__post_init__()

    @nn.compact
    def __call__(self, inputs: Array) -> Array:
        features, axes = _tuple(self.features), _tuple(self.axis)
        if not all(-inputs.ndim <= axis < inputs.ndim for axis in axes):
            raise ValueError(
                f"axis={self.axis} is out of range for an input of shape {inputs.shape}"
            )
        axes = tuple(sorted(axis % inputs.ndim for axis in axes))
        summed = tuple(inputs.shape[axis] for axis in axes)

        def as_matrix(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
            """Initialisers read the fan-in from a matrix."""
            matrix = math.prod(summed), math.prod(features)
            return (self.kernel_init or _DEFAULT_KERNEL_INIT)(key, matrix, dtype).reshape(shape)

        boxed = nn.with_logical_partitioning
        kernel = self.param(
            "kernel", boxed(as_matrix, self.kernel_axes), summed + features, self.dtype
        )
        bias = None
        if self.use_bias:
            bias = self.param("bias", boxed(self.bias_init, self.bias_axes), features, self.dtype)
        setting = active()
        random = setting and setting.plan.stochastic and self.has_rng("sr_rng")
        return dense(
            inputs,
            kernel,
            bias,
            (axes, tuple(range(len(axes)))),
            input_axes=self.input_axes,
            quantizer_set=quantizer_set(self),
            sr_rng=self.make_rng("sr_rng") if random else None,
        )
