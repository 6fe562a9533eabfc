"""The plain form, a chunk of queries at a time, so that memory is linear in the sequence."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from narrowcast.torch.attention._arithmetic import ARITHMETIC
from narrowcast_core.attention import plain
from narrowcast_core.attention.call import Call
from narrowcast_core.attention.operands import Operands
from narrowcast_core.attention.visibility import key_range, located

Result = tuple[Tensor, Tensor | None]


def _plain(call: Call, x: Operands) -> Result:
    return plain.attend(ARITHMETIC, call, x, lambda p: torch.nn.functional.dropout(p, call.dropout))


def _chunk(call: Call, x: Operands, start: int) -> Result:
    queries, keys = x.query.shape[1], x.key.shape[1]
    stop = min(start + plain.CHUNK, queries)
    low, high = key_range(call, start, stop, queries, keys)
    x = x.along_queries(lambda a, axis: a.narrow(axis, start, stop - start))
    return _plain(call, x.along_keys(lambda a, axis: a.narrow(axis, low, high - low)))


def attend(call: Call, x: Operands) -> Result:
    x = located(ARITHMETIC, call, x)
    if x.query.shape[1] <= plain.CHUNK:
        return _plain(call, x)
    x = x._replace(key=x.key.float(), value=x.value.float())  # Their gradients add up in fp32.
    chunks = [
        checkpoint(_chunk, call, x, start, use_reentrant=False)
        for start in range(0, x.query.shape[1], plain.CHUNK)
    ]
    largest = torch.stack([chunk[1] for chunk in chunks]).amax(0) if call.max_logit else None
    return torch.cat([chunk[0] for chunk in chunks], 1), largest
