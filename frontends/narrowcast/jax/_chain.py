"""A quantized layer of operands with any number of axes, on whatever mesh there is."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from narrowcast.jax import (
    _arrange,
    _linear,
    _manual,
    _overlap,
    _partition,
    _placement,
    _recipes_in_step,
    _state,
    _watching,
)
from narrowcast.jax._constraints import entries_for, overlaid
from narrowcast.jax._host import device_of, vouch
from narrowcast.jax._logical import Logical, resolve
from narrowcast.jax._mesh import Entry, current_mesh, global_mesh_resource, names_in
from narrowcast.jax._operands import as_operand
from narrowcast.jax._placement import LETTERS, Placement, Side
from narrowcast.jax._quantized import dequantized, explicit_spec, is_quantized
from narrowcast.jax._seeds import seed_for
from narrowcast_backends import dispatch
from narrowcast_core.host import Array, Arrays
from narrowcast_core.layers.fused import W2, WEIGHTS, Form, W, X
from narrowcast_core.layers.parallel import ROW, Split
from narrowcast_core.plan import Plan


class Contraction(NamedTuple):
    """The axes of the input and of the first kernel, and any logical names.

    Args:
        inputs, inner: of what the first and the second product read.
    """

    x_kept: Sequence[int]
    x_summed: Sequence[int]
    w_summed: Sequence[int]
    w_kept: Sequence[int]
    inputs: Logical = None
    kernel: Logical = None
    inner: Logical = None
    output: Logical = None
    batch_first: bool = True

    @property
    def sequence(self) -> int:
        """The input's axis that an overlapped collective runs along."""
        return int(self.batch_first and len(self.x_kept) > 1)

    @staticmethod
    def of_last_axis(x: Any, w: Any, *names: Any) -> "Contraction":
        return Contraction(range(x.ndim - 1), [x.ndim - 1], [0], range(1, w.ndim), *names)

    def shape(self, x: Any, w: Any, w2: Any = None) -> tuple[int, ...]:
        features = _picked(w.shape, self.w_kept) if w2 is None else w2.shape[1:]
        return *_picked(x.shape, self.x_kept), *features

    def explicit_result(self, x: Any, w: Any, w2: Any = None, split: Split | None = None) -> jax.P:
        """How Explicit mesh axes split it."""
        mesh, spec = _partition.mesh_of((x, w)), explicit_spec(x)
        if not mesh.explicit_axes:
            return jax.P()
        if w2 is None:
            entries = entries_for("the input", x.shape, self.inputs)
            if split:
                name = split.group.name
                others = tuple(n for n in names_in(spec[self.sequence]) if n != name)
                entries[self.sequence] = others + (name,) * (split.mode == ROW)
            read = overlaid(spec, entries, mesh)
            out = _partition.product_spec(tuple(read), self.x_kept, explicit_spec(w), self.w_kept)
        else:
            out = _partition.product_spec(spec, self.x_kept, explicit_spec(w2), [1])
        return overlaid(out, entries_for("the result", self.shape(x, w, w2), self.output), mesh)


def _picked(values: Sequence[Any], axes: Sequence[int]) -> list[Any]:
    return [values[axis] for axis in axes]


def _or_typed(x: Any, entries: Sequence[Entry]) -> list[Entry]:
    pairs = zip(entries, explicit_spec(x), strict=True)
    return [names_in(typed) or None if entry is None else entry for entry, typed in pairs]


def _sides(axes: Contraction, x: Any, w: Any, w2: Any) -> dict[str, Side]:
    """By `LETTERS`."""
    read = entries_for("the input", x.shape, axes.inputs)
    kept: list[Entry] = [None] * w.ndim
    if manual := jax.sharding.get_abstract_mesh().manual_axes:  # The ops may have only these.
        read = _or_typed(x, read)
    if manual or resolve(axes.inputs):
        taken = {global_mesh_resource().fsdp_resource, *(n for entry in read for n in entry or ())}
        kept = _or_typed(w, entries_for("the kernel", w.shape, axes.kernel))
        kept = [entry and tuple(name for name in entry if name not in taken) for entry in kept]
    sides = {
        "m": Side(_picked(x.shape, axes.x_kept), _picked(read, axes.x_kept)),
        "k": Side(_picked(x.shape, axes.x_summed), _picked(read, axes.x_summed)),
        "n": Side(_picked(w.shape, axes.w_kept), _picked(kept, axes.w_kept)),
    }
    if w2 is not None:
        *rows, inner = entries_for("the activation", (*x.shape[:-1], w2.shape[0]), axes.inner)
        gated, inner = w.shape[1] > 1, kept[-1] if inner is None else inner
        if resolve(axes.inner) and not resolve(axes.inputs):
            sides["m"] = Side(x.shape[:-1], rows)
        sides["n"] = Side(w.shape[2 - gated :], [None] * gated + [inner])
        sides |= {"f": Side(w2.shape[:1], [inner]), "o": Side(w2.shape[1:], read[-1:])}
    return {letter: side if side.sizes else Side([1], [None]) for letter, side in sides.items()}


