"""A mixture of experts."""

import abc
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from narrowcast.jax._experts import Site
from narrowcast.jax._layers.axes import FSDP, JOINED, TENSOR, WHOLE
from narrowcast.jax._layers.base import Axes, Initializer, Layer, Parameter, Parts
from narrowcast.jax._layers.kernels import kernel, kernel_initializer, side_by_side
from narrowcast.jax._logical import W_EXPERT_AXES
from narrowcast.jax._mixture import Mixture, expert_axis, experts_in_view, mixture
from narrowcast.jax._operands import as_floats, as_operands
from narrowcast_core.checks import check_flag, check_size
from narrowcast_core.host import Array, Arrays
from narrowcast_core.layers.mixture import Gate
from narrowcast_core.layers.routing import travelling_cast
from narrowcast_core.numerics.activations import Activation, from_name


def _for_each_expert(experts: int, one: Parameter) -> Parameter:
    """A device that sees only its own experts draws what the whole layer would for those."""

    def initialize(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
        keys = jax.random.split(key, experts)
        if shape[0] < experts:
            keys = keys.reshape(-1, shape[0], *keys.shape[1:])[jax.lax.axis_index(expert_axis())]
        return jax.vmap(lambda key: one.initializer(key, shape[1:], dtype))(keys)

    return Parameter((experts_in_view(experts), *one.shape), initialize, one.axes)


@dataclass(eq=False, repr=False)
class MoE(Layer):
    """Takes each token through `topk` of the experts, each an MLP, and sums their weighted results.

    It gives the result and the auxiliary loss, and drops no token. The router works in fp32, and
    the experts are quantized inside `autocast`. `MeshResource.ep_resource` splits them.

    Its parameters are `router_kernel` `[H, E]`, `wi_kernel` `[E, H, n, F]` for an activation of n
    branches, and `wo_kernel` `[E, F, H]`.

    Attributes:
        activation, activation_params: by PyTorch's names, such as "swiglu", "geglu" or "gelu".
        score_function, use_pre_softmax, num_groups, group_topk, scaling_factor: as for
            `router.fused_topk_with_score_function`.
        expert_bias: holds `router_bias`, fp32 `[E]`, which is added to the scores only to choose.
            It is no parameter; in Linen its collection is "router".
        aux_loss_coeff: multiplies the loss that keeps the experts' loads even.
        quantize_dispatch: tokens go to other devices as codes, if their scales lie within a row.
        kernel_init, router_init: by default, truncated normal by fan-in, for each expert's matrix.
        router_axes, kernel_axes_1, kernel_axes_2: the parameters' logical axis names.
    """

    hidden_size: int
    ffn_hidden_size: int
    num_experts: int
    topk: int
    activation: str = "swiglu"
    activation_params: Mapping[str, float] | None = None
    score_function: str = "softmax"
    use_pre_softmax: bool = False
    num_groups: int | None = None
    group_topk: int | None = None
    scaling_factor: float | None = None
    expert_bias: bool = False
    aux_loss_coeff: float = 0.0
    quantize_dispatch: bool = True
    kernel_init: Initializer | None = None
    router_init: Initializer | None = None
    router_axes: Axes = (WHOLE, JOINED)
    kernel_axes_1: Axes = (W_EXPERT_AXES, FSDP, JOINED, TENSOR)
    kernel_axes_2: Axes = (W_EXPERT_AXES, TENSOR, FSDP)
    dtype: Any = jnp.float32

    _products = "_0", "_1"

    def __post_init__(self) -> None:
        check_size("hidden_size", self.hidden_size)
        check_size("ffn_hidden_size", self.ffn_hidden_size)
        check_flag("quantize_dispatch", self.quantize_dispatch)
        self._gate()
        self._activation()

    def _gate(self) -> Gate:
        return Gate.of(
            self.num_experts,
            self.topk,
            self.score_function,
            self.use_pre_softmax,
            self.num_groups,
            self.group_topk,
            self.scaling_factor,
            self.expert_bias,
            self.aux_loss_coeff,
        )

    def _activation(self) -> Activation:
        return from_name(self.activation, self.activation_params)

    def _groups(self) -> tuple[int, ...]:
        return (experts_in_view(self.num_experts),)

    def _parts(self) -> Parts:
        experts, n = self.num_experts, self._activation().branches
        outer, inner = self.hidden_size, self.ffn_hidden_size
        each = kernel_initializer(self.kernel_init)
        router = kernel_initializer(self.router_init)
        first = kernel((outer,), (n, inner), side_by_side(*[each] * n), self.kernel_axes_1)
        second = Parameter((inner, outer), each, self.kernel_axes_2)
        return {
            "router_kernel": Parameter((outer, self.num_experts), router, self.router_axes),
            "wi_kernel": _for_each_expert(experts, first),
            "wo_kernel": _for_each_expert(experts, second),
        }

    def _kernels(self) -> dict[str, int]:
        return {"wi_kernel": 1, "wo_kernel": 1}

    @abc.abstractmethod
    def _router_bias(self) -> Array: ...

    def __call__(self, inputs: Array, *, return_tokens_per_expert: bool = False) -> Arrays:
        """With `return_tokens_per_expert`, also int32 `[E]`: how many tokens each was given."""
        (x,) = as_floats(inputs=self._input(inputs))
        if x.shape[-1:] != (self.hidden_size,):
            raise ValueError(
                f"the input's last axis must be hidden_size={self.hidden_size}; got {x.shape}"
            )
        own = self._bind(self._parts())
        bias = self._router_bias() if self.expert_bias else None
        router = as_floats(router_kernel=own["router_kernel"], router_bias=bias)
        kernels = as_operands(wi_kernel=own["wi_kernel"], wo_kernel=own["wo_kernel"])
        sets = self._quantizers("_0"), self._quantizers("_1")
        site = Site.of(sets, kernels, x, x.dtype, self._activation())
        cast = travelling_cast(site.plans[0]) if self.quantize_dispatch else None
        results = mixture(
            Mixture(self._gate(), site, cast), x, router, kernels, sets, self._sr_rng()
        )
        return results if return_tokens_per_expert else results[:2]
