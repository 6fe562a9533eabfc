"""Attention on flex attention, which is fused only once it is compiled."""

import functools
import importlib.util
import os
import shutil
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.nn.functional import pad

from narrowcast.torch._tracing import is_tracing
from narrowcast.torch.attention._arithmetic import ARITHMETIC, widened
from narrowcast_core.attention.call import Call
from narrowcast_core.attention.operands import PADDING, Operands, Tokens
from narrowcast_core.attention.visibility import biased, located, visible, visible_blocks

BLOCK = 128
_NARROWEST = 16
Result = tuple[Tensor, Tensor | None]


@functools.cache
def obstacle() -> str:
    """Why PyTorch cannot compile the kernel on this machine; empty if it can."""
    if not importlib.util.find_spec("triton"):
        return "it needs Triton"
    if not any(map(shutil.which, (os.environ.get("CC", "gcc"), "gcc", "clang"))):
        return "PyTorch needs a C compiler to build it"
    if torch._dynamo.config.disable or os.environ.get("TORCHDYNAMO_DISABLE") == "1":
        return "it needs torch.compile, which is disabled"
    return ""


@torch.library.custom_op("narrowcast::stored", mutates_args=())
def _stored(x: Tensor) -> Tensor:
    """A copy in memory. Inductor would otherwise paste what computes `x` into the kernel's rule."""
    return x.clone(memory_format=torch.contiguous_format)


_stored.register_fake(lambda x: x.new_empty(x.shape))


def _whole_blocks(tokens: Tokens, batch: int) -> Tokens:
    segment = torch.zeros_like(tokens.position) if tokens.segment is None else tokens.segment
    size = segment.shape[1]
    more = 0, (size + BLOCK - 1) // BLOCK * BLOCK - size
    filled = Tokens(pad(tokens.position, more), pad(segment, more, value=PADDING))
    return filled.map(lambda a: _stored(a.expand(batch, -1)))


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """For each block of queries, how many blocks of keys are chosen; and those first."""
    chosen = blocks[:, None].to(torch.int32)
    order = chosen.argsort(dim=3, descending=True, stable=True)
    return chosen.sum(3, dtype=torch.int32), order.to(torch.int32).contiguous()


def _reader(x: Tensor | None) -> Callable[..., Any]:
    """One element of an array that broadcasts to the logits' shape."""
    if x is None:
        return lambda *index: None
    axes = [axis for axis in range(4) if x.shape[axis] != 1] or [0]
    dense = _stored(x.reshape([x.shape[axis] for axis in axes]))
    if dense.numel() == 1:
        return lambda *index: dense[index[0] * 0]
    return lambda *index: dense[tuple(index[axis] for axis in axes)]


def _attend(call: Call, x: Operands) -> Result:
    x = located(ARITHMETIC, call, x)
    batch = x.query.shape[0]
    queries, keys = _whole_blocks(x.queries, batch), _whole_blocks(x.keys, batch)
    hidden, slope = _reader(x.hidden), _reader(x.slopes)

    def pair(b: Tensor, i: Tensor, j: Tensor) -> tuple[Tokens, Tokens]:
        return queries.map(lambda a: a[b, i]), keys.map(lambda a: a[b, j])

    def mask_mod(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Any:
        return visible(call, *pair(b, i, j), hidden(b, h, i, j))

    def score_mod(logit: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Any:
        return biased(call, logit, *pair(b, i, j), None, slope(b, h, i, j))

    blocks = (tokens.map(lambda a: a.unflatten(1, (-1, BLOCK))) for tokens in (queries, keys))
    some, every = visible_blocks(ARITHMETIC, call, *blocks)
    if call.masked:
        every = torch.zeros_like(every)
    block_mask = BlockMask.from_kv_blocks(
        *_listed(some & ~every),
        *_listed(every),
        BLOCK_SIZE=BLOCK,
        mask_mod=mask_mod,
        seq_lengths=(x.query.shape[1], x.key.shape[1]),
    )
    q, k, v = (widened(a, _NARROWEST).transpose(1, 2) for a in (x.query, x.key, x.value))
    out, aux = flex_attention(
        q,
        k,
        v,
        score_mod if call.bias == "alibi" else None,
        block_mask,
        call.scale,
        enable_gqa=call.heads != call.groups,
        return_aux=AuxRequest(lse=call.sinks, max_scores=call.max_logit),
    )
    if aux.lse is not None:
        share = torch.sigmoid(aux.lse.clamp(min=torch.finfo(torch.float32).min) - x.sinks[:, None])
        out = (out * share[..., None]).to(out.dtype)
    largest = None
    if aux.max_scores is not None:
        largest = aux.max_scores.detach().amax((0, 2)).to(out.dtype)
    return out.transpose(1, 2)[..., : call.value_size], largest


@functools.lru_cache(maxsize=256)
def _compiled(call: Call) -> Callable[[Call, Operands], Result]:
    """A function of its own for each call: Dynamo counts recompilations, and guesses which numbers
    vary, function by function."""
    name = f"flex_{abs(hash(call)):x}"
    own = types.FunctionType(_attend.__code__.replace(co_name=name), globals(), name)
    return torch.compile(own, fullgraph=True)


def attend(call: Call, x: Operands) -> Result:
    if is_tracing():
        return _attend(call, x)
    # Sizes of 1, strides and gradient modes each take a graph, and the default allows only 8.
    with torch._dynamo.config.patch(recompile_limit=64):
        return _compiled(call)(call, x)
