"""Quantizing a matrix, in one or both orientations."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass

from narrowcast_core.cast import Cast, block_grid
from narrowcast_core.host import Array, Arrays, Host, Spec, Specs
from narrowcast_core.numerics import blocks, delayed, elements, noise, scales
from narrowcast_core.ops.amax import (
    COPIES,
    Amax,
    check_matrix,
    prepare,
    shard_multiples,
    spanning_amax,
)
from narrowcast_core.ops.op import Axes, Op, Shard, stored_labels

KEY = Spec((4,), "int32")


@dataclass(frozen=True, eq=False)
class Quantize(Op):
    """Quantizes `x` under `rows` and `x.T` under `cols`, each from the original values.

    Operands: `x`; a delayed state, of which row `slot` is used; a random key; and the two results
    of `Amax`, if the caller has already reduced them across devices.

    Results: codes, scales and tensor scale for each copy, then the state with this amax recorded.
    """

    rows: Cast | None
    cols: Cast | None
    slot: int = 0

    @property
    def casts(self) -> list[Cast]:
        return [cast for cast in (self.rows, self.cols) if cast]

    @functools.cached_property
    def delayed_max(self) -> float:
        """The format maximum that this tensor's delayed scale is fitted to; 0 if it has none."""
        return next((cast.element.max for cast in self.casts if cast.delayed), 0.0)

    @property
    def stochastic(self) -> bool:
        return any(cast.stochastic for cast in self.casts)

    @property
    def mirrored(self) -> bool:
        """Whether the second copy is just the transpose of the first."""
        if self.rows is None or self.rows.hadamard or self.rows.stochastic:
            return False
        return self.rows == self.cols and self.rows.block[0] == self.rows.block[1]

    def infer(self, specs: Specs) -> Specs:
        x, state, key, *amaxes = specs
        m, n = check_matrix(x).shape
        if self.delayed_max and (state is None or state.dtype != "float32"):
            raise ValueError(f"delayed scaling needs a float32 state; got {state}")
        if self.stochastic and key != KEY:
            raise ValueError(f"stochastic rounding needs a key of {KEY}; got {key}")
        if any(amaxes) and tuple(amaxes) != Amax(self.rows, self.cols).infer((x,)):
            raise ValueError(f"the given maxima {amaxes} are not those of {x}")
        absent = None, None, None
        return (
            *(self.rows.stored(m, n) if self.rows else absent),
            *(self.cols.stored(n, m) if self.cols else absent),
            state if self.delayed_max else None,
        )

    def updates(self, specs: Specs) -> Mapping[int, int]:
        return {6: 1} if self.delayed_max else {}

    def reference(self, host: Host, arrays: Arrays) -> Arrays:
        x, state, key, *amaxes = arrays
        dtype, (m, n) = host.spec(x).dtype, x.shape
        x = host.astype(host.settle(x), "float32")
        recorded = self._record(host, x, state) if self.delayed_max else None
        if self.mirrored and self.rows and self.cols:
            tall = host.pad(x, self.cols.width(m), n)
            code, found = self._encode(host, self.rows, tall, dtype, state, None, amaxes[0])
            return (
                *_store(host, self.rows, code, found.scale, found.tensor_scale, m),
                *_store(host, self.cols, code.T, found.scale.T, found.tensor_scale, n),
                recorded,
            )
        results: list[Array] = []
        for i, (cast, copy) in enumerate(((self.rows, x), (self.cols, x.T))):
            if cast is None:
                results += None, None, None
                continue
            shape = copy.shape[0], cast.width(copy.shape[1])
            draws = noise.uniform(host, key, self.slot, shape, i == 1) if cast.stochastic else None
            code, found = self._encode(host, cast, copy, dtype, state, draws, amaxes[i])
            results += _store(host, cast, code, found.scale, found.tensor_scale, shape[0])
        return *results, recorded

    def _encode(
        self, host: Host, cast: Cast, x: Array, dtype: str, state: Array, draws: Array, amax: Array
    ) -> tuple[Array, scales.Scales]:
        x = prepare(host, cast, x)
        size = host.xp.abs(x)
        finite = size < math.inf
        if cast.delayed:
            s = delayed.current_multiplier(host, state[self.slot, None], cast.element.max)
            found = scales.Scales(s, host.divide(1.0, s))
        else:
            spanning = spanning_amax(host, cast, size) if amax is None else amax
            amax = spanning
            if cast.amax_block != cast.block:
                amax = blocks.amax(host, size, cast.block, keep_nan=cast.packed)
            found = scales.from_amax(host, cast, amax, spanning, dtype)
        size = blocks.split(host, size, cast.block)
        size *= blocks.spread(found.multiplier)
        code = elements.round_size(host, blocks.join(size, *x.shape), cast.element, draws)
        return elements.add_sign(host, code, x, finite, cast.element), found

    def _record(self, host: Host, x: Array, state: Array) -> Array:
        """Only finite elements count, so that the step after a skipped one is healthy."""
        size = host.xp.nan_to_num(host.xp.abs(x), nan=0.0, posinf=0.0)
        amax = host.xp.amax(blocks.split(host, size, (0, 0)))
        here = host.arange(math.prod(state.shape), state).reshape(state.shape)
        here = here == self.slot * state.shape[1] + delayed.AMAX
        return host.xp.where(here, host.xp.maximum(state, amax), state)

    def axes(self, specs: Specs) -> Axes:
        amaxes = Amax(self.rows, self.cols).axes(specs[:1]).outputs
        outputs = *stored_labels(self.rows, COPIES[0]), *stored_labels(self.cols, COPIES[1]), ".."
        return Axes(("rc", "..", ".", *amaxes), outputs, shard_multiples(self.rows, self.cols))

    def run_shard(self, host: Host, shard: Shard, arrays: Arrays) -> Arrays:
        x, state, key, *amaxes = arrays
        first = Amax(self.rows, self.cols)
        if all(amax is None for amax in amaxes) and shard.splits("".join(first.spanned())):
            amaxes = list(first.run_shard(host, shard, (x,)))
        if self.stochastic:
            origin = [shard.index(axis) * size for axis, size in zip("rc", x.shape, strict=True)]
            key = host.xp.concatenate([key[:2], key[2:] + host.xp.stack(origin)])
        *copies, state = host.run(self, x, state, key, *amaxes)
        return *copies, None if state is None else shard.max(state, "rc")


def _store(
    host: Host, cast: Cast, code: Array, scale: Array, tensor_scale: Array, rows: int
) -> Arrays:
    scale = scale[: block_grid(cast.block, rows, 0)[0]]
    stored = elements.pack(host, code[:rows], cast.element)
    return stored, scale.T if cast.scales_transposed else scale, tensor_scale
