"""Run every op on this machine's GPU, and compare it with the reference."""

import argparse
import time
import warnings
from typing import Any

from narrowcast.cli import _frameworks, info
from narrowcast.cli._output import progress, table
from narrowcast.cli.check.cases import Suite
from narrowcast.cli.check.comparing import Case
from narrowcast_backends import dispatch

SHAPES = (256, 512, 384), (203, 170, 48), (2050, 1168, 1001)
"""Aligned; ragged; and many tiles, with an output width that the vendors' libraries refuse."""
INTERPRETED_SHAPES = (32, 128, 32), (131, 150, 48), (5, 24, 9)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _frameworks.add_option(parser, "each one that is installed")


def fault_of(case: Case) -> str | None:
    """A case that raises, or falls back to the reference, has failed."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", dispatch.FallbackWarning)
        try:
            return case.run()
        except Exception as error:
            return " ".join(f"{type(error).__name__}: {error}".split())[:400]


def _runs(framework: str) -> list[dict[str, Any]]:
    dispatcher, device = dispatch.current(), _frameworks.device(framework)
    run: dict[str, Any] = {
        "framework": framework,
        "path": "-",
        "passed": 0,
        "failures": {},
        "seconds": 0,
    }
    if not dispatcher.serves(device):
        if device.kind != "gpu" and not dispatcher.drivers:
            return [run]
        why = (
            dispatcher.obstacle(device)
            if device.kind == "gpu"
            else f"this build of {framework} sees no GPU"
        )
        # A second framework that was installed for the CPU only is no fault of the GPU's.
        return [
            run | ({"failures": {"backend": why}} if device.kind == "gpu" else {"skipped": why})
        ]
    shapes = INTERPRETED_SHAPES if dispatcher.interpreted else SHAPES
    cases = list(
        Suite(_frameworks.load("check", framework), dispatcher.capabilities(device).arch, shapes)
    )
    runs = []
    for path, chosen in ("tuned", dispatcher), ("portable", dispatcher.portable()):
        start = time.perf_counter()
        todo = [case for case in cases if chosen.tuned or case.portable]
        with dispatch.using(chosen):
            faults = {case.name: fault_of(case) for case in progress(todo, f"{framework}, {path}")}
        failures = {name: fault for name, fault in faults.items() if fault}
        seconds = round(time.perf_counter() - start)
        runs.append(
            run
            | {
                "path": path,
                "passed": len(todo) - len(failures),
                "failures": failures,
                "seconds": seconds,
            }
        )
    return runs


def run(options: argparse.Namespace) -> dict[str, Any]:
    runs = [
        entry for framework in _frameworks.choose(options.framework) for entry in _runs(framework)
    ]
    report = info.machine() | {"runs": runs}
    unreached = bool(report["devices"]) and not any(entry["passed"] for entry in runs)
    return report | {"ok": not unreached and not any(entry["failures"] for entry in runs)}


def render(report: dict[str, Any]) -> str:
    runs = report["runs"]
    if report["ok"] and not any(entry["passed"] for entry in runs):
        return (
            f"{info.describe(report)}\n\nNo GPU was found, so nothing was checked. "
            "To check a backend in Triton's interpreter, set NARROWCAST_BACKEND "
            "and NARROWCAST_ARCH."
        )
    rows = [
        (
            e["framework"],
            e["path"],
            str(e["passed"]),
            str(len(e["failures"])),
            str(e["seconds"]),
            e.get("skipped", ""),
        )
        for e in runs
    ]
    failures = [
        f"FAILED {e['framework']}, {e['path']}: {name}: {fault}\n"
        for e in runs
        for name, fault in e["failures"].items()
    ]
    summary = table([("framework", "path", "passed", "failed", "seconds", ""), *rows])
    verdict = (
        "Every op matches the reference."
        if report["ok"]
        else "The check failed. Please paste this report into a bug."
    )
    return f"{info.describe(report)}\n\n{summary}\n\n{''.join(failures)}{verdict}"
