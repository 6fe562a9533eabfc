"""Delayed state, between Flax's named arrays and the rows that PyTorch holds.

PyTorch updates its scales as a step ends, and JAX as the next begins.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from narrowcast.interop._rows import tensor
from narrowcast.jax import _delayed, _state
from narrowcast.jax._host import capabilities
from narrowcast_core.layers.fused import Fused
from narrowcast_core.numerics.delayed import AMAX, FITTED, MULTIPLIER
from narrowcast_core.plan import Recipe
from narrowcast_core.recipes import DelayedScaling


def to_flax(rows: Tensor) -> dict[str, Any]:
    values = rows.numpy()
    state = {"uses": np.ones(1, np.float32), "fitted_to": values[:, FITTED].copy()}
    for name, row in zip(_state.TENSORS, values, strict=True):
        state[f"{name}_scale"] = row[MULTIPLIER, None].copy()
        state[f"{name}_amax_history"] = row[AMAX:].copy()
    return state


def _updated(state: Mapping[str, Any], recipe: Recipe | None) -> Tensor:
    recipe = recipe or DelayedScaling(amax_history_len=len(state["x_amax_history"]))
    plan = capabilities().resolve(recipe, emulate=True)
    state = _delayed.begin(plan.history, Fused(plan, "float32").delayed_maxima(), dict(state))[0]
    rows = (
        (
            state[f"{name}_scale"],
            np.asarray(state["fitted_to"])[i, None],
            state[f"{name}_amax_history"],
        )
        for i, name in enumerate(_state.TENSORS)
    )
    return tensor([np.concatenate(row) for row in rows])


def from_flax(states: Sequence[Mapping[str, Any]], recipe: Recipe | None) -> Tensor:
    """Several layers that become one give it the largest amaxes, and the smallest scales."""
    rows = torch.stack([_updated(state, recipe) for state in states])
    merged, fitted = rows.amax(0), rows[..., FITTED] > 0
    smallest = rows[..., MULTIPLIER].where(fitted, torch.inf).amin(0)
    merged[:, MULTIPLIER] = smallest.where(fitted.any(0), merged[:, MULTIPLIER])
    return merged
