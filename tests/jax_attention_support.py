"""Runs the oracle's cases through dot_product_attention."""

import jax
import jax.numpy as jnp
import numpy as np

from attention_oracle import packing
from narrowcast.jax.attention import SequenceDescriptor, dot_product_attention

GAP = 1


def _descriptor(case, form, hidden):
    sides = [case.queries, *[case.keys] * bool(case.keys)]
    if case.mask == "arbitrary":
        return hidden
    if form == "lengths":
        return SequenceDescriptor.from_seqlens(tuple(map(np.array, sides)))
    if form == "mask":
        rows, keys = (np.arange(max(n)) >= np.array(n)[:, None] for n in case.lengths)
        return (rows[:, None, :, None] | keys[:, None, None, :]).astype(np.uint8)
    packed = [packing(lengths, GAP) for lengths in sides]
    if form == "offsets":
        return SequenceDescriptor.from_seqlens_and_offsets(
            tuple(np.array([[*lengths, -1]]) for lengths in sides),
            tuple(np.array([[*starts, -1]]) for starts, _, _ in packed),
        )
    ids = [np.zeros((1, starts[-1]), np.int32) for starts, _, _ in packed]
    for row, (_, (sequence, _), places) in zip(ids, packed, strict=True):
        row[0, places] = sequence + 1
    return SequenceDescriptor.from_segment_ids_and_pos(tuple(ids))


def function(case, form="lengths"):
    """Takes the five operands and a descriptor. Gives the output and the largest logits."""
    is_packed = form in ("offsets", "segments")

    def pack(x, lengths):
        starts, tokens, places = packing(lengths, GAP)
        return (
            jnp.full((1, starts[-1], *x.shape[2:]), jnp.nan, x.dtype).at[0, places].set(x[tokens])
        )

    def attend(q, k, v, bias, sinks, descriptor):
        s, t = case.lengths
        result = dot_product_attention(
            *((pack(q, s), pack(k, t), pack(v, t)) if is_packed else (q, k, v)),
            descriptor,
            bias if "scale" in case.bias else None,
            attn_mask_type=case.mask,
            attn_bias_type=case.bias,
            qkv_layout="thd_thd_thd" if is_packed else "bshd_bshd_bshd",
            window_size=case.window,
            softmax_type=case.softmax,
            softmax_offset=sinks if case.softmax == "learnable" else None,
            return_max_logit=case.max_logit,
        )
        out, largest = result if case.max_logit else (result, jnp.zeros(()))
        assert out.dtype == q.dtype
        if is_packed:
            _, tokens, places = packing(s, GAP)
            out = jnp.zeros((*q.shape[:3], v.shape[3]), q.dtype).at[tokens].set(out[0, places])
        return out, largest

    return attend


def run(case, form="lengths", dtype=np.float32):
    """What `assert_matches` takes."""
    operands, grad, hidden = case.arrays()

    @jax.jit
    def step(operands, grad, descriptor):
        out, pullback, largest = jax.vjp(
            lambda *xs: function(case, form)(*xs, descriptor), *operands, has_aux=True
        )
        return out, largest, pullback(grad)

    operands, grad = [x.astype(dtype) for x in operands], grad.astype(dtype)
    results = step(operands, grad, _descriptor(case, form, hidden))
    return jax.tree.map(lambda x: np.asarray(x, np.float32), results)
