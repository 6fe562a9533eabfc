"""Transformer Engine's logical axis names, and the mesh axes that they stand for."""

from collections.abc import Iterable
from typing import Any

from narrowcast.jax._mesh import global_mesh_resource, is_active

BATCH_AXES = "nvte_batch"
SEQLEN_AXES = "nvte_seqlen"
SEQLEN_TP_AXES = "nvte_seqlen_tp"
SEQLEN_CP_AXES = "nvte_seqlen_cp"
HEAD_AXES = "nvte_head"
HIDDEN_AXES = "nvte_hidden"
HIDDEN_TP_AXES = "nvte_hidden_tp"
JOINED_AXES = "nvte_joined"
W_NO_SHARD_AXES = "nvte_w_no_shard"
W_FSDP_AXES = "nvte_w_fsdp"
W_TP_AXES = "nvte_w_tp"
W_JOINED_AXES = "nvte_w_joined"


def _own_rules() -> dict[str, str | None]:
    resource = global_mesh_resource()
    fsdp, tpsp = resource.fsdp_resource, resource.tpsp_resource
    tensor = tpsp if is_active(tpsp) else resource.tp_resource
    return {
        BATCH_AXES: fsdp if is_active(fsdp) else resource.dp_resource,
        SEQLEN_AXES: None,
        SEQLEN_TP_AXES: tpsp,
        SEQLEN_CP_AXES: resource.cp_resource,
        HEAD_AXES: tensor,
        HIDDEN_AXES: None,
        HIDDEN_TP_AXES: tensor,
        JOINED_AXES: None,
        W_NO_SHARD_AXES: None,
        W_FSDP_AXES: fsdp,
        W_TP_AXES: tensor,
        W_JOINED_AXES: None,
    }


def extend_logical_axis_rules(rules: Iterable[tuple[str, Any]]) -> tuple[tuple[str, Any], ...]:
    """`rules`, then one for each name in `sharding` that they lack, from the `MeshResource`.

    Call it inside `autocast` or `global_shard_guard`, and give the result to Flax's
    `logical_axis_rules`.
    """
    given = tuple(rules)
    for rule in given:
        if not isinstance(rule, tuple | list) or len(rule) != 2 or not isinstance(rule[0], str):
            raise ValueError(
                f"each rule must be a logical name and its mesh axes, such as ('batch', 'data'); "
                f"got {rule!r}"
            )
    named = {name for name, _ in given}
    own = (rule for rule in _own_rules().items() if rule[0] not in named)
    return *((name, axes) for name, axes in given), *own
