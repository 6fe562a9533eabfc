"""From the groups' sizes to the slabs that hold their rows."""

from dataclasses import dataclass
from typing import NamedTuple

from narrowcast_core.host import Array, Arrays, Host, Spec, Specs
from narrowcast_core.ops.op import Axes, Op

SLAB = 128
GROUP, START, END, ORIGIN = range(4)
MAX_GROUPS = 4096


class Groups(NamedTuple):
    """All are int32.

    Args:
        slabs: for each, its group; its first row and the one past its last; and how many rows of
            the group come before it. Rows past the last group fill slabs of one more group, which
            has no weight. So do slabs that are not needed, with no rows.
        spans: for each group, its first slab and the one past its last.
        places: for each row, `SLAB` times its slab, plus its row in that.
    """

    slabs: Array
    spans: Array
    places: Array


class Unsplit(Op):
    """Where a row belongs depends on all the sizes, so each device needs the whole arrays."""

    def axes(self, specs: Specs) -> Axes:
        inputs, outputs = (
            tuple("." * len(spec.shape) if spec else "" for spec in side)
            for side in (specs, self.infer(specs))
        )
        return Axes(inputs, outputs, {})


def length(spec: Spec | None) -> int:
    if spec is None:
        raise ValueError("a grouped op needs the tables that `Slabs` makes")
    return spec.shape[0]


@dataclass(frozen=True, eq=False)
class Slabs(Unsplit):
    """The sizes, and any array with a row for each row -> `Groups`.

    A negative size counts as 0, and the groups end where the rows do.
    """

    def infer(self, specs: Specs) -> Specs:
        sizes, rows = specs[0], length(specs[1])
        if sizes is None or len(sizes.shape) != 1 or sizes.dtype not in ("int32", "int64"):
            raise ValueError(f"the groups' sizes must be a vector of int32 or int64; got {sizes}")
        if not 0 < (groups := sizes.shape[0]) <= MAX_GROUPS:
            raise ValueError(f"there must be from 1 to {MAX_GROUPS} groups; got {groups}")
        fewer = (groups + rows - abs(groups - rows)) // 2  # `min` must know a symbolic size.
        most = (rows + (SLAB - 1) * (fewer + 1)) // SLAB + 1
        return Spec((most, 4), "int32"), Spec((groups, 2), "int32"), Spec((rows,), "int32")

    def reference(self, host: Host, arrays: Arrays) -> Arrays:
        xp, sizes, rows = host.xp, arrays[0], arrays[1].shape[0]
        slab = host.arange(length(self.infer(tuple(map(host.spec, arrays)))[0]), sizes)
        row = host.arange(rows, sizes)
        ends = xp.clip(xp.cumsum(xp.clip(sizes, 0, rows), 0), 0, rows)
        ends = xp.concatenate([ends, xp.full_like(ends[:1], rows)])
        starts = xp.concatenate([xp.zeros_like(ends[:1]), ends[:-1]])
        counts = (ends - starts + SLAB - 1) // SLAB
        lasts = xp.cumsum(counts, 0)
        firsts = lasts - counts

        group = (lasts[None, :-1] <= slab[:, None]).sum(1)
        origin = (slab - host.rows(firsts, group)) * SLAB
        end = host.rows(ends, group)
        start = xp.minimum(host.rows(starts, group) + origin, end)
        slabs = xp.stack([group, start, xp.minimum(start + SLAB, end), origin], 1)
        places = row + host.rows(firsts * SLAB - starts, (ends[None, :] <= row[:, None]).sum(1))
        spans = xp.stack([firsts[:-1], lasts[:-1]], 1)
        return tuple(host.astype(table, "int32") for table in (slabs, spans, places))


def owner(host: Host, slab: Array, groups: int) -> tuple[Array, Array]:
    """A group that is in range, and whether it is the slab's own."""
    return host.xp.clip(slab[GROUP], 0, groups - 1), slab[GROUP] < groups


def cut(host: Host, x: Array, slabs: Array, groups: int) -> Array:
    """`[rows, cols]` as `[slabs, SLAB, cols]`. Rows that no group has are left out."""
    rows, cols = x.shape
    index = slabs[:, START, None] + host.arange(SLAB, slabs)[None, :]
    kept = (index < slabs[:, END, None]) & (slabs[:, GROUP, None] < groups)
    return host.rows(host.pad(x, rows + 1, cols), host.xp.where(kept, index, rows))


def join(host: Host, x: Array, slabs: Array, places: Array, groups: int) -> Array:
    """The inverse of `cut`. Rows that no group has are zeros."""
    x = host.xp.where(slabs[:, GROUP, None, None] < groups, x, 0)
    return host.rows(x.reshape(x.shape[0] * SLAB, x.shape[2]), places)
