"""The transpose of a quantized matrix whose blocks are square, which rounds nothing."""

from dataclasses import dataclass

from narrowcast_core.cast import Cast
from narrowcast_core.host import Arrays, Host, Spec, Specs
from narrowcast_core.numerics import elements
from narrowcast_core.ops.amax import shard_multiples
from narrowcast_core.ops.op import Axes, Op, stored_labels


@dataclass(frozen=True, eq=False)
class Transpose(Op):
    """Codes and scales -> those of the transpose. A whole tensor's scale needs none, and is None.

    `padding` is how many of the stored columns lie past the matrix's edge.
    """

    cast: Cast
    padding: int

    def _size(self, codes: Spec) -> tuple[int, int]:
        rows, width = self.cast.extent(codes)
        return rows, width - self.padding

    def infer(self, specs: Specs) -> Specs:
        codes = specs[0]
        if not self.cast.mirrors or not codes or specs != self.cast.stored(*self._size(codes))[:2]:
            raise ValueError(f"cannot transpose {specs} under {self.cast}")
        codes, scale, _ = self.cast.stored(*self._size(codes)[::-1])
        return codes, scale if any(self.cast.block) else None

    def reference(self, host: Host, arrays: Arrays) -> Arrays:
        codes, scale = self.infer(tuple(map(host.spec, arrays)))
        assert codes
        element, (rows, width) = self.cast.element, self.cast.extent(codes)
        turned = host.pad(elements.unpack(host, arrays[0], element).T[:rows], rows, width)
        return (
            elements.pack(host, turned, element),
            scale and host.pad(arrays[1].T[: scale.shape[0]], *scale.shape),
        )

    def axes(self, specs: Specs) -> Axes:
        whole = shard_multiples(self.cast, self.cast)
        multiples = {"r": whole["r"]}
        if not self.padding:
            multiples["c"] = whole["c"] * self.cast.element.bits // 8
        return Axes(
            stored_labels(self.cast, "rc")[:2], stored_labels(self.cast, "cr")[:2], multiples
        )


def transposed(host: Host, cast: Cast, stored: Arrays, cols: int) -> Arrays:
    """The codes, scales and tensor scale of the transpose of a matrix with `cols` columns."""
    codes, scale = host.run(Transpose(cast, cast.width(cols) - cols), *stored[:2])
    return codes, stored[1] if scale is None else scale, stored[2]
