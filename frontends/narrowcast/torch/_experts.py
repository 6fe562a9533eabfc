"""The core's grouped layers, wired to autograd."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowcast.torch import _context, _two_states, _watching
from narrowcast.torch._accumulation import Accumulation, Sum
from narrowcast.torch._host import HOST, describe, dtype_name, random_key, vouch
from narrowcast.torch._kept import keep_weights
from narrowcast.torch._layer_host import (
    LAYER_HOST,
    claim,
    is_eager,
    is_real,
    own,
    refuse_second_derivative,
    run_pass,
)
from narrowcast.torch._linear import concrete, held_codes
from narrowcast.torch._postponed import Queue, Work, versions
from narrowcast.torch.tensor._tensor import QuantizedTensor, plain
from narrowcast_backends import dispatch
from narrowcast_backends.dispatch import Dispatcher
from narrowcast_core.host import Array, Arrays, Host, check_float
from narrowcast_core.layers.experts import Experts, Wanted
from narrowcast_core.layers.operands import Held
from narrowcast_core.numerics import activations

_FIELDS = "w", "w2"
"""Of `Wanted`, for each product."""


@functools.lru_cache(maxsize=1024)
def _configure(
    dispatcher: Dispatcher,
    keys: tuple[str, ...],
    device: torch.device,
    links: tuple[Any, ...],
    held: tuple[Held | None, ...],
    dtype: torch.dtype,
    *gradients: torch.dtype | None,
) -> Experts:
    plans = (dispatcher.capabilities(describe(device)).admit(_context.SETTINGS[k]) for k in keys)
    check_float("the input", dtype_name(dtype))
    groups, activation, keep_input, keep_weight, postponed, others = links
    layer = Experts(
        tuple(plans),
        dtype_name(dtype),
        groups,
        Wanted(*(None if given is None else dtype_name(given) for given in gradients)),
        activation and activations.from_name(activation[0], dict(activation[1])),
        held,
        keep_input=keep_input,
        keep_weight=keep_weight,
        postponed=postponed,
        others=others,
    )
    vouch(dispatcher, device, (p for each in layer.products for p in each.quantized()), True)
    return layer


@functools.lru_cache(maxsize=256)
def _wanting(layer: Experts, product: int, dtype: str | None) -> Experts:
    return replace(layer, wanted=layer.wanted._replace(**{_FIELDS[product]: dtype}))


def _flat(lists: Sequence[Sequence[Any]]) -> tuple[tuple[int, ...], Arrays]:
    return tuple(map(len, lists)), tuple(itertools.chain.from_iterable(lists))


def _parted(lengths: Sequence[int], arrays: Sequence[Any]) -> list[Arrays]:
    ends = itertools.accumulate(lengths, initial=0)
    return [tuple(arrays[start:end]) for start, end in itertools.pairwise(ends)]


def _forward(static: Any, host: Host, x: Array, state: Array, key: Array, *rest: Array) -> Arrays:
    layer, lengths = static
    operands, cached, *weights = _parted(lengths, rest)
    y, saved, state = layer.forward(host, (x, *operands), weights, state, key, cached)
    return y, *saved, state


def _backward(static: Any, host: Host, g: Array, state: Array, key: Array, *rest: Array) -> Arrays:
    layer, features, lengths = static
    saved, *lists = _parted(lengths, rest)
    weights, into = lists[: len(features)], lists[len(features) :]
    gradients, dws, state = layer.backward(host, g, saved, weights, features, state, key, into)
    return *gradients, *_flat(dws)[1], state


class _Call(NamedTuple):
    """What the passes need that autograd need not track."""

    layer: Experts
    tape: _context.Tape | None
    state: Tensor | None
    key: Tensor | None
    sizes: Tensor
    counts: tuple[int, ...]
    """Each product's parameters."""
    codes: tuple[Arrays | None, ...]
    """Each product's, if its weights are held."""
    cached: Arrays
    accumulations: tuple[Any, ...] | None
    """For each parameter, the fields of an `Accumulation`, or None."""
    queue: Queue | None
    run: _watching.Runner

    def forward(self, x: Tensor, bias: Any, probs: Any, *parameters: Tensor) -> tuple[Arrays, Any]:
        """Also each product's weights, as the core takes them."""
        pairs = zip(self.codes, _parted(self.counts, parameters), strict=True)
        weights = [codes or values for codes, values in pairs]
        lengths, arrays = _flat([(bias, probs, self.sizes), self.cached, *weights])
        return self.run(_forward, (self.layer, lengths), x, self.state, self.key, *arrays), weights


