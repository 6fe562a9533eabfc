"""Finds the activation checkpoints around a call, whoever wrote them.

A checkpoint runs its function again during backward: outside `autocast`, perhaps on another
thread. What that replay needs is hung on the checkpoint's own object, so it is found without a
search and freed with the graph. PyTorch has no public way to reach these objects:

- A reentrant checkpoint, like a compiled graph, is an autograd Function. In the first pass its
  `ctx` is on the Python stack, and in the replay it is the engine's current node.
- A non-reentrant one has a `_CheckpointFrame`, which its saved-tensor hooks close over: strongly in
  the first pass, and weakly in the replay.
"""

import inspect
import sys
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.utils.checkpoint import _CheckpointFrame

_autograd: Any = torch._C._autograd
_top_hooks = _autograd._top_saved_tensors_default_hooks
current_node = torch._C._current_autograd_node


def _hook_captures() -> list[Any]:
    """What the active pack hooks close over, innermost first. Only the top of the stack shows."""
    stack = []
    while hooks := _top_hooks(True):
        stack.append(hooks)
        _autograd._pop_saved_tensors_default_hooks()
    for hooks in reversed(stack):
        _autograd._push_saved_tensors_default_hooks(*hooks)
    packs = [inspect.unwrap(pack) for pack, _ in stack]
    ours = [
        pack for pack in packs if getattr(pack, "__module__", "") == _CheckpointFrame.__module__
    ]
    return [
        cell.cell_contents for pack in ours for cell in getattr(pack, "__closure__", None) or ()
    ]


def _in_function() -> bool:
    """Whether an autograd Function's forward is running, which turns off forward-mode AD."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def are_absent() -> bool:
    """Whether nothing below would find anything, which is usual, and quick to tell."""
    return current_node() is None and not _top_hooks(True) and not _in_function()


def replayed() -> Any:
    """The checkpoint that is being replayed, or else the node whose backward is running."""
    if _top_hooks(True):
        for captured in _hook_captures():
            if isinstance(captured, weakref.ref) and isinstance(captured(), _CheckpointFrame):
                return captured()
    return current_node()


def hooked() -> list[Any]:
    """The non-reentrant checkpoints whose first pass is running."""
    if not _top_hooks(True):
        return []
    return [captured for captured in _hook_captures() if isinstance(captured, _CheckpointFrame)]


def packs_saved() -> bool:
    """Whether what autograd saves goes to a hook that is not a checkpoint's."""
    hooks = _top_hooks(True)
    home = hooks and getattr(inspect.unwrap(hooks[0]), "__module__", "")
    return bool(hooks) and home != _CheckpointFrame.__module__


def functions() -> Iterator[Any]:
    """The `ctx` of each autograd Function whose forward is running, innermost first."""
    frame: FrameType | None = sys._getframe() if _in_function() else None
    while frame:
        code = frame.f_code
        if code.co_name == "forward" and code.co_argcount and code.co_varnames[0] != "self":
            ctx = frame.f_locals.get(code.co_varnames[0])
            if isinstance(ctx, BackwardCFunction):
                yield ctx
        frame = frame.f_back


def will_replay() -> bool:
    """Whether this is a reentrant checkpoint's first pass, and gradients are on outside it."""
    return any(ctx.next_functions for ctx in functions())
