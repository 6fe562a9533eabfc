"""Multi-head attention and the transformer block, over callables that a frontend supplies.

These are forward passes only: the framework differentiates them.
"""

from __future__ import annotations  # Dynamo cannot evaluate those of the inner functions.

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from narrowcast_core.checks import check_size
from narrowcast_core.host import Array, Arrays
from narrowcast_core.ops.rope import Packing

Function: TypeAlias = Callable[[Array], Array]
Branch: TypeAlias = Callable[[Array], tuple[Array, Array]]
"""`x` -> the result, and the norm of `x` that it came from: None if absent or not needed."""


class Heads(NamedTuple):
    """How projections divide into heads. Make one with `check_heads`.

    A packed projection holds all the queries, then all the keys, then all the values; or, if
    `interleaved`, one group after another, each as its queries, its key and its value.
    """

    queries: int
    groups: int
    size: int
    interleaved: bool = False

    @property
    def query_width(self) -> int:
        return self.queries * self.size

    @property
    def key_width(self) -> int:
        return self.groups * self.size

    @property
    def packing(self) -> Packing:
        runs = self.groups if self.interleaved else 1
        return Packing(runs, self.queries // runs, self.groups // runs)

    def unpack(self, packed: Array, with_queries: bool = True) -> Arrays:
        """`[..., width]` -> any queries, the keys and the values, each `[..., heads, size]`."""
        if with_queries:
            return self.packing.split(self.divide(packed))
        return self.packing._replace(queries=0).split(self.divide(packed))[1:]

    def divide(self, x: Array) -> Array:
        """`[..., heads * size]` -> `[..., heads, size]`."""
        return x.reshape(*x.shape[:-1], x.shape[-1] // self.size, self.size)


def check_heads(
    queries: int,
    groups: int | None,
    size: int | None,
    hidden_size: int | None = None,
    interleaved: bool = False,
) -> Heads:
    """By default each head is its own group, and the heads share `hidden_size` equally."""
    queries = check_size("num_attention_heads", queries)
    groups = queries if groups is None else check_size("num_gqa_groups", groups)
    if queries % groups:
        raise ValueError(
            f"num_attention_heads={queries} must be a multiple of num_gqa_groups={groups}, "
            "so that every group has as many query heads"
        )
    if size is None:
        hidden_size = check_size("hidden_size", hidden_size)
        if hidden_size % queries:
            raise ValueError(
                f"hidden_size={hidden_size} must be a multiple of num_attention_heads={queries}, "
                "unless the size of a head is given"
            )
        size = hidden_size // queries
    size = check_size("the size of a head", size)
    return Heads(queries, groups, size, bool(interleaved))


def multi_head_attention(
    heads: Heads,
    x: Array,
    memory: Array = None,
    *,
    project: Branch,
    project_memory: Function | None = None,
    attend: Callable[[Array, Array, Array], Array],
    project_output: Function,
    unpack: Callable[[Array, bool], Arrays] | None = None,
    rotate: Callable[[Array, Array], Arrays] | None = None,
    rotate_packed: Callable[[Array], Arrays] | None = None,
    normalize: Callable[[Array, Array], Arrays] | None = None,
    normalize_first: bool = False,
) -> tuple[Array, Array]:
    """What `project_output` returns, and the norm of `x` if `project` gave one.

    A projection is one packed array, or a tuple of its parts, each `[..., heads * size]`.

    Args:
        memory: what keys and values come from. None is self attention: the norm of `x`, or `x`.
        project: gives the queries; without `project_memory`, the keys and values too.
        project_memory: gives the keys and values.
        attend: queries, keys and values, as `[..., heads, size]` -> `[..., queries * size]`.
        unpack: `heads.unpack`, where the framework has a faster way.
        rotate: applies the rotary embedding to queries and keys.
        rotate_packed: `heads.unpack` and `rotate` in one pass, used where that is the same.
        normalize: norms queries and keys, after `rotate` unless `normalize_first`.
    """

    def parts(projection: Array, with_queries: bool) -> Arrays:
        if isinstance(projection, tuple):
            return tuple(heads.divide(part) for part in projection)
        return (heads.unpack if unpack is None else unpack)(projection, with_queries)

    projection, normed = project(x)
    early, late = (normalize, None) if normalize_first else (None, normalize)
    if project_memory is not None:
        if memory is None:
            memory = x if normed is None else normed
        q, (k, v) = heads.divide(projection), parts(project_memory(memory), False)
    elif rotate_packed is not None and early is None and not isinstance(projection, tuple):
        (q, k, v), rotate = rotate_packed(projection), None
    else:
        q, k, v = parts(projection, True)
    for step in early, rotate, late:
        if step is not None:
            q, k = step(q, k)
    return project_output(attend(q, k, v)), normed


def check_parallel(decoder: bool, residual_from_norm: bool, output_norm: bool) -> None:
    """What attention and the MLP need in order to run side by side."""
    for given, name in (
        (decoder, "layer_type='decoder'"),
        (residual_from_norm, "apply_residual_connection_post_layernorm=True"),
        (output_norm, "output_layernorm=True"),
    ):
        if given:
            raise ValueError(f"parallel_attention_mlp=True cannot go with {name}; drop one of them")


def transformer_block(
    x: Array,
    *,
    self_attention: Branch,
    cross_attention: Branch | None = None,
    mlp: Branch,
    mlp_with_residual: Function | None = None,
    dropout: Function | None = None,
    drop_path: Function | None = None,
    output_norm: Function | None = None,
    residual_from_norm: bool = False,
    parallel: bool = False,
) -> Array:
    """Self attention, any cross attention, then the MLP, each added to what it started from.

    Args:
        mlp_with_residual: `x + mlp(x)`, fused; used where nothing comes between the two.
        dropout: applied to each branch's result. None where it would do nothing.
        drop_path: the same, after `dropout`; cross attention is never dropped.
        residual_from_norm: a branch that gives the norm of its input is added to that instead.
        parallel: attention and the MLP both read `x`, and their sum is one branch.
    """

    def add(x: Array, y: Array, normed: Array, drop_path: Function | None) -> Array:
        for drop in dropout, drop_path:
            if drop is not None:
                y = drop(y)
        return (normed if residual_from_norm and normed is not None else x) + y

    fused = None
    if dropout is None and drop_path is None and not residual_from_norm:
        fused = mlp_with_residual
    y, normed = self_attention(x)
    if parallel:
        return add(x, y + mlp(x)[0], None, drop_path) if fused is None else fused(x) + y
    x = add(x, y, normed, drop_path)
    if cross_attention is not None:
        x = add(x, *cross_attention(x), None)
    x = add(x, *mlp(x), drop_path) if fused is None else fused(x)
    return x if output_norm is None else output_norm(x)
