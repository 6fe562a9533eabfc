"""A quantized weight's entry in a fresh state dict."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

_NOT_WRITES = "requires_grad_", "detach_", "share_memory_"


def _writes(name: str) -> bool:
    in_place = name.endswith("_") and not name.endswith("__") and name not in _NOT_WRITES
    return in_place or name == "__setitem__"


def _writes_bytes(name: str, args: Any) -> bool:
    """Whether it is a loader filling in codes that were stored."""
    match name, args:
        case ("copy_", (_, Tensor() as source, *_)) | ("__setitem__", (_, _, Tensor() as source)):
            return source.dtype is torch.uint8 and not isinstance(source, Codes)
    return False


class Codes(Tensor):
    """Reads, copies and saves as the plain uint8 tensor. Values written to it go to the weight.

    Weight converters write through `state_dict()[key].data[:n] = w`. So each view of the codes
    remembers how to take the same view of the weight.
    """

    _values: Callable[[], Tensor]

    @staticmethod
    def of(codes: Tensor, values: Callable[[], Tensor]) -> "Codes":
        made = codes.as_subclass(Codes)
        made._values = values
        return made

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        subject = args[0] if args else kwargs.get("tensor")  # As `torch.nn.init` passes it.

        def on_values() -> Any:
            given, named = tree_map_only(Codes, lambda codes: codes._values(), (args, kwargs))
            with torch.no_grad():
                return func(*given, **named)

        def is_view(x: Any) -> bool:
            plain = type(x) is Tensor and x.dtype is torch.uint8
            return plain and torch._C._is_alias_of(x, subject)  # type: ignore[attr-defined]

        if isinstance(subject, Codes) and _writes(name) and not _writes_bytes(name, args):
            on_values()
            return subject
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)
            if not isinstance(subject, Codes):
                return result
            if type(result) is tuple and all(map(is_view, result)):
                parts = enumerate(result)
                return tuple(cls.of(x, lambda i=i: on_values()[i]) for i, x in parts)  # type: ignore[misc]
            return cls.of(result, on_values) if is_view(result) else result

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The weight's values."""
        values = self._values().dequantize(dtype=dtype)  # type: ignore[call-arg]
        return values.detach()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.as_subclass(Tensor))

    def __format__(self, spec: str) -> str:
        return format(self.as_subclass(Tensor), spec)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self.as_subclass(Tensor), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)
