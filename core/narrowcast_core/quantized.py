"""A quantized tensor, as users see it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from narrowcast_core.cast import Cast, block_grid, round_up
from narrowcast_core.host import Array, Arrays, Host, Spec, check_float
from narrowcast_core.numerics import elements, scales
from narrowcast_core.ops.dequantize import Dequantize
from narrowcast_core.ops.quantize import Quantize


def _columnwise(cast: Cast) -> bool:
    """Whether blocks run down the columns. Those are stored transposed, as products read them."""
    high, wide = (side or math.inf for side in cast.block)
    return high > wide


def _matrix(shape: tuple[int, ...]) -> tuple[int, int]:
    return math.prod(shape[:-1]), shape[-1] if shape else 1


@dataclass(frozen=True, eq=False, repr=False)
class Quantized:
    """Stands for `decode(codes) * scales * tensor_scale`; one scale covers one block of codes.

    Leading axes of the original are flattened into rows. Get one from `narrowcast.quantize`.
    """

    cast: Cast
    _spec: Spec
    _host: Host
    _stored: Arrays

    @property
    def shape(self) -> tuple[int, ...]:
        """The original's."""
        return self._spec.shape

    def __repr__(self) -> str:
        return f"Quantized(shape={self.shape}, dtype={self._spec.dtype}, cast={self.cast})"

    @property
    def _stored_cast(self) -> Cast:
        return self.cast.transposed() if _columnwise(self.cast) else self.cast

    def _plain(self, stored: Array, block: tuple[int, int], *, rotated: bool) -> Array:
        """Crops the padding from an array with one entry a `block`, and undoes the transpose."""
        rows, cols = _matrix(self.shape)[:: -1 if _columnwise(self.cast) else 1]
        stored = stored[:, : block_grid(block, rows, round_up(cols, 16) if rotated else cols)[1]]
        return self._host.contiguous(stored.T if _columnwise(self.cast) else stored)

    def codes(self) -> Array:
        """uint8 `[rows, cols]`, one code an element. A Hadamard transform pads its axis to 16s."""
        codes = elements.unpack(self._host, self._stored[0], self.cast.element)
        return self._plain(codes, (1, 1), rotated=bool(self.cast.hadamard))

    def scales(self) -> Array:
        """float32 `[block rows, block columns]`: what each block's values are multiplied by."""
        cast = self._stored_cast
        decoded = scales.decode(self._host, cast, self._stored[1])
        return self._plain(decoded, cast.block, rotated=bool(cast.hadamard))

    def tensor_scale(self) -> Array:
        """float32 `[1]` for NVFP4, which is not folded into `scales`; None otherwise."""
        return self._stored[2]

    def dequantize(self, dtype: Any = None) -> Array:
        """The nearest thing to the original, in its shape. `dtype=None` means the original's."""
        name = self._spec.dtype if dtype is None else self._host.dtype_name(dtype)
        (x,) = self._host.run(Dequantize(self._stored_cast, name), *self._stored)
        return self._plain(x, (1, 1), rotated=False).reshape(self.shape)


def quantize(host: Host, x: Array, cast: Cast, multiplier: Array, seed: Array) -> Quantized:
    """`multiplier` and `seed` are numbers or arrays of one element, where `cast` needs them."""
    spec = host.spec(x)
    check_float("x", spec.dtype)
    state = key = None
    if cast.delayed:
        state = host.pad(_scalar(host, "multiplier", multiplier, "float32", x), 1, 3)
    if cast.stochastic:
        key = host.pad(_scalar(host, "seed", seed, "int32", x), 1, 4).reshape(4)
    op = Quantize(None, cast.transposed()) if _columnwise(cast) else Quantize(cast, None)
    results = host.run(op, x.reshape(_matrix(spec.shape)), state, key, None, None)
    return Quantized(cast, spec, host, results[:3] if op.rows else results[3:6])


def _scalar(host: Host, name: str, value: Array, dtype: str, like: Array) -> Array:
    if isinstance(value, int | float):
        value = host.constant(value, dtype, like)
    if math.prod(getattr(value, "shape", (0,))) != 1:
        raise ValueError(f"{name} must be a number or an array of one element; got {value!r}")
    return host.astype(value, dtype).reshape(1, 1)
