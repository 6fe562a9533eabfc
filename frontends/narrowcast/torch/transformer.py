"""The transformer block."""

import functools
from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from narrowcast.torch._checks import check_tensors
from narrowcast.torch._convert.binding import is_observed
from narrowcast.torch._overlap import FLAGS, take_overlap
from narrowcast.torch._random import dropout_of_rank
from narrowcast.torch.attention import MultiheadAttention
from narrowcast.torch.module import LayerNormMLP
from narrowcast.torch.module._arguments import check_compatibility
from narrowcast.torch.module._composite import NORMS, Composite, child_name, given_or
from narrowcast_core.checks import check_choice, check_flag
from narrowcast_core.layers.rope import FORMATS
from narrowcast_core.layers.transformer import check_parallel, transformer_block

__all__ = ["TransformerLayer"]


def _check_rate(name: str, rate: object) -> float:
    if not isinstance(rate, Real) or not 0 <= float(rate) <= 1:
        raise ValueError(f"{name} must be a probability, from 0 to 1; got {rate!r}")
    return float(rate)


def _branch(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result, None)


class TransformerLayer(Composite):
    """A pre-norm block: attention, then an MLP, each with dropout and a residual connection.

    Args:
        layer_type: "encoder" is self attention alone, causal by default, as in GPT and Llama.
            "decoder" adds attention to `encoder_output`, which the `enc_dec_` arguments set.
        attn_input_format: inputs are `[s, b, hidden]`, `[b, s, hidden]` or packed `[t, hidden]`.
        apply_residual_connection_post_layernorm: each residual starts from the norm's output.
        output_layernorm: moves the first norm to the end of the block.
        parallel_attention_mlp: attention and the MLP both read the block's input.
        drop_path_rate: in training, the chance that a sequence skips self attention, and again
            the MLP.
        set_parallel_mode: splits the heads and `ffn_hidden_size` over `tp_group`.
        ub_tp_comm_overlap: overlaps their communication with the products.

    The rest are as for `MultiheadAttention` and `LayerNormMLP`.
    """

    _sequence_dim = 0
    """The axis that sequence parallelism splits."""

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        num_attention_heads: int,
        num_gqa_groups: int | None = None,
        layernorm_epsilon: float = 1e-5,
        hidden_dropout: float = 0.1,
        attention_dropout: float = 0.1,
        *,
        init_method: Callable[[Tensor], Any] | None = None,
        output_layer_init_method: Callable[[Tensor], Any] | None = None,
        layer_number: int | None = None,
        kv_channels: int | None = None,
        self_attn_mask_type: str = "causal",
        window_size: tuple[int, int] | None = None,
        bottom_right_diagonal: bool | None = None,
        layer_type: str = "encoder",
        enc_dec_attn_mask_type: str = "no_mask",
        enc_dec_window_size: tuple[int, int] | None = None,
        enc_dec_bottom_right_diagonal: bool | None = None,
        attn_input_format: str = "sbhd",
        softmax_type: str = "vanilla",
        bias: bool = True,
        activation: str = "gelu",
        activation_params: dict[str, float] | None = None,
        normalization: str = "LayerNorm",
        zero_centered_gamma: bool = False,
        fuse_qkv_params: bool = False,
        qkv_weight_interleaved: bool = True,
        rotary_pos_interleaved: bool = False,
        qk_norm_type: str | None = None,
        qk_norm_eps: float = 1e-6,
        qk_norm_before_rope: bool = False,
        apply_residual_connection_post_layernorm: bool = False,
        output_layernorm: bool = False,
        parallel_attention_mlp: bool = False,
        drop_path_rate: float = 0.0,
        fuse_wgrad_accumulation: bool = False,
        params_dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = None,
        set_parallel_mode: bool = False,
        tp_group: Any = None,
        tp_size: int = 1,
        sequence_parallel: bool = False,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        ub_tp_comm_overlap: bool = False,
        name: str | None = None,
        **compatibility: Any,
    ) -> None:
        super().__init__()
        self._join(tp_group, tp_size, sequence_parallel, get_rng_state_tracker)
        self._require_parallel_mode(set_parallel_mode)
        check_flag("ub_tp_comm_overlap", ub_tp_comm_overlap)
        # These mean nothing without `ub_tp_comm_overlap`, and most are True by default.
        compatibility = {flag: flag != "ub_overlap_rs_dgrad" for flag in FLAGS} | compatibility
        overlap = {k: on and ub_tp_comm_overlap for k, on in take_overlap(compatibility).items()}
        check_compatibility("TransformerLayer", compatibility)
        check_choice("layer_type", layer_type, ("encoder", "decoder"))
        check_choice("attn_input_format", attn_input_format, FORMATS)
        from_norm = apply_residual_connection_post_layernorm
        if parallel_attention_mlp:
            check_parallel(layer_type == "decoder", from_norm, output_layernorm)
        self.hidden_dropout = _check_rate("hidden_dropout", hidden_dropout)
        self.drop_path_rate = _check_rate("drop_path_rate", drop_path_rate)
        self.layer_type, self.layer_number, self.name = layer_type, layer_number, name
        self.attn_input_format, self.output_layernorm = attn_input_format, output_layernorm
        self.self_attn_mask_type, self.window_size = self_attn_mask_type, window_size
        self.apply_residual_connection_post_layernorm = from_norm
        self.parallel_attention_mlp = parallel_attention_mlp

        norm: dict[str, Any] = {
            "zero_centered_gamma": zero_centered_gamma,
            "params_dtype": params_dtype,
            "device": device,
        }
        shared: dict[str, Any] = norm | {
            "init_method": init_method,
            "output_layer_init_method": output_layer_init_method,
            "bias": bias,
            "normalization": normalization,
            "return_layernorm_output": from_norm,
            "fuse_wgrad_accumulation": fuse_wgrad_accumulation,
            "set_parallel_mode": set_parallel_mode,
            **self._parallelism(),
            **overlap,
        }
        attention = functools.partial(
            MultiheadAttention,
            hidden_size,
            num_attention_heads,
            kv_channels,
            attention_dropout,
            layernorm_epsilon,
            layer_number=layer_number,
            num_gqa_groups=num_gqa_groups,
            qkv_format=attn_input_format,
            softmax_type=softmax_type,
            fuse_qkv_params=fuse_qkv_params,
            qkv_weight_interleaved=qkv_weight_interleaved,
            rotary_pos_interleaved=rotary_pos_interleaved,
            qk_norm_type=qk_norm_type,
            qk_norm_eps=qk_norm_eps,
            qk_norm_before_rope=qk_norm_before_rope,
            **shared,
        )
        self.self_attention = attention(
            attn_mask_type=self_attn_mask_type,
            window_size=window_size,
            bottom_right_diagonal=bottom_right_diagonal,
            input_layernorm=not output_layernorm,
            name=child_name(name, "self_attention"),
        )
        if layer_type == "decoder":
            self.inter_attention = attention(
                attention_type="cross",
                attn_mask_type=enc_dec_attn_mask_type,
                window_size=enc_dec_window_size,
                bottom_right_diagonal=enc_dec_bottom_right_diagonal,
                input_layernorm=True,
                name=child_name(name, "inter_attention"),
            )
        self.layernorm_mlp = LayerNormMLP(
            hidden_size,
            ffn_hidden_size,
            layernorm_epsilon,
            activation=activation,
            activation_params=activation_params,
            name=child_name(name, "layernorm_mlp"),
            **shared,
        )
        if output_layernorm:
            norm["sequence_parallel"] = self.sequence_parallel or None
            self.layernorm = NORMS[normalization](hidden_size, layernorm_epsilon, **norm)

    def _drop_path(self, y: Tensor, cu_seqlens: Tensor | None) -> Tensor:
        """Each sequence is kept or dropped whole."""
        layout = self.self_attention.qkv_format
        axis = int(layout == "sbhd")

        def draw(count: int) -> Tensor:
            ones = y.new_ones(count, *[1] * (y.dim() - 1 - axis))
            return torch.nn.functional.dropout(ones, self.drop_path_rate)

        split = self.sequence_parallel and self._sequence_dim % y.dim() == axis
        member, rows = self._membership if split else None, y.shape[axis]
        start, total = (0, rows) if member is None else (member.rank * rows, member.size * rows)
        if layout != "thd" or cu_seqlens is None:
            return y * draw(total)[start : start + rows]
        tokens = torch.arange(start, start + rows, device=y.device)
        ends = cu_seqlens[1:].to(y.device)
        if (cp := self.self_attention.core_attention._cp) is not None:
            ends = ends // cp.size
        return y * draw(cu_seqlens.shape[0])[torch.searchsorted(ends, tokens, right=True)]

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        self_attn_mask_type: str | None = None,
        *,
        window_size: tuple[int, int] | None = None,
        bottom_right_diagonal: bool | None = None,
        encoder_output: Tensor | None = None,
        enc_dec_attn_mask: Tensor | tuple[Tensor, Tensor] | None = None,
        enc_dec_attn_mask_type: str | None = None,
        enc_dec_window_size: tuple[int, int] | None = None,
        enc_dec_bottom_right_diagonal: bool | None = None,
        is_first_microbatch: bool | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        **attention: Any,
    ) -> Tensor:
        """The `_q` lengths are those of `hidden_states`, and the `_kv` ones of `encoder_output`.

        Args:
            **attention: the other keywords of `MultiheadAttention.forward`, such as
                `rotary_pos_emb` and `inference_params`. Both attentions of a decoder get them.
        """
        check_tensors(hidden_states=hidden_states)
        decoder, x, first = self.layer_type == "decoder", hidden_states, is_first_microbatch
        if decoder == (encoder_output is None):
            raise ValueError(
                "a layer takes encoder_output if it has layer_type='decoder', and only then; "
                f"this one has layer_type={self.layer_type!r}"
            )
        if not x.is_meta and x.is_floating_point() and torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        shared = {
            "is_first_microbatch": first,
            "cu_seqlens_q": cu_seqlens_q,
            "cu_seqlens_q_padded": cu_seqlens_q_padded,
            "max_seqlen_q": max_seqlen_q,
            **attention,
        }

        def attend_to_self(x: Tensor) -> Any:
            return _branch(
                self.self_attention(
                    x,
                    attention_mask,
                    attn_mask_type=given_or(self_attn_mask_type, self.self_attn_mask_type),
                    window_size=given_or(window_size, self.window_size),
                    bottom_right_diagonal=bottom_right_diagonal,
                    **shared,
                )
            )

        def attend_to_encoder(x: Tensor) -> Any:
            return _branch(
                self.inter_attention(
                    x,
                    enc_dec_attn_mask,
                    encoder_output,
                    attn_mask_type=enc_dec_attn_mask_type,
                    window_size=enc_dec_window_size,
                    bottom_right_diagonal=enc_dec_bottom_right_diagonal,
                    cu_seqlens_kv=cu_seqlens_kv,
                    cu_seqlens_kv_padded=cu_seqlens_kv_padded,
                    max_seqlen_kv=max_seqlen_kv,
                    **shared,
                )
            )

        def dropout(y: Tensor) -> Tensor:
            member = self._membership if self.sequence_parallel else None
            core = self.self_attention.core_attention
            if member is None and core._cp is None:
                return torch.nn.functional.dropout(y, self.hidden_dropout)
            return dropout_of_rank(
                y, self.hidden_dropout, core._place(member.rank if member else 0)
            )

        def drop_path(y: Tensor) -> Tensor:
            return self._drop_path(y, given_or(cu_seqlens_q_padded, cu_seqlens_q))

        mlp = self.layernorm_mlp
        fusable = type(mlp) is LayerNormMLP and not is_observed(mlp, self)
        return transformer_block(  # type: ignore[no-any-return]
            x,
            self_attention=attend_to_self,
            cross_attention=attend_to_encoder if decoder else None,
            mlp=lambda x: _branch(mlp(x, is_first_microbatch=first)),
            mlp_with_residual=(lambda x: mlp._with_residual(x, first)) if fusable else None,
            dropout=dropout if self.training and self.hidden_dropout else None,
            drop_path=drop_path if self.training and self.drop_path_rate else None,
            output_norm=self.layernorm if self.output_layernorm else None,
            residual_from_norm=self.apply_residual_connection_post_layernorm,
            parallel=self.parallel_attention_mlp,
        )
