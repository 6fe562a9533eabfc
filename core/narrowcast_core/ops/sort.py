"""Where each row goes: the `slots` that `ops/permute.py` moves rows by."""

from dataclasses import dataclass

from narrowcast_core.host import Array, Arrays, Host, Spec, Specs
from narrowcast_core.ops.op import Axes, Op
from narrowcast_core.ops.permute import owners

LOST = 2**31 - 1
"""The slot of a copy that a wrong index or size has no row for."""
INDICES = "int32", "int64"
MASKS = "bool", "uint8", *INDICES


def starts_of(host: Host, sizes: Array) -> Array:
    return host.astype(host.xp.cumsum(sizes, 0), host.spec(sizes).dtype) - sizes


def ranks(host: Host, keys: Array, kept: Array) -> Array:
    """The place of each kept key in a stable sort of those, and -1 for the others."""
    xp, flat = host.xp, host.astype(host.xp.where(kept, keys, LOST), "int32").reshape(-1)
    order = host.astype(xp.argsort(flat, stable=True), "int32")
    return xp.where(kept, owners(host, order, flat.shape[0]).reshape(keys.shape), -1)


@dataclass(frozen=True, eq=False)
class SortByExpert(Op):
    """Choices -> their slots, and int32 `[experts]`: how many rows each expert has.

    The choices are a mask `[tokens, experts]` or, if `indexed`, the experts' numbers
    `[tokens, k]`, where a negative one is no choice. An expert's rows keep the tokens' order.
    """

    experts: int
    indexed: bool

    def infer(self, specs: Specs) -> Specs:
        (choices,), dtypes = specs, INDICES if self.indexed else MASKS
        if (
            choices is None
            or len(choices.shape) != 2
            or choices.dtype not in dtypes
            or not (self.indexed or choices.shape[1] == self.experts)
        ):
            raise ValueError(f"{self} takes a matrix of {' or '.join(dtypes)}; got {choices}")
        return Spec(choices.shape, "int32"), Spec((self.experts,), "int32")

    def reference(self, host: Host, arrays: Arrays) -> Arrays:
        xp, (choices,) = host.xp, arrays
        if not self.indexed:
            hits = host.astype(choices != 0, "int32")
            counts = host.astype(hits.sum(0), "int32")
            return xp.where(
                hits > 0, starts_of(host, counts)[None] + starts_of(host, hits), -1
            ), counts
        kept = (choices >= 0) & (choices < self.experts)
        bins = host.astype(xp.where(kept, choices, self.experts), "int32").reshape(-1)
        counts = host.add_rows(xp.ones_like(bins), bins, self.experts + 1)[: self.experts]
        return xp.where(choices >= self.experts, LOST, ranks(host, choices, kept)), counts

    def axes(self, specs: Specs) -> Axes:
        return Axes(("..",), ("..", "."), {})


@dataclass(frozen=True, eq=False)
class SortChunks(Op):
    """Sizes, order, room -> `[rows, 1]`: the row that each comes from, with the chunks in `order`.

    `room` is any vector with an entry for each row. Rows past the last chunk get -1. Every row is
    `LOST` if the chunks do not fit, or `order` names one that does not exist or changes their
    total; and so are those of a chunk that it names twice.
    """

    def infer(self, specs: Specs) -> Specs:
        sizes, order, room = specs
        if not (
            sizes
            and order
            and room
            and len(sizes.shape) == len(room.shape) == 1
            and sizes.shape == order.shape
            and sizes.dtype in INDICES
            and order.dtype in INDICES
        ):
            raise ValueError(
                "the chunks' sizes and their order must be integer vectors of one length; "
                f"got {sizes} and {order}"
            )
        return (Spec((room.shape[0], 1), "int32"),)

    def reference(self, host: Host, arrays: Arrays) -> Arrays:
        xp, (sizes, order, room) = host.xp, arrays
        count, rows = sizes.shape[0], room.shape[0]
        row = host.arange(rows, sizes)
        if count == 0:
            return (xp.full_like(row, -1)[:, None],)
        wrong = ((sizes < 0) | (sizes > rows) | (order < 0) | (order >= count)).any()
        sizes = host.astype(xp.clip(sizes, 0, rows), "int32")
        order = host.astype(xp.clip(order, 0, count - 1), "int32")
        starts, moved = starts_of(host, sizes), starts_of(host, sizes[order])
        ends, moved_ends = starts + sizes, moved + sizes[order]
        # A sum that overflows has passed `rows` before, or is negative.
        wrong |= ((ends > rows) | (ends < 0) | (moved_ends < 0)).any() | (
            ends[-1] != moved_ends[-1]
        )
        place = xp.clip(xp.searchsorted(moved_ends, row, side="right"), 0, count - 1)
        twice = host.add_rows(xp.ones_like(order), order, count)[order] > 1
        source = xp.where(twice[place], LOST, (starts[order] - moved)[place] + row)
        return (xp.where(wrong, LOST, xp.where(row < ends[-1], source, -1))[:, None],)

    def axes(self, specs: Specs) -> Axes:
        return Axes((".", ".", "."), ("..",), {})
