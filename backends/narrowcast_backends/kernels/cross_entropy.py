"""Cross entropy. Forward reads the logits once; backward reads them once, and writes once.

A row may start anywhere and have any width, so it is taken in two parts: its *body*, of aligned
16-byte vectors, and its *edges*, the few values before and after those. An ignored row is not read.
"""

import math
import struct
from typing import Any

import triton
import triton.language as tl

from narrowcast_backends.kernels.elements import as_float
from narrowcast_backends.program import Buffer, Program
from narrowcast_backends.target import Target, Tile
from narrowcast_core.cast import cdiv
from narrowcast_core.host import Specs
from narrowcast_core.ops.cross_entropy import (
    FLOOR,
    STATISTICS,
    SUMMARY,
    CrossEntropy,
    CrossEntropyGradient,
    JoinShards,
    Objective,
    OnLogits,
    Window,
)

_FLOOR, _STATISTICS, _SUMMARY = map(tl.constexpr, (FLOOR, STATISTICS, SUMMARY))
_LOG2_E, _NAN_BITS = tl.constexpr(math.log2(math.e)), tl.constexpr(0x7FC00000)
_THREADS, _LOADS = 256, 4
"""A program's threads, and the vectors that each has in flight. They have not been timed."""
_JOIN = Tile(256, 1, 4)


@triton.jit
def _exp(v: tl.tensor) -> tl.tensor:
    return tl.exp2(v * _LOG2_E)


