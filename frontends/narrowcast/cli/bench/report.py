"""The results: compared between frameworks, in words, and in a file."""

import json
import os
from pathlib import Path
from typing import Any

from narrowcast.cli import info
from narrowcast.cli._output import printable, table

Result = dict[str, Any]

_COLUMNS = {
    "microseconds": ("microseconds", ",.0f"),
    "speedup": ("speed-up", ".2f"),
    "time_over_torch": ("time over PyTorch's", ".2f"),
    "tokens_per_second": ("tokens/s", ",.0f"),
    "terabytes_per_second": ("TB/s", ".2f"),
    "mebibytes_held": ("MiB held", ".1f"),
    "mebibytes_after_forward": ("MiB after forward", ",.0f"),
    "mebibytes_at_peak": ("MiB at peak", ",.0f"),
    "share_of_peak": ("share of peak", ".2f"),
    "first_call_seconds": ("first call, s", ".2f"),
    "error": ("", ""),
}
_NOTHING = (
    "Nothing was timed: JAX runs only linear, mlp, block and attention, and graph needs a GPU."
)
_KERNELS, _CALLS, _NAME = 12, 6, 60
"""How many of each, and how much of a name, a profile's table shows. The JSON has all."""
_LARGEST = 64 << 20


def compare_frameworks(results: list[Result]) -> None:
    """Gives each of JAX's results its time over PyTorch's, if that ran the same."""
    timed = {
        (result["framework"], result["workload"], result["variant"]): result
        for result in results
        if "microseconds" in result
    }
    for (framework, name, variant), result in timed.items():
        if framework == "jax" and (other := timed.get(("torch", name, variant))):
            result["time_over_torch"] = result["microseconds"] / other["microseconds"]


def grouped(results: list[Result]) -> dict[tuple[str, str], list[Result]]:
    """By framework and workload."""
    groups: dict[tuple[str, str], list[Result]] = {}
    for result in results:
        groups.setdefault((result["framework"], result["workload"]), []).append(result)
    return groups


def _label(result: Result) -> str:
    return f"{result['variant']}{' (emulated)' * (result['native'] is False)}"


def _times(title: str, results: list[Result]) -> str:
    keys = [key for key in _COLUMNS if any(key in result for result in results)]
    rows = [
        [
            _label(each),
            *(format(each[key], _COLUMNS[key][1]) if key in each else "" for key in keys),
        ]
        for each in results
    ]
    return table([[title, *(_COLUMNS[key][0] for key in keys)], *rows])


def _profile(result: Result) -> str:
    def row(name: str, times: list[float], each: bool = False) -> list[str]:
        first = [f"{time:.0f}" for time in times[:_CALLS]] + ["..."] * (len(times) > _CALLS)
        return [f"  {name[:_NAME]}", str(len(times)), f"{sum(times):,.0f}", " ".join(first * each)]

    kernels = result["kernels"]
    rows = [row(kernel["name"], kernel["microseconds"], True) for kernel in kernels[:_KERNELS]]
    total = row("in all", [time for kernel in kernels for time in kernel["microseconds"]])
    head = [f"profile of {_label(result)}", "calls", "microseconds", "each, in order"]
    return table([head, *rows, total])


def render(report: dict[str, Any]) -> str:
    parts = []
    for names, results in grouped(report["results"]).items():
        parts.append(_times(": ".join(names), results))
        parts += [_profile(result) for result in results if "kernels" in result]
    failures = [
        f"FAILED {result['framework']}, {result['workload']}: {result['variant']}"
        for result in report["results"]
        if result.get("failed")
    ]
    parts = [info.describe(report), *(parts or [_NOTHING]), "\n".join(failures)]
    return "\n".join(map(printable, "\n\n".join(parts).rstrip().split("\n")))


def save(report: dict[str, Any], path: Path) -> None:
    """Whole or not at all, since a run may be cut short."""
    target = path.resolve()
    partial = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        partial.write_text(json.dumps(report, indent=2) + "\n")
        partial.replace(target)
    except OSError as error:
        raise ValueError(f"cannot write --save {str(path)!r}: {error.strerror}") from None


def load(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            report: dict[str, Any] = json.loads(file.read(_LARGEST))
        json.dumps(report, allow_nan=False)
        render(report)
        if not isinstance(report["hardware"], str):
            raise TypeError("hardware is not text")
    except OSError as error:
        raise ValueError(f"cannot read --load {str(path)!r}: {error.strerror}") from None
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise ValueError(
            f"--load {str(path)!r} is not a report from bench's --json or --save: "
            f"{type(error).__name__}: {error}"
        ) from None
    return report
