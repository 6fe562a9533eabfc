"""One launch of a user's own Triton kernel, as an op. Its plain form is Triton's interpreter."""

import functools
import math
from dataclasses import dataclass, field
from typing import Any, cast

from narrowcast_backends.program import Program, Width
from narrowcast_backends.runtime import Executable, Launcher
from narrowcast_backends.target import Target, Tile, Tiles
from narrowcast_core.capabilities import CPU
from narrowcast_core.host import Arrays, Host, Spec, Specs
from narrowcast_core.ops.op import Axes, Op


@dataclass(frozen=True, eq=False)
class UserKernel(Op):
    """The arrays named in `inputs` -> those in `outputs`. No axis can be split over devices.

    Args:
        source: a digest of the kernel's code, and of what that calls.
        sizes, constants: the kernel's other arguments, at run time and at compile time.
    """

    function: Any = field(repr=False)
    source: str
    programs: int
    tile: Tile
    inputs: tuple[str, ...]
    outputs: tuple[tuple[str, Spec], ...]
    sizes: tuple[tuple[str, int], ...]
    constants: tuple[tuple[str, Any], ...]

    @property
    def idle(self) -> bool:
        """Whether there is nothing to launch."""
        return not any(math.prod(spec.shape) for _, spec in self.outputs) or not self.programs

    def infer(self, specs: Specs) -> Specs:
        for name, spec in (
            () if self.idle else (*zip(self.inputs, specs, strict=True), *self.outputs)
        ):
            if spec and 0 in spec.shape:
                raise ValueError(
                    f"{name} is empty, and so has no address; pass None, or launch "
                    "0 programs, which gives zeros"
                )
        return tuple(spec for _, spec in self.outputs)

    def reference(self, host: Host, arrays: Arrays) -> Arrays:
        if self.idle:
            zeros = (
                (host.constant(0, dtype, arrays[0]), shape) for _, (shape, dtype) in self.outputs
            )
            return tuple(host.xp.broadcast_to(*each) for each in zeros)
        return cast(Launcher, host).launch(
            _interpreted(self, tuple(map(host.spec, arrays))), arrays
        )

    def axes(self, specs: Specs) -> Axes:
        inputs, outputs = (
            tuple("." * len(spec.shape) for spec in side if spec)
            for side in (specs, self.infer(specs))
        )
        return Axes(inputs, outputs, {})


def lower(op: UserKernel, specs: Specs, target: Target) -> Program:
    program, constants = Program(specs, origin=op.source), dict(op.constants)
    results = {name: program.allocate(spec) for name, spec in op.outputs}
    arguments = dict(zip(op.inputs, program.inputs(), strict=True)) | results | constants
    arguments |= {name: Width(size) for name, size in op.sizes}
    program.launch_with(op.function, op.programs, op.tile, arguments, constants.__contains__)
    return program.returning(*results.values())


@functools.lru_cache(maxsize=256)
def _interpreted(op: UserKernel, specs: Specs) -> Executable:
    from narrowcast_backends.interpreter import Interpreter  # It imports Triton.

    # The kernel brings its own tile, so it reads nothing of a target.
    target = Target(CPU, 32, 0, cast(Tiles, None))
    return Executable(lower(op, specs, target), Interpreter(target), 0)
