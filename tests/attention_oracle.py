"""Attention as a textbook has it, one sequence at a time, for either framework's arrays."""

import math
from typing import Any, NamedTuple

import numpy as np

from support import normal

HEADS, GROUPS = 6, 2
SLOPES = [2**-2, 2**-4, 2**-6, 2**-8, 2**-1, 2**-3]
"""ALiBi's, for six heads."""


class Case(NamedTuple):
    """A batch of sequences, each in a row of its own with padding after it."""

    mask: str = "causal"
    queries: tuple = (7, 7, 7)
    keys: Any = None
    window: tuple = (-1, -1)
    bias: str = "no_bias"
    softmax: str = "vanilla"
    sizes: tuple = (8, 8)
    max_logit: bool = False
    bottom_right: bool = False
    """For masks that do not say."""

    @property
    def lengths(self):
        return self.queries, self.keys or self.queries

    def arrays(self):
        """The query, key, value, bias and sinks; the output's gradient; an arbitrary mask."""
        b, (s, t), (d, e) = len(self.queries), map(max, self.lengths), self.sizes
        shapes = (b, s, HEADS, d), (b, t, GROUPS, d), (b, t, GROUPS, e), (1, HEADS, s, t), (HEADS,)
        hidden = normal(b, 1, s, t) > 0.3
        hidden[0, :, s // 2] = True
        operands = [normal(*shape, seed=i) for i, shape in enumerate(shapes)]
        return operands, normal(b, s, HEADS, e, seed=9), hidden


def expected(case, scale=None):
    """The output, each head's largest logit, and the gradients of the five operands."""
    operands, grad, hidden = case.arrays()
    q, k, v, bias, sinks = (x.astype(np.float64) for x in operands)
    out, largest = np.zeros(grad.shape), np.full(HEADS, -np.inf)
    dq, dk, dv, d_bias, d_sinks = grads = [np.zeros(x.shape) for x in operands]
    scale = scale or 1 / math.sqrt(case.sizes[0])
    weight = {"pre_scale_bias": scale, "post_scale_bias": 1}.get(case.bias, 0)
    bottom_right = "bottom_right" in case.mask if "causal" in case.mask else case.bottom_right
    left, right = (np.inf if n < 0 else n for n in case.window)
    for b, (s, t) in enumerate(zip(*case.lengths, strict=True)):
        ahead = np.arange(t) - np.arange(s)[:, None] - (t - s) * bottom_right
        seen = (ahead >= -left) & (ahead <= (0 if "causal" in case.mask else right))
        if case.mask == "arbitrary":
            seen &= ~hidden[b, 0]
        for h in range(HEADS):
            rows, keys = np.s_[b, :s, h], np.s_[b, :t, h // (HEADS // GROUPS)]
            logits = q[rows] @ k[keys].T * scale + weight * bias[0, h, :s, :t]
            logits -= (case.bias == "alibi") * SLOPES[h] * abs(ahead)
            largest[h] = logits[seen].max(initial=largest[h])
            sink = {"vanilla": 1e-300, "off-by-one": 1, "learnable": np.exp(sinks[h])}[case.softmax]
            total = (np.exp(logits) * seen).sum(1, keepdims=True) + sink
            p = np.exp(logits) * seen / total
            out[rows] = p @ v[keys]
            mean = (grad[rows] * out[rows]).sum(1, keepdims=True)
            d_logits = p * (grad[rows] @ v[keys].T - mean)
            dq[rows] = d_logits @ k[keys] * scale
            dk[keys] += d_logits.T @ q[rows] * scale
            dv[keys] += p.T @ grad[rows]
            d_bias[0, h, :s, :t] += d_logits * weight
            d_sinks[h] -= (case.softmax == "learnable") * (sink / total * mean).sum()
    return out, largest, grads


def assert_matches(case, out, largest, grads, tolerance=2e-5):
    """Relative to each array's largest value. The default is a few hundred roundings in fp32."""
    want_out, want_largest, want_grads = expected(case)
    pairs = [(out, want_out), *zip(grads, want_grads, strict=True)]
    for got, want in pairs + [(largest, want_largest)] * case.max_logit:
        atol = tolerance * np.abs(want).max()
        np.testing.assert_allclose(got, want, rtol=0, atol=atol, equal_nan=False, strict=False)
    assert not np.asarray(out)[want_out == 0].any()


RAGGED, OTHER = (7, 0, 4), (5, 3, 9)
CASES = {
    "causal": Case(),
    "no mask": Case("no_mask", keys=(9, 9, 9), sizes=(6, 10)),
    "more queries": Case("causal", keys=(4, 4, 4)),
    "bottom right": Case("causal_bottom_right", keys=(4, 4, 4)),
    "window": Case(window=(2, 0), softmax="learnable"),
    "both sides": Case("no_mask", window=(1, 2), softmax="off-by-one", sizes=(12, 4)),
    "padding": Case("padding", RAGGED, (5, 3, 0), softmax="learnable"),
    "padding causal": Case("padding_causal", RAGGED, window=(3, 0)),
    "padding top left": Case("padding_causal", RAGGED, OTHER, max_logit=True),
    "padding bottom right": Case("padding_causal_bottom_right", RAGGED, OTHER, window=(4, 0)),
    "padding alibi": Case("padding_causal_bottom_right", RAGGED, OTHER, bias="alibi"),
    "arbitrary": Case("arbitrary", keys=(5, 5, 5)),
    "pre-scale bias": Case("arbitrary", bias="pre_scale_bias", softmax="learnable", max_logit=True),
    "post-scale bias": Case("padding_causal", RAGGED, bias="post_scale_bias"),
    "alibi": Case("no_mask", window=(-1, 3), bias="alibi", max_logit=True),
}


def packing(lengths, gap):
    """Each sequence's start, and the end, with `gap` tokens after each; and where its tokens go."""
    starts = np.cumsum([0, *(n + gap for n in lengths)], dtype=np.int32)
    row, index = np.nonzero(np.arange(max(lengths)) < np.array(lengths)[:, None])
    return starts, (row, index), starts[row] + index
