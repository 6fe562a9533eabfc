"""The update rules, Adam and SGD, on fp32 arrays. Each rounds where its kernel does.

Augmented assignments touch only temporaries, and spare PyTorch an allocation each.
"""

from typing import Any, NamedTuple

from narrowcast_core.host import Array, Host


class Settings(NamedTuple):
    """What one step of a parameter depends on, apart from its arrays. Numbers, or fp32 scalars.

    The differences from 1 are given, since fp32 is too coarse to take them from a beta.
    """

    count: Any = 0
    """Of the steps taken, with this one."""
    lr: Any = 0.0
    correction1: Any = 1.0
    """`1 - beta1**count`."""
    correction2: Any = 1.0
    loss_scale: Any = 1.0
    """What the gradient has been multiplied by."""
    skip: Any = 0.0
    """Unless it is zero, the step changes nothing."""
    penalty: Any = 0.0
    """Weight decay that joins the gradient."""
    decay: Any = 0.0
    """Weight decay that bypasses the moments."""
    beta1: Any = 0.0
    """SGD's momentum."""
    gain1: Any = 1.0
    """`1 - beta1`; for SGD, `1 - dampening`."""
    beta2: Any = 0.0
    gain2: Any = 1.0
    eps: Any = 0.0


def adam(host: Host, k: Settings, w: Array, g: Array, m: Array, v: Array) -> tuple[Array, ...]:
    """The next weight and moments. `g` is unscaled, and holds any penalty."""
    m = m * k.beta1
    m += g * k.gain1
    square = g * k.gain2
    square *= g
    v = v * k.beta2
    v += square
    size = host.xp.sqrt(v)
    size *= host.divide(1.0, host.xp.sqrt(k.correction2))
    size += k.eps
    move = host.divide(m, size)
    move *= host.divide(k.lr, k.correction1)
    return _moved(k, w, move), m, v


def sgd(host: Host, k: Settings, w: Array, g: Array, m: Array, nesterov: bool) -> tuple[Array, ...]:
    """The next weight and momentum, if there is one. Its first gradient is not damped."""
    if m is not None:
        m = m * k.beta1
        m += g * host.xp.where(k.count == 1, 1.0, k.gain1)
        g = g + m * k.beta1 if nesterov else m
    return _moved(k, w, g * k.lr), m


def _moved(k: Settings, w: Array, move: Array) -> Array:
    move += w * (k.lr * k.decay)  # In fp32, `1 - lr * decay` would lose a small decay.
    return w - move
