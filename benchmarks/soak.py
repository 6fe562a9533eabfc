"""Trains with changing batch sizes and recipes, and fails if anything keeps growing.

Every recipe is built anew at each step. The process is measured half way and at the end, each time
with the caches that have a limit emptied: what is left must not have grown. PyTorch keeps meeting
new batch sizes. JAX takes turns with a few, since it compiles and keeps a program for each.

It runs on the GPU if there is one. With --stubbed it runs the CUDA backend's host code on the CPU,
where each launch returns at once.
"""

import argparse
import collections
import functools
import gc
import math
import mmap
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import narrowcast as nc
from narrowcast.cli import _frameworks
from narrowcast.recipe import CustomRecipe, DelayedScaling, Recipe, Rule, Rules
from narrowcast_backends import dispatch
from narrowcast_core.recipes import RECIPES

WIDTH, SEQUENCE = 32, 8
OBJECTS_A_STEP = 0.5
"""Less than one object at each step, or one recipe at each of its turns."""
RESIDENT_BYTES = 32 << 20
"""For allocators, which hand little back."""


def custom() -> Recipe:
    return CustomRecipe(lambda role: nc.Cast("e4m3", (1, 16)))


BUILDERS: dict[str, Callable[[], Recipe | None]] = {
    "off": lambda: None,
    **{name: type(recipe) for name, recipe in RECIPES.items()},
    "rules": lambda: Rules(type(RECIPES["row"])(), [Rule("*", None, "wgrad")]),
}
WITH_NEW_FUNCTIONS: dict[str, Callable[[], Recipe | None]] = {
    "custom": custom,
    "rules with custom": lambda: Rules(None, [Rule("*", custom())]),
    "delayed with a function": lambda: DelayedScaling(amax_compute_algo=lambda past: past.max()),
}
"""No two are equal. So `autocast` in JAX would compile for each, and is given none."""


class Trainer(NamedTuple):
    step: Callable[[int], float]
    """From its number to its loss."""
    period: int
    """The steps after which it is at the same place in its turns of recipes and sizes."""
    device_bytes: Callable[[], int]
    owned: Sequence[object]


def _batch(step: int, size: int) -> Any:
    return np.random.default_rng(step).standard_normal((size, SEQUENCE, WIDTH), np.float32)


def with_torch(block: bool, names: Sequence[str] = (*BUILDERS, *WITH_NEW_FUNCTIONS)) -> Trainer:
    import torch

    import narrowcast.torch as te

    builders = [(BUILDERS | WITH_NEW_FUNCTIONS)[name] for name in names]
    model = te.name_layers(
        te.TransformerLayer(WIDTH, 2 * WIDTH, 2) if block else te.Linear(WIDTH, WIDTH)
    )
    optimizer = te.optimizers.FusedAdam(model.parameters(), lr=1e-2)
    device, period = next(model.parameters()).device, 2 * len(builders)

    def step(number: int) -> float:
        recipe = builders[number % len(builders)]()
        size = 1 + number // (4 * period) + 3 * (number // len(builders) % 2)
        x = torch.tensor(_batch(number, size), device=device, requires_grad=True)
        with te.autocast(recipe is not None, recipe=recipe, emulate=True):
            loss = (model(x) - x / 2).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.detach())

    def device_bytes() -> int:
        if device.type == "cuda":
            return torch.cuda.memory_allocated(device)
        tensors = (x for x in gc.get_objects() if type(x) in (torch.Tensor, torch.nn.Parameter))
        return sum(x.nbytes for x in tensors if x.layout is torch.strided)

    return Trainer(step, period, device_bytes, [model, optimizer])


