"""What Dynamo is doing with this thread's calls."""

from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._guards import TracingContext


def is_tracing() -> bool:
    """`is_compiling` for this thread. PyTorch's own is true in all of them while one compiles."""
    return torch.compiler.is_dynamo_compiling() or (
        torch.compiler.is_compiling() and TracingContext.try_get() is not None  # noqa: TID251
    )


def never_compile_alone(*functions: Callable[..., Any], callees: bool = False) -> None:
    """For a pair that enters and leaves a scope. Dynamo may trace both, with all between them.

    After a graph break it would compile each on its own, and the layers that run eagerly between
    them would miss the recipe. With `callees`, what these functions call may still be compiled.
    """
    below = FrameAction.DEFAULT if callees else FrameAction.SKIP
    for function in functions:
        set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, below))


never_compile_alone(is_tracing)
