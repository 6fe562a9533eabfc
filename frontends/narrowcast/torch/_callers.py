"""Reads the calls that are running, where PyTorch gives a tensor or an optimizer no other hook."""

import sys
from types import FrameType
from typing import Any

DCP = "torch.distributed.checkpoint"


def caller(module: str, function: str) -> dict[str, Any] | None:
    """The variables of that function of PyTorch's, if it called the one that asks."""
    frame = sys._getframe(2)
    return frame.f_locals if _is(frame, module, function) else None


def running(module: str, function: str | None = None) -> dict[str, Any] | None:
    """The same for the innermost call on this thread: of that function, or any of the package's."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not _is(frame, module, function):
        frame = frame.f_back
    return frame.f_locals if frame else None


def _is(frame: FrameType, module: str, function: str | None) -> bool:
    named = function in (None, frame.f_code.co_name)
    return named and frame.f_globals.get("__name__", "").startswith(module)
