"""A quantized weight as plain tensors: its codes under its own key, and the rest beside them."""

import importlib
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

from narrowcast.torch._host import dtype_name
from narrowcast.torch._layer_host import LAYER_HOST
from narrowcast.torch._saving.live import WAY_OUT, Codes, Entry, stranger
from narrowcast.torch.tensor._storage import Initial
from narrowcast.torch.tensor._tensor import QuantizedTensor, local
from narrowcast_core.formats import FLOAT_MAX
from narrowcast_core.host import Spec
from narrowcast_core.quantized import Quantized, as_matrix
from narrowcast_core.stored_format import ARRAYS, CheckpointError, Header

HEADER = ".header"
SUFFIXES = "", *(f".{name}" for name in ARRAYS[1:])
_INCOMPLETE = (
    "A quantized weight needs all of its keys: rename or filter them together, and give a "
    "sharded checkpoint's index to narrowcast.torch.checkpoints.load"
)


def describe(value: object) -> str:
    if not isinstance(value, Tensor):
        return type(value).__name__
    return f"{value.dtype} {tuple(value.shape)}"


def as_bytes(x: Tensor) -> bytes:
    return bytes(x.detach().cpu().numpy().tobytes())


def from_bytes(data: bytes) -> Tensor:
    if not data:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def as_saved(name: str, spec: Spec) -> Spec:
    """Codes get a third axis, so that no stock layer can take them for its weight."""
    if not name.endswith("codes"):
        return spec
    return Spec((spec.shape[0], spec.shape[1] // 16, 16), "uint8")


def view(x: Tensor, spec: Spec) -> Tensor:
    return x.detach().contiguous().view(getattr(torch, spec.dtype)).view(spec.shape)


def _sharded() -> Any:
    """It imports this module."""
    return importlib.import_module("narrowcast.torch._saving.sharded")


def entries(key: str, weight: Any) -> dict[str, Tensor]:
    """They alias `weight`. The header is new each time, since a loader may fill it in."""
    if local(weight) is not weight:
        return _sharded().entries(key, weight)  # type: ignore[no-any-return]
    weight = weight.detach()
    if (q := weight._resolve()) is None:
        return {key: weight.dequantize()}
    header = Header.of(q)
    arrays = zip(ARRAYS, SUFFIXES, q._stored, header.stored(), strict=True)
    kin = {end: view(x, as_saved(name, spec)) for name, end, x, spec in arrays if spec}
    found: dict[str, Tensor] = {key + end: Entry.of(x, kin) for end, x in kin.items()}
    found[key] = Codes.of(kin[""], kin).standing_for(
        lambda: weight, lambda: weight._forget_initial()
    )
    return found | {key + HEADER: from_bytes(header.encode()).clone()}


def read_header(key: str, value: object) -> Header:
    if not isinstance(value, Tensor) or value.dtype is not torch.uint8 or value.is_meta:
        raise CheckpointError(f"{key} must be a uint8 tensor with data; got {describe(value)}")
    return Header.decode(as_bytes(value), key)


def _array(key: str, value: object, saved: Spec | None) -> None:
    if saved is None and value is not None and not isinstance(value, Entry):  # As `update` leaves.
        raise CheckpointError(f"{key} does not belong to the weight that its header describes")
    if saved is None:
        return
    if value is None:
        raise CheckpointError(f"{key} is missing from the state dict. {_INCOMPLETE}")
    if not isinstance(value, Tensor) or (value.shape, dtype_name(value.dtype)) != saved:
        raise CheckpointError(
            f"{key} is truncated, or was cast or replaced: its header calls for "
            f"torch.{saved.dtype} {saved.shape}; got {describe(value)}. {WAY_OUT}"
        )


def _joined(key: str, found: Mapping[str, Any]) -> Tensor:
    """`found` is by suffix."""
    if HEADER not in found:
        raise CheckpointError(f"{key} holds codes, but {key}{HEADER} is missing. {_INCOMPLETE}")
    if any(local(x) is not x for x in found.values()):
        raise CheckpointError(
            f"{key} is a shard. For the whole weight, use get_model_state_dict with "
            "StateDictOptions(full_state_dict=True), of torch.distributed.checkpoint.state_dict"
        )
    header = read_header(key + HEADER, found[HEADER])
    specs = header.stored()
    for name, end, spec in zip(ARRAYS, SUFFIXES, specs, strict=True):
        _array(key + end, found.get(end), spec and as_saved(name, spec))
    ends = dict(zip(SUFFIXES, specs, strict=True))
    if (odd := stranger({end: found[end] for end in ends if ends[end]})) is not None:
        raise CheckpointError(
            f"{key}{odd} was replaced without the weight's other keys, and codes are wrong under "
            f"other scales. Replace {key} and all of {key}.* together. {WAY_OUT}"
        )
    stored = tuple(
        spec and view(found[end].as_subclass(Tensor).to(found[""].device), spec)
        for end, spec in ends.items()
    )
    q = Quantized(header.layout, header.spec, LAYER_HOST, stored, header.split)
    if as_matrix(q.shape, header.split) != as_matrix(q.shape):  # Only JAX divides axes otherwise.
        return q.dequantize()  # type: ignore[no-any-return]
    return QuantizedTensor._wrap(q)


def join(state_dict: MutableMapping[str, Any], key: str) -> None:
    """Replaces a weight's entries by one quantized tensor. Values put under `key` stay.

    If `key` was removed, the others go with it, and the weight is missing as a plain one would be.
    """
    ends = *SUFFIXES[1:], HEADER
    found = {end: state_dict.pop(key + end) for end in ends if key + end in state_dict}
    value = state_dict.get(key)
    if isinstance(value, Tensor) and value.dtype is torch.uint8:
        state_dict[key] = _joined(key, found | {"": value})


def join_for(state_dict: MutableMapping[str, Any], key: str, own: Tensor) -> None:
    """`join`, to be loaded into `own`."""
    if local(own) is own:
        join(state_dict, key)
    else:
        _sharded().join(state_dict, key, own)


def all_joined(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """With no model to go by, a weight is known by the keys beside it that are not a module's."""
    joined = dict(state_dict)
    for name in state_dict:
        key, _, end = name.rpartition(".")
        ours = f".{end}" in (*SUFFIXES, HEADER) and name in joined
        if ours and (key in state_dict or (end == "header" and _is_header(state_dict[name]))):
            join(joined, key)
    return joined


def _is_header(value: object) -> bool:
    is_bytes = isinstance(value, Tensor) and value.dtype is torch.uint8 and value.dim() == 1
    return is_bytes and b'"narrowcast"' in as_bytes(value[:64])  # type: ignore[index]


def to_assign(own: Tensor, given: Tensor) -> Tensor:
    """`given` keeps its device and dtype, but how the weight is held is the model's choice."""
    if local(own) is not own:
        return _sharded().to_assign(own, given)  # type: ignore[no-any-return]
    if not isinstance(own, QuantizedTensor):
        return given.detach().dequantize() if isinstance(given, QuantizedTensor) else given
    if isinstance(given, QuantizedTensor) and given._layout == own._layout and not given._window:
        made = given._with(given._arrays())
    else:
        dtype = given.dtype if dtype_name(given.dtype) in FLOAT_MAX else own.dtype
        made = own._blank(own._layout, own.shape, dtype, given.device).quantize_(given)
    made._initial = own._initial and Initial()
    return made
