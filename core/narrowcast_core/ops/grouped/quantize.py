"""Quantizing each group's rows, or each group's weight, as if it were alone."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace

from narrowcast_core.checks import UnsupportedError
from narrowcast_core.host import Array, Arrays, Host, Spec, Specs
from narrowcast_core.numerics import delayed
from narrowcast_core.numerics.delayed import TENSORS
from narrowcast_core.ops.grouped import stacks
from narrowcast_core.ops.grouped.slabs import ORIGIN, SLAB, Unsplit, cut, length, owner
from narrowcast_core.ops.prologue import PLAIN
from narrowcast_core.ops.quantize import STATE, SUMS, Quantize

REST = 7
"""Where the operands of the prologue, or the parts, begin."""


@dataclass(frozen=True, eq=False)
class GroupedQuantize(Unsplit):
    """`each`, for every group. Its results are stacks, and the column sums are `[groups, cols]`.

    Operands: the first five of `Quantize`; `slabs` and `spans`; any further ones of the prologue.
    Without those two tables it quantizes weights: `x` is `[groups, rows, cols]` or, if they come in
    parts, the first of them, and all of them follow.

    Group `g` has row `each.row + 3 * g` of the state. A note has an entry for each group if it
    spans rows, and otherwise for each member. Slabs that no group has are left undefined.
    """

    each: Quantize
    groups: int

    @property
    def delayed_max(self) -> float:
        return self.each.delayed_max

    @property
    def slots(self) -> range:
        return range(self.each.row, self.each.row + TENSORS * self.groups, TENSORS)

    @functools.cached_property
    def plain(self) -> Quantize:
        """Of one member, once its values are known."""
        return replace(self.each, prologue=PLAIN)

    def sizes(self, specs: Specs) -> tuple[int, int, Spec]:
        """The members, the groups, and one member's values."""
        x, (slabs, spans), rest = specs[0], specs[5:REST], specs[REST:]
        if slabs is None:
            count, one = stacks.members(rest or (x,), 1)
            return count, count, PLAIN.infer(one)
        for cast, side in (self.each.rows, 0), (self.each.cols, 1):
            if cast and SLAB % (cast.block[side] or 1):
                raise UnsupportedError(
                    f"along a group's rows, a block's side must divide {SLAB}; got {cast.block}"
                )
        (_, cols), dtype = self.each.prologue.infer((x, *rest))
        return length(slabs), length(spans), Spec((SLAB, cols), dtype)

    @functools.cached_property
    def shared(self) -> tuple[bool, ...]:
        """For each copy, whether all of a group's members have the same note."""
        pairs = zip((self.each.rows, self.each.cols), self.each.amax.spanned(), strict=True)
        return tuple(bool(cast and cast.delayed) or "r" in axes for cast, axes in pairs)

    def notes(self, specs: Specs) -> Specs:
        count, groups, one = self.sizes(specs)
        pairs = zip(self.plain.notes((one,)), self.shared, strict=True)
        return tuple(stacks.stacked(groups if each else count, (note,))[0] for note, each in pairs)

    def infer(self, specs: Specs) -> Specs:
        op, (state, key), notes = self.plain, specs[1:3], self.notes(specs)
        count, groups, one = self.sizes(specs)
        if groups != self.groups:
            raise ValueError(f"there are operands for {groups} groups, not {self.groups}")
        if specs[3:5] != (notes if op.resumed else (None, None)):
            raise ValueError(f"the given notes {specs[3:5]} are not those of {specs[0]}")
        alone = op.infer((one, state, key, *(op.notes((one,)) if op.resumed else (None, None))))
        if state and op.delayed_max and state.shape[0] <= self.slots[-1]:
            raise ValueError(f"a state of {state.shape[0]} rows is too small for {groups} groups")
        copies = list(stacks.stacked(count, alone[:STATE]))
        if op.deferred is not None:
            copies[3 * op.deferred + 1] = notes[op.deferred]
        return *copies, alone[STATE], *stacks.stacked(groups, alone[SUMS:])

    def updates(self, specs: Specs) -> Mapping[int, int]:
        return self.each.updates(specs)

    def reference(self, host: Host, arrays: Arrays) -> Arrays:
        op, (state, key), slabs, rest = self.plain, arrays[1:3], arrays[5], arrays[REST:]
        specs = tuple(None if x is None else host.spec(x) for x in arrays)
        count, groups, _ = self.sizes(specs)
        if slabs is None:
            (x,) = stacks.whole(host, rest or arrays[:1], 1)
            index = host.arange(count, x)
            slabs = host.xp.stack([index, *[index * 0] * ORIGIN], 1)
        else:
            x = host.settle(self.each.prologue.evaluate(host, (arrays[0], *rest)))
            x = cut(host, x, slabs, groups)
        notes = arrays[3:5] if op.resumed else self._notes(host, x, slabs, state, groups)
        encode = replace(op, sums=None, resumed=True)

        def step(_: Arrays, member: Arrays) -> tuple[Arrays, Arrays]:
            values, slab, *own = member
            group = owner(host, slab, groups)[0]
            pairs = zip(stacks.pick(host, by_group, group), own, strict=True)
            given = (mine if ours is None else ours for ours, mine in pairs)
            moved = None
            if op.stochastic:
                moved = key + slab[ORIGIN] * host.constant([0, 0, 1, 0], "int32", key)
            return (), encode.reference(host, (values, None, moved, *given))[:STATE]

        by_group, by_member = (
            tuple(
                n if shared == kind else None for n, shared in zip(notes, self.shared, strict=True)
            )
            for kind in (True, False)
        )
        copies = list(host.scan(step, (), (x, slabs, *by_member))[1])
        if op.deferred is not None:
            copies[3 * op.deferred + 1] = notes[op.deferred]
        sums = None
        if op.sums:
            each = host.astype(x, "float32").sum(1)
            sums = host.astype(_by_group(host, host.xp.add, each, slabs, groups), op.sums)
        return (
            *copies,
            self._record(host, x, slabs, state, groups) if op.delayed_max else None,
            sums,
        )

    def _notes(self, host: Host, x: Array, slabs: Array, state: Array, groups: int) -> Arrays:
        op, notes = self.plain, []
        found = host.scan(lambda _, member: ((), op.amax.reference(host, member)), (), (x,))[1]
        for cast, amax, shared in zip((op.rows, op.cols), found, self.shared, strict=True):
            if cast and cast.delayed:
                rows = state[op.row :: TENSORS][:groups]
                amax = delayed.current_multiplier(host, rows, cast.element.max)[:, None]
            elif shared:
                amax = _by_group(host, host.xp.maximum, amax, slabs, groups)
            notes.append(amax)
        return tuple(notes)

    def _record(self, host: Host, x: Array, slabs: Array, state: Array, groups: int) -> Array:
        xp = host.xp
        size = xp.nan_to_num(xp.abs(host.astype(x, "float32")), nan=0.0, posinf=0.0)
        amax = _by_group(host, xp.maximum, xp.amax(size, (1, 2)), slabs, groups)
        row = host.arange(state.shape[0], state) - self.each.row
        ours = (row >= 0) & (row < TENSORS * groups) & (row % TENSORS == 0)
        here = ours[:, None] & (host.arange(state.shape[1], state) == delayed.AMAX)[None, :]
        seen = host.rows(amax, xp.clip(row // TENSORS, 0, groups - 1))
        return xp.where(here, xp.maximum(state, seen[:, None]), state)


def _by_group(host: Host, combine: Array, each: Array, slabs: Array, groups: int) -> Array:
    """From an fp32 value for each member. Those of slabs that no group has are zeros."""

    def step(total: Arrays, member: Arrays) -> tuple[Arrays, Arrays]:
        group = owner(host, member[1], groups)[0]
        return (host.put(total[0], group, combine(host.rows(total[0], group), member[0])),), ()

    return host.scan(step, (stacks.zeros(host, (groups, *each.shape[1:]), each),), (each, slabs))[
        0
    ][0]
