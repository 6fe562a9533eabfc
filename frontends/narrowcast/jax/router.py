"""Choosing each token's experts, and the loss that keeps their loads even. All work in fp32."""

import enum

import jax
import jax.numpy as jnp

from narrowcast.jax._host import HOST
from narrowcast.jax._routing import top_k
from narrowcast_core.host import Array
from narrowcast_core.layers import routing
from narrowcast_core.quantized import as_matrix

__all__ = ["ScoreFunction", "fused_moe_aux_loss", "fused_topk_with_score_function"]


class ScoreFunction(enum.Enum):
    """How a router turns logits into scores."""

    SOFTMAX = "softmax"
    SIGMOID = "sigmoid"
    SQRTSOFTPLUS = "sqrtsoftplus"


def fused_topk_with_score_function(
    logits: Array,
    topk: int,
    use_pre_softmax: bool = False,
    num_groups: int | None = -1,
    group_topk: int | None = -1,
    scaling_factor: float | None = 1.0,
    score_function: str | ScoreFunction = ScoreFunction.SOFTMAX,
    expert_bias: Array = None,
    compute_aux_scores: bool = False,
) -> tuple[Array, Array]:
    """The probabilities, zero where not chosen, and the boolean map. Both are shaped as `logits`.

    The arguments are those of PyTorch's function; -1 means no groups.

    With `compute_aux_scores`, the first result is every expert's fp32 score, and they sum to 1.
    These are for the auxiliary loss, so neither they nor that map depend on the bias, the groups,
    `scaling_factor` or `use_pre_softmax`.
    """
    logits = jnp.asarray(logits)
    if logits.ndim == 0:
        raise ValueError("logits must be [..., experts]; got a scalar")
    name = score_function.value if isinstance(score_function, ScoreFunction) else score_function
    name = name.lower() if isinstance(name, str) else name
    if compute_aux_scores:
        router, bias = routing.router(topk, name, form="scores"), None
    else:
        options = use_pre_softmax, num_groups, group_topk, scaling_factor
        router = routing.router(topk, name, *options, "dense")
        bias = None if expert_bias is None else jnp.asarray(expert_bias)
    probs, _, mask = top_k(logits.reshape(as_matrix(logits.shape)), bias, router)
    return probs.reshape(logits.shape), mask.reshape(logits.shape)


def fused_moe_aux_loss(probs: Array, tokens_per_expert: Array, topk: int, coeff: float) -> Array:
    """`coeff * E / (topk * T**2) * (probs.sum(0) @ tokens_per_expert)`, for `probs` of `[T, E]`."""
    probs, counts = jnp.asarray(probs), jax.lax.stop_gradient(jnp.asarray(tokens_per_expert))
    if probs.ndim != 2:
        raise ValueError(f"probs must be [tokens, experts]; got shape {probs.shape}")
    return routing.aux_loss(HOST, probs, counts, probs.shape[0], probs.shape[1], topk, coeff)
