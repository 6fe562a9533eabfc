"""Sorting tokens by expert, and back. Every run gives the same bits.

Values on the CPU are checked. Those on a GPU are not read by the host, and a token that a wrong
one leaves without a row comes back as NaN.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from narrowcast.torch._checks import check_tensors
from narrowcast.torch._layer_host import LAYER_HOST, is_eager
from narrowcast.torch._routing import collect, room, spread
from narrowcast.torch._tracing import is_tracing
from narrowcast_core.checks import check_choice
from narrowcast_core.host import Arrays
from narrowcast_core.layers import routing
from narrowcast_core.ops.sort import SortChunks

__all__ = [
    "moe_permute",
    "moe_permute_and_pad_with_probs",
    "moe_permute_with_probs",
    "moe_sort_chunks_by_index",
    "moe_sort_chunks_by_index_with_probs",
    "moe_unpermute",
]

_MAP_TYPES = "mask", "index"
_SORT_CHUNKS = SortChunks()


def _readable(x: Tensor) -> bool:
    return x.is_cpu and is_eager(x)


def _check(inp: Tensor, **others: Tensor) -> None:
    check_tensors(inp=inp, **others)
    if inp.dim() != 2:
        raise ValueError(f"inp must be [tokens, width]; got shape {tuple(inp.shape)}")


def _count(value: Any, low: int) -> Any:
    symbolic = isinstance(value, torch.SymInt)
    return value if symbolic else routing.whole_number("num_out_tokens", value, low)


def _by_mask(inp: Tensor, probs: Tensor | None, routing_map: Tensor, num_out_tokens: int) -> Arrays:
    rows = _count(num_out_tokens, 0)
    slots, counts = routing.sort_mask(LAYER_HOST, routing_map.detach())
    if _readable(counts):
        routing.check_room(int(counts.sum()), rows)
    return *spread(inp, slots, rows, probs), slots


@torch.compiler.allow_in_graph
def moe_permute(
    inp: Tensor,
    routing_map: Tensor,
    num_out_tokens: int = -1,
    max_token_num: int = -1,
    map_type: str = "mask",
) -> tuple[Tensor, Tensor]:
    """A row for each token that each expert gets, by expert and then by token; and `row_id_map`.

    Args:
        inp: `[tokens, width]`. A quantized one stays so, unless its blocks are several rows high.
        routing_map: a "mask" `[tokens, experts]`; or the "index" of each token's experts,
            `[tokens, topk]`, where a negative one is none.
        num_out_tokens: the rows of the result. Spare ones are zero. A mask needs it. For indices,
            0 or -1 means `tokens * topk`, and fewer than that drops the last rows.
        max_token_num: a hint, which is not needed.
    """
    _check(inp, routing_map=routing_map)
    check_choice("map_type", map_type, _MAP_TYPES)
    if map_type == "mask":
        permuted, _, slots = _by_mask(inp, None, routing_map, num_out_tokens)
        return permuted, slots
    rows, (slots, _) = (
        _count(num_out_tokens, -1),
        routing.sort_indices(LAYER_HOST, routing_map, None),
    )
    if rows <= 0:
        rows = math.prod(slots.shape)
    else:
        slots = torch.where(slots < rows, slots, -1)
    return spread(inp, slots, rows)[0], slots


@torch.compiler.allow_in_graph
def moe_permute_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, num_out_tokens: int
) -> tuple[Tensor, Tensor, Tensor]:
    """As `moe_permute` by a mask, with each row's entry of `probs` as the second result."""
    _check(inp, probs=probs, routing_map=routing_map)
    return _by_mask(inp, probs, routing_map, num_out_tokens)


@torch.compiler.allow_in_graph
def _permute_and_pad(
    inp: Tensor, probs: Tensor, routing_map: Tensor, stated: Tensor, align: int, rows: int
) -> Arrays:
    slots, counts = routing.sort_mask(LAYER_HOST, routing_map.detach())
    if stated.shape != counts.shape or (
        _readable(counts) and _readable(stated) and stated.tolist() != counts.tolist()
    ):
        found = f", {counts.tolist()}" if _readable(counts) else ""
        raise ValueError(
            f"tokens_per_expert must be the sums of routing_map's {len(counts)} columns{found}; "
            f"got {stated}"
        )
    # The map's own counts, so that the results agree with each other whatever was stated.
    padded, offsets = routing.padding(LAYER_HOST, counts.long(), align)
    return (
        *spread(inp, routing.shifted(LAYER_HOST, slots, offsets), rows, probs),
        slots,
        offsets,
        padded,
    )


