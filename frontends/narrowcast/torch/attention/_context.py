"""Context parallelism: a layer's groups, what each kind of communication takes, and their use.

Inside, "a2a" leaves a rank all the tokens of some heads. With "a2a+p2p" it leaves the tokens of one
rank of a smaller ring, since neighbouring chunks join into that ring's chunks.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from narrowcast.torch import _seeds
from narrowcast.torch._collectives import as_group
from narrowcast.torch._tracing import is_tracing
from narrowcast.torch.attention import _blockwise, _exchange, _fp8, _kernels
from narrowcast.torch.attention._arithmetic import ARITHMETIC
from narrowcast.torch.attention._sequences import Side, Sides, check_chunks, require
from narrowcast_core.attention import context
from narrowcast_core.attention.call import Call
from narrowcast_core.attention.operands import Operands
from narrowcast_core.checks import UnsupportedError, check_choice
from narrowcast_core.collectives import Group

KINDS = "p2p", "all_gather", "a2a", "a2a+p2p"
Result = tuple[Tensor, Tensor | None]
_wire = ARITHMETIC.collectives


class Context(NamedTuple):
    """It holds groups by name, so it can be copied. Make one with `resolve`."""

    kind: str
    groups: tuple[Group, ...]
    """With "a2a+p2p", that of the all-to-all and then that of the ring."""
    rank: int
    size: int

    @property
    def heads(self) -> Group | None:
        """The group that trades tokens for heads."""
        return self.groups[0] if self.kind.startswith("a2a") else None

    @property
    def keys(self) -> Group | None:
        """The group that passes keys and values. A ring of one has nothing to pass."""
        group = self.groups[-1]
        return (
            group if self.kind == "all_gather" or (self.kind != "a2a" and group.size > 1) else None
        )


def resolve(group: Any, kind: str, global_ranks: Any = None) -> Context:
    check_choice("cp_comm_type", kind, KINDS)
    given = list(group) if isinstance(group, Sequence) and not isinstance(group, str) else [group]
    if len(given) != 1 + (kind == "a2a+p2p"):
        raise ValueError(
            "cp_group is one process group, or with cp_comm_type='a2a+p2p' a list of two: that of "
            f"the all-to-all, and that of the ring; got {len(given)} with {kind!r}"
        )
    for each in given:
        if not isinstance(each, dist.ProcessGroup):
            raise ValueError(f"cp_group must be a process group that has this rank; got {each!r}")
    members = [dist.get_process_group_ranks(each) for each in given]
    if len(given) == 2 and len(set(members[0]) & set(members[1])) > 1:
        raise ValueError(f"the two groups of cp_group may share only this rank; got {members}")
    rank, size = 0, 1
    for each in given:
        rank, size = rank + each.rank() * size, size * each.size()
    if global_ranks is not None:
        ranks = [int(n) for n in global_ranks]
        if ranks != members[0] if len(given) == 1 else len(ranks) != size:
            raise ValueError(
                f"cp_global_ranks must be None, or the {size} ranks of cp_group in their order; "
                f"got {ranks} for {members}"
            )
    return Context(kind, tuple(map(as_group, given)), rank, size)


def _refuse(kind: str, what: str, instead: str) -> None:
    raise UnsupportedError(f"cp_comm_type={kind!r} does not support {what}; use {instead}")


def as_whole(cp: Context, x: Tensor) -> Tensor:
    """Something with the shape that `x` has on one device."""
    return x.new_empty(()).expand(x.shape[0], x.shape[1] * cp.size, *x.shape[2:])


def check_sizes(cp: Context, call: Call, q: Tensor, k: Tensor) -> None:
    context.check_length("the query", q.shape[1], cp.size)
    context.check_length("the key", k.shape[1], cp.size)
    if cp.heads is not None and call.heads % cp.heads.size:
        raise ValueError(
            f"cp_comm_type={cp.kind!r} shares out the heads, but this rank's {call.heads} are not "
            f"a multiple of the {cp.heads.size} ranks; use 'p2p', or a smaller all-to-all group"
        )


def checked(cp: Context, call: Call, sides: Sides | None, q: Tensor, k: Tensor) -> Call:
    """The call, once it is known that the whole rows, `q` and `k`, can be cut and served."""
    if call.sequences == "packed" and sides is not None and cp.size > 1:
        for name, side, x in ("cu_seqlens_q", sides[0], q), ("cu_seqlens_kv", sides[1], k):
            check_chunks(name, side.spans[0], cp.size)
            if not side.gaps:  # A rank's own lengths would pass for a row of mostly padding.
                message = (
                    f"under context parallelism {name} counts the tokens of all the ranks, so it "
                    f"must end at their total, unless {name}_padded leaves padding after it"
                )
                require(side.bounds[-1] == x.shape[1], message, side.bounds)
    if cp.keys is None or cp.keys.size == 1 or not call.banded:
        return call
    if q.shape[1] != k.shape[1]:
        _refuse(cp.kind, "a causal mask or a window with more keys or queries", "'a2a'")
    if call.right != 0 and sides is not None:
        _refuse(cp.kind, "padding with a window that is not causal", "'a2a'")
    if not call.causal and cp.kind != "all_gather":
        _refuse(cp.kind, "window_size", "'all_gather' or 'a2a'")
    if sides is not None and sides[0] is not sides[1]:
        message = (
            f"with a causal mask, cp_comm_type={cp.kind!r} needs the queries' sequences to be "
        )
        same = sides[0].tokens.segment == sides[1].tokens.segment
        if call.sequences == "packed":
            same = same.all() & (sides[0].spans == sides[1].spans)
        require(same, message + "the keys' too; otherwise use 'a2a'", sides[1].bounds)
    return call._replace(square=True, bottom_right=True)


def choose(cp: Context | None, call: Call, device: torch.device, seeded: bool) -> tuple[str, Call]:
    """The kernel, and the call as it gets it. A graph can seed only kernels that run by blocks."""
    partial = seeded and is_tracing()
    if cp is not None:
        size = 1 if cp.heads is None else cp.heads.size
        groups = call.groups // math.gcd(call.groups, size)
        call = call._replace(heads=call.heads // size, groups=groups)
        partial = partial or cp.keys is not None
    if partial:
        call = call._replace(partial=True)
    return _kernels.choose(call, device), call


def attend_here(
    kernel: str, call: Call, x: Operands, sides: Sides | None, seed: Tensor | None
) -> Result:
    """On whole rows."""
    if kernel == "fp8":
        return _fp8.attend(call, x), None
    if seed is None:
        return _kernels.run(kernel, call, x, sides)
    if call.partial:
        return _blockwise.attend(kernel, call, x, sides, seed)
    with _seeds.seeded(x.query.device, seed):
        return _kernels.run(kernel, call, x, sides)


def _order(cp: Context, x: Tensor, side: Side | None) -> Tensor:
    """Where each token is after the all-to-all."""
    size = cp.groups[0].size
    spans = None if side is None or side.spans is None else side.spans // (cp.size // size)
    return context.restoring(ARITHMETIC, x.shape[1] * size, size, x, spans)[0].long()  # type: ignore[no-any-return]


def attend(
    cp: Context,
    after: Tensor | None,
    kernel: str,
    call: Call,
    x: Operands,
    sides: Sides | None,
    seed: Tensor | None,
) -> Result:
    """This rank's output, and the largest logits of all the ranks. `after` is from `_consent`."""
    heads, keys = cp.heads, cp.keys
    if heads is not None:
        queries = _order(cp, x.query, sides and sides[0])
        orders = queries, _order(cp, x.key, sides and sides[1])
        x = _exchange.to_heads(x, heads, cp.rank % heads.size, *orders, after)
    if keys is None:
        out, largest = attend_here(kernel, call, x, sides, seed)
    else:
        schedule = "all_gather" if cp.kind == "all_gather" else "p2p"
        out, largest = _blockwise.attend(kernel, call, x, sides, seed, schedule, keys, after)
        if largest is not None:
            largest = _wire.wait(_wire.all_gather(largest[None], keys)).amax(0)
    if heads is not None:
        out = _exchange.to_tokens(out, heads, queries)
        if largest is not None:
            largest = _wire.wait(_wire.all_gather(largest, heads))
    return out, largest
