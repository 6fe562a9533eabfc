"""What a split layer checks before its first collective."""

import weakref
from collections.abc import MutableMapping
from typing import Any

import torch
from torch import Tensor

from narrowcast.torch import _context
from narrowcast.torch._agreement import agree
from narrowcast.torch._collectives import process_group
from narrowcast_core.agreement import describe
from narrowcast_core.host import Arrays
from narrowcast_core.layers.fused import W2, W
from narrowcast_core.layers.parallel import ROW, Split

_REMEMBERED = 4096
_traced: MutableMapping[Any, set[Any]] = weakref.WeakKeyDictionary()
"""By process group. Layers share compiled graphs, and one rank alone may trace one again."""


def _sizes(x: Tensor | None, hints: bool) -> tuple[Any, ...] | None:
    """A symbolic size is that of the example that is being traced, or None."""
    if x is None:
        return None
    return tuple(n if isinstance(n, int) else n.node.hint if hints else None for n in x.shape)


def _facts(
    split: Split, keys: tuple[str, ...], operands: Arrays, cached: bool, hints: bool
) -> dict[str, Any]:
    x, grad = _sizes(operands[0], hints) or (), torch.is_grad_enabled()
    weights = _sizes(operands[W], hints), _sizes(operands[W2], hints)
    return {
        "recipe": keys,
        "parallelism": split[1:],
        # A caller that does the sums may have shards of unequal width.
        "shape of its input": x[:-1] if split.outside else x,
        "shapes of its weights": None if split.outside else weights,
        "dtype": operands[0].dtype,
        "need for gradients": tuple(grad and t is not None and t.requires_grad for t in operands),
        "reuse of quantized weights": cached,
    }


def check_call(
    seen: set[Any] | None, split: Split, keys: tuple[str, ...], operands: Arrays, cached: bool
) -> None:
    """Once for each configuration of a layer, which has `seen`. A trace has None."""
    x = operands[0]
    configuration = split.group, *_facts(split, keys, operands, cached, False).values()
    if seen is None:
        seen = _traced.setdefault(process_group(split.group), set())
    if configuration in seen:
        return
    group = process_group(split.group)
    if x.device.type != "meta":
        recipe = ", ".join(describe(_context.SETTINGS[key]) for key in keys) or None
        facts = _facts(split, keys, operands, cached, True) | {"recipe": recipe}
        agree(group, "a tensor-parallel layer", facts)
    if split.sequence:
        shape, size = _sizes(x, True) or (), split.group.size
        if len(shape) < 2 or (split.mode == ROW and shape[0] % size):
            raise ValueError(
                f"sequence parallelism splits the first axis over {size} ranks, which an input of "
                f"shape {shape} does not allow; pad the sequence to a multiple of {size}"
            )
        delayed = any(_context.SETTINGS[key].plan.delayed for key in keys)
        if delayed and not _context.reduces_over(group):
            raise ValueError(
                "sequence parallelism gathers codes, so delayed scales must be equal across "
                "tp_group; leave reduce_amax=True, with an amax_reduction_group that includes it"
            )
    if len(seen) >= _REMEMBERED:
        seen.clear()
    seen.add(configuration)
