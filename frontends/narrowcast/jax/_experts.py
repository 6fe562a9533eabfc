"""The core's grouped layers, wired to JAX's autodiff.

Each product's delayed state is that of `_state`, with a leading axis for the groups.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from narrowcast.jax import _arrange, _delayed, _manual, _partition, _recipes_in_step, _state, _vjp
from narrowcast.jax._host import JaxHost, device_of, vouch
from narrowcast.jax._operands import check_set
from narrowcast.jax._quantized import dequantized, explicit_spec, is_quantized
from narrowcast.jax._readable import read
from narrowcast.jax._residuals import named
from narrowcast.jax._seeds import key_from, seed_for
from narrowcast.jax._watching import Watch, scope, under, watch
from narrowcast.jax.quantize import QuantizerSet
from narrowcast_backends import dispatch
from narrowcast_backends.dispatch import Device, Dispatcher
from narrowcast_core.checks import check_integer
from narrowcast_core.host import Array, Arrays
from narrowcast_core.layers.experts import Experts, Wanted, check_sizes
from narrowcast_core.numerics.activations import Activation
from narrowcast_core.numerics.delayed import PAST, TENSORS
from narrowcast_core.ops.grouped.slabs import MAX_GROUPS
from narrowcast_core.plan import Plan
from narrowcast_core.rules import HIGH_PRECISION


class Site(NamedTuple):
    """What a call fixes, whatever its operands' shapes. It has a plan for each product."""

    plans: tuple[Plan, ...]
    dtype: str
    activation: Activation | None
    dispatcher: Dispatcher
    device: Device
    watch: Watch | None

    @staticmethod
    def of(
        sets: Sequence[QuantizerSet],
        kernels: Arrays,
        x: Array,
        dtype: Any,
        activation: Activation | None = None,
    ) -> "Site":
        groups = check_integer("the number of groups", kernels[0].shape[0], 1, MAX_GROUPS)
        for quantizer_set in sets:
            check_set(quantizer_set, groups)
            _recipes_in_step.check(quantizer_set._setting, (x, kernels))
        dispatcher, device = dispatch.current(), device_of(*jax.tree.leaves((x, kernels)))
        able = dispatcher.capabilities(device)
        plans = [able.admit(each._setting) if each._setting else HIGH_PRECISION for each in sets]
        for plan in plans:
            vouch(dispatcher, device, plan, grouped=True)
        return Site(tuple(plans), dtype.name, activation, dispatcher, device, watch(sets, able))

    @property
    def host(self) -> JaxHost:
        return JaxHost(self.dispatcher, self.device)


class _Call(NamedTuple):
    """`layer` wants no gradient. `features` has the width of each product's input."""

    site: Site
    layer: Experts
    features: tuple[int, ...]


def _begin(layer: Experts, states: Any) -> tuple[Any, Array]:
    """`_delayed.begin`, for every group of every product."""
    if not any(states):
        return states, None
    begun = [
        jax.vmap(functools.partial(_delayed.begin, plan.history, product.delayed_maxima()))(state)
        if state
        else (state, jnp.zeros((layer.groups, TENSORS, PAST), jnp.float32))
        for plan, product, state in zip(layer.plans, layer.products, states, strict=True)
    ]
    updated, rows = zip(*begun, strict=True)
    return updated, jnp.concatenate(rows).reshape(-1, PAST)


def _forward(
    site: Site, layer: Experts, operands: Arrays, states: Any, fixed: Any
) -> tuple[Array, Arrays]:
    (x, bias, probs, *kernels), (sizes, seed, codes) = operands, fixed
    weights = [stored or (w,) for stored, w in zip(codes, kernels, strict=True)]
    updated, recorded = _begin(layer, states)
    y, saved, recorded = under(site.watch, layer).forward(
        site.host, (x, bias, probs, sizes), weights, recorded, key_from(seed)
    )
    pairs, tries = zip(weights, layer.products, strict=True), site.watch and site.watch.candidates
    kept = [w if product.needs_weights or tries else () for w, product in pairs]
    return y, (saved, kept, updated, recorded)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _layer(call: _Call, operands: Arrays, states: Any, fixed: Any) -> Array:
    """`operands` are in the order of `Wanted`; a held kernel is its handle there, or None.

    A product that has no delayed state has an empty one.
    `fixed` has the sizes, the seed, and each kernel's codes or None.
    """
    return _forward(call.site, call.layer, operands, states, fixed)[0]


def _layer_forward(call: _Call, *primals: Any) -> tuple[Array, Arrays]:
    operands, states, fixed = jax.custom_derivatives.custom_vjp_primal_tree_values(primals)
    wanted = Wanted(*_vjp.wanted(primals[0]))
    for trained, state in zip((wanted.w, wanted.w2), primals[1], strict=False):
        if trained and state:
            _vjp.check_trained(state)
    layer = replace(call.layer, wanted=wanted)
    y, (saved, kept, updated, recorded) = _forward(
        call.site, layer, _vjp.once(*operands), states, fixed
    )
    saved, (recorded,) = named(saved, layer.saved_roles), named((recorded,), ("input",))
    return y, (_vjp.Static.of(layer, states), saved, kept, updated, recorded, fixed[1])


