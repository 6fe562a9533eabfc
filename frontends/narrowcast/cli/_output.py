"""Tables and progress bars."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from tqdm import tqdm

_Item = TypeVar("_Item")


def printable(text: str) -> str:
    """Escapes what would steer a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def progress(items: Iterable[_Item], label: str, total: int | None = None) -> Iterable[_Item]:
    """Shows on standard error, and only on a terminal."""
    return tqdm(items, desc=label, total=total, disable=None, leave=False)
