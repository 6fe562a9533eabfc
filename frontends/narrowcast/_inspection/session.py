"""One watched step: it collects what the layers send, from whichever thread they run on."""

import abc
import threading
import warnings
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from types import TracebackType
from typing import Any, NamedTuple, Self

from narrowcast_core.capabilities import Capabilities
from narrowcast_core.inspection.probes import Label
from narrowcast_core.plan import Plan, Setting

Measures = Sequence[Sequence[float]]


class Call(NamedTuple):
    """One pass of one product."""

    labels: tuple[Label, ...]
    measures: Sequence[Measures]


_lock = threading.Lock()
_open: list[list[tuple[int, tuple[Label, ...], Any]]] = []
"""What has arrived in the step that is being watched, if one is. Its arrays are not yet read."""


def receive(labels: tuple[Label, ...], arrays: Any, order: int = 0) -> None:
    """Calls of the same `order` stay in the order of their arrival."""
    if not _open:
        warnings.warn(
            "a layer's backward pass ran after its inspection had ended, so its gradients are in "
            "no report; put backward inside the context too",
            stacklevel=1,
        )
    for arrived in _open:
        arrived.append((order, labels, arrays))


def plans(
    candidates: Sequence[Setting], names: Sequence[str], capabilities: Capabilities
) -> tuple[tuple[Plan, ...], ...]:
    """What a `Probe` tries, for products of these names."""
    return tuple(
        tuple(capabilities.admit(each.for_layer(name)) for name in names) for each in candidates
    )


class Session(abc.ABC):
    """A context around one step. A frontend supplies the abstract methods."""

    _exits: ExitStack | None = None

    @abc.abstractmethod
    def _watching(self, candidates: tuple[Setting, ...]) -> AbstractContextManager[Any]:
        """Inside it, layers send to `receive`. It ends once they all have."""

    @abc.abstractmethod
    def _read(self, arrays: list[Any]) -> list[Sequence[Measures]]:
        """As Python's numbers."""

    @abc.abstractmethod
    def _gather(self, summary: str) -> list[str]:
        """Every rank's, in order."""

    @abc.abstractmethod
    def _is_first_rank(self) -> bool: ...

    @abc.abstractmethod
    def _begin(self) -> tuple[Setting, ...] | None:
        """The recipes to try in this step; or None, if it is not to be watched."""

    @abc.abstractmethod
    def _end(self, calls: Iterable[Call], failed: bool) -> None:
        """After a failure the other ranks may never come, so none is waited for."""

    def __enter__(self) -> Self:
        with _lock:
            if _open or self._exits:
                raise RuntimeError("one Inspector or Advisor can be entered at a time, and once")
            exits, candidates = ExitStack(), self._begin()
            if candidates is not None:
                exits.enter_context(self._watching(candidates))
                _open.append([])
            self._exits, self._watched = exits, candidates is not None
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        exits, self._exits = self._exits, None
        if exits is None or not self._watched:
            return
        try:
            exits.__exit__(kind, error, trace)
        finally:
            arrived = sorted(_open.pop(), key=lambda each: each[0])
        if not arrived and kind is None and self._is_first_rank():
            warnings.warn(
                f"no quantized layer ran inside this {type(self).__name__}. It sees none that "
                "runs without a recipe, in a CUDA graph's replay, or compiled ahead of time",
                stacklevel=2,
            )
        found = self._read([arrays for *_, arrays in arrived]) if arrived else []
        calls = (Call(each[1], measures) for each, measures in zip(arrived, found, strict=True))
        self._end(calls, kind is not None)