def _place(
    plans: Sequence[Plan],
    form: Form,
    axes: Contraction,
    sides: dict[str, Side],
    operands: Arrays,
    kernels: bool,
) -> Placement:
    weights = [operands[i] for i in WEIGHTS if operands[i] is not None]
    named = [*resolve(axes.kernel), *[None] * (len(axes.w_summed) + len(axes.w_kept))]
    summed, kept, mlp = _picked(named, axes.w_summed), _picked(named, axes.w_kept), len(weights) > 1
    placement = Placement()
    if not form.split and _placement.is_partitioned(operands, kernels):
        held = (cast for each in filter(is_quantized, operands) for cast in each._layout.casts())
        casts = *(cast for plan in plans for cast in plan.casts()), *held
        placement = _placement.folded(sides, casts, gated=mlp and len(sides["n"].sizes) > 1)
    if placement.folds and _placement.has_mesh(operands):
        placement = placement._replace(gathered=_placement.gathered(sides["m"], summed, kept, mlp))
    spreads = _manual.spreads(operands[X], weights, summed, kept, form.split and form.split.group)
    return placement._replace(spreads=spreads)


def _compute(
    form: Form, axes: Contraction, where: tuple[Any, ...], operands: Arrays, states: Any, rng: Array
) -> Array:
    """On Auto and manual axes. `where` is the plan, the dispatcher, the device and any watch."""
    (x, w, bias, w2, *rest), (plan, dispatcher, device, watch) = operands, where
    x, w, w2 = (None if each is None else as_operand(each) for each in (x, w, w2))
    sides, shape, split = _sides(axes, x, w, w2), [*axes.shape(x, w, w2)], form.split
    sizes = {letter: math.prod(side.sizes) for letter, side in sides.items()}
    x = start = dequantized(x) if form.norm else x
    if split and split.mode == ROW:
        x = _overlap.by_rank(x, axes.sequence, split.group)
    x = _arrange.ordered(x, axes.x_kept, axes.x_summed, transposed=False)
    w = _arrange.ordered(w, axes.w_summed, axes.w_kept, transposed=True)
    w2 = None if w2 is None else _arrange.ordered(w2, [0], [1], transposed=True)
    operands = x, w, bias, w2, *rest
    plans = [*filter(None, [plan]), *itertools.chain(*watch.candidates if watch else ())]
    placement = _place(plans, form, axes, sides, operands, dispatcher.serves(device))
    operands = tuple(
        _arrange.reshaped(each, functools.partial(placement.shaped, letters=letters, sizes=sizes))
        for each, letters in zip(operands, LETTERS, strict=True)
    )
    apart = form.residual and is_quantized(x)
    links = form._replace(residual=False) if apart else form
    fixed = plan, links, x.dtype.name, tuple(sizes.items()), dispatcher, device, placement
    seed = seed_for(x, len(axes.x_kept), rng) if plan and plan.stochastic else None
    y = _linear.run(_linear.Site(*fixed, watch), operands, states, seed)
    if split is None or w2 is not None:
        y = y.reshape(shape) + dequantized(start) if apart else y.reshape(shape)
        return _partition.hinted(y, entries_for("the result", shape, axes.output))
    if split.mode == ROW:
        shape[axes.sequence] //= split.group.size
        return y.reshape(shape)
    shape[axes.sequence] *= split.group.size
    return _overlap.by_position(y.reshape(shape), axes.sequence, split.group)


def chain(
    form: Form, operands: Arrays, axes: Contraction, sets: Sequence[Any], rng: Array
) -> Array:
    """The layer that `form` describes. Its quantizer sets share one recipe."""
    setting, split = sets[0]._setting, form.split
    _recipes_in_step.check(setting, operands)
    dispatcher, device = dispatch.current(), device_of(*jax.tree.leaves(operands))
    able = dispatcher.capabilities(device)
    where = setting and able.admit(setting), dispatcher, device, _watching.watch(sets, able)
    vouch(dispatcher, device, where[0])
    compute = functools.partial(_compute, form, axes, where)
    if split:
        _overlap.check_operands(operands, axes.x_kept, axes.w_summed)
        if split.group.name not in current_mesh().manual_axes:
            compute = functools.partial(_overlap.on_shards, compute, split, axes.sequence)
    states = [_state.shared(quantizer_set._state) for quantizer_set in sets]
    out = axes.explicit_result(operands[X], operands[W], operands[W2], split)
    with _watching.scope(sets):
        return _partition.automatically(compute, (operands, states, rng), out)
