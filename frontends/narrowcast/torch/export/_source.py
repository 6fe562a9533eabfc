"""A Hugging Face model's files: finding them, checking them, and reading a tensor at a time."""

import json
import os
import zipfile
from collections.abc import Callable
from fnmatch import fnmatch
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from narrowcast._extras import installed, require
from narrowcast.torch._saving import weights as stored
from narrowcast_core.stored_format import ARRAYS, Header

Location: TypeAlias = str | os.PathLike[str]

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
TEMPLATES = "additional_chat_templates"
MAX_JSON_BYTES = 64 << 20
"""The index of a model with a trillion parameters has about 14 MiB."""

WEIGHT_FILES = WEIGHTS, "pytorch_model.bin"
_COMPANIONS = (
    *("*.json", "*.jinja", "*.txt", "*.model", "*.spm", "*.codes", "*.tiktoken", "*.py"),
    *("tokenizer.model*", "LICENSE*", "NOTICE*"),
)
_NOT_COMPANIONS = CONFIG, "*.index.json", "adapter_config.json", "trainer_state.json", ".*"
_MAPPED_BYTES = 64 << 20
"""What has been read of a mapped file stays resident, so after this much it is mapped afresh."""


def index_of(weights: str) -> str:
    return f"{weights}.index.json"


def first_line(error: BaseException) -> str:
    """With the second too, if the first only announces it."""
    lines = [line.strip() for line in str(error).splitlines() if line] or [type(error).__name__]
    return " ".join(lines[: 1 + lines[0].endswith(":")]).removesuffix(".")


def read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"{str(path.parent)!r} has no file {path.name}")
    if (size := path.stat().st_size) > MAX_JSON_BYTES:
        raise ValueError(f"{str(path)!r} has {size} bytes; the limit is {MAX_JSON_BYTES >> 20} MiB")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{str(path)!r} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{str(path)!r} must hold a JSON object; got {type(content).__name__}")
    return content


def read_weight_map(index: Path) -> dict[str, str]:
    """Names are judged as written, since the files of a Hub snapshot are all links out of it."""
    found = read_json(index).get("weight_map")
    if not isinstance(found, dict) or not all(isinstance(name, str) for name in found.values()):
        raise ValueError(f"{str(index)!r} needs a 'weight_map' of tensor names to file names")
    for name in set(found.values()):
        path = PureWindowsPath(name)  # It knows both separators, and drives.
        if path.anchor or ".." in path.parts or not path.parts or "\0" in name:
            raise ValueError(
                f"{str(index)!r} names the shard {name!r}, which is outside the model's folder"
            )
    return found


def _is_hub_name(source: Location) -> bool:
    if not isinstance(source, str) or ("/" in source and Path(source).parent.is_dir()):
        return False
    if not installed("huggingface_hub"):
        raise FileNotFoundError(
            f"there is no folder {source!r}; to fetch a model from the Hugging Face Hub, "
            "install narrowcast[export]"
        )
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    try:
        validate_repo_id(source)
    except ValueError:
        return False
    return True


def _download(name: str) -> Path:
    """Only one form of the weights: a repository often has several."""
    import huggingface_hub

    def fetch(*patterns: str, unless: str | None = None) -> Path:
        try:
            found = huggingface_hub.snapshot_download(
                name, allow_patterns=list(patterns), ignore_patterns=unless
            )
        except Exception as error:
            raise FileNotFoundError(
                f"there is no folder {name!r}, and no model of that name could be fetched from "
                f"the Hugging Face Hub ({first_line(error)})"
            ) from error
        return Path(found)

    folder = fetch(*_COMPANIONS, unless="*/*")
    for weights in WEIGHT_FILES:
        index = folder / index_of(weights)
        shards = set(read_weight_map(index).values()) if index.exists() else {weights}
        if fetch(*shards, f"{TEMPLATES}/*") != folder:
            return _download(name)  # The repository has changed meanwhile.
        if any((folder / shard).exists() for shard in shards):
            break
    return folder


def locate(source: Location) -> Path:
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"source must be a folder or a Hub name; got {type(source).__name__}")
    require("export", "safetensors")
    path = Path(source).expanduser()
    if os.fspath(source) and path.is_dir():
        return path
    if path.is_file():
        raise NotADirectoryError(f"{str(path)!r} is a file; give the folder that has {CONFIG}")
    if not _is_hub_name(source):
        raise FileNotFoundError(f"there is no folder {os.fspath(source)!r}")
    return _download(str(source))


class Entry(NamedTuple):
    shard: str
    shape: tuple[int, ...]


class _Opened(NamedTuple):
    shard: str
    shapes: Callable[[], dict[str, tuple[int, ...]]]
    read: Callable[[str], Tensor]


def _open_safetensors(path: Path, shard: str) -> _Opened:
    from safetensors import safe_open

    file: Any = safe_open(path, "pt")
    return _Opened(
        shard,
        lambda: {name: tuple(file.get_slice(name).get_shape()) for name in file.offset_keys()},
        file.get_tensor,
    )


