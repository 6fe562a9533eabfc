"""The core's quantized layers, wired to autograd."""

import functools
import math
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from narrowcast.torch import _context, _splitting, _stand_ins, _two_states, _watching
from narrowcast.torch._accumulation import Accumulation, Sum
from narrowcast.torch._host import (
    HOST,
    describe,
    device_capabilities,
    dtype_name,
    random_key,
    vouch,
)
from narrowcast.torch._kept import keep_weights
from narrowcast.torch._layer_host import (
    LAYER_HOST,
    as_rows,
    claim,
    is_eager,
    is_real,
    own,
    refuse_second_derivative,
    run_pass,
    shaped,
)
from narrowcast.torch._postponed import Queue, Work, versions
from narrowcast.torch.tensor._tensor import QuantizedTensor, quantize
from narrowcast_backends import dispatch
from narrowcast_backends.dispatch import Dispatcher
from narrowcast_core.collectives import Group
from narrowcast_core.host import Array, Arrays, Host, check_float
from narrowcast_core.layers.fused import HOLDABLE, MORE, W2, WEIGHTS, Form, Fused, W, X
from narrowcast_core.layers.linear import CODES
from narrowcast_core.layers.operands import Held
from narrowcast_core.layers.parallel import COLUMN, Split
from narrowcast_core.layout import Layout
from narrowcast_core.numerics import activations
from narrowcast_core.numerics.norms import Norm

Links: TypeAlias = tuple[Any, ...]
"""The core's `Form`, in the plain values that a compiled graph can hold: the arguments of
`Norm.of`, an activation's name and the items of its parameters, `residual`, `keep_input`, the
fields of a `Split`, with its group's name and size first, `keep_weight` and `postponed`."""


class _Config(NamedTuple):
    layer: Fused
    delayed: bool
    stochastic: bool
    turned: Fused | None
    """The layer with fewer copies, for sizes that are all multiples of 16, if this chip has one."""


@functools.lru_cache(maxsize=1024)
def _configure(
    dispatcher: Dispatcher,
    keys: tuple[str, ...],
    device: torch.device,
    links: Links,
    held: tuple[Held | None, ...],
    dtype: torch.dtype,
    *gradients: torch.dtype | None,
) -> _Config:
    here = dispatcher.capabilities(describe(device))
    plans = [here.admit(_context.SETTINGS[key]) for key in keys]
    check_float("the input", dtype_name(dtype))
    norm, activation, residual, keep_input, split, keep_weight, postponed = links
    plans = plans if split else list(map(here._swizzled, plans))  # Gathers join plain scales.
    plan, second_plan, *_ = *plans, None, None
    form = Form(
        norm and Norm.of(*norm),
        activation and activations.from_name(activation[0], dict(activation[1])),
        residual,
        stacked=len(gradients) > MORE,
        keep_input=keep_input,
        keep_weight=keep_weight,
        postponed=postponed,
        held=held,
        split=split and Split(Group(*split[:2]), *split[2:]),
    )
    wanted = [None if given is None else dtype_name(given) for given in gradients]
    wanted[W] = next(filter(None, (wanted[W], *wanted[MORE:])), None)
    layer = Fused(plan, dtype_name(dtype), form, tuple(wanted[:MORE]), second_plan)
    turned = None
    if not split and here._turns(*plans):
        turned = replace(layer, form=form._replace(turned=True))
    vouch(
        dispatcher, device, (each for made in (layer, turned) if made for each in made.products())
    )
    return _Config(layer, any(p.delayed for p in plans), any(p.stochastic for p in plans), turned)


def concrete(links: Links) -> Links:
    """Under dynamic shapes a compiler makes numbers symbolic. This has it guard on them instead."""
    links = torch.utils._pytree.tree_map_only(torch.SymInt, int, links)
    return torch.utils._pytree.tree_map_only(torch.SymFloat, float, links)  # type: ignore[no-any-return]


