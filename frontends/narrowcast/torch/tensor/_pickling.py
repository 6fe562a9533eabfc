"""A quantized tensor in `torch.save`: its header and its arrays, which `weights_only` can load.

Saved files name `restore` by this module's path, so neither may ever move.
"""

from typing import Any

import torch
from torch import Tensor

from narrowcast.torch._host import HOST
from narrowcast.torch.tensor._storage import Initial, Window
from narrowcast.torch.tensor._tensor import OWN_FIELDS, QuantizedTensor
from narrowcast_core.host import Spec
from narrowcast_core.stored_format import CheckpointError, Header


def reduce(x: QuantizedTensor) -> tuple[Any, ...]:
    """As PyTorch does, a view is saved with all that it is a view of."""
    header = Header.of(x._whole()).encode().decode().rstrip()
    # `pickle` cannot load FP8.
    arrays = [a.view(torch.uint8) if a is not None and a.itemsize == 1 else a for a in x._arrays()]
    view = x._window and (tuple(x.shape), x.stride(), x._window.offset)
    initial = x._initial and [x._initial.values]
    return restore, (header, arrays, view, x.requires_grad, initial, x._attributes())


def _within(count: int, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> bool:
    last = offset + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    return 0 in shape or (min((offset, *strides)) >= 0 and last < count)


def restore(
    text: str,
    arrays: list[Any],
    view: tuple[Any, ...] | None,
    requires_grad: bool,
    initial: list[Any] | None,
    attributes: dict[str, Any],
) -> Tensor:
    header = Header.decode(text.encode(), "a saved QuantizedTensor")
    specs, dtype = header.stored(), getattr(torch, header.spec.dtype)
    due = [s and Spec(s.shape, "float32" if s.dtype == "float32" else "uint8") for s in specs]
    if (found := [None if array is None else HOST.spec(array) for array in arrays]) != due:
        raise CheckpointError(f"a saved QuantizedTensor is damaged: it holds {found}, not {due}")
    stored = tuple(s and HOST.bitcast(a, s.dtype) for a, s in zip(arrays, specs, strict=True))
    x = QuantizedTensor._make(header.layout, stored, dtype, header.spec.shape)
    if attributes.keys() & OWN_FIELDS or (view and not _within(x.numel(), *view)):
        raise CheckpointError("a saved QuantizedTensor is damaged: it does not fit its arrays")
    if view:
        window = Window(*x._extent(), view[2])
        x = QuantizedTensor._make(header.layout, stored, dtype, view[0], view[1], window)
    x._initial = Initial(initial[0]) if initial else None
    vars(x).update(attributes)
    return x.requires_grad_(requires_grad)


torch.serialization.add_safe_globals([restore])
