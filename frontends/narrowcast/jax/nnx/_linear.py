"""The linear layer, with the interface of NNX's own."""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
from flax import nnx

from narrowcast.jax.dense import dense
from narrowcast.jax.nnx._base import Module
from narrowcast_core.checks import check_size
from narrowcast_core.host import Array

_DEFAULT_KERNEL_INIT = nnx.initializers.lecun_normal()


class Linear(Module):
    """`flax.nnx.Linear`, quantized inside `autocast`.

    Its delayed state is there from construction, in variables of type `Scaling`. It holds a history
    of 1024, or more if the layer is built inside an `autocast` that needs more.

    Args:
        dtype: of the computation and the result; by default, the input's.
        kernel_metadata, bias_metadata: passed on to the parameters, as for their sharding.
    """

    _products = ("",)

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
        check_size("in_features", in_features)
        check_size("out_features", out_features)
        self._checked_rngs(rngs)
        self.in_features, self.out_features, self.dtype = in_features, out_features, dtype
        kernel = kernel_init(rngs.params(), (in_features, out_features), param_dtype)
        self.kernel = nnx.Param(kernel, **(kernel_metadata or {}))
        bias = None
        if use_bias:
            bias = nnx.Param(
                bias_init(rngs.params(), (out_features,), param_dtype), **(bias_metadata or {})
            )
        self.bias = nnx.data(bias)
        self._add_state(rngs)

    def _kernels(self) -> dict[str, int]:
        return {"kernel": 1}

    def __call__(self, inputs: Array, *, sr_rng: Array = None) -> Array:
        """`sr_rng` is a key for stochastic rounding, used in place of the stream of that name."""
        return dense(
            self._operand(inputs),
            self.kernel[...],
            None if self.bias is None else self.bias[...],
            ((-1,), (0,)),
            quantizer_set=self._quantizers(),
            sr_rng=self._sr_rng() if sr_rng is None else sr_rng,
        )
