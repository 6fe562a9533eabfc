"""The fused cross entropy, over a vocabulary that may be split across a process group."""

import weakref
from collections.abc import MutableMapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from narrowcast.torch._agreement import agree
from narrowcast.torch._checks import check_tensors
from narrowcast.torch._collectives import as_group, process_group
from narrowcast.torch._layer_host import LAYER_HOST, is_eager, is_real, refuse_second_derivative
from narrowcast.torch._logits import op_of
from narrowcast_core.checks import check_flag
from narrowcast_core.collectives import Group
from narrowcast_core.host import Arrays
from narrowcast_core.layers.cross_entropy import check_targets, mean, objective_of, targets_for
from narrowcast_core.ops.cross_entropy import (
    CrossEntropy,
    CrossEntropyGradient,
    JoinShards,
    Objective,
)

__all__ = ["parallel_cross_entropy"]

_REMEMBERED = 4096
_agreed: MutableMapping[Any, set[Any]] = weakref.WeakKeyDictionary()


def _check_ranks(group: Group, objective: Objective, x: Tensor) -> None:
    """Once for each configuration. Unequal shards would give wrong numbers, and no other sign."""
    facts = {
        "width of its shard of the vocabulary": objective.vocabulary // group.size,
        # One rank alone may trace again, for a new shape.
        "shape of its tokens": tuple(x.shape[:-1]) if is_real(x) else None,
        "label_smoothing": objective.smoothing,
        "ignore_idx": objective.ignored,
    }
    ranks, configuration = process_group(group), tuple(facts.values())
    seen = _agreed.setdefault(ranks, set())
    if configuration not in seen and not x.is_meta:
        agree(ranks, "parallel_cross_entropy", facts)
        if len(seen) >= _REMEMBERED:
            seen.clear()
        seen.add(configuration)


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, target: Tensor, objective: Objective, group: Group) -> Tensor:
        wire, first = LAYER_HOST.collectives, None
        if group.size > 1:
            word = wire.index(group) * (objective.vocabulary // group.size)
            first = x.new_full((1,), word, dtype=torch.int32)
        loss, kept = LAYER_HOST.run(op_of(CrossEntropy, objective), x, first, target)
        if first is not None:
            summaries = (
                wire.wait(wire.all_gather(kept[None], group)) if kept.numel() else kept[None]
            )
            loss, kept = LAYER_HOST.run(JoinShards(objective), summaries, target)
        ctx.objective = objective
        ctx.save_for_backward(x, first, target, kept)
        return loss  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Arrays:
        refuse_second_derivative()
        op, (x, first, *rest) = op_of(CrossEntropyGradient, ctx.objective), ctx.saved_tensors
        # A transposed view gets a transposed gradient, which the layer before need not copy.
        turned = x.dim() == 3 and x.stride(0) < x.stride(1)
        x, *rest = (each.transpose(0, 1) if turned else each for each in (x, *rest, g))
        (dx,) = LAYER_HOST.run(op, x, first, *rest)
        return dx.transpose(0, 1) if turned else dx, None, None, None


@torch.compiler.allow_in_graph
def _loss(
    x: Tensor, target: Tensor, smoothing: float, reduce: bool, ignored: int, name: str, size: int
) -> Tensor:
    # A compiler may have made these symbolic.
    smoothing = float(smoothing) if isinstance(smoothing, torch.SymFloat) else smoothing
    ignored = int(ignored) if isinstance(ignored, torch.SymInt) else ignored
    group = Group(name, int(size))
    objective = objective_of(LAYER_HOST, x, group.size, smoothing, ignored)
    target = targets_for(LAYER_HOST, x, target)
    if group.size > 1:
        _check_ranks(group, objective, x)
    if target.is_cpu and is_eager(target):
        check_targets(objective, target)
    target = target.to(x.device)
    loss: Tensor = _Loss.apply(x, target, objective, group)  # type: ignore[no-untyped-call]
    return mean(LAYER_HOST, objective, loss, target) if reduce else loss


def parallel_cross_entropy(
    inp: Tensor,
    target: Tensor,
    label_smoothing: float = 0.0,
    reduce_loss: bool = False,
    dist_process_group: dist.ProcessGroup | None = None,
    ignore_idx: int = -100,
    is_cg_capturable: bool = False,
) -> Tensor:
    """Each token's softmax cross entropy, as float32. `inp` is neither copied nor changed.

    Args:
        inp: logits, `[*tokens, vocabulary]`; with a group, this rank's equal share of the words.
        target: `[*tokens]`, ids in the whole vocabulary, the same on every rank. An id outside it
            is an error on the CPU, and gives a loss and a gradient of NaN on a GPU.
        label_smoothing: the part of each target's weight that is spread over all the words.
        reduce_loss: gives the mean over the tokens that are not ignored, or 0 if there are none.
        dist_process_group: its ranks hold the vocabulary, in order. Each gets the whole loss.
        ignore_idx: a token with this target has a loss and a gradient of zero.
        is_cg_capturable: a hint that is not needed, since every call can be captured.
    """
    check_tensors(inp=inp, target=target)
    if hasattr(inp, "device_mesh") or hasattr(target, "device_mesh"):
        raise TypeError(
            "parallel_cross_entropy takes no DTensor; pass its to_local(), and as "
            "dist_process_group the mesh's get_group() for the axis that splits the vocabulary"
        )
    check_flag("reduce_loss", reduce_loss)
    check_flag("is_cg_capturable", is_cg_capturable)
    name, size = ("", 1) if dist_process_group is None else as_group(dist_process_group)
    return _loss(inp, target, label_smoothing, reduce_loss, ignore_idx, name, size)  # type: ignore[no-any-return]
