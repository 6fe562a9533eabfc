"""Multiplying many tensors by one factor, and looking for an overflow on the way."""

from collections.abc import Mapping
from dataclasses import dataclass

from narrowcast_core.host import Arrays, Host, Spec, Specs, check_float
from narrowcast_core.ops.op import Axes, Op

FLAG, PAIRS = 1, 2
"""Where these stand among the operands."""


@dataclass(frozen=True, eq=False)
class Rescale(Op):
    """A factor, a flag, then each source and its destination -> the flag and the destinations.

    The product is taken in fp32. The flag becomes 1 if a source holds an inf or a NaN.
    """

    def infer(self, specs: Specs) -> Specs:
        if specs[:PAIRS] != (Spec((1,), "float32"), Spec((1,), "int32")):
            raise ValueError(f"the factor must be one float32, the flag one int32; got {specs[:2]}")
        for source, out in zip(specs[PAIRS::2], specs[PAIRS + 1 :: 2], strict=True):
            if source is None or out is None or source.shape != out.shape:
                raise ValueError(f"a source and its destination differ in shape: {source}, {out}")
            check_float("a source", source.dtype)
            check_float("a destination", out.dtype)
        return specs[FLAG::2]

    def updates(self, specs: Specs) -> Mapping[int, int]:
        return dict(enumerate(range(FLAG, len(specs), 2)))

    def reference(self, host: Host, arrays: Arrays) -> Arrays:
        (factor, flag), results = arrays[:PAIRS], []
        for source, out in zip(arrays[PAIRS::2], arrays[PAIRS + 1 :: 2], strict=True):
            flag = host.xp.where(host.xp.all(host.xp.isfinite(source)), flag, 1)
            product = host.astype(source, "float32") * factor[0]
            results.append(host.astype(product, host.spec(out).dtype))
        return flag, *results

    def axes(self, specs: Specs) -> Axes:
        labels = tuple("." * len(spec.shape) if spec else "" for spec in specs)
        return Axes(labels, labels[FLAG::2], {})
