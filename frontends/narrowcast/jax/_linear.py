"""The core's quantized layers, wired to JAX's autodiff."""

import functools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from narrowcast.jax import _arrange, _partition, _state
from narrowcast.jax._host import JaxHost, device_of
from narrowcast.jax._quantized import dequantized, explicit_spec, is_quantized
from narrowcast_backends import dispatch
from narrowcast_backends.dispatch import Device, Dispatcher
from narrowcast_core.checks import UnsupportedError
from narrowcast_core.host import Array, Arrays
from narrowcast_core.layers.fused import HOLDABLE, W2, WEIGHTS, Form, Fused, W, X
from narrowcast_core.layers.operands import Held
from narrowcast_core.numerics.delayed import TENSORS
from narrowcast_core.plan import Plan, Setting


class _Site(NamedTuple):
    """What a call fixes. Backward is traced later, perhaps outside `autocast`."""

    plan: Plan | None
    form: Form
    dtype: str
    features: tuple[int, ...]
    dispatcher: Dispatcher
    device: Device

    @property
    def host(self) -> JaxHost:
        return JaxHost(self.dispatcher, self.device)


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Static:
    """Facts of the forward pass that ride along with its residuals."""

    layer: Fused
    state_dtypes: tuple[tuple[tuple[str, Any], ...], ...]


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
    site: _Site, layer: Fused, operands: Arrays, states: Any, seed: Array, codes: Arrays
) -> Arrays:
    """`states` has one for each product, or is empty."""
    rule = site.plan and site.plan.history
    begun = [_state.begin(rule, layer.delayed_maxima(), state) for state in states]
    recorded = jnp.concatenate([rows for _, rows in begun]) if begun else None
    y, saved, recorded = layer.forward(site.host, operands, recorded, _key(seed), codes)
    return y, saved, [updated for updated, _ in begun], recorded


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _layer(site: _Site, operands: Arrays, states: Any, seed: Array, codes: Arrays) -> Array:
    """An operand that is held as `codes` is its handle here, or None."""
    layer = Fused(site.plan, site.dtype, site.form)
    return _forward(site, layer, operands, states, seed, codes)[0]


def _layer_forward(site: _Site, *primals: Any) -> tuple[Array, Arrays]:
    operands, states, seed, codes = jax.custom_derivatives.custom_vjp_primal_tree_values(primals)
    wanted = tuple(
        p.value.dtype.name if p is not None and p.perturbed else None for p in primals[0]
    )
    layer = Fused(site.plan, site.dtype, site.form, wanted)
    for weight, state in zip(WEIGHTS, primals[1], strict=False):
        if wanted[weight] and not any(p.perturbed for p in state.values()):
            warnings.warn(
                "delayed scales will never move: the gradient is not taken with respect to their "
                "state. Differentiate all the variables, and keep that part of the gradient as the "
                "next state",
                stacklevel=2,
            )
        elif wanted[weight] and "uses" not in state:
            warnings.warn(
                "this delayed state has no counter of its uses, so it goes wrong if a step passes "
                "it to something that runs twice. Complete it with narrowcast.jax.restore("
                "variables, model.init(...))",
                stacklevel=2,
            )
    y, saved, updated, recorded = _forward(site, layer, _once(*operands), states, seed, codes)
    static = _Static(
        layer,
        tuple(tuple((name, part.dtype) for name, part in state.items()) for state in states),
    )
    return y, (static, saved, updated, recorded, seed)


def _layer_backward(site: _Site, residuals: Arrays, g: Array) -> Arrays:
    static, saved, updated, recorded, seed = residuals
    if isinstance(g, SymbolicZero):
        return None, None, None, None
    (g,) = _once(jnp.asarray(g))
    gradients, recorded = static.layer.backward(
        site.host, g, saved, site.features, recorded, _key(seed)
    )
    states = tuple(
        _state.finish(state, recorded[TENSORS * i : TENSORS * (i + 1)], dict(dtypes))
        for i, (state, dtypes) in enumerate(zip(updated, static.state_dtypes, strict=True))
    )
    return gradients, states, None, None


_layer.defvjp(_layer_forward, _layer_backward, symbolic_zeros=True)


def _held(operand: Any, features: int) -> Held | None:
    if not is_quantized(operand):
        return None
    return Held(operand._layout.first, operand._layout.second, operand.shape[features])


def _fused(setting: Setting | None, form: Form, operands: Arrays, states: Any, rng: Array) -> Array:
    """Of matrices from `_arrange`; weights are `[in, out]`. `states` have been through `shared`."""
    x, dispatcher = operands[X], dispatch.current()
    device = device_of(*jax.tree.leaves(operands))
    plan = setting and dispatcher.capabilities(device).admit(setting)
    seed = None
    if plan and plan.stochastic and rng is None:
        seed = _seed_from(lax.stop_gradient(x._stored[0] if is_quantized(x) else x))
    elif plan and plan.stochastic:
        seed = jax.random.bits(rng, (2,), jnp.uint32).view(jnp.int32)
    # Under `shard_map`, marking an operand as varying is what sums its gradient over the devices.
    varying = _partition.varying_axes(*jax.tree.leaves(operands), seed)
    operands = jax.tree.map(lambda leaf: _partition.vary(leaf, varying), operands)
    held = tuple(_held(operands[i], features=int(i == X)) for i in HOLDABLE)
    features = tuple(operands[i].shape[0] for i in WEIGHTS if operands[i] is not None)
    form = form._replace(input_major=True, held=held)
    return _layer(
        _Site(plan, form, x.dtype.name, features, dispatcher, device),
        tuple(each._handle if is_quantized(each) else each for each in operands),
        tuple(state for state in states if state is not None),
        seed,
        tuple(leaf for each in filter(is_quantized, operands) for leaf in each._stored),
    )


def linear(setting: Setting | None, x: Any, w: Any, bias: Array, state: Any, rng: Array) -> Array:
    """`x[rows, in] @ w[in, out] + bias`. `state` has been through `shared`; `rng` may be None."""
    return _fused(setting, Form(), (x, w, bias, None, None, None, None), (state,), rng)


def over_last_axis(form: Form, operands: Arrays, sets: Sequence[Any], rng: Array) -> Array:
    """A layer of `x[..., in]` and weights `[in, ...]`, whose quantizer sets share one recipe."""
    x, last = operands[X], operands[W if operands[W2] is None else W2]
    shape = *x.shape[:-1], *last.shape[1:]

    def flattened(operands: Arrays, states: Any, rng: Array) -> Array:
        x, w, bias, w2, *rest = operands
        x = dequantized(x) if form.norm else x
        x = _arrange.matrix(x, range(x.ndim - 1), [x.ndim - 1], transposed=False)
        w = _arrange.matrix(w, [0], range(1, w.ndim), transposed=True)
        w2 = None if w2 is None else _arrange.matrix(w2, [0], [1], transposed=True)
        bias = None if bias is None else bias.reshape(w.shape[1])
        apart = form.residual and is_quantized(x)
        chain = form._replace(residual=False) if apart else form
        y = _fused(sets[0]._setting, chain, (x, w, bias, w2, *rest), states, rng)
        return (y + x.dequantize() if apart else y).reshape(shape)

    states = [_state.shared(quantizer_set._state) for quantizer_set in sets]
    kept = range(x.ndim - 1), range(1, last.ndim)
    out = _partition.product_spec(explicit_spec(x), kept[0], explicit_spec(last), kept[1])
    return _partition.automatically(flattened, (operands, states, rng), out)
