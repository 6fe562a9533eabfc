"""Lists of numbers for a kernel to read, sent without a wait, and safe in a CUDA graph."""

import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_CODES = {torch.int64: "q", torch.float64: "d"}


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def upload(values: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
    host = torch.frombuffer(array.array(_CODES[dtype], values), dtype=dtype)
    return (host.pin_memory() if device.type == "cuda" else host).to(device, non_blocking=True)


_tables: dict[tuple[str, torch.dtype], Tensor] = {}


def table(values: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
    """For the few fixed lists. They stay in pinned memory, which a graph reads at each replay."""
    if (key := (repr(values), dtype)) not in _tables:
        _tables[key] = torch.tensor(values, dtype=dtype, device="cpu").pin_memory()
    return _tables[key].to(device, non_blocking=True)


class Mirror:
    """A list on a device. It is sent again, to new memory, only when it has changed.

    A graph would read a host buffer at each replay, long after its reuse. So under capture, the
    numbers that differ travel as kernel arguments, into a copy of what was last sent. The Mirror
    must then outlive the graph, unless it had sent nothing.
    """

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device = dtype, device
        self._values: list[Any] = []
        self._tensor: Tensor | None = None
        self._stream = 0
        self._captured: list[Tensor] = []

    def holding(self, values: list[Any], stream: int = 0) -> Tensor:
        if is_capturing(self._device):
            return self._patched(values)
        if self._tensor is None or stream != self._stream or values != self._values:
            self._tensor = upload(values, self._dtype, self._device)
            self._values, self._stream = values.copy(), stream
        return self._tensor

    def _patched(self, values: list[Any]) -> Tensor:
        if self._tensor is None:
            out = torch.zeros(len(values), dtype=self._dtype, device=self._device)
        else:
            self._captured.append(self._tensor)
            out = self._tensor.clone()
        pairs = enumerate(zip(self._values or [0] * len(values), values, strict=True))
        if changed := [i for i, (old, new) in pairs if old != new]:
            cells = [out[i] for i in changed]
            if self._tensor is not None:
                torch._foreach_zero_(cells)
            torch._foreach_add_(cells, [values[i] for i in changed])
        return out
