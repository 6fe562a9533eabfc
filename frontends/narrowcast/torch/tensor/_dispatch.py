"""PyTorch's operators on quantized tensors.

Views, copies and moves keep the codes. An operator that writes to one works on its values, which
are then quantized again. All the others see the dequantized tensor.
"""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from narrowcast.torch._callers import running
from narrowcast.torch.tensor import _ddp
from narrowcast.torch.tensor._storage import Initial, Storage, own_memory
from narrowcast_core.checks import UnsupportedError

aten = torch.ops.aten
_HANDLERS: dict[Any, Callable[..., Any]] = {}
_SHAPE_ONLY = {
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like),
    *(aten.rand_like, aten.randn_like, aten.randint_like),
    *(aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones, aten.new_full),
}
_INCREMENTS = "add", "sub", "lerp", "adam", "sgd", "adagrad"
"""Parts of the names of the operators that optimizers update with."""


class RoundedUpdateWarning(RuntimeWarning):
    """Something was added to a quantized tensor in place, where a small change is lost."""


def _handles(*operators: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(handler: Callable[..., Any]) -> Callable[..., Any]:
        _HANDLERS.update(dict.fromkeys(operators, handler))
        return handler

    return register


def _with_codes(x: Storage) -> Storage | None:
    """`x` as a tensor whose arrays a copy can take, if there is one."""
    if x._is_shard():
        return x
    q = None if x._stands_in else x._resolve()
    return x._wrap(q) if q else None


@_handles(aten.clone.default)
def _clone(x: Storage, memory_format: torch.memory_format | None = None) -> Tensor:
    held = _with_codes(x)
    if held is None or memory_format not in (None, torch.preserve_format, torch.contiguous_format):
        return x._read(x.dtype).clone(memory_format=memory_format)
    return held._map(own_memory)


@_handles(aten._to_copy.default)
def _to_copy(x: Storage, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    """Another dtype gives plain values, which is what whoever asks for one goes on to need."""
    held = _with_codes(x)
    if held is None or dtype not in (None, x.dtype):
        return aten._to_copy(x._read(dtype or x.dtype), **options)  # type: ignore[no-any-return]
    options["memory_format"] = torch.contiguous_format
    made = held._map(lambda array: aten._to_copy(array, **options))
    if x._initial and made.device != x.device and not x._window:  # As FSDP moves a parameter.
        made._initial = Initial(x._initial.values)
    return made


@_handles(aten.copy_.default)
def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if isinstance(target, Storage):
        if sync := _ddp.first_sync():
            _ddp.receive(target, *sync)
        else:
            target._write(source)
        return target
    assert isinstance(source, Storage)
    if target.is_meta:
        return target
    return target.copy_(source._read(target.dtype), non_blocking)


@_handles(aten._pin_memory.default)
def _pin_memory(x: Storage, *options: Any) -> Tensor:
    return x._map(lambda array: aten._pin_memory(array, *options))


@_handles(aten.is_pinned.default)
def _is_pinned(x: Storage, *options: Any) -> bool:
    return bool(aten.is_pinned(x._arrays()[0], *options))


@_handles(aten.record_stream.default)
def _record_stream(x: Storage, stream: Any) -> None:
    for array in x._arrays():
        if array is not None:
            array.record_stream(stream)


@_handles(aten.is_same_size.default)
def _is_same_size(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape


@_handles(aten.detach_.default)
def _detach(x: Storage) -> Tensor:
    return x


@_handles(aten.erfinv_.default)
def _erfinv(x: Storage) -> None:
    """Older `trunc_normal_`s pass through it, where a value rounded to 1 becomes infinite."""
    raise UnsupportedError(
        "trunc_normal_ and erfinv_ cannot work in a quantized tensor's few bits; "
        "give the layer an init_method, or fill a plain tensor and pass it to quantize_()"
    )


def _stand_in(x: Storage) -> Tensor:
    """A tensor on the meta device that is the same view."""
    return x._part(torch.empty(x._whole().shape, dtype=x.dtype, device="meta"))


def _view(func: Any, x: Storage, args: Any, kwargs: Any) -> Any:
    if func in (aten.detach.default, aten.alias.default):
        return x._alias()
    views = func(_stand_in(x), *args, **kwargs)
    if any(view.dtype != x.dtype for view in tree_leaves(views)):
        raise UnsupportedError(
            "a quantized tensor cannot be viewed as another dtype; use codes() or dequantize()"
        )
    return tree_map_only(Tensor, x._viewed_as, views)


def _written(schema: Any, args: Any, kwargs: Any) -> list[Any]:
    given = dict(zip((a.name for a in schema.arguments), args, strict=False)) | kwargs
    return [given.get(a.name) for a in schema.arguments if a.alias_info and a.alias_info.is_write]


def _mutate(func: Any, args: Any, kwargs: Any, written: Any) -> Any:
    targets = [x for x in tree_leaves(written) if isinstance(x, Storage)]
    if targets and torch.Tag.inplace_view in func.tags:
        raise UnsupportedError(
            f"{func} cannot change a quantized tensor's shape in place; take a view instead"
        )
    if targets and any(word in func._schema.name for word in _INCREMENTS):
        warnings.warn(
            "an in-place update of a quantized tensor is rounded to its few bits, so small steps "
            "are lost. Train quantized weights with "
            "narrowcast.torch.optimizers.FusedAdam(..., master_weights=True) or FusedSGD, "
            "or keep the weights in high precision",
            RoundedUpdateWarning,
            stacklevel=4,
        )
    # Views of one tensor share its values.
    owners = {id(x._arrays()[0]): x for x in targets}
    bases = {key: x._whole().dequantize().reshape(x._extent()) for key, x in owners.items()}
    originals: dict[int, Storage] = {}

    def plain(x: Storage) -> Tensor:
        if (base := bases.get(id(x._arrays()[0]))) is None:
            return x._read(x.dtype)
        part = x._part(base.view(x._whole().shape))
        originals[id(part)] = x
        return part

    args, kwargs = tree_map_only(Storage, plain, (args, kwargs))
    result = func(*args, **kwargs)
    if targets and func.namespace == "c10d":
        torch.distributed.Work.unbox(tree_leaves(result)[-1]).wait()
        if _ddp.first_sync():
            owners.clear()  # A `copy_` follows.
    for key, x in owners.items():
        x._write_whole(bases[key])
    return tree_map_only(Tensor, lambda y: originals.get(id(y), y), result)


def run(func: Any, args: Any, kwargs: Any) -> Any:
    if handler := _HANDLERS.get(func):
        return handler(*args, **kwargs)
    if func.is_view and func._can_decompose():
        # In inference mode `to`, `reshape` and `contiguous` arrive whole, and they may copy.
        return func.decompose(*args, **kwargs)
    if (func.is_view or func is aten._unsafe_view.default) and isinstance(args[0], Storage):
        # A view shares its base's version counter, which an inference tensor cannot.
        outlives = torch.is_inference_mode_enabled() and not args[0].is_inference()
        with torch.inference_mode(False) if outlives else contextlib.nullcontext():
            views = _view(func, args[0], args[1:], kwargs)
        return return_and_correct_aliasing(func, args, kwargs, views)
    if func.overloadpacket in _SHAPE_ONLY and not func._schema.is_mutable:
        x = args[0]
        return func(
            x._arrays()[0].new_empty((), dtype=x.dtype).expand(x.shape), *args[1:], **kwargs
        )
    if func._schema.is_mutable:
        return _mutate(func, args, kwargs, _written(func._schema, args, kwargs))
    if func.namespace == "c10d" and func._schema.name.endswith("_"):
        if running(_ddp.ZERO, "_broadcast_params_from_rank"):
            return _ddp.broadcast(args[0][0], *args[1:])
        return _mutate(func, args, kwargs, args[0])  # A collective's schema does not say so.
    args, kwargs = tree_map_only(Storage, lambda x: x._read(x.dtype), (args, kwargs))
    return func(*args, **kwargs)
