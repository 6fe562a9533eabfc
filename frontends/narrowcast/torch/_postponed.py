"""`delay_wgrad_compute`: the weights' gradients that wait for `backward_dw`."""

import collections
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

from narrowcast.torch import _checkpoints
from narrowcast.torch._delayed import Backward
from narrowcast.torch._host import write_back
from narrowcast.torch._leaves import leaves_behind
from narrowcast.torch._tracing import is_tracing
from narrowcast_core.checks import UnsupportedError
from narrowcast_core.host import Arrays


class Work(NamedTuple):
    """One product's. `compute(into)` gives a gradient for each weight, which includes any `into`.

    `buffers` has each weight's `main_grad`, or None where its gradient is autograd's.
    """

    weights: Sequence[Tensor | None]
    buffers: Sequence[Tensor | None]
    into: Arrays
    compute: Callable[[Arrays], Arrays]
    versions: list[tuple[Tensor, int]]
    """Of the operands. In high precision they are the caller's own input and gradient."""

    def run(self) -> None:
        if any(x._version != version for x, version in self.versions):
            raise RuntimeError(
                "a layer's input, or its output's gradient, was changed in place before backward_dw"
            )
        with torch.no_grad():
            gradients = self.compute(self.into)
        for weight, buffer, gradient in zip(self.weights, self.buffers, gradients, strict=True):
            if self.into:
                write_back(buffer, gradient)  # type: ignore[arg-type]
            elif buffer is not None:
                buffer.data.add_(gradient)
            elif weight is not None:
                torch.autograd.backward(weight, gradient)


def versions(operands: Arrays) -> list[tuple[Tensor, int]]:
    return [(x, x._version) for x in operands if x is not None and not x.is_inference()]


class Queue:
    """A layer's, oldest first. A copy of the layer starts with none."""

    def __init__(self) -> None:
        self._waiting: collections.deque[tuple[int, Work]] = collections.deque()

    def __reduce__(self) -> tuple[Any, ...]:
        return Queue, ()

    def add(self, thread: int, work: Work) -> None:
        self._waiting.append((Backward.of(thread).serial, work))
        _queues.add(self)

    def run_oldest(self) -> None:
        """All that one backward pass left."""
        oldest = self._waiting[0][0] if self._waiting else None
        while self._waiting and self._waiting[0][0] == oldest:
            self._waiting.popleft()[1].run()


def _computes_a_weight(layer: Any) -> bool:
    """As under `weight_norm`. Backward frees the graph that its gradient has to go through."""
    weights = [layer._parameters.get(name) for name in layer._product_names()]
    return any(weight is None or not weight.is_leaf for weight in weights)


def queue_of(layer: Any) -> Queue | None:
    """Where this call is to leave its weights' gradients, if backward is not to compute them."""
    if (queue := layer._postponed) is None:
        return None
    training = torch.is_grad_enabled()
    if not training and (is_tracing() or not _checkpoints.will_replay()):
        return None
    ddp = DistributedDataParallel._active_ddp_module and not layer.fuse_wgrad_accumulation
    if ddp or layer._is_fsdp_managed_module:
        raise UnsupportedError(
            f"{'DDP' if ddp else 'FSDP'} reduces gradients during backward, and would miss those "
            "of delay_wgrad_compute=True; leave it False"
        )
    return queue if training and not _computes_a_weight(layer) else None


_queues: weakref.WeakSet[Queue] = weakref.WeakSet()


def _check_step(optimizer: Any, *_: Any) -> None:
    owed = (w for queue in _queues for _, work in queue._waiting for w in work.weights)
    waiting = {id(w) for w in leaves_behind(owed)}  # A weight may be a DTensor's local part.
    if waiting and any(id(p) in waiting for each in optimizer.param_groups for p in each["params"]):
        raise RuntimeError(
            "a layer with delay_wgrad_compute=True still owes a weight's gradient; call its "
            "backward_dw() once for each backward pass, before the optimizer's step"
        )


register_optimizer_step_pre_hook(_check_step)
