"""FP8 attention in NumPy and ml_dtypes, one head at a time, with every logit held."""

import ml_dtypes
import numpy as np

import narrowcast as nc
from attention_oracle import Case
from narrowcast.recipe import Float8CurrentScaling

DPA, MHA = Float8CurrentScaling(fp8_dpa=True), Float8CurrentScaling(fp8_mha=True)
CAUSAL = Case(queries=(10, 10), sizes=(16, 16))
LIMITS = 0.06, 0.1
"""How far an output and a gradient may be from fp32's, on unit normal data: relative L2."""


def _fp8():
    fnuz = nc.capabilities().arch == "gfx942"
    return (ml_dtypes.float8_e4m3fnuz, 240, 128) if fnuz else (ml_dtypes.float8_e4m3fn, 448, 256)


def rounded(x):
    """`[b, s, h, d]`, as its codes hold it."""
    (kind, most, _), parts = _fp8(), []
    for part in np.split(x, range(128, x.shape[1], 128), 1):
        amax = np.abs(part).max((1, 3), keepdims=True).clip(1e-12)
        scale = 2 ** np.floor(np.log2(most / amax))
        parts.append((part * scale).astype(kind).astype(float) / scale)
    return np.concatenate(parts, 1)


def attend(q, k, v, scale, left=-1, right=-1, bottom_right=False):
    """The output and the log-sum-exp."""
    (kind, _, top), s, t = _fp8(), q.shape[1], k.shape[1]
    k, v = (rounded(x).repeat(q.shape[2] // x.shape[2], 2) for x in (k, v))
    ahead = np.arange(t) - np.arange(s)[:, None] - (t - s) * bottom_right
    seen = ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))
    weights = np.exp(np.einsum("bshd,bthd->bhst", rounded(q), k) * scale) * seen
    total = weights.sum(3, keepdims=True)
    for part in np.split(weights, range(128, t, 128), 3):
        unit = part.max(3, keepdims=True).clip(1e-300) / top
        part[:] = (part / unit).astype(kind).astype(float) * unit
    with np.errstate(divide="ignore"):
        return np.einsum("bhst,bthd->bshd", weights / total.clip(1e-300), v), np.log(total[..., 0])