def _open_pickle(path: Path, shard: str) -> _Opened:
    try:
        held = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # PyTorch's own message advises running the pickle.
        raise ValueError("it is damaged, or holds more than tensors") from error
    if not isinstance(held, dict) or not all(
        isinstance(name, str) and type(value) in (Tensor, torch.nn.Parameter)
        for name, value in held.items()
    ):
        raise ValueError("it is not a flat dict of plain tensors")
    return _Opened(
        shard,
        lambda: {name: tuple(tensor.shape) for name, tensor in held.items()},
        lambda name: held[name].detach().clone(),  # Tied tensors share their memory.
    )


class Source:
    """A model's folder. Every shard is checked as it is opened, before any tensor is read."""

    def __init__(self, source: Location) -> None:
        self.folder = locate(source)
        self.config = read_json(self.folder / CONFIG)
        self._opened: _Opened | None = None
        self._mapped = 0
        shards, named = self._listing()
        self.entries: dict[str, Entry] = {}
        """In the order of the files. As in transformers, one that the index omits still counts."""
        for shard in shards:
            for name, shape in self._open(shard).shapes().items():
                if name in self.entries and name not in named:
                    raise ValueError(f"{name!r} is in two shards, and the index names neither")
                if named.get(name, shard) == shard:
                    self.entries[name] = Entry(shard, shape)
        if lost := next((name for name in named if name not in self.entries), None):
            raise ValueError(f"the index puts {lost!r} in {named[lost]!r}, which does not hold it")
        self.held: dict[str, dict[str, Entry]] = {}
        """The weights that are in narrowcast's own stored format, each with its arrays."""
        for name in list(self.entries):
            if name + stored.HEADER in self.entries and name in self.entries:
                self._join(name)
        self.close()

    def _join(self, name: str) -> None:
        key = name + stored.HEADER
        shape = Header.decode(stored.as_bytes(self.read(key)), key).spec.shape
        beside = [
            each for each in (key, *(f"{name}.{end}" for end in ARRAYS)) if each in self.entries
        ]
        self.held[name] = {name: self.entries[name]} | {x: self.entries.pop(x) for x in beside}
        self.entries[name] = self.entries[name]._replace(shape=shape)

    def _listing(self) -> tuple[list[str], dict[str, str]]:
        for weights in WEIGHT_FILES:
            if (self.folder / weights).exists():
                return [weights], {}
            if (index := self.folder / index_of(weights)).exists():
                named = read_weight_map(index)
                return sorted(set(named.values())), named
        raise FileNotFoundError(
            f"{str(self.folder)!r} has no {' or '.join(WEIGHT_FILES)}, nor an index of their "
            f"shards such as {index_of(WEIGHTS)}"
        )

    def _open(self, shard: str) -> _Opened:
        if self._opened is None or self._opened.shard != shard:
            self.close()
            path = self.folder / shard
            if not path.is_file():
                raise FileNotFoundError(f"the shard {shard!r} is not in {str(self.folder)!r}")
            opener = _open_safetensors if shard.endswith(".safetensors") else _open_pickle
            try:
                self._opened = opener(path, shard)
            except Exception as error:
                raise ValueError(
                    f"cannot read {str(path)!r} ({first_line(error)}); "
                    "if it was cut short, copy or download it again"
                ) from error
        return self._opened

    def read(self, name: str) -> Tensor:
        """It may map the file, so copy what is to be kept."""
        if name not in self.held:
            return self._read(name, self.entries[name].shard)
        arrays = {key: self._read(key, entry.shard) for key, entry in self.held[name].items()}
        return stored.all_joined(arrays)[name]  # type: ignore[no-any-return]

    def _read(self, name: str, shard: str) -> Tensor:
        tensor = self._open(shard).read(name)
        self._mapped += tensor.nbytes
        if self._mapped > _MAPPED_BYTES and shard.endswith(".safetensors"):
            self.close()
        return tensor

    def close(self) -> None:
        self._opened, self._mapped = None, 0

    def quantization_config(self) -> Any:
        """From wherever its writers put it; None if there is none."""
        for config in self.config, self.config.get("text_config"):
            if isinstance(config, dict) and config.get("quantization_config"):
                return config["quantization_config"]
        if (older := self.folder / "hf_quant_config.json").exists():
            return {"quant_method": "modelopt", **read_json(older)}
        return None

    def companions(self) -> list[Path]:
        """The tokenizer, generation config, chat templates, licence and any model code."""
        return [
            path
            for path in sorted((*self.folder.iterdir(), *self.folder.glob(f"{TEMPLATES}/*")))
            if path.is_file()
            and any(fnmatch(path.name, pattern) for pattern in _COMPANIONS)
            and not any(fnmatch(path.name, pattern) for pattern in _NOT_COMPANIONS)
        ]

    def files(self) -> list[Path]:
        shards, _ = self._listing()
        return [*(self.folder / name for name in (CONFIG, *shards)), *self.companions()]
