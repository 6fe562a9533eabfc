"""Time quantized layers beside high precision, and beside torchao and Flax's FP8."""

import argparse
import functools
import importlib
import itertools
import os
import platform
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from narrowcast._extras import require
from narrowcast.cli import _frameworks, info
from narrowcast.cli._output import check_writable, progress
from narrowcast.cli.bench import chart, report, workload
from narrowcast.cli.bench.report import Result, render
from narrowcast.cli.bench.workload import Workload, noting_failure
from narrowcast.cli.demo import plot
from narrowcast_backends import dispatch
from narrowcast_core.recipes import RECIPES

__all__ = ["add_arguments", "render", "run"]

_FOR_TIMING = "framework", "workload", "recipe", "portable", "profile", "save"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _frameworks.add_option(parser, "each one that is installed")
    for option, choices in ("--workload", workload.KINDS), ("--recipe", list(RECIPES)):
        parser.add_argument(option, nargs="+", choices=choices, help="default: all")
    for option, meaning in (
        ("--portable", "use the framework's product, as ROCm does"),
        ("--profile", "list the kernels of each of narrowcast's variants, by time"),
    ):
        parser.add_argument(option, action="store_true", help=meaning)
    for option, meaning in (
        ("--plot", "draw the speed-ups to a PNG, SVG or PDF"),
        ("--save", "write the JSON report after each workload, in case the run is cut short"),
        ("--load", "time nothing, and show or draw a saved JSON report"),
    ):
        parser.add_argument(option, type=Path, metavar="FILE", help=meaning)


def _on_gpu(framework: str) -> bool:
    return _frameworks.device(framework).kind == "gpu"


def _hardware(framework: str) -> str:
    device, dispatcher = _frameworks.device(framework), dispatch.current()
    if device.kind == "gpu":
        gpus = (gpu for driver in dispatcher.drivers.values() for gpu in driver.gpus)
        return next((gpu.name for gpu in gpus if gpu.arch == device.arch), device.arch)
    path = Path("/proc/cpuinfo")
    named = re.search(r"^model name\s*: (.+)", path.read_text() if path.exists() else "", re.M)
    name = named[1] if named else platform.machine()
    return f"a CPU ({name})" + ", in Triton's interpreter" * dispatcher.interpreted


def _race(framework: str, each: Workload) -> list[Result]:
    here, on_gpu = (
        dispatch.current().capabilities(_frameworks.device(framework)),
        _on_gpu(framework),
    )
    native = {name: on_gpu and here.supports(recipe).native for name, recipe in RECIPES.items()}
    native["fp8_dpa"] = native["current"]
    if each.name.startswith("quantize"):  # It has no product to emulate.
        native.clear()
    return [
        {"framework": framework, "workload": each.name, "variant": name}
        | {"ours": name in each.ours, "native": native.get(name), **result}
        for name, result in workload.race(each).items()
    ]


def _profiler() -> Any:
    require("torch", "torch")
    return importlib.import_module("narrowcast.cli.bench.profile")


def _profile(results: list[Result], framework: str, each: Workload) -> list[Result]:
    """Adds to the results that there are, and so has no new ones."""
    for result in report.grouped(results).get((framework, each.name), ()):
        if result["ours"] and "error" not in result:
            with noting_failure(result):
                result["kernels"] = _profiler().kernels(each, result["variant"], _on_gpu(framework))
    return []


def _visit(
    framework: str, options: argparse.Namespace, measure: Callable[[str, Workload], list[Result]]
) -> Iterator[list[Result]]:
    """The results of each chosen workload, as it ends."""
    half, on_gpu = _frameworks.load("bench", framework), _on_gpu(framework)
    sizes = workload.ON_GPU if on_gpu else workload.ON_CPU
    given = (
        workload.INTERPRETED if dispatch.current().interpreted else sizes,
        "bfloat16" if on_gpu else "float32",
        {name: RECIPES[name] for name in options.recipe or RECIPES},
    )
    chosen = [kind for kind in workload.KINDS if kind in (options.workload or workload.KINDS)]
    for kind in progress(chosen, framework):
        failure: Result = {}
        with noting_failure(failure):
            try:
                made = half.workloads([kind], *given)
                yield from map(functools.partial(measure, framework), made)
            finally:
                half.release()
        if failure:
            names = {"framework": framework, "workload": kind, "variant": "all"}
            yield [names | {"ours": False, "native": None} | failure]


def _measure(options: argparse.Namespace) -> dict[str, Any]:
    frameworks = _frameworks.choose(options.framework)
    if len(frameworks) > 1:  # Whatever the shell says: PyTorch needs most of the GPU's memory.
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    profiled = [x for x in frameworks if options.profile and _profiler().can_see(x, _on_gpu(x))]
    if options.profile and not profiled:
        raise ValueError("--profile sees JAX's kernels only on a GPU that PyTorch sees too")
    if options.save:
        check_writable("--save", options.save)
    results: list[Result] = []
    hardware = " and ".join(dict.fromkeys(map(_hardware, frameworks)))

    def so_far() -> dict[str, Any]:
        report.compare_frameworks(results)
        whole = info.machine() | {"hardware": hardware, "portable": options.portable}
        whole |= {"ok": not any(result.get("failed") for result in results), "results": results}
        if options.save and results:  # Until then, the file may hold an earlier run.
            report.save(whole, options.save)
        return whole

    whole = so_far()
    # PyTorch goes first, since JAX keeps the memory that it has used. The profiles come last, since
    # a profiler leaves every later launch slower.
    for found in itertools.chain(
        *(_visit(name, options, _race) for name in frameworks),
        *(_visit(name, options, functools.partial(_profile, results)) for name in profiled),
    ):
        results += found
        whole = so_far()
    return whole


def run(options: argparse.Namespace) -> dict[str, Any]:
    if options.plot:
        plot.check(options.plot)
    if options.load:
        if given := [f"--{name}" for name in _FOR_TIMING if getattr(options, name)]:
            raise ValueError(f"--load times nothing, so it takes no {' or '.join(given)}")
        whole = report.load(options.load)
    else:
        current = dispatch.current()
        with dispatch.using(current.portable() if options.portable else current):
            whole = _measure(options)
    if options.plot:
        chart.save(whole, options.plot)
    return whole
