"""What a training step launches and moves, counted from its programs."""

import ctypes
import math
import mmap

import numpy as np
import pytest

import narrowcast as nc
from narrowcast_backends import dispatch
from narrowcast_backends.backend import lower
from narrowcast_backends.program import Launch
from narrowcast_backends.recording import record
from narrowcast_core.host import Spec
from narrowcast_core.layers.fused import Form, Fused
from narrowcast_core.layers.operands import Held
from narrowcast_core.layout import Layout
from narrowcast_core.numerics.delayed import History
from narrowcast_core.ops.matmul import Matmul
from narrowcast_core.ops.quantize import Quantize
from narrowcast_core.ops.update_scales import UpdateScales
from support import RECIPES

CPU, STATE = dispatch.Device(), Spec((3, 1026), "float32")


def step_program(name, rows, inputs=4096, outputs=14336):
    dispatcher = dispatch.Dispatcher("cuda", "sm90")
    plan = dispatcher.capabilities(CPU).resolve(RECIPES[name])
    layer = Fused(plan, "bfloat16", Form(), ("bfloat16", "bfloat16", *[None] * 5))

    def step(host, x, w, bias, g, state):
        y, saved, state = layer.forward(host, (x, w, bias, *[None] * 4), state, None)
        return y, *layer.backward(host, g, saved, (inputs,), state, None)[0]

    shapes = (rows, inputs), (outputs, inputs), (outputs,), (rows, outputs)
    specs = *(Spec(shape, "bfloat16") for shape in shapes), STATE
    return record(step, specs, dispatcher, CPU).executable.program


def names(program):
    return [
        s.kernel.function.__name__.removesuffix("_kernel") if isinstance(s, Launch) else "blas"
        for s in program.steps
    ]


@pytest.mark.parametrize(
    ("name", "quantize"),
    [("delayed", []), ("current", ["amax"]), ("row", ["zero", "amax"]), ("block", [])],
)
def test_launches_and_memory_of_a_step_on_hopper(name, quantize):
    program, quantize = step_program(name, 16384), [*quantize, "quantize"]
    assert names(program) == [*quantize, *quantize, "blas", *quantize, "blas", "blas"]
    elements = 16384 * 4096 + 14336 * 4096 + 16384 * 14336
    assert sum(math.prod(s.shape) for s in program.fresh if "float8" in s.dtype) == 2 * elements
    assert sum(math.prod(s.shape) for s in program.fresh if s.dtype == "float32") < elements / 60


@pytest.mark.parametrize("name", ["delayed", "current", "row"])
@pytest.mark.parametrize("counts", [(1, 7, 16, 64), (65, 128, 1001, 70000)])
def test_kernels_depend_only_on_whether_the_rows_are_few(name, counts):
    programs = [step_program(name, rows, 1000, 1001) for rows in counts]
    kernels = [
        [step.kernel for step in program.steps if isinstance(step, Launch)] for program in programs
    ]
    assert "matmul" in names(programs[0])
    assert kernels == kernels[:1] * 4


@pytest.mark.parametrize(
    ("name", "quantize"),
    [("delayed", []), ("current", ["amax"]), ("row", ["zero", "amax"]), ("block", [])],
)
def test_a_stored_weight_goes_straight_to_the_product(name, quantize):
    dispatcher, bf16 = dispatch.Dispatcher("cuda", "sm90"), "bfloat16"
    plan = dispatcher.capabilities(CPU).resolve(RECIPES[name])
    layout = Layout.of_weight(plan, training=True)
    form = Form(held=(None, Held(layout.first, layout.second, 4096), None))
    layer = Fused(plan, bf16, form, (bf16, bf16, *[None] * 5))

    def step(host, x, g, state, *codes):
        y, saved, state = layer.forward(host, (x, *[None] * 6), state, None, codes)
        return y, *layer.backward(host, g, saved, (4096,), state, None)[0]

    specs = Spec((16, 4096), bf16), Spec((16, 14336), bf16), STATE, *layout.stored(14336, 4096)
    program, quantize = (
        record(step, specs, dispatcher, CPU).executable.program,
        [*quantize, "quantize"],
    )
    turn = [] if layout.second else ["transpose"]
    assert names(program) == [*quantize, "blas", *quantize, *turn, "blas", "blas"]


