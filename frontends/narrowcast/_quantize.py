"""Quantizing one tensor, from either framework."""

import importlib
from numbers import Real
from typing import Any

from narrowcast._arrays import framework_of
from narrowcast_core import quantized
from narrowcast_core.cast import Cast
from narrowcast_core.checks import check_integer
from narrowcast_core.formats import FP32_MAX
from narrowcast_core.quantized import Quantized


def quantize(x: Any, cast: Cast, *, multiplier: Any = None, seed: Any = None) -> Quantized:
    """Quantizes a torch tensor or a JAX array. No gradient flows through the result.

    Args:
        x: float32, bfloat16 or float16, of any shape; leading axes are flattened into rows.
        cast: how to quantize it.
        multiplier: for `scale="delayed"`, what `x` is multiplied by before rounding; 1 by default.
        seed: for `stochastic=True`, an integer. The same seed gives the same codes everywhere.
    """
    if not isinstance(cast, Cast):
        raise TypeError(f"cast must be a narrowcast.Cast, such as Cast('e4m3'); got {cast!r}")
    if multiplier is not None and not cast.delayed:
        raise ValueError(f"multiplier={multiplier!r} needs scale='delayed', not {cast.scale!r}")
    if isinstance(multiplier, Real):
        multiplier = float(multiplier)
        if not 2.0**-126 <= multiplier <= FP32_MAX:
            raise ValueError(f"multiplier must be a positive, normal float32; got {multiplier!r}")
    if (seed is not None) != cast.stochastic:
        raise ValueError(f"a seed goes with stochastic=True, and only with it; got seed={seed!r}")
    if isinstance(seed, Real):
        seed = check_integer("seed", seed, 0, 2**31 - 1)
    if (framework := framework_of(x)) is None:
        raise TypeError(f"x must be a torch tensor or a JAX array; got {type(x).__name__}")
    if hasattr(x, "quantize_") and hasattr(x, "dequantize"):  # It is a QuantizedTensor.
        x = x.dequantize()
    host = importlib.import_module(f"narrowcast.{framework}._host").HOST
    q = quantized.quantize(host, x, cast, 1.0 if multiplier is None else multiplier, seed)
    if framework == "jax":  # Its own class is a pytree.
        q = importlib.import_module("narrowcast.jax._quantized").Quantized._of(q)
    return q
