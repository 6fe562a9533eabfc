"""The router and its gradient, one launch each. A program holds whole rows of logits."""

import math

import triton
import triton.language as tl

from narrowcast_backends.kernels.elements import as_bits, as_float
from narrowcast_backends.program import Program
from narrowcast_backends.target import DeclinedError, Target, Tile
from narrowcast_core.cast import cdiv
from narrowcast_core.host import Spec, Specs
from narrowcast_core.ops import top_k
from narrowcast_core.ops.top_k import Router, TopK, TopKGradient

_LOG2_E, _INF = tl.constexpr(math.log2(math.e)), tl.constexpr(math.inf)
_TINY = tl.constexpr(top_k.TINY)
_BARRED = tl.constexpr(-(2**31) + 1)
"""Below the key of every number."""
_PER_THREAD = 8
"""Elements. With a warp a program, choosing an expert needs no barrier. It has not been timed."""
_WIDEST = 4096


@triton.jit
def _exp(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * _LOG2_E)


@triton.jit
def _flip(bits: tl.tensor) -> tl.tensor:
    """Between a float's bits and an integer of the same order, either way."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _keys(x: tl.tensor, allowed: tl.tensor) -> tl.tensor:
    x = tl.where(x == x, tl.where(x == 0, 0.0, x), -_INF)
    return tl.where(allowed, _flip(as_bits(x)), _BARRED)


@triton.jit
def _choose(keys: tl.tensor, K: tl.constexpr) -> tl.tuple:
    """Each column's place among the best of its row, or `K`; and the sum of the best."""
    c = tl.arange(0, keys.shape[1])[None, :]
    place, total = tl.full(keys.shape, K, tl.int32), tl.zeros([keys.shape[0]], tl.float32)
    for turn in range(K):
        best = tl.max(keys, 1)
        hit = c == tl.min(tl.where(keys == best[:, None], c, keys.shape[1]), 1)[:, None]
        place, keys = tl.where(hit, turn, place), tl.where(hit, _BARRED, keys)
        total += as_float(_flip(best))
    return place, total


