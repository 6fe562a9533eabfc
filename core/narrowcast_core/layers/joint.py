"""An MLP's backward pass between its two products, where each tensor has one scale.

Apart, the activation's codes and its gradient's each cost a read of the first product's output, the
largest array in the layer. Here one read gives both. The gradient gets only its first copy, since
this is where memory peaks; the second is a transpose of that, made once there is room.
"""

import functools
from typing import NamedTuple

from narrowcast_core.host import Array, Arrays, Host
from narrowcast_core.layers.linear import Gradient, Linear
from narrowcast_core.layers.operands import Copies, Quantizer
from narrowcast_core.ops.quantize import STATE, SUMS
from narrowcast_core.ops.quantize_both import QuantizeBoth
from narrowcast_core.ops.transpose import transposed


class Joint(NamedTuple):
    op: QuantizeBoth
    branches: int
    transposes: bool
    """Whether the first product's weight gradient needs a second copy."""

    @staticmethod
    def of(first: Linear, second: Linear, branches: int) -> "Joint | None":
        """None where the Casts, or the gradients that are wanted, do not allow it."""
        (_, _, of_gradient), (of_activation, _, _) = first._quantizers, second._quantizers
        if first._precise or not isinstance(of_activation, Quantizer):
            return None
        op, activated = of_gradient.op, of_activation.later.cols
        if not (op.rows and op.rows.plain_tensor and op.cols in (None, op.rows)):
            return None
        if not (activated and activated.plain_tensor):
            return None
        both = QuantizeBoth(op.rows, None, op.slot, op.prologue, op.sums, activated=activated)
        return Joint(both, branches, op.cols is not None)

    def __call__(
        self, host: Host, h: Array, g: Array, note: Array, width: int, state: Array, key: Array
    ) -> tuple[Gradient, Arrays, Array]:
        """The gradient of `h`; the second copy of the activation, which is so wide; the state."""
        op, turn = self.op, None
        out = host.run(op, h, state if op.delayed_max else None, key, None, note, g)
        if self.transposes:
            cols = int(width) * self.branches  # Under dynamic shapes, a compiler guards on it.
            turn = functools.partial(transposed, host, op.casts[0], cols=cols)
        gradient = Gradient(Copies(out[:3], out[:3]), None, out[SUMS], turn=turn)
        return gradient, out[3:6], out[STATE] if op.delayed_max else state
