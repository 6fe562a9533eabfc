"""Tables and progress bars."""

from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

from narrowcast._text import printable, table

__all__ = ["printable", "progress", "table"]

_Item = TypeVar("_Item")


def progress(items: Iterable[_Item], label: str, total: int | None = None) -> Iterable[_Item]:
    """Shows on standard error, and only on a terminal."""
    return tqdm(items, desc=label, total=total, disable=None, leave=False)
