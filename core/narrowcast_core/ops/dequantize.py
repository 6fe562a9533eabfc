"""From codes and scales back to high precision."""

from dataclasses import dataclass

from narrowcast_core.arranged import plain_scales
from narrowcast_core.cast import Cast
from narrowcast_core.host import Array, Arrays, Host, Spec, Specs, check_float
from narrowcast_core.numerics import blocks, elements, hadamard, scales
from narrowcast_core.ops.amax import stored_multiples
from narrowcast_core.ops.op import Axes, Op, check_stored, stored_labels


def values(host: Host, cast: Cast, codes: Array, scale: Array, tensor_scale: Array) -> Array:
    """What the codes stand for, in fp32: still padded, and still rotated."""
    x = elements.decode(host, elements.unpack(host, codes, cast.element), cast.element)
    tiles = blocks.split(host, x, cast.block)
    tiles *= blocks.spread(scales.decode(host, cast, plain_scales(cast, scale, *x.shape)))
    if tensor_scale is not None:
        tiles = host.settle(tiles)
        tiles *= tensor_scale[0]
    x = blocks.join(tiles, *x.shape)
    return x.T if cast.turned else x


@dataclass(frozen=True, eq=False)
class Dequantize(Op):
    """Codes, scales, tensor scale -> the padded matrix, with any Hadamard transform undone."""

    cast: Cast
    dtype: str

    def infer(self, specs: Specs) -> Specs:
        check_float("the dequantized tensor", self.dtype)
        return (Spec(check_stored("the tensor to dequantize", self.cast, specs), self.dtype),)

    def reference(self, host: Host, arrays: Arrays) -> Arrays:
        x = values(host, self.cast, *arrays)
        if self.cast.hadamard:
            x = hadamard.unrotate(host, x, self.cast.hadamard)
        return (host.astype(x, self.dtype),)

    def axes(self, specs: Specs) -> Axes:
        return Axes(stored_labels(self.cast, "rc"), ("rc",), stored_multiples(self.cast))
