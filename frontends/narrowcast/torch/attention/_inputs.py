"""Turns the optional arguments of `DotProductAttention.forward` into operands."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from narrowcast.torch._checks import check_tensors
from narrowcast.torch._host import dtype_name
from narrowcast.torch._tracing import is_tracing
from narrowcast.torch.attention import _sequences
from narrowcast.torch.attention._sequences import Packing, Sides
from narrowcast.torch.module._arguments import check_compatibility
from narrowcast_core.attention.call import Call, check_broadcast, check_mask_type
from narrowcast_core.host import check_float

_HINTS = "fast_zero_fill", "pad_between_seqs"
_AT_DEFAULTS_ONLY = {
    "num_splits": 1,
    "fp8_output": False,
    "bf16_backward": False,
    "score_mod": None,
    "score_mod_bprop": None,
    "score_mod_tensors": None,
    "score_mod_bprop_tensors": None,
    "qkv_layer": None,
    "kv_layer": None,
    "qkv_interleave_dim": -3,
}


def check_keywords(arguments: Mapping[str, Any]) -> None:
    check_compatibility("DotProductAttention", arguments, _AT_DEFAULTS_ONLY, _HINTS)


def _same(a: Any, b: Any) -> bool:
    """A reentrant checkpoint detaches each argument, and must yet get the same kernel twice."""
    if a is b or is_tracing():
        return a is b
    if not isinstance(a, Tensor) or not isinstance(b, Tensor):
        return False
    return a.device == b.device and not a.is_meta and a.is_set_to(b)


def sequences(
    call: Call,
    layout: str,
    mask_type: str,
    attention_type: str,
    q: Tensor,
    k: Tensor,
    mask: Any,
    packing: tuple[Packing, Packing],
) -> tuple[Call, Sides | None]:
    """Where the sequences lie in `q` and `k`, `[b, s, heads, size]`; None if they fill the rows."""
    padding, square = check_mask_type(mask_type).padding, False
    if q.shape[1] == k.shape[1]:  # Which may be symbolic, as a Call's fields may not.
        square = True
    if layout == "thd" and not padding:
        raise ValueError(
            "qkv_format='thd' needs a padding mask type, such as 'padding_causal'; "
            f"got {mask_type!r}"
        )
    if not padding:
        return call._replace(square=square), None
    queries, keys = packing
    alone = square and attention_type == "self"
    if alone and keys.bounds is None:
        keys = keys._replace(bounds=queries.bounds, padded_bounds=queries.padded_bounds)
    square = square and _same(queries.bounds, keys.bounds)
    if layout == "thd":
        if queries.bounds is None or keys.bounds is None:
            raise ValueError("qkv_format='thd' needs cu_seqlens_q and cu_seqlens_kv")
        shared = square and _same(queries.padded_bounds, keys.padded_bounds)
        sides = _sequences.packed(q, k, (queries, keys), call.bottom_right, shared)
        if any(side.longest == 0 or len(side.bounds) == 1 for side in sides):
            call = call._replace(empty=True)
        return call._replace(sequences="packed", square=square), sides

    if mask is None and keys.bounds is None:
        raise ValueError(
            f"attn_mask_type={mask_type!r} needs an attention_mask of shape [b, 1, 1, s], or "
            "cu_seqlens_q and cu_seqlens_kv; without padding, use 'no_mask' or 'causal'"
        )
    masks = mask if isinstance(mask, Sequence) else (mask if alone else None, mask)
    if len(masks) != 2:
        raise ValueError(f"attention_mask must be one mask or a pair; got {len(masks)}")
    square = square and (keys.bounds is not None or _same(masks[0], masks[1]))
    real_k = _sequences.real_tokens(k, "kv", masks[1], keys.bounds)
    real_q = real_k if square else _sequences.real_tokens(q, "q", masks[0], queries.bounds)
    sides = _sequences.padded(real_q, real_k, call.bottom_right)
    return call._replace(sequences="padded", square=square), sides


def hidden(mask: Any, logits: Sequence[int], device: torch.device) -> Tensor:
    if mask is None:
        raise ValueError("attn_mask_type='arbitrary' needs an attention_mask")
    checked = _sequences.check_mask(mask)
    return checked.to(device).reshape(check_broadcast("attention_mask", checked.shape, logits))


def bias(given: Tensor, logits: Sequence[int]) -> Tensor:
    check_tensors(core_attention_bias=given)
    check_float("core_attention_bias", dtype_name(given.dtype))
    return given.reshape(check_broadcast("core_attention_bias", given.shape, logits))


def slopes(
    bias_type: str,
    given: Tensor | None,
    q: Tensor,
    sides: Sides | None,
    default: Callable[[Tensor], Tensor],
) -> Tensor | None:
    if bias_type != "alibi":
        if given is not None:
            raise ValueError(
                f"alibi_slopes needs core_attention_bias_type='alibi'; got {bias_type!r}"
            )
        return None
    heads, count = q.shape[2], q.shape[0] if sides is None else len(sides[0].bounds) - 1
    if given is None:
        given = default(q)
    check_tensors(alibi_slopes=given)
    if given.shape != (heads,) and given.shape != (count, heads):
        raise ValueError(
            f"alibi_slopes must have shape {[heads]} or {[count, heads]}; got {list(given.shape)}"
        )
    given = given.detach().to(q.device, torch.float32, non_blocking=q.is_cuda)
    if given.ndim == 2 and sides is not None and len(sides[0].tokens.segment) < count:
        return given[sides[0].tokens.segment].transpose(1, 2)[..., None]  # Many share a row.
    return given.reshape(-1, heads, 1, 1)
