"""The values of an argument, where the host can check them."""

from typing import Any

import jax
import numpy as np

from narrowcast.jax._host import device_of


def read(x: Any, *, wait: bool = False) -> Any:
    """As a NumPy array. None if it is traced, or lies partly in another process.

    None too if it is on a GPU, unless the caller will `wait` for that.
    """
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(x)):
        return None
    if isinstance(x, jax.Array):
        whole = x.is_fully_addressable or x.is_fully_replicated
        if not whole or not (wait or device_of(x).kind == "cpu"):
            return None
    return np.asarray(x)
