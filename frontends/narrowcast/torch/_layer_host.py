"""The Host that layers run on: a direct call when eager, and a custom op when traced.

Delayed state and fused weight gradients are written in place without telling the compiler. If it
were told, the op would get a copy, and moving the scales would trip autograd's version check.
"""

import functools
import math
import weakref
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from narrowcast.torch import _checkpoints, _context, _gathered, _logits, _two_states
from narrowcast.torch._delayed import Backward
from narrowcast.torch._host import HOST, TorchHost, read_signature, signature, write_back
from narrowcast.torch._launch import IN_GRAPH, launch
from narrowcast_backends import dispatch
from narrowcast_backends.dispatch import Dispatcher
from narrowcast_backends.recording import Recording, record
from narrowcast_core.checks import UnsupportedError
from narrowcast_core.host import Arrays, Specs
from narrowcast_core.numerics.delayed import GRAD, TENSORS
from narrowcast_core.ops.cross_entropy import CrossEntropy, CrossEntropyGradient
from narrowcast_core.ops.grouped.quantize import GroupedQuantize
from narrowcast_core.ops.op import Op
from narrowcast_core.ops.quantize import STATE, Quantize

_PLAIN = Tensor, torch.nn.Parameter
_Quantizes = Quantize | GroupedQuantize
_reshape = torch.ops.aten._unsafe_view.default
_Rows: TypeAlias = list[tuple[range, float]]
"""For each quantizer of a pass: its rows of the delayed state, and their format's maximum."""

_OPS: MutableMapping[str, Op] = weakref.WeakValueDictionary()
"""By the names that the custom ops are given."""
_in_graphs: set[Op] = set()


@functools.lru_cache(maxsize=1024)
def _listed(op: Op) -> Op:
    return _OPS.setdefault(op.name, op)


def is_real(x: Tensor) -> bool:
    """False for the stand-ins that compilers trace with, and on the meta device."""
    return type(x) in _PLAIN and not x.is_meta


def is_eager(x: Tensor) -> bool:
    """A dispatch mode, such as a selective checkpoint's, must see each op and not its insides."""
    return is_real(x) and not torch._C._len_torch_dispatch_stack()


def as_rows(x: Tensor) -> Tensor:
    """A matrix. `Size.numel` would fix the sizes in a compiled graph."""
    return x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def own(y: Tensor) -> Tensor:
    """As an autograd function's result. If that were a view, it could not be changed in place."""
    return y.detach() if y._is_view() else y


def shaped(y: Tensor, *shape: int) -> Tensor:
    """A result that nothing else holds, reshaped. FSDP would lose its hook on a view's `+=`."""
    return _reshape(y, shape)  # type: ignore[no-any-return]


def refuse_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise UnsupportedError(
            "narrowcast layers have no second derivative; drop create_graph=True"
        )


def _backward_tape() -> _context.Tape:
    tape = _context.tape_of(_checkpoints.current_node())
    if tape is None:
        raise RuntimeError("this backward pass did not come from a narrowcast layer's forward")
    return tape


def _state_to_use(rows: _Rows, state: Tensor) -> Tensor:
    """Puts `state` down for its update or, in a replay, returns it as the original call saw it."""
    tape = _backward_tape() if rows[0][0].start % TENSORS == GRAD else None
    replayed = None if tape else _checkpoints.replayed()
    scope = tape.outer if tape else _context.scope_in(replayed)
    region, address = scope.region, state.data_ptr()
    # With no recipe, a converted module's graph names the rule as its forward pass ends.
    rule = scope.recipe.plan().history if scope.recipe else region and region.rules.get(address)
    if region is None or (tape and rule is None):
        raise RuntimeError("a graph traced with delayed scaling must also run inside autocast")
    if replayed is not None and _context.tape_of(replayed):
        return region.as_it_was(state)
    pending = Backward.of(tape.thread) if tape else region
    pending.reduction = region.reduction or pending.reduction
    if rule:
        pending.rules.setdefault(address, rule)
    for slots, top in rows:
        pending.add(state, slots, top)
    return state


def execute(op: Op, arrays: Arrays) -> Arrays:
    _gathered.supply(arrays)
    if isinstance(op, _Quantizes) and arrays[1] is not None:
        state, rows = arrays[1], [(op.slots, op.delayed_max)]
        results = HOST.run(op, arrays[0], _state_to_use(rows, state), *arrays[2:])
        return *results[:STATE], state, *results[STATE + 1 :]
    if type(op) is CrossEntropy or type(op) is CrossEntropyGradient:
        return _logits.run(op, *arrays)  # Here a compiled graph, too, has the true strides.
    return HOST.run(op, *arrays)


def claim(buffers: Sequence[tuple[Tensor, bool]]) -> None:
    """Readies each `main_grad` to be added to, given whether it is to be overwritten.

    Only a backward pass's first write may clear one. That write may be a later microbatch's, so the
    first marks the buffer in its forward pass.
    """
    running, stale = Backward.of(_backward_tape().thread), []
    for main_grad, overwrite in buffers:
        marked = main_grad.__dict__.pop("narrowcast_stale", False)
        if running.clears(main_grad, overwrite or marked):
            stale.append(main_grad.data)
    if stale:
        torch._foreach_zero_(stale)


def _specs(arrays: Arrays) -> Specs:
    return tuple(None if x is None else HOST.spec(x) for x in arrays)


