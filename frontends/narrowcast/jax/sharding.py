"""Names for the axes of a device mesh."""

from dataclasses import dataclass

__all__ = ["MeshResource"]


@dataclass(frozen=True)
class MeshResource:
    """Which mesh axis serves each kind of parallelism.

    It is only a hint: the layers follow the shardings of their operands.
    """

    dp_resource: str | None = None
    tp_resource: str | None = None
    tpsp_resource: str | None = None
    fsdp_resource: str | None = None
    pp_resource: str | None = None
    cp_resource: str | None = None
    ep_resource: str | None = None
