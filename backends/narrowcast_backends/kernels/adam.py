"""`narrowcast_core.numerics.adam`, inside a kernel: one step of a run of a parameter's values."""

from dataclasses import dataclass

import triton
import triton.language as tl

from narrowcast_backends.kernels import narrow, scales
from narrowcast_backends.kernels.narrow import Stored
from narrowcast_backends.target import Target
from narrowcast_core.numerics.adam import Settings
from narrowcast_core.ops import step

COUNT, LR, CORRECTION1, CORRECTION2, LOSS_SCALE, SKIP, PENALTY, DECAY, *_REST = map(
    tl.constexpr, range(len(Settings._fields))
)
BETA1, GAIN1, BETA2, GAIN2, EPS = _REST
WEIGHT, MASTER, MOMENT, SQUARE = map(
    tl.constexpr, (step.WEIGHT, step.MASTER, step.MOMENT, step.SQUARE)
)


@dataclass(frozen=True)
class Update:
    """What the kernel is told of a parameter, when it is compiled."""

    rule: str
    penalized: bool
    aligned: bool
    """Whether addresses, and the length of a row, are multiples of 16."""
    split: bool
    grad: Stored | None
    weight: Stored | None
    master: Stored | None
    moment: Stored | None
    square: Stored | None

    @staticmethod
    def of(op: step.Step, p: step.Operands, target: Target) -> "Update":
        aligned = op.aligned and p.grad.shape[-1] % 16 == 0
        return Update(
            op.rule,
            op.penalized,
            aligned,
            bool(p.master) and p.master.dtype == "int16",
            *(Stored.plain(spec, aligned) for spec in (p.grad, p.weight)),
            *(Stored.state(spec, aligned, target) for spec in (p.master, p.moment, p.square)),
        )


@triton.jit
def update(
    addresses: tl.tensor, k: tl.tensor, start: tl.tensor, length: tl.tensor,
    COLS: tl.constexpr, HOW: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Writes all but the codes. Returns the new master weight, with zeros past the edges."""
    G: tl.constexpr = HOW.grad
    W: tl.constexpr = HOW.weight
    MW: tl.constexpr = HOW.master
    M: tl.constexpr = HOW.moment
    V: tl.constexpr = HOW.square
    # Every load comes before the first store, which the compiler cannot move one past.
    g = narrow.load(addresses, start, length, COLS, G)
    if MW is None or HOW.split:
        w = narrow.load(addresses + WEIGHT, start, length, COLS, W)
        if HOW.split:
            w = narrow.join(w, narrow.load(addresses + MASTER, start, length, COLS, MW))
    else:
        w = narrow.load(addresses + MASTER, start, length, COLS, MW)
    if M is not None:
        m = narrow.load(addresses + MOMENT, start, length, COLS, M) * tl.load(k + BETA1)
    if V is not None:
        v = narrow.load(addresses + SQUARE, start, length, COLS, V) * tl.load(k + BETA2)

    count, lr = tl.load(k + COUNT), tl.load(k + LR)
    g *= scales.divide(1.0, tl.load(k + LOSS_SCALE))
    if HOW.penalized:
        g += w * tl.load(k + PENALTY)
    if HOW.rule == "adam":
        m += g * tl.load(k + GAIN1)
        v += g * tl.load(k + GAIN2) * g
        root = scales.divide(1.0, tl.sqrt_rn(tl.load(k + CORRECTION2)))
        move = tl.div_rn(m, tl.sqrt_rn(v) * root + tl.load(k + EPS))
        move *= tl.div_rn(lr, tl.load(k + CORRECTION1))
    else:
        if M is not None:
            m += g * tl.where(count == 1, 1.0, tl.load(k + GAIN1))
            g = g + m * tl.load(k + BETA1) if HOW.rule == "nesterov" else m
        move = g * lr
    w -= move + w * (lr * tl.load(k + DECAY))

    if M is not None:
        narrow.store(m, addresses + MOMENT, start, length, count, M, MOMENT // 2, False)
    if V is not None:
        narrow.store(v, addresses + SQUARE, start, length, count, V, SQUARE // 2, True)
    if HOW.split:
        w, remainder = narrow.split(w)
        pointers, inside = narrow.address(addresses + MASTER, start, length, COLS, MW)
        tl.store(pointers, remainder, inside)
    elif MW is not None:
        entry = addresses + MASTER
        w = narrow.store(w, entry, start, length, count, MW, MASTER // 2, False)
    if W is not None:
        narrow.store(w, addresses + WEIGHT, start, length, count, W, 0, False)
    return tl.where(tl.arange(0, COLS)[None, :] < length[:, None], w, 0.0)
