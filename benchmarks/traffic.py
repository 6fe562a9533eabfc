"""Calculates the bytes that each GPU receives in one training step of Llama 3. Nothing runs."""

import math
from typing import NamedTuple

from narrowcast_core.cast import Cast
from narrowcast_core.plan import Plan
from narrowcast_core.recipes import RECIPES

TOKENS, VOCABULARY, KEY_WIDTH, BF16 = 8192, 128256, 1024, 2
SHOWN = "current", "row", "block", "mxfp8", "mxfp4", "nvfp4"


class Llama(NamedTuple):
    name: str
    blocks: int
    width: int
    inner: int
    tp: int

    def weights(self) -> list[tuple[int, int]]:
        """A block's, as one tensor-parallel rank has them."""
        w, inner, tp = self.width, self.inner, self.tp
        return [
            ((w + 2 * KEY_WIDTH) // tp, w),
            (w, w // tp),
            (2 * inner // tp, w),
            (w, inner // tp),
        ]


MODELS = Llama("8B", 32, 4096, 14336, tp=1), Llama("70B", 80, 8192, 28672, tp=8)


def size(cast: Cast | None, rows: int, cols: int) -> int:
    """Of one copy, with its scales."""
    if cast is None:
        return BF16 * rows * cols
    specs = filter(None, cast.stored(rows, cols))
    return sum(math.prod(spec.shape) * (4 if spec.dtype == "float32" else 1) for spec in specs)


def received(model: Llama, gpus: int, plan: Plan | None) -> float:
    """In a ring of `p`, each rank receives `(p - 1) / p` of what is gathered or scattered."""
    (x, x_t), (w, w_t), (g, g_t) = plan.pairs() if plan else [(None, None)] * 3
    width, replicas = model.width, gpus // model.tp

    weights = sum(size(w, r, c) + size(w_t, c, r) + size(None, r, c) for r, c in model.weights())
    ends = 2 * 2 * size(None, VOCABULARY // model.tp, width)  # Gathered once, and reduced.
    sharded = (model.blocks * weights + ends) * (1 - 1 / replicas)

    gathers = size(x, TOKENS, width) + size(x_t, width, TOKENS) + size(g, TOKENS, width)
    if g != g_t or (g and not g.mirrors):
        gathers += size(g_t, width, TOKENS)
    pair = gathers + 2 * size(None, TOKENS, width)
    return sharded + 2 * model.blocks * pair * (1 - 1 / model.tp)


def table() -> str:
    head = ["model", "GPUs: FSDP x tensor", "bf16", "delayed, current", *SHOWN[1:]]
    lines = [head, ["---"] * len(head)]
    for model in MODELS:
        for gpus in 8, 64, 512:
            plain = received(model, gpus, None)
            narrow = [received(model, gpus, RECIPES[name].plan()) for name in SHOWN]
            cells = [f"{each / 1e9:.1f} ({each / plain:.2f})" for each in narrow]
            split = f"{gpus}: {gpus // model.tp} x {model.tp}"
            lines.append([model.name, split, f"{plain / 1e9:.1f}", *cells])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


if __name__ == "__main__":
    print(table())
