"""Quantizes shards of matrices to the codes that the whole matrices would get.

`survey` finds, in one collective, the maxima that shards share. `encode` then needs no other rank.
A maximum that spans an axis goes to the quantizer as its first stage's result. That of a block
that is cut stands in a row that pads the shard to its cover, so any kernel finds it there.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowcast.torch._layer_host import LAYER_HOST as HOST
from narrowcast_core.cast import Cast, cdiv
from narrowcast_core.collectives import Group
from narrowcast_core.host import Arrays, Spec
from narrowcast_core.layout import ABSENT, Layout
from narrowcast_core.numerics import blocks
from narrowcast_core.ops.amax import Amax
from narrowcast_core.place import Axis, Place, copies, stored_axes
from narrowcast_core.quantized import as_matrix, store
from narrowcast_core.sharing import block_of, cut_blocks, fitted, grain_of, overlaps, spans_shards


class Part(NamedTuple):
    """Some of a matrix's values. A rank may hold several parts of one, and they may be empty."""

    values: Tensor
    place: Place


@dataclass
class Notes:
    """What the shards of one matrix have told each other. `place` is any of them."""

    layout: Layout
    place: Place
    rows: dict[int, Tensor] = field(default_factory=dict)
    """Under the key 0, the values of each grain of rows that is cut."""
    spanning: dict[int, Tensor] = field(default_factory=dict)
    """By copy: the whole matrix's `Amax`. For a delayed cast, that of its finite values."""
    cut: dict[int, Tensor] = field(default_factory=dict)
    """By copy: the maxima of each row of blocks that is cut."""
    multiplier: dict[int, Tensor] = field(default_factory=dict)
    """Under the key 0, the largest of the delayed multipliers that the ranks gave."""


def _covered(part: Part, notes: Notes) -> tuple[Tensor, Place, Place]:
    """The cover's values, with zeros for those that are not known; its place; and theirs."""
    (x, place), grain = part, grain_of(notes.layout)
    cover, known = place.cover(notes.layout), place.widened(grain)
    if cover == place:
        return x, place, place
    (top, bottom), first = place.spans[0], cover.spans[0][0]
    padded = x.new_zeros(cover.size)
    for i, start, stop in overlaps(known, place.cut(grain), grain):
        rows = notes.rows[0][i, : stop - start, slice(*place.spans[1])]
        padded[start - first : stop - first] = rows.view(torch.float32)
    padded[top - first : bottom - first] = x
    return padded, cover, known


def _amax_op(cast: Cast, turned: bool) -> Amax:
    return Amax(None, cast) if turned else Amax(cast, None)


def _within(table: Tensor, cast: Cast, turned: bool, cover: Place) -> Tensor:
    """The cover's entries of the whole matrix's `Amax`."""
    if cast.delayed:
        return table
    spec = _amax_op(cast, turned).infer((Spec(cover.size, "float32"),))[turned]
    assert spec
    assert cast.amax_block
    for i, (unit, length) in enumerate(zip(cast.amax_block, spec.shape, strict=True)):
        table = table.narrow(i, cover.origin(Axis(i ^ turned, unit)), length)
    return table


def _note_rows(notes: Notes, parts: Sequence[Part]) -> None:
    grain = grain_of(notes.layout)
    if runs := notes.place.cut(grain):
        shape = len(runs), grain, notes.place.shape[1]
        table = notes.rows[0] = parts[0].values.new_zeros(shape, dtype=torch.int32)
        for x, place in parts:
            for i, start, stop in overlaps(place, runs, grain):
                rows = x[start - place.spans[0][0] : stop - place.spans[0][0]].float()
                there = table[i, start % grain :][: stop - start, slice(*place.spans[1])]
                there.copy_(rows.contiguous().view(torch.int32))


