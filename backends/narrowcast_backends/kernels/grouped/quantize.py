"""The grouped quantizer: at most four launches, however many groups there are.

The programs of a slab that no group has do nothing.
"""

import math
from typing import Any

import triton
import triton.language as tl

from narrowcast_backends.kernels import amax, prologue, quantize, sums, tiles
from narrowcast_backends.kernels.elements import as_bits
from narrowcast_backends.kernels.grouped import stacks
from narrowcast_backends.kernels.grouped.slabs import read, span
from narrowcast_backends.kernels.quantize import Copy
from narrowcast_backends.program import Buffer, Program, Width
from narrowcast_backends.target import Target, Tile
from narrowcast_core.cast import cdiv
from narrowcast_core.host import Spec, Specs
from narrowcast_core.numerics import delayed
from narrowcast_core.ops.grouped.quantize import REST, GroupedQuantize
from narrowcast_core.ops.quantize import STATE, SUMS

_TENSORS = tl.constexpr(delayed.TENSORS)
_SUMS_TILE = Tile(16, 128, 4)


@triton.jit
def _locate(
    slabs: tl.tensor, rows: tl.tensor, cols: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr
) -> tl.tuple:
    """This program's member, its tile's corner there, and the fields of the member's slab."""
    each = tl.cdiv(rows, ROWS) * tl.cdiv(cols, COLS)
    member = tl.program_id(0) // each
    top, left = tiles.corner(tl.program_id(0) % each, cols, ROWS, COLS)
    if slabs is None:
        group, start, end, origin = member, member * 0, member * 0 + rows, member * 0
    else:
        group, start, end, origin = read(slabs, member)
    return member, top, left, group, start, end, origin


@triton.jit
def _note(
    array: tl.tensor, member: tl.tensor, group: tl.tensor, size: tl.tensor, SHARED: tl.constexpr
) -> tl.tensor:
    return stacks.member(array, group if SHARED else member, size)


@triton.jit
def _gather(
    v: tl.tensor, out: tl.tensor, r: tl.tensor, c: tl.tensor, size: tl.tensor, HOW: tl.constexpr
) -> None:
    best = amax.gather(tl.zeros(v.shape, tl.float32), v, out, r, c, size, HOW)
    if not HOW.by_line:
        tl.atomic_max(out.to(tl.pointer_type(tl.int32)), as_bits(tl.max(best)), sem="relaxed")


