"""The grouped layers as a function of bare tensors, under the recipe that is in force."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from narrowcast.torch import _experts, _functional, _watching
from narrowcast.torch._autocast import active_key, state_width
from narrowcast.torch._checks import check_tensors
from narrowcast.torch._layer_host import as_rows, is_real, shaped
from narrowcast.torch._postponed import queue_of
from narrowcast.torch._tracing import is_tracing
from narrowcast.torch._upload import Mirror
from narrowcast.torch.module._microbatches import Microbatched
from narrowcast.torch.module._scaled import Scaled
from narrowcast.torch.tensor._tensor import QuantizedTensor, plain
from narrowcast_core.checks import UnsupportedError
from narrowcast_core.layers.experts import check_sizes

_NARROW = torch.uint8, torch.int8, torch.int16


def sizes_on_host(sizes: Any, groups: int, rows: int, spare: bool = False) -> list[int]:
    if not hasattr(sizes, "__len__"):
        raise TypeError(f"m_splits must be a list or a tensor of row counts; got {sizes!r}")
    given = sizes.tolist() if hasattr(sizes, "tolist") else list(sizes)
    check_sizes("m_splits", given, groups, rows, spare)
    return [int(size) for size in given]


def _sizes_for(x: Tensor, sizes: Any, groups: int) -> Any:
    """On the device of `x`. A tensor that is there already may leave rows over."""
    compiling = is_tracing()
    if isinstance(sizes, Tensor):
        sizes = sizes.int() if sizes.dtype in _NARROW else sizes
        if sizes.shape != (groups,) or sizes.dtype not in (torch.int32, torch.int64):
            raise ValueError(
                f"m_splits must have an integer for each of {groups} groups; "
                f"got a {sizes.dtype} tensor of shape {tuple(sizes.shape)}"
            )
        if compiling or not sizes.is_cpu or not is_real(sizes):
            return sizes.to(x.device)
        if x.is_cpu:
            sizes_on_host(sizes, groups, x.shape[0], spare=True)
            return sizes
    listed = sizes_on_host(sizes, groups, x.shape[0])
    if compiling or not is_real(x):
        return torch.tensor(listed, device=x.device)
    return Mirror(torch.int64, x.device).holding(listed)


def row_factors(x: Tensor, probs: Tensor) -> Tensor:
    """As a vector."""
    check_tensors(probs=probs)
    if not probs.is_floating_point() or probs.shape not in (x.shape[:-1], (*x.shape[:-1], 1)):
        raise ValueError(
            f"probs must have a float for each row of the input, {tuple(x.shape[:-1])}; "
            f"got a {probs.dtype} tensor of shape {tuple(probs.shape)}"
        )
    return probs.flatten()


def grouped(
    owner: Scaled,
    x: Tensor,
    sizes: Any,
    weights: Sequence[Sequence[Tensor]],
    bias: Tensor | None = None,
    probs: Tensor | None = None,
    activation: tuple[str, tuple[tuple[str, float], ...]] | None = None,
    *,
    keep_input: bool = False,
    first: bool | None = None,
    second: Scaled | None = None,
) -> Tensor:
    """One product for each group of rows or, with an `activation`, two.

    Each product's weights are a matrix for each group, or one tensor `[groups, out, in]`. `owner`
    keeps the delayed state, with a product's rows for each group; `second`, if it is given, keeps
    the second product's.
    """
    parameters = [w for product in weights for w in product]
    w = parameters[0]
    if any(isinstance(each, DTensor) for each in (x, *parameters)):
        raise UnsupportedError(
            "a grouped layer takes no DTensor. Shard it with fully_shard, or give each rank a "
            "layer with its own experts"
        )
    _functional.check_input(x, w.shape[-1], w)
    dtype, groups = _functional.output_dtype(x, *parameters), len(w if w.dim() == 3 else weights[0])
    rows = as_rows(plain(x))
    if probs is not None:
        probs = row_factors(x, probs)
    operands, key = (rows, bias, probs, _sizes_for(rows, sizes, groups)), active_key()

    keeper = owner if isinstance(owner, Microbatched) else None
    accumulations, ticket, cached = None, None, None
    if keeper is not None:
        accumulations, ticket, cached = keeper._begin(key, first, *parameters)
    cache = key is not None and first is not None and cached is None
    if any(isinstance(each, QuantizedTensor) for each in parameters):
        cache, cached = False, None
    width, queue = state_width(key) if key else 0, queue_of(owner)
    managed, stacks = owner._is_fsdp_managed_module, tuple([tuple(each) for each in weights])
    links = groups, activation, keep_input, managed, queue is not None, owner._others
    if key is None and (observed := _functional.calibration(owner, w.device, second)):
        _experts.observe(observed[0], links, operands, stacks, observed[1], dtype)
    y, codes = (_experts.layer if queue is None else _experts.eager_layer)(
        _functional.keys_of(owner, key, second) if key else (),
        links,
        operands,
        stacks,
        _functional.state_of(owner, second, width, w.device),
        dtype,
        accumulations,
        ticket,
        cached,
        cache,
        queue,
        _watching.note(owner, second),
    )
    if keeper is not None and key and (used := codes or cached):
        keeper._keep_weights(key, used)
    return y if x.dim() == 2 else shaped(y, *x.shape[:-1], y.shape[1])
