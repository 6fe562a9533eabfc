"""Names for what the layers save, by which a `jax.checkpoint` policy can keep or offload it."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name

from narrowcast_core.host import Arrays

SAVED_NAMES = "narrowcast_input", "narrowcast_weight", "narrowcast_hidden"


def named(saved: Arrays, roles: Sequence[str | None]) -> Arrays:
    """`roles` are those of the first arrays."""

    def name(x: Any, role: str | None) -> Any:
        return (
            jax.tree.map(lambda leaf: checkpoint_name(leaf, f"narrowcast_{role}"), x) if role else x
        )

    return tuple(map(name, saved, itertools.chain(roles, itertools.repeat(None))))
