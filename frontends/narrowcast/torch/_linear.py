"""The core's linear layer, wired to autograd."""

import functools
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowcast.torch import _context
from narrowcast.torch._host import describe, dtype_name, write_back
from narrowcast.torch._layer_host import LAYER_HOST, accumulate, claim, is_eager, is_real, run_pass
from narrowcast_backends import dispatch
from narrowcast_backends.dispatch import Dispatcher
from narrowcast_core.checks import UnsupportedError
from narrowcast_core.host import Array, Arrays, Host, check_float
from narrowcast_core.layers.linear import Copies, Linear

TICKET = torch.zeros((), dtype=torch.float32, device="cpu", requires_grad=True)
"""A compiler drops work that yields no gradient, so a fused accumulation yields one for this."""


_serial = itertools.count()
"""Sets each traced accumulation apart, or a compiler would merge two that add the same values."""


class _Config(NamedTuple):
    layer: Linear
    delayed: bool
    stochastic: bool


@functools.lru_cache(maxsize=1024)
def _configure(
    dispatcher: Dispatcher,
    key: str | None,
    device: torch.device,
    keep_input: bool,
    dtype: torch.dtype,
    *gradients: torch.dtype | None,
) -> _Config:
    plan = dispatcher.capabilities(describe(device)).admit(_context.SETTINGS[key]) if key else None
    check_float("the input", dtype_name(dtype))
    dx, dw, db = (None if wanted is None else dtype_name(wanted) for wanted in gradients)
    layer = Linear(plan, dtype_name(dtype), dx, dw, db, keep_input=keep_input)
    return _Config(layer, bool(plan and plan.delayed), bool(plan and plan.stochastic))


class _Call(NamedTuple):
    """What backward needs that autograd need not track."""

    layer: Linear
    tape: _context.Tape | None
    state: Tensor | None
    key: Tensor | None
    fused: "Fused | None"


class Fused(NamedTuple):
    """Where `fuse_wgrad_accumulation` sends the weight's gradient."""

    main_grad: Tensor | None
    """None when eager, where it is looked up in backward: some trainers attach it only then."""
    overwrite: bool
    placeholder: bool
    """Whether autograd still gets a gradient, of zeros, so that the weight's hooks fire."""


def main_grad_of(weight: Tensor) -> Tensor:
    main_grad = getattr(weight, "main_grad", None)
    if not isinstance(main_grad, Tensor) or main_grad.shape != weight.shape:
        found = tuple(main_grad.shape) if isinstance(main_grad, Tensor) else main_grad
        raise RuntimeError(
            f"fuse_wgrad_accumulation=True needs weight.main_grad to be a tensor of shape "
            f"{tuple(weight.shape)}; got {found}"
        )
    return main_grad


def _is_wanted(node: Any) -> bool:
    """`autograd.grad`, and `backward(inputs=...)`, may want only some gradients."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # It raises for a leaf whose gradient `autograd.grad` returns.
        return True


def _forward(layer: Linear, host: Host, x: Array, state: Array, *rest: Array) -> Arrays:
    w, bias, key, *codes = rest
    weight = Copies(tuple(codes[:3]), tuple(codes[3:])) if codes else None
    y, saved, state = layer.forward(host, x, w, bias, state, key, weight)
    return y, *saved, state


def _backward(
    static: tuple[Linear, int], host: Host, g: Array, state: Array, *rest: Array
) -> Arrays:
    (layer, features), (key, into) = static, rest[:2]
    return layer.backward(host, g, rest[2:], features, state, key, into)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, w: Tensor, bias: Any, ticket: Any, codes: Arrays, call: _Call
    ) -> Tensor:
        ctx.narrowcast_tape, ctx.call = call.tape, call
        ctx.features, ctx.weight = w.shape[1], w if call.fused else None
        y, *saved = run_pass(_forward, call.layer, x, call.state, w, bias, call.key, *codes)
        ctx.save_for_backward(*saved)
        # Autograd would forbid changing the output in place if it were a view.
        return y.detach() if y._is_view() else y  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Arrays:
        if torch.is_grad_enabled():
            raise UnsupportedError(
                "narrowcast layers have no second derivative; drop create_graph=True"
            )
        layer, _, state, key, fused = ctx.call
        saved = ctx.saved_tensors
        if fused and is_real(g) and not _is_wanted(ctx.next_functions[1][0]):
            layer, fused = layer.with_dw(None), None
        if not fused:
            return (
                *run_pass(_backward, (layer, ctx.features), g, state, key, None, *saved),
                None,
                None,
                None,
            )

        weight, ticket = ctx.weight, None
        main_grad = main_grad_of(weight) if fused.main_grad is None else fused.main_grad
        static = layer.with_dw(dtype_name(main_grad.dtype)), ctx.features
        into = claim(main_grad, fused.overwrite) if is_eager(g) else None
        dx, dw, db = run_pass(_backward, static, g, state, key, into, *saved)
        if into is None:
            ticket = accumulate(main_grad, dw, fused.overwrite, next(_serial))
        else:
            write_back(into, dw)
        zeros = None
        if fused.placeholder:
            weight.grad_added_to_main_grad = True
            zeros = weight.new_zeros(()).expand(weight.shape)
        return dx, zeros, db, ticket if ctx.needs_input_grad[3] else None, None, None


@torch.compiler.allow_in_graph
def linear(
    setting: str | None,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    state: Tensor | None,
    dtype: torch.dtype,
    keep_input: bool,
    fused: tuple[Any, ...] | None,
    ticket: Tensor | None,
    cached: Arrays | None,
    cache: bool,
) -> tuple[Tensor, Arrays | None]:
    """`x @ w.T + bias`. With `cache`, also the quantized weight, to be passed back as `cached`.

    Dynamo leaves this call whole, and AOTAutograd traces through it, down to our custom ops.
    """
    wanted = torch.is_grad_enabled()
    dx, dw, db = [
        t.dtype if wanted and t is not None and t.requires_grad else None for t in (x, w, bias)
    ]
    choice = dispatch.current(), setting, x.device, keep_input, dtype
    layer, delayed, stochastic = _configure(*choice, dx, dw, db)
    tape = _context.remember() if is_real(x) else None
    key = None
    if stochastic:
        # Drawn whether or not a gradient is wanted, so that both passes of a checkpoint draw alike.
        key = torch.nn.functional.pad(
            torch.randint(2**31 - 1, (2,), dtype=torch.int32, device=x.device), (0, 2)
        )
    if cache:
        both = _configure(*choice, dtype, None, None).layer
        copies, _ = both.quantize_weight(LAYER_HOST, w.detach(), state, key)
        cached = *copies.rows, *copies.cols
    codes = tuple(cached or ())

    rows = x if x.dim() == 2 else x.reshape(x.shape[:-1].numel(), x.shape[-1])
    if dx or dw or db:
        if codes and is_real(x) and codes[0].is_inference():  # Autograd cannot save those.
            codes = tuple(None if part is None else part.clone() for part in codes)
        if delayed and tape and tape.outer.region:
            tape.outer.region.needs_grad = True
        call = _Call(layer, tape, state, key, Fused(*fused) if fused and dw else None)
        y = _Linear.apply(rows, w, bias, ticket, codes, call)  # type: ignore[no-untyped-call]
    else:
        y = run_pass(_forward, layer, rows, state, w, bias, key, *codes)[0]
    return y if x.dim() == 2 else y.view(*x.shape[:-1], w.shape[0]), cached if cache else None
