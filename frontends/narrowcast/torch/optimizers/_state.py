"""One parameter's state: plain tensors in its shape, and the scales of those that have any."""

from collections.abc import Mapping, MutableMapping
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from narrowcast.torch._host import HOST, dtype_name
from narrowcast.torch._upload import is_capturing
from narrowcast.torch.optimizers import _sharded
from narrowcast.torch.tensor import _sharing
from narrowcast.torch.tensor._tensor import QuantizedTensor, is_quantized, local
from narrowcast_core.checks import UnsupportedError
from narrowcast_core.host import check_float
from narrowcast_core.layout import Layout
from narrowcast_core.numerics import narrow
from narrowcast_core.quantized import store

State: TypeAlias = MutableMapping[str, Any]
MASTER, COUNT, SCALE = "master_param", "step", "_scale"


class Precision(NamedTuple):
    moments: Mapping[str, torch.dtype]
    master_weights: bool
    master_dtype: torch.dtype = torch.float32
    remainders: bool = False

    def of_master(self, param: Tensor) -> torch.dtype | None:
        """A quantized weight always has one, and an fp32 weight is its own."""
        if is_quantized(param):
            return self.master_dtype
        if not self.master_weights or param.dtype is torch.float32:
            return None
        split = self.remainders and param.dtype is torch.bfloat16
        return torch.int16 if split else self.master_dtype


def is_own_master(param: Tensor) -> bool:
    return param.dtype is torch.float32 and not is_quantized(param)


def is_plain(x: Tensor) -> bool:
    """Whether its values lie at its address."""
    own: Any = type(x).__torch_dispatch__
    return x.layout is torch.strided and own is Tensor.__torch_dispatch__


def local_state(param: Tensor, state: Any) -> State:
    if type(state) is not dict or not _sharded.is_sharded(param):
        return state  # type: ignore[no-any-return]
    return _sharded.LocalState(param, state, (COUNT, SCALE))


def check_parameter(param: Tensor) -> None:
    param = local(param)
    check_float("a parameter", dtype_name(param.dtype))
    if isinstance(param, QuantizedTensor):
        if param._window and not param._is_shard():
            raise UnsupportedError(
                "a parameter is a view of a quantized tensor; optimize the whole tensor instead"
            )
    elif not is_plain(param):
        raise UnsupportedError(
            f"the fused optimizers take dense tensors and quantized weights, not a "
            f"{type(param).__name__} with layout {param.layout}; use torch.optim for it"
        )


def stamp(param: Tensor) -> tuple[int, int]:
    """Changes when the weight is written to, or replaced."""
    part = local(param)
    held = part._codes if isinstance(part, QuantizedTensor) else part  # type: ignore[attr-defined]
    # All ranks must see a change alike, and an empty shard has no address.
    return held._version, held.data_ptr() if part is param else param._version


def refuse_capture(device: torch.device) -> None:
    """To be called before making or moving anything that must last from step to step."""
    if is_capturing(device):
        raise RuntimeError(
            "the optimizer would make its state inside a CUDA graph, and reset it at each replay; "
            "take one step before the capture, with gradients for the same parameters, and from "
            "then on change a learning rate only in place, with fill_"
        )


def read(state: State, name: str) -> Tensor:
    """As fp32: the tensor itself, if that is how it is stored."""
    return narrow.widen(HOST, state[name], state.get(name + SCALE))  # type: ignore[no-any-return]


def encode(name: str, values: Tensor, dtype: torch.dtype) -> State:
    """New tensors that hold `values`, to the nearest."""
    wide = values.detach().to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    stored, scale = narrow.narrow(HOST, wide, dtype_name(dtype), None, name == "exp_avg_sq")
    return {name: stored} if scale is None else {name: stored, name + SCALE: scale}


def assign(state: State, new: State) -> None:
    """In place where it can be, since a CUDA graph may hold the addresses."""
    for name, value in new.items():
        old = state.get(name)
        if isinstance(old, Tensor) and (old.shape, old.dtype) == (value.shape, value.dtype):
            old.copy_(value)
        else:
            state[name] = value


def zeros(param: Tensor, name: str, dtype: torch.dtype) -> State:
    refuse_capture(param.device)
    made = {name: torch.zeros(param.shape, dtype=dtype, device=param.device)}
    if scale := narrow.scale_spec(HOST.spec(made[name])):
        made[name + SCALE] = torch.ones(scale.shape, dtype=torch.uint8, device=param.device)
    return made


