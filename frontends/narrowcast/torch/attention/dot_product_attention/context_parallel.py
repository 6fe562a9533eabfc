"""Splits a batch among the ranks of a context-parallel group, and puts results back together.

`cp_group` is what the layers take: a process group, or the pair for "a2a+p2p". None is the world.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from narrowcast.torch._checks import check_tensors
from narrowcast.torch.attention import _context, _sequences
from narrowcast.torch.attention._arithmetic import ARITHMETIC
from narrowcast_core.attention import context
from narrowcast_core.checks import check_choice, check_integer

__all__ = [
    "gather_from_cp_ranks",
    "generate_positional_ids_for_cp",
    "get_batch_on_this_cp_rank",
    "pad_thd_sequences_for_cp",
    "split_for_cp_rank",
]


def _padded(cu_seqlens: Tensor, factor: int) -> tuple[Tensor, Tensor, Tensor]:
    """The padded starts; and for each token, padding too, its sequence and its position."""
    factor = check_integer("divisibility_factor", factor, 1, 2**31 - 1)
    bounds = _sequences.check_bounds("cu_seqlens", cu_seqlens, None, None)
    lengths = bounds.diff()
    _sequences.require(
        (lengths >= 0).all() & (bounds[0] == 0), "cu_seqlens must rise from 0", bounds
    )
    lengths = (lengths + factor - 1) // factor * factor
    starts, sequence = _sequences.cumulative(lengths), torch.repeat_interleave(lengths)
    return starts, sequence, torch.arange(len(sequence), device=starts.device) - starts[sequence]


def pad_thd_sequences_for_cp(
    input_ids: Tensor,
    labels: Tensor,
    cu_seqlens: Tensor,
    divisibility_factor: int,
    padding_token_id: int = 0,
    padding_label_id: int = -100,
) -> tuple[Tensor, Tensor, Tensor]:
    """Pads each packed sequence to a multiple of `divisibility_factor`, usually `2 * cp_size`.

    The ids and labels are `[tokens]` or `[1, tokens]`. Returns both as vectors, and the
    `cu_seqlens_padded` for them. Their size depends on the lengths, so call it in the data loader.
    """
    check_tensors(input_ids=input_ids, labels=labels)
    starts, sequence, position = _padded(cu_seqlens, divisibility_factor)
    source = cu_seqlens[sequence] + position
    real, total = source < cu_seqlens[sequence + 1], int(cu_seqlens[-1])

    def spread(name: str, x: Tensor, padding: int) -> Tensor:
        if x.shape[:-1] not in ((), (1,)) or not x.ndim or x.shape[-1] < total:
            raise ValueError(
                f"{name} must be [tokens] or [1, tokens], with the {total} tokens of cu_seqlens; "
                f"got {list(x.shape)}"
            )
        found = x.flatten()[(source * real).to(x.device)]
        return found.masked_fill(~real.to(x.device), padding)

    ids = spread("input_ids", input_ids, padding_token_id)
    return ids, spread("labels", labels, padding_label_id), starts.to(cu_seqlens.dtype)


def generate_positional_ids_for_cp(
    cu_seqlens: Tensor, divisibility_factor: int, dtype: torch.dtype = torch.long
) -> Tensor:
    """Each token's position once the sequences are padded. The count runs on through padding."""
    return _padded(cu_seqlens, divisibility_factor)[2].to(dtype)


def _resolve(cp_group: Any) -> _context.Context:
    pair = isinstance(cp_group, Sequence) and len(cp_group) == 2
    group = dist.group.WORLD if cp_group is None else cp_group
    return _context.resolve(group, "a2a+p2p" if pair else "p2p")


def _spans(cp: _context.Context, x: Tensor, total: int, starts: Tensor | None) -> Tensor | None:
    context.check_length("the tensor", total, cp.size)
    if starts is None:
        return None
    starts = _sequences.check_bounds("cu_seqlens_padded", starts, None, None)
    fits = (starts.diff() >= 0).all() & (starts[0] >= 0) & (starts[-1] <= total)
    _sequences.require(fits, "cu_seqlens_padded must rise, and end within the tokens", starts)
    _sequences.check_chunks("cu_seqlens_padded", starts, cp.size)
    return starts.to(x.device)[None]


def split_for_cp_rank(
    x: Tensor, cp_group: Any = None, dim: int = 0, cu_seqlens_padded: Tensor | None = None
) -> Tensor:
    """This rank's tokens of `x`, which has all of them along `dim`. Nothing is sent."""
    check_tensors(x=x)
    cp, total = _resolve(cp_group), x.size(dim)
    spans = _spans(cp, x, total, cu_seqlens_padded)
    return x.index_select(dim, context.held(ARITHMETIC, total, cp.rank, cp.size, x, spans)[0])


def gather_from_cp_ranks(
    x: Tensor, cp_group: Any = None, dim: int = 0, cu_seqlens_padded: Tensor | None = None
) -> Tensor:
    """The inverse of `split_for_cp_rank`: all the ranks' tokens in their order, on every rank.

    A rank gets the gradient of its own tokens, which is right if all compute the same loss.
    """
    check_tensors(x=x)
    cp, wire, own = _resolve(cp_group), ARITHMETIC.collectives, x.movedim(dim, 0)
    count, joined = len(own), own.detach()
    spans = _spans(cp, x, count * cp.size, cu_seqlens_padded)
    for group in cp.groups:
        joined = wire.wait(wire.all_gather(joined, group))
    joined = joined.slice_scatter(own, 0, cp.rank * count, (cp.rank + 1) * count)
    order = context.restoring(ARITHMETIC, len(joined), cp.size, x, spans)[0]
    return joined.movedim(0, dim).index_select(dim, order)


def get_batch_on_this_cp_rank(
    cu_seqlens_padded: Tensor | None,
    input_ids_padded: Tensor | None,
    labels_padded: Tensor | None,
    position_ids_padded: Tensor | None,
    cp_group: Any = None,
    qvk_format: str = "thd",
) -> tuple[Tensor | None, ...]:
    """This rank's tokens of the ids, the labels and the positions. A None stays None.

    In "thd" each is `[tokens, ...]` or `[batch, tokens, ...]`. The other formats have no use for
    `cu_seqlens_padded`.
    """
    check_choice("qvk_format", qvk_format, ("thd", "bshd", "sbhd"))
    starts = None
    if qvk_format == "thd":
        starts = _sequences.check_bounds("cu_seqlens_padded", cu_seqlens_padded, None, None)

    def split(x: Tensor) -> Tensor:
        if starts is None:
            return split_for_cp_rank(x, cp_group, qvk_format.index("s") if x.ndim > 1 else 0)
        second = x.ndim > 1 and (len(x) == 1 or x.shape[1] == int(starts[-1]))
        return split_for_cp_rank(x, cp_group, int(second), starts)

    given = input_ids_padded, labels_padded, position_ids_padded
    return tuple(None if x is None else split(x) for x in given)
