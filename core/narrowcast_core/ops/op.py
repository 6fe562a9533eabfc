"""What every op states about itself."""

import abc
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from narrowcast_core.cast import Cast
from narrowcast_core.host import Array, Arrays, Host, Specs
from narrowcast_core.value import Value

Labels: TypeAlias = tuple[str, ...]
"""For each array, a letter for each axis; "." is an axis that stays whole."""


class Axes(NamedTuple):
    """Which axes of an op's arrays run together, and so can be split over devices together."""

    inputs: Labels
    outputs: Labels
    multiples: Mapping[str, int]
    """By letter, in order of priority: what a shard of its first operand must be a multiple of."""

    def within_first(self) -> "Axes":
        """Leaves whole any axis that the first operand lacks."""
        kept = {letter: n for letter, n in self.multiples.items() if letter in self.inputs[0]}
        return self._replace(multiples=kept)


class Op(Value, abc.ABC):
    """A computation on arrays. Its fields hold all that is static, apart from shapes."""

    @abc.abstractmethod
    def infer(self, specs: Specs) -> Specs:
        """Checks the operands and describes the results. Sizes may be symbolic."""

    @abc.abstractmethod
    def reference(self, host: Host, arrays: Arrays) -> Arrays:
        """The plain implementation, which is the specification. It changes no operand."""

    @abc.abstractmethod
    def axes(self, specs: Specs) -> Axes: ...

    def updates(self, specs: Specs) -> Mapping[int, int]:
        """Results that are the next value of an operand, and take its memory: result to operand."""
        return {}

    def run_shard(self, host: Host, shard: "Shard", arrays: Arrays) -> Arrays:
        """One device's part of the op, when the axes are split as `shard` says."""
        return host.run(self, *arrays)


class Shard(abc.ABC):
    """One device's place among those that share an op. Axes go by their letters."""

    @abc.abstractmethod
    def splits(self, letters: str) -> bool:
        """Whether any of these axes is split."""

    @abc.abstractmethod
    def index(self, letter: str) -> Array: ...

    def place(self, letter: str, size: int) -> tuple[Array, tuple[tuple[int, int], ...]]:
        """Where a shard of this size starts along that axis, and any of `noise.Gaps` in it."""
        return self.index(letter) * size, ()

    @abc.abstractmethod
    def max(self, x: Array, letters: str) -> Array: ...

    @abc.abstractmethod
    def sum(self, x: Array, letters: str) -> Array: ...


def block_labels(block: tuple[int, int], letters: str) -> str:
    return "".join(letter if side else "." for letter, side in zip(letters, block, strict=True))


def stored_labels(cast: Cast | None, letters: str) -> Labels:
    """The labels of the codes, scales and tensor scale of a matrix whose axes are `letters`."""
    if cast is None:
        return "", "", ""
    scale = block_labels(cast.block, letters)
    return letters, scale[::-1] if cast.scales_transposed else scale, "."


def check_stored(name: str, cast: Cast, specs: Specs) -> tuple[int, int]:
    """The rows and padded columns of a quantized matrix, whose parts must fit `cast`."""
    codes = specs[0]
    if codes is None or len(codes.shape) != 2 or specs != cast.stored(*cast.extent(codes)):
        raise ValueError(f"{name} is stored as {specs}, which {cast} does not produce")
    return cast.extent(codes)
