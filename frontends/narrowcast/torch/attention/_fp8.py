"""FP8 attention, wired to autograd. Backward runs in high precision, from what the codes hold."""

import ast
import functools
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from narrowcast.torch import _context
from narrowcast.torch._autocast import active_key
from narrowcast.torch._host import HOST, bench, describe
from narrowcast.torch._layer_host import LAYER_HOST, is_real, own, refuse_second_derivative
from narrowcast.torch.attention import _blockwise, _kernels, _varlen
from narrowcast_backends import dispatch, first_use
from narrowcast_backends.attention import route_backward
from narrowcast_backends.dispatch import Dispatcher
from narrowcast_core.attention import fp8
from narrowcast_core.attention.call import Call
from narrowcast_core.attention.operands import Operands
from narrowcast_core.plan import Setting


@functools.lru_cache(maxsize=256)
def _admitted(dispatcher: Dispatcher, setting: Setting, device: torch.device) -> tuple[str, bool]:
    element, output = fp8.request(setting, dispatcher.capabilities(describe(device)))
    first_use.vouch_attention(dispatcher, describe(device), bench(device), element)
    return element, output


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _request(key: str, name: str | None, device: torch.device) -> tuple[str, bool]:
    setting = fp8.setting_for(_context.SETTINGS[key], name)
    return ("", False) if setting is None else _admitted(dispatch.current(), setting, device)


def requested(call: Call, name: str | None, device: torch.device) -> Call:
    """The call, with what the recipe in force asks of a layer of that name."""
    if (key := active_key()) is None:
        return call
    element, output = _request(key, name, device)
    return call._replace(fp8=element, fp8_output=output)


@functools.lru_cache(maxsize=256)
def _parsed(fields: str) -> Call:
    """A custom op takes no object, so it gets the text of the Call's fields."""
    return Call(*ast.literal_eval(fields))


@torch.library.custom_op("narrowcast::fp8_attention_backward", mutates_args=())
def _backward(grad: Tensor, saved: list[Tensor], fields: str, turned: bool) -> list[Tensor]:
    call = _parsed(fields)
    x, merged = fp8.restore(HOST, call, tuple(saved), turned)
    call, sides = call._replace(partial=True), _blockwise.whole_rows(call, x)
    if (kernel := route_backward(call, _kernels.site(grad.device))) == "varlen":
        found = _varlen.block_gradients(call, x, sides, merged, grad)
    else:
        found = _blockwise.gradients(kernel, call, x, sides, merged, grad)
    return [each.contiguous() for each in found]


@_backward.register_fake
def _(grad: Tensor, saved: list[Tensor], fields: str, turned: bool) -> list[Tensor]:
    call, (b, g, t, _) = _parsed(fields), saved[2].shape
    sizes = call.key_size, call.value_size
    return [grad.new_empty(*grad.shape[:3], sizes[0]), *(grad.new_empty(b, t, g, n) for n in sizes)]


class _Attend(torch.autograd.Function):
    """If `turned`, the operands and the output have the sequence first."""

    @staticmethod
    def forward(ctx: Any, call: Call, turned: bool, *operands: Tensor) -> Tensor:
        out, saved = fp8.forward(LAYER_HOST, call, operands, True, turned)
        ctx.call, ctx.turned = call, turned
        ctx.save_for_backward(*saved)
        return own(out)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        saved, fields = list(ctx.saved_tensors), repr(tuple(ctx.call))
        found = _backward(_turn(grad, ctx.turned), saved, fields, ctx.turned)
        return None, None, *(_turn(each, ctx.turned) for each in found)


def _turn(x: Tensor, turned: bool) -> Tensor:
    return x.transpose(0, 1) if turned else x


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _attend(q: Tensor, k: Tensor, v: Tensor, *fields: Any) -> Tensor:
    call, turned = Call(*fields), bool(q.stride(0) < q.stride(1))
    operands = tuple(_turn(x, turned) for x in (q, k, v))
    if is_real(q):
        _context.remember()  # So that a checkpoint's replay finds the recipe.
    if torch.is_grad_enabled() and any(x.requires_grad for x in operands):
        return _turn(_Attend.apply(call, turned, *operands), turned)  # type: ignore[no-untyped-call]
    return _turn(fp8.forward(LAYER_HOST, call, operands, False, turned)[0], turned)


def attend(call: Call, x: Operands) -> Tensor:
    # Dynamo may have made the two floats symbolic, and the kernel is compiled for its scale.
    call = call._replace(scale=guard_scalar(call.scale), dropout=0.0)
    return _attend(x.query, x.key, x.value, *call)  # type: ignore[no-any-return]
