"""Runs a layer's passes under an inspection or a trial of recipes."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import jax
from jax import lax

from narrowcast._inspection import session
from narrowcast._text import printable
from narrowcast.jax._folded import Folded
from narrowcast_core.capabilities import Capabilities
from narrowcast_core.host import Array, Arrays
from narrowcast_core.inspection.probes import Label, Probe, probed
from narrowcast_core.layers.experts import Experts
from narrowcast_core.layers.fused import Fused
from narrowcast_core.plan import Plan

_Layer = TypeVar("_Layer", Fused, Experts)

candidates = jax.make_user_context(None)
"""The recipes to try; None while nothing watches. It is part of the key of every jit cache."""
_traced = itertools.count()


class Watch(NamedTuple):
    """The first two fields of a `Probe`."""

    names: tuple[str, ...]
    candidates: tuple[tuple[Plan, ...], ...]


def watch(sets: Sequence[Any], capabilities: Capabilities) -> Watch | None:
    """Of a layer with these quantizer sets."""
    if candidates.value is None or not any(each._setting for each in sets):
        return None
    names = tuple(each._name for each in sets)
    return Watch(names, session.plans(candidates.value, names, capabilities))


def scope(sets: Sequence[Any]) -> Any:
    """Puts the layer's name on its operations, for profiles."""
    name = sets[0]._name if len(sets) == 1 else sets[0]._name.rpartition(".")[0]
    return jax.named_scope(printable(name) or "narrowcast")


def _receive(labels: tuple[Label, ...], order: int, *found: Array) -> None:
    session.receive(labels, found, order)


def _send(labels: tuple[Label, ...], found: Arrays, anchor: Array) -> Array:
    """Callbacks come in any order, so each carries its place in the trace."""
    jax.debug.callback(functools.partial(_receive, labels, next(_traced)), *found)
    return anchor


def _plain(x: Any) -> Array:
    """The barrier keeps what measures an array out of the fusion that makes it."""
    if isinstance(x, Folded):
        x = x.joined() if x.codes is None else lax.bitcast_convert_type(x.joined(), x.dtype)
    return None if x is None else lax.optimization_barrier(lax.stop_gradient(x))


def under(watch: Watch | None, layer: _Layer) -> _Layer:
    """The layer, for one pass."""
    return layer if watch is None else probed(layer, Probe(*watch, _send, _plain))
