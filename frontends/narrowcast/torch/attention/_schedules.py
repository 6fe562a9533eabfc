"""Which keys a rank's queries meet, in what order, and how those keys and their gradients travel.

A schedule is made for one pass, from this rank's operands and the sequences of the whole rows.
Nothing that another rank sent is kept for the backward pass, which fetches it again.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from narrowcast.torch.attention._arithmetic import ARITHMETIC
from narrowcast.torch.attention._blocks import Block, Part, select
from narrowcast.torch.attention._sequences import Side, Sides
from narrowcast_core.attention import context
from narrowcast_core.attention.call import UNBOUNDED, Call
from narrowcast_core.attention.context import Pair
from narrowcast_core.attention.operands import Operands
from narrowcast_core.attention.visibility import key_range
from narrowcast_core.collectives import Group

_wire = ARITHMETIC.collectives
Differentiate = Callable[[Block], tuple[Tensor, Tensor]]


def _total(side: Side) -> int:
    return side.tokens.position.shape[1]  # type: ignore[no-any-return]


def _restoring(side: Side, size: int) -> Tensor:
    return context.restoring(ARITHMETIC, _total(side), size, side.bounds, side.spans)[0].long()  # type: ignore[no-any-return]


def _chunks(side: Side, chunks: Tensor, count: int) -> Tensor:
    """A row of tokens for each of `chunks`."""
    given = _total(side), chunks[:, None], count, side.bounds, side.spans
    return context.in_chunk(ARITHMETIC, *given).long()  # type: ignore[no-any-return]


class Local:
    """One block, of this rank's own keys."""

    def __init__(self, call: Call, x: Operands, sides: Sides, group: Group) -> None:
        self.call, self.x, self.sides, self.group = call, x, sides, group
        self.rank = _wire.index(group) if group.name else 0
        self.halved = call.banded and group.size > 1
        """Whether ranks' tokens go in halves, so that hidden ones can be left out."""
        self.parts = self.parts_of(sides[0], self.rank, self.rank + 1)
        """Of this rank's queries."""
        self.places = self.places_of(sides[0], self.parts)

    def parts_of(self, side: Side, first: int, last: int) -> list[Part]:
        """Of the ranks in that range, one after another."""
        size, ranks = self.group.size, torch.arange(first, last, device=side.bounds.device)
        if self.halved:
            index = _chunks(side, torch.stack(context.chunks(ranks, size), 1).flatten(), 2 * size)
        else:
            index = context.held(ARITHMETIC, _total(side), ranks[:, None], size, ranks, side.spans)
        return select(self.call, side, index)

    def places_of(self, side: Side, parts: list[Part]) -> list[Tensor]:
        """Where this rank has the tokens of its parts."""
        order, first = (
            _restoring(side, self.group.size),
            _total(side) // self.group.size * self.rank,
        )
        return [order[part.where] - first for part in parts]

    def _blocks(self, key: Tensor, value: Tensor) -> Iterator[tuple[Block, Tensor]]:
        """From all the ranks' keys and values, `[tokens, b, g, d]`; and which of them each has."""
        side, size, call = self.sides[1], self.group.size, self.call
        order, total = _restoring(side, size), _total(side)
        for part, chunk in enumerate(context.chunks(self.rank, size)[: len(self.parts)]):
            width, overhang = total // (2 * size), 0
            if not self.halved:
                index = torch.arange(total, device=order.device)
            elif call.sequences == "whole":
                low, high = key_range(call, chunk * width, (chunk + 1) * width, total, total)
                index = torch.arange(low, high, device=order.device)
                overhang = high - (chunk + 1) * width
            else:
                earlier = torch.arange(chunk + 1, device=order.device)
                index = _chunks(side, earlier, 2 * size).flatten().sort().values
            (keys,) = select(call, side, index[None])
            rows = order[keys.where]
            k, v = (a.transpose(0, 1).index_select(1, rows) for a in (key, value))
            yield Block(call, part, keys, k, v, overhang=overhang), rows

    def _fetch(self) -> Sequence[Tensor]:
        return self.x.key.transpose(0, 1), self.x.value.transpose(0, 1)

    def _return(self, totals: Sequence[Tensor]) -> Sequence[Tensor]:
        return totals

    def forward(self, run: Callable[[Block], None]) -> None:
        for block, _ in self._blocks(*self._fetch()):
            run(block)

    def backward(self, run: Differentiate) -> Sequence[Tensor]:
        """The gradients of this rank's key and value."""
        fetched = self._fetch()
        totals = [a.new_zeros(a.shape, dtype=torch.float32) for a in fetched]
        for block, rows in self._blocks(*fetched):
            for total, term in zip(totals, run(block), strict=True):
                total.index_add_(0, rows, term.transpose(0, 1).float())
        return [total.transpose(0, 1) for total in self._return(totals)]


