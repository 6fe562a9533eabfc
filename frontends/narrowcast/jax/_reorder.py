"""Puts whole rows in the order in which context parallelism deals them to the devices, and back."""

import enum
from typing import Any

import jax.numpy as jnp

from narrowcast.jax import _partition
from narrowcast.jax._context_parallel import dual_chunks
from narrowcast_core.attention import context
from narrowcast_core.checks import check_choice, check_integer, check_size
from narrowcast_core.host import Array


class ReorderStrategy(enum.Enum):
    """How tokens are dealt to `n` devices, so that a causal mask leaves each the same work.

    DualChunkSwap gives device `i` chunks `i` and `2n - 1 - i` of `2n`. Striped, which is for packed
    rows, deals them out in turn.
    """

    DualChunkSwap = 0
    Striped = 1


def _reorder(x: Array, strategy: Any, size: Any, axis: Any, stripe: Any, inverse: bool) -> Array:
    x = jnp.asarray(x)
    check_choice("strategy", strategy, tuple(ReorderStrategy))
    size = check_size("cp_size", size)
    axis = check_integer("seq_dim", axis, -x.ndim, x.ndim - 1) % x.ndim
    total = x.shape[axis]
    if strategy is ReorderStrategy.DualChunkSwap:
        if stripe is not None:
            raise ValueError(f"stripe_size={stripe!r} goes only with ReorderStrategy.Striped")
        context.check_length(f"axis {axis}", total, size)
    else:
        stripe = 1 if stripe is None else check_size("stripe_size", stripe)
        if total % (size * stripe):
            raise ValueError(
                f"with cp_size={size} and stripe_size={stripe}, axis {axis} must be a multiple of "
                f"{size * stripe} tokens long; got {total}. Pad it"
            )

    def permute(x: Array) -> Array:
        if stripe is None:
            order = dual_chunks(total, size)
        else:
            turns = jnp.arange(total).reshape(total // (size * stripe), size, stripe)
            order = turns.swapaxes(0, 1).reshape(total)
        return jnp.take(x, jnp.argsort(order) if inverse else order, axis, unique_indices=True)

    return _partition.keeping_split(permute, x)


def reorder_causal_load_balancing(
    tensor: Array,
    strategy: ReorderStrategy,
    cp_size: int,
    seq_dim: int,
    stripe_size: int | None = None,
) -> Array:
    """Puts whole rows in the order that `context_parallel_causal_load_balanced=True` expects.

    `stripe_size` is how many tokens Striped deals at a time; by default, one.
    """
    return _reorder(tensor, strategy, cp_size, seq_dim, stripe_size, False)


def inverse_reorder_causal_load_balancing(
    tensor: Array,
    strategy: ReorderStrategy,
    cp_size: int,
    seq_dim: int,
    stripe_size: int | None = None,
) -> Array:
    """Undoes `reorder_causal_load_balancing` with the same arguments."""
    return _reorder(tensor, strategy, cp_size, seq_dim, stripe_size, True)
