"""Delayed-scaling state, which travels as its own gradient.

A step hands back the scales that it used, and the history with this step's amax in entry 0. The
next use makes the update. So several uses in one step differ only in that entry, and combine by
maximum. Autodiff adds gradients, so the state is first given a dtype whose addition is a maximum.

Where that cannot be arranged, the uses are summed, and `uses` counts them. Dividing by it restores
all but this step's amax, which is left as the sum: too large, so safe from overflow. It also undoes
a loss scaler's division of every gradient.

`fitted_to` holds the format maximum that each scale was made for, or 0, so that the state means the
same under another format.

Transformer Engine's state has only the scales and the histories, and may be used as it is.
"""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.core import FrozenDict, unfreeze
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT, fp32_max_grad
from jax import lax
from jax._src import ad_util, earray
from jax._src.interpreters.partial_eval import DynamicJaxprTracer
from jax.extend.core import set_current_trace

from narrowcast_core.host import Array

COLLECTION = "fp8_metas"
TENSORS = "x", "kernel", "grad"
"""In the order of the rows of the core's state."""

OPTIONAL = "uses", "fitted_to"

State = Mapping[str, Array]


def initial(length: int, groups: tuple[int, ...] = ()) -> dict[str, Array]:
    """A grouped product has one such state for each group, along a leading axis."""
    if groups:
        return {name: jnp.tile(part, (*groups, 1)) for name, part in initial(length).items()}
    state = {"uses": jnp.ones(1, jnp.float32), "fitted_to": jnp.zeros(len(TENSORS), jnp.float32)}
    for tensor in TENSORS:
        state[f"{tensor}_scale"] = jnp.ones(1, jnp.float32)
        state[f"{tensor}_amax_history"] = jnp.zeros(length, jnp.float32)
    return state


def variable_names(suffix: str) -> dict[str, str]:
    """What a module calls each part of one product's state. An MLP's suffixes are _0 and _1."""
    return {part: f"{part}{suffix}" for part in OPTIONAL} | {
        f"{tensor}_{part}": f"{tensor}{suffix}_{part}"
        for tensor in TENSORS
        for part in ("scale", "amax_history")
    }


def held_names(names: Mapping[str, str], has: Callable[[str], bool]) -> dict[str, str]:
    """Those of `variable_names` that a module has; none, unless they are enough to run."""
    held = {part: name for part, name in names.items() if has(name)}
    return held if names.keys() - held.keys() <= set(OPTIONAL) else {}


_PRODUCTS = [variable_names(suffix) for suffix in ("", "_0", "_1")]
_NAMES = {name for names in _PRODUCTS for name in names.values()}


class Scaling(nnx.Variable[Any]):
    """Delayed-scaling state. Differentiate with respect to it, and assign it its gradient."""


# Outside `jit`, JAX has no way of its own to add two such gradients.
ad_util.raw_jaxval_adders.setdefault(earray.EArray, jax.jit(ad_util.add_jaxvals))

_converted: dict[int, Callable[[], Array]] = {}


def _by_maximum(x: Array) -> Array:
    """`x` with the dtype whose gradients combine by maximum. All uses of a tracer share one cast.

    The cast joins the tracer's own trace, so it lands outside any `scan` that closes over it.
    """
    if not isinstance(x, jax.core.Tracer) or x.dtype == fp32_max_grad:
        return x
    if x.dtype != jnp.float32:
        raise TypeError(f"delayed-scaling state must stay float32; got {x.dtype}")
    if jax.typeof(x).sharding.mesh.manual_axes != jax.sharding.get_abstract_mesh().manual_axes:
        return lax.convert_element_type(x, fp32_max_grad)  # A `shard_map` closes over it.
    if id(x) not in _converted:
        weakref.finalize(x, _converted.pop, id(x), None)
    elif (known := _converted[id(x)]()) is not None:
        return known
    with set_current_trace(x._trace):
        result = lax.convert_element_type(x, fp32_max_grad)
    # A trace that builds a jaxpr holds both tracers, so a strong reference would never let go.
    _converted[id(x)] = weakref.ref(result) if isinstance(x, DynamicJaxprTracer) else lambda: result
    return result


def is_named(name: str, has_sibling: Callable[[str], bool]) -> bool:
    """Whether a variable in a checkpoint is delayed state. It may lack some of its siblings."""
    products = (names for names in _PRODUCTS if name in names.values())
    return any(has_sibling(names["grad_amax_history"]) for names in products)


def _first_product(node: Mapping[str, Any]) -> dict[str, str]:
    return next(filter(None, (held_names(names, node.__contains__) for names in _PRODUCTS)), {})


def _is_layer(node: Any) -> bool:
    return isinstance(node, Mapping) and bool(_first_product(node))


def _is_state(node: Any) -> bool:
    return isinstance(node, Scaling) or _is_layer(node)


def shared(variables: Any) -> Any:
    """Marks the delayed state in `variables` as used many times, so its uses combine by maximum.

    Call it inside the function that is differentiated, before the state is handed to a `scan`, to
    an inner `jit` or `checkpoint`, or to anything else that may use it more than once.
    """

    def mark_named(path: Any, x: Array) -> Array:
        return _by_maximum(x) if path[0].key in _NAMES else x

    def mark(node: Any) -> Any:
        if isinstance(node, Mapping):  # An NNX layer's parameters sit beside its state.
            return jax.tree.map_with_path(mark_named, node)
        return jax.tree.map(_by_maximum, node) if _is_state(node) else node

    return jax.tree.map(mark, variables, is_leaf=_is_state)


def is_part(tree: Any) -> Any:
    """For each leaf, whether it is a part of delayed state."""

    def mark(node: Any) -> Any:
        if isinstance(node, Mapping):
            return jax.tree.map_with_path(lambda path, _: path[0].key in _NAMES, node)
        return jax.tree.map(lambda _: _is_state(node), node)

    return jax.tree.map(mark, tree, is_leaf=_is_state)


def without_state(tree: Any) -> Any:
    def rest(node: Any) -> Any:
        if isinstance(node, Mapping):
            return type(node)({name: x for name, x in node.items() if name not in _NAMES})  # type: ignore[call-arg]
        return None if _is_state(node) else node

    return jax.tree.map(rest, tree, is_leaf=_is_state)


def next_state(gradient: Any, state: Any) -> Any:
    """The delayed state after a step, from its gradient. It takes any pytree that holds state.

    A layer that did not run has no gradient to speak of, and keeps the state that it had.
    """

    def keep_idle(new: Any, old: Any) -> Any:
        if not _is_layer(new):
            return new
        names = _first_product(new)
        (sign,) = jax.tree.leaves(new[names.get("uses", names["x_scale"])])

        def choose(path: Any, now: Array, was: Array) -> Array:
            return jnp.where(sign > 0, now, was) if path[0].key in _NAMES else now

        return jax.tree.map_with_path(choose, new, old)

    return jax.tree.map(keep_idle, gradient, state, is_leaf=_is_layer)


def update_collections(new: Mapping[str, Any], original: Mapping[str, Any]) -> Any:
    """`original`, with the top-level collections in `new` replaced; state, through `next_state`."""
    merged = dict(original) | dict(new)
    for name in {COLLECTION, OVERWRITE_WITH_GRADIENT} & set(new) & set(original):
        states = [unfreeze(collections[name]) for collections in (new, original)]
        if len(set(map(jax.tree.structure, states))) == 1:
            merged[name] = next_state(*states)
    return FrozenDict(merged) if isinstance(original, FrozenDict) else merged
