"""Inspecting every Nth step of a run."""

import collections
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from narrowcast._inspection import plot
from narrowcast._inspection.report import Fault, Report, scalar_method, summarize
from narrowcast._inspection.session import Call, Session
from narrowcast_core.checks import check_integer, check_size


class BaseInspector(Session):
    """Put it around each training step, forward and backward. It inspects every Nth.

    Args:
        every: steps 0, N, 2N and so on are inspected. The others cost nothing.
        log: a file to which the first rank appends each report, as JSON Lines.
        writer: a TensorBoard writer, which gets each report's scalars.
        keep: how many of the latest reports are held.

    Attributes:
        step: the number of the next step. Set it when a run resumes.
        reports: the latest, oldest first.
        fault: the first inf or NaN that was seen, or None.
    """

    def __init__(
        self,
        *,
        every: int = 1,
        log: str | os.PathLike[str] | None = None,
        writer: Any = None,
        keep: int = 100,
    ) -> None:
        self._every = check_integer("every", every, 1, 2**63)
        keep = check_size("keep", keep)
        if writer is not None:
            scalar_method(writer)
        self._log, self._writer = None if log is None else Path(log).absolute(), writer
        self.step = 0
        self.reports: collections.deque[Report] = collections.deque(maxlen=keep)
        self.fault: Fault | None = None
        self._append("")  # A file that cannot be written fails now.

    @property
    def report(self) -> Report:
        """The latest."""
        if not self.reports:
            raise RuntimeError("no step has been inspected yet; a report is made as one ends")
        return self.reports[-1]

    def plot(self, path: str | os.PathLike[str], layers: int = 8) -> None:
        """Draws the latest harm of each layer and, for the worst `layers`, its course."""
        check_size("layers", layers)
        plot.save([*self.reports] or [self.report], Path(path), layers)

    def _append(self, text: str) -> None:
        if self._log and self._is_first_rank():
            with self._log.open("a", encoding="utf-8") as file:
                file.write(text)

    def _begin(self) -> tuple[()] | None:
        self._running, self.step = self.step, self.step + 1
        return None if self._running % self._every else ()

    def _end(self, calls: Iterable[Call], failed: bool) -> None:
        own = summarize(self._running, calls)
        report = Report._of(self._running, [own] if failed else self._gather(own))
        self.reports.append(report)
        self.fault = self.fault or report.fault
        if self._log:
            self._append(report.json_lines())
        if self._writer is not None:
            report.write_scalars(self._writer)
