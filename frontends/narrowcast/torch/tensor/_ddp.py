"""DDP starts by broadcasting rank 0's values. Quantizing those again would not give its codes.

It has no hook for this, so a weight finds that call on the stack, and sends its own arrays. So
it does when `ZeroRedundancyOptimizer` broadcasts it after a step.
"""

from typing import Any

import torch
import torch.distributed as dist

from narrowcast.torch._agreement import exchange
from narrowcast.torch._callers import running
from narrowcast.torch.tensor._storage import Storage, as_integers

ZERO = "torch.distributed.optim.zero_redundancy_optimizer"


def first_sync() -> tuple[dist.ProcessGroup, int] | None:
    """The group and the sending rank, if DDP is now copying one rank's parameters to the others."""
    call = dist.is_initialized() and running("torch.distributed.utils", "_sync_params_and_buffers")
    return (call["process_group"], call["src"]) if call else None


def receive(weight: Storage, group: dist.ProcessGroup, sender: int) -> None:
    """The sender's codes, scales and preserved initial values."""
    initial = weight._initial.values if weight._initial else None
    note = [repr(weight._layout), None if initial is None else str(initial.dtype)]
    notes = exchange(group, "DistributedDataParallel", note)
    if len({layout for layout, _ in notes}) > 1:
        raise ValueError(
            "DistributedDataParallel needs each quantized weight to have the same recipe on every "
            f"rank; got {' and '.join(sorted({layout for layout, _ in notes}))}"
        )
    for array in weight._arrays():
        if array is not None and array.numel():
            dist.broadcast(as_integers(array), group=group, group_src=sender)
    if dtype := notes[sender][1]:
        if initial is not None and group.rank() == sender:
            values = initial.to(weight.device)
        else:
            kind = getattr(torch, dtype.removeprefix("torch."))
            values = torch.empty(weight.shape, dtype=kind, device=weight.device)
        dist.broadcast(values, group=group, group_src=sender)
        weight._keep_initial(values)
    else:
        weight._forget_initial()


def broadcast(weight: Storage, *how: Any) -> Any:
    """`c10d.broadcast_`, among ranks that all hold the weight as codes."""
    for array in weight._arrays():
        if array is not None:
            _, work = torch.ops.c10d.broadcast_.default([as_integers(array)], *how)
            dist.Work.unbox(work).wait()
    weight._forget_initial()
    return [weight], work
