"""The delayed-scaling update, for many layers at once."""

from collections.abc import Mapping
from dataclasses import dataclass

from narrowcast_core.host import Arrays, Host, Spec, Specs
from narrowcast_core.numerics.delayed import AMAX, PAST, History, advance, current_multiplier
from narrowcast_core.ops.op import Axes, Op

HEAD = 4
"""Columns of a state that `Quantize` can reach, rounded up so that each copy is 16-byte aligned."""


@dataclass(frozen=True, eq=False)
class UpdateScales(Op):
    """Layers' states -> the updated states, then their first `HEAD` columns as they were before.

    Those heads let a recomputed forward pass use the scales of the original. `maxima` holds the
    format maximum of each row of a state, or 0 to leave that row alone.

    With `given`, a last operand `[states, rows]` has the amaxes to use in place of those recorded.
    A row whose given amax is 0 stays as it is.
    """

    rule: History
    maxima: tuple[float, ...]
    given: bool = False

    def infer(self, specs: Specs) -> Specs:
        first, rows = specs[0], len(self.maxima)
        if self.given:
            specs, amaxes = specs[:-1], specs[-1]
            if amaxes != Spec((len(specs), rows), "float32"):
                raise ValueError(f"amaxes must be float32 [{len(specs)}, {rows}]; got {amaxes}")
        needed = max(AMAX + self.rule.length, HEAD)
        if (
            first is None
            or first.shape[1] < needed
            or set(specs) != {Spec((rows, first.shape[1]), "float32")}
        ):
            raise ValueError(
                f"states must all be float32 [{rows}, {needed} or more]; got {set(specs)}"
            )
        return *specs, Spec((len(specs), rows, HEAD), "float32")

    def updates(self, specs: Specs) -> Mapping[int, int]:
        return {i: i for i in range(len(specs) - self.given)}

    def reference(self, host: Host, arrays: Arrays) -> Arrays:
        xp = host.xp
        states = xp.stack(arrays[: len(arrays) - self.given])
        rows = [states[:, slot] for slot in range(len(self.maxima))]
        for slot, top in enumerate(self.maxima):
            if top:
                old = rows[slot]
                now = (arrays[-1][:, slot] if self.given else old[:, AMAX])[:, None]
                h = xp.concatenate([now, old[:, PAST:]], 1)
                s, h = advance(host, self.rule, top, current_multiplier(host, old, top), h)
                new = xp.concatenate([s, xp.full_like(s, top), h], 1)
                rows[slot] = xp.where(now > 0, new, old)
        return *xp.stack(rows, 1), states[:, :, :HEAD]

    def axes(self, specs: Specs) -> Axes:
        return Axes(("..",) * len(specs), (*("..",) * (len(specs) - self.given), "..."), {})
