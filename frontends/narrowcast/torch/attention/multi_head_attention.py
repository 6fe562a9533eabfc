"""Attention with its projections."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from narrowcast.torch._checks import check_tensors
from narrowcast.torch._host import resolve_device
from narrowcast.torch._overlap import take_overlap
from narrowcast.torch.attention._qk_norm import make_qk_norms
from narrowcast.torch.attention._rotation import Rotation
from narrowcast.torch.attention.dot_product_attention import DotProductAttention
from narrowcast.torch.attention.inference import InferenceParams
from narrowcast.torch.module import LayerNormLinear, Linear
from narrowcast.torch.module._arguments import check_compatibility
from narrowcast.torch.module._composite import NORMS, Composite, child_name, given_or
from narrowcast.torch.module._norm import NormModule
from narrowcast_core.checks import UnsupportedError, check_choice, check_size
from narrowcast_core.host import Arrays
from narrowcast_core.layers.parallel import COLUMN, ROW
from narrowcast_core.layers.rope import FORMATS
from narrowcast_core.layers.transformer import check_heads, multi_head_attention

__all__ = ["MultiheadAttention"]


def _check_positionless(mask_type: str, window: Any, bias_type: str | None) -> None:
    if "causal" in mask_type or tuple(window or ()) not in ((), (-1, -1)) or bias_type == "alibi":
        raise UnsupportedError(
            "with inference_params, cross attention takes no causal mask, window or ALiBi; got "
            f"attn_mask_type={mask_type!r}, window_size={window!r} and a bias type of {bias_type!r}"
        )


class MultiheadAttention(Composite):
    """Projects to queries, keys and values, attends, and projects back.

    The projections are quantized inside `autocast`; attention itself only with `fp8_dpa`.

    Args:
        kv_channels: the size of a head; by default, `hidden_size / num_attention_heads`.
        init_method, output_layer_init_method: for the projections in, and for `proj`.
        qkv_format: inputs are `[s, b, hidden]`, `[b, s, hidden]` or packed `[t, hidden]`.
        attention_type: with "cross", keys and values come from `encoder_output`.
        input_layernorm: norms the input first, fused with its projection.
        fuse_qkv_params: one `weight`, not `query_weight`, `key_weight` and `value_weight`.
        qkv_weight_interleaved: that weight goes group by group, each as its queries, its key and
            its value. Otherwise it is all the queries, all the keys, then all the values.
        qk_norm_type: "RMSNorm", "LayerNorm" or "L2Normalization", over each head of the queries
            and keys. It follows the rotary embedding, unless `qk_norm_before_rope`.
        return_bias: returns the bias of `proj` after the output, not added to it.
        return_layernorm_output: with `input_layernorm`, returns the normed input last.
        layer_number: from 1; the layer's place in a KV cache.
        set_parallel_mode: splits the heads, in whole groups, over `tp_group`.

    The rest are as for `DotProductAttention` and `LayerNormLinear`.
    """

    def __init__(
        self,
        hidden_size: int,
        num_attention_heads: int,
        kv_channels: int | None = None,
        attention_dropout: float = 0.1,
        layernorm_epsilon: float = 1e-5,
        init_method: Callable[[Tensor], Any] | None = None,
        output_layer_init_method: Callable[[Tensor], Any] | None = None,
        *,
        layer_number: int | None = None,
        attn_mask_type: str = "causal",
        window_size: tuple[int, int] | None = None,
        bottom_right_diagonal: bool | None = None,
        num_gqa_groups: int | None = None,
        qkv_format: str = "sbhd",
        attention_type: str = "self",
        softmax_type: str = "vanilla",
        input_layernorm: bool = False,
        normalization: str = "LayerNorm",
        zero_centered_gamma: bool = False,
        fuse_qkv_params: bool = False,
        qkv_weight_interleaved: bool = True,
        rotary_pos_interleaved: bool = False,
        qk_norm_type: str | None = None,
        qk_norm_eps: float = 1e-6,
        qk_norm_before_rope: bool = False,
        bias: bool = True,
        return_bias: bool = False,
        return_layernorm_output: bool = False,
        fuse_wgrad_accumulation: bool = False,
        params_dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = None,
        set_parallel_mode: bool = False,
        tp_group: Any = None,
        tp_size: int = 1,
        sequence_parallel: bool = False,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        name: str | None = None,
        **compatibility: Any,
    ) -> None:
        super().__init__()
        self._join(tp_group, tp_size, sequence_parallel, get_rng_state_tracker)
        self._require_parallel_mode(set_parallel_mode)
        parallel = self._parallelism() | take_overlap(compatibility)
        check_compatibility("MultiheadAttention", compatibility)
        check_choice("qkv_format", qkv_format, FORMATS)
        check_choice("attention_type", attention_type, ("self", "cross"))
        check_choice("normalization", normalization, NORMS)
        if fuse_wgrad_accumulation and not fuse_qkv_params:
            raise ValueError(
                "fuse_wgrad_accumulation=True needs one weight for the queries, keys and values; "
                "set fuse_qkv_params=True"
            )
        self.hidden_size, device = check_size("hidden_size", hidden_size), resolve_device(device)
        self.qkv_weight_interleaved = bool(fuse_qkv_params and qkv_weight_interleaved)
        heads = check_heads(
            num_attention_heads,
            num_gqa_groups,
            kv_channels,
            hidden_size,
            self.qkv_weight_interleaved,
        )
        self.num_attention_heads, self.num_gqa_groups = heads.queries, heads.groups
        self._heads = heads._replace(
            queries=self._share("num_attention_heads", heads.queries),
            groups=self._share("num_gqa_groups", heads.groups),
        )
        self.num_attention_heads_per_partition = self._heads.queries
        self.num_gqa_groups_per_partition = self._heads.groups
        self.hidden_size_per_attention_head = heads.size
        self.hidden_size_q, self.hidden_size_kv = heads.query_width, heads.key_width
        self.qkv_format, self.attention_type = qkv_format, attention_type
        self.attn_mask_type, self.window_size = attn_mask_type, window_size
        self.bottom_right_diagonal = bottom_right_diagonal
        self.rotary_pos_interleaved = bool(rotary_pos_interleaved)
        self.qk_norm_before_rope = bool(qk_norm_before_rope)
        self.input_layernorm, self.return_bias = input_layernorm, return_bias
        self.return_layernorm_output = return_layernorm_output
        self.layer_number, self.name = layer_number, name
        self.q_norm, self.k_norm = make_qk_norms(
            qk_norm_type, heads.size, qk_norm_eps, params_dtype, device
        )
        self._share_qk_norms()

        def add(child: str, kind: Any, inputs: int, outputs: int, **options: Any) -> None:
            mode, ub_name = (ROW, "proj") if child == "proj" else (COLUMN, "qkv")
            layer = kind(
                inputs,
                outputs,
                bias=bias,
                fuse_wgrad_accumulation=fuse_wgrad_accumulation,
                params_dtype=params_dtype,
                device=device,
                name=child_name(name, child),
                parallel_mode=mode if set_parallel_mode else None,
                ub_name=ub_name,
                **parallel,
                **options,
            )
            self.add_module(child, layer)

        def add_projection(child: str, kind: Any, **parts: int) -> None:
            split = None if fuse_qkv_params or child == "query_layer" else parts
            rows = sum(parts.values())
            add(child, kind, hidden_size, rows, init_method=init_method, parameters_split=split)

        first: Any = Linear
        if input_layernorm:
            first = functools.partial(
                LayerNormLinear,
                eps=layernorm_epsilon,
                normalization=normalization,
                zero_centered_gamma=zero_centered_gamma,
                return_layernorm_output=return_layernorm_output,
            )
        memory = {"key": heads.key_width, "value": heads.key_width}
        if attention_type == "self":
            self._first = "layernorm_qkv" if input_layernorm else "qkv"
            add_projection(self._first, first, query=heads.query_width, **memory)
        else:
            self._first = "layernorm_query" if input_layernorm else "query_layer"
            add_projection(self._first, first, query=heads.query_width)
            add_projection("key_value", Linear, **memory)
        self.core_attention = DotProductAttention(
            heads.queries,
            heads.size,
            heads.groups,
            attention_dropout,
            qkv_format,
            attn_mask_type,
            window_size,
            bottom_right_diagonal=bottom_right_diagonal,
            softmax_type=softmax_type,
            attention_type=attention_type,
            layer_number=layer_number,
            params_dtype=params_dtype,
            device=device,
            name=child_name(name, "core_attention"),
            **self._parallelism(),
        )
        output = {"init_method": output_layer_init_method, "return_bias": return_bias}
        add("proj", Linear, heads.query_width, hidden_size, **output)

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        super().set_tensor_parallel_group(tp_group)
        self._share_qk_norms()

    def _share_qk_norms(self) -> None:
        for norm in self.q_norm, self.k_norm:
            if isinstance(norm, NormModule):
                norm._across = self._membership

    def _check_states(self, name: str, x: Any) -> None:
        check_tensors(**{name: x})
        axes = self.qkv_format[:-2]
        if x.dim() != len(axes) + 1 or x.shape[-1] != self.hidden_size:
            raise ValueError(
                f"in the format {self.qkv_format!r}, {name} must be "
                f"[{', '.join(axes)}, {self.hidden_size}]; got shape {tuple(x.shape)}"
            )

    def _unpack(self, packed: Tensor, with_queries: bool) -> Arrays:
        """The gradient of `split` is one `cat`; that of slices is a zero-filled copy for each."""
        runs, queries, keys = self._heads.packing
        counts = (queries, keys, keys) if with_queries else (keys, keys)
        parts = packed.unflatten(-1, (runs, sum(counts), self._heads.size)).split(counts, -2)
        return tuple(part.flatten(-3, -2) for part in parts)

    def _normalize(self, q: Tensor, k: Tensor) -> Arrays:
        return self.q_norm(q), self.k_norm(k)  # type: ignore[misc]

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | tuple[Tensor, Tensor] | None = None,
        encoder_output: Tensor | None = None,
        *,
        attn_mask_type: str | None = None,
        window_size: tuple[int, int] | None = None,
        bottom_right_diagonal: bool | None = None,
        is_first_microbatch: bool | None = None,
        rotary_pos_emb: Tensor | tuple[Tensor, Tensor] | None = None,
        inference_params: InferenceParams | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None,
        **core: Any,
    ) -> Tensor | tuple[Tensor, ...]:
        """The output; or a tuple of it, the bias and the normed input, if those were asked for.

        Args:
            rotary_pos_emb: angles from `RotaryPositionEmbedding`, or a pair: those of the queries,
                and of the keys.
            inference_params: the KV cache. Positions continue from the lengths that it holds.
                Cross attention stores nothing in it.
            cu_seqlens_kv, cu_seqlens_kv_padded: in self attention, by default the queries'.
            **core: the other keywords of `DotProductAttention.forward`, such as a bias.
        """
        cross = self.attention_type == "cross"
        self._check_states("hidden_states", hidden_states)
        mask_type = given_or(attn_mask_type, self.attn_mask_type)
        window = given_or(window_size, self.window_size)
        if cross:
            self._check_states("encoder_output", encoder_output)
            if inference_params is not None:
                _check_positionless(mask_type, window, core.get("core_attention_bias_type"))
        elif encoder_output is not None:
            raise ValueError(
                "self attention has no use for encoder_output; leave it out, or build the layer "
                "with attention_type='cross'"
            )
        elif cu_seqlens_kv is None:
            cu_seqlens_kv = cu_seqlens_q
            cu_seqlens_kv_padded = given_or(cu_seqlens_kv_padded, cu_seqlens_q_padded)
            core["max_seqlen_kv"] = given_or(core.get("max_seqlen_kv"), core.get("max_seqlen_q"))

        def project(x: Tensor) -> Any:
            y = getattr(self, self._first)(x, is_first_microbatch=is_first_microbatch)
            return y if isinstance(y, tuple) else (y, None)

        def project_with(child: str) -> Callable[[Tensor], Any]:
            return lambda x: getattr(self, child)(x, is_first_microbatch=is_first_microbatch)

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Any:
            return self.core_attention(
                q,
                k,
                v,
                attention_mask,
                qkv_format=self.qkv_format,
                attn_mask_type=mask_type,
                window_size=window,
                bottom_right_diagonal=given_or(bottom_right_diagonal, self.bottom_right_diagonal),
                inference_params=None if cross else inference_params,
                cu_seqlens_q=cu_seqlens_q,
                cu_seqlens_kv=cu_seqlens_kv,
                cu_seqlens_q_padded=cu_seqlens_q_padded,
                cu_seqlens_kv_padded=cu_seqlens_kv_padded,
                **core,
            )

        rotate = rotate_packed = None
        if rotary_pos_emb is not None:
            cp = self.core_attention._cp
            rotation = Rotation(self.qkv_format, self.rotary_pos_interleaved, self._heads, cp)
            rotate, rotate_packed = rotation.functions(
                rotary_pos_emb,
                given_or(cu_seqlens_q_padded, cu_seqlens_q),
                given_or(cu_seqlens_kv_padded, cu_seqlens_kv),
                inference_params,
                cross,
            )
        out, normed = multi_head_attention(
            self._heads,
            hidden_states,
            encoder_output,
            project=project,
            project_memory=project_with("key_value") if cross else None,
            attend=attend,
            project_output=project_with("proj"),
            unpack=self._unpack,
            normalize=None if self.q_norm is None else self._normalize,
            normalize_first=self.qk_norm_before_rope,
            rotate=rotate,
            rotate_packed=rotate_packed,
        )
        if normed is None:
            return out  # type: ignore[no-any-return]
        return (*out, normed) if self.return_bias else (out, normed)
