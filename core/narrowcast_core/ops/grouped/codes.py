"""What can be made of a stack of codes alone: its values, and its members' transposes."""

from dataclasses import dataclass

from narrowcast_core.host import Arrays, Host, Spec, Specs
from narrowcast_core.ops.dequantize import Dequantize
from narrowcast_core.ops.grouped import stacks
from narrowcast_core.ops.grouped.slabs import Unsplit, join, length
from narrowcast_core.ops.op import check_stored
from narrowcast_core.ops.transpose import Transpose


@dataclass(frozen=True, eq=False)
class GroupedDequantize(Unsplit):
    """A stack, then the three tables of `Groups` -> the rows, `[rows, cols]`.

    With three None for the tables, the members are weights, and the result `[groups, rows, cols]`.
    """

    each: Dequantize
    cols: int

    def infer(self, specs: Specs) -> Specs:
        count, one = stacks.members(specs[:-3])
        rows, width = check_stored("the stack to dequantize", self.each.cast, one)
        if self.each.cast.width(self.cols) != width:
            raise ValueError(f"rows of {width} codes do not hold {self.cols} values")
        leading = (length(specs[-1]),) if specs[-1] else (count, rows)
        return (Spec((*leading, self.cols), self.each.dtype),)

    def reference(self, host: Host, arrays: Arrays) -> Arrays:
        stack, (slabs, spans, places) = stacks.whole(host, arrays[:-3]), arrays[-3:]
        (x,) = host.scan(lambda _, member: ((), self.each.reference(host, member)), (), stack)[1]
        x = x[:, :, : self.cols]
        return (x if slabs is None else join(host, x, slabs, places, spans.shape[0]),)


@dataclass(frozen=True, eq=False)
class GroupedTranspose(Unsplit):
    """A stack -> that of its members' transposes."""

    each: Transpose

    def infer(self, specs: Specs) -> Specs:
        count, one = stacks.members(specs)
        codes, scale = self.each.infer(one[:2])
        return stacks.stacked(count, (codes, scale or one[1], one[2]))

    def reference(self, host: Host, arrays: Arrays) -> Arrays:
        def step(_: Arrays, member: Arrays) -> tuple[Arrays, Arrays]:
            codes, scale = self.each.reference(host, member[:2])
            return (), (codes, member[1] if scale is None else scale, member[2])

        return host.scan(step, (), stacks.whole(host, arrays))[1]
