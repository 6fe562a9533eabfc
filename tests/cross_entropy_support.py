"""Cross entropy in NumPy's float64, and a batch for it."""

import numpy as np

from support import normal


def batch(*shape):
    """Logits, their targets, of which the second is ignored, and the losses' gradient."""
    target = np.random.default_rng(shape).integers(shape[-1], size=shape[:-1], dtype=np.int32)
    target.reshape(-1)[:3] = (0, -100, shape[-1] - 1)[: target.size]
    return normal(*shape) * 3, target, normal(*shape[:-1], seed=1)


def expected(x, target, g, smoothing=0.0):
    """The losses, and the logits' gradient."""
    x, counts = x.astype(np.float64), target != -100
    logs = x - np.logaddexp.reduce(x, -1, keepdims=True)
    wanted = (np.arange(x.shape[-1]) == target[..., None]) * (1 - smoothing)
    wanted += smoothing / x.shape[-1]
    loss = -(wanted * np.where(wanted > 0, logs, 0)).sum(-1)
    return loss * counts, (np.exp(logs) - wanted) * (g * counts)[..., None]


def assert_close(got, want):
    for a, b in zip(got, want, strict=True):
        assert a.shape == b.shape
        np.testing.assert_allclose(a, b, rtol=2e-6, atol=1e-6)
