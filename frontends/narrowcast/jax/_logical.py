"""Transformer Engine's logical axis names, and the mesh axes that they stand for."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from flax.linen import get_logical_axis_rules, logical_to_mesh_axes

from narrowcast.jax._mesh import (
    Entry,
    MeshResource,
    check_axes,
    current_mesh,
    global_mesh_resource,
    is_active,
    names_in,
)

Logical: TypeAlias = Sequence[Any] | None
"""For each axis of an array: a logical name, several that split it together, or None."""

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
W_EXPERT_AXES = "nvte_w_expert"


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
        W_EXPERT_AXES: resource.ep_resource,  # Before those that may ask for the same mesh axis.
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


def resolve(axes: Logical) -> list[Entry]:
    """The mesh axes for each name; nothing at all unless there is a mesh, and a rule that applies.

    Flax's rules come first. A name that has none is left to the partitioner, and so is a batch that
    they do not split.
    """
    mesh = current_mesh()
    if not axes or mesh.empty:
        return []
    if isinstance(axes, str):
        raise TypeError(f"logical axes are a tuple, with a name for each axis; got {axes!r}")
    resource, rules = global_mesh_resource(), list(get_logical_axis_rules())
    if resource != MeshResource():
        rules = list(extend_logical_axis_rules(rules))
    flat = [name for each in axes for name in names_in(each)]
    known = {name for name, _ in rules}
    mapped = dict(zip(flat, map(names_in, logical_to_mesh_axes(flat, rules) or ()), strict=True))
    for name, mesh_axes in mapped.items():
        check_axes(f"the rule for the logical axis {name!r}", mesh_axes, mesh)
    if not rules or (
        flat and not any(mapped.values()) and not known & set(flat) - set(_own_rules())
    ):
        return []
    data, fsdp = resource.dp_resource, resource.fsdp_resource
    if data and mapped.get(BATCH_AXES) == (fsdp,) and (data,) not in mapped.values():
        mapped[BATCH_AXES] = data, *mapped[BATCH_AXES]  # Else its devices would repeat one another.

    def entry(each: Any) -> Entry:
        names = names_in(each)
        found = tuple(axis for name in names for axis in mapped[name])
        free = (names and not known.intersection(names)) or (each == BATCH_AXES and not found)
        # The layers' own sequence: unless it must be gathered, it stays as the caller has split it.
        loose = isinstance(each, tuple) and not found and not is_active(resource.tpsp_resource)
        return None if free or loose else found

    return [entry(each) for each in axes]
