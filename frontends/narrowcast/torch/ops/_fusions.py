"""The fusions that users register, and the checks on what they return."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from narrowcast.torch.ops._chains import listed
from narrowcast.torch.ops.op import FusedOperation, FusibleOperation
from narrowcast_core.checks import check_flag
from narrowcast_core.plan import Recipe

_FORWARD, _BACKWARD = ("fuser_forward",), ("fuser_backward",)

REGISTERED: list[tuple[tuple[str, ...], Callable[..., Any]]] = []
"""The methods that a function's fused ops are used for, and that function. It only grows."""


def _register(passes: tuple[str, ...], function: Callable[..., Any], prepend: bool) -> None:
    if not callable(function):
        raise TypeError(f"a fusion is a function f(ops, *, recipe); got {function!r}")
    check_flag("prepend", prepend)
    REGISTERED.insert(0 if prepend else len(REGISTERED), (passes, function))


def register_forward_fusion(op_fusion_func: Callable[..., Any], prepend: bool = False) -> None:
    """Has every `Sequential` pass its runs of ops through `op_fusion_func(ops, *, recipe)`.

    That returns the list, with a `FusedOperation` in place of any ops that it can run together.
    It is used in the forward pass only, so it must fill each op's context as that op would.
    `recipe` is None outside `autocast`. With `prepend`, it goes before those already registered.
    """
    _register(_FORWARD, op_fusion_func, prepend)


def register_backward_fusion(op_fusion_func: Callable[..., Any], prepend: bool = False) -> None:
    """As `register_forward_fusion`, for the backward pass. The ops come in their forward order."""
    _register(_BACKWARD, op_fusion_func, prepend)


def register_forward_backward_fusion(
    op_fusion_func: Callable[..., Any], prepend: bool = False
) -> None:
    """As `register_forward_fusion`, for both passes. These go before the other two kinds."""
    _register(_FORWARD + _BACKWARD, op_fusion_func, prepend)


def leaves(ops: Iterable[Any]) -> list[Any]:
    """The basic ops that these stand for."""
    return [x for op in ops for x in (leaves(op.basic_ops) if op.is_fused_op else (op,))]


def _fault(before: list[Any], after: list[Any]) -> str | None:
    lost, added = list(before), []
    for op in after:
        if op in lost:
            lost.remove(op)
        else:
            added.append(op)
    changes = [
        f"{verb} {listed(ops)}" for verb, ops in (("dropped", lost), ("added", added)) if ops
    ]
    return " and ".join(changes) or (None if before == after else "reordered the ops")


def _check(name: str, passes: tuple[str, ...], given: list[Any], made: Any) -> None:
    if not isinstance(made, list | tuple) or not all(isinstance(x, FusibleOperation) for x in made):
        raise TypeError(f"the fusion {name} must return a list of operations; got {made!r}")
    before, after = leaves(given), leaves(made)
    if fault := _fault(before, after):
        raise ValueError(
            f"the fusion {name} {fault}: it was given [{listed(before)}] and returned "
            f"[{listed(after)}]. Return each op, or a FusedOperation of the same objects, in order"
        )
    for op in made:
        for method in passes if op.is_fused_op else ():
            if getattr(type(op), method) is getattr(FusedOperation, method):
                raise TypeError(
                    f"the fusion {name} returned a {type(op).__name__} with no {method}"
                )


def _apply(passes: tuple[str, ...], ops: list[Any], recipe: Recipe | None) -> list[Any]:
    joint = [op for op in ops if op.is_fused_op]
    for function in [function for kind, function in REGISTERED if kind == passes]:
        name, made = (
            getattr(function, "__name__", repr(function)),
            function(list(ops), recipe=recipe),
        )
        _check(name, passes, ops, made)
        if undone := [op for op in joint if op not in made]:
            raise ValueError(
                f"the fusion {name} is for one pass, and replaced {listed(undone)}, which is fused "
                "for both; leave ops with is_fused_op as they are"
            )
        ops = list(made)
    return ops


def segments(ops: Sequence[Any], recipe: Recipe | None) -> list[tuple[list[Any], list[Any]]]:
    """The shortest runs that both passes' fusions stay within: each pass's ops for each."""
    joint = _apply(_FORWARD + _BACKWARD, list(ops), recipe)
    forward, backward = _apply(_FORWARD, joint, recipe), _apply(_BACKWARD, joint, recipe)
    found, rest = [], iter(backward)
    ahead: list[Any] = []
    behind: list[Any] = []
    for op in forward:
        ahead.append(op)
        while len(leaves(behind)) < len(leaves(ahead)):
            behind.append(next(rest))
        if len(leaves(behind)) == len(leaves(ahead)):
            found.append((ahead, behind))
            ahead, behind = [], []
    return found