def _accumulators(ctx: Any, g: Tensor) -> tuple[Experts, list[Arrays], dict[Sum, Tensor]]:
    """The layer to run, the buffers that each product adds into itself, and all that are wanted."""
    layer, counts = ctx.call.layer, ctx.call.counts
    into: list[Arrays] = [()] * len(counts)
    wanted: dict[Sum, Tensor] = {}
    for product, sums in enumerate(_parted(counts, ctx.sums or ())):
        found = [(item, item.buffer(ctx, g)) for item in sums if item]
        buffers = {item: buffer for item, buffer in found if buffer is not None}
        if found:
            dtypes = {buffer.dtype for buffer in buffers.values()}
            widest = functools.reduce(torch.promote_types, dtypes) if dtypes else None
            layer = _wanting(layer, product, widest and dtype_name(widest))
            apart = len({id(buffer) for buffer in buffers.values()}) == len(
                sums
            )  # Some may be tied.
            if is_eager(g) and apart and len(dtypes) == 1:
                claim([(buffer, item.how.overwrite) for item, buffer in buffers.items()])
                into[product] = tuple(buffers.values())
        wanted |= buffers
    return layer, into, wanted


def _postpone(
    ctx: Any, layer: Experts, operands: Arrays, into: Arrays, buffers: dict[Sum, Tensor]
) -> Arrays:
    """For a layer of one product. It returns what autograd gets for the weights."""
    (product,), sums, stacked = (
        layer.products,
        ctx.sums or [None] * len(ctx.weights),
        ctx.stacked[0],
    )
    if not product.dw:
        return (None,) * len(sums)
    if not into:
        claim([(buffer, item.how.overwrite) for item, buffer in buffers.items()])

    def compute(into: Arrays) -> Arrays:
        dw = product.weight_gradient(HOST, operands, into)
        return dw if into or stacked else dw[0].unbind()

    weights = [w if w.requires_grad else None for w in ctx.weights]
    targets = [item and buffers.get(item) for item in sums]
    work = Work(weights, targets, into, compute, versions(operands))
    ctx.call.queue.add(ctx.call.tape.thread, work)
    pairs = zip(sums, targets, strict=True)
    return tuple(None if to is None else item.deliver(to, to, True, None)[0] for item, to in pairs)


class _Layer(torch.autograd.Function):
    """Its arguments: the `_Call`, a ticket, the rows, the bias, the probabilities, the weights."""

    @staticmethod
    def forward(ctx: Any, call: _Call, ticket: Any, *operands: Any) -> Tensor:
        ctx.narrowcast_tape, parameters = call.tape, operands[3:]
        ctx.call = call._replace(codes=(), cached=())
        firsts = [each[0] for each in _parted(call.counts, parameters)]
        ctx.features = tuple(w.shape[-1] for w in firsts)
        ctx.stacked = [w.dim() == 3 for w in firsts]
        edge = sum(x is not None for x in (ticket, *operands[:3]))
        ctx.sums = call.accumulations and [
            how and Sum(i, edge + i, w, Accumulation(*how))
            for i, (w, how) in enumerate(zip(parameters, call.accumulations, strict=True))
        ]
        ctx.weights = call.queue and parameters
        (y, *saved), weights = call.forward(*operands)
        pairs, tries = zip(weights, call.layer.products, strict=True), _watching.tries(call.run)
        ctx.lengths, arrays = _flat(
            [saved, *(w if each.needs_weights or tries else () for w, each in pairs)]
        )
        ctx.save_for_backward(*arrays)
        return own(y)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Arrays:
        refuse_second_derivative()
        (layer, into, buffers), call = _accumulators(ctx, g), ctx.call
        lengths, sums = _flat(into)
        static = layer, ctx.features, ctx.lengths + lengths
        dx, db, dprobs, *rest = call.run(
            _backward, static, g, call.state, call.key, *ctx.saved_tensors, *sums
        )
        if call.queue:
            return None, None, dx, db, dprobs, *_postpone(ctx, layer, tuple(rest), into[0], buffers)
        results, added, ticket = iter(rest), [], None
        dws: list[Any] = []
        for product, count, stacked, given in zip(
            layer.products, call.counts, ctx.stacked, into, strict=True
        ):
            if given or (product.dw and stacked):
                dws += itertools.islice(results, count)
            else:
                dws += next(results).unbind() if product.dw else [None] * count
            added += [bool(given)] * count
        for item in filter(None, ctx.sums or ()):
            i, buffer = item.operand, buffers.get(item)
            if buffer is None:
                dws[i] = None
            else:
                dws[i], ticket = item.deliver(buffer, dws[i], added[i], ticket)
        return None, ticket if ctx.needs_input_grad[1] else None, dx, db, dprobs, *dws


