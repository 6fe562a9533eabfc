"""Inside `shard_map`: which mesh axes split a layer's operands, so that their amaxes are global."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax._src.interpreters.partial_eval import DynamicJaxprTracer

from narrowcast.jax import _partition
from narrowcast.jax._collectives import largest
from narrowcast.jax._mesh import (
    Entry,
    Names,
    bound_size,
    global_mesh_resource,
    tensor_axes,
    token_axes,
)
from narrowcast_core.collectives import Group
from narrowcast_core.host import Array, Arrays, Host
from narrowcast_core.ops.quantize import Quantize


class Spread(NamedTuple):
    """The mesh axes that split a matrix's rows and its columns, and all along which it differs."""

    r: Names
    c: Names
    anyhow: Names
    within: int = 1
    """How many more devices share it, along an axis that the core's own collectives see to."""


def sharing_axes() -> Names:
    """The manual axes whose devices run one layer together."""
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.manual_axes:
        return ()
    resource = global_mesh_resource()
    apart = resource.pp_resource, resource.ep_resource
    return tuple(name for name in mesh.manual_axes if mesh.shape[name] > 1 and name not in apart)


def is_checked(names: Names) -> bool:
    """Whether `check_vma` is on, so that types say where arrays vary."""
    return bool(_partition.varying_axes(lax.axis_index(names[0])))


def is_eager() -> bool:
    """Whether this is inside a `shard_map` that no `jit` surrounds."""
    names = jax.sharding.get_abstract_mesh().manual_axes
    return bool(names) and not isinstance(lax.axis_index(names[0]), DynamicJaxprTracer)


def own_key(rng: Array, x: Array, split: Names, alike: Names = ()) -> Array:
    """A key for each device that holds another part of `x`, but one key along the axes `alike`.

    Types say which those are. Where there are none, as under `check_vma=False`, `split` does.
    """
    unchecked = {name for name in split if bound_size(name) and not is_checked((name,))}
    names = _partition.varying_axes(x) | unchecked
    for name in sorted(names - _partition.varying_axes(rng) - set(alike)):
        rng = jax.random.fold_in(rng, lax.axis_index(name))
    return rng


def spreads(
    x: Any,
    weights: Sequence[Any],
    summed: Iterable[Entry],
    kept: Iterable[Entry],
    own: Group | None,
) -> tuple[Spread, ...]:
    """For each product's input, weight and gradient. The entries are of the first weight's axes."""
    names = tuple(name for name in sharing_axes() if not own or name != own.name)
    if not names:
        return ()
    resource, checked = global_mesh_resource(), is_checked(names)
    tokens, tensor = token_axes(), tensor_axes()
    in_x, in_w = (_partition.varying_axes(v) if checked else set(names) for v in (x, weights))
    named = {n: role for role, side in (("k", summed), ("n", kept)) for e in side for n in e or ()}

    def role(name: str) -> str:
        if name not in in_w:
            return "m"
        if name not in in_x:
            return "n"
        if name in tokens:
            return "m"  # The weight has been gathered.
        if name in named:
            return named[name]
        if len(weights) > 1:
            return "n" if checked or name in tensor else "?"
        return "k" if checked and name != resource.tpsp_resource else "?"

    roles = {name: role(name) for name in names if name in in_x | in_w}

    def having(letters: str) -> Names:
        return tuple(name for name, letter in roles.items() if letter in letters)

    def product(m: str, k: str, n: str) -> tuple[Spread, ...]:
        sides = (m, k, m + k), (k, n, k + n), (m, n, m + k + n)
        within = own.size if own else 1
        return tuple(Spread(having(r), having(c), having(s + "?"), within) for r, c, s in sides)

    return (*product("m", "k", "n"), *product("m", "n", "k"))[: 3 * len(weights)]


def with_global_amaxes(host: Host, op: Quantize, spread: Spread, arrays: Arrays) -> Arrays:
    """The operands of `op`, with the maxima and the random numbers of the whole matrix."""
    (x, state, key), amaxes, rest = arrays[:3], arrays[3:5], arrays[5:]
    across = {"": (), "r": spread.r, "c": spread.c, "rc": spread.anyhow, "cr": spread.anyhow}
    spanned = [across[letters] for letters in op.amax.spanned()]
    if any(spanned) and not op.resumed:
        if all(amax is None for amax in amaxes):
            amaxes = host.run(op.amax, x, *rest)
        amaxes = tuple(
            jax.tree.map(lambda amax, names=names: largest(amax, names), found)
            for found, names in zip(amaxes, spanned, strict=True)
        )
    if op.stochastic and (spread.r or spread.c):
        sides = zip((spread.r, spread.c), x.shape, strict=True)
        origin = [
            lax.axis_index(names) * size * spread.within if names else 0 for names, size in sides
        ]
        key += jnp.array([0, 0, *origin], jnp.int32)
    return x, state, key, *amaxes, *rest


def over_devices(amax: Array, owner: Array) -> tuple[Array, int]:
    """The largest amax of the devices that share the state `owner`.

    Also how many copies of the state's gradient JAX will add up. It does that unless `check_vma` is
    on, when it differentiates a `shard_map` from outside.
    """
    names = sharing_axes()
    if names and not is_checked(names):
        return largest(amax, names), lax.axis_size(names) if _transposing_shard_map() else 1
    varying = _partition.varying_axes(amax) - _partition.varying_axes(owner)
    return largest(amax, tuple(sorted(varying))), 1


def _transposing_shard_map() -> bool:
    """Nothing public tells. A wrong answer only scales the state, which `uses` then shows."""
    frame: Any = sys._getframe()
    while frame and not frame.f_code.co_name.startswith("_shard_map_transpose"):
        frame = frame.f_back
    return frame is not None
