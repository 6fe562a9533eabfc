"""Trains one model on real text in bfloat16 and under each recipe, and compares held-out losses.

A seed fixes the first weights and the batches, in both frameworks. Each finished run is added to
`--results`, and one that is already there is not run again.
"""

import argparse
import hashlib
import itertools
import json
import math
import statistics
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from narrowcast.cli import _frameworks
from narrowcast.cli._output import progress
from narrowcast.cli.demo import plot, text
from narrowcast.cli.demo.task import Size
from narrowcast.recipe import Rule, Rules
from narrowcast_backends import dispatch
from narrowcast_core.checks import check_integer
from narrowcast_core.plan import PRODUCTS
from narrowcast_core.recipes import RECIPES

BASELINE = "bfloat16"
ON_CPU = Size(width=128, layers=2, heads=4, context=64, batch=16, steps=1000, learning_rate=3e-3)
ON_GPU = Size(width=1024, layers=8, heads=8, context=512, batch=32, steps=5000, learning_rate=6e-4)
POINTS, HELD_OUT_BATCHES = 8, 32
LIMITS = {"mxfp4": None, "nvfp4": 0.02}
"""How far above the baseline a recipe may end."""
FP8_LIMIT = 0.005
"""Or the spread between the baseline's seeds, if that is more."""
Run = dict[str, Any]


def held_out(data: bytes, size: Size) -> Any:
    """Batches of windows, evenly spread, and no more than fit without overlapping."""
    count = min(HELD_OUT_BATCHES, (len(data) - 1) // (size.batch * size.context))
    if count < 1:
        needed = 10 * (size.batch * size.context + 1)
        raise ValueError(f"a tenth of the text is held out, so it needs {needed} bytes or more")
    starts = np.linspace(0, len(data) - size.context - 1, count * size.batch).astype(int)
    windows = np.frombuffer(data, np.uint8)[starts[:, None] + np.arange(size.context + 1)]
    return windows.astype(np.int32).reshape(count, size.batch, -1)


def train(of: dict[str, Any], size: Size, data: bytes) -> Run:
    framework, name, seed = of["framework"], of["recipe"], of["seed"]
    recipe = RECIPES.get(name)
    if recipe and "precise" in of:
        recipe = Rules(recipe, [Rule("*", None, of["precise"])])
    cut = len(data) - len(data) // 10
    unseen = held_out(data[cut:], size)
    made = _frameworks.load("demo", framework).Trainer
    trainer = made(size, seed, BASELINE, recipe, True)

    def loss(quantized: bool = True) -> float:
        return statistics.fmean(trainer.loss(batch, quantized) for batch in unseen)

    steps = sorted({math.ceil(size.steps * (i + 1) / POINTS) for i in range(POINTS)})
    batches = progress(size.batches(data[:cut], seed), f"{framework} {name} {seed}", size.steps)
    losses = []
    for step, batch in enumerate(batches):
        trainer.step(batch, step)
        if step + 1 in steps:
            losses.append(loss())
    return {"steps": steps, "losses": losses, "unquantized": loss(False)}


def stored(path: Path) -> dict[str, Run]:
    """The runs so far, by what they were."""
    try:
        lines = path.read_text("utf-8-sig").splitlines() if path.exists() else []
        runs = [json.loads(line) for line in lines if line.strip()]
        return {json.dumps(run["of"], sort_keys=True): run for run in runs}
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"--results {str(path)!r} is not this script's: {error!r}") from error


def gather(options: argparse.Namespace) -> dict[str, dict[str, list[Run]]]:
    """By framework and recipe, a run for each seed."""
    data, done = text.read(options.text), stored(options.results)
    digest = hashlib.sha256(data).hexdigest()[:16]
    names = dict.fromkeys([BASELINE, *options.recipe])
    runs: dict[str, dict[str, list[Run]]] = {}
    for framework in _frameworks.choose(options.framework):
        device = _frameworks.device(framework)
        size = ON_GPU if device.kind == "gpu" else ON_CPU
        given = {key: getattr(options, key) for key in ("width", "layers", "steps")}
        size = replace(size, **{key: value for key, value in given.items() if value})
        passes = size.steps * size.batch * size.context / max(0.9 * len(data), 1)
        here = dispatch.current().capabilities(device)
        emulated = [name for name in options.recipe if not here.supports(RECIPES[name])]
        print(f"{framework} on {here.arch}: {size}, {passes:.1f} passes over the text")
        print(f"  emulated: {', '.join(emulated) or 'none'}")
        print(f"  products left in bfloat16: {', '.join(options.precise or ['none'])}")
        for name, seed in itertools.product(names, range(options.seeds)):
            of = {"framework": framework, "recipe": name, "seed": seed, **vars(size)}
            of["text"] = digest
            if options.precise and name != BASELINE:
                of["precise"] = [product for product in PRODUCTS if product in options.precise]
            if device.kind == "gpu":
                of |= {"arch": device.arch, "backend": dispatch.current().name}
            if (run := done.get(json.dumps(of, sort_keys=True))) is None:
                with options.results.open("ab+") as file:
                    run = {"of": of, **train(of, size, data)}
                    file.seek(max(file.tell() - 1, 0))
                    unended = file.read(1) not in (b"", b"\n")  # As an editor may leave it.
                    file.write(b"\n" * unended + json.dumps(run).encode() + b"\n")
            runs.setdefault(framework, {}).setdefault(name, []).append(run)
    return runs


