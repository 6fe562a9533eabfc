"""The fused cross entropy, over a vocabulary that may be split across a mesh."""

import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from narrowcast.jax import _partition
from narrowcast.jax._host import HOST, JaxHost
from narrowcast.jax._mesh import token_axes
from narrowcast.jax._readable import read
from narrowcast_backends.dispatch import Device
from narrowcast_core.checks import UnsupportedError, check_flag
from narrowcast_core.host import Array, Arrays
from narrowcast_core.layers.cross_entropy import check_targets, mean, objective_of, targets_for
from narrowcast_core.ops.cross_entropy import (
    CrossEntropy,
    CrossEntropyGradient,
    Objective,
    first_word,
)

__all__ = ["parallel_cross_entropy"]

_PLAIN = JaxHost(device=Device("plain"))
"""No backend serves this kind of device, so it gets the reference."""


def _host(x: Array) -> JaxHost:
    """The plain form, which XLA fuses and splits, wherever a kernel might need `x` gathered.

    A kernel takes only equal shards, and its rule cannot tell apart axes that `shard_map` leaves.
    """
    mesh, tokens = _partition.mesh_of((x,)), token_axes()
    left = {name: n for name, n in mesh.shape.items() if n > 1 and name not in mesh.manual_axes}
    uneven = any(x.shape[-1] % left.get(name, 1) for name in mesh.auto_axes if name not in tokens)
    return _PLAIN if uneven or (mesh.manual_axes and len(left) > 1) else HOST


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _loss(objective: Objective, axis: Any, x: Array, first: Array, target: Array) -> Arrays:
    """The losses, and the statistics."""
    op = CrossEntropy(objective)
    if first is None:
        return _host(x).run(op, x, None, target)
    return op.by_sum(_host(x), functools.partial(lax.psum, axis_name=axis), x, first, target)


def _forward(objective: Objective, axis: Any, *operands: Array) -> tuple[Arrays, Arrays]:
    loss, statistics = _loss(objective, axis, *operands)
    return (loss, statistics), (*operands, statistics)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _gradient(objective: Objective, x: Array, *rest: Array) -> Array:
    return _host(x).run(CrossEntropyGradient(objective), x, *rest)[0]


@_gradient.defjvp
def _(*_: Any) -> Any:
    raise UnsupportedError("parallel_cross_entropy has no second derivative; use Optax's for one")


def _backward(objective: Objective, axis: Any, saved: Arrays, gradients: Arrays) -> Arrays:
    g, first = gradients[0], saved[1]
    if first is not None and not _partition.varying_axes(first):
        g = lax.psum(g, axis)  # With `check_vma` off, that is the transpose of forward's sum.
    return _gradient(objective, *saved, g), None, None


_loss.defvjp(_forward, _backward)


def parallel_cross_entropy(
    inp: Array,
    target: Array,
    label_smoothing: float = 0.0,
    reduce_loss: bool = False,
    axis_name: Hashable | None = None,
    ignore_idx: int = -100,
) -> Array:
    """Each token's softmax cross entropy, as float32. Logits that are sharded stay so.

    Args:
        inp: logits, `[*tokens, vocabulary]`; with `axis_name`, this device's share of the words.
        target: `[*tokens]`, ids in the whole vocabulary. An id outside it is an error where the
            host can see it, and otherwise gives a loss and a gradient of NaN.
        label_smoothing: the part of each target's weight that is spread over all the words.
        reduce_loss: gives the mean over the tokens that are not ignored, or 0 if there are none.
        axis_name: inside `shard_map`, the mesh axis (or a tuple) that splits the vocabulary.
        ignore_idx: a token with this target has a loss and a gradient of zero.
    """
    check_flag("reduce_loss", reduce_loss)
    try:
        shards = 1 if axis_name is None else lax.axis_size(axis_name)
    except NameError:
        raise ValueError(
            f"axis_name={axis_name!r} is no axis of an enclosing shard_map; under jit alone leave "
            "it out, and the logits' sharding is followed"
        ) from None
    x, target = jnp.asarray(inp), jnp.asarray(target)
    objective = objective_of(HOST, x, shards, label_smoothing, ignore_idx)
    target = targets_for(HOST, x, target)
    if (known := read(target)) is not None:
        check_targets(objective, known)
    first = None if axis_name is None else first_word(lax.axis_index(axis_name), x)
    x = _partition.alike(x, first, target)
    loss = _loss(objective, axis_name, x, first, target)[0]
    return mean(HOST, objective, loss, target) if reduce_loss else loss
