"""What both frameworks train: the model's size and first weights, the batches, and the rate."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

VOCABULARY = 256
INIT_STD = 0.02
NORM_EPSILON = 1e-5
ADAM_BETAS = 0.9, 0.95
CLIP_NORM = 1.0


@dataclass(frozen=True)
class Size:
    width: int
    layers: int
    heads: int
    context: int
    batch: int
    steps: int
    learning_rate: float

    def rate(self, step: int) -> float:
        """A linear warm-up over a tenth of the steps, under a cosine decay to a tenth."""
        warm = min(1.0, (step + 1) / max(self.steps // 10, 1))
        return self.learning_rate * warm * (0.55 + 0.45 * math.cos(math.pi * step / self.steps))

    def batches(self, text: bytes, seed: int = 0) -> Iterator[Any]:
        """int32 `[batch, context + 1]`, one for each step."""
        data, rng = np.frombuffer(text, np.uint8), np.random.default_rng([seed, 0])
        for _ in range(self.steps):
            starts = rng.integers(len(data) - self.context, size=(self.batch, 1))
            yield data[starts + np.arange(self.context + 1)].astype(np.int32)

    def weights(self, seed: int) -> tuple[list[Any], list[list[Any]]]:
        """The tokens', positions' and head's; and each block's four, as `[out, in]`."""
        rng, w = np.random.default_rng([seed, 1]), self.width

        def drawn(*shapes: tuple[int, int]) -> list[Any]:
            return [INIT_STD * rng.standard_normal(shape, np.float32) for shape in shapes]

        ends = drawn((VOCABULARY, w), (self.context, w), (VOCABULARY, w))
        return ends, [drawn((3 * w, w), (w, w), (4 * w, w), (w, 4 * w)) for _ in range(self.layers)]


class Trainer(Protocol):
    """Made from a Size, a seed, a precision, a recipe or None, and `emulate`."""

    def step(self, batch: Any, step: int) -> float: ...

    def loss(self, batch: Any, quantized: bool = True) -> float:
        """Trains nothing."""


ON_GPU = Size(width=2048, layers=4, heads=16, context=256, batch=64, steps=200, learning_rate=3e-4)
ON_CPU = Size(width=128, layers=2, heads=4, context=64, batch=10, steps=120, learning_rate=1e-3)
INTERPRETED = Size(width=32, layers=1, heads=2, context=16, batch=4, steps=20, learning_rate=1e-2)
