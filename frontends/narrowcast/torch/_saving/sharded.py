"""A sharded quantized weight in a state dict: the keys and shapes of the unsharded weight's."""

from collections.abc import MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from narrowcast.torch._host import HOST
from narrowcast.torch._saving import weights
from narrowcast.torch._saving.pieces import Map, Piece
from narrowcast.torch._saving.weights import HEADER, SUFFIXES
from narrowcast.torch.distributed._places import like, place_of
from narrowcast.torch.tensor._tensor import QuantizedTensor, local
from narrowcast_core.host import Spec
from narrowcast_core.place import stored_axes
from narrowcast_core.quantized import recast
from narrowcast_core.stored_format import ARRAYS, CheckpointError, Header


def _header(weight: Any) -> Header:
    shard = weight._local_tensor
    return Header(Spec(tuple(weight.shape), HOST.dtype_name(weight.dtype)), shard._layout)


def entries(key: str, weight: Any) -> dict[str, Tensor]:
    """They alias `weight`, but for the header."""
    # torch.distributed.checkpoint looks up each part of a state dict's key as an attribute.
    vars(weight).update(dict.fromkeys(end[1:] for end in (*SUFFIXES[1:], HEADER)))
    shard, header, found = weight._local_tensor, _header(weight), {}
    place, layout = shard._place, shard._layout
    arrays = shard._arrays(), header.stored(), stored_axes(layout)
    for name, end, x, whole, axes in zip(ARRAYS, SUFFIXES, *arrays, strict=True):
        if whole:
            held = weights.as_saved(name, HOST.spec(x))
            where = Map.of(place, place.cover(layout), axes, whole, held)
            shape = weights.as_saved(name, whole).shape
            found[key + end] = Piece.of(weights.view(x, held), shape, weight.device_mesh, where)
    found[key]._filled = lambda: (
        shard._forget_initial()
    )  # A save would copy a bound method's owner.
    return found | {key + HEADER: weights.from_bytes(header.encode()).clone()}


def _own_shard(key: str, found: dict[str, Any], weight: Any) -> Tensor | None:
    """From entries that lie as the weight's own do, with no collective."""
    shard, header = weight._local_tensor, weights.read_header(key + HEADER, found[HEADER])
    if not isinstance(shard, QuantizedTensor) or header[1:] != _header(weight)[1:]:
        return None
    stored, own = [], entries("", weight)
    for end, mine in zip(SUFFIXES, shard._arrays(), strict=True):
        if mine is not None:
            given: Any = found.get(end)
            due: Any = own[end]
            if not isinstance(given, Piece) or (given._map, given.dtype) != (due._map, due.dtype):
                return None
            mine = weights.view(given._local_tensor, HOST.spec(mine))
        stored.append(mine)
    return shard._with(tuple(stored)) if header.spec.shape == weight.shape else None


def join(state_dict: MutableMapping[str, Any], key: str, weight: Any) -> None:
    """As `weights.join`, for a `weight` that is a DTensor. The codes become a DTensor like it."""
    value = state_dict.get(key)
    if isinstance(value, Tensor) and value.dtype is torch.uint8 and key + HEADER in state_dict:
        ends = [end for end in (*SUFFIXES, HEADER) if key + end in state_dict]
        found = {end: state_dict[key + end] for end in ends}
        if (shard := _own_shard(key, found, weight)) is not None:
            for end in ends[1:]:
                del state_dict[key + end]
            state_dict[key] = like(weight, shard)
            return
        for end, x in found.items():
            if isinstance(x, Piece) and x._map.place != getattr(
                local(weight), "_place", x._map.place
            ):
                raise CheckpointError(
                    f"{key}{end} is another rank's shard, or another mesh's; to load at another "
                    "world size, save and load with torch.distributed.checkpoint"
                )
            state_dict[key + end] = x.full_tensor() if isinstance(x, DTensor) else x
    weights.join(state_dict, key)
    whole, own = state_dict.get(key), local(weight)
    if isinstance(whole, QuantizedTensor) and whole.shape == weight.shape:
        place = place_of(weight.shape, weight.device_mesh, weight.placements)
        if isinstance(own, QuantizedTensor):
            shard = own._wrap(recast(whole._unwrap(), own._layout))._cut(place)
        else:
            shard = whole._read(own.dtype)[slice(*place.spans[0]), slice(*place.spans[1])].clone()
        state_dict[key] = like(weight, shard if own.is_meta else shard.to(own.device))


def gathered(weight: Any) -> Tensor:
    """The whole of a DTensor, as codes if it is held so. Every rank of its mesh must ask."""
    if not isinstance(local(weight), QuantizedTensor):
        return weight.detach().full_tensor()  # type: ignore[no-any-return]
    found: Any = entries("weight", weight)
    state = {key: x.full_tensor() if isinstance(x, Piece) else x for key, x in found.items()}
    weights.join(state, "weight")
    return state["weight"]


def to_assign(own: Any, given: Tensor) -> Tensor:
    """As `weights.to_assign`."""
    shard, values = own._local_tensor, local(given)
    if not isinstance(shard, QuantizedTensor) or not isinstance(given, DTensor):
        return given
    blank = shard._map(lambda x: torch.empty_like(x, device=values.device), values.dtype)
    blank._initial = shard._initial and type(shard._initial)()
    return like(given, blank.quantize_(values))
