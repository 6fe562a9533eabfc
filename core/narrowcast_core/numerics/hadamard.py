"""The 16-point Hadamard transform, which spreads an outlier over its run of values.

Every backend sums in this order, so the transformed values agree bit for bit.
"""

from narrowcast_core.host import Array, Host

SIGNS = 1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1


def _weights(host: Host, kind: str, like: Array) -> Array:
    quarters = [(sign if kind == "signed" else 1) / 4 for sign in SIGNS]
    return host.constant(quarters, "float32", like)[None, :, None]


def _butterflies(host: Host, runs: Array) -> Array:
    for _ in range(4):
        even, odd = runs[:, 0::2], runs[:, 1::2]
        runs = host.xp.concatenate([even + odd, even - odd], 1)
    return runs


def rotate(host: Host, x: Array, kind: str) -> Array:
    """Along the rows of an fp32 matrix whose width is a multiple of 16."""
    rows, cols = x.shape
    runs = _butterflies(host, x.T.reshape(cols // 16, 16, rows) * _weights(host, kind, x))
    if kind == "signed":
        runs = host.astype(host.settle(host.astype(runs, "bfloat16")), "float32")
    return runs.reshape(cols, rows).T


def unrotate(host: Host, x: Array, kind: str) -> Array:
    rows, cols = x.shape
    runs = _butterflies(host, host.settle(x).T.reshape(cols // 16, 16, rows))
    return (runs * _weights(host, kind, x)).reshape(cols, rows).T
