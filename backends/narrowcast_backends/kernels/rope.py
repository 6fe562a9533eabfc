"""The rotary embedding. A row is one head of one token; a program takes rows of one part."""

import math

import triton
import triton.language as tl

from narrowcast_backends.program import Program
from narrowcast_backends.target import DeclinedError, Target, Tile
from narrowcast_core.cast import cdiv
from narrowcast_core.host import Specs
from narrowcast_core.ops.rope import Rope

_TILE = Tile(1, 2048, 4)
"""A program's elements: 16 bytes of each half for a thread. It has not been timed."""


@triton.constexpr_function
def _span(size: int) -> int:
    return 1 << (size - 1).bit_length()


@triton.jit
def _columns(starts: tl.tensor, live: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    c = tl.arange(0, _span(COUNT))[None, :]
    return starts[:, None] + c, live[:, None] & (c < COUNT)


@triton.jit
def _load_pairs(
    starts: tl.tensor, live: tl.tensor, DIM: tl.constexpr, INTERLEAVED: tl.constexpr
) -> tl.tuple:
    if INTERLEAVED:
        pointers, inside = _columns(starts, live, DIM)
        both = tl.load(pointers, inside, 0.0).to(tl.float32)
        a, b = tl.split(tl.reshape(both, [both.shape[0], both.shape[1] // 2, 2]))
    else:
        pointers, inside = _columns(starts, live, DIM // 2)
        a = tl.load(pointers, inside, 0.0).to(tl.float32)
        b = tl.load(pointers + DIM // 2, inside, 0.0).to(tl.float32)
    return a, b


@triton.jit
def _rotate(
    x: tl.tensor, out: tl.tensor, cos: tl.tensor, sin: tl.tensor, live: tl.tensor,
    DIM: tl.constexpr, INTERLEAVED: tl.constexpr, TRANSPOSED: tl.constexpr,
) -> None:  # fmt: skip
    """The arrays are given as pointers to the start of each row."""
    a, b = _load_pairs(x, live, DIM, INTERLEAVED)
    cos_a, cos_b = _load_pairs(cos, live, DIM, INTERLEAVED)
    sin_a, sin_b = _load_pairs(sin, live, DIM, INTERLEAVED)
    if TRANSPOSED:
        a, b = a * cos_a + b * sin_b, b * cos_b - a * sin_a
    else:
        a, b = a * cos_a - b * sin_a, b * cos_b + a * sin_b
    a, b = a.to(out.dtype.element_ty), b.to(out.dtype.element_ty)
    if INTERLEAVED:
        pointers, inside = _columns(out, live, DIM)
        tl.store(pointers, tl.reshape(tl.join(a, b), [a.shape[0], a.shape[1] * 2]), inside)
    else:
        pointers, inside = _columns(out, live, DIM // 2)
        tl.store(pointers, a, inside)
        tl.store(pointers + DIM // 2, b, inside)


@triton.jit
def _part(
    whole: tl.tensor, part: tl.tensor, cos: tl.tensor, sin: tl.tensor, tile: tl.tensor,
    rows: tl.tensor, repeat: tl.tensor, period: tl.tensor, FIRST: tl.constexpr,
    COUNT: tl.constexpr, RUN: tl.constexpr, RUNS: tl.constexpr, SIZE: tl.constexpr,
    DIM: tl.constexpr, ROWS: tl.constexpr, INTERLEAVED: tl.constexpr, TRANSPOSED: tl.constexpr,
) -> None:  # fmt: skip
    """The part is `COUNT` heads, from `FIRST` on, of each run of `RUN` in the whole."""
    row = tile * ROWS + tl.arange(0, ROWS)
    run, live = row // COUNT, row < rows
    x = whole + (run.to(tl.int64) * RUN + FIRST + row % COUNT) * SIZE
    out = part + row.to(tl.int64) * SIZE
    if TRANSPOSED:
        x, out = out, x
    if DIM > 0:
        entry = (run // RUNS // repeat % period).to(tl.int64) * DIM
        _rotate(x, out, cos + entry, sin + entry, live, DIM, INTERLEAVED, TRANSPOSED)
    if DIM < SIZE:
        sources, inside = _columns(x + DIM, live, SIZE - DIM)
        tl.store(_columns(out + DIM, live, SIZE - DIM)[0], tl.load(sources, inside), inside)


@triton.jit
def rope_kernel(
    whole: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    q_rows: tl.tensor, k_rows: tl.tensor, repeat: tl.tensor, period: tl.tensor,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, RUNS: tl.constexpr, SIZE: tl.constexpr,
    DIM: tl.constexpr, ROWS: tl.constexpr, INTERLEAVED: tl.constexpr, TRANSPOSED: tl.constexpr,
) -> None:  # fmt: skip
    """`repeat` tokens running share an entry of the tables, which have `period` entries."""
    RUN: tl.constexpr = QUERIES + 2 * KEYS
    tile, q_tiles, k_tiles = tl.program_id(0), tl.cdiv(q_rows, ROWS), tl.cdiv(k_rows, ROWS)
    if tile < q_tiles:
        _part(
            whole, q, cos, sin, tile, q_rows, repeat, period,
            0, QUERIES, RUN, RUNS, SIZE, DIM, ROWS, INTERLEAVED, TRANSPOSED,
        )  # fmt: skip
    elif KEYS > 0:
        if tile < q_tiles + k_tiles:
            _part(
                whole, k, cos, sin, tile - q_tiles, k_rows, repeat, period,
                QUERIES, KEYS, RUN, RUNS, SIZE, DIM, ROWS, INTERLEAVED, TRANSPOSED,
            )  # fmt: skip
        else:
            _part(
                whole, v, cos, sin, tile - q_tiles - k_tiles, k_rows, repeat, period,
                QUERIES + KEYS, KEYS, RUN, RUNS, SIZE, 0, ROWS, INTERLEAVED, TRANSPOSED,
            )  # fmt: skip


def lower(op: Rope, specs: Specs, target: Target) -> Program:
    program = Program(specs)
    *given, cos, sin = (buffer for buffer in program.inputs() if buffer)
    results = [program.allocate(spec) for spec in op.infer(specs) if spec]
    (whole,), parts = (results, given) if op.transposed else (given, results)
    (*tokens, heads, size), (*entries, dim) = whole.spec.shape, cos.spec.shape
    if size > _TILE.cols:
        raise DeclinedError(f"the kernel takes heads of up to {_TILE.cols} channels, not {size}")
    runs, queries, keys = op.packing or (1, heads, 0)
    q_rows, k_rows = (math.prod(tokens) * runs * n for n in (queries, keys))
    rows = _TILE.cols // triton.next_power_of_2(size)
    program.launch(
        rope_kernel,
        cdiv(q_rows, rows) + 2 * cdiv(k_rows, rows),
        _TILE,
        whole=whole,
        **dict(zip("qkv", (*parts, None, None), strict=False)),
        cos=cos,
        sin=sin,
        q_rows=q_rows,
        k_rows=k_rows,
        repeat=tokens[-1] // entries[-1],
        period=math.prod(entries),
        QUERIES=queries,
        KEYS=keys,
        RUNS=runs,
        SIZE=size,
        DIM=dim,
        ROWS=rows,
        INTERLEAVED=op.interleaved,
        TRANSPOSED=op.transposed,
    )
    return program.returning(*results)
