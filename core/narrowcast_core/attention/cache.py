"""Where a KV cache keeps each sequence's tokens. It holds no arrays."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

from narrowcast_core.checks import check_integer


class CacheFullError(RuntimeError, ValueError):
    """A step does not fit in the KV cache, which is left as it was."""


class Entry(NamedTuple):
    length: int = 0
    pages: tuple[int, ...] = ()


class Ledger:
    """Lends pages to sequences. A plain cache is one whose page holds a whole sequence."""

    def __init__(self, max_sequences: int, max_length: int, pages: int, page_size: int) -> None:
        self.max_sequences, self.max_length = max_sequences, max_length
        self.pages, self.page_size = pages, page_size
        self.clear()

    def clear(self) -> None:
        self.entries: dict[Hashable, Entry] = {}
        """In the order of the last step."""
        self._free = list(reversed(range(self.pages)))

    def advance(self, step: Mapping[Hashable, int]) -> list[int]:
        """Makes room for each sequence's new tokens, and returns how many it had before.

        A sequence that `step` does not name is over, and its pages are free at once.
        """
        lengths = self._lengths_after(step)
        for name, entry in self.entries.items():
            if name not in step:
                self._free += reversed(entry.pages)
        before = [self.entries.get(name, Entry()) for name in step]
        self.entries = {}
        for name, entry, length in zip(step, before, lengths, strict=True):
            more = [self._free.pop() for _ in range(self._pages_for(length) - len(entry.pages))]
            self.entries[name] = Entry(length, (*entry.pages, *more))
        return [entry.length for entry in before]

    def table(self) -> list[list[int]]:
        """Each sequence's pages, filled up with zeros to one width of at least 1."""
        width = max([1, *(len(entry.pages) for entry in self.entries.values())])
        return [[*e.pages, *[0] * (width - len(e.pages))] for e in self.entries.values()]

    def _pages_for(self, length: int) -> int:
        return -(-length // self.page_size)

    def _lengths_after(self, step: Mapping[Hashable, int]) -> list[int]:
        """Raises for a step that cannot be taken, before anything has changed."""
        if not isinstance(step, Mapping):
            raise TypeError(f"a step must map each sequence's id to its new tokens; got {step!r}")
        if len(step) > self.max_sequences:
            raise CacheFullError(
                f"the KV cache is full: this step has {len(step)} sequences, and "
                f"max_batch_size={self.max_sequences}. Leave some out, or make a larger cache"
            )
        lengths = []
        for name, count in step.items():
            count = check_integer(f"the new tokens of sequence {name!r}", count, 0, 2**31 - 1)
            lengths.append(self.entries.get(name, Entry()).length + count)
            if lengths[-1] > self.max_length:
                raise CacheFullError(
                    f"the KV cache is full: sequence {name!r} would have {lengths[-1]} tokens, and "
                    f"max_sequence_length={self.max_length}. End it, or make a larger cache"
                )
        if (needed := sum(map(self._pages_for, lengths))) > self.pages:
            raise CacheFullError(
                f"the KV cache is full: this step needs {needed} pages of {self.page_size} tokens, "
                f"and total_num_pages={self.pages}. End a sequence, or make a larger cache"
            )
        return lengths