@triton.jit
def _limit(
    keys: tl.tensor, K: tl.constexpr, GROUPS: tl.constexpr, BEST: tl.constexpr, SPAN: tl.constexpr
) -> tl.tensor:
    """Bars the experts outside the best groups. Each group has `SPAN` columns."""
    ROWS: tl.constexpr = keys.shape[0]
    RUNS: tl.constexpr = keys.shape[1] // SPAN
    total = tl.reshape(_choose(tl.reshape(keys, [ROWS * RUNS, SPAN]), K // BEST)[1], [ROWS, RUNS])
    allowed = _choose(_keys(total, tl.arange(0, RUNS)[None, :] < GROUPS), BEST)[0] < BEST
    kept = tl.where(allowed[:, :, None], tl.reshape(keys, [ROWS, RUNS, SPAN]), _BARRED)
    return tl.reshape(kept, [ROWS, RUNS * SPAN])


@triton.jit
def _scores(x: tl.tensor, counted: tl.tensor, FUNCTION: tl.constexpr) -> tl.tuple:
    """`Router.scores`, and zero where not counted."""
    if FUNCTION == "softmax":
        score = _exp(x - tl.max(tl.where(counted, x, -_INF), 1)[:, None])
        slope = score
    else:
        small = _exp(-tl.abs(x))
        large = tl.div_rn(tl.full(x.shape, 1.0, tl.float32), 1 + small)
        score, slope = tl.where(x < 0, small * large, large), small * large * large
        if FUNCTION == "sqrtsoftplus":
            # log(1 + small) is 2 atanh(z), whose series has no cancellation; and z <= 1/3.
            z, series = tl.div_rn(small, 2 + small), tl.zeros(x.shape, tl.float32)
            for term in tl.static_range(8):
                series = series * (z * z) + 2.0 / (15 - 2 * term)
            softplus = tl.maximum(x, 0.0) + z * series
            inverse = tl.where(softplus < 2.0**-126, 0.0, tl.rsqrt(softplus))
            score, slope = softplus * inverse, 0.5 * score * inverse
    return tl.where(counted, score, 0.0), tl.where(counted, slope, 0.0)


@triton.jit
def _shares(
    x: tl.tensor, real: tl.tensor, chosen: tl.tensor, FUNCTION: tl.constexpr, AMONG: tl.constexpr
) -> tl.tuple:
    score, slope = _scores(x, chosen if AMONG == "chosen" else real, FUNCTION)
    if AMONG != "none":
        total = tl.sum(score, 1) + _TINY
        inverse = tl.div_rn(tl.full(total.shape, 1.0, tl.float32), total)[:, None]
        score, slope = score * inverse, slope * inverse
    return score, slope


@triton.jit
def _spoiled(x: tl.tensor, by: tl.tensor) -> tl.tensor:
    return tl.where(tl.min((by < _INF).to(tl.int32), 1)[:, None] > 0, x, float("nan"))


@triton.jit
def top_k_kernel(
    logits: tl.tensor, bias: tl.tensor, probs: tl.tensor, indices: tl.tensor, mask: tl.tensor,
    tokens: tl.tensor, EXPERTS: tl.constexpr, K: tl.constexpr, FUNCTION: tl.constexpr,
    AMONG: tl.constexpr, FACTOR: tl.constexpr, FORM: tl.constexpr, ROWS: tl.constexpr,
    COLS: tl.constexpr, GROUPS: tl.constexpr, BEST: tl.constexpr, SPAN: tl.constexpr,
    BY_SCORE: tl.constexpr,
) -> None:  # fmt: skip
    SIZE: tl.constexpr = EXPERTS // GROUPS
    t = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    e = tl.arange(0, COLS)[None, :]
    if SIZE == SPAN or GROUPS == 1:
        real = e < EXPERTS
    else:  # Each group is padded to a power of two.
        real = (e % SPAN < SIZE) & (e // SPAN < GROUPS)
        e = e // SPAN * SIZE + e % SPAN
    at, inside = t * EXPERTS + e, (t < tokens) & real
    x = tl.load(logits + at, inside, 0.0).to(tl.float32)
    ranked = _scores(x, real, FUNCTION)[0] if BY_SCORE else x
    if bias is not None:
        offset = tl.load(bias + e, real, 0.0).to(tl.float32)
        ranked += offset
    keys = _keys(_spoiled(ranked, x), real)
    if GROUPS > 1:
        keys = _limit(keys, K, GROUPS, BEST, SPAN)
    place = _choose(keys, K)[0]
    chosen = place < K
    p = _spoiled(_shares(x, real, chosen, FUNCTION, AMONG)[0] * FACTOR, x)
    if bias is not None:
        p = _spoiled(p, offset)
    tl.store(indices + t * K + place, e, inside & chosen)
    if FORM == "compact":
        tl.store(probs + t * K + place, p, inside & chosen)
    else:
        if FORM == "dense":
            p = tl.where(chosen, p, 0.0)
        tl.store(probs + at, p.to(probs.dtype.element_ty), inside)
        tl.store(mask + at, chosen.to(tl.uint8), inside)


@triton.jit
def top_k_gradient_kernel(
    g: tl.tensor, logits: tl.tensor, indices: tl.tensor, out: tl.tensor,
    tokens: tl.tensor, EXPERTS: tl.constexpr, K: tl.constexpr, FUNCTION: tl.constexpr,
    AMONG: tl.constexpr, FACTOR: tl.constexpr, FORM: tl.constexpr, ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:  # fmt: skip
    t = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    e = tl.arange(0, COLS)[None, :]
    at, inside = t * EXPERTS + e, (t < tokens) & (e < EXPERTS)
    x, place = tl.load(logits + at, inside, 0.0).to(tl.float32), tl.full(at.shape, K, tl.int32)
    if FORM != "scores":
        for turn in range(K):
            place = tl.where(e == tl.load(indices + t * K + turn, t < tokens, -1), turn, place)
    chosen = place < K
    if FORM == "compact":
        grad = tl.load(g + t * K + place, inside & chosen, 0.0)
    else:
        grad = tl.load(g + at, inside, 0.0).to(tl.float32)
        if FORM == "dense":
            grad = tl.where(chosen, grad, 0.0)
    share, slope = _shares(x, e < EXPERTS, chosen, FUNCTION, AMONG)
    if AMONG != "none":
        grad -= tl.sum(grad * share, 1)[:, None]
    tl.store(out + at, _spoiled(grad * slope * FACTOR, x).to(out.dtype.element_ty), inside)


def _tiling(
    router: Router, logits: Spec, wide: int, target: Target
) -> tuple[int, Tile, dict[str, object]]:
    (tokens, experts), each = logits.shape, _PER_THREAD * target.warp_size
    if wide > _WIDEST:
        raise DeclinedError(f"the kernel takes up to {_WIDEST} experts, with their groups' padding")
    tile = Tile(max(each // wide, 1), wide, min(cdiv(wide, each), 8))
    rule = {"K": router.k, "FUNCTION": router.function, "AMONG": router.among}
    result = {"FACTOR": router.factor, "FORM": router.form}
    sizes = {"tokens": tokens, "EXPERTS": experts, "ROWS": tile.rows, "COLS": wide}
    return cdiv(tokens, tile.rows), tile, {**rule, **result, **sizes}


def lower(op: TopK, specs: Specs, target: Target) -> Program:
    program, router = Program(specs), op.router
    logits, bias = program.inputs()
    probs, indices, mask = (spec and program.allocate(spec) for spec in op.infer(specs))
    assert logits
    groups = router.groups if router.limited else 1
    span = triton.next_power_of_2(logits.spec.shape[1] // groups)
    wide = span * triton.next_power_of_2(groups)
    programs, tile, shared = _tiling(router, logits.spec, wide, target)
    buffers = {"logits": logits, "bias": bias, "probs": probs, "indices": indices, "mask": mask}
    shared |= {"GROUPS": groups, "BEST": router.best_groups, "SPAN": span}
    by_score = router.ranks_scores(bias is not None)
    program.launch(top_k_kernel, programs, tile, **buffers, **shared, BY_SCORE=by_score)
    return program.returning(probs, indices, mask)


def lower_gradient(op: TopKGradient, specs: Specs, target: Target) -> Program:
    program = Program(specs)
    g, logits, indices = (buffer for buffer in program.inputs() if buffer)
    out, wide = program.allocate(logits.spec), triton.next_power_of_2(logits.spec.shape[1])
    programs, tile, shared = _tiling(op.router, logits.spec, wide, target)
    buffers = {"g": g, "logits": logits, "indices": indices, "out": out}
    program.launch(top_k_gradient_kernel, programs, tile, **buffers, **shared)
    return program.returning(out)
