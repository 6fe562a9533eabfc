"""What the kernels need to know of an architecture. Each vendor has a table of these."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple


class DeclinedError(Exception):
    """This way of running an op cannot serve these operands; the message says why."""


class RefusedError(DeclinedError):
    """The vendor's library was expected to serve these operands, and would not."""


class Tile(NamedTuple):
    """What one program works on, and with how many warps."""

    rows: int
    cols: int
    warps: int
    stages: int = 1
    registers: int | None = None
    """A cap for each thread, on NVIDIA, so that two programs fit a multiprocessor."""


@dataclass(frozen=True)
class Tiles:
    amax: Tile
    quantize: Tile
    quantize_large: Tile
    """For blocks that the first cannot hold."""
    quantize_heavy: Tile
    """For casts that need more registers: FP4, the Hadamard transform, stochastic rounding.
    It grows to hold a block."""
    dequantize: Tile
    matmul: Tile
    """128 deep, on FP8 matrix units."""
    matmul_fast: Tile
    """The same, where one accumulator is enough."""
    matmul_emulated: Tile
    """64 deep, in bfloat16."""
    matmul_skinny: Tile
    """For an input with no more rows than it has. Reading the weight takes all the time, so it is
    narrow, to keep every multiprocessor reading."""
    attention: Tile
    """Queries, at most 128, by 128 keys."""


@dataclass(frozen=True)
class Target:
    arch: str
    warp_size: int
    shared_memory: int
    """The most that one program can have, in bytes."""
    tiles: Tiles
    converts: tuple[str, ...] = ()
    """Formats to which Triton's cast from fp32 is one exact instruction. Others use integers."""

    @property
    def saturates(self) -> bool:
        """Whether that instruction also clamps, as PTX's `cvt.rn.satfinite` does."""
        return self.arch.startswith("sm")


def find_target(targets: Mapping[str, Target], arch: str) -> Target:
    if arch not in targets:
        raise DeclinedError(f"the kernels are built for {', '.join(targets)}, not {arch}")
    return targets[arch]
