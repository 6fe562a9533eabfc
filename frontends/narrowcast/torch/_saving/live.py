"""A quantized weight's entries in a fresh state dict.

They read, copy and save as plain tensors. But scripts take every entry for a parameter's values,
so these know which weight they belong to.
"""

import copy
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from narrowcast_core.checks import UnsupportedError

WAY_OUT = (
    "To average, cast or mix state dicts, first pass them through "
    "narrowcast.torch.checkpoints.dequantize_state_dict"
)
_WRONG = "a quantized weight's stored codes or scales gives wrong weights"
_NOT_WRITES = "requires_grad_", "detach_", "share_memory_"
_BLENDS = {"add", "mul", "multiply", "div", "divide", "true_divide", "lerp", "addcmul", "neg"}
_ARITHMETIC = {*_BLENDS, "sub", "rsub", "subtract", "matmul"}
"""Differences of the raw numbers are how state dicts are compared, and so draw no warning."""
_ALIASES = "detach", "__get__"
_CASTS = "to", "type", "half", "bfloat16"


def _operation(name: str) -> str:
    return name.removeprefix("_foreach_").strip("_")


def _writes(name: str) -> bool:
    in_place = name.endswith("_") and not name.endswith("__") and name not in _NOT_WRITES
    return in_place or name == "__setitem__"


def _is_bytes(x: Any) -> bool:
    return type(x) is Entry or (
        isinstance(x, Tensor) and type(x) is not Codes and x.dtype is torch.uint8
    )


def _warn(what: str) -> None:
    warnings.warn(f"{what} {_WRONG}. {WAY_OUT}", RuntimeWarning, stacklevel=4)


class Entry(Tensor):
    """Any of the weight's arrays but its first codes."""

    _kin: Mapping[str, Tensor]
    """All of the weight's arrays, by suffix. Empty for a part of the codes."""

    @classmethod
    def of(cls, array: Tensor, kin: Mapping[str, Tensor]) -> Self:
        made = array.as_subclass(cls)
        made._kin = kin
        return made

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return cls._call(func, getattr(func, "__name__", ""), args, kwargs or {})

    @staticmethod
    def _call(func: Any, name: str, args: Any, kwargs: Any) -> Any:
        subject = args[0] if args else None
        blends = _operation(name) in _BLENDS or any(type(x) is _Blend for x in args)
        if blends and _writes(name) and type(subject) is Entry:
            raise UnsupportedError(f"arithmetic on {_WRONG}. {WAY_OUT}")
        if _operation(name) in _BLENDS:
            _warn("arithmetic on")
        result = func(*args, **kwargs)
        if _operation(name) in _BLENDS and not _writes(name) and type(result) is Tensor:
            return _Blend.of(result, {})
        if type(result) is not Tensor or type(subject) is not Entry:
            return result
        if name in _CASTS and result.is_floating_point() and result.itemsize < subject.itemsize:
            _warn("casting")
        return Entry.of(result, subject._kin) if name in _ALIASES else result

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.as_subclass(Tensor))

    def __format__(self, spec: str) -> str:
        return format(self.as_subclass(Tensor), spec)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self.as_subclass(Tensor), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)


class _Blend(Entry):
    """What arithmetic made of an entry. It may not be written back into a model."""


class Codes(Entry):
    """Under the weight's own key. Writes and arithmetic act on the weight's values.

    Weight converters write through `state_dict()[key].data[:n] = w`. So each view of the codes
    remembers how to take the same view of the weight.
    """

    _values: Callable[[], Tensor]
    _filled: Callable[[], None]
    """Tells the weight that a loader has written its codes."""

    def standing_for(self, values: Callable[[], Tensor], filled: Callable[[], None]) -> Self:
        self._values, self._filled = values, filled
        return self

    @staticmethod
    def _call(func: Any, name: str, args: Any, kwargs: Any) -> Any:
        subject = args[0] if args else kwargs.get("tensor")  # As `torch.nn.init` passes it.
        with_bytes = any(map(_is_bytes, tree_leaves((args, kwargs))))  # As from a loader.

        def on_values() -> Any:
            given, named = tree_map_only(Codes, lambda codes: codes._values(), (args, kwargs))
            with torch.no_grad():
                return func(*given, **named)

        def is_view(x: Any) -> bool:
            plain = type(x) is Tensor and x.dtype is torch.uint8
            return plain and torch._C._is_alias_of(x, subject)  # type: ignore[attr-defined]

        def view(x: Tensor, values: Callable[[], Tensor]) -> Tensor:
            made = Codes.of(x, subject._kin if name in _ALIASES else {})
            return made.standing_for(values, subject._filled)

        filled = with_bytes and name in ("copy_", "__setitem__")
        if isinstance(subject, Codes) and _writes(name) and not filled:
            on_values()
            return subject
        if _operation(name) in _ARITHMETIC and not with_bytes:
            return on_values()
        if _operation(name) in _BLENDS:
            _warn("arithmetic on")
        result = func(*args, **kwargs)
        if not isinstance(subject, Codes):
            return result
        if filled:
            subject._filled()
        if type(result) is not tuple or not all(map(is_view, result)):
            return view(result, on_values) if is_view(result) else result
        if name in ("split", "chunk") and len(parts := on_values()) != len(result):
            return parts  # The weight has more columns than the codes.
        return tuple(view(x, lambda i=i: on_values()[i]) for i, x in enumerate(result))  # type: ignore[misc]

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The weight's values."""
        values = self._values().dequantize(dtype=dtype)  # type: ignore[call-arg]
        return values.detach()


def _same(a: Tensor, b: Tensor) -> bool:
    if a.is_meta or b.is_meta or (a.device, a.data_ptr()) == (b.device, b.data_ptr()):
        return True
    return torch.equal(a.contiguous().view(torch.uint8).to(b.device), b.view(torch.uint8))


def stranger(found: Mapping[str, Tensor]) -> str | None:
    """The suffix of an array that is known to belong to another weight than the others do."""
    kin = next((x._kin for x in found.values() if isinstance(x, Entry) and x._kin), {})
    return next((end for end in found if end in kin and not _same(found[end], kin[end])), None)
