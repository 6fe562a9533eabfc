"""Flash attention on the FP8 matrix units. Chips that have none decode the codes to bfloat16.

Each block of keys is summed by itself and then added in fp32, since Hopper's FP8 accumulator is too
narrow for a long row. The running sums are held in the units of the latest block, its weights' and
its values', so that adding one takes a single multiply-add.
"""

import math
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from narrowcast_backends.kernels import elements, heads, tiles
from narrowcast_backends.kernels.heads import BLOCK
from narrowcast_backends.program import Program, Width
from narrowcast_backends.target import Target
from narrowcast_core.attention.call import UNBOUNDED
from narrowcast_core.capabilities import ARCHITECTURES
from narrowcast_core.cast import cdiv
from narrowcast_core.formats import Element
from narrowcast_core.host import Specs
from narrowcast_core.ops.attention import Attend

_LOWEST = tl.constexpr(-3e38)
_LN2 = tl.constexpr(math.log(2))
_REACH = tl.constexpr(16.0)
"""In binades, how far a block's unit may fall below the largest so far. It bounds the sums."""


@dataclass(frozen=True)
class Form:
    """What the kernel is told when it is compiled."""

    element: Element
    native: Any
    """The type that the matrix units take, if they take the codes."""
    converts: Any
    """That type again, if the chip converts to it."""
    interleaved: bool
    scale: float
    """For logits in base 2."""
    left: int | None
    right: int | None
    key_size: int
    value_size: int


@triton.jit
def _operand(code: tl.tensor, F: tl.constexpr) -> tl.tensor:
    E: tl.constexpr = F.element
    if F.native is not None:
        tile = code.to(F.native, bitcast=True)
    else:
        tile = elements.decode(code, E).to(tl.bfloat16)
    return tile


@triton.jit
def _load(pointers: tl.tensor, inside: tl.tensor, F: tl.constexpr) -> tl.tensor:
    if F.native is not None:
        tile = tl.load(pointers.to(tl.pointer_type(F.native)), inside, 0.0)
    else:
        tile = _operand(tl.load(pointers, inside, 0), F)
    return tile


