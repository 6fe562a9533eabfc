"""A mixture of experts: the router, the permutations and the experts, joined."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from narrowcast.torch import _functional, _routing, router
from narrowcast.torch._host import HOST, resolve_device
from narrowcast.torch._layer_host import as_rows, own, shaped
from narrowcast.torch.distributed._experts import ExpertShare
from narrowcast.torch.module._arguments import resolve_dtype
from narrowcast.torch.module._composite import child_name
from narrowcast.torch.module._initializer import Initializer
from narrowcast.torch.module.base import Leaf, default_init
from narrowcast.torch.module.grouped_mlp import GroupedMLP
from narrowcast.torch.tensor._tensor import plain
from narrowcast_core.checks import check_flag
from narrowcast_core.host import Arrays
from narrowcast_core.layers.mixture import Gate

__all__ = ["MoE"]


class _Logits(torch.autograd.Function):
    """Summed and kept in fp32, with no fp32 copy of the tokens."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        dtype = torch.promote_types(x.dtype, weight.dtype)
        return own(HOST.dot(x.to(dtype), weight.to(dtype), "float32"))

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Arrays:
        (x, weight), (dx, dw) = ctx.saved_tensors, ctx.needs_input_grad
        dtype = torch.promote_types(x.dtype, weight.dtype)
        g = g.to(dtype)
        with torch._C._DisableAutocast():  # A compiler traces this under forward's autocast.
            return g @ weight.to(dtype) if dx else None, g.T @ x.to(dtype) if dw else None


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _logits(x: Tensor, weight: Tensor) -> Tensor:
    return _Logits.apply(x, weight)  # type: ignore[no-any-return, no-untyped-call]


