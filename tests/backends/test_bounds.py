"""That `bounds.py` catches faulty kernels. `tests/anyframework` runs ours under it."""

import dataclasses

import numpy as np
import pytest
import triton
import triton.language as tl

from bounds import OverrunError, within_bounds  # noqa: F401
from narrowcast_backends import dispatch
from narrowcast_backends.cuda.targets import TARGETS
from narrowcast_backends.interpreter import Interpreter
from narrowcast_backends.program import Program
from narrowcast_backends.runtime import Executable
from narrowcast_backends.target import Tile
from narrowcast_core.host import Spec
from narrowcast_core.ops.matmul import Matmul
from narrowcast_core.recipes import RECIPES


@triton.jit
def copy_kernel(x, y, table, size, FAULT: tl.constexpr):
    i = tl.arange(0, 8)
    inside = i < size
    if FAULT == "table":
        x = tl.load(table).to(tl.pointer_type(tl.int32)) + 1
    elif FAULT == "neighbour":
        x += 16
    elif FAULT == "before":
        x -= 1
    values = tl.load(x + i) if FAULT == "load" else tl.load(x + i, inside)
    tl.atomic_max(y + i, values, i <= size if FAULT == "atomic" else inside)
    tl.store(y + i, values, i <= size if FAULT == "store" else inside)


def copy(fault):
    """Both arrays lie in a larger one, so that no fault does harm."""
    memory, program = np.arange(64, dtype=np.int32), Program((Spec((5,), "int32"),) * 2)
    (x, y), table = program.inputs(), program.allocate(Spec((2,), "int64"))
    program.table = table.position
    program.launch(copy_kernel, 1, Tile(1, 8, 1), x=x, y=y, table=table, size=5, FAULT=fault)
    addresses = np.int64([memory[16:].ctypes.data, memory[32:].ctypes.data])
    executable = Executable(program, Interpreter(TARGETS["sm90"]), 0)
    executable.run(0, 0, [*addresses.tolist(), addresses.ctypes.data])
    return memory[32:38].tolist()


def test_a_sound_kernel_runs():
    assert copy("none") == [16, 17, 18, 19, 20, 37]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("load", "copy_kernel reads bytes 0 to 32 of x, which has 20"),
        ("before", "reads bytes -4 to 16 of x"),
        ("neighbour", "reads bytes 64 to 84 of x"),
        ("table", "reads bytes 4 to 24 of operand 0"),
        ("store", "writes bytes 0 to 24 of y"),
        ("atomic", "updates bytes 0 to 24 of y"),
    ],
)
def test_a_faulty_kernel_is_caught(fault, message):
    with pytest.raises(triton.runtime.errors.InterpreterError, match=message):
        copy(fault)


def test_a_product_that_is_larger_than_its_result_is_caught():
    product = RECIPES["current"].plan().fprop
    specs = *product.lhs.stored(16, 16), *product.rhs.stored(16, 16), None, None
    sound = dispatch.Dispatcher("cuda", "sm90").route(
        Matmul(product, "float32"), specs, dispatch.Device()
    )
    program = dataclasses.replace(sound.program, fresh=[Spec((15, 16), "float32")])
    arrays = np.zeros((len(specs) + 1, 4096), np.uint8)
    with pytest.raises(OverrunError, match=r"Gemm uses bytes 0 to 1024 of .*, which has 960"):
        Executable(program, sound.runtime, 0).run(0, 0, [row.ctypes.data for row in arrays])
