"""Transformer Engine's settings for overlapping communication with products."""

import enum
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from narrowcast.torch._host import dtype_name
from narrowcast_core.checks import check_choice, check_flag, check_integer
from narrowcast_core.host import check_float

DEFAULT_CHUNKS = 4
CHUNKED = "ub_overlap_ag", "ub_overlap_rs", "ub_overlap_rs_dgrad"
FLAGS = *CHUNKED, "ub_bulk_dgrad", "ub_bulk_wgrad"
"""The last two ask for what backward always does."""

_LAYERS, _PRODUCTS = ("qkv", "proj", "fc1", "fc2"), ("fprop", "dgrad", "wgrad")
_NAMES = [f"{layer}_{product}" for layer in _LAYERS for product in _PRODUCTS]
_MOST = 2**31 - 1


class UserBufferQuantizationMode(enum.Enum):
    """What `initialize_ub` takes as `quantization_modes`, which are a hint."""

    NONE = "none"
    FP8 = "fp8"


class _Settings:
    chunks: dict[str, int] | None = None
    """By a layer's `ub_name`. None until `initialize_ub`."""


_settings = _Settings()


def chunks_of(layer: Any) -> int:
    """1 unless it was built to overlap."""
    if (names := getattr(layer, "_overlaps", None)) is None:
        return 1
    for name in names:
        if _settings.chunks is not None and name in _settings.chunks:
            return _settings.chunks[name]
    return DEFAULT_CHUNKS


def take_overlap(arguments: dict[str, Any]) -> dict[str, bool]:
    """Removes the flags from a layer's keywords."""
    flags = {name: arguments.pop(name, False) for name in FLAGS}
    for name, value in flags.items():
        check_flag(name, value)
    return flags


def initialize_ub(
    shape: Sequence[int],
    tp_size: int,
    use_fp8: bool = False,
    quantization_modes: Sequence[UserBufferQuantizationMode] | None = None,
    dtype: torch.dtype = torch.bfloat16,
    ub_cfgs: Mapping[str, Any] | Sequence[Mapping[str, Any] | None] | None = None,
    bootstrap_backend: str | None = None,
) -> None:
    """Optional, since overlap needs no buffers here. All but `num_splits` are hints.

    Args:
        shape: `(tokens, hidden_size)`.
        ub_cfgs: settings by product, such as `{"fc1_fprop": {"num_splits": 8}}`, or a list of them.
            A layer takes the first `num_splits` given for any of its products.
    """
    if _settings.chunks is not None:
        raise RuntimeError("initialize_ub was already called; call destroy_ub first")
    if not isinstance(shape, Sequence) or len(shape) != 2:
        raise ValueError(f"shape must be (tokens, hidden_size); got {shape!r}")
    tokens, _ = (check_integer(f"each size of shape={shape!r}", n, 1, _MOST) for n in shape)
    if tokens % check_integer("tp_size", tp_size, 1, _MOST):
        raise ValueError(f"the {tokens} tokens of shape must be a multiple of tp_size={tp_size}")
    check_flag("use_fp8", use_fp8)
    check_float("the buffers' dtype", dtype_name(dtype))
    for mode in quantization_modes or ():
        check_choice("each of quantization_modes", mode, list(UserBufferQuantizationMode))
    if bootstrap_backend is not None:
        check_choice("bootstrap_backend", str(bootstrap_backend), ("gloo", "mpi", "nccl"))
    chunks: dict[str, int] = {}
    for products in ub_cfgs if isinstance(ub_cfgs, Sequence) else [ub_cfgs]:
        if not isinstance(products, Mapping | None):
            raise TypeError(f"ub_cfgs must be a dict of settings by product; got {ub_cfgs!r}")
        for name, given in (products or {}).items():
            check_choice("each key of ub_cfgs", name, _NAMES)
            if not isinstance(given, Mapping):
                raise TypeError(f"ub_cfgs[{name!r}] must be a dict of settings; got {given!r}")
            if "num_splits" in given:
                count = check_integer(f"{name}'s num_splits", given["num_splits"], 1, 1024)
                chunks.setdefault(name.partition("_")[0], count)
    _settings.chunks = chunks


def destroy_ub() -> None:
    """Forgets what `initialize_ub` was given."""
    _settings.chunks = None
