"""What a benchmark is, and how its variants are timed against each other."""

import math
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from narrowcast_core.cast import Cast
from narrowcast_core.recipes import Float8CurrentScaling

ROUNDS = 7
_BURST_SECONDS = 0.1


class Block(NamedTuple):
    """A Llama block and its batch. Its MLP is also a workload by itself."""

    sequences: int
    length: int
    hidden: int
    inner: int
    heads: int
    groups: int

    @property
    def rows(self) -> int:
        return self.sequences * self.length

    @property
    def mlp_name(self) -> str:
        return f"RMSNorm + SwiGLU MLP {self.rows} x {self.hidden} x {self.inner}"


class Heads(NamedTuple):
    """A batch for attention."""

    sequences: int
    length: int
    heads: int
    groups: int
    size: int

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [(*self[:2], count, self.size) for count in (self.heads, self.groups, self.groups)]

    @property
    def name(self) -> str:
        return "causal attention, forward, {} x {} x {}/{} x {}".format(*self)


class Sizes(NamedTuple):
    linear: tuple[tuple[int, int, int], ...]
    """Rows, inputs and outputs."""
    block: Block
    decode: tuple[int, int, int]


ON_GPU = Sizes(
    # The last is so small that it measures the host.
    ((16384, 4096, 14336), (16384, 4096, 4096), (4096, 4096, 4096), (128, 128, 128)),
    Block(4, 4096, 4096, 14336, 32, 8),  # Llama-3-8B's.
    (16, 4096, 14336),
)
ON_CPU = Sizes(((1024, 1024, 1024),), Block(2, 256, 512, 1792, 8, 2), (16, 1024, 1024))
INTERPRETED = Sizes(((32, 32, 32),), Block(2, 16, 32, 64, 2, 1), (16, 32, 32))
KINDS = (
    "linear",
    "mlp",
    "block",
    "attention",
    "decode",
    "experts",
    "graph",
    "memory",
    "optimizer",
    "permutation",
    "cross-entropy",
    "quantize",
)
HEADS = {
    ON_GPU: Heads(2, 8192, 32, 8, 128),
    ON_CPU: Heads(1, 512, 8, 2, 128),
    INTERPRETED: Heads(1, 16, 2, 1, 32),
}
FP8_ATTENTION = Float8CurrentScaling(fp8_dpa=True)
PERMUTATIONS = {
    ON_GPU: (16384, 4096, 128, 8),
    ON_CPU: (1024, 512, 16, 2),
    INTERPRETED: (8, 32, 4, 2),
}
"""Tokens, their width, the experts, and a token's choices."""
LOGITS = {ON_GPU: (8192, 128256), ON_CPU: (512, 32000), INTERPRETED: (4, 100)}
EXPERTS = {
    ON_GPU: ((8, 32768, 4096, 4096, True), (128, 65536, 2048, 1536, False)),
    ON_CPU: ((8, 1024, 512, 512, False),),
    INTERPRETED: ((2, 32, 32, 32, False),),
}
"""The experts; the rows, inputs and outputs; and whether the rows are shared out evenly."""
SMALL_BLOCKS = {
    ON_GPU: Block(1, 2048, 2048, 8192, 16, 16),
    ON_CPU: Block(1, 256, 256, 1024, 4, 4),
    INTERPRETED: INTERPRETED.block,
}
"""Where the host's time would count, but for a graph."""
QUANTIZE_SHAPE = 16384, 14336
QUANTIZERS = {
    "delayed": Cast("e4m3", scale="delayed"),
    "current": Cast("e4m3"),
    "1x128": Cast("e4m3", (1, 128), "pow2"),
    "128x128": Cast("e4m3", (128, 128), "pow2"),
}


class Variant(NamedTuple):
    step: Callable[[], Any]
    facts: Callable[[], dict[str, Any]] = dict
    """What else there is to measure, once the step has run."""


class Workload(NamedTuple):
    name: str
    variants: dict[str, Callable[[], Variant]]
    """Built only when their turn comes. The first is the baseline."""
    wait: Callable[[Any], Any]
    """Returns once the device has finished the step that gave this result."""
    moved: int = 0
    """The bytes that a step must read and write, where bandwidth is the measure."""
    peers: tuple[str, ...] = ()
    """Other projects' variants. One that fails is reported, and does not stop the rest."""
    rivals: tuple[str, ...] = ()
    """Other forms of the baseline. The fastest form is the one that counts."""


def _burst(workload: Workload, step: Callable[[], Any], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        result = step()
    workload.wait(result)
    return (time.perf_counter() - start) / calls


def race(workload: Workload) -> dict[str, dict[str, Any]]:
    """Median wall time a step. The variants take turns, and so share any drift of the clocks."""
    results: dict[str, dict[str, Any]] = {}
    bursts = {}
    for name, build in workload.variants.items():
        try:
            step, facts = build()
            first = _burst(workload, step, 1)
            bursts[name] = step, max(1, round(_BURST_SECONDS / _burst(workload, step, 3)))
            results[name] = facts() | {"first_call_seconds": first}
        except Exception as error:
            if name not in workload.peers:
                raise
            results[name] = {"error": " ".join(f"{type(error).__name__}: {error}".split())[:200]}
    rounds = [
        {name: _burst(workload, *burst) for name, burst in bursts.items()} for _ in range(ROUNDS)
    ]
    seconds = {name: statistics.median(times[name] for times in rounds) for name in bursts}
    baseline = min(seconds.get(name, math.inf) for name in (next(iter(seconds)), *workload.rivals))
    for name, each in seconds.items():
        results[name] |= {"microseconds": each * 1e6, "speedup": baseline / each}
        if workload.moved:
            results[name]["terabytes_per_second"] = workload.moved / each / 1e12
    return results


def linear_name(shape: tuple[int, int, int]) -> str:
    return "linear " + " x ".join(map(str, shape))
