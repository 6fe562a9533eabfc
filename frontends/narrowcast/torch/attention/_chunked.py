"""The plain form, a chunk of queries at a time, so that memory is linear in the sequence.

`torch.compile` sees one op. It would unroll the loop, and then compile again for every length.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from narrowcast.torch._context import is_graphed
from narrowcast.torch._tracing import is_tracing
from narrowcast.torch.attention import _ops
from narrowcast.torch.attention._arithmetic import ARITHMETIC
from narrowcast_core.attention import plain
from narrowcast_core.attention.call import Call
from narrowcast_core.attention.operands import Operands, Tokens
from narrowcast_core.attention.visibility import key_range, located

Result = tuple[Tensor, Tensor | None]
Drop = Callable[[Tensor], Tensor]


def _chunk(call: Call, x: Operands, drop: Drop, start: int) -> Result:
    queries, keys = x.query.shape[1], x.key.shape[1]
    stop = min(start + plain.CHUNK, queries)
    low, high = key_range(call, start, stop, queries, keys)
    x = x.along_queries(lambda a, axis: a.narrow(axis, start, stop - start))
    x = x.along_keys(lambda a, axis: a.narrow(axis, low, high - low))
    return plain.attend(ARITHMETIC, call, x, drop)


def _starts(x: Operands) -> range:
    return range(0, max(x.query.shape[1], 1), plain.CHUNK)


def _widened(x: Operands) -> Operands:
    """So that the gradients of keys and values add up in fp32."""
    return x._replace(key=x.key.float(), value=x.value.float())


def _joined(call: Call, x: Operands, drop: Drop, chunk: Callable[..., Result]) -> Result:
    x = _widened(x)
    outs, largest = zip(*(chunk(call, x, drop, start) for start in _starts(x)), strict=True)
    return torch.cat(outs, 1), torch.stack(largest).amax(0) if call.max_logit else None


def _unpacked(constants: Sequence[Any], *arguments: Any) -> tuple[Call, Operands, Drop]:
    """From the ops' arguments. Both of them drop the same weights, since they have one seed."""
    call, x, _ = _ops.read_common(*arguments)
    *places, hidden, slopes, seed = constants
    q, dropout = x.query, call.dropout
    generator = None if seed is None else torch.Generator(q.device).manual_seed(int(seed))

    def drop(weights: Tensor) -> Tensor:
        kept = torch.rand(weights.shape, generator=generator, device=q.device) >= dropout
        return weights * kept / (1 - dropout)

    queries, keys = Tokens(*places[:2]), Tokens(*places[2:])
    return call, x._replace(queries=queries, keys=keys, hidden=hidden, slopes=slopes), drop


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    out, largest = _joined(*_unpacked(*arguments), _chunk)
    return out.contiguous(), out.new_zeros(out.shape[2]) if largest is None else largest


def _backward(grad: Tensor, *arguments: Any) -> list[Tensor]:
    call, x, drop = _unpacked(*arguments)
    wide = _widened(x)
    with torch.inference_mode(False), torch.enable_grad():  # Both, for autograd inside an op.
        given = {name: a for name in _ops.LEARNED if (a := getattr(wide, name)) is not None}
        leaves = {name: a.detach().requires_grad_() for name, a in given.items()}
        totals = [a.new_zeros(a.shape) for a in given.values()]
        for start in _starts(x):
            out, _ = _chunk(call, wide._replace(**leaves), drop, start)
            rows = grad[:, start : start + plain.CHUNK]
            parts = torch.autograd.grad(out, list(leaves.values()), rows)
            for total, part in zip(totals, parts, strict=True):
                total += part
    return [total.to(getattr(x, name).dtype) for name, total in zip(given, totals, strict=True)]


def _fake(_: Any, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(*q.shape[:3], v.shape[3]), q.new_empty(q.shape[2])


_attend = _ops.declare("chunked_attention", _forward, _backward, _fake)


def _as_one_op(call: Call, x: Operands) -> Result:
    seed = torch.randint(2**62, (), device="cpu") if call.dropout else None
    constants = [*x.queries, *x.keys, x.hidden, x.slopes, seed]
    out, largest = _attend(constants, *_ops.common_arguments(call, x))
    return out, largest if call.max_logit else None


def attend(call: Call, x: Operands) -> Result:
    x = located(ARITHMETIC, call, x)
    if is_tracing():
        return _as_one_op(call, x)
    drop = functools.partial(torch.nn.functional.dropout, p=call.dropout)
    if x.query.shape[1] <= plain.CHUNK:
        return plain.attend(ARITHMETIC, call, x, drop)
    if call.dropout and is_graphed():
        return _joined(call, x, drop, _chunk)
    return _joined(call, x, drop, functools.partial(checkpoint, _chunk, use_reentrant=False))
