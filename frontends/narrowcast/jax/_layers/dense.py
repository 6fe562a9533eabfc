"""The linear layer."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
from jax.nn import initializers

from narrowcast.jax._layers import shards
from narrowcast.jax._layers.base import Axes, Initializer, Layer, Parameter, Parts, as_tuple
from narrowcast.jax._layers.kernels import kernel, kernel_initializer
from narrowcast.jax._overlap import CollectiveOpSet, noop_collective_op_set
from narrowcast.jax.dense import dense
from narrowcast_core.checks import check_defaults, check_size
from narrowcast_core.host import Array
from narrowcast_core.layers.parallel import COLUMN, ROW


def refuse_low_rank(layer: Any) -> None:
    defaults = {
        "enable_low_rank_adaptation": False,
        "low_rank_adaptation_scope": "none",
        "low_rank_adaptation_dim": 32,
        "low_rank_adaptation_alpha": None,
    }
    given = {name: (getattr(layer, name, value), value) for name, value in defaults.items()}
    check_defaults(type(layer).__name__, **given)


def check_linear(layer: Any) -> None:
    refuse_low_rank(layer)
    for size in as_tuple(layer.features):
        check_size("features", size)


def linear_parts(layer: Any, summed: tuple[int, ...]) -> Parts:
    features = as_tuple(layer.features)
    initializer = kernel_initializer(layer.kernel_init)
    whole = kernel(summed, features, initializer, layer.kernel_axes)
    group, column = shards.tensor_group(bool(layer._split)), layer._split == COLUMN
    parts: Parts = {"kernel": shards.cut(whole, -1 if column else 0, group)}
    if layer.use_bias:
        bias = Parameter(features, layer.bias_init, layer.bias_axes)
        parts["bias"] = shards.cut(bias, -1, group if column else None)
    return parts


@dataclass(eq=False, repr=False)
class DenseGeneral(Layer):
    """A linear map over any axes, quantized inside `autocast`.

    Its parameters are `kernel`, `[summed axes..., features...]`, and `bias`.

    Attributes:
        features: the output axes.
        kernel_init, bias_init: by default, truncated normal by fan-in, and zeros. The kernel is
            initialised as a matrix, and then reshaped.
        kernel_axes, bias_axes: the parameters' logical axis names.
        axis: the input axes to sum over, in the kernel's order.
        input_axes, output_axes: logical names, applied as sharding constraints; see `dense`.
        collective_op_set, transpose_batch_sequence: as for `dense`.
    """

    features: int | Sequence[int]
    kernel_init: Initializer | None = None
    kernel_axes: Axes = ()
    use_bias: bool = True
    bias_init: Initializer = initializers.zeros
    bias_axes: Axes = ()
    enable_low_rank_adaptation: bool = False
    low_rank_adaptation_dim: int = 32
    low_rank_adaptation_alpha: float | None = None
    axis: int | Sequence[int] = -1
    dtype: Any = jnp.float32
    input_axes: Axes = ()
    transpose_batch_sequence: bool = False
    output_axes: Axes = ()
    collective_op_set: CollectiveOpSet = noop_collective_op_set
    _split: str | None = field(default=None, repr=False)
    """As a part of attention, how `shard_map` splits it: by column or by row."""

    _products = ("",)

    def __post_init__(self) -> None:
        check_linear(self)

    def _parts(self, *widths: int) -> Parts:
        return linear_parts(self, widths)

    def _kernels(self) -> dict[str, int]:
        return {"kernel": len(as_tuple(self.axis))}

    def __call__(self, inputs: Array) -> Array:
        """The input's other axes, in order, and then `features`."""
        x, axes = self._operand(inputs), as_tuple(self.axis)
        if not all(-x.ndim <= axis < x.ndim for axis in axes):
            raise ValueError(f"axis={self.axis} is out of range for an input of shape {x.shape}")
        axes = tuple(axis % x.ndim for axis in axes)
        rows = shards.tensor_group(self._split == ROW)
        own = self._bind(self._parts(*(x.shape[axis] * shards.count(rows) for axis in axes)))
        scatters = rows and shards.sequence_group(self.collective_op_set != noop_collective_op_set)
        terms = None if scatters else rows
        y = dense(
            x,
            own["kernel"],
            shards.once(own.get("bias"), terms),
            (axes, tuple(range(len(axes)))),
            input_axes=self.input_axes,
            kernel_axes=self.kernel_axes,
            output_axes=self.output_axes,
            transpose_batch_sequence=self.transpose_batch_sequence,
            collective_op_set=self.collective_op_set,
            quantizer_set=self._quantizers(),
            sr_rng=self._sr_rng(),
        )
        return shards.summed(y, terms)
