"""The two loss curves, as a picture."""

from pathlib import Path
from typing import Any

from narrowcast._extras import require
from narrowcast.cli._output import check_writable

_KINDS = ".png", ".svg", ".pdf", ".jpg", ".jpeg"


def check(path: Path) -> None:
    """Refuses now what would otherwise fail after the training."""
    name = repr(str(path))
    if path.suffix.lower() not in _KINDS:
        raise ValueError(f"--plot {name} must end in one of {', '.join(_KINDS)}")
    check_writable("--plot", path)
    require("plot", "matplotlib")


def save(report: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for label, key in (report["baseline"], "baseline_losses"), (report["recipe"], "losses"):
        axes.plot(range(1, len(report[key]) + 1), report[key], label=label, linewidth=1.2)
    axes.set(
        xlabel="step",
        ylabel="training loss (nats a byte)",
        title=f"narrowcast demo, {report['framework']}",
    )
    axes.legend()
    figure.savefig(path, dpi=150)