@triton.jit
def grouped_amax_kernel(
    x: tl.tensor, x1: tl.tensor, x2: tl.tensor, x3: tl.tensor, slabs: tl.tensor,
    found: tl.tensor, found_t: tl.tensor,
    rows: tl.tensor, cols: tl.tensor, half: tl.tensor, groups: tl.tensor,
    size: tl.tensor, size_t: tl.tensor,
    FORMULA: tl.constexpr, ENTRY: tl.constexpr, SHARED: tl.constexpr, SHARED_T: tl.constexpr,
    FIRST: tl.constexpr, SECOND: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    member, top, left, group, start, end, _ = _locate(slabs, rows, cols, ROWS, COLS)
    if (group >= groups) | (start + top >= end):
        return
    if slabs is None:
        x = stacks.member(x, member, end.to(tl.int64) * cols, ENTRY)
    r, c = top + tl.arange(0, ROWS), left + tl.arange(0, COLS)
    v = prologue.load(x, x1, x2, x3, start + r, c, end, cols, half, FORMULA)
    if FIRST is not None:
        _gather(v, _note(found, member, group, size, SHARED), r, c, size, FIRST)
    if SECOND is not None:
        _gather(tl.trans(v), _note(found_t, member, group, size_t, SHARED_T), c, r, size_t, SECOND)


@triton.jit
def grouped_quantize_kernel(
    x: tl.tensor, x1: tl.tensor, x2: tl.tensor, x3: tl.tensor, slabs: tl.tensor,
    state: tl.tensor, key: tl.tensor, found: tl.tensor, found_t: tl.tensor,
    codes: tl.tensor, scale: tl.tensor, tensor_scale: tl.tensor,
    codes_t: tl.tensor, scale_t: tl.tensor, tensor_scale_t: tl.tensor, partial_sums: tl.tensor,
    rows: tl.tensor, cols: tl.tensor, half: tl.tensor, groups: tl.tensor,
    size: tl.tensor, size_t: tl.tensor, stride: tl.tensor, stride_t: tl.tensor,
    slot: tl.tensor, state_width: tl.tensor,
    FORMULA: tl.constexpr, ENTRY: tl.constexpr, SHARED: tl.constexpr, SHARED_T: tl.constexpr,
    FIRST: tl.constexpr, SECOND: tl.constexpr, MIRRORED: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    """A scale without codes is the note of a delayed copy that is deferred."""
    member, top, left, group, start, end, origin = _locate(slabs, rows, cols, ROWS, COLS)
    if group >= groups:
        return
    if slabs is None:
        x = stacks.member(x, member, end.to(tl.int64) * cols, ENTRY)
    r, c = top + tl.arange(0, ROWS), left + tl.arange(0, COLS)
    v = prologue.load(x, x1, x2, x3, start + r, c, end, cols, half, FORMULA)
    sums.leave(partial_sums, member * tl.cdiv(rows, ROWS) + top // ROWS, c, cols, v)

    if state is not None:
        state = stacks.member(state, slot + _TENSORS * group, state_width)
    if found is not None:
        found = _note(found, member, group, size, SHARED)
    if found_t is not None:
        found_t = _note(found_t, member, group, size_t, SHARED_T)
    if codes is not None:
        codes = stacks.codes(codes, member, rows, stride)
        scale = stacks.scales(scale, member, rows, stride, FIRST)
    elif scale is not None:
        scale += group
    if codes_t is not None:
        codes_t = stacks.codes(codes_t, member, cols, stride_t)
        scale_t = stacks.scales(scale_t, member, cols, stride_t, SECOND)
    elif scale_t is not None:
        scale_t += group
    if tensor_scale is not None:
        tensor_scale += member
    if tensor_scale_t is not None:
        tensor_scale_t += member
    quantize.write(
        v, top, left, rows, cols, state, key, origin, found, found_t, 1,
        codes, scale, tensor_scale, codes_t, scale_t, tensor_scale_t, stride, stride_t,
        FIRST, SECOND, MIRRORED,
    )  # fmt: skip


@triton.jit
def grouped_sums_kernel(
    partial: tl.tensor, spans: tl.tensor, out: tl.tensor, cols: tl.tensor,
    PER_SLAB: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    group, left = tiles.corner(tl.program_id(0), cols, 1, COLS)
    first, last = span(spans, group)
    c, total = left + tl.arange(0, COLS), tl.zeros([ROWS, COLS], tl.float32)
    for top in range(first * PER_SLAB, last * PER_SLAB, ROWS):
        total += tiles.load_wide(partial, top + tl.arange(0, ROWS), c, last * PER_SLAB, cols)
    tl.store(
        stacks.member(out, group, cols) + c, tl.sum(total, 0).to(out.dtype.element_ty), c < cols
    )


def _source(program: Program, op: GroupedQuantize, one: Spec) -> dict[str, Any]:
    x, *_, slabs, _ = program.inputs()[:REST]
    if slabs:
        source = prologue.Source.of(op.each.prologue, (x, *program.inputs()[REST:]))
        return source.arguments | {"rows": one.shape[0], "slabs": slabs, "ENTRY": None}
    start, end = (REST, None) if program.operands[REST:] else (0, 1)
    (x,), entry = stacks.operands(program, start, end, 1)
    source = prologue.Source.of(op.each.prologue, [x and x._replace(spec=one)])
    return source.arguments | {"slabs": None, "ENTRY": entry}


def _find_maxima(
    program: Program, op: GroupedQuantize, target: Target, shared: dict[str, Any]
) -> list[Buffer | None]:
    first, second, alike, tile = amax.stage(op.each.amax, target)
    notes = zip((first, second), op.notes(program.operands), strict=True)
    found = [program.allocate(note) if how and note else None for how, note in notes]
    if any(found):
        amax.append_zeros(program, *((b, math.prod(b.spec.shape) if b else 0) for b in found))
        count, _, one = op.sizes(program.operands)
        constants = {"FIRST": first, "SECOND": second, "ROWS": tile.rows, "COLS": tile.cols}
        count *= tiles.count(one.shape[0], one.shape[1], tile)
        buffers = {"found": found[0], "found_t": found[1]}
        program.launch(grouped_amax_kernel, count, tile, **shared, **buffers, **constants)
    return [found[0], found[0]] if alike else found


def lower(op: GroupedQuantize, specs: Specs, target: Target) -> Program:
    each, program, results = op.each, Program(specs), op.infer(specs)
    for cast in each.casts:
        tiles.check_block(cast)
    _, state, key, *found, _, spans = program.inputs()[:REST]
    count, groups, one = op.sizes(specs)
    size, size_t = (math.prod(note.shape[1:]) if note else 0 for note in op.notes(specs))
    shared = _source(program, op, one) | {"groups": groups, "size": size, "size_t": size_t}
    shared |= {"SHARED": op.shared[0], "SHARED_T": op.shared[1]}
    if not each.resumed:
        found = _find_maxima(program, op, target, shared)

    # A deferred copy's maxima are its note as they lie.
    kept = {3 * i + 1: found[i] for i in range(2) if i == each.deferred and found[i]}
    out = [None if i in kept else s and program.allocate(s) for i, s in enumerate(results[:STATE])]
    (rows, cols), tile = one.shape, quantize.choose_tile(each, target)
    state, per_member = state if each.delayed_max else None, cdiv(rows, tile.rows)
    partial = sums.begin(program, results[SUMS] and Spec((cols,), "float32"), count * per_member)
    stride, stride_t = (Width(codes.spec.shape[2] if codes else 0) for codes in out[::3])
    program.launch(
        grouped_quantize_kernel,
        count * tiles.count(rows, cols, tile),
        tile,
        **shared,
        state=state,
        key=key if each.stochastic else None,
        found=found[0],
        found_t=found[1],
        **dict(zip(quantize.RESULTS, out, strict=True)),
        partial_sums=partial,
        stride=stride,
        stride_t=stride_t,
        slot=each.row,
        state_width=state.spec.shape[1] if state else 0,
        FIRST=each.rows and Copy.of(each.rows, one.dtype, target, 0, each.slot),
        SECOND=each.cols and Copy.of(each.cols, one.dtype, target, 1, each.slot),
        MIRRORED=each.mirrored,
        ROWS=tile.rows,
        COLS=tile.cols,
    )
    if total := (spec := results[SUMS]) and program.allocate(spec):
        program.launch(
            grouped_sums_kernel,
            groups * cdiv(cols, _SUMS_TILE.cols),
            _SUMS_TILE,
            partial=partial,
            spans=spans,
            out=total,
            cols=Width(cols),
            PER_SLAB=per_member,
            ROWS=_SUMS_TILE.rows,
            COLS=_SUMS_TILE.cols,
        )
    return program.returning(*(kept.get(i, buffer) for i, buffer in enumerate(out)), state, total)