def moe_permute_and_pad_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, tokens_per_expert: Tensor, align_size: int
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor]:
    """As `moe_permute_with_probs`, with zeros that bring each expert to a multiple of `align_size`.

    Its last results are `pad_offsets`, for `moe_unpermute`, and the padded counts. In eager code
    the first is None if nothing was padded. The result's shape depends on `tokens_per_expert`, so
    the host reads it: keep it on the CPU, or this waits for the GPU.
    """
    _check(inp, probs=probs, routing_map=routing_map, tokens_per_expert=tokens_per_expert)
    if isinstance(align_size, bool) or not isinstance(align_size, int) or align_size < 1:
        raise ValueError(f"align_size must be a positive integer; got {align_size!r}")
    tracing = is_tracing()
    stated = (tokens_per_expert if tracing else tokens_per_expert.cpu()).long()
    rows = ((stated.clamp(min=0) + (align_size - 1)) // align_size * align_size).sum().item()
    torch._check(rows >= 0)
    exact = not tracing and not (stated % align_size).any()
    align = 1 if exact else align_size
    *results, offsets, padded = _permute_and_pad(inp, probs, routing_map, stated, align, rows)
    return *results, None if exact else offsets, padded  # type: ignore[return-value]


@torch.compiler.allow_in_graph
def moe_unpermute(
    inp: Tensor,
    row_id_map: Tensor,
    merging_probs: Tensor | None = None,
    restore_shape: Sequence[int] | None = None,
    map_type: str = "mask",
    probs: Tensor | None = None,
    pad_offsets: Tensor | None = None,
) -> Tensor:
    """`[tokens, width]`: the sum of each token's rows, in fp32, in the order of the experts.

    Args:
        merging_probs: the rows' weights, shaped as the routing map was. `probs` is its old name.
        restore_shape: the result's. The map knows the tokens, so it may be left out.
        pad_offsets: from `moe_permute_and_pad_with_probs`, if `inp` still has its padding.
    """
    optional = {"merging_probs": merging_probs, "probs": probs, "pad_offsets": pad_offsets}
    _check(inp, row_id_map=row_id_map, **{k: x for k, x in optional.items() if x is not None})
    check_choice("map_type", map_type, _MAP_TYPES)
    if probs is not None and merging_probs is not None:
        raise ValueError("probs is the old name of merging_probs; give only one")
    if pad_offsets is not None:
        if map_type != "mask":
            raise ValueError("pad_offsets goes only with map_type='mask'")
        row_id_map = routing.shifted(LAYER_HOST, row_id_map, pad_offsets.to(row_id_map.device))
    out: Tensor = collect(inp, row_id_map, probs if merging_probs is None else merging_probs)[0]
    if _readable(row_id_map) and row_id_map.numel():
        routing.check_rows(int(row_id_map.max()) + 1, inp.shape[0])
    if restore_shape is None or (shape := tuple(restore_shape)) == out.shape:
        return out
    if (math.prod(shape[:-1]), *shape[-1:]) != out.shape:
        raise ValueError(f"restore_shape={shape} does not fit a result of {tuple(out.shape)}")
    return out.view(shape)


def _sort_chunks(inp: Tensor, probs: Tensor | None, sizes: Tensor, order: Tensor) -> Arrays:
    _check(inp, split_sizes=sizes, sorted_index=order)
    rows = room(inp.shape[0], inp)
    (sources,) = LAYER_HOST.run(_SORT_CHUNKS, sizes.to(inp.device), order.to(inp.device), rows)
    known_sizes, known_order = (x.tolist() if _readable(x) else None for x in (sizes, order))
    routing.check_chunks(known_sizes, known_order, inp.shape[0])
    return collect(inp, sources, None, probs)  # type: ignore[no-any-return]


@torch.compiler.allow_in_graph
def moe_sort_chunks_by_index(inp: Tensor, split_sizes: Tensor, sorted_index: Tensor) -> Tensor:
    """`inp`, cut into chunks of `split_sizes` rows, and joined in the order `sorted_index`."""
    return _sort_chunks(inp, None, split_sizes, sorted_index)[0]  # type: ignore[no-any-return]


@torch.compiler.allow_in_graph
def moe_sort_chunks_by_index_with_probs(
    inp: Tensor, probs: Tensor, split_sizes: Tensor, sorted_index: Tensor
) -> tuple[Tensor, Tensor]:
    """As `moe_sort_chunks_by_index`, with `probs`, one for each row, in the same order."""
    check_tensors(probs=probs)
    out, moved = _sort_chunks(inp, probs, split_sizes, sorted_index)
    return out, moved.squeeze(1)
