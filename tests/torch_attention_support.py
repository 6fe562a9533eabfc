"""Runs the oracle's cases through DotProductAttention."""

import contextlib
import warnings

import numpy as np
import pytest
import torch
from torch.nn.attention import flex_attention

import narrowcast.torch as te
import torch_flash_model
from attention_oracle import GROUPS, HEADS, packing
from narrowcast.torch.attention import _flex, _kernels
from torch_support import DEVICE


def tensor(x, dtype=None):
    return torch.tensor(x, dtype=dtype, device=DEVICE)


def _as_on_a_gpu(*arguments, apply=flex_attention._apply_kernel_options):
    """Flex attention refuses a CPU its statistics, though its unfused form has them."""
    return apply(*[torch.empty(0, device="meta")] * 3, *arguments[3:])


@contextlib.contextmanager
def on_kernel(kernel):
    """Sends every call to one kernel. A CPU gets a model of "varlen", and "flex" unfused."""
    with contextlib.ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context()).setattr
        patch(_kernels, "choose", lambda call, device: kernel)
        if DEVICE.type != "cpu" and kernel == "varlen":
            pytest.skip("the real kernel takes no float32")
        if DEVICE.type == "cpu" and kernel == "varlen":
            stack.enter_context(torch_flash_model.installed())
        if DEVICE.type == "cpu" and kernel == "flex":
            patch(flex_attention, "_validate_device", lambda *_: None)
            patch(flex_attention, "_apply_kernel_options", _as_on_a_gpu)
            patch(_flex, "_compiled", lambda call: _flex._attend)
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "flex_attention called without")
        yield


def layer_for(case, layout, **options):
    return te.DotProductAttention(
        *(HEADS, case.sizes, GROUPS),
        qkv_format=layout,
        attn_mask_type=case.mask,
        window_size=case.window,
        bottom_right_diagonal=case.bottom_right,
        softmax_type=case.softmax,
        return_max_logit=case.max_logit,
        **options,
    )


def _packed(x, lengths, gap):
    starts, tokens, places = packing(lengths, gap)
    rows = x.new_full((starts[-1] + 2, *x.shape[2:]), torch.nan)
    return rows.index_put((tensor(places),), x[tokens])


def run(case, layout="bshd", gap=0, dtype=torch.float32, wrap=lambda layer: layer, **arguments):
    """What `assert_matches` takes. Padding is filled with NaN, which must reach nothing."""
    operands, grad, hidden = case.arrays()
    q, k, v, bias, sinks = leaves = [tensor(x, dtype).requires_grad_() for x in operands]
    layer = layer_for(case, layout)
    if case.softmax == "learnable":
        leaves[4] = layer.softmax_offset = torch.nn.Parameter(sinks.detach().float())
    arguments["core_attention_bias_type"] = case.bias
    if "scale" in case.bias:
        arguments["core_attention_bias"] = bias
    sides = [case.queries, *[case.keys] * bool(case.keys)]
    inputs = zip((q, k, v), (sides[0], sides[-1], sides[-1]), strict=True)

    def padding(lengths):
        return tensor(np.arange(max(lengths)) >= np.array(lengths)[:, None])

    if layout == "thd":
        for suffix, space in ("", 0), *[("_padded", gap)] * bool(gap):
            bounds = [tensor(packing(lengths, space)[0]) for lengths in sides]
            arguments[f"cu_seqlens_q{suffix}"] = bounds[0]
            arguments[f"cu_seqlens_kv{suffix}"] = bounds[-1]
        inputs = [_packed(x, lengths, gap) for x, lengths in inputs]
    else:
        inputs = [x.masked_fill(padding(n)[:, :, None, None], torch.nan) for x, n in inputs]
        masks = tuple(padding(lengths)[:, None, None] for lengths in sides)
        mask = masks if case.keys else masks[0]
        arguments["attention_mask"] = tensor(hidden) if case.mask == "arbitrary" else mask
        if layout == "sbhd":
            inputs = [x.transpose(0, 1).contiguous() for x in inputs]

    result = wrap(layer)(*inputs, **arguments)
    out, largest = result if case.max_logit else (result, torch.zeros(()))
    assert out.shape == (*inputs[0].shape[:-2], HEADS * case.sizes[1])
    assert out.dtype == dtype
    out = out.unflatten(-1, (HEADS, -1))
    if layout == "thd":
        _, tokens, places = packing(case.queries, gap)
        assert not out.index_fill(0, tensor(places), 0).any()
        out = out.new_zeros(grad.shape).index_put(tuple(map(tensor, tokens)), out[places])
    out = out.transpose(0, 1) if layout == "sbhd" else out
    grads = torch.autograd.grad(out, leaves, tensor(grad, dtype), materialize_grads=True)
    out, largest, *grads = (x.detach().float().cpu().numpy() for x in (out, largest, *grads))
    return out, largest, grads
