"""The attention core."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from narrowcast.torch._checks import check_tensors
from narrowcast.torch._context import is_graphed
from narrowcast.torch._host import dtype_name, resolve_device
from narrowcast.torch.attention import _context, _fp8, _inputs, _kernels
from narrowcast.torch.attention._parallel import Parallel
from narrowcast.torch.attention._sequences import Packing
from narrowcast.torch.attention.inference import LAYOUTS, InferenceParams
from narrowcast.torch.module import _arguments
from narrowcast.torch.module._scaled import Unscaled
from narrowcast_core.attention import call as checks
from narrowcast_core.attention.call import Call, MaskType
from narrowcast_core.attention.operands import Operands
from narrowcast_core.checks import UnsupportedError, check_choice, check_size
from narrowcast_core.layers.transformer import check_heads

__all__ = ["DotProductAttention"]

_NAME = "DotProductAttention"


class DotProductAttention(Parallel, Unscaled):
    """`softmax(scale * query @ key.T + bias) @ value`, over the keys that each query may see.

    Inside `autocast`, a recipe's `fp8_dpa` puts its two products in FP8.

    Args:
        kv_channels: the size of a head, or a pair: that of queries and keys, and that of values.
        window_size: how many keys a query sees to its `(left, right)`; -1 is no limit.
        bottom_right_diagonal: whether, without a causal mask, a window and ALiBi line up the last
            query with the last key. By default they do.
        softmax_type: "off-by-one" adds 1 to the denominator, and "learnable" adds the exponential
            of the parameter `softmax_offset`, which has `params_dtype` and lives on `device`.
        attention_type: with "cross", a single padding mask is for the keys alone.
        layer_number: which of a KV cache's layers is this one's.
        return_max_logit: also return each head's largest visible logit, without a gradient.
        tp_size, tp_group: the heads are shared among that many ranks. The operands, a bias,
            `alibi_slopes` and `softmax_offset` then have this rank's heads only.
        get_rng_state_tracker: gives the tracker whose `fork()` seeds dropout, unless
            `sequence_parallel`. With or without one, each rank drops other weights.
        cp_group, cp_global_ranks, cp_stream, cp_comm_type: see `set_context_parallel_group`.
    """

    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int | Sequence[int],
        num_gqa_groups: int | None = None,
        attention_dropout: float = 0.0,
        qkv_format: str = "sbhd",
        attn_mask_type: str = "causal",
        window_size: Sequence[int] | None = None,
        *,
        bottom_right_diagonal: bool | None = None,
        softmax_scale: float | None = None,
        softmax_type: str = "vanilla",
        attention_type: str = "self",
        layer_number: int | None = None,
        return_max_logit: bool = False,
        sequence_parallel: bool = False,
        tp_size: int = 1,
        tp_group: Any = None,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        cp_group: Any = None,
        cp_global_ranks: Any = None,
        cp_stream: Any = None,
        cp_comm_type: str = "p2p",
        params_dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = None,
        name: str | None = None,
        **compatibility: Any,
    ) -> None:
        super().__init__()
        _arguments.check_compatibility(_NAME, compatibility)
        self.set_context_parallel_group(cp_group, cp_global_ranks, cp_stream, cp_comm_type)
        check_choice("qkv_format", qkv_format, LAYOUTS)
        check_choice("softmax_type", softmax_type, checks.SOFTMAX_TYPES)
        check_choice("attention_type", attention_type, ("self", "cross"))
        checks.check_window(window_size, checks.check_mask_type(attn_mask_type))
        sizes = kv_channels if isinstance(kv_channels, Sequence) else (kv_channels, kv_channels)
        if len(sizes) != 2:
            raise ValueError(f"kv_channels must be a size or a pair of sizes; got {kv_channels!r}")
        key_size, value_size = (check_size("kv_channels", size) for size in sizes)
        heads = check_heads(num_attention_heads, num_gqa_groups, key_size)
        self.num_attention_heads, self.num_gqa_groups = heads.queries, heads.groups
        self._join(tp_group, tp_size, sequence_parallel, get_rng_state_tracker)
        own_heads = self._share("num_attention_heads", heads.queries)
        self._share("num_gqa_groups", heads.groups)
        self.hidden_size_per_attention_head_k = key_size
        self.hidden_size_per_attention_head_v = value_size
        self.attention_dropout = checks.check_dropout("attention_dropout", attention_dropout)
        self.softmax_scale = checks.check_scale("softmax_scale", softmax_scale, key_size)
        self.qkv_format, self.attn_mask_type = qkv_format, attn_mask_type
        self.window_size, self.bottom_right_diagonal = window_size, bottom_right_diagonal
        self.softmax_type, self.attention_type = softmax_type, attention_type
        self.layer_number = 1 if layer_number is None else layer_number
        self.return_max_logit, self.name = bool(return_max_logit), name
        self.softmax_offset: torch.nn.Parameter | None = None
        if softmax_type == "learnable":
            dtype, where = _arguments.resolve_dtype(params_dtype), resolve_device(device)
            zeros = torch.zeros(own_heads, dtype=dtype, device=where)
            self.softmax_offset = torch.nn.Parameter(zeros)
            if self.tp_size > 1 or tp_group is not None:
                self._partition = {"softmax_offset": 0}
                self._mark_parameters()

    def reset_parameters(self) -> None:
        """Zeros any `softmax_offset`. One that is still on "meta" gets the default device."""
        self._leave_meta()
        if self.softmax_offset is not None:
            torch.nn.init.zeros_(self.softmax_offset)

    def extra_repr(self) -> str:
        return (
            f"heads={self.num_attention_heads}, groups={self.num_gqa_groups}, "
            f"qkv_format={self.qkv_format!r}, attn_mask_type={self.attn_mask_type!r}"
        )

    def forward(
        self,
        query_layer: Tensor,
        key_layer: Tensor,
        value_layer: Tensor,
        attention_mask: Tensor | Sequence[Tensor] | None = None,
        *,
        qkv_format: str | None = None,
        attn_mask_type: str | None = None,
        window_size: Sequence[int] | None = None,
        bottom_right_diagonal: bool | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        checkpoint_core_attention: bool = False,
        inference_params: InferenceParams | None = None,
        **compatibility: Any,
    ) -> Any:
        """Returns the output with its heads merged. None stands for the constructor's value.

        Args:
            attention_mask: True where hidden. Padding types read `[b, 1, 1, s]`, or a pair for
                queries and keys; "arbitrary" reads what broadcasts to `[b, h, s_q, s_kv]`.
            cu_seqlens_q, cu_seqlens_kv: the running totals of the sequences' lengths, from 0.
            cu_seqlens_q_padded, cu_seqlens_kv_padded: in "thd", where the sequences start.
            alibi_slopes: constants, `[h]` or `[sequences, h]`.
            checkpoint_core_attention: keep only the operands, and compute again in backward.
            inference_params: a KV cache. Its step gives the lengths, in place of any padding mask.

        Under context parallelism the operands, the output and the queries' axis of a bias or an
        arbitrary mask have this rank's tokens. All else describes the whole sequences.
        """
        _inputs.check_keywords(compatibility)
        layout = self.qkv_format if qkv_format is None else qkv_format
        q, k, v = self._operands(layout, query_layer, key_layer, value_layer)
        mask_type = self.attn_mask_type if attn_mask_type is None else attn_mask_type
        kind = checks.check_mask_type(mask_type)
        bias_type, bias = core_attention_bias_type, core_attention_bias
        checks.check_bias(
            "core_attention_bias_type", bias_type, "core_attention_bias", bias is not None
        )
        call = self._call(q, kind, window_size, bottom_right_diagonal)
        packing = (
            Packing(cu_seqlens_q, cu_seqlens_q_padded, max_seqlen_q),
            Packing(cu_seqlens_kv, cu_seqlens_kv_padded, max_seqlen_kv),
        )
        cache, step = inference_params, None
        if (layout != "thd" or cache) and any(p.padded_bounds is not None for p in packing):
            raise ValueError("cu_seqlens_*_padded are only for qkv_format='thd', with no KV cache")
        cp, whole, after = self._cp, (q, k), None
        if cp is not None and cache is not None:
            if cp.size > 1:
                raise UnsupportedError(
                    "a KV cache does not work under context parallelism; to decode, first call "
                    "set_context_parallel_group(None)"
                )
            cp = None
        if cp is not None:
            mask = attention_mask if kind.padding or kind.arbitrary else None
            settings = self._settings(call, layout, mask_type, bias_type, q, k, v, bias)
            after = self._agree(
                cp, settings, [q, k, v, mask, bias, *packing[0][:2], *packing[1][:2]]
            )
            whole = _context.as_whole(cp, q), _context.as_whole(cp, k)
            _context.check_sizes(cp, call, *whole)
        if cache is None:
            call, sides = _inputs.sequences(
                call, layout, mask_type, self.attention_type, *whole, attention_mask, packing
            )
            shape: tuple[int, ...] = q.shape[0], call.heads, q.shape[1], whole[1].shape[1]
        else:
            step = cache._begin(self.layer_number, layout, q, k, v)
            call, sides = call._replace(sequences="cached", bottom_right=True), step.sides
            shape = len(step.lengths), call.heads, *(s.tokens.position.shape[1] for s in sides)
        x = Operands(
            q,
            k,
            v,
            hidden=_inputs.hidden(attention_mask, shape, q.device) if kind.arbitrary else None,
            bias=None if bias is None else _inputs.bias(bias, shape),
            slopes=_inputs.slopes(bias_type, alibi_slopes, q, sides, self._slopes),
            sinks=self._sinks(q),
        )
        if any(n == 0 for n in shape):
            call = call._replace(empty=True)
        call = call._replace(bias=bias_type)
        call = _fp8.requested(call, self.name or self._narrowcast_name, q.device)
        if cache is not None and step is not None:
            kernel = _kernels.choose(call, q.device)
            out, largest = cache._attend(self.layer_number, step, layout, kernel, call, x)
        else:
            attend: Callable[..., Any] = _context.attend_here
            if cp is not None:
                call = _context.checked(cp, call, sides, *whole)
                attend = functools.partial(_context.attend, cp, after)
            seed = self._seed(q.device) if call.dropout else None
            kernel, call = _context.choose(cp, call, q.device, seed is not None)
            recomputes = checkpoint_core_attention and not (call.dropout and is_graphed())
            if recomputes and torch.is_grad_enabled():
                attend = functools.partial(checkpoint, attend, use_reentrant=False)
            out, largest = attend(kernel, call, x, sides, seed)
        out = out.transpose(0, 1) if layout == "sbhd" else out[0] if layout == "thd" else out
        return (out.flatten(-2), largest) if self.return_max_logit else out.flatten(-2)

    def _settings(
        self, call: Call, layout: str, mask_type: str, bias_type: str, *learned: Tensor | None
    ) -> dict[str, Any]:
        """What the ranks of a context-parallel group must have in common, besides shapes."""
        wanted = any(x is not None and x.requires_grad for x in (*learned, self.softmax_offset))
        return {
            "qkv_format": layout,
            "dtype": call.dtype,
            "attn_mask_type": mask_type,
            "window_size": f"({call.left}, {call.right})",
            "core_attention_bias_type": bias_type,
            "softmax_type": self.softmax_type,
            "return_max_logit": call.max_logit,
            "need for gradients": wanted and torch.is_grad_enabled(),
        }

    def _operands(self, layout: str, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        """Checked, cast as `torch.autocast` says, and viewed as `[b, s, heads, size]`."""
        check_choice("qkv_format", layout, LAYOUTS)
        check_tensors(query_layer=q, key_layer=k, value_layer=v)
        checks.check_shapes(layout, q.shape, k.shape, v.shape)
        size = self.tp_size
        h, g = self.num_attention_heads // size, self.num_gqa_groups // size
        d, e = self.hidden_size_per_attention_head_k, self.hidden_size_per_attention_head_v
        if q.shape[-2:] != (h, d) or v.shape[-2:] != (g, e):
            shared = f" over tp_size={size}" if size > 1 else ""
            raise ValueError(
                f"with num_attention_heads={h * size}, num_gqa_groups={g * size}{shared} and "
                f"kv_channels={(d, e)}, the "
                f"query must end in {[h, d]} and the value in {[g, e]}; "
                f"got {list(q.shape)} and {list(v.shape)}"
            )
        if not q.device == k.device == v.device:
            raise ValueError(
                f"the query, key and value must be on one device; "
                f"got {q.device}, {k.device} and {v.device}"
            )
        operands, device = [q, k, v], q.device.type
        if device != "meta" and torch.is_autocast_enabled(device):
            dtype = torch.get_autocast_dtype(device)
            operands = [x.to(dtype) if x.is_floating_point() else x for x in operands]
        checks.check_dtypes(*(dtype_name(x.dtype) for x in operands))
        if layout == "bshd":
            return operands
        return [x.transpose(0, 1) if layout == "sbhd" else x[None] for x in operands]

    def _call(self, q: Tensor, kind: MaskType, window: Any, bottom_right: bool | None) -> Call:
        left, right = checks.check_window(self.window_size if window is None else window, kind)
        if kind.causal:
            bottom_right = kind.bottom_right
        elif bottom_right is None:
            bottom_right = self.bottom_right_diagonal
        return Call(
            dtype_name(q.dtype),
            self.num_attention_heads // self.tp_size,
            self.num_gqa_groups // self.tp_size,
            self.hidden_size_per_attention_head_k,
            self.hidden_size_per_attention_head_v,
            self.softmax_scale,
            left,
            right,
            bottom_right is None or bool(bottom_right),
            masked=kind.arbitrary,
            sinks=self.softmax_type != "vanilla",
            dropout=self.attention_dropout if self.training else 0.0,
            max_logit=self.return_max_logit,
        )

    def _sinks(self, q: Tensor) -> Tensor | None:
        if (offset := self.softmax_offset) is not None:
            return (offset.to_local() if isinstance(offset, DTensor) else offset).float()
        if self.softmax_type == "vanilla":
            return None
        return q.new_zeros(q.shape[2], dtype=torch.float32)