class _Call(NamedTuple):
    """What backward needs that autograd need not track."""

    layer: Fused
    tape: _context.Tape | None
    state: Tensor | None
    key: Tensor | None
    accumulations: tuple[Any, ...] | None
    """For each weight, the fields of an `Accumulation`, or None."""
    queue: Queue | None
    run: _watching.Runner


def _forward(
    static: tuple[Fused, int], host: Host, x: Array, state: Array, key: Array, *rest: Array
) -> Arrays:
    layer, count = static
    y, saved, state = layer.forward(host, (x, *rest[:count]), state, key, rest[count:])
    return y, *saved, state


def _backward(
    static: tuple[Fused, Any], host: Host, g: Array, state: Array, key: Array, *rest: Array
) -> Arrays:
    layer, features = static
    gradients, state = layer.backward(host, g, rest[2:], features, state, key, rest[:2])
    return *gradients, state


def _run_forward(call: _Call, operands: Arrays, codes: Arrays) -> Arrays:
    if any(call.layer.form.held):
        # A pass takes its device from its first array.
        operands = tuple(codes[0] if isinstance(t, QuantizedTensor) else t for t in operands)
    static, (x, *rest) = (call.layer, len(operands) - 1), operands
    return call.run(_forward, static, x, call.state, call.key, *rest, *codes)


def _postponing(
    static: tuple[Fused, Any], host: Host, g: Array, state: Array, key: Array, *rest: Array
) -> Arrays:
    """`_backward`. After the gradients comes what each weight's is to be computed from."""
    *gradients, state = _backward(static, host, g, state, key, *rest)
    sides = [x for i in WEIGHTS for x in gradients[i] or (None,) * CODES]
    return *(None if i in WEIGHTS else x for i, x in enumerate(gradients)), *sides, state


def _postpone(ctx: Any, layer: Fused, operand: int, sides: Arrays, buffer: Any) -> None:
    weights = [w if w.requires_grad else None for w in ctx.weights[operand]]

    def compute(into: Arrays) -> Arrays:
        dw = layer.weight_gradient(HOST, operand, sides, into[0] if into else None)
        return dw.split(ctx.parts) if len(weights) > 1 else (dw,)

    into = () if buffer is None else (buffer,)
    work = Work(weights, into or [None] * len(weights), into, compute, versions(sides))
    ctx.call.queue.add(ctx.call.tape.thread, work)


def _diverted(ctx: Any, g: Tensor) -> tuple[list[Any], Tensor | None]:
    """Backward, with weights' gradients postponed, or sent to `main_grad`. Also the ticket's."""
    (layer, _, state, key, _, queue, _), saved = ctx.call, ctx.saved_tensors
    buffers: list[tuple[Sum, Tensor]] = []
    into: dict[int, Tensor | None] = dict.fromkeys(WEIGHTS)
    for item in ctx.sums or ():
        if (buffer := item.buffer(ctx, g)) is None:
            layer = layer.with_gradient(item.operand, None)
            continue
        layer = layer.with_gradient(item.operand, dtype_name(buffer.dtype))
        tied = any(buffer is other for _, other in buffers)
        if queue or (is_eager(g) and not tied):
            claim([(buffer, item.how.overwrite)])
            into[item.operand] = buffer
        buffers.append((item, buffer))
    static, ticket, run = (layer, ctx.features), None, _postponing if queue else _backward
    gradients = list(ctx.call.run(run, static, g, state, key, *into.values(), *saved))
    for i, start in zip(WEIGHTS, (MORE, MORE + CODES), strict=True):
        if queue and layer.gradients[i]:
            _postpone(ctx, layer, i, tuple(gradients[start : start + CODES]), into[i])
    for item, buffer in buffers:
        i, added = item.operand, into[item.operand] is not None
        gradients[i], ticket = item.deliver(
            buffer, buffer if queue else gradients[i], added, ticket
        )
    return gradients[:MORE], ticket


