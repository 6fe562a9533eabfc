"""Quantizing one device's shard of a matrix to the codes that the whole would get."""

import functools
import math
from collections.abc import Sequence

from narrowcast_core.collectives import Group
from narrowcast_core.host import Array, Arrays, Host
from narrowcast_core.layers.exchange import GatheredColumns, GatheredRows, Times, joins
from narrowcast_core.layers.operands import NO_MAXIMA, Copies, Holder, Quantizer
from narrowcast_core.ops.quantize import Quantize
from narrowcast_core.ops.transpose import transposed


class ShardQuantizer(Quantizer):
    """`whole`, for a matrix whose `axis`, "r" or "c", is split over `group`.

    `made` says which copies to make. A shard that cuts a block starts new blocks at its edge.
    """

    def __init__(
        self, whole: Quantizer, group: Group, axis: str, made: tuple[bool, bool] = (True, True)
    ) -> None:
        op, (first, second) = whole.op, whole.casts
        casts = first if made[0] else None, second if made[1] else None
        super().__init__(casts, op.slot, op.prologue, whole.swap, op.deferred is not None, op.sums)
        self.whole, self.group, self.axis = whole, group, axis
        self.spans = [axis in letters for letters in self.op.amax.spanned()]

    def _key(self, host: Host, op: Quantize, source: Arrays, key: Array) -> Array:
        """With the shard's origin, so that each element draws what it would in the whole."""
        if not op.stochastic:
            return key
        axis = "rc".index(self.axis)
        specs = tuple(None if x is None else host.spec(x) for x in source)
        origin = host.collectives.index(self.group) * op.prologue.infer(specs).shape[axis]
        return host.xp.where(host.arange(4, key) == 2 + axis, key + origin, key)


def global_maxima(
    host: Host, group: Group, tensors: Sequence[tuple[Quantizer | Holder, Arrays]]
) -> list[Arrays]:
    """What each quantizer must be given with its source. One collective serves them all."""
    found: list[list[Array]] = []
    wanted: list[tuple[int, int]] = []
    for i, (quantizer, source) in enumerate(tensors):
        if isinstance(quantizer, ShardQuantizer) and any(quantizer.spans):
            wanted += [(i, copy) for copy, split in enumerate(quantizer.spans) if split]
            found.append(list(host.run(quantizer.op.amax, *source)))
        else:
            found.append(list(NO_MAXIMA))
    if wanted:
        # Each starts on a 16-byte boundary, or it would be copied before a kernel read it.
        rows = [found[i][copy].reshape(1, math.prod(found[i][copy].shape)) for i, copy in wanted]
        padded = [host.pad(row, 1, row.shape[1] + -row.shape[1] % 4)[0] for row in rows]
        joined = padded[0] if len(padded) == 1 else host.xp.concatenate(padded)
        joined, start = host.collectives.wait(host.collectives.all_max(joined, group)), 0
        for (i, copy), row, room in zip(wanted, rows, padded, strict=True):
            found[i][copy] = joined[start : start + row.shape[1]].reshape(found[i][copy].shape)
            start += room.shape[0]
    return [tuple(maxima) for maxima in found]


class Sender(ShardQuantizer):
    """For some rows of a matrix that will be gathered. `of` makes one.

    Args:
        cut: for each copy, whether the shard cuts its blocks. It is then made from gathered values.
        turns: the second copy is made by transposing the gathered first one.
    """

    def __init__(self, whole: Quantizer, group: Group, cut: tuple[bool, bool], turns: bool) -> None:
        super().__init__(whole, group, "r", (not cut[0], not (cut[1] or turns)))
        self.cut, self.turns = cut, turns

    @staticmethod
    def of(whole: Quantizer, group: Group, rows: int, together: bool) -> "Sender":
        """`together`: the two copies are needed in the same pass."""
        casts = enumerate(whole.casts)
        first, second = (bool(cast and not joins(cast, axis, rows)) for axis, cast in casts)
        mirrored = whole.op.mirrored and all(cast.mirrors for cast in whole.op.casts)
        turns = together and mirrored and not first
        return _sender(whole, group, (first, second and not turns), turns)


_sender = functools.lru_cache(maxsize=1024)(Sender)


class Whole:
    """The whole of a matrix whose rows are split, gathered in the forms that are given.

    `copies` are the shard's, from `sender`. A copy that it did not make comes from the other one if
    that is its transpose, and otherwise from `values`. The first form to be read goes in `chunks`.
    """

    def __init__(
        self,
        host: Host,
        sender: Sender,
        copies: Copies,
        values: Array,
        rows: int,
        key: Array,
        chunks: int = 1,
    ) -> None:
        self._host, self._whole, self._key, group = host, sender.whole, key, sender.group
        (first, second), self._turns = sender.casts, sender.turns
        self._rows = self._values = self._cols = None
        if copies.rows[0] is not None:
            self._rows, chunks = GatheredRows(host, group, first, copies.rows, chunks), 1
        if values is not None:
            chunks = 1 if self._whole.casts[0] else chunks
            self._values = GatheredRows(host, group, None, (values,), chunks)
        if second and copies.cols[0] is not None:
            self._cols = GatheredColumns(host, group, second, copies.cols, rows)

    def times(self, product: Times) -> Array:
        """The product of its first copy or, if it has none, of its values."""
        gathered = self._rows if self._whole.casts[0] else self._values
        return gathered.times(product) if gathered else product(self.rows())

    def values(self) -> Array:
        assert self._values
        return self._values.wait()[0]

    def rows(self) -> Arrays:
        return self._rows.wait() if self._rows else self._quantized(0)

    def cols(self, features: int) -> Arrays:
        cast = self._whole.casts[1]
        if cast and self._turns:
            return transposed(self._host, cast, self.rows(), features)
        return self._cols.wait() if self._cols else self._quantized(1)

    def _quantized(self, copy: int) -> Arrays:
        first, second = self._whole.casts
        op = Quantize(None if copy else first, second if copy else None, self._whole.op.slot)
        out = self._host.run(op, self.values(), None, self._key, None, None)
        return out[3:6] if copy else out[:3]
