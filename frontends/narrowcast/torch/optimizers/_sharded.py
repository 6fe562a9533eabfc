"""DTensor parameters. A step works on this rank's parts, and the state holds them as DTensors."""

import functools
from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor

from narrowcast.torch._host import HOST
from narrowcast.torch.tensor import QuantizedTensor, _sharing
from narrowcast.torch.tensor._tensor import local
from narrowcast_core.host import Arrays
from narrowcast_core.layout import ABSENT
from narrowcast_core.numerics import narrow, standing
from narrowcast_core.sharing import is_apart


def is_sharded(x: Tensor) -> bool:
    return hasattr(x, "_local_tensor")


def like(param: Tensor, part: Tensor) -> Tensor:
    if not is_sharded(param):
        return part
    from narrowcast.torch.distributed import _places

    return _places.like(param, part)


def part_for(param: Any, x: Any) -> Tensor:
    """Of a DTensor, or of a plain tensor in the whole parameter's shape: what this rank steps."""
    if not is_sharded(param) or x.shape != param.shape:
        return x.full_tensor() if is_sharded(x) else x  # type: ignore[no-any-return]
    from torch.distributed.tensor import distribute_tensor

    mesh, placements = param.device_mesh, param.placements
    if not is_sharded(x):
        x = distribute_tensor(x.detach(), mesh, placements, src_data_rank=None)
    elif x.placements != placements:
        x = x.redistribute(mesh, placements)
    part: Any = x._local_tensor
    return part.wait() if hasattr(part, "wait") else part  # type: ignore[no-any-return]


class LocalState(MutableMapping[str, Any]):
    """This rank's parts of a sharded parameter's state. Counts and scales are plain tensors."""

    def __init__(self, param: Tensor, held: dict[str, Any], plain: tuple[str, ...]) -> None:
        self._param, self.held, self._plain = param, held, plain

    def __getitem__(self, name: str) -> Any:
        return local(self.held[name])

    def __setitem__(self, name: str, value: Any) -> None:
        self.held[name] = value if name.endswith(self._plain) else like(self._param, value)

    def __delitem__(self, name: str) -> None:
        del self.held[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.held)

    def __len__(self) -> int:
        return len(self.held)


def spread(scale: Tensor, shape: Sequence[int]) -> Tensor:
    """A narrow state's scale for each value, which unlike its blocks can be sharded anew."""
    return scale.repeat_interleave(narrow.BLOCK)[: torch.Size(shape).numel()].view(tuple(shape))


def is_entangled(weight: Tensor) -> bool:
    """Whether it is a quantized shard whose codes depend on other ranks' values."""
    if not isinstance(weight, QuantizedTensor) or weight._place is None:
        return False
    return not is_apart(weight._layout, weight._place)


def encode(pairs: Sequence[tuple[Any, Any]]) -> Iterator[Arrays]:
    """Each entangled shard's arrays as a step would write them, from a function for its master."""

    def parts(weight: Any, read: Any) -> list[_sharing.Part]:
        return [_sharing.Part(read(), weight._place)]

    found = _sharing.survey([(w._layout, functools.partial(parts, w, read)) for w, read in pairs])
    for (weight, read), notes in zip(pairs, found, strict=True):
        (part,), stored = parts(weight, read), list[Any]()
        for k, cast in enumerate(weight._layout.casts()):
            if not cast.delayed:
                stored += _sharing.encode(part, notes, k)
                continue
            held = weight._arrays()[3 * k + 1]
            scale = standing.next_scale(HOST, held, notes.spanning[k], cast.element.max)
            stored += _sharing.encode(part, notes, k, HOST.divide(1.0, scale))[0], scale, None
        yield (*stored, *ABSENT)[:6]
