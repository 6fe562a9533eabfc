"""Gradients with respect to quantized tensors."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax

from narrowcast.jax._boxes import with_arrays
from narrowcast.jax._optimizer import warn_if_unused
from narrowcast.jax._quantized import Quantized, is_quantized
from narrowcast_core.host import Array


def handle(q: Quantized) -> Array:
    warn_if_unused()
    return q._new_handle()


def without_handles(tree: Any) -> Any:
    def strip(x: Any) -> Any:
        return replace(x, _handle=None) if is_quantized(x) else x

    return jax.tree.map(strip, tree, is_leaf=is_quantized)


def _attached(tree: Any, arrays: Any) -> Any:
    """`tree`, with the leaves of `arrays`: as their handles, for its quantized tensors."""
    leaves, structure = jax.tree.flatten(tree, is_quantized)
    pairs = zip(leaves, jax.tree.leaves(arrays), strict=True)
    attached = [replace(x, _handle=a) if is_quantized(x) else a for x, a in pairs]
    return jax.tree.unflatten(structure, attached)


def only_gradient(both: Callable[..., Any], has_aux: bool) -> Callable[..., Any]:
    @functools.wraps(both)
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, gradients = both(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return gradient


def value_and_grad(
    fun: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """`jax.value_and_grad`, for arguments that may hold quantized tensors.

    The gradient of each is an array of its shape and dtype, so the result has the tree that the
    argument had before it was quantized. The forward pass reads only the codes.
    """
    chosen = (argnums,) if isinstance(argnums, int) else tuple(argnums)

    @functools.wraps(fun)
    def both(*args: Any, **kwargs: Any) -> Any:
        indices = {i % len(args) for i in chosen if -len(args) <= i < len(args)}

        def of_handles(*given: Any) -> Any:
            trees = (_attached(args[i], x) if i in indices else x for i, x in enumerate(given))
            result = fun(*trees, **kwargs)
            return without_handles(result) if has_aux else result

        handles = (with_arrays(handle, x) if i in indices else x for i, x in enumerate(args))
        return jax.value_and_grad(of_handles, argnums, has_aux)(*handles)

    return both


def grad(
    fun: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """`jax.grad`, for arguments that may hold quantized tensors: see `value_and_grad`."""
    return only_gradient(value_and_grad(fun, argnums, has_aux), has_aux)
