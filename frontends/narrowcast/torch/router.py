"""Choosing each token's experts, and the loss that keeps their loads even. All work in fp32."""

import torch
from torch import Tensor

from narrowcast.torch._checks import check_tensors
from narrowcast.torch._host import HOST
from narrowcast.torch._layer_host import as_rows
from narrowcast.torch._routing import top_k
from narrowcast_core.checks import check_defaults
from narrowcast_core.host import Arrays
from narrowcast_core.layers import routing
from narrowcast_core.ops.top_k import Router

__all__ = [
    "fused_compute_score_for_moe_aux_loss",
    "fused_moe_aux_loss",
    "fused_topk_with_score_function",
]


def _route(logits: Tensor, bias: Tensor | None, router: Router) -> Arrays:
    check_tensors(logits=logits, **({} if bias is None else {"expert_bias": bias}))
    if logits.dim() == 0:
        raise ValueError("logits must be [..., experts]; got a scalar")
    results = top_k(as_rows(logits), bias, router)
    if logits.dim() == 2:
        return results  # type: ignore[no-any-return]
    return tuple(x.view(*logits.shape[:-1], x.shape[1]) for x in results)


@torch.compiler.allow_in_graph
def fused_topk_with_score_function(
    logits: Tensor,
    topk: int,
    use_pre_softmax: bool = False,
    num_groups: int | None = None,
    group_topk: int | None = None,
    scaling_factor: float | None = None,
    score_function: str = "softmax",
    expert_bias: Tensor | None = None,
    routing_map_format: str = "bytemap",
    topk_indices: Tensor | None = None,
    qb_histogram: None = None,
    qb_bin_bounds: None = None,
    qb_histogram_mode: None = None,
) -> tuple[Tensor, Tensor]:
    """The probabilities, zero where not chosen, and the boolean map. Both are shaped as `logits`.

    Args:
        logits: `[..., experts]`. -inf rules an expert out. NaN or +inf makes the token's
            probabilities NaN. The lower index wins a tie.
        use_pre_softmax: takes a softmax over all the experts, not over the chosen ones.
        num_groups, group_topk: chooses within the `group_topk` best of so many equal runs of
            experts. A run's worth is the sum of its `topk // group_topk` best scores.
        scaling_factor: multiplies the probabilities.
        score_function: "softmax", "sigmoid" or "sqrtsoftplus". The last two are divided by their
            sum over the chosen experts, unless `topk` is 1.
        expert_bias: `[experts]`, added to those two's scores only to choose. It gets no gradient.
        topk_indices: integers `[..., topk]`. The chosen experts are written into it, best first,
            and it is returned in place of the map.
    """
    check_defaults(
        "fused_topk_with_score_function",
        routing_map_format=(routing_map_format, "bytemap"),
        qb_histogram=(qb_histogram, None),
        qb_bin_bounds=(qb_bin_bounds, None),
        qb_histogram_mode=(qb_histogram_mode, None),
    )
    options = use_pre_softmax, num_groups, group_topk, scaling_factor
    router = routing.router(topk, score_function, *options, "dense")
    probs, indices, mask = _route(logits, expert_bias, router)
    if topk_indices is None:
        return probs, mask
    check_tensors(topk_indices=topk_indices)
    shape, dtype = HOST.spec(topk_indices)
    if shape != indices.shape or dtype not in ("int16", "int32", "int64"):
        raise ValueError(
            f"topk_indices must be int16, int32 or int64 {tuple(indices.shape)}; "
            f"got {dtype} {shape}"
        )
    return probs, topk_indices.copy_(indices)


@torch.compiler.allow_in_graph
def fused_compute_score_for_moe_aux_loss(
    logits: Tensor, topk: int, score_function: str, routing_map_format: str = "bytemap"
) -> tuple[Tensor, Tensor]:
    """The map of the best `topk`, with no bias or groups; then fp32 scores that sum to 1."""
    check_defaults(
        "fused_compute_score_for_moe_aux_loss", routing_map_format=(routing_map_format, "bytemap")
    )
    scores, _, mask = _route(logits, None, routing.router(topk, score_function, form="scores"))
    return mask, scores


@torch.compiler.allow_in_graph
def fused_moe_aux_loss(
    probs: Tensor,
    tokens_per_expert: Tensor,
    total_num_tokens: int | Tensor,
    num_experts: int,
    topk: int,
    coeff: float,
) -> Tensor:
    """`coeff * num_experts / (topk * total_num_tokens**2) * (probs.sum(0) @ tokens_per_expert)`."""
    check_tensors(probs=probs, tokens_per_expert=tokens_per_expert)
    counts = tokens_per_expert.detach().to(probs.device)
    return routing.aux_loss(HOST, probs, counts, total_num_tokens, num_experts, topk, coeff)  # type: ignore[no-any-return]
