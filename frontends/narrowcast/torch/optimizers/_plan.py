"""A step, worked out once for as long as the same arrays come back.

A plan keeps their addresses and not the tensors, so that moving the state away frees its memory.
"""

import contextlib
import functools
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from narrowcast.torch._host import HOST, describe, dtype_name
from narrowcast.torch._launch import raw_stream
from narrowcast.torch._upload import Mirror
from narrowcast.torch.optimizers import _cpu, _sharded
from narrowcast.torch.optimizers._settings import Matrix
from narrowcast.torch.optimizers._state import (
    COUNT,
    MASTER,
    SCALE,
    State,
    is_own_master,
    read,
    refuse_capture,
)
from narrowcast.torch.tensor._storage import as_integers
from narrowcast.torch.tensor._tensor import QuantizedTensor, local
from narrowcast_backends import dispatch
from narrowcast_backends.runtime import Executable
from narrowcast_core.host import Spec
from narrowcast_core.numerics import narrow
from narrowcast_core.numerics.adam import Settings
from narrowcast_core.ops.step import WEIGHT, WIDTH, Operands, Step
from narrowcast_core.quantized import as_matrix

_SCALES = [i for i, name in enumerate(Operands._fields) if name.endswith(SCALE)]


class Form(NamedTuple):
    """All of a group's options that choose a kernel."""

    rule: str
    moments: tuple[str, ...]
    penalized: bool


Member: TypeAlias = tuple[Tensor, State, Form, int]
"""A parameter, its state, its group's form, and its row of settings."""


def fingerprint(members: Sequence[Member]) -> list[Any]:
    """All that a plan depends on, apart from the gradients. Every step takes it."""
    found: list[Any] = []
    address = Tensor.data_ptr
    for param, state, form, row in members:
        identity = id(state)
        if isinstance(state, _sharded.LocalState):
            param, identity = local(param), id(state.held)
        if isinstance(param, QuantizedTensor):
            found += identity, form, row, param._layout, param.shape
            found += [address(x) for x in param._arrays() if x is not None]
        else:
            found += identity, form, row, address(param), param.dtype, param.shape, param.stride()
        found += map(address, state.values())
    return found


class _Entry:
    """How one parameter's arrays are laid out. Any dense order serves, if they all share it."""

    def __init__(self, index: int, member: Member, grad: Tensor | None, settings: Tensor) -> None:
        self.whole, state, self.form, _ = member
        param = local(self.whole)
        self.index, self.param, self.state, self.settings = index, param, state, settings
        self.entangled = _sharded.is_entangled(param)
        """The kernel then steps only its master weight, and its codes follow."""
        self.layout = None if self.entangled else getattr(param, "_layout", None)
        self.shape = as_matrix(param.shape) if self.layout else (param.numel(),)
        self.order: list[int] | None = None
        self.shadow = None
        """Stands in for a weight that has gaps, or whose order is not that of its scales."""
        self._sink = None
        """Takes the weight that a kernel must write beside a narrow master."""
        if self.entangled and state[MASTER].dtype is not torch.float32:
            self._sink = torch.empty_like(state[MASTER], dtype=torch.bfloat16)
        if not self.layout and not param.is_contiguous():
            order = sorted(range(param.ndim), key=param.stride().__getitem__, reverse=True)
            if param.permute(order).is_contiguous() and not any(SCALE in name for name in state):
                self.order = order
            else:
                self.shadow = torch.empty_like(param, memory_format=torch.contiguous_format)
        for name, x in state.items():
            if name != COUNT and not (name == MASTER and is_own_master(param)):
                if name in (MASTER, *self.form.moments):
                    _check_shape(name, x, param)
                if (moved := self.arranged(x.to(param.device))) is not x:
                    refuse_capture(param.device)
                    state[name] = moved
        if grad is not None:
            _check_shape("gradient", grad, param)
        self.dtype = param.dtype if grad is None else grad.dtype
        arrays = self.operands(None)
        self.specs = Operands(Spec(self.shape, dtype_name(self.dtype)), *map(_spec, arrays[1:]))
        self.addresses = Operands(*(0 if x is None else x.data_ptr() for x in arrays))
        wide = (x for i, x in enumerate(self.addresses) if i >= WEIGHT and i not in _SCALES)
        self.aligned = not any(x % 16 for x in (*wide, 0 if grad is None else grad.data_ptr()))

    def arranged(self, x: Tensor) -> Tensor:
        if self.order is None:
            return x.contiguous()
        if x.permute(self.order).is_contiguous():
            return x
        return torch.empty_like(self.param, dtype=x.dtype).copy_(x)

    def _flat(self, x: Tensor | None) -> Tensor | None:
        if x is None:
            return None
        return (x.data if self.order is None else x.data.permute(self.order)).view(self.shape)

    def operands(self, grad: Tensor | None) -> Operands:
        param, state, form = self.param, self.state, self.form
        held: list[Tensor | None] = []
        for name in (None if is_own_master(param) else MASTER, *form.moments):
            pair = (state.get(name), state.get(name + SCALE)) if name else (None, None)
            held += self._flat(pair[0]), pair[1]
        held += [None] * (6 - len(held))
        if self.entangled:
            weight, held[0] = (held[0], None) if self._sink is None else (self._sink, held[0])
            return Operands(self._flat(grad), self.settings, self._flat(weight), *held)
        if isinstance(param, QuantizedTensor):
            return Operands(self._flat(grad), self.settings, None, *held, *param._arrays())
        weight = self._flat(param if self.shadow is None else self.shadow)
        return Operands(self._flat(grad), self.settings, weight, *held)


