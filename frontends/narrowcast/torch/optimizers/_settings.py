"""The matrix of `Settings` that a step reads: a row for each count of steps.

A group has one count. A parameter that has sat out a step has its own, as in `torch.optim`.
Counts move to the device once the host can no longer know them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from narrowcast.torch._upload import Mirror
from narrowcast.torch.optimizers._state import COUNT, State, refuse_capture
from narrowcast_core.numerics.adam import Settings

_COLUMN = Settings(*range(len(Settings._fields)))
_CORRECTIONS = slice(_COLUMN.correction1, _COLUMN.correction2 + 1)


class Row(NamedTuple):
    settings: Settings
    """With no count. Each correction is given as its beta, or as 0 for none."""
    owner: State
    """The group, or the parameter's state, that holds the count."""
    advances: bool


class Scaling(NamedTuple):
    """What a `GradScaler` knows. It has no scale to give once it has unscaled the gradients."""

    scale: Tensor | None
    found_inf: Tensor | None


def place_count(owner: State, device: torch.device) -> None:
    count = owner[COUNT]
    if not isinstance(count, Tensor):
        refuse_capture(device)
        owner[COUNT] = torch.full((), count, dtype=torch.int32, device=device)
    elif count.device != device or count.ndim:
        refuse_capture(device)
        owner[COUNT] = _scalar(count, device)


def own_count(count: Tensor | int) -> Tensor:
    if isinstance(count, Tensor):
        refuse_capture(count.device)
        return count.clone()
    return torch.tensor(count, dtype=torch.int32, device="cpu")


class Matrix:
    def __init__(self, rows: int, device: torch.device) -> None:
        self.tensor = torch.empty(rows, len(_COLUMN), dtype=torch.float32, device=device)
        self._sent = Mirror(torch.float64, device)

    def _send(self, rows: Sequence[Settings]) -> Tensor:
        sent = self._sent.holding([float(x) for row in rows for x in row]).view(self.tensor.shape)
        self.tensor.copy_(sent)
        return sent

    def advance_on_host(self, rows: Sequence[Row]) -> None:
        filled = []
        for k, owner, advances in rows:
            owner[COUNT] += int(advances)
            count = int(owner[COUNT])
            first, second = 1 - k.correction1**count, 1 - k.correction2**count
            filled.append(k._replace(count=count, correction1=first, correction2=second))
        self._send(filled)

    def advance_on_device(self, rows: Sequence[Row], scaling: Scaling) -> None:
        out, device = self.tensor, self.tensor.device
        rates = {i: k.lr for i, (k, _, _) in enumerate(rows) if isinstance(k.lr, Tensor)}
        sent = self._send(
            [k._replace(lr=0) if i in rates else k for i, (k, _, _) in enumerate(rows)]
        )
        if rates:
            sources = [_scalar(lr, device) for lr in rates.values()]
            torch._foreach_copy_([out[i, _COLUMN.lr] for i in rates], sources)
        if scaling.scale is not None:
            out[:, _COLUMN.loss_scale] = _scalar(scaling.scale, device)
        for _, owner, _ in rows:
            place_count(owner, device)
        moving = [row.owner[COUNT] for row in rows if row.advances]
        if scaling.found_inf is None:
            torch._foreach_add_(moving, 1)
        else:
            found = _scalar(scaling.found_inf, device)
            out[:, _COLUMN.skip] = found
            torch._foreach_add_(moving, [(found == 0).int()] * len(moving))
        counts = torch.stack([row.owner[COUNT] for row in rows])
        out[:, _COLUMN.count] = counts
        out[:, _CORRECTIONS] = 1 - sent[:, _CORRECTIONS] ** counts[:, None]


def _scalar(x: Tensor, device: torch.device) -> Tensor:
    return x.reshape(()).to(device, non_blocking=device.type != "cpu")
