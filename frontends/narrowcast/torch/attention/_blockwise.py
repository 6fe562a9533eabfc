"""Attention by a schedule of blocks, as one op with its collectives inside.

A compiler that saw them would find the backward pass fetching what the forward pass already had,
and would keep every rank's keys in between.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from narrowcast.torch.attention import _ops
from narrowcast.torch.attention._blocks import Backward, Forward
from narrowcast.torch.attention._schedules import SCHEDULES, Local
from narrowcast.torch.attention._sequences import Side, Sides, whole
from narrowcast_core.attention.blocks import Partial
from narrowcast_core.attention.call import Call
from narrowcast_core.attention.operands import Operands, Tokens
from narrowcast_core.collectives import Group

_MORE = (
    ", SymInt longest_q, bool gaps_q, SymInt longest_k, bool gaps_k, "
    "str kernel, str schedule, str group, int size"
)
ALONE = Group("", 1)


def _arrays(side: Side) -> list[Tensor | None]:
    return [*side.tokens, side.bounds, side.spans]


def _side(position: Any, segment: Any, bounds: Any, spans: Any, longest: int, gaps: bool) -> Side:
    return Side(Tokens(position, segment), bounds, longest, gaps, spans=spans)


def _unpacked(constants: Sequence[Any], *arguments: Any) -> tuple[Local, tuple[Any, ...]]:
    """The schedule, and the arguments of a pass."""
    call, x, (*sizes, kernel, name, group, size) = _ops.read_common(*arguments)
    hidden, slopes, seed = constants[8:11]
    x = x._replace(hidden=hidden, slopes=slopes)
    sides = _side(*constants[:4], *sizes[:2]), _side(*constants[4:8], *sizes[2:])
    schedule = SCHEDULES[name](call, x, sides, Group(group, size))
    return schedule, (kernel, x, seed, schedule.parts, schedule.places)


def _forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    schedule, given = _unpacked(*arguments)
    work = Forward(*given)
    with torch.autocast(work.x.query.device.type, enabled=False):
        schedule.forward(work.add)
    return work.result()


def _gradients(schedule: Local, given: Any, merged: Partial, grad: Tensor) -> list[Tensor]:
    work = Backward(merged, grad, *given)
    with torch.autocast(grad.device.type, enabled=False):
        return work.result(*schedule.backward(work.add))


def _backward(grad: Tensor, out: Tensor, lse: Tensor, *arguments: Any) -> list[Tensor]:
    return _gradients(*_unpacked(*arguments), Partial(out, lse), grad)


def _fake(_: Any, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    lse = q.new_empty(q.shape[:3], dtype=torch.float32)
    return q.new_empty(*q.shape[:3], v.shape[3]), lse, q.new_empty(q.shape[2])


_attend = _ops.declare("blockwise_attention", _forward, _backward, _fake, 2, _MORE)


def whole_rows(call: Call, x: Operands, ranks: int = 1) -> Sides:
    s, t = x.query.shape[1] * ranks, x.key.shape[1] * ranks
    return whole(x.query, s, t - s if call.bottom_right else 0), whole(x.key, t)


def gradients(
    kernel: str, call: Call, x: Operands, sides: Sides, merged: Partial, grad: Tensor
) -> list[Tensor]:
    """Of a call on one device, whoever found its output."""
    schedule = Local(call, x, sides, ALONE)
    return _gradients(schedule, (kernel, x, None, schedule.parts, schedule.places), merged, grad)


def attend(
    kernel: str,
    call: Call,
    x: Operands,
    sides: Sides | None,
    seed: Tensor | None,
    schedule: str = "local",
    group: Group = ALONE,
    after: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The output, and the largest logits of this rank's queries.

    `x` is this rank's, but for its slopes and the keys' axis of its mask and bias. `sides` are the
    whole rows'. In a graph, the op waits for `after`.
    """
    if sides is None:
        sides = whole_rows(call, x, group.size)
    out, _, largest = _attend(
        [*_arrays(sides[0]), *_arrays(sides[1]), x.hidden, x.slopes, seed, after],
        *_ops.common_arguments(call, x),
        *(sides[0].longest, sides[0].gaps, sides[1].longest, sides[1].gaps),
        *(kernel, schedule, *group),
    )
    return out, largest if call.max_logit else None
