"""Has the ranks of a context-parallel group compare a call, the first time that a layer meets it.

What a layer has met is a table of hashes in a tensor. So a compiled graph can take it along, and
the ranks compare notes when the graph runs: they need not trace at the same steps.
"""

import hashlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from narrowcast.torch._agreement import agree, compare, exchange
from narrowcast.torch._collectives import process_group
from narrowcast.torch._tracing import is_tracing
from narrowcast_core.collectives import Group

_WHAT = "DotProductAttention under context parallelism"
_SLOTS = 1024
ARRAYS = (
    *("the query", "the key", "the value", "attention_mask", "core_attention_bias"),
    *("cu_seqlens_q", "cu_seqlens_q_padded", "cu_seqlens_kv", "cu_seqlens_kv_padded"),
)


def new_table() -> Tensor:
    return torch.zeros(_SLOTS, dtype=torch.int64, device="cpu")


def _agree(names: Sequence[str], facts: dict[str, Any]) -> None:
    """With two groups, what the first finds is passed on through the second, to all the ranks."""
    first, *others = (process_group(Group(name, 0)) for name in names)
    if not others:
        return agree(first, _WHAT, facts)
    problem = None
    try:
        agree(first, _WHAT, facts)
    except ValueError as error:
        problem = str(error)
    problems, notes = zip(*exchange(others[0], _WHAT, [problem, facts]), strict=True)
    if any(problems):
        raise ValueError(next(filter(None, problems)))
    return compare(others[0], _WHAT, list(notes))


def _check(table: Tensor, groups: str, settings: str, arrays: Sequence[Tensor | None]) -> None:
    facts: dict[str, Any] = dict(line.split("=") for line in settings.split(";"))
    given = [(name, x) for name, x in zip(ARRAYS, arrays, strict=True) if x is not None]
    facts |= {f"shape of {name}": list(x.shape) for name, x in given}
    digest = int.from_bytes(hashlib.blake2b(str(facts).encode(), digest_size=7).digest())
    met = table.numpy()
    if met[digest % _SLOTS] != digest:
        # Lengths change at every step, and on a GPU could not be read without waiting for it.
        facts |= {name: x.tolist() for name, x in given if name.startswith("cu_") and x.is_cpu}
        _agree(groups.split(";"), facts)
        met[digest % _SLOTS] = digest


@torch.library.custom_op("narrowcast::consent", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _checked(table: Tensor, groups: str, settings: str, arrays: Sequence[Tensor | None]) -> Tensor:
    _check(table, groups, settings, arrays)
    return arrays[0].new_zeros((), dtype=torch.bool)  # type: ignore[union-attr]


_checked.register_fake(lambda _, __, ___, arrays: arrays[0].new_empty((), dtype=torch.bool))


def check(
    table: Tensor, groups: Sequence[Group], settings: dict[str, Any], arrays: Sequence[Any]
) -> Tensor | None:
    """In a graph it returns a False, on which the collectives must be made to depend."""
    names = ";".join([group.name for group in groups])
    text = ";".join([f"{name}={value}" for name, value in settings.items()])
    given = [x if isinstance(x, Tensor) else None for x in arrays]
    if is_tracing():
        return _checked(table, names, text, [x if x is None else x.detach() for x in given])  # type: ignore[no-any-return]
    _check(table, names, text, given)
    return None
