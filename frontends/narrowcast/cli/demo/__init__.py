"""Train a small language model twice, in high precision and under a recipe, and compare."""

import argparse
import functools
import math
import statistics
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from narrowcast.cli import _frameworks
from narrowcast.cli._output import progress, table
from narrowcast.cli.demo import plot, task, text
from narrowcast_backends import dispatch
from narrowcast_core.checks import check_integer
from narrowcast_core.recipes import RECIPES

MAX_STEPS = 1_000_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _frameworks.add_option(parser, "the one installed, and torch if both are")
    parser.add_argument("--recipe", choices=RECIPES, help="by default, this device's default")
    parser.add_argument(
        "--text", type=Path, metavar="FILE", help="by default, Python's language reference"
    )
    parser.add_argument("--steps", type=int, metavar="N", help="by default, what suits the device")
    parser.add_argument("--emulate", action="store_true", help="allow a recipe that this GPU lacks")
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="draw the losses to a PNG, SVG or PDF"
    )


def _follow(
    trainer: task.Trainer, data: bytes, label: str, size: task.Size
) -> tuple[list[float | None], float]:
    """The losses, and tokens a second. The median step leaves out the time spent compiling."""
    seen: list[float | None] = []
    times, start = [], time.perf_counter()
    for step, batch in enumerate(progress(size.batches(data), label, size.steps)):
        loss = trainer.step(batch, step)
        seen.append(loss if math.isfinite(loss) else None)  # JSON has no NaN.
        times.append(time.perf_counter() - start)
        start = time.perf_counter()
    return seen, size.batch * size.context / statistics.median(times[1:] or times)


def _final(losses: list[float | None]) -> float | None:
    """The mean over the last tenth of the steps."""
    last = losses[-max(len(losses) // 10, 1) :]
    return None if None in last else statistics.fmean(loss for loss in last if loss is not None)


def run(options: argparse.Namespace) -> dict[str, Any]:
    if options.steps is not None:
        check_integer("--steps", options.steps, 1, MAX_STEPS)
    if options.plot is not None:
        plot.check(options.plot)
    data = text.builtin() if options.text is None else text.read(options.text)
    dispatcher, framework = dispatch.current(), _frameworks.choose(options.framework)[0]
    device = _frameworks.device(framework)
    here, on_gpu = dispatcher.capabilities(device), device.kind == "gpu"
    size = task.ON_GPU if on_gpu else task.INTERPRETED if dispatcher.interpreted else task.ON_CPU
    size = replace(size, steps=options.steps or size.steps)
    if len(data) <= size.context:
        raise ValueError(
            f"--text {str(options.text)!r} has {len(data)} bytes; give more than {size.context}"
        )
    name = options.recipe or next(
        n for n, recipe in RECIPES.items() if recipe == here.default_recipe()
    )
    emulate = options.emulate or options.recipe is None  # With no choice made, any machine will do.
    here.resolve(RECIPES[name], emulate)

    native, reason = here.supports(RECIPES[name])
    if native and not (on_gpu and dispatcher.serves(device)):
        native, reason = False, f"NARROWCAST_ARCH names {here.arch}, but no such GPU ran it"
    baseline = "bfloat16" if on_gpu and here.supports_bf16() else "float32"
    trainer = functools.partial(_frameworks.load("demo", framework).Trainer, size, 0, baseline)
    baseline_losses, baseline_speed = _follow(trainer(None, emulate), data, baseline, size)
    losses, speed = _follow(trainer(RECIPES[name], emulate), data, name, size)
    final, baseline_final = _final(losses), _final(baseline_losses)
    report = {
        "framework": framework,
        "backend": dispatcher.name if dispatcher.serves(device) else "reference",
        "arch": here.arch,
        "recipe": name,
        "native": native,
        "reason": reason,
        "baseline": baseline,
        "model": vars(size),
        "loss": final,
        "baseline_loss": baseline_final,
        "gap": None if final is None or not baseline_final else final / baseline_final - 1,
        "tokens_per_second": speed,
        "baseline_tokens_per_second": baseline_speed,
        "losses": losses,
        "baseline_losses": baseline_losses,
    }
    if options.plot is not None:
        plot.save(report, options.plot)
    return report


def render(report: dict[str, Any]) -> str:
    def row(label: str, prefix: str) -> tuple[str, ...]:
        losses = report[f"{prefix}losses"][0], report[f"{prefix}loss"]
        shown = ("not finite" if loss is None else f"{loss:.4f}" for loss in losses)
        return label, *shown, f"{report[f'{prefix}tokens_per_second']:,.0f}"

    model, recipe = report["model"], report["recipe"]
    speed = report["tokens_per_second"] / report["baseline_tokens_per_second"]
    gap = "unknown" if report["gap"] is None else f"{report['gap']:+.2%}"
    rows = (
        ("", "first loss", "final loss", "tokens/s"),
        row(report["baseline"], "baseline_"),
        row(recipe, ""),
    )
    return (
        f"A {model['layers']}-layer transformer of width {model['width']}, {model['steps']} steps, "
        f"in {report['framework']} on {report['arch']} ({report['backend']} backend)\n\n"
        f"{table(rows)}\n\n"
        f"Loss gap {gap}, at {speed:.2f} times the speed.\n"
        + (
            f"{recipe} ran natively."
            if report["native"]
            else f"{recipe} was emulated: {report['reason']}."
        )
    )
