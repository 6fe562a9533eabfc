"""An Optax wrapper that keeps the weights' true values in fp32."""

import warnings
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from narrowcast.jax import _partition, _state
from narrowcast.jax._boxes import with_arrays
from narrowcast.jax._host import HOST
from narrowcast.jax._quantized import TRAINING, Quantized, is_quantized, store
from narrowcast_core.host import Array

_SEAL = 1.375 * 2.0**40
"""Scaling, clipping or taking a sign changes it."""

_in_use: weakref.WeakSet[Any] = weakref.WeakSet()


def warn_if_unused() -> None:
    """Other optimizers fail on quantized weights, with errors of their own that give no way out."""
    if not _in_use:
        warnings.warn(
            "only an optimizer that is wrapped in narrowcast.jax.with_master_weights can apply "
            "the gradient of a quantized weight, and there is none",
            stacklevel=2,
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Replacement:
    """An update for which `p + update` is `value`, bit for bit. No sum of codes could give that.

    A transformation that takes it for a number changes the seal too. That is an error or, where it
    is known only as the step runs, gives NaN. A seal of 0 is an update that was masked out.
    """

    value: Array
    seal: Array = _SEAL

    __array_ufunc__ = None

    def __radd__(self, old: Array) -> Array:
        known = isinstance(self.seal, float)
        if self.value.dtype != old.dtype or (known and self.seal not in (0, _SEAL)):
            raise TypeError(
                "the updates from with_master_weights were transformed, which would corrupt the "
                "codes; put every transformation inside it, as in with_master_weights(chain(...))"
            )
        if known:
            return self.value if self.seal else old
        spoiled = jnp.full_like(old, 0xFF if old.dtype == jnp.uint8 else jnp.nan)
        return jnp.where(self.seal == _SEAL, self.value, jnp.where(self.seal == 0, old, spoiled))


class MasterWeightsState(NamedTuple):
    """`master` has the parameters in fp32, and `inner_state` is the wrapped optimizer's."""

    master: Any
    inner_state: Any


def _widened(x: Any) -> Array:
    if is_quantized(x):
        return x.dequantize(jnp.float32)
    x = jnp.asarray(x)
    narrow = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4
    return x.astype(jnp.float32) if narrow else x


def _split_like(x: Array, like: Array) -> Array:
    spec = _partition.explicit_spec(like)
    if _partition.explicit_spec(x) == spec:
        return x
    return jax.sharding.reshard(x, jax.typeof(like).sharding)


def _gradient(g: Array, master: Array) -> Array:
    if g.dtype == jax.dtypes.float0:
        return jnp.zeros_like(master)
    return _split_like(g.astype(master.dtype), master)


def _rewritten(q: Quantized, old: Array, new: Array) -> Any:
    """A weight that did not move keeps its codes, which its master may not give again exactly."""
    fresh = store(new, q._layout, q._split, len(q._stack)).astype(q.dtype)
    moved = (new != old).any()
    return jax.tree.map(
        lambda was, now: Replacement(jnp.where(moved, _split_like(now, was), was)), q, fresh
    )


def _difference(a: Array, b: Array) -> Array:
    """Zero for equal infinities too, such as a mask has."""
    return jnp.where(a == b, 0, a - b)


def _update(p: Any, step: Array, old: Array, new: Array) -> Any:
    """What takes the parameter to its master's new value."""
    if is_quantized(p):
        return _rewritten(p, old, new)
    if jnp.result_type(p) == new.dtype:
        return step + _difference(old, p)
    return _difference(HOST.settle(new.astype(p.dtype)).astype(new.dtype), p.astype(new.dtype))


def with_master_weights(inner: Any) -> Any:
    """Runs a GradientTransformation on fp32 copies of the parameters, which it holds in its state.

    `optax.apply_updates` then rewrites quantized and 16-bit parameters from those, so no update is
    too small to count. Put clipping, weight decay, `MultiSteps` and `apply_if_finite` inside it.

    The state is the same whether or not the parameters are quantized: give `init` the original
    ones, and training starts from their values. Delayed state among the parameters is hidden from
    `inner`, and becomes its gradient.
    """
    if not all(callable(getattr(inner, name, None)) for name in ("init", "update")):
        raise TypeError(
            f"inner must be a GradientTransformation, such as optax.adamw(1e-3); got {inner!r}"
        )
    if isinstance(inner, optax.MultiSteps):
        inner = optax.GradientTransformationExtraArgs(inner.init, inner.update)
    inner = optax.with_extra_args_support(inner)

    def init(params: Any) -> MasterWeightsState:
        # Copies, so that the parameters and the state can both be donated.
        master = jax.tree.map(
            lambda x: jnp.copy(_widened(x)), _state.without_state(with_arrays(_widened, params))
        )
        return MasterWeightsState(master, inner.init(master))

    def update(
        gradients: Any, state: MasterWeightsState, params: Any = None, **extra: Any
    ) -> tuple[Any, MasterWeightsState]:
        if params is None:
            raise ValueError("with_master_weights needs the parameters: update(g, state, params)")
        if any(map(is_quantized, jax.tree.leaves(gradients, is_quantized))):
            raise TypeError(f"the gradients hold codes, as jax.grad's do. {TRAINING}")
        wide = jax.tree.map(_gradient, _state.without_state(gradients), state.master)
        steps, inner_state = inner.update(wide, state.inner_state, state.master, **extra)
        master = optax.apply_updates(state.master, steps)

        leaves, structure = jax.tree.flatten(params, is_quantized)
        plain = with_arrays(lambda _: 0.0, params)  # The gradients' tree.
        following = _state.next_state(gradients, plain)
        trained = zip(*map(jax.tree.leaves, (steps, state.master, master)), strict=True)
        parts = map(jax.tree.leaves, (_state.is_part(plain), following))
        updates = [
            Replacement(value) if is_state else _update(p, *next(trained))
            for p, is_state, value in zip(leaves, *parts, strict=True)
        ]
        return jax.tree.unflatten(structure, updates), MasterWeightsState(master, inner_state)

    _in_use.add(update)
    return optax.GradientTransformationExtraArgs(init, update)
