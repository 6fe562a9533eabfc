"""Nested state in one safetensors file, and the other files that can be read.

The file's metadata holds a JSON tree, in which each tensor is replaced by its name in the file.
"""

import functools
import json
import os
import pickle
import secrets
import shutil
from collections.abc import Mapping
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from narrowcast._extras import require
from narrowcast.torch._saving import inert, scales, te_weights, weights
from narrowcast.torch._saving.live import Entry
from narrowcast.torch.export._source import read_weight_map
from narrowcast.torch.tensor._tensor import QuantizedTensor
from narrowcast_core.checks import UnsupportedError
from narrowcast_core.stored_format import FORMAT, VERSION, CheckpointError, parse

MODEL = "model"


class _Packer:
    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._names: dict[Any, str] = {}
        self._storages: set[Any] = set()

    def _add(self, name: str, x: Tensor) -> str:
        """Tied tensors are stored once. safetensors takes no others that share memory."""
        ordinary = type(x) in (Tensor, torch.nn.Parameter, scales.Entry) or isinstance(x, Entry)
        if not ordinary or x.is_meta or x.is_sparse:
            raise UnsupportedError(
                f"{name} is a {type(x).__name__} ({x.layout}, on {x.device}), and only dense "
                "tensors with data can be saved. For a sharded model, use "
                "torch.distributed.checkpoint"
            )
        x = x.detach().as_subclass(Tensor)
        storage = x.device, x.untyped_storage().data_ptr()
        view = storage, x.storage_offset(), x.shape, x.stride(), x.dtype
        if view not in self._names:
            while name in self.tensors:
                name += "'"
            self.tensors[name] = (x.clone() if storage in self._storages else x).contiguous()
            self._names[view] = name
            self._storages.add(storage)
            self._storages.add(x)  # Keeps the address from being used again.
        return self._names[view]

    def pack(self, value: Any, name: str) -> Any:
        """The model's tensors go by their keys, and the others by their paths."""
        if isinstance(value, QuantizedTensor):
            return {"quantized": self.pack(weights.entries("weight", value), name)}
        if isinstance(value, Tensor):
            return {"tensor": self._add(name.removeprefix(f"{MODEL}/"), value)}
        if isinstance(value, Mapping):
            items = value.items()
            return {"dict": [[self.pack(k, name), self.pack(v, f"{name}/{k}")] for k, v in items]}
        if isinstance(value, list | tuple):
            packed = [self.pack(item, f"{name}/{i}") for i, item in enumerate(value)]
            return packed if isinstance(value, list) else {"tuple": packed}
        if isinstance(value, torch.dtype):
            return {"dtype": str(value)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, Real):  # NumPy's, as schedulers leave them.
            return int(value) if isinstance(value, Integral) else float(value)
        raise TypeError(
            f"{name} is a {type(value).__name__}, which only a pickle could hold. Use tensors, "
            "numbers, strings, None, and dicts, lists and tuples of those"
        )


def _unpack(node: Any, tensor: Any) -> Any:
    match node:
        case {"quantized": entries}:
            return weights.all_joined(_unpack(entries, tensor))["weight"]
        case {"tensor": str() as name}:
            return tensor(name)
        case {"dict": list() as items}:
            return {_unpack(key, tensor): _unpack(value, tensor) for key, value in items}
        case {"tuple": list() as items}:
            return tuple(_unpack(items, tensor))
        case {"dtype": str() as name}:
            return inert.DTYPES[name]
        case list():
            return [_unpack(item, tensor) for item in node]
        case dict():
            raise ValueError(f"{node!r:.80} stands for nothing")
    return node


def write(path: Path, parts: Mapping[str, Any]) -> None:
    """Whatever happens, `path` is the old file or the whole new one."""
    require("torch", "safetensors")
    from safetensors.torch import save_file

    packer = _Packer()
    packed = {name: packer.pack(part, name) for name, part in parts.items()}
    tree = json.dumps(
        {"format": FORMAT, "version": VERSION, "parts": packed}, separators=(",", ":")
    )
    path = path.resolve()
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; give the name of a file")
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        draft.touch(exist_ok=False)
        mode = draft.stat().st_mode
        save_file(packer.tensors, draft, {"format": "pt", FORMAT: tree})
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.chmod(mode)  # safetensors makes its files private.
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _read_safetensors(path: Path) -> tuple[Any, bool]:
    require("torch", "safetensors")
    from safetensors import safe_open

    with safe_open(path, "pt", "cpu") as file:
        if (tree := (file.metadata() or {}).get(FORMAT)) is None:
            return {key: file.get_tensor(key) for key in file.keys()}, False  # noqa: SIM118
        tensor = functools.cache(file.get_tensor)
        parts = parse(str(path), tree)["parts"]
        # What is not copied into the model is kept, and must not depend on the mapped file.
        owned = functools.cache(lambda name: tensor(name).clone())
        return {k: _unpack(v, tensor if k == MODEL else owned) for k, v in parts.items()}, True


def _read_pickled(path: Path, fnuz: bool) -> Any:
    """Transformer Engine's classes are never looked up, even where they are installed."""
    with path.open("rb") as file:
        try:
            return torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            found = inert.read(file, convert=functools.partial(te_weights.convert, fnuz=fnuz))
    found = tree_map(te_weights.as_buffer, found)
    for leaf in tree_leaves(found):
        if isinstance(leaf, inert.Object | inert.Name):
            raise ValueError(
                f"it holds a pickled {leaf.path}, and pickles are never run; save state dicts of "
                "tensors and plain values"
            )
    return found


def _read_shards(index: Path, fnuz: bool) -> dict[str, Any]:
    """All at once, since a quantized weight's keys may lie in two."""
    merged: dict[str, Any] = {}
    for shard in sorted(set(read_weight_map(index).values())):
        merged |= read(index.parent / shard, fnuz)[0]
    return merged


def read(path: Path, fnuz: bool) -> tuple[Any, bool]:
    """What the file holds, on the CPU, and whether `write` wrote it."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; give its file, or the index of its shards")
    with path.open("rb") as file:
        start = file.read(48)
    try:
        if path.name.lower().endswith(".index.json"):
            return _read_shards(path, fnuz), False
        if start[8:9] == b"{":
            return _read_safetensors(path)
        if start.startswith((b"PK", b"\x80")):
            return _read_pickled(path, fnuz), False
    except (CheckpointError, FileNotFoundError, ImportError, MemoryError):
        raise
    except ValueError as error:
        raise CheckpointError(f"{path} cannot be read: {error}") from None
    except Exception as error:  # Damage can make the readers raise almost anything.
        raise CheckpointError(f"{path} is truncated or damaged: {error!r:.300}") from error
    raise CheckpointError(
        f"{path} is not a safetensors or torch.save file: "
        + (f"it begins {start!r}" if start else "it is empty")
    )
