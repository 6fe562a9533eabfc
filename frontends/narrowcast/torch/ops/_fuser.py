"""Turns a list of modules into steps, and runs them.

Users' fusions see each run of ops first. The built-in fusions take what they leave.
"""

import ctypes
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from narrowcast.torch import _context
from narrowcast.torch._autocast import active_key
from narrowcast.torch._tracing import is_tracing
from narrowcast.torch.ops import _chains, _fusions
from narrowcast.torch.ops._builtin import Builtin, refuse_keywords
from narrowcast.torch.ops._chains import Step
from narrowcast.torch.ops._custom import Custom
from narrowcast.torch.ops.op import BasicOperation, FusedOperation, FusibleOperation

_Units = list[tuple[Any, bool]]
"""Modules, and whether each is a basic op that may be fused."""


class Called(Step):
    """An ordinary module, or an op whose hooks or own `forward` must run."""

    def __init__(self, module: Module) -> None:
        self.ops, self.fusible = [module], isinstance(module, FusibleOperation)
        self.extras = module.num_extra_inputs if isinstance(module, FusibleOperation) else 0

    def run(self, x: Tensor, extras: Sequence[Any]) -> Sequence[Any]:
        (module,) = self.ops
        results = module(x, *extras)
        return results if self.fusible and module.num_extra_outputs else (results,)

    def describe(self) -> str:
        why = "it has hooks or its own forward" if self.fusible else "it is no op"
        return f"{_chains.listed(self.ops)}: not fused, since {why}"


class _Kept:
    """A container's last steps, and all that they depend on. A copy plans for itself."""

    def __init__(self, key: Any = None, steps: Sequence[Step] = ()) -> None:
        self.key, self.steps = key, steps

    def __reduce__(self) -> tuple[Any, ...]:
        return _Kept, ()


def _must_be_called(op: FusibleOperation) -> bool:
    hooks = (
        op._forward_pre_hooks or op._forward_hooks or op._backward_pre_hooks or op._backward_hooks
    )
    return bool(hooks) or op._has_own_forward or "forward" in op.__dict__


def _flatten(modules: Iterable[Any]) -> _Units:
    units: _Units = []
    for module in modules:
        fusible = isinstance(module, FusibleOperation) and not _must_be_called(module)
        if fusible and module.is_fused_op:
            units += _units(module)
        else:
            units.append((module, fusible))
    return units


def _units(owner: Module) -> _Units:
    holder = owner.basic_ops if isinstance(owner, FusedOperation) else owner
    return _flatten(holder._modules.values())


def _with_builtin_fusions(parts: list[Any]) -> list[Step]:
    """Of steps, and of built-in ops between them."""
    steps: list[Step] = []
    ops: list[Any] = []
    for part in parts:
        if isinstance(part, Step):
            steps, ops = [*steps, *_chains.fuse(ops), part], []
        else:
            ops.append(part)
    return steps + _chains.fuse(ops)


def _plan(units: _Units) -> list[Step]:
    parts: list[Any] = []
    for fusible, run in itertools.groupby(units, lambda unit: unit[1]):
        modules = [module for module, _ in run]
        if not fusible:
            parts += map(Called, modules)
            continue
        for forward, backward in _fusions.segments(modules, _context.current().recipe):
            stock = forward == backward and getattr(forward[0], "_is_stock", False)
            parts += forward if stock else [Custom(forward, backward)]
    return _with_builtin_fusions(parts)


def steps_of(owner: Module, x: Any = None) -> Sequence[Step]:
    """Under the recipe that is in force."""
    units, fusions = _units(owner), _fusions.REGISTERED
    key = units, list(fusions), _context.current().recipe if fusions else None
    kept = vars(owner).get("_kept")
    if kept is None or kept.key != key:
        _leave_meta([module for module, _ in units], x)
        kept = _Kept(key, _plan(units))
        if x is not None and not getattr(x, "is_meta", False):  # Else some may be left on "meta".
            vars(owner)["_kept"] = kept
    return kept.steps


def _leave_meta(modules: list[Any], x: Any) -> None:
    """An op that was built on "meta" is initialised as its first real input arrives."""
    for op in modules if isinstance(x, Tensor) and not x.is_meta else ():
        if isinstance(op, Builtin):
            op._materialize()


def _through(owner: Module, steps: Sequence[Step], x: Any, extras: Sequence[Any]) -> Any:
    wanted, outputs = sum([step.extras for step in steps]), []
    if len(extras) != wanted:
        takers = [op for step in steps if step.extras for op in step.ops]
        takers = [op for op in takers if op.num_extra_inputs]
        raise TypeError(
            f"this {type(owner).__name__} takes {wanted} extra inputs, for "
            f"[{_chains.listed(takers)}]; got {len(extras)}"
        )
    for step in steps:
        x, *more = step.run(x, extras[: step.extras])
        extras = extras[step.extras :]
        outputs += more
    return (x, *outputs) if outputs else x


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_left_alone(identity: int, key: str | None, fusions: int) -> bool:
    """Whether no registered fusion takes any op of the container that Dynamo is tracing."""
    if key != _context.current().key:
        return False  # Its `autocast` is inside the trace, where the recipe is out of reach.
    owner = ctypes.cast(identity, ctypes.py_object).value  # The traced frame keeps it alive.
    return not any(isinstance(step, Custom) for step in steps_of(owner))


def _run_eagerly(owner: Module, x: Any, extras: Sequence[Any]) -> Any:
    return _through(owner, steps_of(owner, x), x, extras)


_REASON = "a user's own op or fusion runs eagerly"
_outside_graph = torch.compiler.disable(lambda run, *arguments: run(*arguments), reason=_REASON)


def run(owner: Module, x: Any, extras: Sequence[Any]) -> Any:
    """A container's modules."""
    if not is_tracing():
        return _run_eagerly(owner, x, extras)
    units, fusions = _units(owner), len(_fusions.REGISTERED)
    stock = all([module._is_stock for module, fusible in units if fusible])  # noqa: C419 (for Dynamo)
    if not stock or (fusions and not _is_left_alone(id(owner), active_key(), fusions)):
        return _outside_graph(_run_eagerly, owner, x, extras)
    parts = [module if fusible else Called(module) for module, fusible in units]
    return _through(owner, _with_builtin_fusions(parts), x, extras)


def _run_custom(op: BasicOperation, x: Any, extras: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return _through(op, [Custom([op], [op], kwargs)], x, extras)


def run_alone(op: BasicOperation, x: Any, extras: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if not is_tracing():
        _leave_meta([op], x)
    if not op._is_stock:
        return _outside_graph(_run_custom, op, x, extras, kwargs)
    refuse_keywords(op, kwargs)
    return _through(op, [Step(op)], x, extras)
