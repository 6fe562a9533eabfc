"""Time quantized layers beside high precision, and beside torchao and Flax's FP8."""

import argparse
from typing import Any

from narrowcast.cli import _frameworks, info
from narrowcast.cli._output import progress, table
from narrowcast.cli.bench import workload
from narrowcast_backends import dispatch
from narrowcast_core.recipes import RECIPES

_COLUMNS = {
    "microseconds": ("microseconds", ",.0f"),
    "speedup": ("speed-up", ".2f"),
    "terabytes_per_second": ("TB/s", ".2f"),
    "mebibytes_held": ("MiB held", ".1f"),
    "mebibytes_after_forward": ("MiB after forward", ",.0f"),
    "mebibytes_at_peak": ("MiB at peak", ",.0f"),
    "first_call_seconds": ("first call, s", ".2f"),
    "error": ("", ""),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _frameworks.add_option(parser, "each one that is installed")
    parser.add_argument(
        "--portable", action="store_true", help="use the framework's product, as ROCm does"
    )
    for option, choices in ("--workload", workload.KINDS), ("--recipe", list(RECIPES)):
        parser.add_argument(
            option, nargs="+", choices=choices, default=choices, help="default: all"
        )


def _measure(framework: str, options: argparse.Namespace) -> list[dict[str, Any]]:
    dispatcher, device = dispatch.current(), _frameworks.device(framework)
    here, on_gpu = dispatcher.capabilities(device), device.kind == "gpu"
    sizes = workload.ON_GPU if on_gpu else workload.ON_CPU
    workloads = _frameworks.load("bench", framework).workloads(
        options.workload,
        workload.INTERPRETED if dispatcher.interpreted else sizes,
        "bfloat16" if on_gpu else "float32",
        {name: RECIPES[name] for name in options.recipe},
    )
    native = {name: on_gpu and here.supports(recipe).native for name, recipe in RECIPES.items()}
    native["fp8_dpa"] = native["current"]
    return [
        {
            "framework": framework,
            "workload": each.name,
            "variant": name,
            "native": native.get(name),
            **result,
        }
        for each in progress(workloads, framework)
        for name, result in workload.race(each).items()
    ]


def run(options: argparse.Namespace) -> dict[str, Any]:
    frameworks = _frameworks.choose(options.framework)
    with dispatch.using(dispatch.current().portable() if options.portable else dispatch.current()):
        results = [result for framework in frameworks for result in _measure(framework, options)]
    return info.machine() | {"portable": options.portable, "results": results}


def render(report: dict[str, Any]) -> str:
    groups: dict[str, list[dict[str, Any]]] = {}
    for result in report["results"]:
        groups.setdefault(f"{result['framework']}: {result['workload']}", []).append(result)
    tables = []
    for title, results in groups.items():
        keys = [key for key in _COLUMNS if any(key in result for result in results)]
        rows = [
            [
                result["variant"] + " (emulated)" * (result["native"] is False),
                *(format(result[key], _COLUMNS[key][1]) if key in result else "" for key in keys),
            ]
            for result in results
        ]
        tables.append(table([[title, *(_COLUMNS[key][0] for key in keys)], *rows]))
    nothing = (
        "Nothing was timed: JAX runs only linear, mlp and attention; graph and quantize need a GPU."
    )
    return "\n\n".join([info.describe(report), *(tables or [nothing])])
