"""Runs the oracle's cases through DotProductAttention, with the tokens split among the ranks."""

import functools

import numpy as np
import torch
import torch.distributed as dist

from attention_oracle import assert_matches
from torch_attention_support import run, tensor
from torch_support import randn


@functools.cache
def group_for(kind, backend=None):
    if kind != "a2a+p2p":
        return dist.new_group(backend=backend) if backend else dist.group.WORLD
    ranks = np.arange(dist.get_world_size()).reshape(-1, min(2, dist.get_world_size()))
    lists = ranks.tolist(), ranks.T.tolist()
    return [dist.new_subgroups_by_enumeration(each, backend=backend)[0] for each in lists]


def mine(starts):
    """This rank's tokens of sequences that start there."""
    rank, size = dist.get_rank(), dist.get_world_size()
    spans = np.split(np.arange(starts[-1]), starts[1:-1])
    chunks = [np.array_split(span, 2 * size) for span in spans]
    return tensor([i for each in chunks for i in (*each[rank], *each[-1 - rank])], torch.int64)


def _packing(lengths, width):
    """Both `cu_seqlens`; and for this rank's tokens, their places in rows of that `width`."""
    unit = 2 * dist.get_world_size()
    spans = [-(-n // unit) * unit for n in lengths]
    places = [
        i * width + j if j < n else -1 for i, n in enumerate(lengths) for j in range(spans[i])
    ]
    bounds, starts = (np.cumsum([0, *each], dtype=np.int32) for each in (lengths, spans))
    if spans == list(lengths):
        return tensor(bounds), None, tensor(places)[mine(starts)]
    row = tensor(places + [-1] * unit)[mine([*starts, starts[-1] + unit])]
    return tensor(bounds), tensor(starts), row


def _on_shares(case, layout, layer, q, k, v, attention_mask, **arguments):
    """Takes and gives whole "bshd" arrays. The output is zero for other ranks' tokens."""
    (b, s), t = q.shape[:2], k.shape[1]
    rows, keys = mine([0, s]), mine([0, t])
    if "core_attention_bias" in arguments:
        arguments["core_attention_bias"] = arguments["core_attention_bias"][:, :, rows]
    if layout == "thd":
        sides = [_packing(lengths, n) for lengths, n in zip(case.lengths, (s, t), strict=True)]
        sides[1] = sides[1] if case.keys else sides[0]
        for name, (bounds, starts, _), n in zip(("q", "kv"), sides, (s, t), strict=True):
            arguments |= {f"cu_seqlens_{name}": bounds, f"cu_seqlens_{name}_padded": starts}
            arguments[f"max_seqlen_{name}"] = n
        rows, keys = sides[0][2], sides[1][2]
        q, k, v = (torch.cat([x.flatten(0, 1), x[0, :1].detach() * torch.nan]) for x in (q, k, v))
        shares = q[rows], k[keys], v[keys]
    else:
        hidden = attention_mask[:, :, rows] if case.mask == "arbitrary" else attention_mask
        arguments["attention_mask"] = hidden
        shares = q[:, rows], k[:, keys], v[:, keys]
        shares = [x.transpose(0, 1) for x in shares] if layout == "sbhd" else shares
    result = layer(*shares, qkv_format=layout, **arguments)
    out, largest = result if case.max_logit else (result, None)
    if layout == "thd":
        assert not out[rows < 0].any()
        out = out.new_zeros(b * s + 1, out.shape[1]).index_put((rows,), out)[:-1].view(b, s, -1)
    else:
        out = out.transpose(0, 1) if layout == "sbhd" else out
        out = out.new_zeros(b, s, out.shape[2]).index_copy(1, rows, out)
    return (out, largest) if case.max_logit else out


def summed(x):
    total = torch.as_tensor(x).detach().cpu().clone()
    dist.all_reduce(total)
    return total


def check(
    case, kind, layout, dtype=torch.float32, tolerance=2e-5, wrap=None, via=None, **arguments
):
    """The ranks' outputs and gradients add up to the oracle's."""

    def split(layer):
        layer.set_context_parallel_group(group_for(kind, via), None, None, kind)
        return functools.partial(_on_shares, case, layout, wrap(layer) if wrap else layer)

    try:
        out, largest, grads = run(case, "bshd", 0, dtype, split, **arguments)
        out, *grads = (summed(x).numpy() for x in (out, *grads))
        assert_matches(case, out, largest, grads, tolerance)
    except Exception as error:
        error.add_note(f"{kind}, {layout}, {case}")
        raise


def check_dropout(layer, dtype=torch.float32):
    """Which weights a layer keeps, of two heads and 16 tokens. Backward must keep the same.

    With equal logits, and a channel for each key's value, the output shows the weights.
    """
    split = layer.cp_group is not None
    held = mine([0, 16]) if split else tensor(np.arange(16))
    v = tensor(np.eye(16), dtype)[held, None, None].repeat(1, 1, 2, 1).requires_grad_()
    out = layer(torch.zeros_like(v), torch.zeros_like(v), v).view(-1, 2, 16)
    grad = (randn(*out.shape, seed=dist.get_rank()) * 4).round().to(dtype)
    out.backward(grad)
    assert set(out.float().mul(1024).round().unique().tolist()) == {0, 1024 * 2 / 16}
    want = torch.einsum("sht,shd->thd", out.detach(), grad).cpu()
    torch.testing.assert_close(v.grad[:, 0].cpu(), summed(want)[held.cpu()] if split else want)
    return out > 0