def _hold(
    weights: Arrays, settings: tuple[str, ...], second: bool
) -> tuple[Arrays, Held | None, Arrays | None]:
    """The weights, how they are held if all are alike, and then their arrays."""
    if not any(isinstance(w, QuantizedTensor) for w in weights):
        return weights, None, None
    found: Any = [held_codes(w, settings, second) if w.dim() == 2 else None for w in weights]
    if all(found) and len({held for held, _ in found}) == 1:
        copies = (arrays[start : start + 3] for start in (0, 3) for _, arrays in found)
        return weights, found[0][0], _flat(list(copies))[1]
    return tuple(map(plain, weights)), None, None


def _trainable(arrays: Arrays) -> torch.dtype | None:
    wanted = (x.dtype for x in arrays if x is not None and x.requires_grad)
    return next(wanted, None) if torch.is_grad_enabled() else None


def _saveable(arrays: Arrays) -> Arrays:
    """Autograd cannot save what was made in inference mode."""
    return tuple(x.clone() if x is not None and x.is_inference() else x for x in arrays)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def layer(
    settings: tuple[str, ...],
    links: tuple[Any, ...],
    operands: Arrays,
    weights: tuple[Arrays, ...],
    state: Tensor | None,
    dtype: torch.dtype,
    accumulations: tuple[Any, ...] | None,
    ticket: Tensor | None,
    cached: Arrays | None,
    cache: bool,
    queue: Queue | None,
    note: _watching.Note | None,
) -> tuple[Tensor, Arrays | None]:
    """As `_linear.layer`. `operands` are those of `Experts.forward`.

    `links` has the number of groups; any activation's name, with the items of its parameters;
    `keep_input`; `keep_weight`; `postponed`; and `others`.
    """
    x, bias, probs, sizes = operands
    taken = (_hold(w, settings, bool(i)) for i, w in enumerate(weights))
    weights, held, codes = zip(*taken, strict=True)
    gradients = [_trainable(each) for each in ((x,), (bias,), (probs,), *weights)]
    tape = _context.remember() if is_real(x) else None
    links = links if tape else concrete(links)
    core = _configure(dispatch.current(), settings, x.device, links, held, dtype, *gradients)
    # Drawn whether or not a gradient is wanted, so that both passes of a checkpoint draw alike.
    key = random_key(x.device) if any(plan.stochastic for plan in core.plans) else None
    if cache:
        detached = [tuple(w.detach() for w in each) for each in weights]
        cached = core.quantize_weights(LAYER_HOST, detached, state, key)
    (counts, parameters), reused = _flat(weights), cached or ()
    if any(gradients) and tape:
        codes, reused = tuple(each and _saveable(each) for each in codes), _saveable(reused)
        keep_weights(itertools.chain(reused, *filter(None, codes)))
        if state is not None and tape.outer.region:
            tape.outer.region.expect_gradient()
    run = _watching.runner(note, x.device) if note else run_pass
    call = _Call(core, tape, state, key, sizes, counts, codes, reused, accumulations, queue, run)
    if any(gradients):
        y = _Layer.apply(call, ticket, x, bias, probs, *parameters)  # type: ignore[no-untyped-call]
    else:
        y = call.forward(x, bias, probs, *parameters)[0][0]
    return y, cached if cache else None


eager_layer = torch.compiler.disable(layer)


@torch.compiler.disable  # type: ignore[untyped-decorator]
@torch.no_grad()
def observe(
    settings: tuple[str, ...],
    links: tuple[Any, ...],
    operands: Arrays,
    weights: tuple[Arrays, ...],
    state: Tensor,
    dtype: torch.dtype,
) -> None:
    """As `_linear.observe`."""
    host, state = _two_states.as_one(LAYER_HOST, state)
    taken, device = [_hold(w, settings, bool(i)) for i, w in enumerate(weights)], state.device
    held = tuple(how for _, how, _ in taken)
    core = _configure(dispatch.current(), settings, device, links, held, dtype)
    key = random_key(device) if any(plan.stochastic for plan in core.plans) else None
    core.observe(host, operands, [codes or w for w, _, codes in taken], state, key)
