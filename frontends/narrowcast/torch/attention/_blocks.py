"""Runs the blocks that a schedule hands it, and adds up their results in fp32."""

import functools
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from narrowcast.torch import _seeds
from narrowcast.torch.attention import _varlen
from narrowcast.torch.attention._arithmetic import ARITHMETIC
from narrowcast.torch.attention._sequences import Side, Sides
from narrowcast_core.attention import blocks, plain
from narrowcast_core.attention.blocks import Partial
from narrowcast_core.attention.call import UNBOUNDED, Call
from narrowcast_core.attention.operands import PADDING, Along, Operands
from narrowcast_core.attention.visibility import cleared, key_range, located


class Part(NamedTuple):
    """Some of the tokens of each whole row."""

    where: Tensor
    side: Side


def select(call: Call, side: Side, index: Tensor) -> list[Part]:
    """A part for each row of `index`, which ascends. Packed padding is moved to the part's end."""
    (count, size), total = index.shape, side.tokens.position.shape[1]
    longest = min(side.longest, size)
    if call.sequences == "whole":
        bounds = (torch.arange(len(side.bounds), device=index.device) * size).expand(count, -1)
    elif call.sequences == "padded":
        real = side.tokens.segment[:, index] != PADDING
        bounds = pad(real.sum(2).T.cumsum(1), (1, 0))
    else:
        real = side.tokens.segment[0, index] != PADDING
        edges = torch.searchsorted(index.contiguous(), side.spans.expand(count, -1).contiguous())
        bounds = pad(real.cumsum(1), (1, 0)).gather(1, edges)
        if side.gaps:
            index = index.gather(1, (~real).to(torch.uint8).argsort(dim=1, stable=True))
        elif total:
            longest = -(-side.longest * size // total)
    tokens, bounds = side.tokens.map(lambda a: a[:, index]), bounds.int().contiguous()
    gaps = call.sequences == "padded"
    return [
        Part(index[i], Side(tokens.map(lambda a, i=i: a[:, i]), bounds[i], longest, gaps))  # type: ignore[misc]
        for i in range(count)
    ]


class Block(NamedTuple):
    """One part of this rank's queries, and some keys."""

    call: Call
    part: int
    keys: Part
    key: Tensor
    value: Tensor
    name: int = 0
    """Tells it from the part's other blocks."""
    overhang: int = 0
    """How many keys come after the one that the last query lines up with."""

    @property
    def aligned(self) -> Call:
        """The same band, for a kernel that counts from the last key."""
        left, right = self.call.left, self.call.right
        return self.call._replace(
            left=left if left == UNBOUNDED else left + self.overhang,
            right=right if right == UNBOUNDED else right - self.overhang,
        )


class _Pass:
    """`x` has this rank's queries, and `places` says where each of their parts is among them."""

    def __init__(
        self, kernel: str, x: Operands, seed: Tensor | None, parts: list[Part], places: list[Tensor]
    ) -> None:
        self.kernel, self.x, self.seed, self.parts, self.places = kernel, x, seed, parts, places
        self.queries = self.cut(x.query)

    def cut(self, rows: Tensor) -> list[Tensor]:
        return [rows.index_select(1, place) for place in self.places]

    def join(self, parts: list[Tensor], dtype: torch.dtype) -> Tensor:
        rows = parts[0].new_empty((*self.x.query.shape[:2], *parts[0].shape[2:]), dtype=dtype)
        for place, part in zip(self.places, parts, strict=True):
            rows.index_copy_(1, place, part.to(dtype))
        return rows

    def operands(self, block: Block) -> tuple[Operands, Sides]:
        def taken(a: Tensor | None, rows: Tensor) -> Tensor | None:
            for axis, index in (2, rows), (3, block.keys.where):
                a = a if a is None or a.shape[axis] == 1 else a.index_select(axis, index)
            return a

        queries, place = self.parts[block.part], self.places[block.part]
        x = Operands(
            *(self.queries[block.part], block.key, block.value),
            *(queries.side.tokens, block.keys.side.tokens),
            *(taken(self.x.hidden, place), taken(self.x.bias, place)),
            taken(self.x.slopes, queries.where),
        )
        return x, (queries.side, block.keys.side)

    def seeded(self, block: Block, start: int = 0) -> AbstractContextManager[None]:
        return _seeds.seeded(self.x.query.device, self.seed, block.part, block.name, start)


def _chunks(block: Block, x: Operands) -> Iterator[tuple[slice, slice, Operands]]:
    """For the plain form: a few queries at a time, and the keys that they may see."""
    x, s, t = located(ARITHMETIC, block.call, x), x.query.shape[1], x.key.shape[1]
    for start in range(0, s, plain.CHUNK):
        rows = slice(start, min(start + plain.CHUNK, s))
        keys = slice(*key_range(block.aligned, rows.start, rows.stop, s, t))
        yield rows, keys, x.along_queries(_slicer(rows)).along_keys(_slicer(keys))


def _slicer(span: slice) -> Along:
    return lambda a, axis: a.narrow(axis, span.start, span.stop - span.start)


def _zeros(like: Tensor, *shape: int) -> Tensor:
    return like.new_zeros(shape or like.shape, dtype=torch.float32)


class Forward(_Pass):
    def __init__(self, *given: Any) -> None:
        super().__init__(*given)
        width = self.x.value.shape[3]
        self.totals = [
            Partial(_zeros(q, *q.shape[:3], width), _zeros(q, *q.shape[:3]) - math.inf)
            for q in self.queries
        ]
        self.largest = _zeros(self.x.query, self.x.query.shape[2]) - math.inf

    def add(self, block: Block) -> None:
        (x, sides), total = self.operands(block), self.totals[block.part]
        if self.kernel == "varlen":
            with self.seeded(block):
                self._merge(total, _varlen.block(block.aligned, x, sides))
            return
        drop = functools.partial(torch.nn.functional.dropout, p=block.call.dropout)
        for rows, _, chunk in _chunks(block, x):
            with self.seeded(block, rows.start):
                found, largest = blocks.attend(ARITHMETIC, block.call, chunk, drop)
            self._merge(Partial(total.out[:, rows], total.lse[:, rows]), found)
            self.largest = torch.maximum(self.largest, largest)

    def _merge(self, total: Partial, found: Partial) -> None:
        old, new, lse = blocks.shares(ARITHMETIC, total.lse, found.lse)
        total.out.mul_(old).addcmul_(found.out, new)
        total.lse.copy_(lse)

    def result(self) -> tuple[Tensor, Tensor, Tensor]:
        """The output, its log-sum-exp, and each head's largest logit."""
        totals, dtype = self.totals, self.x.query.dtype
        if self.x.sinks is not None:
            totals = [blocks.with_sinks(ARITHMETIC, total, self.x.sinks) for total in totals]
        out, lse = [total.out for total in totals], [total.lse for total in totals]
        return self.join(out, dtype), self.join(lse, torch.float32), self.largest.to(dtype)


class Backward(_Pass):
    def __init__(self, merged: Partial, grad: Tensor, *given: Any) -> None:
        super().__init__(*given)
        self.merged = list(map(Partial, self.cut(merged.out), self.cut(merged.lse)))
        self.grads = [
            cleared(ARITHMETIC, rows, part.side.tokens)
            for rows, part in zip(self.cut(grad), self.parts, strict=True)
        ]
        self.d_queries = [_zeros(q) for q in self.queries]
        self.d_bias = None if self.x.bias is None else _zeros(self.x.bias)

    def add(self, block: Block) -> tuple[Tensor, Tensor]:
        """Returns the block's terms of the gradients of its key and its value."""
        (x, sides), merged = self.operands(block), self.merged[block.part]
        grad, d_query = self.grads[block.part], self.d_queries[block.part]
        if self.kernel == "varlen":
            with self.seeded(block):
                dq, dk, dv = _varlen.block_gradients(block.aligned, x, sides, merged, grad)
            d_query += dq
            return dk, dv
        d_key, d_value = _zeros(x.key), _zeros(x.value)
        drop = functools.partial(torch.nn.functional.dropout, p=block.call.dropout)
        for rows, keys, chunk in _chunks(block, x):
            given = Partial(merged.out[:, rows], merged.lse[:, rows]), grad[:, rows]
            with self.seeded(block, rows.start):
                dq, dk, dv, db = blocks.gradients(ARITHMETIC, block.call, chunk, *given, drop)
            d_query[:, rows] += dq
            d_key[:, keys] += dk
            d_value[:, keys] += dv
            if self.d_bias is not None:
                i, j = self.places[block.part][rows], block.keys.where[keys]
                s, t = self.d_bias.shape[2:]
                i, j = i.new_zeros(1) if s == 1 else i, j.new_zeros(1) if t == 1 else j
                self.d_bias[:, :, i[:, None], j] += db.sum_to_size(chunk.bias.shape)
        return d_key, d_value

    def result(self, d_key: Tensor, d_value: Tensor) -> list[Tensor]:
        """The gradients of the operands that are there."""
        x = self.x
        found = [self.join(self.d_queries, x.query.dtype)]
        found += [a.to(x.key.dtype).contiguous() for a in (d_key, d_value)]
        if self.d_bias is not None:
            found.append(self.d_bias.to(x.bias.dtype))
        if x.sinks is not None:
            given = zip(self.merged, self.grads, strict=True)
            terms = [blocks.sink_gradients(ARITHMETIC, *each, x.sinks) for each in given]
            found.append(torch.stack(terms).sum(0))
        return found
