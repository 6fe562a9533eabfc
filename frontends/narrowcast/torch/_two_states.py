"""A layer whose two products belong to two modules, each with a delayed state of its own.

The core sees one state, with the second product's rows after the first's.
"""

import functools
from dataclasses import replace
from typing import Any

from narrowcast_core.host import Array, Arrays, Host
from narrowcast_core.ops.grouped.quantize import GroupedQuantize
from narrowcast_core.ops.op import Op
from narrowcast_core.ops.quantize import STATE, Quantize


def uses_second(op: Quantize | GroupedQuantize) -> bool:
    return bool((op if isinstance(op, Quantize) else op.each).skipped)


@functools.lru_cache(maxsize=1024)
def _skipping(op: Quantize | GroupedQuantize, rows: int) -> Op:
    if isinstance(op, Quantize):
        return replace(op, skipped=rows)
    return replace(op, each=_skipping(op.each, rows))  # type: ignore[arg-type]


class _Host:
    """Gives the second state to the quantizers whose rows lie past the first's."""

    def __init__(self, host: Host, rows: int, second: Array) -> None:
        self._host, self._rows, self.second = host, rows, second

    def __getattr__(self, name: str) -> Any:
        return getattr(self._host, name)

    def run(self, op: Op, *arrays: Array) -> Arrays:
        if not (
            isinstance(op, Quantize | GroupedQuantize)
            and op.delayed_max
            and op.slots[0] >= self._rows
        ):
            return self._host.run(op, *arrays)
        x, first, *rest = arrays
        results = self._host.run(_skipping(op, self._rows), x, self.second, *rest)
        self.second = results[STATE]
        return *results[:STATE], first, *results[STATE + 1 :]


def as_one(host: Host, state: Any) -> tuple[Any, Array]:
    """The host and the state to give the core, which writes both of a pair in place."""
    if type(state) is not tuple:
        return host, state
    return _Host(host, int(state[0].shape[0]), state[1]), state[0]


def run(static: Any, host: Host, x: Array, first: Array, second: Array, *rest: Array) -> Arrays:
    """A pass, as `run_pass` takes them. Its results end with the second state, then the first."""
    function, static, rows = static
    both = _Host(host, rows, second)
    *results, first = function(static, both, x, first, *rest)
    return *results, both.second, first
