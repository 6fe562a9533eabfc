"""The norms, alone and before a linear layer."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
from jax.nn import initializers

from narrowcast.jax._layers.base import Axes, Initializer, Layer, Parameter, Parts, as_tuple
from narrowcast.jax._layers.dense import check_linear, linear_parts
from narrowcast.jax._overlap import CollectiveOpSet, noop_collective_op_set
from narrowcast.jax.layernorm import layernorm
from narrowcast.jax.layernorm_dense import layernorm_dense
from narrowcast_core.checks import UnsupportedError, check_choice
from narrowcast_core.host import Array


def check_norm_type(layernorm_type: str) -> None:
    check_choice("layernorm_type", layernorm_type, ("layernorm", "rmsnorm"))


def _norm_parts(layer: Any, width: int, shift_init: Initializer, shift_axes: Axes) -> Parts:
    neutral = initializers.zeros if layer.zero_centered_gamma else initializers.ones
    parts: Parts = {"scale": Parameter((width,), layer.scale_init or neutral, layer.scale_axes)}
    if layer.layernorm_type == "layernorm":
        parts["ln_bias"] = Parameter((width,), shift_init, shift_axes)
    return parts


def _width(x: Array) -> int:
    if not x.ndim:
        raise ValueError("the input must have an axis of features; got a scalar")
    return int(x.shape[-1])


@dataclass(eq=False, repr=False)
class LayerNorm(Layer):
    """LayerNorm or RMSNorm over the last axis, with `scale` and, unless RMS, `ln_bias`.

    Attributes:
        layernorm_type: "layernorm" or "rmsnorm".
        zero_centered_gamma: multiplies by `1 + scale`.
        scale_init: by default, ones; or zeros if zero-centred.
        scale_axes, bias_axes: the parameters' logical axis names.
        transpose_batch_sequence: a hint; the result is the same in either layout.
    """

    epsilon: float = 1e-6
    layernorm_type: str = "layernorm"
    zero_centered_gamma: bool = False
    scale_init: Initializer | None = None
    scale_axes: Axes = ("embed",)
    bias_init: Initializer = initializers.zeros
    bias_axes: Axes = ("embed",)
    dtype: Any = jnp.float32
    transpose_batch_sequence: bool = False

    def __post_init__(self) -> None:
        check_norm_type(self.layernorm_type)

    def _parts(self, width: int) -> Parts:
        return _norm_parts(self, width, self.bias_init, self.bias_axes)

    def __call__(self, x: Array) -> Array:
        """The norm of `x`, in its shape."""
        x = self._input(x)
        own = self._bind(self._parts(_width(x)))
        norm = self.layernorm_type, self.zero_centered_gamma, self.epsilon
        return layernorm(x, own["scale"], own.get("ln_bias"), *norm)


@dataclass(eq=False, repr=False)
class Normed(Layer):
    """The options of a norm that is fused into what follows. They come after a layer's size.

    A dataclass takes its last base's fields first, so that size is a base too.
    """

    enable_layernorm: bool = True
    layernorm_type: str = "layernorm"
    epsilon: float = 1e-6
    zero_centered_gamma: bool = False
    scale_init: Initializer | None = None
    scale_axes: Axes = ("embed",)
    ln_bias_init: Initializer = initializers.zeros
    ln_bias_axes: Axes = ("embed",)

    def _norm_parts(self, width: int) -> Parts:
        if not self.enable_layernorm:
            return {}
        return _norm_parts(self, width, self.ln_bias_init, self.ln_bias_axes)

    def _begin(
        self, inputs: Array, axis: int | Sequence[int]
    ) -> tuple[Array, dict[str, Any], dict[str, Any]]:
        """The input, the parameters, and the norm's arguments for a fused function."""
        x = self._operand(inputs)
        if as_tuple(axis) not in ((-1,), (x.ndim - 1,)):
            raise UnsupportedError(
                f"{type(self).__name__} works on the last axis only; got axis={axis!r}"
            )
        own = self._bind(self._parts(_width(x)))
        norm = {"gamma": own.get("scale"), "beta": own.get("ln_bias"), "norm_type": None}
        if self.enable_layernorm:
            norm["norm_type"], norm["epsilon"] = self.layernorm_type, self.epsilon
            norm["zero_centered_gamma"] = self.zero_centered_gamma
        return x, own, norm


def with_norm(result: Any, returned: bool) -> tuple[Array, Array]:
    """A fused function's result, as the pair that the modules always give."""
    return result if returned else (result, None)


@dataclass(eq=False, repr=False)
class _Features:
    features: int | Sequence[int]


@dataclass(eq=False, repr=False)
class LayerNormDenseGeneral(Normed, _Features):
    """`LayerNorm`, then `DenseGeneral`, fused. It gives the result, and the norm's or None.

    Its parameters are theirs: `scale`, `ln_bias`, `kernel` and `bias`.

    Attributes:
        enable_layernorm: False leaves the norm out.
        return_layernorm_output: gives the norm's result too, which must then be written to memory.
        layernorm_input_axes, dot_input_axes: logical names of what the norm and the product read,
            applied as sharding constraints.
        collective_op_set, transpose_batch_sequence: as for `dense`.
        depth_scaling: divides the result.
    """

    kernel_init: Initializer | None = None
    kernel_axes: Axes = ()
    use_bias: bool = False
    bias_init: Initializer = initializers.zeros
    bias_axes: Axes = ()
    return_layernorm_output: bool = False
    enable_low_rank_adaptation: bool = False
    low_rank_adaptation_dim: int = 32
    low_rank_adaptation_alpha: float | None = None
    axis: int | Sequence[int] = -1
    dtype: Any = jnp.float32
    layernorm_input_axes: Axes | None = None
    dot_input_axes: Axes | None = None
    depth_scaling: float | None = None
    transpose_batch_sequence: bool = False
    collective_op_set: CollectiveOpSet = noop_collective_op_set
    _split: str | None = field(default=None, repr=False)

    _products = ("",)

    def __post_init__(self) -> None:
        check_norm_type(self.layernorm_type)
        check_linear(self)
        if self.depth_scaling == 0:
            raise ValueError("depth_scaling divides the result, so it cannot be 0; None is off")

    def _parts(self, width: int) -> Parts:
        return self._norm_parts(width) | linear_parts(self, (width,))

    def _kernels(self) -> dict[str, int]:
        return {"kernel": 1}

    def __call__(self, inputs: Array) -> tuple[Array, Array]:
        """The result, and the norm's if `return_layernorm_output`, or else None."""
        x, own, norm = self._begin(inputs, self.axis)
        result = layernorm_dense(
            x,
            own["kernel"],
            bias=own.get("bias"),
            **norm,
            layernorm_input_axes=self.layernorm_input_axes,
            dot_input_axes=self.dot_input_axes,
            kernel_axes=self.kernel_axes,
            transpose_batch_sequence=self.transpose_batch_sequence,
            collective_op_set=self.collective_op_set,
            quantizer_set=self._quantizers(),
            sr_rng=self._sr_rng(),
            return_layernorm_output=self.return_layernorm_output,
        )
        y, normed = with_norm(result, self.return_layernorm_output)
        return y if self.depth_scaling is None else (y / self.depth_scaling).astype(y.dtype), normed
