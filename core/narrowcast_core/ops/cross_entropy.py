"""Softmax cross entropy, in fp32, over a vocabulary that may be split across devices.

Forward keeps two *statistics* of each token, from which backward works its softmax out again: its
largest logit, and the sum of `exp(logit - largest)`. A shard of the vocabulary gives a *summary*
instead: those two, the target's logit if it has it, and the sum of its logits if they are smoothed.

An ignored token's loss and gradient are zero whatever its logits are, and its statistics and
summary are unspecified. A target that is neither ignored nor in the vocabulary makes both NaN.
"""

import abc
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from narrowcast_core.formats import FP32_MAX
from narrowcast_core.host import Array, Arrays, Host, Spec, Specs, check_float
from narrowcast_core.ops.op import Axes, Op, Shard

FLOOR = -FP32_MAX
"""The least that the largest logit is taken to be, so that a run of -inf adds 0 and not NaN."""
FIRST = Spec((1,), "int32")
"""The id of a shard's first word."""
STATISTICS, SUMMARY = 2, 4
_TOKENS = "stuwyzabdefghij"


class Objective(NamedTuple):
    """`smoothing` of each target's weight is spread evenly over the whole `vocabulary`."""

    vocabulary: int
    smoothing: float = 0.0
    ignored: int = -100

    def unless_excepted(self, host: Host, target: Array, values: Array) -> Array:
        known = (target >= 0) & (target < self.vocabulary)
        return host.xp.where(target == self.ignored, 0.0, host.xp.where(known, values, math.nan))

    def conclude(self, host: Host, target: Array, *summary: Array) -> Arrays:
        """The loss and the statistics, from the four parts of the whole vocabulary's summary."""
        top, total, picked, summed = summary
        loss = top - picked
        if self.smoothing:
            loss = (1 - self.smoothing) * loss + self.smoothing * (top - summed / self.vocabulary)
        loss = self.unless_excepted(host, target, loss + host.xp.log(total))
        return loss, host.xp.stack((top, total), -1)


class Window(NamedTuple):
    """Where `[outer, inner, width]` logits lie in a vector. Their last stride is 1."""

    shape: tuple[int, int, int]
    strides: tuple[int, int]
    start: int = 0

    @property
    def end(self) -> int:
        steps = zip(self.shape, (*self.strides, 1), strict=True)
        return self.start + sum((size - 1) * stride for size, stride in steps) + 1

    def read(self, host: Host, memory: Array) -> Array:
        (outer, inner, width), (a, b) = self.shape, self.strides
        starts = (self.start + i * a + j * b for i in range(outer) for j in range(inner))
        return host.xp.stack([memory[start : start + width] for start in starts])


def _check_target(target: Spec | None) -> tuple[int, ...]:
    if target is None or target.dtype not in ("int32", "int64"):
        raise TypeError(f"targets must be int32 or int64; got {target}")
    return target.shape


def _results(tokens: tuple[int, ...]) -> Specs:
    return Spec(tokens, "float32"), Spec((*tokens, STATISTICS), "float32")


@dataclass(frozen=True, eq=False)
class OnLogits(Op, abc.ABC):
    """Its operands are the logits, `FIRST` if they are a shard, and the targets, `[*tokens]`.

    The logits are `[*tokens, width]` or, with a `window`, the vector that they lie in.
    """

    objective: Objective
    window: Window | None = None

    def logits(self, specs: Specs) -> Spec:
        """Checks those three operands."""
        x, first, tokens = specs[0], specs[1], _check_target(specs[2])
        if x is None or not x.shape or first not in (None, FIRST):
            raise ValueError(f"cross entropy takes logits, {FIRST} or None, and targets: {specs}")
        check_float("the logits", x.dtype)
        if window := self.window:
            if not (
                len(x.shape) == 1
                and min(window.start, *window.strides, min(window.shape) - 1) >= 0
                and window.end <= x.shape[0]
                and math.prod(window.shape[:2]) == math.prod(tokens)
            ):
                raise ValueError(f"{window} does not fit {x}, with targets of shape {tokens}")
            x = Spec((*tokens, window.shape[2]), x.dtype)
        width, vocabulary = x.shape[-1], self.objective.vocabulary
        if x.shape[:-1] != tokens or not (
            0 < width <= vocabulary if first else width == vocabulary
        ):
            raise ValueError(f"{x} are not logits of {vocabulary} words for {tokens} targets")
        return x

    def _read(self, host: Host, x: Array, first: Array, target: Array) -> Arrays:
        """The logits in fp32, and which of them are the targets'."""
        if self.window:
            x = self.window.read(host, x).reshape(*target.shape, -1)
        words = host.arange(x.shape[-1], x)
        words = (words if first is None else words + first).reshape(*[1] * target.ndim, -1)
        return host.astype(x, "float32"), words == target[..., None]

    def _labels(self, specs: Specs) -> tuple[str, str, dict[str, int]]:
        """Of the tokens and of the logits; and the axes that can be split."""
        tokens = _TOKENS[: len(_check_target(specs[2]))]
        if self.window:
            return "." * len(tokens), ".", {}
        logits = tokens + ("." if specs[1] else "c")
        return tokens, logits, dict.fromkeys(logits.rstrip("."), 1)


