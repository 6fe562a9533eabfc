"""Reads the data in a pickle, or in a file of `torch.save`'s, without running any of it.

The opcodes are only parsed. Nothing that they name is imported or called: a name stays a `Name`,
and a call an `Object`. Tensors are built here, from their bytes, after their bounds are checked.
"""

import io
import itertools
import math
import pickletools
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import IO, Any

import torch
from torch import Tensor

from narrowcast.torch._saving.weights import from_bytes

DTYPES = {str(kind): kind for kind in vars(torch).values() if isinstance(kind, torch.dtype)}
_STORAGES = {
    "torch.storage.UntypedStorage": torch.uint8,
    **{f"torch.{name}": kind for kind, name in torch.storage._dtype_to_storage_type_map().items()},
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_EMPTY: dict[str, Callable[[], Any]] = {
    "EMPTY_LIST": list,
    "EMPTY_SET": list,
    "EMPTY_DICT": dict,
    "EMPTY_TUPLE": tuple,
}
_LITERALS = {
    *("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BYTEARRAY8"),
    *("SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8", "SHORT_BINBYTES", "BINBYTES", "BINBYTES8"),
}


@dataclass(frozen=True)
class Name:
    path: str


@dataclass(eq=False, repr=False)
class Object:
    """What calling `path` would have given."""

    path: str
    args: tuple[Any, ...] = ()
    state: Any = field(default_factory=dict)


def _tensor(storage: Tensor, offset: int, size: Any, stride: Any) -> Tensor:
    if type(storage) is not Tensor or math.prod(size) > storage.numel():
        raise ValueError("a tensor is larger than its storage")
    return storage.as_strided(size, stride, offset)  # This checks the bounds.


def _typed(data: bytes, kind: Name) -> Tensor:
    dtype = _STORAGES[kind.path]
    return from_bytes(data).view(dtype) if data else torch.empty(0, dtype=dtype, device="cpu")


def _keep(found: Object) -> Any:
    return found


class _Reader:
    """`steps` bounds the opcodes, and `room` the bytes that are copied out of the arguments."""

    def __init__(self, steps: float, room: int, convert: Callable[[Object], Any]) -> None:
        self._steps, self._room, self._convert = steps, room, convert

    def _spend(self, data: Any) -> None:
        self._room -= len(data)
        if self._room < 0:
            raise ValueError("it expands to more data than it holds")

    def _legacy_storage(self, data: bytes) -> Tensor:
        """Five pickles, of which the fourth names the type; then a count, and the bytes."""
        self._spend(data)
        file = io.BytesIO(data)
        pickles = [self.read(file, lambda key: key) for _ in range(5)]
        storage = _typed(data[file.tell() + 8 :], pickles[3][1])
        if len(storage) != int.from_bytes(file.read(8), "little"):
            raise ValueError("a tensor's data is cut short")
        return storage

    def _call(self, callee: Any, args: tuple[Any, ...]) -> Any:
        match callee.path, args:
            case "collections.OrderedDict", ():
                return {}
            case "torch.Size", (tuple() as sizes,):
                return sizes
            case "_codecs.encode", (str() as text, "latin1"):
                self._spend(text)
                return text.encode("latin1")
            case "builtins.getattr" | "__builtin__.getattr", (Name(path), str() as name):
                return Name(f"{path}.{name}"[-500:])
            case "torch.storage._load_from_bytes", (bytes() as data,):
                return self._legacy_storage(data)
            case "torch._utils._rebuild_tensor_v2", (storage, offset, size, stride, *_):
                return _tensor(storage, offset, size, stride)
            case "torch._utils._rebuild_tensor_v3", (storage, offset, size, stride, _, _, kind, *_):
                return _tensor(storage.view(kind), offset, size, stride)
            case "torch._utils._rebuild_parameter", (data, *_):
                return data
        return self._convert(Object(callee.path, args))

    def read(self, file: IO[bytes], storage: Callable[[Any], Any] | None = None) -> Any:
        """One pickle, of protocol 2 or later."""
        stack: list[Any] = []
        outer: list[list[Any]] = []
        memo: dict[Any, Any] = {}

        def take(count: int | None) -> list[Any]:
            """That many values, or all since the last mark."""
            nonlocal stack
            if count is None:
                values, stack = stack, outer.pop()
                return values
            return [stack.pop() for _ in range(count)][::-1]

        for opcode, argument, _ in pickletools.genops(file):
            self._steps -= 1
            if self._steps < 0:
                raise ValueError("it holds too many objects")
            match name := opcode.name:
                case "PROTO" | "FRAME" | "STOP":
                    pass
                case "MARK":
                    outer.append(stack)
                    stack = []
                case "MEMOIZE" | "BINPUT" | "LONG_BINPUT":
                    memo[len(memo) if argument is None else argument] = stack[-1]
                case "BINGET" | "LONG_BINGET":
                    stack.append(memo[argument])
                case "TUPLE" | "FROZENSET" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                    values = take(int(name[-1]) if name[-1].isdigit() else None)
                    stack.append(tuple(values))
                case "APPEND" | "APPENDS" | "ADDITEMS":
                    values = take(1 if name == "APPEND" else None)
                    if isinstance(stack[-1], list):
                        stack[-1] += values
                case "SETITEM" | "SETITEMS":
                    values = take(2 if name == "SETITEM" else None)
                    _set_items(stack[-1], values)
                case "GLOBAL" | "STACK_GLOBAL":
                    path = ".".join(str(argument).split(" ") if argument else take(2))[:500]
                    stack.append(DTYPES.get(path) or Name(path))
                case "REDUCE" | "NEWOBJ":
                    stack.append(self._call(*take(2)))
                case "BUILD":
                    _set_state(stack.pop(), stack[-1])
                case "BINPERSID" if storage:
                    stack.append(storage(stack.pop()))
                case _ if name in _LITERALS or name in _CONSTANTS:
                    stack.append(_CONSTANTS.get(name, argument))
                case _ if name in _EMPTY:
                    stack.append(_EMPTY[name]())
                case _:
                    raise ValueError(f"the opcode {name} has no place in it")
        (result,) = stack
        return result


def _set_state(state: Any, target: Any) -> None:
    if isinstance(target, Object):
        target.state = state


def _set_items(target: Any, values: list[Any]) -> None:
    """A key that is a container could take without end to hash."""
    if isinstance(target, dict):
        for key, value in zip(*itertools.repeat(iter(values), 2), strict=True):
            target[Object("a key") if isinstance(key, tuple | list | dict) else key] = value


def read(file: IO[bytes], steps: float = math.inf, convert: Callable[[Object], Any] = _keep) -> Any:
    """A pickle or an archive. `convert` may replace each `Object` as it is made.

    Raises ValueError for anything else.
    """
    size = file.seek(0, io.SEEK_END)
    reader = _Reader(steps, 4 * size, convert)
    file.seek(0)
    archived = file.read(2) == b"PK"
    file.seek(0)
    try:
        return _read_archive(reader, file) if archived else reader.read(io.BytesIO(file.read()))
    except ValueError:
        raise
    except Exception as error:  # Damaged data can break any step.
        raise ValueError(f"it is malformed ({type(error).__name__}: {error!s:.200})") from None


def _read_archive(reader: _Reader, file: IO[bytes]) -> Any:
    storages: dict[str, Tensor] = {}
    with zipfile.ZipFile(file) as archive:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}

        def content(name: str) -> bytes:
            if members[name].compress_type != zipfile.ZIP_STORED:
                raise ValueError("it is compressed, which torch.save's files are not")
            reader._spend(data := archive.read(members[name]))
            return data

        def storage(identity: Any) -> Tensor:
            name = "data/" + identity[2]
            if name not in storages:
                storages[name] = _typed(content(name), identity[1])
            return storages[name]

        return reader.read(io.BytesIO(content("data.pkl")), storage)
