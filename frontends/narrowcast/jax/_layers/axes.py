"""The logical names of the axes in a transformer."""

from typing import Any

from narrowcast.jax import _logical
from narrowcast.jax._constraints import entries_for
from narrowcast.jax._layers.shards import tensor_group
from narrowcast.jax._logical import BATCH_AXES, HIDDEN_AXES, SEQLEN_CP_AXES, SEQLEN_TP_AXES
from narrowcast.jax._mesh import current_mesh, devices_along
from narrowcast.jax._overlap import (
    GATHER,
    NOT_OVERLAPPED,
    SCATTER,
    CollectiveOpSet,
    noop_collective_op_set,
)
from narrowcast_core.layers.transformer import Heads

FSDP = _logical.W_FSDP_AXES
TENSOR = _logical.W_TP_AXES
JOINED = _logical.W_JOINED_AXES
WHOLE = _logical.W_NO_SHARD_AXES
HEAD = _logical.HEAD_AXES

NORM = {"scale_axes": (WHOLE,), "ln_bias_axes": (WHOLE,)}

_TOKENS = BATCH_AXES, (_logical.SEQLEN_AXES, SEQLEN_CP_AXES)


def _arranged(names: tuple[Any, Any], last: str, transposed: bool) -> tuple[Any, ...]:
    return *names[:: -1 if transposed else 1], last


def between_products(sequence_parallel: bool, transposed: bool = False) -> tuple[Any, ...]:
    """Of the residual stream, where the norms and the dropout work."""
    names = (BATCH_AXES, (SEQLEN_CP_AXES, SEQLEN_TP_AXES)) if sequence_parallel else _TOKENS
    return _arranged(names, HIDDEN_AXES, transposed)


def first_input(transposed: bool = False) -> tuple[Any, ...]:
    """Of what a branch's first products read."""
    return _arranged(_TOKENS, HIDDEN_AXES, transposed)


def last_input(transposed: bool = False) -> tuple[Any, ...]:
    """Of what its last product reads."""
    return _arranged(_TOKENS, _logical.HIDDEN_TP_AXES, transposed)


def check_heads(heads: Heads) -> None:
    """No device may hold a part of a head."""
    group = tensor_group()
    for entry in [(group.name,)] if group else entries_for("the heads", [0], [TENSOR]):
        if heads.groups % (devices := devices_along(current_mesh(), entry)):
            raise ValueError(
                f"the {devices} devices along {entry} cannot split {heads.queries} heads in "
                f"{heads.groups} groups; make num_attention_heads and num_gqa_groups multiples of "
                f"{devices}, or change the mesh"
            )


def collective_op_sets(layer: Any) -> tuple[CollectiveOpSet, ...]:
    """For the first products of one of its branches, and for the last."""
    if not layer.overlap_collectives:
        return NOT_OVERLAPPED if layer.enable_sequence_parallel else (noop_collective_op_set,) * 2
    if not layer.enable_sequence_parallel:
        raise ValueError("overlap_collectives=True needs enable_sequence_parallel=True")
    return GATHER, SCATTER
