"""The core's linear layer, wired to JAX's autodiff."""

import functools
import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from narrowcast.jax import _partition, _state
from narrowcast.jax._host import JaxHost, device_of
from narrowcast_backends import dispatch
from narrowcast_backends.dispatch import Device, Dispatcher
from narrowcast_core.checks import UnsupportedError
from narrowcast_core.host import Array, Arrays
from narrowcast_core.layers.linear import Linear
from narrowcast_core.plan import Plan, Setting


class _Site(NamedTuple):
    """What a call fixes. Backward is traced later, perhaps outside `autocast`."""

    plan: Plan
    dispatcher: Dispatcher
    device: Device

    @property
    def host(self) -> JaxHost:
        return JaxHost(self.dispatcher, self.device)


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Static:
    """Facts of the forward pass that ride along with its residuals."""

    layer: Linear
    features: int
    state_dtypes: tuple[tuple[str, Any], ...]


def _key(seed: Array) -> Array:
    return None if seed is None else jnp.pad(seed, (0, 2))


def _seed_from(x: Array) -> Array:
    """A seed for callers that have no random stream. It changes whenever the data does."""
    edges = x[:1].astype(jnp.float32), x[:, :1].astype(jnp.float32)
    return jnp.stack(
        [lax.bitcast_convert_type(edge, jnp.int32).sum(dtype=jnp.int32) for edge in edges]
    )


@jax.custom_jvp
def _once(*arrays: Array) -> Arrays:
    """No gradient flows through the ops, so differentiating them again would give zeros."""
    return arrays


@_once.defjvp
def _refuse(*_: Any) -> NoReturn:
    raise UnsupportedError(
        "a quantized layer has no second derivative; compute that term with quantization off"
    )


def _forward(
    site: _Site, layer: Linear, x: Array, w: Array, bias: Array, state: Any, seed: Array
) -> Arrays:
    updated = recorded = None
    if state is not None:
        updated, recorded = _state.begin(site.plan.history, layer.delayed_maxima(), state)
    y, saved, recorded = layer.forward(site.host, x, w, bias, recorded, _key(seed))
    return y, saved, updated, recorded


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _linear(site: _Site, x: Array, w: Array, bias: Array, state: Any, seed: Array) -> Array:
    layer = Linear(site.plan, x.dtype.name, None, None, None, input_major=True)
    return _forward(site, layer, x, w, bias, state, seed)[0]


def _linear_forward(site: _Site, *primals: Any) -> tuple[Array, Arrays]:
    x, w, bias, state, seed = jax.custom_derivatives.custom_vjp_primal_tree_values(primals)
    dx, dw, db = (
        p.value.dtype.name if p is not None and p.perturbed else None for p in primals[:3]
    )
    layer = Linear(site.plan, x.dtype.name, dx, dw, db, input_major=True)
    if state is not None and dw and not any(p.perturbed for p in primals[3].values()):
        warnings.warn(
            "delayed scales will never move: the gradient is not taken with respect to their "
            "state. Differentiate all the variables, and keep that part of the gradient as the "
            "next state",
            stacklevel=2,
        )
    x, w, bias = _once(x, w, bias)
    y, saved, updated, recorded = _forward(site, layer, x, w, bias, state, seed)
    static = _Static(
        layer, w.shape[0], tuple((name, part.dtype) for name, part in (state or {}).items())
    )
    return y, (static, saved, updated, recorded, seed)


def _linear_backward(site: _Site, residuals: Arrays, g: Array) -> Arrays:
    static, saved, updated, recorded, seed = residuals
    if isinstance(g, SymbolicZero):
        return None, None, None, None, None
    (g,) = _once(g)
    *gradients, recorded = static.layer.backward(
        site.host, g, saved, static.features, recorded, _key(seed)
    )
    return *gradients, updated and _state.finish(updated, recorded, dict(static.state_dtypes)), None


_linear.defvjp(_linear_forward, _linear_backward, symbolic_zeros=True)


def linear(setting: Setting, x: Array, w: Array, bias: Array, state: Any, rng: Array) -> Array:
    """`x[rows, in] @ w[in, out] + bias`. `state` has been through `shared`; `rng` may be None."""
    dispatcher, device = dispatch.current(), device_of(x, w)
    plan = dispatcher.capabilities(device).admit(setting)
    seed = None
    if plan.stochastic and rng is None:
        seed = _seed_from(lax.stop_gradient(x))
    elif plan.stochastic:
        seed = jax.random.bits(rng, (2,), jnp.uint32).view(jnp.int32)
    # Under `shard_map`, marking an operand as varying is what sums its gradient over the devices.
    varying = _partition.varying_axes(x, w, bias, seed)
    x, w, bias = (_partition.vary(operand, varying) for operand in (x, w, bias))
    return _linear(_Site(plan, dispatcher, device), x, w, bias, state, seed)
