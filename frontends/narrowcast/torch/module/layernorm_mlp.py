"""A norm and a two-layer perceptron, fused."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

from narrowcast.torch import _functional
from narrowcast.torch._host import resolve_device
from narrowcast.torch.module._arguments import check_compatibility, resolve_dtype
from narrowcast.torch.module._normed import Normed
from narrowcast_core.checks import check_size
from narrowcast_core.layers.parallel import COLUMN
from narrowcast_core.numerics import activations

__all__ = ["LayerNormMLP"]


class LayerNormMLP(Normed):
    """`fc2(activation(fc1(norm(x))))`, with no residual.

    When quantized, neither the norm's output nor the activation's is written in high precision.

    Args:
        activation: gelu (the tanh form), qgelu, relu, srelu or silu; or a gated one: geglu, qgeglu,
            reglu, sreglu, swiglu, glu or clamped_swiglu. A gated `fc1_weight` has twice the rows:
            the first half goes through the activation, and the second multiplies it.
        activation_params: for clamped_swiglu, any of `limit`, `alpha` and `glu_linear_offset`.
        init_method, output_layer_init_method: fill `fc1_weight` and `fc2_weight`.
        return_bias: returns `fc2_bias`, unadded.
        checkpoint: holds only the input for backward, and runs the layer again there.
        set_parallel_mode: splits `ffn_hidden_size` over `tp_group`. A rank's gated `fc1_weight` is
            its part of the first half, then its part of the second.

    The other arguments are those of `LayerNormLinear`.
    """

    fc1_weight: Tensor
    fc1_bias: Tensor
    fc2_weight: Tensor
    fc2_bias: Tensor

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        eps: float = 1e-5,
        *,
        bias: bool = True,
        normalization: str = "LayerNorm",
        activation: str = "gelu",
        activation_params: Mapping[str, float] | None = None,
        init_method: Callable[[Tensor], Any] | None = None,
        output_layer_init_method: Callable[[Tensor], Any] | None = None,
        return_bias: bool = False,
        return_layernorm_output: bool = False,
        zero_centered_gamma: bool = False,
        params_dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = None,
        fuse_wgrad_accumulation: bool = False,
        delay_wgrad_compute: bool = False,
        checkpoint: bool = False,
        set_parallel_mode: bool = False,
        tp_group: Any = None,
        tp_size: int = 1,
        sequence_parallel: bool = False,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        return_layernorm_output_gathered: bool = False,
        name: str | None = None,
        **compatibility: Any,
    ) -> None:
        where = resolve_device(device), resolve_dtype(params_dtype)
        super().__init__(*where, 2, bias, return_bias, fuse_wgrad_accumulation, name)
        self._delay_wgrad(delay_wgrad_compute)
        self._join(tp_group, tp_size, sequence_parallel, get_rng_state_tracker)
        self._require_parallel_mode(set_parallel_mode)
        self._set_mode(COLUMN if set_parallel_mode else None, compatibility, "fc1", "fc2")
        check_compatibility("LayerNormMLP", compatibility)
        self.return_layernorm_output_gathered = bool(return_layernorm_output_gathered)
        self.hidden_size = outer = check_size("hidden_size", hidden_size)
        self.size_per_partition = inner = self._share("ffn_hidden_size", ffn_hidden_size)
        self.ffn_hidden_size = inner * self.tp_size
        wide = inner * activations.from_name(activation, activation_params).branches
        self.activation, self.checkpoint = activation, bool(checkpoint)
        self._activation_params = tuple(sorted((activation_params or {}).items()))
        self._add_norm(outer, eps, normalization, zero_centered_gamma, return_layernorm_output)
        self._add_weight("fc1_weight", wide, outer, init_method, 0)
        self._add_bias("fc1_bias", wide, True)
        self._add_weight("fc2_weight", outer, inner, output_layer_init_method, 1)
        self._add_bias("fc2_bias", outer, False)
        self._finish_building()

    def _product_name(self, weight: str) -> str:
        return ".".join(
            filter(None, (super()._product_name(weight), weight.removesuffix("_weight")))
        )

    def extra_repr(self) -> str:
        sizes = f"hidden_size={self.hidden_size}, ffn_hidden_size={self.ffn_hidden_size}"
        return self._describe(f"{sizes}, activation={self.activation!r}")

    def _mlp(
        self, x: Tensor, norm: _functional.Norm | None, first: bool | None, residual: bool
    ) -> Tensor:
        """With `residual`, the second bias is added even if it is also returned."""
        adds = self.use_bias and (residual or not self.return_bias)
        # Read now: by the time of a replay, `functional_call` has put the module's own back.
        fc1 = [self.fc1_weight], [self.fc1_bias] if self.use_bias else None
        fc2 = self.fc2_weight, self.fc2_bias if adds else None
        options: Any = {"activation_params": self._activation_params, "first": first}
        options["split"] = self._split()

        def run(x: Tensor) -> Tensor:
            return _functional.mlp(self, x, *fc1, *fc2, self.activation, norm, residual, **options)

        if self.checkpoint and torch.is_grad_enabled():
            return torch.utils.checkpoint.checkpoint(run, x, use_reentrant=False)  # type: ignore[no-any-return]
        return run(x)

    def _with_residual(self, inp: Tensor, is_first_microbatch: bool | None = None) -> Tensor:
        """`inp + self(inp)`, whose backward adds the two gradients in the norm's kernel."""
        return self._mlp(inp, self._norm(), is_first_microbatch, True)

    def forward(self, inp: Tensor, is_first_microbatch: bool | None = None) -> Any:
        x, norm, normed = self._start(inp)
        out = self._mlp(x, norm, is_first_microbatch, False)
        return self._results(out, self.fc2_bias if self.use_bias else None, self._returned(normed))
