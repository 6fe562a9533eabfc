"""Tables, progress bars, and the files that commands write."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

from tqdm import tqdm

from narrowcast._text import printable, table

__all__ = ["check_writable", "printable", "progress", "table"]

_Item = TypeVar("_Item")


def progress(items: Iterable[_Item], label: str, total: int | None = None) -> Iterable[_Item]:
    """Shows on standard error, and only on a terminal."""
    return tqdm(items, desc=label, total=total, disable=None, leave=False)


def check_writable(option: str, path: Path) -> None:
    """Refuses now what would otherwise fail after a long run."""
    fits = path.is_file() and os.access(path, os.W_OK) if path.exists() else path.parent.is_dir()
    if not (fits and os.access(path.parent, os.W_OK)):
        raise ValueError(
            f"cannot write {option} {str(path)!r}; name a file in a folder that you can write to"
        )