class MoE(Leaf):
    """Sends each token to `topk` of `num_experts` MLPs, and sums their weighted outputs.

    No token is dropped. The router is never quantized, and its logits are fp32.

    Args:
        score_function, use_pre_softmax, num_groups, group_topk, scaling_factor: as for
            `router.fused_topk_with_score_function`.
        expert_bias: keeps a buffer of that name, which sways the choice of experts and nothing
            else. See `update_expert_bias`.
        aux_loss_coeff: the weight of the loss that evens the experts' loads.
        ep_group: each of its ranks holds an equal run of the experts.
        quantize_dispatch: tokens go to those ranks as codes, if their scales lie within a row.

    The other arguments are those of `GroupedMLP`. `init_method` also fills `router_weight`.
    """

    expert_bias: Tensor | None

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        num_experts: int,
        topk: int,
        *,
        activation: str = "swiglu",
        activation_params: Mapping[str, float] | None = None,
        score_function: str = "softmax",
        use_pre_softmax: bool = False,
        num_groups: int | None = None,
        group_topk: int | None = None,
        scaling_factor: float | None = None,
        expert_bias: bool = False,
        aux_loss_coeff: float = 0.0,
        ep_group: Any = None,
        quantize_dispatch: bool = True,
        init_method: Callable[[Tensor], Any] | None = None,
        output_layer_init_method: Callable[[Tensor], Any] | None = None,
        params_dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = None,
        single_grouped_weight: bool = False,
        fuse_wgrad_accumulation: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__()
        check_flag("quantize_dispatch", quantize_dispatch)
        choice = use_pre_softmax, num_groups, group_topk, scaling_factor
        gate = Gate.of(num_experts, topk, score_function, *choice, expert_bias, aux_loss_coeff)
        self.num_experts = experts = gate.experts
        self.topk, self._router = gate.router.k, tuple(gate.router)
        self.score_function, self.aux_loss_coeff = score_function, gate.coeff
        self.quantize_dispatch = quantize_dispatch
        where: Any = {"device": resolve_device(device)}
        options = where | {
            "activation": activation,
            "activation_params": activation_params,
            "init_method": init_method,
            "output_layer_init_method": output_layer_init_method,
            "params_dtype": params_dtype,
            "single_grouped_weight": single_grouped_weight,
            "fuse_wgrad_accumulation": fuse_wgrad_accumulation,
            "name": child_name(name, "experts"),
        }
        sizes = experts, hidden_size, ffn_hidden_size
        self.experts = (
            GroupedMLP(*sizes, **options)
            if ep_group is None
            else ExpertShare(ep_group, *sizes, **options)
        )
        self._initializer = Initializer(default_init if init_method is None else init_method)
        weight = torch.empty(experts, hidden_size, dtype=resolve_dtype(params_dtype), **where)
        self.router_weight = torch.nn.Parameter(weight)
        bias = torch.empty(experts, dtype=torch.float32, **where) if expert_bias else None
        self.register_buffer("expert_bias", bias)
        # No buffer, or DDP would send rank 0's before every pass.
        self._load = torch.zeros(experts, dtype=torch.int64, **where)
        if not weight.is_meta:
            self._reset_router()

    def _reset_router(self) -> None:
        with torch.no_grad():
            self._initializer(self.router_weight)
        self._load = torch.zeros_like(self._load, device=self.router_weight.device)
        if self.expert_bias is not None:
            self.expert_bias.zero_()

    def reset_parameters(self) -> None:
        """Initialises the experts and the router. Those still on "meta" get the default device."""
        self._leave_meta()
        self.experts.reset_parameters()
        self._reset_router()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """The bias stays fp32: its steps are too small for 16 bits."""
        bias = self.expert_bias
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if (
            bias is not None
            and self.expert_bias is not None
            and self.expert_bias.dtype != bias.dtype
        ):
            self.expert_bias = bias.to(self.expert_bias.device)
        self._follow_router()
        return self

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        self._follow_router()

    def _follow_router(self) -> Tensor:
        """The loads. `fully_shard` and some loaders move parameters without telling the module."""
        load, device = self._load, self.router_weight.device
        if load.device != device:
            self._load = torch.zeros_like(load, device=device) if load.is_meta else load.to(device)
        if self.expert_bias is not None and self.expert_bias.dtype != torch.float32:
            self.expert_bias = self.expert_bias.float()  # A loader assigned a narrow one.
        return self._load

    def extra_repr(self) -> str:
        return f"num_experts={self.num_experts}, topk={self.topk}, {self.score_function}"

    @torch.no_grad()
    def update_expert_bias(self, rate: float = 1e-3, group: Any = None) -> None:
        """Moves each expert's bias by `rate`, against its load in training since the last call.

        Loads are summed over `group`: by default, all the ranks there are.
        """
        if self.expert_bias is None:
            raise ValueError("this MoE has no bias to update; build it with expert_bias=True")
        load = self._follow_router()
        if dist.is_available() and dist.is_initialized():
            dist.all_reduce(load, group=group)
        self.expert_bias.add_((load.sum() - load * self.num_experts).sign(), alpha=rate)
        load.zero_()

    def _aux_loss(self, logits: Tensor) -> Tensor:
        if not self.aux_loss_coeff:
            return logits.new_zeros(())
        chosen, scores = router.fused_compute_score_for_moe_aux_loss(
            logits, self.topk, self.score_function
        )
        sizes = logits.shape[0], self.num_experts, self.topk
        return router.fused_moe_aux_loss(scores, chosen.sum(0), *sizes, self.aux_loss_coeff)  # type: ignore[no-any-return]

    def forward(
        self, inp: Tensor, is_first_microbatch: bool | None = None
    ) -> tuple[Tensor, Tensor]:
        """The output, shaped as `inp`; and the auxiliary loss of these tokens, to add to yours."""
        weight, experts = self.router_weight, self.experts
        _functional.check_input(inp, weight.shape[1], weight)
        dtype, x = _functional.output_dtype(inp), as_rows(plain(inp))
        logits, x = _logits(x, weight), x.to(dtype)
        probs, indices, _ = _routing.top_k(logits, self.expert_bias, self._router)
        slots, counts = _routing.sort_by_expert(indices, self.num_experts)
        if self.expert_bias is not None and self.training:
            self._follow_router().add_(counts)
        if isinstance(experts, ExpertShare):
            routed = slots, probs, counts
            y = experts._on_tokens(x, routed, is_first_microbatch, self.quantize_dispatch)
        else:
            rows, probs = _routing.spread(x, slots, x.shape[0] * self.topk, probs)
            y = _routing.collect(experts(rows, counts, probs, is_first_microbatch), slots)[0]
        return shaped(y, *inp.shape), self._aux_loss(logits)
