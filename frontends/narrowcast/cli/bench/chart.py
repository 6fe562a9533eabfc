"""The speed-ups, as a picture: a panel for each workload, and a bar for each variant."""

import itertools
import re
import textwrap
from pathlib import Path
from typing import Any

from narrowcast.cli._output import printable
from narrowcast.cli.bench.report import Result, grouped

_ACROSS = 4
_FRAMEWORKS = {"torch": "PyTorch", "jax": "JAX"}
_COLORS = {
    "baseline and peers": "#9a9a9a",
    "narrowcast": "#1f6fb4",
    "narrowcast, emulated": "#8fbce0",
}
_ONLY_TEXT: Any = {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none"}


def _kind(result: Result) -> str:
    if not result.get("ours"):
        return "baseline and peers"
    return "narrowcast, emulated" if result["native"] is False else "narrowcast"


def _title(result: Result) -> str:
    """The sizes get a line of their own."""
    name = f"{_FRAMEWORKS.get(result['framework'], result['framework'])}: {result['workload']}"
    lines = re.split(r",? (?=\d+ x )", printable(name), maxsplit=1)
    return "\n".join(textwrap.fill(line, 34) for line in lines)


def _panel(axes: Any, results: list[Result], slots: int, longest: float) -> None:
    places, lengths = range(len(results)), [result.get("speedup", 0) for result in results]
    bars = axes.barh(places, lengths, 0.75, color=[_COLORS[_kind(each)] for each in results])
    labels = [f"{length:.2f}" if length else "no result" for length in lengths]
    backing = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}
    axes.bar_label(bars, labels, padding=3, fontsize=9, bbox=backing)
    axes.axvline(1, color="#444444", linewidth=0.8, linestyle=":")
    axes.set_yticks(places, [printable(str(result["variant"])) for result in results])
    axes.set(xlim=(0, 1.2 * longest), ylim=(slots - 0.5, -0.6))
    axes.tick_params(labelsize=9)
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(_title(results[0]), fontsize=10, loc="left")


def save(report: dict[str, Any], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    if not (panels := grouped(report["results"]).values()):
        raise ValueError(f"nothing was timed, so there is nothing to draw in {str(path)!r}")
    rows = []
    for _, same in itertools.groupby(panels, lambda results: results[0]["framework"]):
        while row := list(itertools.islice(same, _ACROSS)):
            rows.append(row)
    shown = report["results"]
    longest = max(1, *(result.get("speedup", 0) for result in shown))
    across, slots = max(map(len, rows)), [max(map(len, row)) for row in rows]
    width = 2.5 + 0.07 * max(len(str(result["variant"])) for result in shown)
    size = max(6.5, across * width), 0.8 + len(rows) + 0.22 * sum(slots)
    with rc_context(_ONLY_TEXT):
        figure = Figure(figsize=size, layout="constrained")
        grid = figure.add_gridspec(len(rows), across, height_ratios=slots, hspace=0.1)
        for i, row in enumerate(rows):
            for j, results in enumerate(row):
                _panel(figure.add_subplot(grid[i, j]), results, slots[i], longest)
        kinds = set(map(_kind, shown))
        keys = [Patch(color=color, label=kind) for kind, color in _COLORS.items() if kind in kinds]
        figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
        figure.suptitle(f"Speed-up over the baseline on {printable(report['hardware'])}")
        figure.savefig(path, dpi=120)
