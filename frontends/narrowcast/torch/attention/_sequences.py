"""Reads padding masks and `cu_seqlens`, without waiting for the device."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from narrowcast.torch._tracing import is_tracing
from narrowcast.torch.attention._arithmetic import ARITHMETIC
from narrowcast_core.attention.context import multiple
from narrowcast_core.attention.operands import Tokens
from narrowcast_core.attention.visibility import in_rows, in_spans


class Side(NamedTuple):
    """The sequences of the queries, or of the keys."""

    tokens: Tokens
    bounds: Tensor
    """int32 `[sequences + 1]`: where each starts once the padding between them is taken out."""
    longest: int
    """No sequence is longer."""
    gaps: bool
    """Whether there may be padding between sequences, and not only after the last."""
    used: Tensor | None = None
    """For keys that are read where a cache has them: their lengths, from `bounds` on."""
    spans: Any = None
    """For a packed row, `[1, sequences + 1]`: where each starts, with the padding left in."""


Sides = tuple[Side, Side]


def cumulative(lengths: Tensor) -> Tensor:
    return pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))


def require(holds: Tensor, message: str, got: Tensor) -> None:
    """Raises where looking costs nothing. Otherwise the device asserts, when it gets there."""
    if holds.device.type != "cpu" or is_tracing():
        torch._assert_async(holds.all(), message)
    elif not holds.all():
        raise ValueError(f"{message}; got {got.tolist()}")


def check_chunks(name: str, starts: Tensor, size: int) -> None:
    """For context parallelism over `size` ranks."""
    message = (
        f"context parallelism over {size} ranks needs each sequence of {name} to start and end at "
        f"a multiple of {multiple(size)}; pad them with pad_thd_sequences_for_cp, and give the "
        "padded starts"
    )
    require(starts % multiple(size) == 0, message, starts)


def whole(x: Tensor, size: int, first: int = 0) -> Side:
    """For the batch of `x`, in rows that are each one sequence of `size`, counted from `first`."""
    position = ARITHMETIC.arange(size, x)[None] + first
    return Side(Tokens(position), ARITHMETIC.arange(x.shape[0] + 1, x) * size, size, False)


def check_bounds(name: str, bounds: Any, device: torch.device | None, count: int | None) -> Tensor:
    if not isinstance(bounds, Tensor) or bounds.dtype not in (torch.int32, torch.int64):
        got = bounds.dtype if isinstance(bounds, Tensor) else type(bounds).__name__
        raise TypeError(f"{name} must be an int32 tensor; got {got}")
    if bounds.ndim != 1 or not len(bounds) or (count is not None and len(bounds) != count + 1):
        size = "sequences + 1" if count is None else f"sequences + 1 = {count + 1}"
        raise ValueError(f"{name} must have shape [{size}]; got {list(bounds.shape)}")
    return bounds.to(device=device, dtype=torch.int32).contiguous()


def _lengths(name: str, bounds: Tensor, longest: int, limit: str) -> Tensor:
    lengths = bounds.diff()
    require((lengths >= 0).all() & (bounds[0] == 0), f"{name} must rise from 0", bounds)
    require(lengths <= longest, f"no sequence of {name} may be longer than {limit}", bounds)
    return lengths


def check_mask(mask: Any) -> Tensor:
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        got = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise TypeError(
            f"attention_mask must be a boolean tensor that is True where hidden; got {got}. "
            "Pass an additive mask as core_attention_bias"
        )
    return mask


def real_tokens(x: Tensor, suffix: str, mask: Any, bounds: Any) -> Tensor:
    """`[b, s]`: which tokens of `x` are not padding. Lengths take precedence over a mask."""
    b, s = x.shape[:2]
    if bounds is not None:
        name = f"cu_seqlens_{suffix}"
        lengths = _lengths(name, check_bounds(name, bounds, x.device, b), s, "a row of the batch")
        return torch.arange(s, device=x.device) < lengths[:, None]
    if mask is None:
        return x.new_ones((b, s), dtype=torch.bool)
    hidden = check_mask(mask)
    if hidden.shape != (b, 1, 1, s) and hidden.shape != (1, 1, 1, s):
        raise ValueError(
            f"a padding mask for the {'queries' if suffix == 'q' else 'keys'} must have shape "
            f"{[b, 1, 1, s]}; got {list(mask.shape)}. For other masks use attn_mask_type="
            "'arbitrary', and for cross attention a pair (query mask, key mask)"
        )
    return ~hidden.to(x.device)[:, 0, 0].expand(b, s)


def padded(queries: Tensor, keys: Tensor, bottom_right: bool) -> Sides:
    """From `real_tokens`."""

    def side(real: Tensor, first: Tensor | None) -> Side:
        return Side(in_rows(ARITHMETIC, real, first), cumulative(real.sum(1)), real.shape[1], True)

    if queries is keys:
        return (side(keys, None),) * 2
    return side(queries, keys.sum(1) - queries.sum(1) if bottom_right else None), side(keys, None)


class Packing(NamedTuple):
    """One side's arguments in the "thd" layout."""

    bounds: Any
    padded_bounds: Any
    longest: int | None


class _Spans(NamedTuple):
    bounds: Tensor
    starts: Tensor
    lengths: Tensor
    """With a last sequence of no tokens, to match `starts`."""


def _spans(suffix: str, x: Tensor, given: Packing, count: int | None) -> _Spans:
    name, size = f"cu_seqlens_{suffix}", x.shape[1]
    starts = bounds = check_bounds(name, given.bounds, x.device, count)
    if given.longest is None:
        lengths = _lengths(name, bounds, size, "all the tokens")
    else:
        lengths = _lengths(name, bounds, given.longest, f"max_seqlen_{suffix}")
    if given.padded_bounds is not None:
        name = f"{name}_padded"
        starts = check_bounds(name, given.padded_bounds, x.device, len(lengths))
        fits = (starts.diff() >= lengths).all() & (starts[0] >= 0)
        require(fits, f"{name} must leave room for each sequence", starts)
    require(starts[-1] <= size, f"{name} must not end past the last token", starts)
    return _Spans(bounds, starts, pad(lengths, (0, 1)))


def packed(
    query: Tensor, key: Tensor, given: tuple[Packing, Packing], bottom_right: bool, shared: bool
) -> Sides:
    """`query` and `key` are `[1, tokens, heads, size]`. With `shared`, one packing serves both."""

    def side(x: Tensor, given: Packing, spans: _Spans, first: Tensor | None) -> Side:
        size = x.shape[1]
        tokens = in_spans(ARITHMETIC, size, spans.starts[None], spans.lengths[None], first)
        longest = size if given.longest is None else min(int(given.longest), size)
        return Side(
            tokens, spans.bounds, longest, given.padded_bounds is not None, None, spans.starts[None]
        )

    q = _spans("q", query, given[0], None)
    if shared:
        return (side(query, given[0], q, None),) * 2
    k = _spans("kv", key, given[1], len(q.bounds) - 1)
    first = (k.lengths - q.lengths)[None] if bottom_right else None
    return side(query, given[0], q, first), side(key, given[1], k, None)
