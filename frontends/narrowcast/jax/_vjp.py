"""What the `custom_vjp` of the dense layers shares with that of the grouped ones."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from narrowcast.jax._quantized import is_quantized
from narrowcast.jax._underivable import refusing
from narrowcast_core.host import Array, Arrays
from narrowcast_core.layers.operands import Held

_once = refusing(
    "a quantized layer has no second derivative; compute that term with quantization off"
)


@jax.tree_util.register_static
@dataclass(frozen=True)
class Static:
    """Facts of the forward pass that ride along with its residuals. `layer` is the core's."""

    layer: Any
    state_dtypes: tuple[tuple[tuple[str, Any], ...], ...]

    @staticmethod
    def of(layer: Any, states: Sequence[Mapping[str, Array]]) -> "Static":
        dtypes = (tuple((name, part.dtype) for name, part in state.items()) for state in states)
        return Static(layer, tuple(dtypes))


def once(*arrays: Array) -> Arrays:
    """No gradient flows through the ops, so differentiating them again would give zeros."""

    def traced(x: Array) -> Array:
        # `vmap` leaves a NumPy array inside its tracer, on which `custom_jvp` fails under `jit`.
        return jnp.copy(x) if isinstance(getattr(x, "val", None), np.ndarray) else x

    return _once(jax.tree.map(traced, arrays))  # type: ignore[no-any-return]


def held(operand: Any, features: int) -> Held | None:
    """How an operand arrives, if that is as codes. `features` is the axis that forward sums."""
    if not is_quantized(operand):
        return None
    return Held(operand._layout.first, operand._layout.second, operand.shape[features])


def differentiable(operand: Any) -> Array:
    """What takes its gradient: itself or, if it is quantized, any handle."""
    return operand._handle if is_quantized(operand) else operand


def wanted(primals: Sequence[Any]) -> tuple[str | None, ...]:
    """The dtype of each operand's gradient, or None if it is not differentiated."""
    return tuple(p.value.dtype.name if p is not None and p.perturbed else None for p in primals)


def check_trained(state: Mapping[str, Any]) -> None:
    """Of the state of a product whose weight is differentiated, as a `custom_vjp` is given it."""
    if not any(p.perturbed for p in state.values()):
        warnings.warn(
            "delayed scales will never move: the gradient is not taken with respect to their "
            "state. Differentiate all the variables, and keep that part of the gradient as the "
            "next state",
            stacklevel=3,
        )
    elif "uses" not in state:
        warnings.warn(
            "this delayed state has no counter of its uses, so it goes wrong if a step passes "
            "it to something that runs twice. Complete it with narrowcast.jax.restore("
            "variables, model.init(...))",
            stacklevel=3,
        )
