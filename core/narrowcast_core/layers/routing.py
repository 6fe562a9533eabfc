"""What both frontends' routing functions share: arguments, padding, and the auxiliary loss."""

import functools
import math
import operator
from collections.abc import Sequence
from numbers import Real
from typing import Any

from narrowcast_core.cast import Cast
from narrowcast_core.checks import check_choice, check_integer
from narrowcast_core.host import Array, Arrays, Host, check_float
from narrowcast_core.ops.permute import Collect, Spread
from narrowcast_core.ops.sort import INDICES, LOST, MASKS, SortByExpert, ranks, starts_of
from narrowcast_core.ops.top_k import FUNCTIONS, Router
from narrowcast_core.plan import Plan

SPREAD, COLLECT = Spread(), Collect()
_sorter = functools.lru_cache(maxsize=256)(SortByExpert)


def whole_number(name: str, value: Any, low: int) -> int:
    """It may be a compiler's symbol, which this fixes, or an array of one element."""
    plain = isinstance(value, bool) or not hasattr(value, "__index__")
    return check_integer(name, value if plain else operator.index(value), low, LOST)


def router(
    topk: int,
    score_function: str,
    use_pre_softmax: bool = False,
    num_groups: int | None = None,
    group_topk: int | None = None,
    scaling_factor: float | None = None,
    form: str = "compact",
) -> Router:
    """From the arguments of `fused_topk_with_score_function`."""
    k = whole_number("topk", topk, 1)
    check_choice("score_function", score_function, FUNCTIONS)
    if form == "scores" or (use_pre_softmax and score_function == "softmax"):
        among = "all"
    else:
        among = "chosen" if k > 1 or score_function == "softmax" else "none"
    groups, best = (
        0 if value is None else max(whole_number(name, value, -1), 0)
        for name, value in (("num_groups", num_groups), ("group_topk", group_topk))
    )
    if (groups > 1 or best > 1) and not 1 <= best <= min(groups, k):
        raise ValueError(
            "num_groups and group_topk go together, and group_topk can be neither more than "
            f"num_groups nor more than topk={k}; got {num_groups} and {group_topk}"
        )
    if not math.isfinite(factor := 1.0 if scaling_factor is None else float(scaling_factor)):
        raise ValueError(f"scaling_factor must be a finite number or None; got {factor}")
    return Router(k, score_function, among, groups or 1, best or 1, factor, form)


def aux_loss(
    host: Host, probs: Array, counts: Array, tokens: Any, experts: int, topk: int, coeff: Any
) -> Array:
    """The frameworks fuse and differentiate it. `tokens` and `coeff` may be arrays."""
    shape, dtype = host.spec(probs)
    check_float("probs", dtype)
    experts, topk = whole_number("num_experts", experts, 1), whole_number("topk", topk, 1)
    if len(shape) != 2 or tuple(counts.shape) != shape[1:] or shape[1] % experts:
        raise ValueError(
            f"probs must be [tokens, n] and tokens_per_expert [n], for n a multiple of the "
            f"{experts} experts; got {shape} and {tuple(counts.shape)}"
        )
    if isinstance(tokens, int) and tokens < 0:
        raise ValueError(f"total_num_tokens cannot be negative; got {tokens}")
    if hasattr(tokens, "dtype") and not isinstance(tokens, Real):
        tokens = host.xp.clip(host.astype(tokens, "float32").reshape(()), 1, None)
    else:
        tokens = max(tokens, 1)
    total = (host.column_sums(probs, "float32") * host.astype(counts, "float32")).sum()
    return host.astype(total * (coeff * experts / topk / tokens / tokens), dtype)


def sort_mask(host: Host, mask: Array) -> Arrays:
    """The slots and the experts' counts, from `[tokens, experts]` of any dtype."""
    shape, dtype = host.spec(mask)
    if len(shape) != 2:
        raise ValueError(f"routing_map must be [tokens, experts]; got shape {shape}")
    return host.run(_sorter(operator.index(shape[1]), False), mask if dtype in MASKS else mask != 0)


def sort_indices(host: Host, indices: Array, experts: int | None) -> Arrays:
    """The same from `[tokens, k]`. Without `experts`, the framework sorts, and counts none."""
    shape, dtype = host.spec(indices)
    if len(shape) != 2 or "int" not in dtype:
        raise ValueError(f"the experts' indices must be integers [tokens, k]; got {dtype} {shape}")
    if dtype not in INDICES:
        indices = host.astype(indices, "int32")
    if experts is None:
        return ranks(host, indices, indices >= 0), None
    return host.run(_sorter(operator.index(experts), True), indices)


def check_room(routed: int, rows: int) -> None:
    if routed > rows:
        raise ValueError(f"routing_map sends {routed} tokens, but num_out_tokens is only {rows}")


def check_rows(named: int, rows: int) -> None:
    if named > rows:
        raise ValueError(f"row_id_map names {named} rows, but inp has only {rows}")


def padding(host: Host, counts: Array, align: int) -> Arrays:
    """Each count rounded up, and how far that moves each expert's rows."""
    padded = (counts + (align - 1)) // align * align
    return padded, starts_of(host, padded - counts)


def shifted(host: Host, slots: Array, offsets: Array) -> Array:
    """A mask's slots, with each expert's moved by its offset, if there are any."""
    if offsets is None:
        return slots
    shape, dtype = host.spec(offsets)
    if shape != tuple(slots.shape[1:]) or "int" not in dtype:
        raise ValueError(
            f"pad_offsets must be an integer for each of the map's {slots.shape[-1]} experts; "
            f"got {dtype} {shape}"
        )
    return host.xp.where(slots < 0, slots, slots + host.astype(offsets, "int32")[None])


def check_chunks(sizes: Sequence[int] | None, order: Sequence[int] | None, rows: int) -> None:
    """Of those that the host can read without waiting."""
    if sizes is not None and (min(sizes, default=0) < 0 or sum(sizes) != rows):
        raise ValueError(f"split_sizes must be counts that sum to the {rows} rows; got {sizes}")
    if order is not None and sorted(order) != list(range(len(order))):
        raise ValueError(f"the order must name each chunk once; got {order}")


def rows_stand_alone(cast: Cast) -> bool:
    """Whether a row's codes keep their meaning in any place: no scale covers just some rows."""
    return cast.block[0] <= 1


def travelling_cast(plan: Plan | None) -> Cast | None:
    """The Cast in which tokens can go to other devices' experts, if the plan has one.

    Its scales must lie within a row, so that the experts quantize them to the same values again.
    """
    if plan is None or plan.fprop is None or not (plan.wgrad or plan.dequantize_saved):
        return None
    cast = plan.fprop.lhs
    return cast if cast.block[0] == 1 and cast.scale != "nvfp4" and not cast.stochastic else None


def spread_codes(
    host: Host, cast: Cast, stored: Arrays, slots: Array, room: Array, values: Array = None
) -> tuple[Arrays, Array]:
    """`Spread`, on the codes, scales and tensor scale of a matrix whose rows stand alone."""
    codes, scales, tensor_scale = stored
    codes, values, _ = host.run(SPREAD, codes, slots, room, values, None, None)
    if cast.block[0]:

        def turned(x: Array) -> Array:
            return host.contiguous(x.T) if cast.scales_transposed else x

        scales = turned(host.run(SPREAD, turned(scales), slots, room, None, None, None)[0])
    return (codes, scales, tensor_scale), values