def test_a_width_whose_scales_need_padding_is_still_one_program():
    assert names(step_program("block", 128, 768, 512)).count("pad") == 1


def test_the_interpreter_multiplies_under_each_supported_triton():
    cast, product = nc.Cast("e4m3"), nc.recipe.Float8CurrentScaling().plan().fprop
    specs = *cast.stored(3, 16), *cast.stored(5, 16), None, None
    executable = dispatch.Dispatcher("cuda", "sm90").route(Matmul(product, "float32"), specs, CPU)
    ones, half, out = np.full((5, 16), 0x38, np.uint8), np.float32([0.5]), np.zeros((3, 5), "f")
    side = ones.ctypes.data, half.ctypes.data, 0
    executable.run(0, 0, [*side, *side, 0, 0, out.ctypes.data])
    np.testing.assert_array_equal(out, np.full((3, 5), 4))


@pytest.mark.parametrize("format", ["e4m3", "e5m2", "e4m3fnuz", "e2m1"])
def test_a_power_of_two_scale_is_what_dividing_would_give(format):
    """For every exponent of amax, with the mantissas at which the quotient's own changes."""
    cast = nc.Cast(format, (1, 0), "pow2")
    top = np.float32(cast.element.max)
    edge = int(top.view(np.int32)) & 0x7FFFFF
    mantissas = np.int32([0, 1, edge - 1, edge, edge + 1, 0x7FFFFF])
    amax = (np.arange(255, dtype=np.int32)[:, None] << 23 | mantissas).view("f").reshape(-1, 1)
    specs = Spec(amax.shape, "float32"), *[None] * 4
    executable = dispatch.Dispatcher("cuda", "sm90").route(Quantize(cast, None), specs, CPU)
    arrays = [amax, *[amax] * 4, *(np.zeros(*spec) for spec in executable.program.fresh)]
    executable.run(0, 0, [each.ctypes.data for each in arrays])
    with np.errstate(all="ignore"):
        quotient = np.where(amax > 0, np.minimum(top / amax, np.finfo("f").max), np.float32(1))
    want = np.ldexp(np.float32(1), 1 - np.frexp(quotient)[1])
    np.testing.assert_array_equal(arrays[executable.program.results[1]], want)


def test_all_layers_update_in_one_launch():
    target = dispatch.Dispatcher("rocm", "gfx942").backend.runtime.target(0)
    assert names(lower(UpdateScales(History(), (240.0, 240.0, 0.0)), (STATE,) * 500, target)) == [
        "update_scales"
    ]


def test_offsets_past_two_to_the_32(monkeypatch):
    """Only the last tile of a 2^32-element tensor is run, in memory that is never touched."""
    import triton.runtime.interpreter

    rows, cols, cast = 2**16 + 64, 2**16, nc.Cast("e4m3", scale="delayed")
    specs = Spec((rows, cols), "float16"), Spec((1, 3), "float32"), None, None, None
    executable = dispatch.Dispatcher("cuda", "sm90").route(Quantize(cast, cast), specs, CPU)
    (step,) = executable.program.steps
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000  # MAP_NORESERVE
    x, codes, codes_t = (
        np.frombuffer(mmap.mmap(-1, rows * cols * np.dtype(kind).itemsize, flags), kind)
        for kind in (np.float16, np.uint8, np.uint8)
    )
    x[-1], state, scale = 1.5, np.float32([2, 0, 0]), np.zeros(1, np.float32)
    builder = triton.runtime.interpreter.InterpreterBuilder
    monkeypatch.setattr(
        builder,
        "set_grid_idx",
        lambda self, *_: setattr(self, "grid_idx", (step.programs - 1, 0, 0)),
    )
    addresses = [a.ctypes.data_as(ctypes.c_void_p).value for a in (x, state, codes, scale, codes_t)]
    one = Launch(step.kernel, 1, step.buffers, step.sizes)
    executable.runtime.bind(one, 0)(0, *addresses)
    assert (codes[-1], codes_t[-1], state[2]) == (0x44, 0x44, 1.5)
