"""A product's operands and results on their way between devices.

An operand is a matrix's codes, scales and tensor scale under a Cast or, with no Cast, its values
alone. Each class starts its collectives as it is made, and waits only when asked for a result.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from narrowcast_core.cast import Cast, cdiv, round_up
from narrowcast_core.collectives import Group
from narrowcast_core.host import Array, Arrays, Host

Times: TypeAlias = Callable[[Arrays], Array]
"""Some rows of a product's left operand -> those of its result."""

_TILE = 128
"""Chunks that are long enough end where the matrix kernels' tiles do."""


def joins(cast: Cast, axis: int, size: int) -> bool:
    """Whether shards of this size along a copy's axis cut no block, no byte and no rotation."""
    run = 1 if axis == 0 else 16 if cast.hadamard else 8 // cast.element.bits
    return size % math.lcm(cast.block[axis] or 1, run) == 0


def _spans(cast: Cast | None, rows: int, chunks: int) -> list[slice]:
    if chunks == 1 or rows == 0 or (cast and cast.block[0] > 1):
        return [slice(None)]
    step = round_up(cdiv(rows, chunks), _TILE if rows >= _TILE * chunks else 1)
    return [slice(i * step, (i + 1) * step) for i in range(chunks) if i * step < rows]


def _lines(host: Host, cast: Cast | None, operand: Arrays) -> Arrays:
    """Those of its arrays that are split when its rows are, each along axis 0."""
    if cast is None:
        return operand[:1]
    codes, scale = host.bitcast(operand[0], "uint8"), operand[1]
    return (codes, scale.T if cast.scales_transposed else scale) if cast.block[0] else (codes,)


def _operand(host: Host, cast: Cast | None, lines: Sequence[Array], like: Arrays) -> Arrays:
    """The reverse of `_lines`. What all rows share is taken from `like`."""
    if cast is None:
        return (lines[0],)
    scale = like[1]
    if cast.block[0]:
        scale = host.contiguous(lines[1].T) if cast.scales_transposed else lines[1]
    return host.bitcast(lines[0], cast.element.dtype), scale, like[2]


def _by_rank(x: Array, ranks: int) -> Array:
    return x.reshape(ranks, x.shape[0] // ranks, x.shape[1])


def _flat(x: Array) -> Array:
    return x.reshape(x.shape[0] * x.shape[1], x.shape[2])


def _interleave(host: Host, chunks: Sequence[Array], ranks: int) -> Array:
    """Each chunk has some rows of every rank. The result has all of one rank's, then the next's."""
    if len(chunks) == 1:
        return chunks[0]
    return _flat(host.xp.concatenate([_by_rank(chunk, ranks) for chunk in chunks], 1))


class GatheredRows:
    """The whole of an operand of which each device has some rows, gathered in `chunks`.

    Scales that span the rows stay at home, since they came from an amax of the whole. A delayed
    scale came from each device's own state, so it is compared, and is NaN if they differ.
    """

    def __init__(
        self, host: Host, group: Group, cast: Cast | None, operand: Arrays, chunks: int = 1
    ) -> None:
        self._host, self._group, self._cast, self._local = host, group, cast, operand
        gather, lines = host.collectives.all_gather, _lines(host, cast, operand)
        self._scales = gather(operand[1], group) if cast and cast.delayed else None
        spans = _spans(cast, operand[0].shape[0], chunks)
        self._started = [[gather(x[span], group) for x in lines] for span in spans]
        self._arrived: list[list[Array]] = []

    @functools.cached_property
    def _shared(self) -> Arrays:
        if self._scales is None:
            return self._local
        return None, _if_equal(self._host, self._host.collectives.wait(self._scales)), None

    def _chunk(self, index: int) -> list[Array]:
        if index == len(self._arrived):
            self._arrived.append([self._host.collectives.wait(x) for x in self._started[index]])
        return self._arrived[index]

    def times(self, product: Times) -> Array:
        """Multiplies each chunk as it arrives, while the later ones travel."""
        host, chunks = self._host, map(self._chunk, range(len(self._started)))
        results = [product(_operand(host, self._cast, lines, self._shared)) for lines in chunks]
        return _interleave(host, results, self._group.size)

    def wait(self) -> Arrays:
        arrays = zip(*map(self._chunk, range(len(self._started))), strict=True)
        lines = [_interleave(self._host, chunks, self._group.size) for chunks in arrays]
        return _operand(self._host, self._cast, lines, self._shared)


class GatheredColumns:
    """The whole of a quantized operand of which each device has `size` columns, which must join."""

    def __init__(self, host: Host, group: Group, cast: Cast, operand: Arrays, size: int) -> None:
        self._host, self._group, self._cast, self._size = host, group, cast, size
        self._local, travels = operand, cast.block[1] or cast.delayed
        self._codes = host.collectives.all_gather(operand[0], group)
        self._scales = host.collectives.all_gather(operand[1], group) if travels else None

    def _beside(self, x: Array, width: int) -> Array:
        """The ranks' matrices side by side, without each one's padding."""
        parts = _by_rank(x, self._group.size)
        return self._host.xp.concatenate([parts[i, :, :width] for i in range(len(parts))], 1)

    def wait(self) -> Arrays:
        host, cast, size, ranks = self._host, self._cast, self._size, self._group.size
        codes, scale, tensor_scale = self._local
        whole = [spec.shape for spec in cast.stored(codes.shape[0], size * ranks)[:2] if spec]
        codes = host.bitcast(host.collectives.wait(self._codes), "uint8")
        codes = host.pad(self._beside(codes, size * cast.element.bits // 8), *whole[0])
        if cast.delayed:
            scale = _if_equal(host, host.collectives.wait(self._scales))
        elif cast.block[1]:
            scale, blocks = host.collectives.wait(self._scales), size // cast.block[1]
            if cast.scales_transposed:
                scale = _flat(_by_rank(scale, ranks)[:, :blocks])
            else:
                scale = self._beside(scale, blocks)
            scale = host.pad(scale, *whole[1])
        return host.bitcast(codes, cast.element.dtype), scale, tensor_scale


def _if_equal(host: Host, scales: Array) -> Array:
    return host.xp.where(host.xp.all(scales == scales[:1]), scales[:1], math.nan)


class Summed:
    """The sum of each device's `product(operand)` or, with `scatter`, this device's rows of it.

    It is computed in `chunks`, each of which travels while the later ones are multiplied.
    """

    def __init__(
        self,
        host: Host,
        group: Group,
        cast: Cast | None,
        operand: Arrays,
        product: Times,
        scatter: bool,
        chunks: int = 1,
    ) -> None:
        self._host, wire, rows = host, host.collectives, operand[0].shape[0]
        start, ranks = (wire.reduce_scatter, group.size) if scatter else (wire.all_reduce, 1)
        if rows % ranks:
            raise ValueError(f"cannot scatter {rows} rows evenly over {ranks} devices")
        spans = _spans(cast, rows // ranks, chunks)

        def chunk(span: slice) -> Arrays:
            lines = [_flat(_by_rank(x, ranks)[:, span]) for x in _lines(host, cast, operand)]
            return _operand(host, cast, lines, operand)

        pieces = map(chunk, spans) if len(spans) > 1 else [operand]
        self._started = [start(product(piece), group) for piece in pieces]

    def wait(self) -> Array:
        chunks = [self._host.collectives.wait(started) for started in self._started]
        return chunks[0] if len(chunks) == 1 else self._host.xp.concatenate(chunks)