@triton.jit
def _add_block(
    state: tl.tuple, query: tl.tensor, factor: tl.tensor, position: tl.tensor, block: tl.tensor,
    k: tl.tensor, k_scale: tl.tensor, v: tl.tensor, v_scale: tl.tensor,
    keys: tl.tensor, stride: tl.tensor, F: tl.constexpr, EDGE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """An `EDGE` block may hold keys that are hidden, or that do not exist."""
    out, total, highest, old_unit, old_scale = state
    ROWS: tl.constexpr = query.shape[0]
    E: tl.constexpr = F.element
    CONVERTS: tl.constexpr = F.converts
    start, j = tl.full([], BLOCK, tl.int32) * block, tl.arange(0, BLOCK)
    d, e = tl.arange(0, query.shape[1]), tl.arange(0, out.shape[1])
    # On NVIDIA a thread gets 2 adjacent sums in every 8, but must give 4 adjacent codes in every
    # 16. With the keys read in this order, the weights need not move between threads.
    i = (j & ~14) | ((j & 6) << 1) | ((j & 8) >> 2) if F.interleaved else j
    has_key, has_value = (d < F.key_size)[None, :], (e < F.value_size)[:, None]
    if EDGE:
        has_key &= (start + i < keys)[:, None]
        has_value &= (start + j < stride)[None, :]

    key = k + start.to(tl.int64) * F.key_size + (i[:, None] * F.key_size + d[None, :])
    logits = tl.dot(query, tl.trans(_load(key, has_key, F)))
    factor *= tl.load(k_scale + block)
    if EDGE:
        ahead = (start + i)[None, :] - position[:, None]
        seen = (start + i < keys)[None, :]
        if F.left is not None:
            seen &= ahead >= -F.left
        if F.right is not None:
            seen &= ahead <= F.right
        logits, factor = tl.where(seen, logits * factor, float("-inf")), 1.0
    own = tl.max(logits, 1) * factor - E.emax
    highest = tl.maximum(highest, own)
    unit = tl.maximum(own, highest - _REACH)
    weights = tl.exp2(tl.fma(logits, factor, -unit[:, None]))
    change = tl.exp2(old_unit - unit)
    total = tl.fma(total, change, tl.sum(weights, 1))

    if F.interleaved:
        weights = tl.permute(tl.reshape(weights, [ROWS, BLOCK // 16, 2, 4, 2]), 0, 1, 3, 2, 4)
        weights = tl.reshape(weights, [ROWS, BLOCK])
    rounded = _operand(elements.encode(weights, None, E, CONVERTS), F)
    value = _load(v + start + (e.to(tl.int64)[:, None] * stride + j[None, :]), has_value, F)
    scale = tl.load(v_scale + block)
    inverse = elements.as_float((254 << 23) - elements.as_bits(scale))  # Of a power of two.
    change *= old_scale * inverse
    return (
        tl.fma(out, change[:, None], tl.dot(rounded, tl.trans(value))),
        total,
        highest,
        unit,
        scale,
    )


@triton.jit
def attention_kernel(
    q: tl.tensor, q_scale: tl.tensor, k: tl.tensor, k_scale: tl.tensor,
    v: tl.tensor, v_scale: tl.tensor, out: tl.tensor, lse: tl.tensor,
    batch: tl.tensor, groups: tl.tensor, sharing: tl.tensor,
    queries: tl.tensor, keys: tl.tensor, stride: tl.tensor, shift: tl.tensor,
    F: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr, COLS: tl.constexpr,
    KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, SEQUENCE_FIRST: tl.constexpr,
) -> None:  # fmt: skip
    # A group's heads run together, to share its keys in the cache, and the longest rows go first.
    program, count, blocks = tl.program_id(0), tl.cdiv(queries, ROWS), tl.cdiv(keys, BLOCK)
    group = program // (sharing * count)
    head = group * sharing + program % sharing
    top = (count - 1 - program // sharing % count) * ROWS
    r = top + tl.arange(0, ROWS)
    q += head.to(tl.int64) * queries * F.key_size
    pointers, inside = tiles.address(q, r, tl.arange(0, DEPTH), queries, KEY_SIZE)
    query = _load(pointers, inside, F)
    factor = tl.load(q_scale + head * tl.cdiv(queries, BLOCK) + top // BLOCK) * F.scale
    k += group.to(tl.int64) * keys * F.key_size
    v += group.to(tl.int64) * stride * F.value_size
    k_scale += group * blocks
    v_scale += group * blocks

    # Some query sees the blocks from `low` to `high`; all see all of those from `first` to `last`.
    low, first, last, high = blocks * 0, blocks * 0, keys // BLOCK, blocks
    if F.right is not None:
        high = tl.minimum(tl.cdiv(tl.maximum(top + shift + ROWS + F.right, 0), BLOCK), high)
        last = tl.minimum(tl.maximum(top + shift + 1 + F.right, 0) // BLOCK, last)
    if F.left is not None:
        low = tl.minimum(tl.maximum(top + shift - F.left, 0) // BLOCK, high)
        first = tl.minimum(tl.cdiv(tl.maximum(top + shift + ROWS - 1 - F.left, 0), BLOCK), high)
    whole = tl.maximum(last - first, 0)

    lowest = tl.full([ROWS], _LOWEST, tl.float32)
    sums, total = tl.zeros([ROWS, COLS], tl.float32), tl.zeros([ROWS], tl.float32)
    state = sums, total, lowest, lowest, tl.full([], 1.0, tl.float32)
    for block in range(first, first + whole):
        state = _add_block(
            state, query, factor, r + shift, block,
            k, k_scale, v, v_scale, keys, stride, F, False,
        )  # fmt: skip
    for edge in tl.range(low, high - whole, num_stages=1):
        state = _add_block(
            state, query, factor, r + shift, edge + tl.where(first > edge, 0, whole),
            k, k_scale, v, v_scale, keys, stride, F, True,
        )  # fmt: skip

    sums, total, _, unit, scale = state
    inverse = tl.div_rn(tl.full([ROWS], scale, tl.float32), tl.where(total == 0, 1.0, total))
    to, exists = heads.address(
        out,
        head,
        r,
        tl.arange(0, COLS),
        batch,
        groups * sharing,
        queries,
        VALUE_SIZE,
        SEQUENCE_FIRST,
    )
    tl.store(to, (sums * inverse[:, None]).to(out.dtype.element_ty), exists)
    tl.store(lse + head.to(tl.int64) * queries + r, (unit + tl.log2(total)) * _LN2, r < queries)


def is_native(op: Attend, arch: str) -> bool:
    return op.cast.format in ARCHITECTURES[arch].fp8


def lower(op: Attend, specs: Specs, target: Target) -> Program:
    program = Program(specs)
    out, lse = heads.allocate(program, op.infer(specs))
    (b, h, s, d), (_, g, t, _), (_, _, e, stride) = (spec.shape for spec in specs[::2] if spec)
    name, native = op.cast.format, is_native(op, target.arch)
    kind = elements.triton_type(name) if native else None
    tile = target.tiles.attention
    form = Form(
        element=op.cast.element,
        native=kind,
        converts=kind if name in target.converts else None,
        interleaved=native and target.arch.startswith("sm"),
        scale=op.scale / math.log(2),
        # A band that hides nothing is dropped, which also keeps the positions within 32 bits.
        left=None if op.left == UNBOUNDED or op.left >= s + t else op.left,
        right=None if op.right == UNBOUNDED or op.right >= s + t else op.right,
        key_size=d,
        value_size=e,
    )
    operands = zip(("q", "q_scale", "k", "k_scale", "v", "v_scale"), program.inputs(), strict=True)
    program.launch(
        attention_kernel,
        b * h * cdiv(s, tile.rows),
        tile,
        **dict(operands),
        out=out,
        lse=lse,
        batch=b,
        groups=g,
        sharing=h // g,
        queries=s,
        keys=t,
        stride=Width(stride),
        shift=t - s if op.bottom_right else 0,
        F=form,
        ROWS=tile.rows,
        DEPTH=heads.columns(d),
        COLS=heads.columns(e),
        KEY_SIZE=d,
        VALUE_SIZE=e,
        SEQUENCE_FIRST=op.sequence_first,
    )
    return program.returning(out, lse)