def _note_maxima(notes: Notes, parts: Sequence[Part]) -> None:
    whole = notes.place
    for k, (cast, turned) in enumerate(copies(notes.layout)):
        (high, wide), op = block_of(cast, turned), _amax_op(cast.standalone(), turned)
        if spans_shards(cast, turned, whole):
            spec = op.infer((Spec(whole.shape, "float32"),))[turned]
            assert spec
            table = notes.spanning[k] = parts[0].values.new_zeros(spec.shape, dtype=torch.float32)
            for part in (part for part in parts if all(part.place.size)):
                x, cover, _ = _covered(part, notes)
                amax = HOST.run(op, x.nan_to_num(0.0, 0.0, 0.0) if cast.delayed else x)[turned]
                _within(table, cast, turned, cover).clamp_(min=amax)
        if runs := cut_blocks(cast, turned, whole):
            shape = len(runs), cdiv(whole.shape[1], wide)
            table = notes.cut[k] = parts[0].values.new_zeros(shape, dtype=torch.float32)
            for x, place in parts:
                (top, _), (left, _) = place.spans
                for i, start, stop in overlaps(place, runs, high):
                    size = x[start - top : stop - top].abs().float()
                    amax = blocks.amax(HOST, size, (0, wide), keep_nan=cast.packed)[0]
                    table[i, left // wide :][: len(amax)].clamp_(min=amax)


def _combine(found: list[tuple[Place, dict[int, Tensor]]], start: Callable[..., Any]) -> None:
    """Replaces each table by that of all the shards, in a collective for each axis of the mesh."""
    batches = defaultdict(list)
    for place, tables in found:
        for key, table in tables.items():
            batches[place.groups, table.device].append((tables, key))
    for (groups, _), entries in batches.items():
        flat = torch.cat([tables[key].flatten() for tables, key in entries])
        for group in groups:
            flat = HOST.collectives.wait(start(flat, group))
        sizes = [tables[key].numel() for tables, key in entries]
        for (tables, key), table in zip(entries, flat.split(sizes), strict=True):
            tables[key] = table.view(tables[key].shape)


def survey(
    matrices: Sequence[tuple[Layout, Callable[[], Sequence[Part]]]],
    multipliers: Sequence[Tensor | None] = (),
) -> list[Notes]:
    """Every rank gives the same matrices. Their parts are asked for one matrix at a time."""
    found = []
    for layout, read in matrices:
        parts = read()
        found.append(notes := Notes(layout, parts[0].place))
        _note_rows(notes, parts)
        if not notes.rows:
            _note_maxima(notes, parts)
    _combine([(notes.place, notes.rows) for notes in found], HOST.collectives.all_reduce)
    for notes, (_, read) in zip(found, matrices, strict=True):
        if notes.rows:
            _note_maxima(notes, read())
    for notes, multiplier in zip(found, multipliers, strict=False):
        if multiplier is not None:
            notes.multiplier[0] = multiplier
    tables = [(n.place, each) for n in found for each in (n.spanning, n.cut, n.multiplier)]
    _combine(tables, HOST.collectives.all_max)
    return found


def encode(
    part: Part, notes: Notes, k: int, multiplier: Tensor | None = None, key: Tensor | None = None
) -> Arrays:
    """The cover's arrays of copy `k`. A delayed cast needs its `multiplier`."""
    cast, turned = list(copies(notes.layout))[k]
    x, cover, known = _covered(part, notes)
    if empty := not all(cover.size):  # It still holds the scales that span its empty axis.
        spans: Any = tuple(span if span[0] < span[1] else (0, 1) for span in cover.spans)
        cover = known = cover._replace(spans=spans)
        x = x.new_zeros(cover.size)
    elif k in notes.cut:
        (high, wide), (left, right) = block_of(cast, turned), cover.spans[1]
        for i, start, stop in overlaps(known, cut_blocks(cast, turned, known), high):
            foreign = start - 1 if start % high else stop if stop % high else None
            if foreign is not None and foreign < cover.spans[0][1]:
                maxima = notes.cut[k][i].repeat_interleave(wide)
                x[foreign - cover.spans[0][0]] = maxima[left:right]
    amax = None
    if k in notes.spanning and not cast.delayed:
        amax = _within(notes.spanning[k], cast, turned, cover)
    layout = Layout(cast, None, turned)
    stored = store(HOST, x, layout, multiplier, key, amaxes=(amax, None))._stored[:3]
    if not empty:
        return stored
    specs = layout.stored(*part.place.cover(notes.layout).size)
    return tuple(
        spec and (x if x.shape == spec.shape else x.new_empty(spec.shape))
        for x, spec in zip(stored, specs, strict=False)
    )


def quantize_shard(
    part: Part, layout: Layout, multiplier: Tensor | None = None, key: Tensor | None = None
) -> Arrays:
    """The six arrays of its cover. Every rank that holds a shard of the matrix must call it."""
    (notes,) = survey([(layout if multiplier is not None else fitted(layout), lambda: [part])])
    second = encode(part, notes, 1, multiplier, key) if layout.second else ABSENT
    return *encode(part, notes, 0, multiplier, key), *second


def tensor_amaxes(x: Tensor, layout: Layout, group: Group) -> Arrays:
    """For each copy, its maximum over all the group's tensors."""
    matrix = x.reshape(as_matrix(tuple(x.shape)))
    ops = ((_amax_op(cast.standalone(), turned), turned) for cast, turned in copies(layout))
    found = [HOST.run(op, matrix)[turned] for op, turned in ops]
    maxima = HOST.collectives.wait(HOST.collectives.all_max(torch.cat(found), group))
    return *maxima.split(1), *[None] * (2 - len(found))


def slice_cover(layout: Layout, arrays: Arrays, held: Place, cover: Place) -> Arrays:
    """The arrays of `cover`, as views of those of `held`, which contains it."""
    axes, found = stored_axes(layout), list(arrays)
    for i, spec in enumerate(layout.stored(*cover.size)):
        for at, (axis, length) in enumerate(zip(axes[i], spec.shape, strict=True) if spec else ()):
            start = cover.origin(axis) - held.origin(axis) if length else 0
            found[i] = found[i].narrow(at, start, length)
    return tuple(found)
