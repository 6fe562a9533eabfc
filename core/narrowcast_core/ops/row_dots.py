"""The dot product of each row of a prologue's matrix with that row of another."""

from dataclasses import dataclass

from narrowcast_core.host import Arrays, Host, Spec, Specs
from narrowcast_core.ops.op import Axes, Op
from narrowcast_core.ops.prologue import Prologue, check_operand, widen


@dataclass(frozen=True, eq=False)
class RowDots(Op):
    """A matrix, then a prologue's operands -> a value for each row, summed in fp32, as `dtype`."""

    prologue: Prologue
    dtype: str

    def infer(self, specs: Specs) -> Specs:
        rows, cols = self.prologue.infer(specs[1:]).shape
        check_operand("the other matrix", specs[0], rows, cols)
        return (Spec((rows,), self.dtype),)

    def reference(self, host: Host, arrays: Arrays) -> Arrays:
        a, b = widen(host, (arrays[0], host.settle(self.prologue.evaluate(host, arrays[1:]))))
        return (host.astype((a * b).sum(1), self.dtype),)

    def axes(self, specs: Specs) -> Axes:
        labels = (each.replace("c", ".") for each in self.prologue.labels(specs[1:]))
        return Axes(("r.", *labels), ("r",), {"r": 1})
