"""One use of a product's delayed state: the update before it, and what it hands back.

`_state` says what the parts mean.
"""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from narrowcast.jax import _manual
from narrowcast.jax._host import HOST
from narrowcast.jax._state import TENSORS, State, initial
from narrowcast_core.host import Array
from narrowcast_core.numerics import delayed


@functools.partial(jax.jit, static_argnums=(0, 1))
def begin(rule: delayed.History, maxima: tuple[float, ...], state: State) -> tuple[State, Array]:
    """Makes the update that the last step left pending. Also gives the core's view of the state."""
    values = initial(0) | {n: lax.convert_element_type(x, jnp.float32) for n, x in state.items()}
    uses = jnp.where(values["uses"] > 0, values["uses"], 1)
    updated, rows, fitted = {"uses": jnp.ones_like(uses)}, [], []
    for slot, (tensor, top) in enumerate(zip(TENSORS, maxima, strict=True)):
        s, h = values[f"{tensor}_scale"] / uses, values[f"{tensor}_amax_history"]
        if len(h) < rule.length:
            raise ValueError(
                f"amax_history_len={rule.length}, but the layer's state holds {len(h)}; "
                "initialise the layer under this recipe"
            )
        s = jnp.where(s > 0, s, 1)[None]
        h = jnp.concatenate([h[:1] / jnp.minimum(uses, 1), h[1:] / uses])[None]
        was = jnp.round(values["fitted_to"][slot] / uses)
        if top:
            s = delayed.current_multiplier(HOST, jnp.concatenate([s, was[None]], 1), top)
            was = jnp.where((was > 0) | (h[0, :1] > 0), top, was)
            s, h = delayed.advance(HOST, rule, top, s, h)
        updated |= {f"{tensor}_scale": s[0], f"{tensor}_amax_history": h[0]}
        rows.append(HOST.pad(s, 1, delayed.PAST))
        fitted.append(was)
    return updated | {"fitted_to": jnp.concatenate(fitted)}, jnp.concatenate(rows)


@jax.custom_batching.custom_vmap
def _over_batch(amax: Array, owner: Array) -> Array:
    """Under `vmap`, the maximum over the examples that share the state `owner`."""
    return amax


@_over_batch.def_vmap
def _over_batch_rule(
    size: int, batched: list[bool], amax: Array, owner: Array
) -> tuple[Array, bool]:
    if not batched[1]:
        return _over_batch(amax.max(0, initial=0), owner), False
    amax = amax if batched[0] else jnp.broadcast_to(amax, (size, *amax.shape))
    return _over_batch(amax, owner), True


def finish(updated: State, recorded: Array, dtypes: Mapping[str, Any]) -> State:
    """What the step hands back, given the core's state after backward."""
    owner = updated["x_scale"]
    amax, copies = _manual.over_devices(_over_batch(recorded[:, delayed.AMAX], owner), owner)
    result = dict(updated)
    for slot, tensor in enumerate(TENSORS):
        result[f"{tensor}_amax_history"] = updated[f"{tensor}_amax_history"].at[0].set(amax[slot])
    if copies > 1:
        result = {name: part / copies for name, part in result.items()}
    return {name: lax.convert_element_type(result[name], dtype) for name, dtype in dtypes.items()}
