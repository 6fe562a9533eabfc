"""Writing a checkpoint's folder, so that it appears whole or not at all."""

import contextlib
import json
import mmap
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from narrowcast.torch.export._source import (
    CONFIG,
    TEMPLATES,
    WEIGHT_FILES,
    WEIGHTS,
    Location,
    first_line,
    index_of,
    read_json,
)

MAX_SHARD_BYTES = 2 << 30
_SCRATCH = ".narrowcast-partial"


def _config_in(folder: Path) -> dict[str, Any]:
    try:
        return read_json(folder / CONFIG)
    except (OSError, ValueError):
        return {}


def _weights_in(folder: Path) -> list[Path]:
    """Whole, in shards, and their indices."""
    parts = (name.split(".") for name in WEIGHT_FILES)
    globs = (f"{stem}{shard}.{end}" for stem, end in parts for shard in ("", "-*-of-*"))
    return [path for glob in (*globs, *map(index_of, WEIGHT_FILES)) for path in folder.glob(glob)]


def _is_replaceable(folder: Path) -> bool:
    """Whether it is absent, empty or an export alone, and another folder can take its place."""
    if not folder.exists():
        return True
    if (
        os.path.ismount(folder)
        or folder.samefile(os.curdir)
        or not os.access(folder.parent, os.W_OK)
    ):
        return False
    if any(path.is_dir() and path.name != TEMPLATES for path in folder.iterdir()):
        return False
    return bool(_config_in(folder).get("quantization_config")) or not any(folder.iterdir())


def check_destination(out: Location, force: bool, sources: Iterable[Path] = ()) -> Path:
    """Where `out` really is. Not even `force` overwrites a model in high precision."""
    if not isinstance(out, str | os.PathLike):
        raise TypeError(f"out must be a folder's path; got {type(out).__name__}")
    if not os.fspath(out):
        raise ValueError("out must be a folder's path; got ''")
    path, shown = Path(os.path.realpath(Path(out).expanduser())), repr(os.fspath(out))
    if not path.exists():
        return path
    if not path.is_dir():
        raise FileExistsError(f"{shown} is a file; give a new folder")
    for source in sources:
        if any(map(path.samefile, (source, *source.resolve().parents))):
            raise ValueError(f"{shown} holds the source model; give a new folder")
    config = _config_in(path)
    if "model_type" in config and not config.get("quantization_config") and _weights_in(path):
        raise FileExistsError(
            f"{shown} holds a model that is not quantized, which even force=True does not "
            "replace; give a new folder, or remove this one"
        )
    if not force and any(entry.name != _SCRATCH for entry in path.iterdir()):
        raise FileExistsError(f"{shown} exists and is not empty; pass force=True to write there")
    return path


def _sync(*paths: Path) -> None:
    """Else a power cut could leave the folder renamed, and its files empty."""
    for path in paths if os.name == "posix" else ():
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _move_in(scratch: Path, folder: Path) -> None:
    """Puts a finished checkpoint's files among others. If it is stopped, another call finishes.

    The old config goes first and the new one comes last, so no reader would take a mixture.
    """
    ready, moving = scratch / "ready", scratch / "moving"
    if ready.exists():
        for path in folder / CONFIG, *_weights_in(folder):
            path.unlink(missing_ok=True)
        ready.rename(moving)
    for path in sorted(filter(Path.is_file, moving.rglob("*")), key=(moving / CONFIG).__eq__):
        target = folder / path.relative_to(moving)
        target.parent.mkdir(exist_ok=True)
        path.replace(target)


@contextlib.contextmanager
def staged(out: Location, force: bool) -> Iterator[Path]:
    """A hidden folder. If all goes well it replaces `out` or, if that must stay, empties into it.

    A killed process leaves that folder behind, and the next export to `out` clears it.
    """
    import filelock

    path = check_destination(out, force)
    whole = _is_replaceable(path)
    scratch = path.with_name(f".{path.name}{_SCRATCH}") if whole else path / _SCRATCH
    new, old = scratch / "new", scratch / "old"
    if scratch.is_symlink():
        raise FileExistsError(f"{str(scratch)!r} is in the way; remove it")
    scratch.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(scratch / "lock")
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise FileExistsError(f"another export is writing {os.fspath(out)!r}") from None

    def settle() -> None:
        if old.exists() and not any(path.glob("*")):  # Stopped between the two renames.
            old.rename(path)
        _move_in(scratch, path)
        for folder in new, old, scratch / "moving":
            shutil.rmtree(folder, ignore_errors=True)

    try:
        settle()
        check_destination(out, force)
        new.mkdir()
        yield new
        _sync(*filter(Path.is_file, new.rglob("*")))
        check_destination(out, force)  # Hours may have passed.
        if whole and _is_replaceable(path):
            if path.exists():
                path.rename(old)
            new.rename(path)
        else:
            new.rename(scratch / "ready")
            _move_in(scratch, path)
    finally:
        settle()
        lock.release()
        shutil.rmtree(scratch, ignore_errors=True)


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", "utf-8")


def copy_companion(path: Path, target: Path) -> None:
    """A link's content is copied. JSON becomes plain UTF-8, which is all that readers take."""
    target.parent.mkdir(exist_ok=True)
    with path.open("rb") as file:
        recoded = path.suffix == ".json" and json.detect_encoding(file.read(4)) != "utf-8"
    if recoded:
        write_json(target, read_json(path))
    else:
        shutil.copyfile(path, target)


def _set_aside(tensor: Tensor) -> Tensor:
    """A copy outside the heap. Among the quantizer's temporaries it pins six times its size."""
    if not tensor.numel():
        return tensor.cpu()
    memory = mmap.mmap(-1, tensor.nbytes, access=mmap.ACCESS_COPY)
    return torch.frombuffer(memory, dtype=tensor.dtype).view(tensor.shape).copy_(tensor)


class ShardWriter:
    """Holds one shard's tensors at a time. Their files are named once their number is known."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._held: dict[str, Tensor] = {}
        self._held_bytes = 0
        self._shards: list[list[str]] = []
        self.size = 0

    def add(self, name: str, tensor: Tensor) -> None:
        if self._held_bytes + tensor.nbytes > MAX_SHARD_BYTES:
            self.flush()
        self._held[name] = _set_aside(tensor)
        self._held_bytes += tensor.nbytes
        self.size += tensor.nbytes

    def _path(self, number: int) -> Path:
        return self._folder / f"{number}.partial"

    def flush(self) -> None:
        from safetensors import SafetensorError
        from safetensors.torch import save_file

        if not self._held:
            return
        path = self._path(len(self._shards))
        path.touch()
        mode = path.stat().st_mode
        try:
            save_file(self._held, path, {"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"cannot write the checkpoint: {first_line(error)}") from error
        path.chmod(mode)  # safetensors makes it private, and servers run as other users.
        self._shards.append(list(self._held))
        self._held, self._held_bytes = {}, 0

    def finish(self, config: dict[str, Any]) -> None:
        """The config comes last, so no reader would take an unfinished folder for a model."""
        self.flush()
        count = len(self._shards)
        files: dict[str, str] = {}
        for number, names in enumerate(self._shards):
            file = f"model-{number + 1:05}-of-{count:05}.safetensors" if count > 1 else WEIGHTS
            self._path(number).rename(self._folder / file)
            files |= dict.fromkeys(names, file)
        if count > 1:
            index = {"metadata": {"total_size": self.size}, "weight_map": files}
            write_json(self._folder / index_of(WEIGHTS), index)
        write_json(self._folder / CONFIG, config)