@triton.jit
def _begin(
    row: tl.tensor, start: tl.tensor, inner: tl.tensor, outer_step: tl.tensor,
    inner_step: tl.tensor, pitch: tl.tensor,
) -> tl.tensor:  # fmt: skip
    steps = (row // inner).to(tl.int64) * outer_step + (row % inner).to(tl.int64) * inner_step
    return start + steps * pitch


@triton.jit
def _cut(begin: tl.tensor, cols: tl.tensor, VECTOR: tl.constexpr) -> tl.tuple:
    """The body's first column and its count of vectors; the edges' columns, and which exist."""
    head = tl.minimum((-begin & (VECTOR - 1)).to(tl.int32), cols)
    vectors, e = (cols - head) // VECTOR, tl.arange(0, 2 * VECTOR)
    edges = tl.where(e < head, e, e + vectors * VECTOR)
    return head, vectors, edges, edges < cols


@triton.jit
def _body(
    base: tl.tensor, begin: tl.tensor, lane: tl.tensor, VECTOR: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tensor:
    if ALIGNED:
        begin = begin // VECTOR * VECTOR  # It changes nothing, but tells the compiler.
    return base + begin + (lane[:, None] * VECTOR + tl.arange(0, VECTOR)[None, :])


@triton.jit
def _column(word: tl.tensor, first: tl.tensor, cols: tl.tensor) -> tl.tensor:
    """That of the target in this shard, or -1."""
    if first is not None:
        word -= tl.load(first)
    return tl.where((word >= 0) & (word < cols), word, -1).to(tl.int32)


@triton.jit
def _if_known(v: tl.tensor, word: tl.tensor, vocabulary: tl.tensor) -> tl.tensor:
    return as_float(
        tl.where((word >= 0) & (word < vocabulary), v.to(tl.int32, bitcast=True), _NAN_BITS)
    )


@triton.jit
def _conclude(
    loss: tl.tensor, statistics: tl.tensor, row: tl.tensor, live: tl.tensor, word: tl.tensor,
    top: tl.tensor, total: tl.tensor, picked: tl.tensor, summed: tl.tensor, vocabulary: tl.tensor,
    smoothing: tl.tensor, SMOOTHED: tl.constexpr, IGNORED: tl.constexpr,
) -> None:  # fmt: skip
    v = top - picked
    if SMOOTHED:
        share, average = as_float(smoothing), tl.div_rn(summed, vocabulary.to(tl.float32))
        v = (1 - share) * v + share * (top - average)
    v = _if_known(v + tl.log(total), word, vocabulary)
    tl.store(loss + row, tl.where(word == IGNORED, 0.0, v), live)
    pair = statistics + row.to(tl.int64) * _STATISTICS
    tl.store(pair, top, live)
    tl.store(pair + 1, total, live)


@triton.jit
def cross_entropy_kernel(
    x: tl.tensor, first: tl.tensor, target: tl.tensor, loss: tl.tensor, kept: tl.tensor,
    cols: tl.tensor, start: tl.tensor, inner: tl.tensor, outer_step: tl.tensor,
    inner_step: tl.tensor, pitch: tl.tensor, vocabulary: tl.tensor, smoothing: tl.tensor,
    SMOOTHED: tl.constexpr, IGNORED: tl.constexpr, LANES: tl.constexpr, VECTOR: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes a row. Each lane has its own maximum, so no thread waits inside the loop."""
    row = tl.program_id(0)
    word = tl.load(target + row).to(tl.int64)
    cols = tl.where(word == IGNORED, 0, cols)
    begin = _begin(row, start, inner, outer_step, inner_step, pitch)
    head, vectors, edges, on_edge = _cut(begin, cols, VECTOR)
    column = _column(word, first, cols)
    picked = tl.load(x + begin + column, column >= 0, 0.0).to(tl.float32)
    edge = tl.load(x + begin + edges, on_edge, float("-inf")).to(tl.float32)
    tops = tl.full([LANES], _FLOOR, tl.float32)
    totals, sums = tl.zeros([LANES], tl.float32), tl.zeros([LANES], tl.float32)
    for done in range(0, vectors, LANES):
        lane = done + tl.arange(0, LANES)
        pointers, inside = _body(x, begin + head, lane, VECTOR, True), lane < vectors
        v = tl.load(pointers, inside[:, None], float("-inf")).to(tl.float32)
        higher = tl.maximum(tops, tl.max(v, 1))
        totals = tl.fma(totals, _exp(tops - higher), tl.sum(_exp(v - higher[:, None]), 1))
        tops = higher
        if SMOOTHED:
            sums += tl.where(inside, tl.sum(v, 1), 0.0)
    top = tl.maximum(tl.max(tops, 0), tl.max(edge, 0))
    total = tl.sum(totals * _exp(tops - top), 0) + tl.sum(_exp(edge - top), 0)
    summed = tl.zeros_like(top)
    if SMOOTHED:
        summed = tl.sum(sums, 0) + tl.sum(tl.where(on_edge, edge, 0.0), 0)
    if loss is None:
        summary = kept + row.to(tl.int64) * _SUMMARY
        tl.store(summary, top)
        tl.store(summary + 1, total)
        tl.store(summary + 2, picked)
        tl.store(summary + 3, summed)
    else:
        _conclude(
            loss, kept, row, None, word, top, total, picked, summed,
            vocabulary, smoothing, SMOOTHED, IGNORED,
        )  # fmt: skip


@triton.jit
def join_shards_kernel(
    summaries: tl.tensor, target: tl.tensor, loss: tl.tensor, statistics: tl.tensor,
    rows: tl.tensor, shards: tl.tensor, vocabulary: tl.tensor, smoothing: tl.tensor,
    SMOOTHED: tl.constexpr, IGNORED: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live, summary = row < rows, summaries + row.to(tl.int64) * _SUMMARY
    top, total = tl.full([ROWS], _FLOOR, tl.float32), tl.zeros([ROWS], tl.float32)
    picked, summed = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS], tl.float32)
    for _ in range(shards):
        its_top, its_total = tl.load(summary, live, 0.0), tl.load(summary + 1, live, 0.0)
        higher = tl.maximum(top, its_top)
        total = total * _exp(top - higher) + its_total * _exp(its_top - higher)
        top = higher
        picked += tl.load(summary + 2, live, 0.0)
        summed += tl.load(summary + 3, live, 0.0)
        summary += rows.to(tl.int64) * _SUMMARY
    word = tl.load(target + row, live, 0).to(tl.int64)
    _conclude(
        loss, statistics, row, live, word, top, total, picked, summed,
        vocabulary, smoothing, SMOOTHED, IGNORED,
    )  # fmt: skip


@triton.jit
def _store_gradient(
    x: tl.tensor, dx: tl.tensor, inside: tl.tensor, hit: tl.tensor, counts: tl.tensor,
    top: tl.tensor, inverse: tl.tensor, share: tl.tensor, each: tl.tensor, g: tl.tensor,
) -> None:  # fmt: skip
    v = tl.load(x, inside & counts, 0.0).to(tl.float32)
    slope = tl.fma(_exp(v - top), inverse, -each)
    slope = tl.where(hit, slope - (1 - share), slope)
    tl.store(dx, tl.where(counts, slope * g, 0.0).to(dx.dtype.element_ty), inside)


@triton.jit
def cross_entropy_gradient_kernel(
    x: tl.tensor, first: tl.tensor, target: tl.tensor, statistics: tl.tensor, g: tl.tensor,
    dx: tl.tensor, cols: tl.tensor, start: tl.tensor, inner: tl.tensor, outer_step: tl.tensor,
    inner_step: tl.tensor, pitch: tl.tensor, vocabulary: tl.tensor, smoothing: tl.tensor,
    IGNORED: tl.constexpr, LANES: tl.constexpr, VECTOR: tl.constexpr, ALIKE: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes a piece of a row. It is cut to suit `dx`, which suits `x` too if `ALIKE`."""
    pieces = tl.cdiv(cols, LANES * VECTOR)
    row, piece = tl.program_id(0) // pieces, tl.program_id(0) % pieces
    word = tl.load(target + row).to(tl.int64)
    source, begin = (
        _begin(row, start, inner, outer_step, inner_step, pitch),
        row.to(tl.int64) * cols,
    )
    head, vectors, edges, on_edge = _cut(begin, cols, VECTOR)
    column, counts = _column(word, first, cols), word != IGNORED
    pair = statistics + row.to(tl.int64) * _STATISTICS
    top, inverse = tl.load(pair), tl.div_rn(1.0, tl.load(pair + 1))
    share, scale = as_float(smoothing), _if_known(tl.load(g + row), word, vocabulary)
    each = tl.div_rn(share, vocabulary.to(tl.float32))
    lane = piece * LANES + tl.arange(0, LANES)
    hit = lane[:, None] * VECTOR + tl.arange(0, VECTOR)[None, :] == column - head
    _store_gradient(
        _body(x, source + head, lane, VECTOR, ALIKE), _body(dx, begin + head, lane, VECTOR, True),
        (lane < vectors)[:, None], hit, counts, top, inverse, share, each, scale,
    )  # fmt: skip
    if piece == 0:
        _store_gradient(
            x + source + edges, dx + begin + edges,
            on_edge, edges == column, counts, top, inverse, share, each, scale,
        )  # fmt: skip


def _settings(objective: Objective) -> dict[str, Any]:
    """The smoothing goes as the bits of its fp32, so that a schedule of them compiles nothing."""
    (bits,) = struct.unpack("i", struct.pack("f", abs(objective.smoothing)))
    return {"vocabulary": objective.vocabulary, "smoothing": bits, "IGNORED": objective.ignored}


def _layout(op: OnLogits, specs: Specs, target: Target) -> tuple[Window, Tile, dict[str, Any]]:
    """The rows, a tile of `[lanes, vector]`, and the arguments that both kernels take for them."""
    (*tokens, cols), dtype = op.logits(specs)
    window = op.window or Window((1, math.prod(tokens), cols), (0, cols))
    vector = 4 if dtype == "float32" else 8
    lanes = min(max(triton.next_power_of_2(cdiv(cols, vector)), 64), _THREADS * _LOADS)
    tile = Tile(lanes, vector, max(lanes // _LOADS // target.warp_size, 1))
    pitch = math.gcd(*window.strides) or 1  # A stride itself may be too long for an int32.
    steps = {"outer_step": window.strides[0] // pitch, "inner_step": window.strides[1] // pitch}
    rows = {"cols": cols, "start": window.start, "inner": window.shape[1], "pitch": pitch, **steps}
    return window, tile, rows | _settings(op.objective) | {"LANES": lanes, "VECTOR": vector}


def _named(names: str, *buffers: Buffer | None) -> dict[str, Any]:
    return dict(zip(names.split(), buffers, strict=True))


def lower(op: CrossEntropy, specs: Specs, target: Target) -> Program:
    program, (window, tile, arguments) = Program(specs), _layout(op, specs, target)
    results = [spec and program.allocate(spec) for spec in op.infer(specs)]
    arguments |= _named("x first target loss kept", *program.inputs(), *results)
    rows, smoothed = math.prod(window.shape[:2]), bool(op.objective.smoothing)
    program.launch(cross_entropy_kernel, rows, tile, **arguments, SMOOTHED=smoothed)
    return program.returning(*results)


def lower_join(op: JoinShards, specs: Specs, target: Target) -> Program:
    program = Program(specs)
    results = [program.allocate(spec) for spec in op.infer(specs) if spec]
    buffers = _named("summaries target loss statistics", *program.inputs(), *results)
    shards, rows = buffers["summaries"].spec.shape[0], math.prod(results[0].spec.shape)
    program.launch(
        join_shards_kernel,
        cdiv(rows, _JOIN.rows),
        _JOIN,
        **buffers,
        **_settings(op.objective),
        rows=rows,
        shards=shards,
        SMOOTHED=bool(op.objective.smoothing),
        ROWS=_JOIN.rows,
    )
    return program.returning(*results)


def lower_gradient(op: CrossEntropyGradient, specs: Specs, target: Target) -> Program:
    program, (window, tile, arguments) = Program(specs), _layout(op, specs, target)
    (dx,) = (program.allocate(spec) for spec in op.infer(specs) if spec)
    arguments |= _named("x first target statistics g dx", *program.inputs(), dx)
    outer, inner, cols = window.shape
    sides = zip((outer, inner), window.strides, (inner * cols, cols), strict=True)
    drifts = [window.start, *(stride - dense for size, stride, dense in sides if size > 1)]
    alike = all(drift % tile.cols == 0 for drift in drifts)
    programs = outer * inner * cdiv(cols, tile.rows * tile.cols)
    program.launch(cross_entropy_gradient_kernel, programs, tile, **arguments, ALIKE=alike)
    return program.returning(dx)
