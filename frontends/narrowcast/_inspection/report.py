"""What one inspected step found, and its forms."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from narrowcast._inspection.session import Call
from narrowcast._text import printable, table
from narrowcast_core.checks import check_integer
from narrowcast_core.formats import ELEMENTS
from narrowcast_core.inspection.measures import Tally
from narrowcast_core.inspection.probes import OPERANDS, RESULTS, Label


class Row(NamedTuple):
    """One tensor of one product. What only rounding has is None if it was not rounded here."""

    layer: str
    product: str
    tensor: str
    format: str
    amax: float
    scale: float | None
    underflow: float | None
    saturation: float | None
    error: float | None
    nonfinite: int
    harm: float


_FIGURES = Row._fields[len(Label._fields) :]


def _row(label: Label, tally: Tally) -> Row:
    scale = underflow = saturation = error = None
    if tally.rounded:
        underflow, saturation = tally.underflowed / tally.rounded, tally.saturated / tally.rounded
        scale, error = tally.scale, math.sqrt(tally.noise / tally.signal) if tally.signal else 1.0
    harm = 1.0 if tally.nonfinite else max(underflow or 0.0, saturation or 0.0, error or 0.0)
    return Row(*label, tally.amax, scale, underflow, saturation, error, int(tally.nonfinite), harm)


class Fault(NamedTuple):
    """Where an inf or NaN first showed. Unless the layer `produced` it, it came from outside."""

    step: int
    layer: str
    product: str
    tensor: str
    produced: bool

    def __str__(self) -> str:
        verb = "produced" if self.produced else "was the first to be given"
        verb = "holds" if self.tensor == "weight" else verb
        where = f"in the {self.tensor} of its {self.product}"
        return f"step {self.step}: {self.layer!r} {verb} an inf or NaN, {where}"


_CAUSES = OPERANDS[0], OPERANDS[2], OPERANDS[1], *RESULTS.values()
"""Each may have spoilt those after it."""


def _fault(step: int, tallies: dict[Label, Tally]) -> Fault | None:
    """Of one call."""
    bad = [label for label, tally in tallies.items() if tally.nonfinite]
    if not bad:
        return None
    first = min(bad, key=lambda label: (_CAUSES.index(label.tensor), label.product != "fprop"))
    return Fault(step, *first[:3], produced=first.tensor not in _CAUSES[:2])


def summarize(step: int, calls: Iterable[Call]) -> str:
    """One rank's findings, as JSON."""
    totals: dict[Label, Tally] = {}
    faults = []
    for position, call in enumerate(calls):
        tallies = {label: Tally() for label in call.labels}
        for label, measures in zip(*call, strict=True):
            for each in measures:
                tallies[label] = tallies[label].merged(Tally.read(each))
            totals[label] = totals.get(label, Tally()).merged(tallies[label])
        if fault := _fault(step, tallies):
            backward = all(label.product != "fprop" for label in call.labels)
            faults.append([backward, not fault.produced, position, fault])
    return json.dumps([list(totals.items()), min(faults, default=None)])


@dataclass(frozen=True, repr=False)
class Report:
    """One step, on all ranks.

    Attributes:
        rows: the most harmed first.
        layers: their names, in the order in which they ran.
    """

    step: int
    rows: tuple[Row, ...]
    layers: tuple[str, ...]
    fault: Fault | None

    @staticmethod
    def _of(step: int, summaries: Iterable[str]) -> "Report":
        totals: dict[Label, Tally] = {}
        faults = []
        for items, fault in map(json.loads, summaries):
            faults += [fault] if fault else []
            for fields, tally in items:
                label = Label(*fields)
                totals[label] = totals.get(label, Tally()).merged(Tally(*tally))
        rows = [_row(label, tally) for label, tally in totals.items()]
        layers = tuple(dict.fromkeys(row.layer for row in rows))
        rows.sort(key=lambda row: (not row.nonfinite, -row.harm, row.format not in ELEMENTS))
        return Report(step, tuple(rows), layers, Fault(*min(faults)[-1]) if faults else None)

    def table(self, limit: int | None = 20) -> str:
        """The `limit` most harmed tensors; with None, all."""
        if limit is not None:
            check_integer("limit", limit, 0, 2**63)
        lines = [Row._fields, *(_cells(row) for row in self.rows[:limit])]
        left = len(self.rows[limit:]) if limit is not None else 0
        parts = str(self.fault or f"step {self.step}"), table(lines)
        return "\n".join([*parts, *[f"and {left} more"] * bool(left)])

    __str__ = table

    def __repr__(self) -> str:
        return f"Report(step={self.step}, {len(self.rows)} rows, fault={self.fault!r})"

    def json_lines(self) -> str:
        """An object for each row, with the step, and whether the row is the step's `fault`."""
        faulty = self.fault and self.fault[1:4]
        records = ({"step": self.step, **r._asdict(), "fault": r[:3] == faulty} for r in self.rows)
        return "".join(json.dumps(record, allow_nan=False) + "\n" for record in records)

    def write_scalars(self, writer: Any) -> None:
        """To a TensorBoard writer, under tags such as "fc1/fprop.input/amax"."""
        write = scalar_method(writer)
        for row in self.rows:
            for figure in _FIGURES:
                if (value := getattr(row, figure)) is not None:
                    tag = f"{shown(row.layer)}/{row.product}.{row.tensor}/{figure}"
                    write(tag, value, self.step)


def scalar_method(writer: Any) -> Any:
    method = getattr(writer, "add_scalar", None) or getattr(writer, "scalar", None)
    if not callable(method):
        raise TypeError(
            f"writer must have add_scalar or scalar, as a SummaryWriter does; got {writer!r}"
        )
    return method


def shown(layer: str) -> str:
    return printable(layer) or "(unnamed)"


def _cells(row: Row) -> list[str]:
    def cell(value: float | None, form: str) -> str:
        return "-" if value is None else format(value, form)

    forms = ".3g", ".3g", ".2%", ".2%", ".2%", "d", ".2%"
    return [shown(row.layer), *row[1:4], *map(cell, row[4:], forms)]
