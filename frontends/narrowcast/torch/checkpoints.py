"""Saves a run to one file, and loads it whole or not at all."""

import os
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from narrowcast.torch._checks import check_model
from narrowcast.torch._saving import files, preflight, resume, scales, weights
from narrowcast.torch._wrappers import unwrapped
from narrowcast.torch.module._scaled import Scaled
from narrowcast.torch.tensor._tensor import QuantizedTensor, local
from narrowcast_core.checks import UnsupportedError, check_flag
from narrowcast_core.stored_format import VERSION, CheckpointError

__all__ = ["VERSION", "CheckpointError", "dequantize_state_dict", "load", "read", "save"]

_MODEL_KEYS = "model", "state_dict", "model_state_dict"
_OPTIMIZER_KEYS = "optimizer", "optimizer_state_dict"


def _check_arguments(model: Module, optimizer: object) -> None:
    check_model(model)
    if name := next((name for name, x in model.named_parameters() if local(x) is not x), None):
        raise UnsupportedError(
            f"{name} is sharded, and one file holds a whole model. Use "
            "torch.distributed.checkpoint, or give checkpoints.read(path) to its "
            "set_model_state_dict with full_state_dict=True"
        )
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be an Optimizer or None; got {type(optimizer).__name__}")


def save(
    path: str | os.PathLike[str],
    model: Module,
    optimizer: Optimizer | None = None,
    *,
    extra: Mapping[str, Any] | None = None,
) -> None:
    """Writes the model, the optimizer and PyTorch's generators to one safetensors file, atomically.

    Args:
        extra: what else the run needs, such as the step or a scheduler's state dict: tensors,
            numbers, strings, None, and dicts, lists and tuples of those. `load` returns it.
    """
    _check_arguments(model, optimizer)
    if extra is not None and not isinstance(extra, Mapping):
        raise TypeError(f"extra must be a dict; got {type(extra).__name__}")
    state = unwrapped(model).state_dict()
    versions = getattr(state, "_metadata", {}).items()
    parts = {
        files.MODEL: state,
        "metadata": {name: value for name, value in versions if value != {"version": 1}},
        "optimizer": None if optimizer is None else optimizer.state_dict(),
        "generators": resume.generator_states(model),
        "extra": extra or {},
    }
    files.write(Path(path), parts)


def _parts(path: str | os.PathLike[str], fnuz: bool) -> dict[str, Any]:
    check_flag("fnuz", fnuz)
    found, ours = files.read(Path(path), fnuz)
    if not isinstance(found, dict):
        raise CheckpointError(f"{path} holds a {type(found).__name__}, not a state dict")
    parts = found
    if not ours:
        model, optimizer = (
            next((found.pop(key) for key in keys if isinstance(found.get(key), dict)), None)
            for keys in (_MODEL_KEYS, _OPTIMIZER_KEYS)
        )
        parts = {files.MODEL: found} if model is None else {files.MODEL: model, "extra": found}
        parts["optimizer"] = optimizer
    given = parts.get(files.MODEL)
    if not isinstance(given, dict) or not all(isinstance(key, str) for key in given):
        raise CheckpointError(f"{path} holds no model's state dict")
    state: Any = OrderedDict(given)
    state._metadata = getattr(given, "_metadata", None) or parts.get("metadata") or {}
    return parts | {files.MODEL: state}


def read(path: str | os.PathLike[str], *, fnuz: bool = False) -> dict[str, Any]:
    """The model's state dict in a file that `load` takes, on the CPU."""
    return _parts(path, fnuz)[files.MODEL]  # type: ignore[no-any-return]


def _fitted(model: Module, state: Any, strict: bool) -> dict[str, Any]:
    """The state dict to load, once nothing in it can fail."""
    own, given = model.state_dict(keep_vars=True), weights.all_joined(state)
    tensors = {key: x for key, x in own.items() if isinstance(x, Tensor)}
    if empty := next((key for key, x in tensors.items() if x.is_meta), None):
        raise CheckpointError(
            f"{empty} is on the meta device; call model.to_empty(device=...) first, or use "
            "model.load_state_dict(checkpoints.read(path), assign=True)"
        )
    present = {id(x): given[key] for key, x in tensors.items() if key in given}
    given = {key: present[id(x)] for key, x in tensors.items() if id(x) in present} | given  # Ties.

    ours = {id(layer._scaling) for layer in model.modules() if isinstance(layer, Scaled)}
    needed = {key: x for key, x in own.items() if id(x) not in ours}
    others = {k: x for k, x in given.items() if k in needed or not scales.is_key(k)}
    disjoint = own.keys().isdisjoint(given)  # `load` returns no keys that would show it.
    preflight.compare(model, needed, others, strict or disjoint)
    for key in (own.keys() - needed.keys()) & given.keys():  # Wrappers may hide these from `check`.
        scales.read(key, given[key], len(own[key]))
    if not preflight.may_rewrite(model):
        preflight.check(model, given, strict=False)

    fitted: Any = OrderedDict(given)
    fitted._metadata = state._metadata
    return fitted  # type: ignore[no-any-return]


def load(
    path: str | os.PathLike[str],
    model: Module,
    optimizer: Optimizer | None = None,
    *,
    strict: bool = True,
    generators: bool = True,
    fnuz: bool = False,
) -> dict[str, Any]:
    """Restores what `save` wrote, and returns its `extra`. After an error, nothing has changed.

    It also takes a state dict in a safetensors or `torch.save` file, Transformer Engine's too, and
    runs no pickle. The model may be stock, or hold its weights in another way than they were saved.

    Args:
        strict: False allows keys that are missing or unexpected, so long as some key fits.
        generators: False leaves the random number generators as they are.
        fnuz: says that Transformer Engine's FP8 weights come from gfx942, which it does not record.
    """
    _check_arguments(model, optimizer)
    check_flag("strict", strict)
    check_flag("generators", generators)
    parts = _parts(path, fnuz)
    model = unwrapped(model, parts[files.MODEL])
    state = _fitted(model, parts[files.MODEL], strict)
    streams = resume.fitted_generators(model, parts.get("generators") if generators else None)
    if optimizer is not None:
        resume.check_optimizer(optimizer, parts.get("optimizer"), str(path))

    model.load_state_dict(state, strict=False)
    if optimizer is not None:
        optimizer.load_state_dict(parts["optimizer"])
    resume.set_generators(streams)
    return parts.get("extra") or {}


def dequantize_state_dict(
    state_dict: Mapping[str, Any], dtype: torch.dtype | None = None
) -> dict[str, Any]:
    """A state dict for stock layers: with high-precision weights, and without delayed scales.

    Quantized weights get `dtype`, or else the one that they had. Other entries are not copied.
    """
    stock: Any = OrderedDict(
        (key, x.detach().dequantize(dtype=dtype) if isinstance(x, QuantizedTensor) else x)  # type: ignore[call-arg]
        for key, x in weights.all_joined(state_dict).items()
        if not (scales.is_key(key) and scales.is_ours(x))
    )
    if hasattr(state_dict, "_metadata"):
        stock._metadata = state_dict._metadata
    return stock  # type: ignore[no-any-return]