def _check_shape(name: str, x: Tensor, param: Tensor) -> None:
    if x.shape != param.shape:
        raise ValueError(
            f"a parameter has shape {tuple(param.shape)}, and its {name} {tuple(x.shape)}; "
            "after resizing a parameter, drop its gradient and its optimizer.state"
        )


def _spec(x: Tensor | None) -> Spec | None:
    return None if x is None else HOST.spec(x)


class _Batch:
    """The parameters that share an op and a device."""

    def __init__(self, op: Step, entries: list[_Entry], device: torch.device) -> None:
        self._op, self._entries, self._device = op, entries, device
        specs = tuple(spec for entry in entries for spec in entry.specs)
        route = dispatch.current().route(op, specs, describe(device))
        self._executable = route if isinstance(route, Executable) else None
        if self._executable:
            program = self._executable.program
            self._table = [x for entry in entries for x in entry.addresses] + program.records
            self._mirror = Mirror(torch.int64, device)
            self._scratch = [
                torch.empty(spec.shape, dtype=getattr(torch, spec.dtype), device=device)
                for spec in program.fresh[1:]
            ]
            self._buffers = [0] * (len(specs) + 1) + [x.data_ptr() for x in self._scratch]

    def run(self, grads: Sequence[Tensor | None]) -> None:
        mine = [grads[entry.index] for entry in self._entries]
        if self._executable is None:
            self._run_without_kernels(mine)
            return
        operands, gpu = WIDTH * len(mine), self._device.type == "cuda"
        self._table[:operands:WIDTH] = [0 if grad is None else grad.data_ptr() for grad in mine]
        ordinal = self._device.index if gpu else 0
        with torch.cuda.device(ordinal) if gpu else contextlib.nullcontext():
            stream = raw_stream(ordinal) if gpu else 0
            table = self._mirror.holding(self._table, stream)
            self._buffers[operands] = table.data_ptr()
            self._executable.runtime.activate(ordinal)
            self._executable.run(ordinal, stream, self._buffers)

    def _run_without_kernels(self, grads: Sequence[Tensor | None]) -> None:
        stock = defaultdict(list)
        for entry, grad in zip(self._entries, grads, strict=True):
            if grad is None:
                continue
            param, state, form = entry.param, entry.state, entry.form
            simple = param.is_cpu and param.is_contiguous() and not entry.entangled
            if simple and _cpu.serves(self._op, entry.specs):
                stock[entry.settings].append((param, grad, *(state[name] for name in form.moments)))
            else:
                self._run_alone(entry.operands(grad))
        for settings, arrays in stock.items():
            _cpu.adam(settings, arrays)

    def _run_alone(self, p: Operands) -> None:
        """On a CPU, in pieces whose temporaries stay in the cache."""
        size = 2 * narrow.PERIOD * torch.get_num_threads()
        if self._op.layout or self._device.type != "cpu" or len(p.grad) <= size:
            HOST.run(self._op, *p)
            return
        sizes = [size // narrow.BLOCK if i in _SCALES else size for i in range(WIDTH)]
        split = {i: x.split(sizes[i]) for i, x in enumerate(p) if x is not None and i != 1}
        for piece in range(len(split[0])):
            HOST.run(self._op, *(split[i][piece] if i in split else x for i, x in enumerate(p)))


class Plan:
    def __init__(
        self, members: Sequence[Member], grads: Sequence[Tensor | None], rows: int, guarded: bool
    ) -> None:
        first, *others = dict.fromkeys(param.device for param, *_ in members)
        self.matrix = Matrix(rows, first)
        self._copies = [torch.empty_like(self.matrix.tensor, device=device) for device in others]
        settings = {x.device: x.unbind() for x in (self.matrix.tensor, *self._copies)}
        self._entries = [
            _Entry(i, members[i], grads[i], settings[param.device][row])
            for i, (param, _, _, row) in enumerate(members)
        ]
        self._shadowed = [(e.param, e.shadow) for e in self._entries if e.shadow is not None]
        self._quantized = [
            (e.index, e.param) for e in self._entries if isinstance(e.param, QuantizedTensor)
        ]
        self.mastered = [(e.whole, e.state) for e in self._entries if e.specs.master or e.entangled]
        self._entangled, self._guarded = [e for e in self._entries if e.entangled], guarded
        kinds, uses = defaultdict(list), Counter[Any]()
        for entry in self._entries:
            param, (rule, _, penalized) = entry.param, entry.form
            if param.numel():
                # Parameters that share their memory take turns.
                memory = param.device, entry.addresses.weight or entry.addresses.codes
                if uses[memory] and entry.specs.master:
                    raise ValueError(
                        "two parameters share their memory, so each master weight would undo the "
                        "other's step; tie them as one parameter, with `a.weight = b.weight`"
                    )
                uses[memory] += 1
                options = rule, entry.layout, penalized, guarded, entry.aligned
                # No kernel takes these, and they must not drag the others to the reference.
                ragged = entry.layout and entry.shape[-1] % narrow.BLOCK
                apart = bool(ragged) and any(SCALE in name for name in entry.state)
                kinds[options, param.device, uses[memory], apart].append(entry)
        self._batches = [
            _Batch(Step(*options), entries, device)
            for (options, device, *_), entries in kinds.items()
        ]

    def admit(self, grads: list[Tensor | None]) -> bool:
        """Puts the gradients in their parameters' order. False if one needs another kernel."""
        for entry, grad in zip(self._entries, grads, strict=True):
            if grad is not None:
                if entry.order is not None or not grad.is_contiguous():
                    grads[entry.index] = grad = entry.arranged(grad)
                if grad.dtype is not entry.dtype or (entry.aligned and grad.data_ptr() % 16):
                    return False
        return True

    def _encode(self, entries: list[_Entry]) -> None:
        pairs = [(e.param, functools.partial(read, e.state, MASTER)) for e in entries]
        for entry, stored in zip(entries, _sharded.encode(pairs), strict=True):
            for old, new in zip(entry.param._arrays(), stored, strict=True):  # type: ignore[attr-defined]
                if old is not None and old.numel():
                    old, new = as_integers(old), as_integers(new)
                    skip = Settings(*entry.settings).skip if self._guarded else None
                    old.copy_(new if skip is None else torch.where(skip != 0, old, new))

    def run(self, grads: Sequence[Tensor | None]) -> None:
        for copy in self._copies:
            copy.copy_(self.matrix.tensor, non_blocking=not copy.is_cpu)
        for param, shadow in self._shadowed:
            shadow.copy_(param)
        for batch in self._batches:
            batch.run(grads)
        for param, shadow in self._shadowed:
            param.data.copy_(shadow)
        self._encode([e for e in self._entangled if grads[e.index] is not None])
        written = [e.whole for e in self._entries if grads[e.index] is not None]
        for index, weight in self._quantized:
            if grads[index] is not None:
                written += [x for x in weight._arrays() if x is not None]
                weight._forget_initial()
        torch.autograd.graph.increment_version(written)
