"""A quantized tensor, as users see it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from narrowcast_core.cast import Cast, block_grid, round_up
from narrowcast_core.host import Array, Arrays, Host, Spec, check_float
from narrowcast_core.layout import ABSENT, Layout
from narrowcast_core.numerics import elements, recode, scales
from narrowcast_core.ops.dequantize import Dequantize
from narrowcast_core.ops.quantize import Quantize
from narrowcast_core.ops.transpose import transposed


def as_matrix(shape: tuple[int, ...], split: int = -1) -> tuple[int, int]:
    return math.prod(shape[:split]), math.prod(shape[split:])


@dataclass(frozen=True, eq=False, repr=False)
class Quantized:
    """Stands for `decode(codes) * scales * tensor_scale`; one scale covers one block of codes.

    Leading axes of the original are flattened into rows. Get one from `narrowcast.quantize`.
    """

    _layout: Layout
    _spec: Spec
    _host: Host
    _stored: Arrays
    """The codes, scales and tensor scale of each copy in the layout."""
    _split: int = -1
    """The axes before this one are the rows."""

    @property
    def cast(self) -> Cast:
        first = self._layout.first
        return first.transposed() if self._layout.transposed else first

    @property
    def shape(self) -> tuple[int, ...]:
        """The original's."""
        return self._spec.shape

    def __repr__(self) -> str:
        return f"Quantized(shape={self.shape}, dtype={self._spec.dtype}, cast={self.cast})"

    @property
    def _size(self) -> tuple[int, int]:
        """The rows and columns of the first copy, without its padding."""
        rows, cols = as_matrix(self.shape, self._split)
        return (cols, rows) if self._layout.transposed else (rows, cols)

    def _plain(self, stored: Array, block: tuple[int, int], *, rotated: bool) -> Array:
        """Crops the padding from an array with one entry a `block`, and undoes the transpose."""
        rows, cols = self._size
        stored = stored[:, : block_grid(block, rows, round_up(cols, 16) if rotated else cols)[1]]
        return self._host.contiguous(stored.T if self._layout.transposed else stored)

    def codes(self) -> Array:
        """uint8 `[rows, cols]`, one code an element. A Hadamard transform pads its axis to 16s."""
        codes = elements.unpack(self._host, self._stored[0], self.cast.element)
        return self._plain(codes, (1, 1), rotated=bool(self.cast.hadamard))

    def scales(self) -> Array:
        """float32 `[block rows, block columns]`: what each block's values are multiplied by."""
        cast = self._layout.first
        decoded = scales.decode(self._host, cast, self._stored[1])
        return self._plain(decoded, cast.block, rotated=bool(cast.hadamard))

    def tensor_scale(self) -> Array:
        """float32 `[1]` for NVFP4, which is not folded into `scales`; None otherwise."""
        return self._stored[2]

    def dequantize(self, dtype: Any = None) -> Array:
        """The nearest thing to the original, in its shape. `dtype=None` means the original's."""
        return self._values(self._spec.dtype if dtype is None else self._host.dtype_name(dtype))

    def _values(self, dtype: str) -> Array:
        (x,) = self._host.run(Dequantize(self._layout.first, dtype), *self._stored[:3])
        return self._plain(x, (1, 1), rotated=False).reshape(self.shape)


def store(
    host: Host,
    x: Array,
    layout: Layout,
    multiplier: Array = None,
    key: Array = None,
    split: int = -1,
    amaxes: Arrays = (None, None),
) -> Quantized:
    """Without a `multiplier`, a delayed scale is fitted to `x`. Without a `key`, none is random.

    `amaxes` are the `Amax` of each copy, if `x` is a shard of the matrix that they were taken from.
    """
    spec = host.spec(x)
    check_float("x", spec.dtype)
    given = multiplier is not None and all(cast.delayed for cast in layout.casts())
    casts = [c and c.standalone(given, key is not None) for c in (layout.first, layout.second)]
    rows, cols = casts[::-1] if layout.transposed else casts
    note = _scalar(host, "multiplier", multiplier, "float32", x) if given else None
    matrix, op = x.reshape(as_matrix(spec.shape, split)), Quantize(rows, cols, resumed=given)
    notes = (rows and note, cols and note) if given else amaxes[:: -1 if layout.transposed else 1]
    out = host.run(op, matrix, None, key, *notes)
    stored = (*out[3:6], *out[:3]) if layout.transposed else out[:6]
    return Quantized(layout, spec, host, stored, split)


def quantize(host: Host, x: Array, cast: Cast, multiplier: Array, seed: Array) -> Quantized:
    """`multiplier` and `seed` are numbers or arrays of one element, where `cast` needs them."""
    key = None
    if cast.stochastic:
        key = host.pad(_scalar(host, "seed", seed, "int32", x), 1, 4).reshape(4)
    return store(host, x, Layout.of_cast(cast), multiplier, key)


def recast(q: Quantized, layout: Layout) -> Quantized:
    """The same values in another layout. Only a copy that `q` cannot give is rounded again.

    The result may share arrays with `q`.
    """
    host, values = q._host, None
    stored: list[Array] = []
    for cast, turned in (layout.first, layout.transposed), (layout.second, not layout.transposed):
        copy = copy_of(q, cast, turned) if cast else ABSENT
        if cast and copy is None:
            values = q._values("float32") if values is None else values
            copy = store(host, values, Layout(cast, None, turned), split=q._split)._stored[:3]
        stored += copy or ABSENT
    return replace(q, _layout=layout, _stored=tuple(stored))


def copy_of(q: Quantized, cast: Cast, turned: bool) -> Arrays | None:
    """A copy under `cast` of the matrix or, if `turned`, of its transpose, from the codes alone."""
    layout, same_way = q._layout, q._layout.transposed == turned
    held, stored = layout.first, q._stored[:3]
    if layout.second and not same_way:
        held, stored, same_way = layout.second, q._stored[3:], True
    twins = recode.are_twins(held, cast)
    if not (twins or held.storage() == cast.storage()) or not (same_way or held.mirrors):
        return None
    if not same_way:
        stored = transposed(q._host, held, stored, q._size[1])
    return recode.recode(q._host, held, cast, stored) if twins else stored


def _scalar(host: Host, name: str, value: Array, dtype: str, like: Array) -> Array:
    if isinstance(value, int | float):
        value = host.constant(value, dtype, like)
    if math.prod(getattr(value, "shape", (0,))) != 1:
        raise ValueError(f"{name} must be a number or an array of one element; got {value!r}")
    return host.astype(value, dtype).reshape(1, 1)
