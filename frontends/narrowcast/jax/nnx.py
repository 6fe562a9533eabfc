"""Flax NNX modules."""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
from flax import nnx

from narrowcast.jax import _state
from narrowcast.jax._autocast import active
from narrowcast.jax._state import Scaling
from narrowcast.jax.dense import dense
from narrowcast.jax.quantize import QuantizerSet
from narrowcast_core.checks import check_integer
from narrowcast_core.host import Array
from narrowcast_core.numerics.delayed import DEFAULT_LENGTH

__all__ = ["Linear", "Scaling"]

_DEFAULT_KERNEL_INIT = nnx.initializers.lecun_normal()


class Linear(nnx.Module):
    """`flax.nnx.Linear`, quantized inside `autocast`.

    Its delayed state is there from construction, in variables of type `Scaling`. It holds a history
    of 1024, or more if the layer is built inside an `autocast` that needs more.

    Args:
        dtype: of the computation and the result; by default, the input's.
        kernel_metadata, bias_metadata: passed on to the parameters, as for their sharding.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        use_bias: bool = True,
        dtype: Any = None,
        param_dtype: Any = jnp.float32,
        kernel_init: Callable[..., Array] = _DEFAULT_KERNEL_INIT,
        bias_init: Callable[..., Array] = nnx.initializers.zeros,
        rngs: nnx.Rngs,
        kernel_metadata: Mapping[str, Any] | None = None,
        bias_metadata: Mapping[str, Any] | None = None,
    ) -> None:
        check_integer("in_features", in_features, 1, 2**31 - 1)
        check_integer("out_features", out_features, 1, 2**31 - 1)
        self.in_features, self.out_features, self.dtype = in_features, out_features, dtype
        kernel = kernel_init(rngs.params(), (in_features, out_features), param_dtype)
        self.kernel = nnx.Param(kernel, **(kernel_metadata or {}))
        bias = None
        if use_bias:
            bias = nnx.Param(
                bias_init(rngs.params(), (out_features,), param_dtype), **(bias_metadata or {})
            )
        self.bias = nnx.data(bias)
        setting = active()
        length = max(DEFAULT_LENGTH, setting.plan.history.length if setting else 0)
        for name, value in _state.initial(length).items():
            setattr(self, name, Scaling(value))

    def __call__(self, inputs: Array, *, sr_rng: Array = None) -> Array:
        """`sr_rng` is a random key for stochastic rounding; without one, the input seeds it."""
        setting, state = active(), None
        if setting and setting.plan.delayed:
            state = {name: getattr(self, name).get_value() for name in _state.NAMES}
        return dense(
            inputs if self.dtype is None else inputs.astype(self.dtype),
            self.kernel[...],
            None if self.bias is None else self.bias[...],
            ((-1,), (0,)),
            quantizer_set=QuantizerSet(setting, state),
            sr_rng=sr_rng,
        )
