"""Quantizing a checkpoint on disk, a tensor at a time."""

import itertools
import math
import os
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from narrowcast.torch._host import HOST, default_device, dtype_name
from narrowcast.torch.export import _architecture, _choice
from narrowcast.torch.export._cautions import ExportWarning, cautions, unshared
from narrowcast.torch.export._choice import Choice
from narrowcast.torch.export._experts import Unstacked
from narrowcast.torch.export._formats import BLOCK, Format, weight_cast
from narrowcast.torch.export._output import ShardWriter, check_destination, copy_companion, staged
from narrowcast.torch.export._source import Location, Source
from narrowcast.torch.tensor import QuantizedTensor
from narrowcast.torch.tensor._tensor import plain
from narrowcast_core.cast import Cast
from narrowcast_core.checks import UnsupportedError, check_flag
from narrowcast_core.formats import FLOAT_MAX
from narrowcast_core.host import Arrays
from narrowcast_core.layout import Layout
from narrowcast_core.ops.dequantize import Dequantize
from narrowcast_core.ops.quantize import Quantize
from narrowcast_core.plan import Recipe
from narrowcast_core.quantized import Quantized, recast

_BAND = {"cpu": 1 << 20, "cuda": 1 << 26}
"""The elements quantized at once. The reference takes about 40 bytes for each."""
_SCALES = "weight_scale", "weight_scale_inv", "weight_packed", "qweight"


class Layer(NamedTuple):
    name: str
    shape: tuple[int, ...]
    error: float
    """The L2 norm of what rounding changed, over the weight's."""


@dataclass(frozen=True)
class Report:
    """What `quantize_checkpoint` wrote.

    Attributes:
        out: the folder.
        layout: whose names and config it has.
        layers: each quantized layer's `name`, `shape` and relative L2 `error`.
        left: the layers that the config lists as unquantized, each with the reason.
        warnings: what a reader will refuse or misread.
        source_bytes, bytes: the tensors' size, in high precision and as written.
    """

    out: Path
    layout: str
    layers: list[Layer]
    left: dict[str, str]
    warnings: list[str]
    source_bytes: int
    bytes: int


