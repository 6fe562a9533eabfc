"""What a benchmark is, its sizes, and how its variants are timed against each other."""

import contextlib
import functools
import itertools
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from narrowcast_core.recipes import Float8CurrentScaling

ROUNDS = 7
_BURST_SECONDS = 0.1
EPSILON = 1e-5
FP8_ATTENTION = Float8CurrentScaling(fp8_dpa=True)
KINDS = (
    "linear",
    "mlp",
    "block",
    "step",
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


def titled(title: str, *sizes: int) -> str:
    """A workload's name. The two frameworks' results are paired by it."""
    return f"{title} {' x '.join(map(str, sizes))}"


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
    def batch(self) -> tuple[int, int, int]:
        return self.sequences, self.length, self.hidden

    @property
    def name(self) -> str:
        return titled("Llama block", *self.batch)

    @property
    def mlp_name(self) -> str:
        return titled("RMSNorm + SwiGLU MLP", self.rows, self.hidden, self.inner)


class Model(NamedTuple):
    """A Llama whose embedding is also its head."""

    block: Block
    layers: int
    vocabulary: int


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
    small_block: Block
    """Where the host's time would count, but for a graph."""
    model: Model
    attention: Heads
    decode: tuple[int, int, int]
    experts: tuple[tuple[int, int, int, int, bool], ...]
    """The experts; the rows, inputs and outputs; and whether the rows are shared out evenly."""
    permutation: tuple[int, int, int, int]
    """Tokens, their width, the experts, and a token's choices."""
    logits: tuple[int, int]
    quantize: tuple[int, int]


ON_GPU = Sizes(
    # The last is so small that it measures the host.
    linear=((16384, 4096, 14336), (16384, 4096, 4096), (4096, 4096, 4096), (128, 128, 128)),
    block=Block(4, 4096, 4096, 14336, 32, 8),  # Llama-3-8B's.
    small_block=Block(1, 2048, 2048, 8192, 16, 16),
    # Llama-3.2-1B. With twice the tokens, the eager step would come close to filling 80 GB.
    model=Model(Block(4, 2048, 2048, 8192, 32, 8), 16, 128256),
    attention=Heads(2, 8192, 32, 8, 128),
    decode=(16, 4096, 14336),
    experts=((8, 32768, 4096, 4096, True), (128, 65536, 2048, 1536, False)),
    permutation=(16384, 4096, 128, 8),
    logits=(8192, 128256),
    quantize=(16384, 14336),
)
ON_CPU = Sizes(
    linear=((1024, 1024, 1024),),
    block=Block(2, 256, 512, 1792, 8, 2),
    small_block=Block(1, 256, 256, 1024, 4, 4),
    model=Model(Block(2, 256, 256, 1024, 4, 1), 2, 4096),
    attention=Heads(1, 512, 8, 2, 128),
    decode=(16, 1024, 1024),
    experts=((8, 1024, 512, 512, False),),
    permutation=(1024, 512, 16, 2),
    logits=(512, 32000),
    quantize=(1024, 1024),
)
_TINY = Block(2, 16, 32, 64, 2, 1)
INTERPRETED = Sizes(
    linear=((32, 32, 32),),
    block=_TINY,
    small_block=_TINY,
    model=Model(_TINY, 2, 100),
    attention=Heads(1, 16, 2, 1, 32),
    decode=(16, 32, 32),
    experts=((2, 32, 32, 32, False),),
    permutation=(8, 32, 4, 2),
    logits=(4, 100),
    quantize=(32, 32),
)


class Variant(NamedTuple):
    step: Callable[[], Any]
    facts: Callable[[], dict[str, Any]] = dict
    """What else there is to measure, once the step has run."""


Variants = dict[str, Callable[[], Variant]]


def for_each(build: Callable[[Any], Variant], choices: Mapping[str, Any]) -> Variants:
    return {name: functools.partial(build, choice) for name, choice in choices.items()}


class Workload(NamedTuple):
    name: str
    variants: Variants
    """Built only when their turn comes. The first is the baseline."""
    wait: Callable[[Any], Any]
    """Returns once the device has finished the step that gave this result."""
    moved: int = 0
    """The bytes that a step must read and write, where bandwidth is the measure."""
    tokens: int = 0
    """Those of a step, where throughput is the measure."""
    peers: tuple[str, ...] = ()
    """Other projects' variants."""
    rivals: tuple[str, ...] = ()
    """Other forms of the baseline. The fastest form is the one that counts."""

    @property
    def ours(self) -> list[str]:
        return [name for name in list(self.variants)[1:] if name not in self.peers + self.rivals]


@contextlib.contextmanager
def noting_failure(result: dict[str, Any], required: bool = True) -> Iterator[None]:
    """One failure must not lose the rest of a long run."""
    try:
        yield
    except Exception as error:
        if required and sys.flags.dev_mode:
            raise
        message = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        result |= {"error": message, "failed": required}


def _burst(workload: Workload, step: Callable[[], Any], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        result = step()
    workload.wait(result)
    return (time.perf_counter() - start) / calls


def race(workload: Workload) -> dict[str, dict[str, Any]]:
    """Median wall time a step. The variants take turns, and so share any drift of the clocks."""
    results: dict[str, dict[str, Any]] = {name: {} for name in workload.variants}
    bursts, others = {}, workload.peers + workload.rivals
    for name, build in workload.variants.items():
        with noting_failure(results[name], name not in others):
            step, facts = build()
            first = _burst(workload, step, 1)
            calls = max(1, round(_BURST_SECONDS / _burst(workload, step, 3)))
            results[name] |= facts() | {"first_call_seconds": first}
            bursts[name] = step, calls
    times: dict[str, list[float]] = {name: [] for name in bursts}
    for _, name in itertools.product(range(ROUNDS), bursts):
        if "error" not in results[name]:  # Only now are all alive, so memory may yet run out.
            with noting_failure(results[name], name not in others):
                times[name].append(_burst(workload, *bursts[name]))
    seconds = {name: statistics.median(own) for name, own in times.items() if len(own) == ROUNDS}
    baseline = next(iter(results))
    forms = [seconds[name] for name in (baseline, *workload.rivals) if name in seconds]
    for name, each in seconds.items():
        result = results[name]
        result["microseconds"] = each * 1e6
        if forms:
            result["speedup"] = min(forms) / each
        if workload.moved:
            result["terabytes_per_second"] = workload.moved / each / 1e12
        if workload.tokens:
            result["tokens_per_second"] = workload.tokens / each
        if (peak := results[baseline].get("mebibytes_at_peak")) and "mebibytes_at_peak" in result:
            result["share_of_peak"] = result["mebibytes_at_peak"] / peak
    return results