@dataclass(frozen=True, eq=False)
class CrossEntropy(OnLogits):
    """-> each token's loss and statistics; or, for a shard, None and each token's summary."""

    def infer(self, specs: Specs) -> Specs:
        tokens = self.logits(specs).shape[:-1]
        return (None, Spec((*tokens, SUMMARY), "float32")) if specs[1] else _results(tokens)

    def reference(self, host: Host, arrays: Arrays) -> Arrays:
        """It only reduces along the vocabulary, so that XLA can leave that split."""
        xp, (x, hit), (_, first, target) = host.xp, self._read(host, *arrays), arrays
        top = xp.clip(xp.amax(x, -1), FLOOR, None)
        total, picked = xp.exp(x - top[..., None]).sum(-1), xp.where(hit, x, 0.0).sum(-1)
        summary = top, total, picked, x.sum(-1) if self.objective.smoothing else xp.zeros_like(top)
        if first is None:
            return self.objective.conclude(host, target, *summary)
        return None, xp.stack(summary, -1)

    def axes(self, specs: Specs) -> Axes:
        tokens, logits, multiples = self._labels(specs)
        return Axes((logits, ".", tokens), (tokens, tokens + "."), multiples)

    def run_shard(self, host: Host, shard: Shard, arrays: Arrays) -> Arrays:
        if not shard.splits("c"):
            return host.run(self, *arrays)
        x, _, target = arrays
        first = first_word(shard.index("c"), x)
        return self.by_sum(host, partial(shard.sum, letters="c"), x, first, target)

    def by_sum(
        self, host: Host, add: Callable[[Array], Array], x: Array, first: Array, target: Array
    ) -> Arrays:
        """The loss and the statistics, from equal shards over which `add` sums an array."""
        summary, width = host.run(self, x, first, target)[1], x.shape[-1]
        mine = host.arange(self.objective.vocabulary // width, x) * width == first
        slots = host.xp.where(mine.reshape(-1, *[1] * summary.ndim), summary[None], 0.0)
        return host.run(JoinShards(self.objective), add(slots), target)


def first_word(index: Array, x: Array) -> Array:
    """`FIRST`, for the shard `x`, whose place among equal ones is the int32 scalar `index`."""
    return (index * x.shape[-1]).reshape(1)


@dataclass(frozen=True, eq=False)
class JoinShards(Op):
    """Summaries, `[shards, *tokens, SUMMARY]`, and targets -> each token's loss and statistics."""

    objective: Objective

    def infer(self, specs: Specs) -> Specs:
        summaries, tokens = specs[0], _check_target(specs[1])
        if summaries is None or (summaries.shape[1:], summaries.dtype) != (
            (*tokens, SUMMARY),
            "float32",
        ):
            raise ValueError(f"{summaries} are not summaries for targets of shape {tokens}")
        return _results(tokens)

    def reference(self, host: Host, arrays: Arrays) -> Arrays:
        tops, totals, picked, summed = (arrays[0][..., part] for part in range(SUMMARY))
        top = host.xp.amax(tops, 0)
        total = (totals * host.xp.exp(tops - top[None])).sum(0)
        return self.objective.conclude(host, arrays[1], top, total, picked.sum(0), summed.sum(0))

    def axes(self, specs: Specs) -> Axes:
        tokens = _TOKENS[: len(_check_target(specs[1]))]
        return Axes((f".{tokens}.", tokens), (tokens, tokens + "."), dict.fromkeys(tokens, 1))


@dataclass(frozen=True, eq=False)
class CrossEntropyGradient(OnLogits):
    """Also takes the statistics and the losses' gradient -> the logits', in their dtype."""

    def infer(self, specs: Specs) -> Specs:
        x = self.logits(specs)
        if specs[3:] != (wanted := _results(x.shape[:-1])[::-1]):
            raise ValueError(f"the statistics and the gradient must be {wanted}; got {specs[3:]}")
        return (x,)

    def reference(self, host: Host, arrays: Arrays) -> Arrays:
        xp, (x, hit), (target, statistics, g) = host.xp, self._read(host, *arrays[:3]), arrays[2:]
        vocabulary, smoothing, _ = self.objective
        slope = xp.exp(x - statistics[..., :1]) / statistics[..., 1:] - smoothing / vocabulary
        slope = xp.where(hit, slope - (1 - smoothing), slope)
        dx = self.objective.unless_excepted(host, target[..., None], slope * g[..., None])
        return (host.astype(dx, host.spec(arrays[0]).dtype),)

    def axes(self, specs: Specs) -> Axes:
        tokens, logits, multiples = self._labels(specs)
        result = tokens + logits[-1]
        return Axes((logits, ".", tokens, tokens + ".", tokens), (result,), multiples)

    def run_shard(self, host: Host, shard: Shard, arrays: Arrays) -> Arrays:
        x, first, *rest = arrays
        first = first_word(shard.index("c"), x) if shard.splits("c") else first
        return host.run(self, x, first, *rest)