def _run(name: str, arrays: list[Any], stateful: bool = False) -> list[Tensor]:
    _context.remember()
    op, results, seen = _OPS[name], [], set()
    updates = op.updates(_specs(tuple(arrays))) if stateful else ()
    token = IN_GRAPH.set(True)
    try:
        found = execute(op, tuple(arrays))
    finally:
        IN_GRAPH.reset(token)
    for i, x in enumerate(found):
        if x is not None and i not in updates:
            # The compiler takes each result to own its memory. A note may be an amax as given.
            memory = x.untyped_storage().data_ptr()
            shared = memory in seen or any(x is operand for operand in arrays)
            results.append(x.clone() if shared else x)
            seen.add(memory)
    return results


def _fake_run(name: str, arrays: list[Any]) -> list[Tensor]:
    op, specs = _OPS[name], _specs(tuple(arrays))
    fresh = [s for i, s in enumerate(op.infer(specs)) if s and i not in op.updates(specs)]
    return [arrays[0].new_empty(spec.shape, dtype=getattr(torch, spec.dtype)) for spec in fresh]


def _accumulate(main_grad: Tensor, grad: Tensor, overwrite: bool, serial: int) -> Tensor:
    claim([(main_grad, overwrite)])
    main_grad.data.add_(grad)
    return _receipt()


def _receipt(*_: Any) -> Tensor:
    return torch.zeros((), dtype=torch.float32, device="cpu")


_library = torch.library.Library("narrowcast", "DEF")


def _define(name: str, schema: str, real: Any, fake: Any, *tags: Any) -> Any:
    _library.define(name + schema, tags=tags)
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"narrowcast::{name}", fake, lib=_library)
    return getattr(torch.ops.narrowcast, name).default


# A CUDA graph would replay the kernels without the bookkeeping around them.
_UNSAFE = torch.Tag.cudagraph_unsafe
_SCHEMA = "(str name, Tensor?[] arrays) -> Tensor[]"
_run_op = _define("run", _SCHEMA, _run, _fake_run)
_run_stateful_op = _define(
    "run_stateful", _SCHEMA, functools.partial(_run, stateful=True), _fake_run, _UNSAFE
)
accumulate = _define(
    "accumulate",
    "(Tensor main_grad, Tensor grad, bool overwrite, int serial) -> Tensor",
    _accumulate,
    _receipt,
    _UNSAFE,
)
_after = _define(
    "after",
    "(Tensor x, Tensor other) -> Tensor",
    lambda x, _: x.clone(memory_format=torch.contiguous_format),
    lambda x, _: x.new_empty(x.shape),
)


class LayerHost(TorchHost):
    def after(self, x: Tensor, other: Tensor) -> Tensor:
        return x if is_real(x) else _after(x, other)

    def run(self, op: Op, *arrays: Any) -> Arrays:
        if is_eager(arrays[0]):
            return execute(op, arrays)
        op = _listed(op)
        if type(arrays[0]) not in _PLAIN or get_proxy_mode():
            _in_graphs.add(op)  # A graph holds only its name.
        specs = _specs(arrays)
        updates = op.updates(specs)
        fresh = iter((_run_stateful_op if updates else _run_op)(op.name, list(arrays)))
        return tuple(
            arrays[updates[i]] if i in updates else spec and next(fresh)
            for i, spec in enumerate(op.infer(specs))
        )


LAYER_HOST = LayerHost()


@functools.lru_cache(maxsize=4096)
def _record(
    dispatcher: Dispatcher, function: Callable[..., Arrays], static: Any, *operands: Any
) -> tuple[Recording | None, list[tuple[int, _Rows]]]:
    specs, device = read_signature(operands)
    recording = record(functools.partial(function, static), specs, dispatcher, device)
    delayed: dict[int, _Rows] = {}  # By the operand that is their state.
    for op in recording.ops if recording else ():
        if isinstance(op, _Quantizes) and op.delayed_max:
            rows = delayed.setdefault(1 + _two_states.uses_second(op), [])
            rows.append((op.slots, op.delayed_max))
    return recording, list(delayed.items())


def run_pass(
    function: Callable[..., Arrays], static: Any, x: Tensor, state: Any, *rest: Any
) -> Arrays:
    """`function(static, host, x, state, *rest)`, whose last result is the delayed state.

    When eager, and where it can be, it is one recorded Program. `state` may be a pair, with one for
    each product.
    """
    if type(state) is tuple:
        static = function, static, int(state[0].shape[0])
        return run_pass(_two_states.run, static, x, *state, *rest)[:-1]
    arrays = [x, state, *rest]
    recording = None
    if is_eager(x):
        recording, delayed = _record(dispatch.current(), function, static, *signature(arrays))
    if recording is None:
        return function(static, LAYER_HOST, *arrays)[:-1]
    for operand, rows in delayed:
        arrays[operand] = _state_to_use(rows, arrays[operand])
    for operand, dtype in recording.conversions:
        arrays.append(HOST.astype(arrays[operand], dtype))
    results = (_gathered.launch if _gathered.SOURCES else launch)(recording.executable, arrays)
    if results[-1] is not arrays[1]:
        write_back(arrays[1], results[-1])
    if function is _two_states.run:
        write_back(arrays[2], results[-2])
    return results[:-1]