class _Layer(torch.autograd.Function):
    """Its arguments: the core's operands, a ticket, any cached codes, and the `_Call`."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        operands, (codes, call) = arguments[:-3], arguments[-2:]
        w, w2 = operands[W], operands[W2]
        ctx.narrowcast_tape, ctx.call = call.tape, call
        ctx.features = (w.shape[1],) if w2 is None else (w.shape[1], w2.shape[1])
        ctx.parts = operands[MORE:] and [part.shape[0] for part in (w, *operands[MORE:])]
        ctx.sums = call.accumulations and [
            Sum(i, sum(x is not None for x in operands[:i]), operands[i], Accumulation(*how))
            for i, how in zip(WEIGHTS, call.accumulations, strict=False)
            if how
        ]
        ctx.weights = call.queue and {W: (w, *operands[MORE:]), W2: (w2,)}
        y, *saved = _run_forward(call, operands, codes)
        ctx.save_for_backward(*saved)
        return own(y)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Arrays:
        refuse_second_derivative()
        if ctx.sums or ctx.call.queue:
            gradients, ticket = _diverted(ctx, g)
        else:
            (layer, _, state, key, _, _, run), saved, ticket = ctx.call, ctx.saved_tensors, None
            static = layer, ctx.features
            gradients = list(run(_backward, static, g, state, key, None, None, *saved))
        if ctx.parts:
            dw = gradients[W]
            gradients[W], *more = [None] * len(ctx.parts) if dw is None else dw.split(ctx.parts)
            gradients += more
        return *gradients, ticket if ctx.needs_input_grad[-3] else None, None, None


def held_codes(x: Any, settings: tuple[str, ...], second: bool) -> tuple[Held, Arrays] | None:
    """How an operand of a layer's first or second product is held, if it is, and its arrays.

    A view may have no codes that a product could read. Codes that stand in for a weight serve only
    if they are those that the recipe would make of it.
    """
    if not isinstance(x, QuantizedTensor):
        return None
    q = x._resolve()
    found = q and Held.of(q)
    if not found or (x._stands_in and not _stand_ins.serves(x, settings, second)):
        return None
    # Under dynamic shapes, `int` has a compiler guard on the width.
    return found[0]._replace(features=int(found[0].features)), found[1]


def _hold(
    operands: Arrays, settings: tuple[str, ...]
) -> tuple[Arrays, tuple[Held | None, ...], Arrays]:
    """The operands, how the quantized ones are held, and their arrays. Others are dequantized."""
    given, held = list(operands), []
    codes: list[Array] = []
    for i in HOLDABLE:
        found = held_codes(given[i], settings, i == W2)
        held.append(found and found[0])
        if found:
            codes += found[1]
        elif isinstance(given[i], QuantizedTensor):
            given[i] = given[i].dequantize()
    return tuple(given), tuple(held), tuple(codes)


@torch.compiler.allow_in_graph
def as_input(setting: str, y: Tensor, name: str | None = None, size: int = 1) -> Tensor:
    """`y`, quantized as the input of a layer under that recipe.

    If it is a shard over the group of that name, a scale for the whole tensor is shared.
    """
    plan = device_capabilities(y.device).admit(_context.SETTINGS[setting])
    if plan.fprop is None:
        return y
    layout = Layout.of_input(plan, torch.is_grad_enabled())
    shared = all(cast.standalone().amax_block == (0, 0) for cast in layout.casts())
    return quantize(y, layout, group=Group(name, int(size)) if name and shared else None)


@torch.compiler.allow_in_graph
def layer(
    settings: tuple[str, ...],
    links: Links,
    operands: Arrays,
    state: Tensor | None,
    dtype: torch.dtype,
    accumulations: tuple[Any, ...] | None,
    ticket: Tensor | None,
    cached: Arrays | None,
    cache: bool,
    quantized: bool,
    queue: Queue | None = None,
    note: _watching.Note | None = None,
) -> tuple[Tensor, Arrays | None]:
    """The layer's output. With `cache`, also the quantized weights, to be passed back as `cached`.

    `settings` has the recipe's key, none, or one for each product. `quantized` says that an operand
    is a `QuantizedTensor`. Dynamo leaves this call whole, and AOTAutograd traces through it, down
    to our custom ops.
    """
    operands, held, codes = (
        _hold(operands, settings) if quantized else (operands, (None, None, None), ())
    )
    (x, *parameters), wanted = operands, torch.is_grad_enabled()
    gradients = [
        t.dtype if wanted and t is not None and t.requires_grad else None for t in operands
    ]
    tape = _context.remember() if is_real(codes[0] if held[X] else x) else None
    links = links if tape else concrete(links)
    core, delayed, stochastic, turned = _configure(
        dispatch.current(), settings, x.device, links, held, dtype, *gradients
    )
    if turned and not (cache or cached) and _is_aligned(operands):
        core = turned
    if not tape and core.form.split:
        _splitting.check_call(None, core.form.split, settings, operands, cached is not None)
    # Drawn whether or not a gradient is wanted, so that both passes of a checkpoint draw alike.
    key = random_key(x.device) if stochastic else None
    if cache:
        detached = tuple(None if t is None else t.detach() for t in operands)
        cached = core.quantize_weights(LAYER_HOST, detached, state, key)
    run = _watching.runner(note, x.device) if note else run_pass
    codes, call = (
        (*codes, *(cached or ())),
        _Call(core, tape, state, key, accumulations, queue, run),
    )

    rows = as_rows(x)
    if any(gradients):
        if codes and tape:  # Autograd cannot save what was made in inference mode.
            codes = tuple(t.clone() if t is not None and t.is_inference() else t for t in codes)
            keep_weights(codes)
        if delayed and tape and tape.outer.region:
            tape.outer.region.expect_gradient()
        y = _Layer.apply(rows, *parameters, ticket, codes, call)  # type: ignore[no-untyped-call]
    else:
        y = _run_forward(call, (rows, *parameters), codes)[0]
    if x.dim() != 2:
        y = shaped(y, *_leading_axes(core.form, x), y.shape[1])
    return y, cached if cache else None


eager_layer = torch.compiler.disable(layer)
"""For a call with a `queue`, which no graph can hold."""


@torch.compiler.disable
@torch.no_grad()
def observe(
    settings: tuple[str, ...], links: Links, operands: Arrays, state: Tensor, dtype: torch.dtype
) -> None:
    """Records the delayed amaxes of that layer, were it run in high precision."""
    (x, *rest), held, codes = _hold(operands, settings)
    given = dispatch.current(), settings, x.device, links, held, dtype, *[None] * len(operands)
    core, _, stochastic, _ = _configure(*given)
    key = random_key(x.device) if stochastic else None
    host, state = _two_states.as_one(LAYER_HOST, state)
    core.observe(host, (as_rows(x), *rest), state, key, codes)


def _is_aligned(operands: Arrays) -> bool:
    """Whether no copy of any matrix has padding. A size that depends on data may give some."""
    weights = (w for w in (operands[W], operands[W2], *operands[MORE:]) if w is not None)
    sizes = math.prod(operands[X].shape[:-1]), *(size for w in weights for size in w.shape)
    return all(guard_or_false(size % 16 == 0) for size in sizes)


def _leading_axes(form: Form, x: Tensor) -> tuple[int, ...]:
    """The output's. Sequence parallelism gathers or scatters the first."""
    split, axes = form.split, tuple(x.shape[:-1])
    if split is None or not split.sequence or form.activation:
        return axes
    size = split.group.size
    return axes[0] * size if split.mode == COLUMN else axes[0] // size, *axes[1:]
