"""Quantizing an activation and its gradient from one read of what they share."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from narrowcast_core.cast import Cast
from narrowcast_core.host import Arrays, Host, Specs
from narrowcast_core.ops.op import Axes, Shard
from narrowcast_core.ops.prologue import Activated, ActivationGradient
from narrowcast_core.ops.quantize import STATE, Quantize


@dataclass(frozen=True, eq=False)
class QuantizeBoth(Quantize):
    """A `Quantize` of an `ActivationGradient`, whose second copy is of the activation instead.

    That is the copy which the forward pass deferred, under `activated`; its note is the second
    amax. Both Casts must be `plain_tensor`, and `cols` None.
    """

    activated: Cast = field(kw_only=True)

    @functools.cached_property
    def parts(self) -> tuple[Quantize, Quantize]:
        """The two ops that it stands for."""
        prologue, rows = self.prologue, self.rows
        fits = rows and rows.plain_tensor and self.activated.plain_tensor and not self.cols
        if not (fits and isinstance(prologue, ActivationGradient)):
            raise ValueError(f"cannot quantize both of {self}")
        return (
            Quantize(rows, None, self.slot, prologue, self.sums, skipped=self.skipped),
            Quantize(None, self.activated, prologue=Activated(prologue.activation), resumed=True),
        )

    def _apart(self, run: Callable[[Quantize, Any], Any], operands: Sequence[Any]) -> Any:
        (h, state, key, amax, note, g), (gradient, activation) = operands, self.parts
        first = run(gradient, (h, state, key, amax, None, g))
        return *first[:3], *run(activation, (h, None, key, None, note))[3:6], *first[STATE:]

    def infer(self, specs: Specs) -> Specs:
        return self._apart(Quantize.infer, specs)  # type: ignore[no-any-return]

    def reference(self, host: Host, arrays: Arrays) -> Arrays:
        return self._apart(lambda op, own: op.reference(host, own), arrays)  # type: ignore[no-any-return]

    def axes(self, specs: Specs) -> Axes:
        inputs, _, multiples = self.parts[0].axes(specs)
        rows = math.lcm(multiples["r"], self.activated.width(1))
        outputs = self._apart(lambda op, own: op.axes(own).outputs, specs)
        return Axes(inputs, outputs, {**multiples, "r": rows})

    def run_shard(self, host: Host, shard: Shard, arrays: Arrays) -> Arrays:
        return self._apart(lambda op, own: op.run_shard(host, shard, own), arrays)  # type: ignore[no-any-return]
