"""The parts of a norm that need whole rows: its statistics, and its gradients."""

from dataclasses import dataclass, replace

from narrowcast_core.host import Arrays, Host, Spec, Specs
from narrowcast_core.numerics.norms import Norm
from narrowcast_core.ops.op import Axes, Op, Shard
from narrowcast_core.ops.prologue import Normalized, check_matrix, check_operand, widen


@dataclass(frozen=True, eq=False)
class Normalize(Op):
    """`x`, gain, shift -> the norm as `dtype`, and the rows' statistics.

    Without a dtype it gives only the statistics, from which a prologue computes the rest.
    """

    norm: Norm
    dtype: str | None = None

    def infer(self, specs: Specs) -> Specs:
        x, gain, shift = specs
        statistics = Spec((check_matrix(x).shape[0], 2), "float32")
        y = Normalized(self.norm, self.dtype or "float32").infer((x, statistics, gain, shift))
        return y if self.dtype else None, statistics

    def reference(self, host: Host, arrays: Arrays) -> Arrays:
        x, gain, shift = widen(host, arrays)
        statistics = self.norm.statistics(host, x)
        if self.dtype is None:
            return None, statistics
        return host.astype(self.norm.value(x, statistics, gain, shift), self.dtype), statistics

    def axes(self, specs: Specs) -> Axes:
        return Axes(("r.", ".", "."), ("r.", "r."), {"r": 1})


@dataclass(frozen=True, eq=False)
class NormGradient(Op):
    """The norm's gradient, `x`, statistics, gain, residual -> the gradients of `x`, gain and shift.

    The residual is a gradient that reached `x` by another way, and is added to this one. `dtypes`
    has one for each result, or None if it is not wanted.
    """

    norm: Norm
    dtypes: tuple[str | None, ...]

    def infer(self, specs: Specs) -> Specs:
        g, x, statistics, gain, residual = specs
        shape = Normalized(self.norm, "float32").infer((x, statistics, gain, None)).shape
        check_operand("the norm's gradient", g, *shape)
        check_operand("the residual's gradient", residual, *shape, optional=True)
        shapes = zip((shape, shape[1:], shape[1:]), self.dtypes, strict=True)
        return tuple(Spec(size, dtype) if dtype else None for size, dtype in shapes)

    def reference(self, host: Host, arrays: Arrays) -> Arrays:
        g, x, statistics, gain, residual = widen(host, arrays)
        to_x, to_gain, to_shift = self.dtypes
        dx, terms = self.norm.gradients(host, g, x, statistics, gain)
        return (
            to_x and host.astype(dx if residual is None else dx + residual, to_x),
            to_gain and host.column_sums(terms, to_gain),
            to_shift and host.column_sums(g, to_shift),
        )

    def axes(self, specs: Specs) -> Axes:
        return Axes(("r.", "r.", "r.", ".", "r."), ("r.", ".", "."), {"r": 1})

    def run_shard(self, host: Host, shard: Shard, arrays: Arrays) -> Arrays:
        if not shard.splits("r"):
            return host.run(self, *arrays)
        to_x, *dtypes = self.dtypes
        wide = replace(self, dtypes=(to_x, *(dtype and "float32" for dtype in dtypes)))
        dx, *parts = host.run(wide, *arrays)
        pairs = zip(parts, dtypes, strict=True)
        return dx, *(dtype and host.astype(shard.sum(part, "r"), dtype) for part, dtype in pairs)
