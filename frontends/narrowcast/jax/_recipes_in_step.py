"""Finds processes that trace one program under different recipes, before its collectives hang.

Traces cannot be counted off against each other: a process may trace alone, and its cache may then
serve it when the others trace. So each posts which recipes it has met in which program. One that
lacks our recipe may only be late. It disagrees if it also has one that we lack.
"""

import hashlib
import json
import sys
import warnings
from typing import Any, NamedTuple

import jax
from jax._src import distributed
from jax._src.mesh import get_concrete_mesh, thread_resources

from narrowcast.jax import _partition
from narrowcast_core import agreement
from narrowcast_core.host import Arrays
from narrowcast_core.plan import Setting

_POSTS = "narrowcast/recipes/posts"
_RUN, _LOWERED, _SHAPES = "run", "lowered", "shapes"
_PURPOSES = {
    "cache_miss": _RUN,
    "jit_lower": _LOWERED,
    "jit_trace": _LOWERED,
    "eval_shape": _SHAPES,
    "jit_eval_shape": _SHAPES,
}
"""By the function through which JAX begins a trace. Only what is run is sure to be run by all."""


class _Post(NamedTuple):
    """`mesh` stands for the processes that share the program."""

    mesh: str
    program: str
    purpose: str
    recipe: str


_settled: dict[_Post, bool] = {}
"""For each of our posts, whether its comparison passed. One that raised does so again."""


def _ranks(operands: Arrays) -> list[int]:
    """The processes of the mesh, if that is known. An abstract mesh has only a size."""
    abstract = _partition.mesh_of(operands)
    if abstract.size == jax.device_count():
        return list(range(jax.process_count()))
    for mesh in get_concrete_mesh(), thread_resources.env.physical_mesh:
        if not mesh.empty and (abstract.empty or abstract.size == mesh.size):
            return sorted({device.process_index for device in mesh.devices.flat})
    return []


def _program() -> tuple[str, str]:
    """The outermost function that is being traced, and what for. Nothing public tells."""
    found, inner = ("a layer outside jit", _RUN), ""
    frame: Any = sys._getframe()
    while frame:
        code, package = frame.f_code, frame.f_globals.get("__name__", "").partition(".")[0]
        if package == "jax" and code.co_name in _PURPOSES:
            found = inner, _PURPOSES[code.co_name]
        elif package not in ("jax", "flax", "contextlib"):
            inner = f"{code.co_qualname} (line {code.co_firstlineno})"
        frame = frame.f_back
    return found


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:20]


def check(setting: Setting | None, operands: Arrays) -> None:
    """A product of these operands is being traced. Only a program's first under a recipe waits."""
    store, rank = distributed.global_state.client, distributed.global_state.process_id
    if store is None or len(ranks := _ranks(operands)) < 2 or rank not in ranks:
        return
    recipe = agreement.describe(setting) if setting else "no quantization"
    own = _Post(_digest(ranks), *_program(), recipe)
    if _settled.get(own):
        return
    # One server answers all, so they poll a count, and read the posts only if it stays short.
    count = f"narrowcast/recipes/counts/{_digest(own)}"
    if own not in _settled:
        _settled[own] = False
        store.key_value_set(f"{_POSTS}/{rank}/{_digest(own)}", json.dumps([rank, *own]), True)
        store.key_value_increment(count, 1)
    if own.purpose != _SHAPES and not agreement.wait_briefly(
        lambda: store.key_value_increment(count, 0) >= len(ranks)
    ):
        posts: dict[int, set[_Post]] = {each: set() for each in ranks}
        for _, text in store.key_value_dir_get(_POSTS):
            poster, *fields = json.loads(text)
            if (post := _Post(*fields)).mesh == own.mesh:
                posts[poster].add(post)
        _judge(rank, own, posts)
    _settled[own] = True


def _judge(rank: int, own: _Post, posts: dict[int, set[_Post]]) -> None:
    def traced(who: int) -> set[str]:
        here = own.program, own.purpose
        return {post.recipe for post in posts[who] if (post.program, post.purpose) == here}

    def may_have(who: int, beside: int) -> set[str]:
        """What it traced alone may have come from a cache since, and been posted no more."""
        alone = posts[who] - posts[beside]
        return traced(who) | {post.recipe for post in alone if post.purpose != _RUN}

    others = [who for who in posts if traced(who) and own.recipe not in may_have(who, rank)]
    if strange := {who: min(new) for who in others if (new := traced(who) - may_have(rank, who))}:
        found = agreement.differences(sorted((strange | {rank: own.recipe}).items()))
        raise ValueError(
            f"{own.program} needs the same recipe on every rank of its mesh; got {found}. Give "
            "every process the same recipe, or run this on a mesh of the process's own devices"
        )
    behind = [who for who in others if traced(who) <= traced(rank)]
    if behind and own.purpose == _RUN:
        warnings.warn(
            f"rank {rank} is about to run {own.program} under {own.recipe}, which "
            f"{agreement.name_ranks(behind)} did not take up within {agreement.PATIENCE:g} "
            "s. Unless every process changes its recipe at the same step, collectives may hang",
            stacklevel=2,
        )
