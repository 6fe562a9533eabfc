"""A CPU model of PyTorch's variable-length FlashAttention, after `flash_api.cpp`.

It keeps the kernel's demands and oddities, and leaves NaN wherever the kernel writes nothing.
"""

import contextlib
import itertools
import math

import torch


def _sequences(q, k, q_bounds, k_bounds, max_q, max_k, causal, options):
    """Each sequence's rows, its keys, and its logits with -inf where hidden."""
    assert q_bounds.dtype == k_bounds.dtype == torch.int32
    assert q.shape[2] % 8 == 0
    assert q.stride(2) == k.stride(2) == 1
    left, right = (options.get(f"window_size_{side}") for side in ("left", "right"))
    left, right = (-1 if n is None or n >= max_k else n for n in (left, 0 if causal else right))
    if left >= 0 and right < 0:
        right = max_k
    used = options.get("seqused_k")
    lengths = (k_bounds.diff() if used is None else used).tolist()
    spans = zip(itertools.pairwise(q_bounds.tolist()), k_bounds.tolist(), lengths, strict=False)
    for (start, stop), first, t in spans:
        s = stop - start
        assert s <= max_q
        assert t <= max_k
        assert max_q > 1 or (s == 1 and len(q) == len(lengths))
        ahead = torch.arange(t) - torch.arange(s)[:, None] - (t - s)
        hidden = ((ahead < -left) & (left >= 0)) | ((ahead > right) & (right >= 0))
        rows, keys = slice(start, stop), slice(first, first + t)
        logits = torch.einsum("shd,thd->hst", q[rows], _spread(k[keys], q)) * options["scale"]
        yield rows, keys, logits.masked_fill(hidden, -math.inf)


def _spread(x, q):
    return x.repeat_interleave(q.shape[1] // x.shape[1], 1)


def _forward(q, k, v, q_bounds, k_bounds, max_q, max_k, dropout, causal, debug, **options):
    assert k.shape == v.shape
    assert not dropout
    out, lse = torch.full_like(q, math.nan), q.new_full((q.shape[1], len(q)), math.nan)
    for rows, keys, logits in _sequences(q, k, q_bounds, k_bounds, max_q, max_k, causal, options):
        lse[:, rows] = logits.logsumexp(2).nan_to_num(math.nan, neginf=math.inf)
        weights = (logits - lse[:, rows, None]).exp()
        out[rows] = torch.einsum("hst,thd->shd", weights, _spread(v[keys], q))
    seed = torch.zeros(2, dtype=torch.uint64)
    return out, lse, seed, seed[0].clone(), q.new_empty(0)


def _backward(grad, q, k, v, out, lse, q_bounds, k_bounds, max_q, max_k, _, causal, *__, **options):
    dq, dk, dv = (torch.full_like(x, math.nan) for x in (q, k, v))
    for rows, keys, logits in _sequences(q, k, q_bounds, k_bounds, max_q, max_k, causal, options):
        weights = (logits - lse[:, rows, None]).exp()
        d_weights = torch.einsum("shd,thd->hst", grad[rows], _spread(v[keys], q))
        mean = (grad[rows] * out[rows]).sum(2).T[:, :, None]
        d_logits = weights * (d_weights - mean) * options["scale"]
        dq[rows] = torch.einsum("hst,thd->shd", d_logits, _spread(k[keys], q))
        for result, a, b in (dk, d_logits, q[rows]), (dv, weights, grad[rows]):
            result[keys] = torch.einsum("hst,shd->thd", a, b).unflatten(1, (k.shape[1], -1)).sum(2)
    return dq, dk, dv


@contextlib.contextmanager
def installed():
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", _forward, "CPU")
        library.impl("_flash_attention_backward", _backward, "CPU")
        yield
