"""What a training step launches, moves and holds on Hopper, counted from its programs.

Nothing runs. The last two columns are calculated from rates that an H100 sustains.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from narrowcast_backends.cuda.gemm import Gemm, Scale
from narrowcast_backends.dispatch import Device, Dispatcher
from narrowcast_backends.memory import plan_memory
from narrowcast_backends.program import Program
from narrowcast_backends.recording import record
from narrowcast_core.host import Arrays, Host, Spec, Specs
from narrowcast_core.layers.fused import W2, Form, Fused, W
from narrowcast_core.numerics.activations import from_name
from narrowcast_core.numerics.norms import Norm
from narrowcast_core.recipes import RECIPES

BF16, MIB = "bfloat16", 2**20
BYTES_A_SECOND = 2.8e12
FLOPS = {Scale.TENSOR: 1310e12, Scale.BLK128X128: 1150e12, Scale.VEC128: 925e12}
"""cuBLASLt's, by the scales of a product's right operand."""


class Layer(NamedTuple):
    name: str
    form: Form
    shapes: tuple[tuple[int, ...] | None, ...]
    """Of its operands."""
    bf16_ms: float
    """Forward and backward of the stock layer, in eager PyTorch 2.11 on an H100."""


def linear(rows: int, inputs: int, outputs: int, bf16_ms: float) -> Layer:
    name, shapes = f"linear {rows} x {inputs} x {outputs}", ((rows, inputs), (outputs, inputs))
    return Layer(name, Form(), (*shapes, *[None] * 5), bf16_ms)


def mlp(rows: int, hidden: int, inner: int, bf16_ms: float) -> Layer:
    shapes = (rows, hidden), (2 * inner, hidden), None, (hidden, inner), None, (hidden,), None
    form = Form(Norm(False, 1e-5), from_name("swiglu"))
    return Layer(f"MLP {rows} x {hidden} x {inner}", form, shapes, bf16_ms)


LAYERS = (
    linear(16384, 4096, 14336, 8.19),
    linear(4096, 4096, 4096, 0.596),
    mlp(16384, 4096, 14336, 27.2),
)


class Counts(NamedTuple):
    launches: int
    moved: float
    """MiB that kernels other than the products read and write, each array once a launch."""
    held: float
    peak: float
    milliseconds: float


def passes(layer: Layer, recipe: str) -> tuple[Program, Program]:
    dispatcher, device = Dispatcher("cuda", "sm90"), Device()
    plan = dispatcher.capabilities(device).resolve(RECIPES[recipe])
    fused = Fused(plan, BF16, layer.form, tuple(BF16 if s else None for s in layer.shapes))
    features = tuple(shape[1] for i in (W, W2) if (shape := layer.shapes[i]))

    def forward(host: Host, state: Any, *operands: Any) -> Arrays:
        y, saved, _ = fused.forward(host, operands, state, None)
        return y, *saved

    def backward(host: Host, state: Any, g: Any, *saved: Any) -> Arrays:
        return fused.backward(host, g, saved, features, state, None)[0]

    def program(function: Callable[..., Arrays], specs: Specs) -> Program:
        recording = record(function, (Spec((6, 3), "float32"), *specs), dispatcher, device)
        assert recording
        return recording.executable.program

    first = program(forward, tuple(Spec(s, BF16) if s else None for s in layer.shapes))
    specs = *first.operands, *first.fresh
    return first, program(backward, tuple(None if i is None else specs[i] for i in first.results))


def count(programs: Sequence[Program]) -> Counts:
    moved = now = peak = seconds = 0.0
    held = []
    for program in programs:
        memory = plan_memory(program, lambda dtype: np.dtype(dtype).itemsize)
        sizes = [
            math.prod(spec.shape) * np.dtype(spec.dtype).itemsize if spec else 0
            for spec in (*program.operands, *program.fresh)
        ]
        for step, born, dead in zip(program.steps, memory.born, memory.dead, strict=True):
            now += sum(sizes[i] for i in born)
            now, peak = now - sum(sizes[i] for i in dead), max(peak, now + memory.scratch)
            if isinstance(step, Gemm):
                p = step.problem
                seconds += 2 * p.m * p.n * p.k / FLOPS[p.rhs_scale]
            else:
                moved += sum(sizes[i] for i in set(step.buffers))
        held.append(now)
    launches, seconds = sum(len(p.steps) for p in programs), seconds + moved / BYTES_A_SECOND
    return Counts(launches, moved / MIB, held[0] / MIB, peak / MIB, seconds * 1e3)


def table() -> str:
    head = (
        "workload",
        "recipe",
        "launches",
        "MiB moved",
        "MiB held",
        "MiB at peak",
        "ms",
        "speed-up",
    )
    lines = [head, ("---",) * len(head)]
    for layer, recipe in itertools.product(LAYERS, ("delayed", "current", "block")):
        *whole, ms = count(passes(layer, recipe))
        figures = *(f"{each:.0f}" for each in whole), f"{ms:.2f}", f"{layer.bf16_ms / ms:.2f}"
        lines.append((layer.name * (recipe == "delayed"), recipe, *figures))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


if __name__ == "__main__":
    print(table())
