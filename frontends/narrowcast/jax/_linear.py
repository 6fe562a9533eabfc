"""The core's quantized layers, wired to JAX's autodiff."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from narrowcast.jax import _delayed, _manual, _partition, _vjp
from narrowcast.jax._folded import unwrapped
from narrowcast.jax._host import JaxHost
from narrowcast.jax._placement import LETTERS, Placement
from narrowcast.jax._quantized import is_quantized
from narrowcast.jax._residuals import named
from narrowcast.jax._seeds import key_from
from narrowcast.jax._watching import Watch, under
from narrowcast_backends.dispatch import Device, Dispatcher
from narrowcast_core.host import Array, Arrays
from narrowcast_core.layers.fused import HOLDABLE, WEIGHTS, Form, Fused, X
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


def _forward(
    site: Site, layer: Fused, operands: Arrays, states: Any, seed: Array, codes: Arrays
) -> Arrays:
    """`states` has one for each product, or is empty."""
    rule = site.plan and site.plan.history
    begun = [_delayed.begin(rule, layer.delayed_maxima(), state) for state in states]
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


def _layer_forward(site: Site, *primals: Any) -> tuple[Array, Arrays]:
    operands, states, seed, codes = jax.custom_derivatives.custom_vjp_primal_tree_values(primals)
    wanted = _vjp.wanted(primals[0])
    layer = Fused(site.plan, site.dtype, site.form, wanted)
    for weight, state in zip(WEIGHTS, primals[1], strict=False):
        if wanted[weight]:
            _vjp.check_trained(state)
    y, saved, updated, recorded = _forward(site, layer, _vjp.once(*operands), states, seed, codes)
    static, saved = _vjp.Static.of(layer, states), named(saved, layer.saved_roles)
    return y, (static, saved, updated, *named((recorded,), ("input",)), seed)


def _layer_backward(site: Site, residuals: Arrays, g: Array) -> Arrays:
    static, saved, updated, recorded, seed = residuals
    if isinstance(g, SymbolicZero):
        return None, None, None, None
    (g,) = _vjp.once(jnp.asarray(g))
    g = site.placement.wrapped(g, "mo" if site.form.activation else "mn")
    features = tuple(size for letter, size in site.sizes if letter in "kf")
    layer = under(site.watch, static.layer)
    gradients, recorded = layer.backward(site.host, g, saved, features, recorded, key_from(seed))
    states = tuple(
        _delayed.finish(state, recorded[TENSORS * i : TENSORS * (i + 1)], dict(dtypes))
        for i, (state, dtypes) in enumerate(zip(updated, static.state_dtypes, strict=True))
    )
    return tuple(map(unwrapped, gradients)), states, None, None


_layer.defvjp(_layer_forward, _layer_backward, symbolic_zeros=True)
_jitted = jax.jit(_layer, static_argnums=0)
"""By itself, `shard_map` cannot run a function that has `symbolic_zeros`."""


def run(site: Site, operands: Arrays, states: Any, seed: Array) -> Array:
    """Of operands in their `Placement`'s shapes. `states` have been through `shared`."""
    operands = _partition.alike(operands, seed)
    held = tuple(_vjp.held(operands[i], features=int(i == X)) for i in HOLDABLE)
    form = site.form._replace(input_major=True, held=held, partitioned=site.placement.on_mesh)
    return (_jitted if _manual.is_eager() else _layer)(
        site._replace(form=form),
        tuple(map(_vjp.differentiable, operands)),
        tuple(state for state in states if state is not None),
        seed,
        tuple(leaf for each in filter(is_quantized, operands) for leaf in each._stored),
    )
