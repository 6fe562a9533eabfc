"""Work for a GPU, as data: it can be compiled, checked and counted on a machine without one."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from narrowcast_backends.target import DeclinedError, Tile
from narrowcast_core.host import Spec, Specs

_POINTEES = {
    "float32": "fp32",
    "bfloat16": "bf16",
    "float16": "fp16",
    "int32": "i32",
    "int64": "i64",
}
MAX_SIZE = 2**31 - 2**16
"""Sizes are int32 in kernels, with room for a tile's overhang. Offsets are int64."""


class Buffer(NamedTuple):
    """An array of a Program, by its position. It is contiguous and 16-byte aligned."""

    position: int
    spec: Spec


class Width(int):
    """A size whose divisibility by 16 is worth a kernel of its own: without it, access is scalar.

    A count of rows is never one, so that a new batch size rarely compiles anything.
    """


@dataclass(frozen=True)
class Kernel:
    """All that a compiled kernel depends on, apart from the target."""

    function: Any
    types: tuple[tuple[str, str], ...]
    """Run-time arguments, in order, with Triton's name for their type."""
    aligned: tuple[str, ...]
    constants: tuple[tuple[str, Any], ...]
    warps: int
    stages: int
    registers: int | None


class Step(Protocol):
    @property
    def buffers(self) -> tuple[int, ...]:
        """The positions of the buffers whose addresses it takes, in order."""


@dataclass(frozen=True)
class Launch:
    """A kernel's run-time arguments are the addresses of `buffers`, then `sizes`."""

    kernel: Kernel
    programs: int
    buffers: tuple[int, ...]
    sizes: tuple[int, ...]


@dataclass
class Program:
    """Steps over a list of buffers: the operands, then those in `fresh`."""

    operands: Specs
    fresh: list[Spec] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    results: tuple[int | None, ...] = ()
    """Positions. An operand's means that it was updated in place."""
    table: int | None = None
    """The position of a buffer that the host must fill with the operands' addresses."""
    records: list[int] = field(default_factory=list)
    """What follows the addresses in that table."""
    origin: str = ""
    """Sets it apart from a program whose kernels have the same names, and other code."""

    def inputs(self) -> list[Buffer | None]:
        return [spec and Buffer(i, spec) for i, spec in enumerate(self.operands)]

    def allocate(self, spec: Spec) -> Buffer:
        self.fresh.append(spec)
        return Buffer(len(self.operands) + len(self.fresh) - 1, spec)

    def launch(self, function: Any, programs: int, tile: Tile, **arguments: Any) -> None:
        """Arguments are buffers, then sizes. Those in upper case, and None, are constants."""
        self.launch_with(function, programs, tile, arguments, str.isupper)

    def launch_with(
        self,
        function: Any,
        programs: int,
        tile: Tile,
        arguments: dict[str, Any],
        is_constant: Callable[[str], bool],
    ) -> None:
        given = [(name, arguments.pop(name)) for name in function.arg_names]
        if arguments:
            raise TypeError(f"{function} has no argument {', '.join(arguments)}")
        buffers = {name: value for name, value in given if isinstance(value, Buffer)}
        constants = tuple(
            (name, value) for name, value in given if is_constant(name) or value is None
        )
        sizes = {name: value for name, value in given if name not in buffers | dict(constants)}
        if max(programs, *sizes.values(), 0) > MAX_SIZE:
            raise DeclinedError(f"an axis is longer than {MAX_SIZE} elements")
        types = [(name, "*" + _POINTEES.get(b.spec.dtype, "u8")) for name, b in buffers.items()]
        types += [(name, "i32") for name in sizes]
        wide = [name for name, size in sizes.items() if isinstance(size, Width) and size % 16 == 0]
        options = tile.warps, tile.stages, tile.registers
        kernel = Kernel(function, tuple(types), (*buffers, *wide), constants, *options)
        positions = tuple(buffer.position for buffer in buffers.values())
        self.steps.append(Launch(kernel, programs, positions, tuple(map(int, sizes.values()))))

    def returning(self, *results: Buffer | None) -> Program:
        positions = tuple(None if buffer is None else buffer.position for buffer in results)
        return dataclasses.replace(self, results=positions)
