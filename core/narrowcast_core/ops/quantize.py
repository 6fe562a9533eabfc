"""Quantizing a matrix, in one or both orientations."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from narrowcast_core.arranged import swizzle
from narrowcast_core.cast import Cast, block_grid
from narrowcast_core.host import Array, Arrays, Host, Spec, Specs
from narrowcast_core.numerics import blocks, delayed, elements, noise, scales
from narrowcast_core.ops.amax import COPIES, Amax, prepare, spanning_amax
from narrowcast_core.ops.op import Axes, Op, Shard, stored_labels
from narrowcast_core.ops.prologue import PLAIN, Prologue

KEY = Spec((4,), "int32")
STATE, SUMS = 6, 7
"""Where these stand among the results."""


@dataclass(frozen=True, eq=False)
class Quantize(Op):
    """Quantizes `x` under `rows` and `x.T` under `cols`, each from the original values.

    Operands: `x`; a delayed state, of which row `slot` is used; a random key; the two results of
    `Amax`, if the caller already has them; and any further operands of the prologue.

    Results: codes, scales and tensor scale for each copy; the state with this amax recorded; and
    the column sums of `x`, which are a bias's gradient.

    Args:
        sums: their dtype, if they are wanted.
        deferred: the copy, 0 or 1, that is left for `resume` to make. In place of its scales
            comes a note, which that op takes as the copy's amax.
        resumed: a delayed cast's note is its multiplier. No state is read or recorded.
        gaps: where a shard's rows and columns lie in the whole, for stochastic rounding.
        skipped: how many of the layer's first rows the given state lacks.
    """

    rows: Cast | None
    cols: Cast | None
    slot: int = 0
    prologue: Prologue = PLAIN
    sums: str | None = None
    deferred: int | None = None
    resumed: bool = False
    gaps: noise.Gaps = noise.NO_GAPS
    skipped: int = 0

    @property
    def casts(self) -> list[Cast]:
        return [cast for cast in (self.rows, self.cols) if cast]

    @property
    def written(self) -> tuple[Cast | None, Cast | None]:
        return None if self.deferred == 0 else self.rows, None if self.deferred == 1 else self.cols

    @property
    def amax(self) -> Amax:
        return Amax(self.rows, self.cols, self.prologue)

    def resume(self, copy: int) -> "Quantize":
        rows, cols = (self.rows, None) if copy == 0 else (None, self.cols)
        return Quantize(rows, cols, self.slot, self.prologue, resumed=True)

    @functools.cached_property
    def delayed_max(self) -> float:
        """The format maximum that this tensor's delayed scale is fitted to; 0 if it has none."""
        tops = (cast.element.max for cast in self.casts if cast.delayed and not self.resumed)
        return next(tops, 0.0)

    @property
    def row(self) -> int:
        return self.slot - self.skipped

    @property
    def slots(self) -> range:
        """Its rows of the state."""
        return range(self.row, self.row + 1)

    @property
    def stochastic(self) -> bool:
        return any(cast and cast.stochastic for cast in self.written)

    @property
    def mirrored(self) -> bool:
        """Whether the second copy is just the transpose of the first."""
        rows, cols = self.written
        if rows is None or rows.hadamard or rows.stochastic:
            return False
        return rows == cols and rows.block[0] == rows.block[1]

    def notes(self, source: Specs) -> Specs:
        """For each copy, what its scales depend on beyond the values in a tile."""
        pairs = zip((self.rows, self.cols), self.amax.infer(source), strict=True)
        return tuple(Spec((1, 1), "float32") if c and c.delayed else amax for c, amax in pairs)

    def infer(self, specs: Specs) -> Specs:
        state, key, given, source = specs[1], specs[2], specs[3:5], (specs[0], *specs[5:])
        m, n = self.prologue.infer(source).shape
        if self.delayed_max and (state is None or state.dtype != "float32"):
            raise ValueError(f"delayed scaling needs a float32 state; got {state}")
        if self.stochastic and key != KEY:
            raise ValueError(f"stochastic rounding needs a key of {KEY}; got {key}")
        due = self.notes if self.resumed else self.amax.infer
        if (self.resumed or any(given)) and given != due(source):
            raise ValueError(f"the given maxima {given} are not those of {source}")
        copies: list[Spec | None] = []
        for i, (cast, shape) in enumerate(((self.rows, (m, n)), (self.cols, (n, m)))):
            if i == self.deferred:
                copies += None, self.notes(source)[i], None
            else:
                copies += cast.stored(*shape) if cast else (None, None, None)
        sums = Spec((n,), self.sums) if self.sums else None
        return *copies, state if self.delayed_max else None, sums

    def updates(self, specs: Specs) -> Mapping[int, int]:
        return {STATE: 1} if self.delayed_max else {}

    def reference(self, host: Host, arrays: Arrays) -> Arrays:
        state, key, amaxes = arrays[1], arrays[2], arrays[3:5]
        x = host.settle(self.prologue.evaluate(host, (arrays[0], *arrays[5:])))
        dtype, (m, n) = host.spec(x).dtype, x.shape
        sums = host.column_sums(x, self.sums) if self.sums else None
        x = host.astype(x, "float32")
        recorded = self._record(host, x, state) if self.delayed_max else None
        if self.mirrored and self.rows and self.cols:
            tall = host.pad(x, self.cols.width(m), n)
            code, found = self._encode(host, self.rows, tall, dtype, state, None, amaxes[0])
            return (
                *_store(host, self.rows, code, found.scale, found.tensor_scale, m),
                *_store(host, self.cols, code.T, found.scale.T, found.tensor_scale, n),
                recorded,
                sums,
            )
        results: list[Array] = []
        for i, (cast, copy) in enumerate(((self.rows, x), (self.cols, x.T))):
            if cast is None or i == self.deferred:
                results += None, cast and self._note(host, cast, copy, state, amaxes[i]), None
                continue
            shape = copy.shape[0], cast.width(copy.shape[1])
            draws = None
            if cast.stochastic:
                draws = noise.uniform(host, key, self.slot, shape, i == 1, self.gaps)
            code, found = self._encode(host, cast, copy, dtype, state, draws, amaxes[i])
            results += _store(host, cast, code, found.scale, found.tensor_scale, shape[0])
        return *results, recorded, sums

    def _note(self, host: Host, cast: Cast, x: Array, state: Array, given: Array) -> Array:
        """All that a copy's scales depend on, beyond the values in a tile."""
        if given is not None:
            return given
        if cast.delayed:
            return delayed.current_multiplier(host, state[self.row, None], cast.element.max)
        return cast.amax_block and spanning_amax(host, cast, host.xp.abs(prepare(host, cast, x)))

    def _encode(
        self, host: Host, cast: Cast, x: Array, dtype: str, state: Array, draws: Array, amax: Array
    ) -> tuple[Array, scales.Scales]:
        x = prepare(host, cast, x)
        size = host.xp.abs(x)
        finite = size < math.inf
        if cast.delayed:
            s = self._note(host, cast, x, state, amax)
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
        here = here == self.row * state.shape[1] + delayed.AMAX
        return host.xp.where(here, host.xp.maximum(state, amax), state)

    def axes(self, specs: Specs) -> Axes:
        (first, *rest), amaxes, multiples = self.amax.axes((specs[0], *specs[5:]))
        notes = [labels or ".." for labels in amaxes]
        copies: list[str] = []
        for i, cast in enumerate((self.rows, self.cols)):
            copies += ("", notes[i], "") if i == self.deferred else stored_labels(cast, COPIES[i])
        return Axes((first, "..", ".", *notes, *rest), (*copies, "..", "c"), multiples)

    def run_shard(self, host: Host, shard: Shard, arrays: Arrays) -> Arrays:
        (x, state, key), amaxes, rest = arrays[:3], arrays[3:5], arrays[5:]
        if all(amax is None for amax in amaxes) and shard.splits("".join(self.amax.spanned())):
            amaxes = self.amax.run_shard(host, shard, (x, *rest))
        local = replace(self, sums="float32") if self.sums and shard.splits("r") else self
        if self.stochastic:
            origin, gaps = zip(*map(shard.place, "rc", x.shape), strict=True)
            key = host.xp.concatenate([key[:2], key[2:] + host.xp.stack(origin)])
            local = replace(local, gaps=gaps) if any(gaps) else local
        *copies, state, sums = host.run(local, x, state, key, *amaxes, *rest)
        return (
            *copies,
            None if state is None else shard.max(state, "rc"),
            self.sums and host.astype(shard.sum(sums, "r"), self.sums),
        )


def _store(
    host: Host, cast: Cast, code: Array, scale: Array, tensor_scale: Array, rows: int
) -> Arrays:
    scale = scale[: block_grid(cast.block, rows, 0)[0]]
    stored = elements.pack(host, code[:rows], cast.element)
    scale = swizzle(host, scale) if cast.swizzled else scale
    return stored, scale.T if cast.scales_transposed else scale, tensor_scale
