"""The constructor arguments that the layers share."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from narrowcast.torch._host import dtype_name
from narrowcast_core.checks import check_defaults, check_integer
from narrowcast_core.host import check_float

_AT_DEFAULTS_ONLY = {
    "sequence_parallel": False,
    "set_parallel_mode": False,
    "tp_group": None,
    "tp_size": 1,
    "parallel_mode": None,
    "get_rng_state_tracker": None,
    "rng_tracker_name": None,
    "delay_wgrad_compute": False,
    "return_layernorm_output_gathered": False,
    "symmetric_ar_type": None,
    "ub_name": None,
    "ub_overlap_ag": False,
    "ub_overlap_rs": False,
    "ub_overlap_rs_dgrad": False,
    "ub_bulk_dgrad": False,
    "ub_bulk_wgrad": False,
}
_HINTS = "seq_length", "micro_batch_size"


def check_compatibility(
    owner: str,
    arguments: Mapping[str, Any],
    defaults: Mapping[str, Any] = _AT_DEFAULTS_ONLY,
    others: Collection[str] = _HINTS,
) -> None:
    """Transformer Engine's keywords must be at their `defaults`, or be among the `others`.

    By default they are a constructor's: those for parallelism and overlap, and two hints.
    """
    for name, value in arguments.items():
        if name in defaults:
            check_defaults(owner, **{name: (value, defaults[name])})
        elif name not in others:
            advice = "; the parameters' dtype is params_dtype" if name == "dtype" else ""
            raise TypeError(f"{owner} got an unexpected keyword argument {name!r}{advice}")


def resolve_dtype(params_dtype: torch.dtype | None) -> torch.dtype:
    dtype = torch.get_default_dtype() if params_dtype is None else params_dtype
    check_float("params_dtype", dtype_name(dtype))
    return dtype


def resolve_parts(split: Sequence[str] | Mapping[str, int] | None, rows: int) -> dict[str, int]:
    """The prefix of each part's parameters, and its rows."""
    if split is None:
        return {"": rows}
    if isinstance(split, str) or not split or not all(isinstance(name, str) for name in split):
        raise ValueError(
            f"parameters_split must be names, or a dict of name to rows; got {split!r}"
        )
    sizes = (
        list(split.values()) if isinstance(split, Mapping) else [rows // len(split)] * len(split)
    )
    parts = {f"{name.rstrip('_')}_": size for name, size in zip(split, sizes, strict=True)}
    for size in sizes:
        check_integer(f"the rows of each part of parameters_split={split!r}", size, 1, rows)
    if len(parts) < len(split) or sum(sizes) != rows:
        raise ValueError(
            f"parameters_split={split!r} must divide out_features={rows} among distinct names"
        )
    return parts