def _layer_backward(call: _Call, residuals: Arrays, g: Array) -> Arrays:
    static, saved, weights, updated, recorded, seed = residuals
    if isinstance(g, SymbolicZero):
        return None, None, None
    gradients, dws, recorded = under(call.site.watch, static.layer).backward(
        call.site.host,
        *_vjp.once(jnp.asarray(g)),
        saved,
        weights,
        call.features,
        recorded,
        key_from(seed),
    )
    states = list(updated)
    for i, dtypes in enumerate(static.state_dtypes):
        if dtypes:
            finish = functools.partial(_delayed.finish, dtypes=dict(dtypes))
            rows = recorded.reshape(len(states), -1, TENSORS, PAST)[i]
            states[i] = jax.vmap(finish)(states[i], rows)
    return (*gradients, *(dw[0] if dw else None for dw in dws)), tuple(states), None


_layer.defvjp(_layer_forward, _layer_backward, symbolic_zeros=True)
_jitted = jax.jit(_layer, static_argnums=0)
"""By itself, `shard_map` cannot run a function that has `symbolic_zeros`."""


def _as_stack(kernel: Any) -> Any:
    """`[E, K, N]`. It stays quantized if each member has codes of its own."""
    if not is_quantized(kernel) or len(kernel._stack) != 1:
        shape = *kernel.shape[:2], math.prod(kernel.shape[2:])
        return dequantized(kernel).reshape(shape)
    features = range(1, kernel.ndim - 1)
    return jax.vmap(lambda one: _arrange.matrix(one, [0], features, transposed=True))(kernel)


def _seed(x: Array, sizes: Array, rng: Array) -> Array:
    """One that comes from the data must not come from rows that are left over."""
    if rng is None:
        used = jnp.arange(len(x)) < jnp.clip(sizes, 0, len(x)).sum()
        x = jnp.where(used[:, None], x, 0)
    return seed_for(x, 1, rng)


def run(
    site: Site,
    x: Array,
    sizes: Array,
    kernels: Arrays,
    states: Any,
    rng: Array,
    bias: Array = None,
    probs: Array = None,
) -> Array:
    """On Auto and manual mesh axes. `states` have been through `shared`."""
    kernels, states = tuple(map(_as_stack, kernels)), tuple(state or {} for state in states)
    seed = _seed(x, sizes, rng) if any(plan.stochastic for plan in site.plans) else None
    x, bias, probs, *kernels = _partition.alike((x, bias, probs, *kernels), sizes, states, seed)
    held = tuple(_vjp.held(w, features=1) for w in kernels)
    layer = Experts(site.plans, site.dtype, len(sizes), Wanted(), site.activation, held, True)
    return (_jitted if _manual.is_eager() else _layer)(
        _Call(site, layer, tuple(w.shape[1] for w in kernels)),
        (x, bias, probs, *map(_vjp.differentiable, kernels)),
        states,
        (sizes, seed, [w._stored if is_quantized(w) else None for w in kernels]),
    )


def _checked_sizes(sizes: Any, groups: int, rows: int) -> Array:
    """As int32. Those that are not traced are read."""
    if not isinstance(sizes, jax.Array | np.ndarray | Sequence) or np.isscalar(sizes):
        raise TypeError(f"group_sizes must be an array or a list of row counts; got {sizes!r}")
    if not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(sizes)):
        check_sizes(
            "group_sizes", np.atleast_1d(np.asarray(sizes, object)).tolist(), groups, rows, False
        )
    sizes = jnp.asarray(sizes)
    if sizes.shape != (groups,) or not jnp.issubdtype(sizes.dtype, jnp.integer):
        raise ValueError(
            f"group_sizes must have an integer for each of {groups} groups; got {sizes.dtype} "
            f"{sizes.shape}"
        )
    if (known := read(sizes, wait=True)) is not None:
        check_sizes("group_sizes", known.tolist(), groups, rows, spare=True)
    return sizes.astype(jnp.int32)


def grouped(
    site: Site,
    x: Array,
    sizes: Any,
    kernels: Arrays,
    sets: Sequence[QuantizerSet],
    rng: Array,
    bias: Array = None,
    probs: Array = None,
) -> Array:
    """One product for each run of rows or, with an activation, two; on whatever mesh there is."""
    sizes = _checked_sizes(sizes, kernels[0].shape[0], x.shape[0])
    states = [_state.shared(quantizer_set._state) for quantizer_set in sets]
    out = _partition.product_spec(explicit_spec(x), [0], explicit_spec(kernels[-1]), [2])
    arguments = x, sizes, kernels, states, rng, bias, probs
    with scope(sets):
        return _partition.automatically(functools.partial(run, site), arguments, out)