def _waited(started: Sequence[Any]) -> list[Tensor]:
    return [_wire.wait(each) for each in started]


class Gathered(Local):
    """All the keys come at once, and each half of the queries meets those within its reach."""

    def _fetch(self) -> Sequence[Tensor]:
        return _waited([_wire.all_gather(a, self.group) for a in super()._fetch()])

    def _return(self, totals: Sequence[Tensor]) -> Sequence[Tensor]:
        return _waited([_wire.reduce_scatter(total, self.group) for total in totals])


class Ring(Local):
    """Each rank's keys go round, and the next are on their way while these are used."""

    def __init__(self, call: Call, x: Operands, sides: Sides, group: Group) -> None:
        super().__init__(call, x, sides, group)
        self.keys = self.parts_of(sides[1], 0, group.size)
        count = len(self.parts)
        self.key_places = torch.stack(
            self.places_of(sides[1], self.keys[self.rank * count :][:count])
        )
        self.own = [
            torch.stack([a.index_select(1, place) for place in self.key_places])
            for a in (x.key, x.value)
        ]
        """The key and the value, as `[parts, b, tokens, g, d]`."""

    def _shift(self, arrays: Sequence[Tensor]) -> list[Any]:
        return [_wire.shift(a, self.group) for a in arrays]

    def _pairs(self, owner: int) -> Sequence[Pair]:
        if not self.halved:
            return [Pair(0, 0, self.call.banded)]
        return context.OWN_PAIRS if owner == self.rank else context.visiting_pairs(self.rank, owner)

    def _block(self, owner: int, pair: Pair, held: Sequence[Tensor]) -> Block:
        call = self.call if pair.diagonal else self.call._replace(right=UNBOUNDED)
        name = owner * len(self.parts) + pair.keys
        key, value = (a[pair.keys] for a in held)
        return Block(call, pair.queries, self.keys[name], key, value, name)

    def _steps(self) -> Iterator[tuple[int, Sequence[Tensor]]]:
        """Whose keys and values are here, and those."""
        held: Sequence[Tensor] = self.own
        for step in range(self.group.size):
            coming = self._shift(held) if step + 1 < self.group.size else []
            yield context.source(self.rank, step, self.group.size), held
            held = _waited(coming)

    def forward(self, run: Callable[[Block], None]) -> None:
        for owner, held in self._steps():
            for pair in self._pairs(owner):
                run(self._block(owner, pair, held))

    def backward(self, run: Differentiate) -> Sequence[Tensor]:
        """The other ranks' terms follow the keys, a step behind, and so arrive home last."""

        def terms(owner: int, pairs: Sequence[Pair], held: Sequence[Tensor]) -> list[Any]:
            return [(pair.keys, run(self._block(owner, pair, held))) for pair in pairs]

        def summed(coming: list[Any], found: list[Any]) -> list[Tensor]:
            totals = _waited(coming) or [torch.zeros_like(a, dtype=torch.float32) for a in self.own]
            for part, pair in found:
                for total, term in zip(totals, pair, strict=True):
                    total[part] += term
            return totals

        # One of the rank's own blocks is put off, to overlap the last transfer.
        early, late = self._pairs(self.rank)[:2], self._pairs(self.rank)[2:]
        coming: list[Any] = []
        for owner, held in self._steps():
            if owner == self.rank:
                home = terms(owner, early, held)
            else:
                coming = self._shift(summed(coming, terms(owner, self._pairs(owner), held)))
        totals = summed(coming, home + terms(self.rank, late, self.own))
        rows = (total.transpose(0, 1).flatten(1, 2).to(self.x.key.dtype) for total in totals)
        return [torch.empty_like(a).index_copy_(1, self.key_places.flatten(), a) for a in rows]


SCHEDULES = {"local": Local, "all_gather": Gathered, "p2p": Ring}
