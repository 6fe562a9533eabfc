"""Tables and progress bars."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from tqdm import tqdm

_Item = TypeVar("_Item")


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def progress(items: Iterable[_Item], label: str, total: int | None = None) -> Iterable[_Item]:
    """Shows on standard error, and only on a terminal."""
    return tqdm(items, desc=label, total=total, disable=None, leave=False)
