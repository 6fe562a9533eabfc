"""From a table of angles and the tokens' positions to the cosines and sines that `Rope` takes.

They are computed once for a token, or for a position, and not again for each of its heads.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from narrowcast_core.checks import check_choice
from narrowcast_core.host import Array, Arrays, Host, check_float

FORMATS = "sbhd", "bshd", "thd"
_LONGER = "give the angles of more positions"


class Positions(NamedTuple):
    """Where the tokens of a tensor stand in their sequences."""

    format: str
    starts: Array = None
    """`[sequences]`: the position of each one's first token. None is 0."""
    cu_seqlens: Array = None
    """`[sequences + 1]`, for "thd". Tokens past the last sequence are padding, at position 0."""
    each: Array = None
    """`[tokens]` or `[length, sequences]`: every token's position, in place of those two."""

    def check(self, host: Host, t: Array, freqs: Array) -> None:
        """All that shapes and dtypes can tell."""
        check_choice("tensor_format", self.format, FORMATS)
        shape = tuple(t.shape)
        if len(shape) != len(self.format):
            raise ValueError(
                f"with tensor_format={self.format!r}, the tensor to rotate must be "
                f"[{', '.join(self.format)}]; got shape {shape}"
            )
        check_float("the tensor to rotate", host.spec(t).dtype)
        if self.each is not None:
            _check_angles(host, freqs, shape[-1], 1)
            return
        if (self.format == "thd") != (self.cu_seqlens is not None):
            raise ValueError(
                "cu_seqlens goes with tensor_format='thd', and only with it; got "
                f"{'none' if self.cu_seqlens is None else 'it'} with {self.format!r}"
            )
        if self.cu_seqlens is None:
            sequences, length = shape[self.format.index("b")], shape[self.format.index("s")]
        else:
            sequences, length = _count(host, "cu_seqlens", self.cu_seqlens) - 1, 0
            if sequences < 0:
                raise ValueError("cu_seqlens is empty; it must hold at least its leading 0")
        if self.starts is not None and _count(host, "start_positions", self.starts) != sequences:
            raise ValueError(
                f"start_positions must have one entry for each of the {sequences} sequences; "
                f"got {len(self.starts)}"
            )
        _check_angles(host, freqs, shape[-1], 1 if self.on_device else sequences)
        if freqs.shape[0] < (length := max(length, 1) if self.on_device else length):
            raise ValueError(
                f"freqs covers {freqs.shape[0]} positions, but {length} are needed; {_LONGER}"
            )

    @property
    def on_device(self) -> bool:
        return any(x is not None for x in (self.starts, self.cu_seqlens, self.each))

    def check_values(self, shape: Sequence[int], covered: int) -> None:
        """The rest, for when reading the arrays would not wait on a device."""
        if self.cu_seqlens is None:
            lengths = [shape[self.format.index("s")]] * shape[self.format.index("b")]
        else:
            ends = self.cu_seqlens.tolist()
            lengths = [end - start for start, end in itertools.pairwise(ends)]
            if ends[0] or ends[-1] > shape[0] or min(lengths, default=0) < 0:
                raise ValueError(
                    f"cu_seqlens must rise from 0 to at most the {shape[0]} tokens; got {ends}"
                )
        starts = [0] * len(lengths) if self.starts is None else self.starts.tolist()
        for i, (start, length) in enumerate(zip(starts, lengths, strict=True)):
            if start < 0:
                raise ValueError(f"start_positions cannot be negative; got {starts}")
            if length and start + length > covered:
                raise ValueError(
                    f"freqs covers {covered} positions, but sequence {i} needs "
                    f"{start + length}; {_LONGER}"
                )

    def locate(self, host: Host, t: Array) -> Array:
        """From `starts` and `cu_seqlens`, what `each` would be."""
        xp = host.xp
        if self.cu_seqlens is None:
            return host.arange(t.shape[self.format.index("s")], t)[:, None] + self.starts[None]
        token, count = host.arange(t.shape[0], t), self.cu_seqlens.shape[0] - 1
        if count == 0:
            return xp.zeros_like(token)
        ends = host.contiguous(self.cu_seqlens[1:])
        sequence = xp.searchsorted(ends, token, side="right")
        origins = self.cu_seqlens[:-1]
        if self.starts is not None:
            origins = origins - self.starts
        return xp.where(sequence < count, token - origins[xp.clip(sequence, 0, count - 1)], 0)

    def tables(self, host: Host, t: Array, freqs: Array) -> Arrays:
        """The cosines and sines for `t`. A position that `freqs` lacks gets NaN."""
        xp, dim = host.xp, freqs.shape[-1]
        if self.on_device:
            wanted = self.locate(host, t) if self.each is None else self.each
            found = xp.clip(wanted, 0, freqs.shape[0] - 1)
            angles = freqs.reshape(freqs.shape[0], dim)[found]
            angles = xp.where((found == wanted)[..., None], angles, xp.nan)
        else:
            angles = freqs[: t.shape[self.format.index("s")]]
            angles = angles[:, None] if angles.ndim == 2 else angles[:, :, 0]
        angles = host.astype(angles, "float32")
        if self.format == "bshd":
            angles = host.contiguous(xp.swapaxes(angles, 0, 1))
        return xp.cos(angles), xp.sin(angles)


def _count(host: Host, name: str, x: Array) -> int:
    shape, dtype = host.spec(x)
    if len(shape) != 1 or dtype not in ("int32", "int64"):
        raise ValueError(f"{name} must be a vector of int32 or int64; got {dtype} {shape}")
    return shape[0]


def _check_angles(host: Host, freqs: Array, size: int, sequences: int) -> None:
    shape, dtype = host.spec(freqs)
    if "float" not in dtype:
        raise TypeError(f"freqs must hold angles, as float32; got {dtype}")
    if len(shape) < 2 or shape[1:-1] not in ((), (1, 1), (sequences, 1)):
        raise ValueError(
            f"freqs must be angles of shape [positions, 1, 1, dim] or [positions, dim]; got {shape}"
        )
    if shape[-1] % 2 or shape[-1] > size:
        raise ValueError(
            f"freqs has {shape[-1]} channels; it needs an even number, and no more than "
            f"the {size} of a head"
        )
