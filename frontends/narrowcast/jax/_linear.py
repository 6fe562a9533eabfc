"""The core's quantized layers, wired to JAX's autodiff."""

import functools
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from narrowcast.jax import _manual, _partition, _state
from narrowcast.jax._folded import unwrapped
from narrowcast.jax._host import JaxHost
from narrowcast.jax._placement import LETTERS, Placement
from narrowcast.jax._quantized import is_quantized
from narrowcast.jax._residuals import named
from narrowcast.jax._watching import Watch, under
from narrowcast_backends.dispatch import Device, Dispatcher
from narrowcast_core.checks import UnsupportedError
from narrowcast_core.host import Array, Arrays
from narrowcast_core.layers.fused import HOLDABLE, WEIGHTS, Form, Fused, X
from narrowcast_core.layers.operands import Held
from narrowcast_core.numerics.delayed import TENSORS
from narrowcast_core.plan import Plan


class Site(NamedTuple):
    """What a call fixes. Backward is traced later, perhaps outside `autocast`.

    `sizes` are those of the matrices' axes, by their `LETTERS`.
    """

    plan: Plan | None
    form: Form
    dtype: str
    sizes: tuple[tuple[str, int], ...]
    dispatcher: Dispatcher
    device: Device
    placement: Placement
    watch: Watch | None = None

    @property
    def host(self) -> JaxHost:
        return self.placement.host(self.dispatcher, self.device)


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Static:
    """Facts of the forward pass that ride along with its residuals."""

    layer: Fused
    state_dtypes: tuple[tuple[tuple[str, Any], ...], ...]


def key_from(seed: Array) -> Array:
    return None if seed is None else jnp.pad(seed, (0, 2))


def once(*arrays: Array) -> Arrays:
    """No gradient flows through the ops, so differentiating them again would give zeros."""

    def traced(x: Array) -> Array:
        # `vmap` leaves a NumPy array inside its tracer, on which `custom_jvp` fails under `jit`.
        return jnp.copy(x) if isinstance(getattr(x, "val", None), np.ndarray) else x

    return _once(*jax.tree.map(traced, arrays))


@jax.custom_jvp
def _once(*arrays: Array) -> Arrays:
    return arrays


@_once.defjvp
def _refuse(*_: Any) -> NoReturn:
    raise UnsupportedError(
        "a quantized layer has no second derivative; compute that term with quantization off"
    )


def _forward(
    site: Site, layer: Fused, operands: Arrays, states: Any, seed: Array, codes: Arrays
) -> Arrays:
    """`states` has one for each product, or is empty."""
    rule = site.plan and site.plan.history
    begun = [_state.begin(rule, layer.delayed_maxima(), state) for state in states]
    recorded = jnp.concatenate([rows for _, rows in begun]) if begun else None
    operands = tuple(map(site.placement.wrapped, operands, LETTERS))
    codes = site.placement.held(codes, site.form.held, dict(site.sizes))
    layer = under(site.watch, layer)
    y, saved, recorded = layer.forward(site.host, operands, recorded, key_from(seed), codes)
    return unwrapped(y), saved, [updated for updated, _ in begun], recorded


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _layer(site: Site, operands: Arrays, states: Any, seed: Array, codes: Arrays) -> Array:
    """An operand that is held as `codes` is its handle here, or None."""
    layer = Fused(site.plan, site.dtype, site.form)
    return _forward(site, layer, operands, states, seed, codes)[0]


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


def _layer_forward(site: Site, *primals: Any) -> tuple[Array, Arrays]:
    operands, states, seed, codes = jax.custom_derivatives.custom_vjp_primal_tree_values(primals)
    wanted = tuple(
        p.value.dtype.name if p is not None and p.perturbed else None for p in primals[0]
    )
    layer = Fused(site.plan, site.dtype, site.form, wanted)
    for weight, state in zip(WEIGHTS, primals[1], strict=False):
        if wanted[weight]:
            check_trained(state)
    y, saved, updated, recorded = _forward(site, layer, once(*operands), states, seed, codes)
    static = _Static(
        layer,
        tuple(tuple((name, part.dtype) for name, part in state.items()) for state in states),
    )
    saved = named(saved, layer.saved_roles)
    return y, (static, saved, updated, *named((recorded,), ("input",)), seed)


def _layer_backward(site: Site, residuals: Arrays, g: Array) -> Arrays:
    static, saved, updated, recorded, seed = residuals
    if isinstance(g, SymbolicZero):
        return None, None, None, None
    (g,) = once(jnp.asarray(g))
    g = site.placement.wrapped(g, "mo" if site.form.activation else "mn")
    features = tuple(size for letter, size in site.sizes if letter in "kf")
    layer = under(site.watch, static.layer)
    gradients, recorded = layer.backward(site.host, g, saved, features, recorded, key_from(seed))
    states = tuple(
        _state.finish(state, recorded[TENSORS * i : TENSORS * (i + 1)], dict(dtypes))
        for i, (state, dtypes) in enumerate(zip(updated, static.state_dtypes, strict=True))
    )
    return tuple(map(unwrapped, gradients)), states, None, None


_layer.defvjp(_layer_forward, _layer_backward, symbolic_zeros=True)
_jitted = jax.jit(_layer, static_argnums=0)
"""By itself, `shard_map` cannot run a function that has `symbolic_zeros`."""


def run(site: Site, operands: Arrays, states: Any, seed: Array) -> Array:
    """Of operands in their `Placement`'s shapes. `states` have been through `shared`."""
    operands = _partition.alike(operands, seed)
    held = tuple(_held(operands[i], features=int(i == X)) for i in HOLDABLE)
    return (_jitted if _manual.is_eager() else _layer)(
        site._replace(form=site.form._replace(input_major=True, held=held)),
        tuple(each._handle if is_quantized(each) else each for each in operands),
        tuple(state for state in states if state is not None),
        seed,
        tuple(leaf for each in filter(is_quantized, operands) for leaf in each._stored),
    )


def _held(operand: Any, features: int) -> Held | None:
    if not is_quantized(operand):
        return None
    return Held(operand._layout.first, operand._layout.second, operand.shape[features])