def _ends(runs: Sequence[Run]) -> Any:
    return np.array([run["losses"][-1] for run in runs])


def summary(runs: dict[str, dict[str, list[Run]]]) -> tuple[str, bool]:
    """A table, and whether every recipe is within its limit."""
    head = "", "recipe", "loss", "spread", "over bfloat16", "by seed", "unquantized", "limit"
    lines, passed = [head, ("---",) * len(head)], True
    for framework, recipes in runs.items():
        base = _ends(recipes[BASELINE])
        for name, own in recipes.items():
            ends, plain = _ends(own), np.mean([run["unquantized"] for run in own])
            gap, gaps = ends.mean() / base.mean() - 1, ends / base - 1
            limit = LIMITS.get(name, max(FP8_LIMIT, np.ptp(base) / base.mean()))
            within = bool(gap <= (limit or math.inf))  # A NaN is not.
            passed &= within
            against = (
                f"{gap:+.2%}",
                f"{gaps.min():+.2%} to {gaps.max():+.2%}",
                f"{plain / base.mean() - 1:+.2%}",
                (f"{limit:.2%}" if limit else "none") + ("" if within else ", MISSED"),
            )
            figures = f"{ends.mean():.4f}", f"{np.ptp(ends) / ends.mean():.2%}"
            lines.append((framework, name, *figures, *(("",) * 4 if name == BASELINE else against)))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines), passed


def draw(runs: dict[str, dict[str, list[Run]]], path: Path) -> None:
    """Above, the losses. Below, each over the baseline's of the same seed. Bands span the seeds."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.5 * len(runs) + 1, 6), layout="constrained")
    grid = figure.subplots(2, len(runs), sharex=True, sharey="row", squeeze=False)
    for (above, below), (framework, recipes) in zip(grid.T, runs.items(), strict=True):
        base = np.array([run["losses"] for run in recipes[BASELINE]])
        for name, own in recipes.items():
            losses, steps = np.array([run["losses"] for run in own]), own[0]["steps"]
            color = "black" if name == BASELINE else f"C{list(RECIPES).index(name)}"
            for axes, values in (above, losses), (below, 100 * (losses / base - 1)):
                axes.plot(steps, values.mean(0), color=color, linewidth=1.2, label=name)
                axes.fill_between(steps, values.min(0), values.max(0), color=color, alpha=0.15)
        above.set_title(framework)
        below.set_xlabel("step")
    grid[0, 0].set_ylabel("held-out loss (nats a byte)")
    grid[1, 0].set_ylabel("% over bfloat16")
    grid[0, -1].legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--text",
        required=True,
        metavar="FILE",
        type=Path,
        help="a text file; its last tenth is held out",
    )
    parser.add_argument("--results", type=Path, default=Path("convergence.jsonl"), metavar="FILE")
    parser.add_argument("--plot", type=Path, default=Path("convergence.png"), metavar="FILE")
    _frameworks.add_option(parser, "each one that is installed")
    parser.add_argument("--recipe", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--precise", nargs="+", choices=PRODUCTS, help="leave these in bfloat16")
    parser.add_argument("--seeds", type=int, default=3, metavar="N")
    for name in "width", "layers", "steps":
        parser.add_argument(f"--{name}", type=int, metavar="N", help="default: by the device")
    options = parser.parse_args()
    try:
        for name in "seeds", "width", "layers", "steps":
            if (value := getattr(options, name)) is not None:
                check_integer(f"--{name}", value, 1, 1_000_000)
        if (options.width or 0) % ON_GPU.heads:
            raise ValueError(f"--width must be a multiple of {ON_GPU.heads}; got {options.width}")
        plot.check(options.plot)
        runs = gather(options)
    except (ValueError, OSError, ImportError) as error:
        sys.exit(f"error: {error}")
    draw(runs, options.plot)
    table, passed = summary(runs)
    print(table)
    sys.exit(0 if passed else "a recipe ended above its limit")


if __name__ == "__main__":
    main()