def complete(param: Tensor, state: State, precision: Precision, moments: tuple[str, ...]) -> None:
    """Adds what is missing."""
    param, state = local(param), local_state(param, state)
    check_parameter(param)
    for name in moments:
        dtype = precision.moments[name]
        if name not in state:
            state.update(zeros(param, name, dtype))
        elif _is_foreign(state, name, dtype):  # Megatron-LM puts `zeros_like(param)` there.
            refuse_capture(param.device)
            state.update(encode(name, state[name], dtype))
    if is_own_master(param):
        if precision.master_weights:
            state[MASTER] = param.detach()
        state.pop(MASTER + SCALE, None)
        return
    if MASTER in state and state[MASTER].dtype is torch.int16 and not _takes_remainder(param):
        del state[MASTER]
    if MASTER not in state and (kind := precision.of_master(param)):
        refuse_capture(param.device)
        split = kind is torch.int16
        state.update(zeros(param, MASTER, kind) if split else encode(MASTER, _best(param), kind))


def _is_foreign(state: State, name: str, dtype: torch.dtype) -> bool:
    """Whether it holds bare values, which are not how `dtype` is stored."""
    x = state[name]
    bare = x.is_floating_point() and name + SCALE not in state
    return bool(bare and (x.dtype is not dtype or dtype_name(dtype) in narrow.SCALED))


def _takes_remainder(param: Tensor) -> bool:
    return param.dtype is torch.bfloat16 and not isinstance(param, QuantizedTensor)


def _best(param: Tensor) -> Tensor:
    """The most exact values of the weight that are known."""
    if not isinstance(param, QuantizedTensor):
        return param
    initial = param._initial.values if param._initial else None
    if initial is None:
        return param._read(torch.float32)
    source = initial.pin_memory() if param.is_cuda else initial
    return source.to(param.device, non_blocking=True)


def follow(param: Tensor, state: State) -> None:
    """After a write to the weight: a master value that no longer rounds to it gives way to it.

    So the model and the optimizer can be loaded in either order, and an edit is never undone.
    """
    param, state = local(param), local_state(param, state)
    if MASTER not in state or state[MASTER].dtype is torch.int16 or is_own_master(param):
        return
    master, values = read(state, MASTER).to(param.device), _best(param)
    agrees = _agrees(param, master)
    # Among mostly new values, agreement is chance. And a zero that an edit left must stay one.
    kept = agrees.all() | (agrees & (2 * agrees.sum() > agrees.numel()) & (values != 0))
    if isinstance(param, QuantizedTensor):  # New neighbours may bring a finer scale.
        kept &= _agrees(param, torch.where(kept, master, values))
    assign(state, encode(MASTER, torch.where(kept, master, values), state[MASTER].dtype))


def _rounded(
    param: QuantizedTensor, master: Tensor, layout: Layout, multiplier: Tensor | None = None
) -> QuantizedTensor:
    if param._place is None:
        return param._wrap(store(HOST, master, layout, multiplier))
    stored = _sharing.quantize_shard(_sharing.Part(master, param._place), layout, multiplier)
    return param._shard(layout, stored, param.dtype, param._place)


def _agrees(param: Tensor, master: Tensor) -> Tensor:
    if not isinstance(param, QuantizedTensor):
        return master.to(param.dtype) == param
    layout, scale = replace(param._layout, second=None), param._arrays()[1]
    values = param._read(torch.float32)
    # An edit works in the weight's dtype, whose rounding of the amax moves every value a little.
    slack = values.abs() * (torch.finfo(param.dtype).eps / 2 + 2.0**-21)
    agrees: Tensor = (_rounded(param, master, layout)._read(torch.float32) - values).abs() <= slack
    if layout.first.delayed:  # Its scale is either fitted to it, or the one that a step left.
        again = _rounded(param, master, layout, HOST.divide(1.0, scale))
        again._arrays()[1].copy_(scale)
        element = layout.first.element
        reach = scale.reshape(()) * (element.max * (1 + 2.0 ** -(element.mantissa + 2)))
        agrees |= (again._read(torch.float32) == values) & (master.abs() <= reach)
    return agrees
