"""The linear layer."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from narrowcast.torch import _checkpoints, _context, _linear
from narrowcast.torch._autocast import active_key, state_width
from narrowcast.torch.module._arguments import (
    check_compatibility,
    check_size,
    resolve_device,
    resolve_dtype,
    resolve_parts,
)
from narrowcast.torch.module._initializer import Initializer
from narrowcast.torch.module.base import TransformerEngineBaseModule
from narrowcast_core.checks import check_defaults

__all__ = ["Linear"]

_default_init = functools.partial(torch.nn.init.normal_, std=0.023)


class Linear(TransformerEngineBaseModule):
    """`y = x @ weight.T + bias`, quantized inside `autocast` and in high precision outside it.

    Args:
        in_features, out_features: any sizes; what the hardware needs is padded inside.
        bias: without one, the attribute `bias` is an empty tensor.
        return_bias: returns `(y, bias)` with the bias unadded, for the caller to fuse.
        init_method: fills a weight in place; by default, normally with a deviation of 0.023.
        params_dtype: by default, torch's default dtype.
        device: by default, the GPU if there is one. On "meta", call `reset_parameters` later.
        parameters_split: names, or a dict of name to rows. The layer then has `<name>_weight` and
            `<name>_bias` for each, stacked by rows.
        fuse_wgrad_accumulation: adds the weight's gradient into `weight.main_grad`, not `.grad`.
        save_original_input: saves the input instead of its codes, for when it is kept anyway.
        name: a label, shown in `repr`.
        **compatibility: Transformer Engine's other arguments, at their defaults.
    """

    weight: Tensor
    bias: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        return_bias: bool = False,
        init_method: Callable[[Tensor], Any] | None = None,
        params_dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = None,
        parameters_split: Sequence[str] | Mapping[str, int] | None = None,
        fuse_wgrad_accumulation: bool = False,
        save_original_input: bool = False,
        name: str | None = None,
        **compatibility: Any,
    ) -> None:
        check_compatibility("Linear", compatibility)
        in_features = check_size("in_features", in_features)
        out_features = check_size("out_features", out_features)
        dtype = resolve_dtype(params_dtype)
        parts, device = resolve_parts(parameters_split, out_features), resolve_device(device)
        if fuse_wgrad_accumulation and len(parts) > 1:
            raise ValueError(
                f"fuse_wgrad_accumulation=True needs one weight; "
                f"drop parameters_split={parameters_split!r}"
            )
        super().__init__(device)
        self.in_features, self.out_features, self.name = in_features, out_features, name
        self.use_bias, self.return_bias = bool(bias), return_bias
        self.fuse_wgrad_accumulation = fuse_wgrad_accumulation
        self.save_original_input = save_original_input
        self._init_method = Initializer(_default_init if init_method is None else init_method)
        self.weight_names = [f"{prefix}weight" for prefix in parts]
        self.bias_names = [f"{prefix}bias" for prefix in parts]
        for key, rows in zip(self.weight_names, parts.values(), strict=True):
            setattr(
                self, key, Parameter(torch.empty(rows, in_features, dtype=dtype, device=device))
            )
        for key, rows in zip(self.bias_names, parts.values(), strict=True):
            values = torch.empty(rows if bias else 0, dtype=dtype, device=device)
            if bias:
                self.register_parameter(key, Parameter(values))
            else:
                self.register_buffer(key, values, persistent=False)
        if device.type != "meta":
            self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialises the parameters and scales. Those still on "meta" get the default device."""
        self._leave_meta()
        with torch.no_grad():
            for key in self.weight_names:
                self._init_method(getattr(self, key))
            for key in self.bias_names:
                getattr(self, key).zero_()
        self._reset_state(getattr(self, self.weight_names[0]).device)

    def extra_repr(self) -> str:
        label = "" if self.name is None else f", name={self.name!r}"
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.use_bias}{label}"

    def _stacked(self, names: list[str]) -> Tensor:
        if len(names) == 1:
            return getattr(self, names[0])  # type: ignore[no-any-return]
        return torch.cat([getattr(self, name) for name in names])

    def _output_dtype(self, inp: Tensor, weight: Tensor) -> torch.dtype:
        """Also checks the input."""
        if not isinstance(inp, Tensor):
            raise TypeError(f"the input must be a tensor; got {type(inp).__name__}")
        if inp.dim() == 0 or inp.shape[-1] != weight.shape[1]:
            raise ValueError(
                f"the input's last axis must be in_features={weight.shape[1]}; "
                f"got shape {tuple(inp.shape)}"
            )
        device = inp.device
        if device != weight.device:
            raise ValueError(
                f"the input is on {device} and the weight on {weight.device}; move one with .to()"
            )
        if not inp.is_meta and torch.is_autocast_enabled(device.type) and inp.is_floating_point():
            return torch.get_autocast_dtype(device.type)
        if inp.dtype != weight.dtype:
            raise TypeError(
                f"the input is {inp.dtype} and the weight {weight.dtype}; "
                "convert one with .to(), or use torch.autocast"
            )
        return inp.dtype

    def forward(
        self,
        inp: Tensor,
        is_first_microbatch: bool | None = None,
        fp8_output: bool = False,
        fp8_grad: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """`is_first_microbatch`: True quantizes the weight and keeps it, False reuses that, and
        None quantizes it on every call. With fused accumulation, True overwrites `main_grad`."""
        if fp8_output or fp8_grad:
            check_defaults("Linear", fp8_output=(fp8_output, False), fp8_grad=(fp8_grad, False))
        if is_first_microbatch not in (None, False, True):
            raise ValueError(
                f"is_first_microbatch must be None, True or False; got {is_first_microbatch!r}"
            )
        weight = self._stacked(self.weight_names)
        dtype = self._output_dtype(inp, weight)
        bias = self._stacked(self.bias_names) if self.use_bias else None
        out = self._product(
            inp, weight, None if self.return_bias else bias, dtype, is_first_microbatch
        )
        if self.return_bias:
            return out, out.new_empty(0) if bias is None else bias.to(dtype)
        return out

    def _fusion(self, weight: Tensor, first: bool | None) -> tuple[Any, Tensor | None]:
        """The fields of `_linear.Fused`, and the ticket that a compiled call needs."""
        compiling, training = torch.compiler.is_compiling(), torch.is_grad_enabled()
        main_grad, ticket, placeholder = None, None, hasattr(weight, "grad_added_to_main_grad")
        if compiling and training:
            main_grad, ticket = _linear.main_grad_of(weight), _linear.TICKET
            if placeholder:
                weight.grad_added_to_main_grad = True  # type: ignore[attr-defined]
        buffer = getattr(weight, "main_grad", None) if first and not _context.replaying else None
        if buffer is not None and (training or (not compiling and _checkpoints.will_replay())):
            buffer.narrowcast_stale = True
        overwrite = bool(first or getattr(weight, "overwrite_main_grad", False))
        return (main_grad, overwrite, placeholder), ticket

    def _product(
        self,
        inp: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype,
        first: bool | None,
    ) -> Tensor:
        key, fused, ticket = active_key(), None, None
        if self.fuse_wgrad_accumulation and weight.requires_grad:
            fused, ticket = self._fusion(weight, first)
        cached = self._cached_weight(key, first)
        if key is None and fused is None:
            return torch.nn.functional.linear(inp, weight, bias)

        width = state_width(key) if key else 0
        state = self._state(width, weight.device) if width else None
        cache = key is not None and first is not None and cached is None
        out, codes = _linear.linear(
            key,
            inp,
            weight,
            bias,
            state,
            dtype,
            self.save_original_input,
            fused,
            ticket,
            cached,
            cache,
        )
        if key and (used := codes or cached):
            self._keep_weight(key, used)
        return out  # type: ignore[no-any-return]
