"""What an inspection should find, by NumPy and ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest


def by_label(report):
    return {row[:3]: row for row in report.rows}


def with_outliers(x):
    x = x.copy()
    x[:, 3] *= 1e6
    return x


def assert_is_that_of(row, x, amax=None):
    """Under one scale for the tensor, which is fitted to `amax`: by default, its own."""
    dtype = getattr(ml_dtypes, f"float8_{row.format}{'fn' * (row.format == 'e4m3')}")
    top = np.float32(ml_dtypes.finfo(dtype).max)
    multiplier = top / np.float32(amax or np.abs(x).max())
    scaled = x * multiplier
    q = np.clip(scaled, -top, top).astype(dtype).astype(np.float64)
    with np.errstate(all="ignore"):
        overflows = ~np.isfinite(scaled.astype(dtype).astype(np.float32))
    error = np.linalg.norm(q - scaled) / np.linalg.norm(scaled)
    shares = np.mean(q == 0), overflows.mean(), error
    want = np.abs(x).max(), 1 / multiplier, *shares, 0, max(shares)
    assert row[4:] == pytest.approx(want, rel=1e-4, abs=0)
