"""What both frontends' mixtures of experts share: the options of their routers."""

import math
from numbers import Real
from typing import NamedTuple

from narrowcast_core.checks import check_flag, check_integer
from narrowcast_core.host import Spec
from narrowcast_core.layers import routing
from narrowcast_core.ops.grouped.slabs import MAX_GROUPS
from narrowcast_core.ops.top_k import Router


class Gate(NamedTuple):
    """`router` chooses the experts. `scorer` is for the auxiliary loss, if there is one."""

    experts: int
    router: Router
    scorer: Router | None
    coeff: float

    @staticmethod
    def of(
        num_experts: int,
        topk: int,
        score_function: str,
        use_pre_softmax: bool,
        num_groups: int | None,
        group_topk: int | None,
        scaling_factor: float | None,
        expert_bias: bool,
        aux_loss_coeff: float,
    ) -> "Gate":
        """From a layer's arguments, which it checks."""
        experts = check_integer("num_experts", num_experts, 1, MAX_GROUPS)
        check_flag("expert_bias", expert_bias)
        if not isinstance(aux_loss_coeff, Real) or not 0 <= float(aux_loss_coeff) < math.inf:
            raise ValueError(f"aux_loss_coeff must be a number, 0 or more; got {aux_loss_coeff!r}")
        limits = use_pre_softmax, num_groups, group_topk, scaling_factor
        router = routing.router(topk, score_function, *limits)
        router.results(Spec((0, experts), "float32"))
        if expert_bias and score_function == "softmax":
            raise ValueError("expert_bias=True needs score_function 'sigmoid' or 'sqrtsoftplus'")
        scorer = routing.router(topk, score_function, form="scores") if aux_loss_coeff else None
        return Gate(experts, router, scorer, float(aux_loss_coeff))