def with_jax(
    block: bool, names: Sequence[str] = tuple(BUILDERS), sizes: Sequence[int] = (1, 5, 2)
) -> Trainer:
    """With a block comes a last product, whose own recipe has a new function at each step."""
    import jax
    from flax import linen as nn

    import narrowcast.jax as te
    from narrowcast.jax.dense import dense
    from narrowcast.jax.quantize import QuantizerFactory

    model: Any = te.flax.DenseGeneral(WIDTH)
    options, key = {}, jax.random.key(0)
    if block:
        model = te.flax.TransformerLayer(WIDTH, 2 * WIDTH, 2, enable_relative_embedding=False)
        options = {"deterministic": True}
    with te.autocast(True, DelayedScaling(), emulate=True):
        state = nn.unbox(jax.jit(functools.partial(model.init, **options))(key, _batch(0, 1)))
    params = state.pop("params")

    @jax.jit
    def update(params: Any, state: Any, x: Any, last: Any) -> Any:
        def loss(params: Any, state: Any) -> Any:
            y = model.apply({"params": params, **state}, x, rngs={"sr_rng": key}, **options)
            if block:
                y = dense(
                    y, np.eye(WIDTH, dtype=np.float32), None, ((2,), (0,)), quantizer_set=last
                )
            return ((y - x / 2) ** 2).mean()

        value, (gradients, state) = jax.value_and_grad(loss, (0, 1))(params, state)
        return value, jax.tree.map(lambda p, g: p - g / 10, params, gradients), state

    def step(number: int) -> float:
        nonlocal params, state
        recipe = BUILDERS[names[number % len(names)]]()
        x = _batch(number, sizes[number // len(names) % len(sizes)])
        last = QuantizerFactory.create_set(fp8_recipe=custom(), emulate=True)
        delayed = isinstance(recipe, DelayedScaling)
        with te.autocast(recipe is not None, recipe, emulate=True):
            loss, params, after = update(params, state if delayed else {}, x, last)
        state = after or state
        return float(loss)

    def device_bytes() -> int:
        statistics = jax.local_devices()[0].memory_stats()
        return int(
            statistics["bytes_in_use"] if statistics else sum(x.nbytes for x in jax.live_arrays())
        )

    return Trainer(step, len(names) * len(sizes), device_bytes, [model])


TRAINERS: dict[str, Callable[..., Trainer]] = {"torch": with_torch, "jax": with_jax}


def _is_ours(name: object) -> bool:
    return isinstance(name, str) and name.startswith("narrowcast")


def survey(owned: Iterable[object]) -> dict[str, Any]:
    """Every cache and container that our modules, their classes and these objects lead to."""
    modules = {name: module for name, module in sorted(sys.modules.items()) if _is_ours(name)}
    todo: collections.deque[tuple[str, Any]] = collections.deque(
        (f"{name}.{attribute}", value)
        for name, module in modules.items()
        for attribute, value in vars(module).items()
        if not attribute.startswith("__") or attribute == "__warningregistry__"
    )
    todo += ((type(each).__name__, each) for each in (dispatch.current(), *owned))
    seen: dict[int, Any] = {}
    found = collections.defaultdict(list)
    while todo:
        path, value = todo.popleft()
        if seen.setdefault(id(value), entry := (path, value)) is not entry:
            continue
        kind = type(value)
        if kind is functools._lru_cache_wrapper:
            found[path].append(value)
        elif issubclass(kind, Mapping | Set | list | tuple | collections.deque):
            found[path].append(value)
            items = value.values() if issubclass(kind, Mapping) else value
            todo += ((f"{path}[]", item) for item in list(items))
        elif _is_ours((value if issubclass(kind, type) else kind).__module__):
            attributes = getattr(value, "__dict__", {})
            todo += ((f"{path}.{name}", item) for name, item in attributes.items())
    return found


def empty_caches() -> None:
    """Those that have a limit."""
    for group in survey(()).values():
        for each in group:
            if hasattr(each, "cache_info") and each.cache_info().maxsize is not None:
                each.cache_clear()
    gc.collect()


def measure(trainer: Trainer) -> dict[str, int]:
    """Entries, by container; and memory."""

    def size(each: Any) -> int:
        return int(each.cache_info().currsize) if callable(each) else len(each)

    empty_caches()
    found = {path: sum(map(size, group)) for path, group in survey(trainer.owned).items()}
    found["device bytes"] = trainer.device_bytes()
    found["resident bytes"] = int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    return found


class Result(NamedTuple):
    losses: Any
    middle: dict[str, int]
    end: dict[str, int]
    allowed: dict[str, float]

    def growth(self) -> dict[str, int]:
        """Of whatever grew by more than it may."""
        changes = {name: size - self.middle.get(name, 0) for name, size in self.end.items()}
        return {name: by for name, by in changes.items() if by > self.allowed.get(name, 0)}


def soak(trainer: Trainer, steps: int) -> Result:
    second = steps // 2 // trainer.period * trainer.period
    if not second:
        raise ValueError(f"it takes at least {2 * trainer.period} steps; got {steps}")
    losses, samples, objects = np.zeros(steps), [], []
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "UpdateScales runs on", dispatch.FallbackWarning)
        for part in range(steps - second), range(steps - second, steps):
            for number in part:
                losses[number] = trainer.step(number)
            before = measure(trainer)
            samples.append("\n".join(f"{size} {name}" for name, size in before.items()))
            del before  # As one string, a sample adds nothing to the next count of objects.
            sys._clear_type_cache()
            gc.collect()
            objects.append(sys.getallocatedblocks())
    middle, end = (
        {name: int(size) for size, name in (line.split(" ", 1) for line in text.splitlines())}
        | {"Python objects": count}
        for text, count in zip(samples, objects, strict=True)
    )
    allowed = {"Python objects": OBJECTS_A_STEP * second, "resident bytes": RESIDENT_BYTES}
    return Result(losses, middle, end, allowed)


def stubbed() -> dispatch.Dispatcher:
    dispatcher: Any = dispatch.Dispatcher("cuda", "sm90")
    if not dispatcher.interpreted:
        raise ValueError("launches are stubbed only where there is no GPU; run them instead")
    dispatcher.backend.runtime.bind = lambda step, device: lambda *_: None
    return dispatcher  # type: ignore[no-any-return]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    _frameworks.add_option(parser, "each one that is installed")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--stubbed", action="store_true", help="launch nothing")
    options, failed = parser.parse_args(), False
    for framework in _frameworks.choose(options.framework):
        with dispatch.using(stubbed() if options.stubbed else dispatch.current()):
            result = soak(TRAINERS[framework](block=True), options.steps)
        print(f"{framework}, half way and after {options.steps} steps")
        for name in "device bytes", "resident bytes", "Python objects":
            print(f"  {name:16}{result.middle[name]:>14,}{result.end[name]:>14,}")
        for name, by in result.growth().items():
            print(f"  FAILED: {name} grew by {by:,}")
        diverged = not options.stubbed and not math.isfinite(result.losses.sum())
        if diverged:
            print("  FAILED: a loss was not finite")
        failed |= diverged or bool(result.growth())
    return failed


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (ValueError, ImportError) as error:
        sys.exit(f"error: {error}")
