"""Reports, as a picture."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from narrowcast._extras import require
from narrowcast._inspection.report import Report, shown

_LONGEST = 60


def _worst(report: Report, tensor: str | None = None) -> dict[str, float]:
    """By layer, in percent, the most harmed first."""
    found: dict[str, float] = {}
    for row in report.rows:
        if row.harm and tensor in (None, row.tensor):
            found.setdefault(row.layer, 100 * row.harm)
    return found


def _label(layer: str) -> str:
    name = shown(layer)
    return name if len(name) <= _LONGEST else "..." + name[3 - _LONGEST :]


def _by_layer(axes: Any, report: Report, worst: Sequence[str]) -> None:
    places = {layer: i for i, layer in enumerate(report.layers)}
    for tensor, marker in ("input", "o"), ("weight", "s"), ("grad_output", "^"):
        if harms := _worst(report, tensor):
            where = [places[layer] for layer in harms]
            axes.scatter(where, list(harms.values()), 12, marker=marker, label=tensor)
    harms = _worst(report)
    for rank, layer in enumerate(worst, 1):
        point = places[layer], harms[layer]
        axes.annotate(str(rank), point, (3, 3), textcoords="offset points", fontsize=8)
    axes.set(xlabel="layer, in the order of the forward pass", ylabel="harm (%)")
    axes.set_title(str(report.fault or f"step {report.step}"), fontsize=10, wrap=False)
    if axes.collections:
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=8)


def _by_step(axes: Any, reports: Sequence[Report], worst: Sequence[str]) -> None:
    steps, courses = [report.step for report in reports], list(map(_worst, reports))
    for rank, layer in enumerate(worst, 1):
        harms = [course.get(layer, float("nan")) for course in courses]
        axes.plot(steps, harms, marker=".", label=f"{rank}  {_label(layer)}")
    axes.set(xlabel="step", ylabel="harm (%)")
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    if worst:
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=8)


def save(reports: Sequence[Report], path: Path, layers: int) -> None:
    require("plot", "matplotlib")
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    worst = list(_worst(reports[-1]))[:layers]
    with rc_context({"text.parse_math": False, "text.usetex": False}):  # Names are only text.
        figure = Figure(figsize=(10, 6), layout="constrained")
        above, below = figure.subplots(2)
        _by_layer(above, reports[-1], worst)
        _by_step(below, reports, worst)
        figure.savefig(path, dpi=120, format=None if path.suffix else "png")
