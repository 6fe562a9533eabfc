"""An optimizer's step, for many parameters at once."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from narrowcast_core.cast import Cast
from narrowcast_core.host import Array, Arrays, Host, Spec, Specs, check_float
from narrowcast_core.layout import ABSENT, Layout
from narrowcast_core.numerics import adam, blocks, narrow, standing
from narrowcast_core.numerics.adam import Settings
from narrowcast_core.ops.op import Axes, Op
from narrowcast_core.quantized import store

SETTINGS = Spec((len(Settings._fields),), "float32")


class Operands(NamedTuple):
    """One parameter's arrays, or their specs. A step updates all but the first two.

    A high-precision parameter is a vector, `weight`. A quantized one is a matrix, with codes.
    """

    grad: Any
    settings: Any
    weight: Any = None
    master: Any = None
    """In int16, it is the weight's remainder."""
    master_scale: Any = None
    moment: Any = None
    moment_scale: Any = None
    square: Any = None
    square_scale: Any = None
    codes: Any = None
    scale: Any = None
    tensor_scale: Any = None
    codes2: Any = None
    scale2: Any = None
    tensor_scale2: Any = None


WIDTH = len(Operands._fields)
WEIGHT, MASTER, MOMENT, SQUARE, CODES = map(
    Operands._fields.index, ("weight", "master", "moment", "square", "codes")
)


def parameters(operands: Sequence[Any]) -> Iterator[Operands]:
    return (Operands(*operands[i : i + WIDTH]) for i in range(0, len(operands), WIDTH))


@dataclass(frozen=True, eq=False)
class Step(Op):
    """The `Operands` of each parameter in turn -> the same, updated.

    The weight, or its codes, come from the master weight as that is stored, in one rounding.

    Args:
        rule: "adam", "sgd" or "nesterov".
        layout: of the quantized parameters, if that is what these are.
        penalized: whether any has a `Settings.penalty`.
        guarded: whether `Settings.loss_scale` and `Settings.skip` are in use.
        aligned: False if a caller that passes addresses has some off a 16-byte boundary.
    """

    rule: str
    layout: Layout | None = None
    penalized: bool = True
    guarded: bool = True
    aligned: bool = True

    def infer(self, specs: Specs) -> Specs:
        for p in parameters(specs):
            check_float("a gradient", p.grad.dtype)
            shape, states = p.grad.shape, [p[i : i + 2] for i in (MASTER, MOMENT, SQUARE)]
            if (
                len(shape) != (2 if self.layout else 1)
                or p.settings != SETTINGS
                or (p.master if self.layout else p.weight) is None
                or (self.rule == "adam") != bool(p.moment and p.square)
                or any(x and x.shape != shape for x in (p.weight, p.master, p.moment, p.square))
                or any(scale != (x and narrow.scale_spec(x)) for x, scale in states)
                or p[CODES:] != (self.layout.stored(*shape) if self.layout else ABSENT * 2)
            ):
                raise ValueError(f"{self} cannot update {p}")
        return tuple(spec if i % WIDTH >= WEIGHT else None for i, spec in enumerate(specs))

    def updates(self, specs: Specs) -> Mapping[int, int]:
        return {i: i for i, spec in enumerate(specs) if spec and i % WIDTH >= WEIGHT}

    def reference(self, host: Host, arrays: Arrays) -> Arrays:
        return tuple(x for p in parameters(arrays) for x in self._step(host, p))

    def _step(self, host: Host, p: Operands) -> Arrays:
        k, g = Settings(*p.settings), host.astype(p.grad, "float32")
        split = p.master is not None and host.spec(p.master).dtype == "int16"
        m, v = (None if p[i] is None else narrow.widen(host, *p[i : i + 2]) for i in _MOMENTS)
        if p.master is None:
            w = host.astype(p.weight, "float32")
        elif split:
            w = narrow.join(host, p.weight, p.master)
        else:
            w = narrow.widen(host, p.master, p.master_scale)
        if self.guarded:
            g = g * host.divide(1.0, k.loss_scale)
        if self.penalized:
            g = g + w * k.penalty
        if self.rule == "adam":
            w, m, v = adam.adam(host, k, w, g, m, v)
        else:
            w, m = adam.sgd(host, k, w, g, m, self.rule == "nesterov")

        new: list[Array] = [None] * WIDTH
        for i, x in (MASTER, w), (MOMENT, m), (SQUARE, v):
            if p[i] is not None and (dtype := host.spec(p[i]).dtype) != "int16":
                random = None if dtype == "float32" else narrow.draws(host, k.count, x, i // 2)
                new[i : i + 2] = narrow.narrow(host, x, dtype, random, i == SQUARE)
        if new[MASTER] is not None:
            w = narrow.widen(host, *new[MASTER : MASTER + 2])
        if split:
            new[WEIGHT], new[MASTER] = narrow.split(host, w)
        elif self.layout:
            turned = self.layout.transposed
            new[CODES:] = (
                *_encode(host, w, self.layout.first, turned, p.scale),
                *_encode(host, w, self.layout.second, not turned, p.scale2),
            )
        else:
            new[WEIGHT] = host.astype(w, host.spec(p.weight).dtype)
        if self.guarded:
            return tuple(_unless(host, k.skip != 0, x, old) for x, old in zip(new, p, strict=True))
        return tuple(new)

    def axes(self, specs: Specs) -> Axes:
        labels = tuple("." * len(spec.shape) if spec else "" for spec in specs)
        return Axes(labels, labels, {})


_MOMENTS = MOMENT, SQUARE


def _encode(host: Host, w: Array, cast: Cast | None, turned: bool, scale: Array) -> Arrays:
    if cast is None:
        return ABSENT
    layout = Layout(cast, None, turned)
    if not cast.delayed:
        return store(host, w, layout)._stored[:3]
    size = host.xp.abs(w)
    amax = blocks.amax(host, host.xp.where(size < math.inf, size, 0.0), (0, 0))
    scale = standing.next_scale(host, scale, amax, cast.element.max)
    return store(host, w, layout, host.divide(1.0, scale))._stored[0], scale, None


def _unless(host: Host, skip: Array, new: Array, old: Array) -> Array:
    if new is None:
        return None
    if not (dtype := host.spec(new).dtype).startswith("float8"):
        return host.xp.where(skip, old, new)
    raw = (host.bitcast(x, "uint8") for x in (old, new))  # FP8 has few kernels.
    return host.bitcast(host.xp.where(skip, *raw), dtype)
