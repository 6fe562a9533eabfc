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
    WEIGHTS,
    Location,
    first_line,
    index_of,
    read_json,
)

MAX_SHARD_BYTES = 2 << 30


def _is_export(folder: Path) -> bool:
    """A quantized model's files, and no folder of anything else."""
    if any(path.is_dir() and path.name != TEMPLATES for path in folder.iterdir()):
        return False
    try:
        return "quantization_config" in read_json(folder / CONFIG)
    except (OSError, ValueError):
        return False


def check_destination(out: Location, force: bool, sources: Iterable[Path] = ()) -> Path:
    """Where `out` really is. It may replace only an empty folder or, by force, an export."""
    if not isinstance(out, str | os.PathLike):
        raise TypeError(f"out must be a folder's path; got {type(out).__name__}")
    path, shown = Path(os.path.realpath(Path(out).expanduser())), repr(os.fspath(out))
    if not path.exists():
        return path
    if not path.is_dir():
        raise FileExistsError(f"{shown} is a file; give a new folder")
    for source in sources:
        if any(map(path.samefile, (source, *source.resolve().parents))):
            raise ValueError(f"{shown} holds the source model; give a new folder")
    if os.path.ismount(path) or path.samefile(os.curdir):
        raise ValueError(
            f"{shown} is the working folder or a mount point, and cannot be replaced; "
            "give a new folder inside it"
        )
    if any(path.iterdir()):
        if not _is_export(path):
            raise FileExistsError(
                f"{shown} exists and holds something other than a quantized checkpoint, which "
                "even force=True does not replace; give a new folder, or remove this one"
            )
        if not force:
            raise FileExistsError(f"{shown} exists; pass force=True to replace it")
    return path


def _sync(*paths: Path) -> None:
    """Else a power cut could leave the folder renamed, and its files empty."""
    for path in paths if os.name == "posix" else ():
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def staged(out: Location, force: bool) -> Iterator[Path]:
    """A hidden folder beside `out`, which takes its place if all goes well.

    A killed process leaves that folder behind, and the next export to `out` clears it.
    """
    import filelock

    path = check_destination(out, force)
    scratch = path.with_name(f".{path.name}.narrowcast-partial")
    new, old = scratch / "new", scratch / "old"
    if scratch.is_symlink():
        raise FileExistsError(f"{str(scratch)!r} is in the way; remove it")
    scratch.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(scratch / "lock")
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise FileExistsError(f"another export is writing {os.fspath(out)!r}") from None

    def clear() -> None:
        if old.exists() and not any(path.glob("*")):  # Stopped between the two renames.
            old.rename(path)
        for folder in new, old:
            shutil.rmtree(folder, ignore_errors=True)

    try:
        clear()
        check_destination(out, force)
        new.mkdir()
        yield new
        _sync(*filter(Path.is_file, new.rglob("*")))
        if check_destination(out, force).exists():  # Hours may have passed.
            path.rename(old)
        new.rename(path)
    finally:
        clear()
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
