"""One gather of codes, for an input that several layers read."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from narrowcast.torch import _context, _dtensor, _splitting
from narrowcast.torch._autocast import active_key
from narrowcast.torch._host import device_capabilities
from narrowcast.torch._layer_host import LAYER_HOST, as_rows, is_real
from narrowcast.torch._tracing import is_tracing
from narrowcast.torch.tensor._tensor import QuantizedTensor
from narrowcast_core.host import Arrays
from narrowcast_core.layers.operands import Quantizer
from narrowcast_core.layers.parallel import COLUMN, Split
from narrowcast_core.layers.shards import Sender, Whole, global_maxima
from narrowcast_core.layout import ABSENT, Layout
from narrowcast_core.ops.prologue import PLAIN
from narrowcast_core.place import stored_axes


def _in_order(stored: Arrays, layout: Layout, rows: int, ranks: int, sequences: int) -> Arrays:
    """Rows that came rank by rank, put sequence by sequence."""
    arrays = list(stored)
    for i, axes in enumerate(stored_axes(layout) if 1 not in (ranks, sequences) else ()):
        for axis, (along, unit) in enumerate(axes):
            if along == 0 and unit:
                x = arrays[i].view(torch.uint8) if arrays[i].element_size() == 1 else arrays[i]
                used, padding = x.tensor_split([rows // unit], axis)
                used = _dtensor.swapped(used.movedim(axis, 0), ranks, sequences).movedim(0, axis)
                arrays[i] = torch.cat([used, padding], axis).contiguous().view(arrays[i].dtype)
    return tuple(arrays)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: DTensor, layout: Layout, sender: Sender, sequences: int) -> DTensor:
        ctx.placements, source, group = x.placements, (as_rows(x.to_local()),), sender.group
        rows, features = source[0].shape
        (maxima,) = global_maxima(LAYER_HOST, group, [(sender, source)])
        copies = sender(LAYER_HOST, source, None, None, maxima)[0]
        whole = Whole(LAYER_HOST, sender, copies, None, rows, None)
        stored = *whole.rows(), *(whole.cols(features) if layout.second else ABSENT)
        stored = _in_order(stored, layout, rows * group.size, group.size, sequences)
        codes = QuantizedTensor._make(layout, stored, x.dtype, x.shape)
        return DTensor.from_local(codes, x.device_mesh, [Replicate()])

    @staticmethod
    def backward(ctx: Any, g: DTensor) -> tuple[Tensor | None, ...]:
        return g.redistribute(placements=ctx.placements), None, None, None


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _gather(x: DTensor, key: str, sequences: int) -> Tensor:
    group = _dtensor.group_of(x)
    if not is_real(x._local_tensor):
        _check(None, x, key)
    plan = device_capabilities(x.device).admit(_context.SETTINGS[key])
    if plan.fprop is None:
        return x.redistribute(placements=[Replicate()])
    layout = Layout.of_input(plan, torch.is_grad_enabled())
    casts = layout.first.standalone(), layout.second and layout.second.standalone()
    rows = math.prod(x.shape[:-1]) // group.size
    sender = Sender.of(Quantizer(casts, 0, PLAIN), group, rows, together=True)
    if any(sender.cut):
        return x.redistribute(placements=[Replicate()])
    return _Gather.apply(x, layout, sender, sequences)  # type: ignore[no-any-return, no-untyped-call]


def _check(seen: set[Any] | None, x: DTensor, key: str) -> None:
    split = Split(_dtensor.group_of(x), COLUMN)
    _splitting.check_call(seen, split, (key,), (x, None, None, None), False)


def gather(x: DTensor, seen: set[Any]) -> Tensor:
    """`x` on every rank: as codes, where the recipe in force and its shards allow."""
    key, sequences = active_key(), _dtensor.sequences(x, x.placements[0])
    if key is None or key.endswith(_context.BY_NAME) or not sequences:
        return x.redistribute(placements=[Replicate()])
    if not is_tracing():
        _check(seen, x, key)
    return _gather(x, key, sequences)  # type: ignore[no-any-return]
