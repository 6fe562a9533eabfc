"""A prologue on its own, for where its result is needed in high precision."""

from dataclasses import dataclass, replace

from narrowcast_core.host import Arrays, Host, Spec, Specs
from narrowcast_core.ops.op import Axes, Op, Shard
from narrowcast_core.ops.prologue import PLAIN, Prologue


@dataclass(frozen=True, eq=False)
class Apply(Op):
    """A prologue's operands -> its matrix, unless that is plain; and its column sums, as `sums`."""

    prologue: Prologue
    sums: str | None = None

    def infer(self, specs: Specs) -> Specs:
        y = self.prologue.infer(specs)
        sums = Spec(y.shape[1:], self.sums) if self.sums else None
        return None if self.prologue == PLAIN else y, sums

    def reference(self, host: Host, arrays: Arrays) -> Arrays:
        y = self.prologue.evaluate(host, arrays)
        sums = host.column_sums(host.settle(y), self.sums) if self.sums else None
        return None if self.prologue == PLAIN else y, sums

    def axes(self, specs: Specs) -> Axes:
        return Axes(self.prologue.labels(specs), ("rc", "c"), {"r": 1, "c": 1}).within_first()

    def run_shard(self, host: Host, shard: Shard, arrays: Arrays) -> Arrays:
        if not (self.sums and shard.splits("r")):
            return host.run(self, *arrays)
        y, sums = host.run(replace(self, sums="float32"), *arrays)
        return y, host.astype(shard.sum(sums, "r"), self.sums)
