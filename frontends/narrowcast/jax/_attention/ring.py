"""Attention on rows that are split over devices, from inside `shard_map`.

Each device's queries meet every device's keys in turn, whether a ring brings them or an all-gather.
Backward fetches them again, so only a device's own are kept for it.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from narrowcast.jax import _partition
from narrowcast.jax._attention import blocks, kernels
from narrowcast.jax._attention.arithmetic import ARITHMETIC, Result
from narrowcast.jax._attention.schedule import Blocks, schedule
from narrowcast.jax._collectives import own_part
from narrowcast.jax._context_parallel import Context
from narrowcast_core.attention import context
from narrowcast_core.attention.blocks import Partial, merge, sink_gradients, with_sinks
from narrowcast_core.attention.call import Call
from narrowcast_core.attention.operands import Operands
from narrowcast_core.attention.visibility import located
from narrowcast_core.host import Array

_WIRE = ARITHMETIC.collectives


def _part(start: Array, size: int) -> Callable[[Array, int], Array]:
    return lambda x, axis: lax.dynamic_slice_in_dim(x, start, size, axis)


def _added(total: Array, term: Array, *starts: Array) -> Array:
    """Adds `term` at `starts`, summed along the axes that `total` broadcasts."""
    single = [axis for axis, size in enumerate(total.shape) if size == 1]
    term = term.astype(jnp.float32).sum(single, keepdims=True)
    index = [jnp.int32(0 if axis in single else start) for axis, start in enumerate(starts)]
    before = lax.dynamic_slice(total, index, term.shape)
    return lax.dynamic_update_slice(total, before + term, index)


def _filled(x: Operands, shape: tuple[int, ...], value: float = 0.0) -> Array:
    return _partition.vary(jnp.full(shape, value, jnp.float32), _partition.varying_axes(x.query))


@dataclass(frozen=True)
class _Ring:
    """Its Operands have one device's queries, keys and values. Their `keys`, `hidden` and `bias`
    cover the keys of all the devices."""

    kernel: str
    call: Call
    place: Context

    def _owner(self, step: Any) -> Array:
        group = self.place.group
        return context.source(_WIRE.index(group), step, group.size)

    def _visits(self, x: Operands) -> Iterator[Operands]:
        """`x` with each device's keys, its own first. No fetch waits for a product."""
        group, length, pair = self.place.group, x.key.shape[1], [x.key, x.value]
        if not self.place.ring:
            gathered = [_WIRE.all_gather(a[None], group) for a in pair]
        for step in range(group.size):
            owner = self._owner(step)
            if step and self.place.ring:
                pair = [_WIRE.shift(a, group) for a in pair]
            elif step:
                pair = [lax.dynamic_index_in_dim(a, owner, 0, False) for a in gathered]
            theirs = x.along_keys(_part(owner * length, length))
            yield theirs._replace(key=pair[0], value=pair[1])

    def _fold(self, f: Callable[..., Any], state: Any, x: Operands, rng: Array, step: int) -> Any:
        """Passes `state` through `f` for each block of one visit that has something to see."""

        def over(state: Any, each: Blocks) -> Any:
            count, order = len(each.rows), jnp.arange(len(each.rows))
            if each.live is not None:
                count, order = each.live.sum(), jnp.argsort(~each.live)

            def body(i: Array, state: Any) -> Any:
                row, column = each.rows[order[i]], each.columns[order[i]]
                block = x.along_queries(_part(row, each.height))
                block = block.along_keys(_part(column, each.width))
                key = rng
                for word in () if rng is None else (self._owner(0), step, row, column):
                    key = jax.random.fold_in(key, word)
                return f(state, (self.kernel, self.call, each.mask, block, key), row, column)

            return lax.fori_loop(0, count, body, state)

        return functools.reduce(over, schedule(self.kernel, self.place, self.call, x, step), state)

    def forward(self, x: Operands, rng: Array) -> tuple[Result, Any]:
        def include(state: Any, block: tuple[Any, ...], row: Array, column: Array) -> Any:
            (merged, largest), (new, top) = state, blocks.attend(*block)
            before = Partial(*(_part(row, new.lse.shape[1])(a, 1) for a in merged))
            after = zip(merged, merge(ARITHMETIC, before, new), strict=True)
            merged = Partial(*(lax.dynamic_update_slice_in_dim(a, b, row, 1) for a, b in after))
            return merged, None if largest is None else jnp.maximum(largest, top)

        rows = x.query.shape[:3]
        merged = Partial(_filled(x, (*rows, x.value.shape[3])), _filled(x, rows, -jnp.inf))
        largest = _filled(x, rows[2:], -jnp.inf) if self.call.max_logit else None
        for step, visit in enumerate(self._visits(x)):
            merged, largest = self._fold(include, (merged, largest), visit, rng, step)
        if x.sinks is not None:
            merged = with_sinks(ARITHMETIC, merged, x.sinks[None, None])
        out = merged.out.astype(x.query.dtype)
        return (out, largest), (x, rng, merged._replace(out=out))

    def backward(self, saved: Any, grads: Result) -> tuple[Operands, None]:
        # Otherwise XLA could reuse the forward pass's fetches, and so keep every device's keys.
        (x, rng, merged), group = saved, self.place.group
        key, value, grad = lax.optimization_barrier((x.key, x.value, grads[0]))
        x = x._replace(key=key, value=value)

        def include(first: Array, state: Any, block: Any, row: Array, column: Array) -> Any:
            part = _part(row, block[3].query.shape[1])
            given = jax.tree.map(lambda a: part(a, 1), (merged, grad))
            terms = blocks.gradients(*block, *given)
            starts = (0, row, 0, 0), *[(0, column, 0, 0)] * 2, (0, 0, row, first + column)
            return [
                None if total is None else _added(total, term, *start)
                for total, term, start in zip(state, terms, starts, strict=True)
            ]

        d_query, d_bias = (None if a is None else _filled(x, a.shape) for a in (x.query, x.bias))
        zeros, by_step = [_filled(x, a.shape) for a in (key, value)], []
        for step, visit in enumerate(self._visits(x)):
            here = functools.partial(include, self._owner(step) * key.shape[1])
            d_query, *pair, d_bias = self._fold(here, [d_query, *zeros, d_bias], visit, rng, step)
            by_step.append(pair)
        d_key, d_value = (self._home(group, terms) for terms in zip(*by_step, strict=True))

        d_sinks = None
        if x.sinks is not None:
            d_sinks = sink_gradients(ARITHMETIC, merged, grad, x.sinks[None, None])
        found = Operands(d_query, d_key, d_value, bias=d_bias, sinks=d_sinks)
        pairs = zip(found, x, strict=True)
        return Operands(*(None if d is None else d.astype(a.dtype) for d, a in pairs)), None

    def _home(self, group: Any, terms: tuple[Array, ...]) -> Array:
        """From what each step adds to its owner's gradient: the whole of this device's."""
        if not self.place.ring:
            by_owner = jnp.stack(terms)[self._owner(jnp.arange(group.size))]
            return _WIRE.reduce_scatter(by_owner, group)[0]
        passing = functools.reduce(lambda sum_, term: _WIRE.shift(sum_, group) + term, terms[1:])
        return terms[0] + _WIRE.shift(passing, group)

    def __call__(self, x: Operands, rng: Array) -> Result:
        attend = jax.custom_vjp(lambda x, rng: self.forward(x, rng)[0])
        attend.defvjp(self.forward, self.backward)
        return attend(x, rng)


def run(kernel: str, call: Call, place: Context, x: Operands, rng: Array) -> Result:
    """`x.queries` and `x.keys` are those of all the devices."""
    if call.empty:
        return kernels.run(kernel, call, Operands(x.query, x.key, x.value), rng)
    part = functools.partial(own_part, axis=1, names=place.group.name)
    own = located(ARITHMETIC, call, x._replace(queries=x.queries.map(part), keys=x.keys.map(part)))
    x, rng = _partition.alike((own._replace(keys=x.keys), rng))
    ring = functools.partial(_Ring("chunked", call, place), rng=rng)
    if kernel == "cudnn":  # A traced function may yet be given arrays that live on the CPU.
        fused = functools.partial(_Ring(kernel, call, place), rng=None)
        return lax.platform_dependent(x, cuda=fused, default=ring)  # type: ignore[no-any-return]
    out, largest = ring(x)
    if largest is not None:
        largest = lax.pmax(lax.stop_gradient(largest), place.group.name).astype(out.dtype)
    return out, largest
