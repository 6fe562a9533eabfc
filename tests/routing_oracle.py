"""Routing, a token at a time, in float64."""

import numpy as np

from support import normal


def permuted(mask):
    """The token and the expert of each row."""
    pairs = [(t, e) for e in range(mask.shape[1]) for t in range(len(mask)) if mask[t, e]]
    return tuple(np.array(pairs, int).reshape(-1, 2).T)


def summed(rows, token, tokens):
    out = np.zeros((tokens, rows.shape[1]))
    for t, row in zip(token, rows, strict=True):
        out[t] += row
    return out


def scores(x, function):
    if function == "softmax":
        return np.exp(x) / np.exp(x).sum()
    return 1 / (1 + np.exp(-x)) if function == "sigmoid" else np.sqrt(np.logaddexp(x, 0))


def _token(x, k, before, groups, best, factor, function, bias):
    late = function == "softmax" and not before
    score = x if late else scores(x, function)
    keys = score if bias is None else score + bias
    if groups:
        runs = keys.reshape(groups, -1).copy()
        worth = [sum(sorted(run)[-(k // best) :]) for run in runs]
        runs[np.argsort(worth)[:-best]] = -np.inf
        keys = runs.reshape(-1)
    chosen = np.argsort(-keys, kind="stable")[:k]
    probs = np.zeros_like(x)
    probs[chosen] = scores(x[chosen], "softmax") if late else score[chosen]
    if function != "softmax" and k > 1:
        probs /= probs.sum()
    return probs * (factor or 1), np.isin(np.arange(len(x)), chosen)


def top_k(logits, *options):
    """Takes the arguments of `fused_topk_with_score_function`."""
    return tuple(map(np.stack, zip(*(_token(x, *options) for x in logits), strict=True)))


def aux_scores(logits, function):
    each = np.stack([scores(x, function) for x in logits])
    return each / each.sum(1, keepdims=True)


def gradient(function, x, g):
    """Of a function that works row by row, by central differences."""
    steps = np.eye(x.shape[1]) * 1e-6
    return np.stack([((function(x + h) - function(x - h)) * g).sum(1) / 2e-6 for h in steps], 1)


def mask_of(tokens, experts):
    """With an idle expert, a token that has none, and one that has all the others."""
    mask = normal(tokens, experts) > 0.4
    mask[:1], mask[1:2], mask[:, 2] = False, True, False
    return mask


ROUTERS = [
    (2, False, None, None, None, "softmax", None),
    (3, True, 4, 2, 1.5, "softmax", None),
    (4, False, 3, 2, 2.5, "sigmoid", normal(12) / 4),
    (1, False, None, None, None, "sigmoid", None),
    (3, True, None, None, None, "sqrtsoftplus", normal(12) / 4),
]
"""For 12 experts."""