def _bands(weight: Tensor, device: torch.device) -> Iterator[Tensor]:
    """Runs of rows that cut no block."""
    rows = max(_BAND[device.type] // weight.shape[1] // BLOCK, 1) * BLOCK
    return (band.to(device).contiguous() for band in weight.split(rows))


class _Quantizer:
    def __init__(self, source: Unstacked, choice: Choice, cast: Cast) -> None:
        self._source, self._choice, self._cast = source, choice, cast
        self._device = default_device()
        self._maxima: dict[str, float] = {}

    def _amax(self, name: str) -> float:
        if name not in self._maxima:
            weight = self._source.read(f"{name}.weight")
            if dtype_name(weight.dtype) not in FLOAT_MAX:
                raise UnsupportedError(
                    f"{name!r} has a weight of {weight.dtype}; export a model in bfloat16, "
                    "float16 or float32, which has not been quantized"
                )
            low, high = map(float, torch.aminmax(weight))
            if not math.isfinite(high - low):
                raise _broken(name)
            self._maxima[name] = max(-low, high)
        return self._maxima[name]

    def __call__(self, name: str, weight: Tensor) -> tuple[Arrays, float]:
        """The stored arrays, and their error. Layers that engines fuse share a tensor scale."""
        cast, amax = self._cast, None
        if isinstance(weight, QuantizedTensor):
            return self._keep(name, weight._unwrap())
        self._amax(name)
        if cast.amax_block == (0, 0):
            shared = max(map(self._amax, _choice.fused_with(name, self._choice.quantized)))
            amax = torch.full((1, 1), shared, dtype=torch.float32, device=self._device)
        parts, lost, whole = [], 0.0, 0.0
        for band in _bands(weight, self._device):
            stored = HOST.run(Quantize(cast, None), band, None, None, amax, None)[:3]
            (values,) = HOST.run(Dequantize(cast, "float32"), *stored)
            lost = math.hypot(lost, _norm(values[:, : band.shape[1]] - band))
            whole = math.hypot(whole, _norm(band))
            parts.append([None if array is None else array.cpu() for array in stored])
        if not math.isfinite(lost):
            raise ValueError(f"the weight of {name!r} would round to an inf; the model is broken")
        codes, scales, tensor_scales = zip(*parts, strict=True)
        scale = torch.cat(scales) if cast.block[0] else scales[0]
        return (torch.cat(codes), scale, tensor_scales[0]), lost / whole if whole else 0.0

    def _keep(self, name: str, q: Quantized) -> tuple[Arrays, float]:
        """Codes that training stored. Only FNUZ ones can change."""
        if q.cast.storage("fnuz") != self._cast.storage() or q._layout.transposed:
            raise UnsupportedError(
                f"{name!r} is stored as {q.cast.format} in blocks of {q.cast.block}, and this "
                "recipe would round it again; export under the recipe that it was trained with"
            )
        kept = recast(q, Layout(self._cast))
        before, after = (each.dequantize(torch.float32) for each in (q, kept))
        whole = _norm(before)
        if not math.isfinite(whole):
            raise _broken(name)
        return kept._stored[:3], _norm(after - before) / whole if whole else 0.0


def _broken(name: str) -> ValueError:
    return ValueError(f"the weight of {name!r} holds an inf or a NaN; the model is broken")


def _norm(x: Tensor) -> float:
    return float(torch.linalg.vector_norm(x, dtype=torch.float64))


def _choose(source: Source, form: Format, skip: list[str]) -> tuple[Unstacked, Choice, list[str]]:
    """The tensors under the names that they are to have, the choice, and the warnings."""
    where = repr(str(source.folder))
    if source.quantization_config() or any(name.endswith(_SCALES) for name in source.entries):
        raise UnsupportedError(
            f"{where} is quantized already, and a second rounding would add to its error; "
            "export the high-precision model that it came from"
        )
    model, notes, unknown = None, [], False
    try:
        model = _architecture.skeleton(source.config)
    except (UnsupportedError, ImportError) as error:
        unknown = isinstance(error, _architecture.UnknownModelError)
        notes.append(f"{error}, so the layers were chosen by their names alone")
    tensors = Unstacked(source, model)
    shapes = {name: entry.shape for name, entry in tensors.entries.items()}
    choice = _choice.choose(shapes, model, form, skip, tensors.held, guess=unknown)
    if not choice.quantized:
        stored = [item for item in choice.left.items() if f"{item[0]}.weight" in shapes]
        notes += (f"{name!r}, for one, is left: {why}" for name, why in stored[-1:])
        raise UnsupportedError(
            "; ".join([f"{where} has no layer that engines take quantized", *notes])
        )
    held = ([name] for name in choice.quantized if f"{name}.weight" in tensors.held)
    notes += unshared(held, form)
    return tensors, choice, [*notes, *cautions(choice, form)]


def _shards(source: Unstacked) -> Iterator[list[str]]:
    for _, group in itertools.groupby(source.entries, lambda name: source.entries[name].shard):
        yield list(group)


def quantize_checkpoint(
    source: Location,
    out: Location,
    recipe: Recipe | str = "block",
    *,
    layout: str | None = None,
    skip: str | Iterable[str] = (),
    force: bool = False,
    progress: bool = False,
) -> Report:
    """Writes a Hugging Face model as a quantized checkpoint, which appears whole or not at all.

    Args:
        source: a folder, or a name on the Hugging Face Hub.
        out: a new or empty folder.
        recipe: or its short name. Only its weights' Cast matters.
        layout: for one scale a tensor, "transformers" or "vllm"; for MXFP8 and NVFP4,
            "compressed-tensors" or "modelopt". By default, the first. Rows have only one.
        skip: globs of more layers to leave, such as "down_proj" or "layers.0.*".
        force: replaces an earlier export at `out`. In a folder of other things, it replaces only a
            checkpoint's files.
        progress: shows a bar, if standard error is a terminal.
    """
    check_flag("force", force)
    check_flag("progress", progress)
    cast = weight_cast(recipe).standalone()
    form = Format.of(cast, layout, recipe if isinstance(recipe, str) else type(recipe).__name__)
    if cast.element.fnuz:
        raise UnsupportedError(f"checkpoints hold e4m3 on every device; got {cast.format}")
    # Before a long download too.
    check_destination(out, force, [Path(source)] if os.path.isdir(source) else [])
    files = Source(source)
    path = check_destination(out, force, [files.folder, *files.files()])
    tensors, choice, notes = _choose(files, form, [skip] if isinstance(skip, str) else list(skip))
    for note in notes:
        warnings.warn(note, ExportWarning, stacklevel=2)

    quantize, layers, source_bytes = _Quantizer(tensors, choice, cast), [], 0
    total = sum(math.prod(entry.shape) for entry in files.entries.values())
    hidden = None if progress else True
    with (
        staged(out, force) as folder,
        tqdm(
            desc="export", total=total, unit="", unit_scale=True, disable=hidden, leave=False
        ) as bar,
    ):
        for companion in files.companions():
            copy_companion(companion, folder / companion.relative_to(files.folder))
        writer = ShardWriter(folder)
        for keys in _shards(tensors):
            for key in keys:
                tensor, name = tensors.read(key), key.removesuffix(".weight")
                if name != key and name in choice.quantized:
                    stored, error = quantize(name, tensor)
                    layers.append(Layer(name, tuple(tensor.shape), error))
                    for item in form.tensors(name, cast, stored, tensor.shape[1]):
                        writer.add(*item)
                else:
                    writer.add(key, plain(tensor))
                source_bytes += tensor.nbytes
                bar.update(tensor.numel())
            writer.flush()
        writer.finish(files.config | {"quantization_config": form.config(choice.listed())})
    layers.sort(key=lambda layer: _architecture.natural(layer.name))
    return Report(path, form.layout, layers, choice.reasons(), notes, source_bytes, writer.size)
