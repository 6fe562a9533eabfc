"""The native and the emulated products of MXFP8, MXFP4 and NVFP4, on chips that are not here."""

import ast
import functools
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import oracle
from narrowcast_backends import dispatch, first_use
from narrowcast_backends.cuda import gemm
from narrowcast_backends.cuda.gemm import Gemm, Scale
from narrowcast_backends.recording import record
from narrowcast_core.arranged import Swizzled, arranged
from narrowcast_core.capabilities import Capabilities
from narrowcast_core.host import Spec
from narrowcast_core.layers.fused import Form, Fused
from narrowcast_core.ops.quantize import Quantize
from support import STEADY, normal

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="it interprets other chips")
CPU = dispatch.Device()


@functools.cache
def chip(arch):
    return dispatch.Dispatcher(dispatch.vendor_of(arch), arch)


@pytest.mark.parametrize(
    ("arch", "name", "rows"),
    [
        *(("sm100", name, 160) for name in ("mxfp8", "nvfp4", "block", "current")),
        ("sm100", "mxfp8", 77),
        ("gfx950", "mxfp4", 77),
        ("sm90", "nvfp4", 80),
    ],
)
def test_a_layer_is_the_product_of_the_oracles_operands(arch, name, rows):
    from narrowcast.cli.check import with_torch

    shapes = (rows, 160), (64, 160), (64,), (rows, 64)
    x, w, bias, g = ((normal(*shape) * 256).round() / 256 for shape in shapes)
    with dispatch.using(chip(arch)):
        got = with_torch.train(STEADY[name], *map(torch.tensor, (x, w, bias, g)))
    y, dx, dw = oracle.linear(STEADY[name].plan(), x, w, g)
    for result, want in zip(got, (y + bias, dx, dw, g.sum(0)), strict=True):
        assert oracle.error(result.detach().numpy(), want) < 1e-6


def test_jax_and_grouped_layers_are_native_too():
    import narrowcast.torch as te
    from narrowcast.cli.check import with_jax
    from torch_support import error, quantized, randn

    layer, x, results = te.GroupedLinear(2, 64, 32), randn(40, 64), []
    operands = [
        with_jax.array(normal(*s), "float32") for s in ((32, 64), (16, 64), (16,), (32, 16))
    ]
    for dispatcher in chip("sm120"), dispatch.Dispatcher("reference", None):
        with dispatch.using(dispatcher):
            with quantized("mxfp8"):
                y = layer(x, [33, 7])
            ours = y, *torch.autograd.grad(y, layer.weight0, y)
            theirs = with_jax.train(STEADY["mxfp8"], *operands)
        results.append([*ours, *(torch.tensor(np.array(each)) for each in theirs)])
    assert max(map(error, *results)) < 1e-6


def to_blocked(scales):
    """PyTorch's own. Importing its module would change global flags."""
    source = Path(torch.__file__).parent / "testing" / "_internal" / "common_quantized.py"
    found = ast.parse(source.read_text())
    found.body = [x for x in found.body if getattr(x, "name", "") in ("ceil_div", "to_blocked")]
    exec(compile(found, source, "exec"), names := {"torch": torch})
    return names["to_blocked"](scales)


@pytest.mark.parametrize("name", ["mxfp8", "nvfp4"])
def test_the_quantizer_writes_pytorchs_swizzle(name):
    from narrowcast.torch._host import HOST

    cast, x = STEADY[name].plan().fprop.lhs, torch.tensor(normal(130, 200))
    x[0, :16] = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6] * 2)  # FP4's ties.
    x[0, 8:16] *= -1
    x[1, :2] = torch.tensor([-0.0, torch.nan])
    swizzled = arranged(Swizzled, cast)
    want = Quantize(cast, cast).reference(HOST, (x, None, None, None, None))
    for dispatcher in chip("sm100"), dispatch.Dispatcher("reference", None):
        with dispatch.using(dispatcher):
            got = HOST.run(Quantize(swizzled, swizzled), x, None, None, None, None)
        for i in 0, 3:
            assert torch.equal(got[i].view(torch.uint8), want[i].view(torch.uint8))
            assert torch.equal(got[i + 1].flatten(), to_blocked(want[i + 1].contiguous()))


def steps(arch, name, rows=16384, turned=False, dtype="bfloat16"):
    dispatcher, here = chip(arch), chip(arch).capabilities(CPU)
    plan = here._swizzled(here.resolve(STEADY[name], emulate=True))
    layer = Fused(plan, dtype, Form(turned=turned), (dtype,) * 2 + (None,) * 5)

    def step(host, x, w, bias, g):
        y, saved, _ = layer.forward(host, (x, w, bias, *[None] * 4), None, None)
        return y, *layer.backward(host, g, saved, (4096,), None, None)[0]

    shapes = (rows, 4096), (4096, 4096), (4096,), (rows, 4096)
    specs = tuple(Spec(shape, dtype) for shape in shapes)
    return record(step, specs, dispatcher, CPU).executable.program


def names(program):
    kernels = (getattr(step, "kernel", None) for step in program.steps)
    return [k.function.__name__.removesuffix("_kernel") if k else "blas" for k in kernels]


@pytest.mark.parametrize(
    ("arch", "name", "quantize", "product"),
    [
        ("sm100", "mxfp8", [], ["blas"]),
        ("sm100", "nvfp4", ["amax"], ["swizzle", "blas"]),
        ("sm120", "block", [], ["swizzle", "blas"]),
        ("sm100", "mxfp4", [], ["matmul"]),
        ("sm90", "mxfp4", [], ["dequantize", "dequantize", "blas"]),
        ("sm90", "nvfp4", ["amax"], ["swizzle", "dequantize", "dequantize", "blas"]),
    ],
)
def test_the_launches_of_a_step(arch, name, quantize, product):
    quantize = [*quantize, "quantize"]
    assert names(steps(arch, name)) == 2 * quantize + product + quantize + 2 * product


def test_nvfp4_in_float16_goes_to_triton():
    assert names(steps("sm100", "nvfp4", dtype="float16")).count("matmul") == 3


def test_a_chip_that_takes_any_layout_gets_one_copy():
    sizes = [
        sum(
            np.prod(s.shape)
            for s in steps("sm100", "current", turned=turned).fresh
            if "float8" in s.dtype
        )
        for turned in (False, True)
    ]
    assert sizes == [2 * (elements := 9 * 4096**2), elements]


@pytest.mark.parametrize("rows", [16384, 96, 1001])
@pytest.mark.parametrize("name", ["mxfp8", "nvfp4", "block"])
def test_each_call_keeps_to_cublas_documented_constraints(name, rows):
    """Its manual's "1D Block Scaling Factors Layout" and "Tensor Core Usage", and cublasLt.h."""
    program = steps("sm100", name, rows)
    specs, calls = (
        [*program.operands, *program.fresh],
        [s for s in program.steps if type(s) is Gemm],
    )
    # 1001 rows pad to 1008 in FP8, which is no whole number of blocks, and to 1024 in FP4.
    assert len(calls) == 3 - (rows == 1001 and name != "nvfp4")
    mode, element, run = (Scale(1), "e2m1", 16) if name == "nvfp4" else (Scale(2), "e4m3", 32)
    for call in calls:
        p, (lhs, lhs_scale, rhs, rhs_scale, _, out, _, factors) = (
            call.problem,
            [specs[i] for i in call.buffers],
        )
        assert (p.lhs_scale, p.rhs_scale, p.lhs, p.rhs) == (mode, mode, element, element)
        assert (p.turned, p.fast_accumulate, p.k % 32, p.n % 16) == ((False, False), False, 0, 0)
        for codes, scale, count in (lhs, lhs_scale, p.m), (rhs, rhs_scale, p.n):
            assert codes.shape == (count, p.k * run // 32)
            assert scale == Spec((-(-count // 128) * 128, -(-p.k // (4 * run)) * 4), "uint8")
        assert out == Spec((p.m, p.n), "bfloat16")
        assert p.factors == (name == "nvfp4") == (factors.dtype == "float32")


def test_a_first_use_that_gives_wrong_numbers_raises(monkeypatch):
    from torch_support import linear, randn, step

    monkeypatch.setattr(gemm, "unswizzle", lambda scale: scale)  # As if the manual were misread.
    with dispatch.using(dispatch.Dispatcher("cuda", "sm103")):
        for _ in range(2):
            with pytest.raises(first_use.MismatchError, match=r"on sm103 \(triton 3.*Matmul has a"):
                step(linear(), "mxfp8", randn(8, 24))


def test_the_first_use_also_tries_what_the_blas_leaves_to_triton(monkeypatch):
    from narrowcast_backends import interpreter
    from torch_support import linear, quantized, randn

    scaled = interpreter._scaled
    monkeypatch.setattr(interpreter, "_scaled", lambda *given: 2 * scaled(*given))
    with dispatch.using(dispatch.Dispatcher("cuda", "sm103")), quantized("mxfp8"):  # noqa: SIM117
        with torch.no_grad(), pytest.raises(first_use.MismatchError, match="error of 3, over"):
            linear()(randn(8, 24))


@pytest.mark.parametrize("version", ["3.6.0", "3.9.0"])
def test_sm121_needs_a_newer_triton_for_the_scaled_dot(monkeypatch, version):
    """Triton 3.6 decodes the MX formats there, and cannot compile NVFP4."""
    from narrowcast_backends.kernels import matmul

    monkeypatch.setattr(matmul.triton, "__version__", version)
    found = {"triton": dispatch.parse_version(version), "cuda": (13, 0)}
    for arch, new in ("sm120", True), ("sm121", version == "3.9.0"):
        assert matmul.is_native(STEADY["nvfp4"].plan().fprop, arch) == new
        here = Capabilities(arch, found)
        assert [here.supports(STEADY[name]).native for name in ("nvfp4", "mxfp4")] == [True, new]


def on_blackwell_and_off(run, backend="reference"):
    for dispatcher in dispatch.Dispatcher(backend, "sm100"), dispatch.Dispatcher("reference", None):
        torch.manual_seed(0)
        with dispatch.using(dispatcher):
            found = run()
        yield found


@pytest.mark.parametrize("name", ["mxfp8", "nvfp4", "current"])
@pytest.mark.parametrize("dx", [True, False])
def test_an_inspection_does_not_depend_on_the_layout(name, dx):
    import narrowcast.torch as te
    from inspection_support import by_label
    from torch_support import linear, quantized, randn

    def run():
        with te.Inspector(layer := linear(64, 48)) as inspector:
            with quantized(name):
                y = layer(randn(32, 64, grad=dx))
            y.backward(randn(32, 48))
        rows = by_label(inspector.report).items()
        return {(*key, row.format): row.error or 0 for key, row in rows}

    got, want = on_blackwell_and_off(run)
    assert got == pytest.approx(want, rel=1e-5)


def test_a_backward_pass_may_want_only_the_second_weights_gradient():
    import narrowcast.torch as te
    from torch_support import quantized, randn

    def run():
        a, b = (te.ops.BasicLinear(32, 32, accumulate_into_main_grad=True) for _ in range(2))
        a.weight.main_grad, b.weight.main_grad = torch.zeros(2, 32, 32)
        with quantized("current"):
            y = te.ops.Sequential(a, te.ops.GELU(), b)(randn(32, 32))
        y.backward(randn(32, 32), inputs=[b.weight])
        return b.weight.main_grad

    torch.testing.assert_close(*on_blackwell_and_off(run))


def test_an_emulated_product_is_given_nothing_turned():
    from narrowcast_core.plan import Plan, Product
    from torch_support import linear, randn, step

    mixed = Product(*(STEADY[name].plan().fprop.lhs for name in ("current", "mxfp4")))
    plan = Plan(None, None, mixed)
    run = functools.partial(on_blackwell_and_off, backend="cuda")
    torch.testing.assert_close(*run(lambda: step(linear(32, 16), plan, randn(48, 32))))


def test_loaded_scales_that_are_no_powers_of_two_are_not_taken_for_exponents():
    import narrowcast.torch as te
    from torch_support import error, linear, quantized, randn

    def stored(recipe):
        with te.quantized_model_init(recipe=recipe):
            return linear(160, 64)

    with torch.no_grad():
        layer = stored(STEADY["block"])
        layer.load_state_dict(stored(replace(STEADY["block"], use_f32_scales=True)).state_dict())
        with quantized("block"):
            want = layer(x := randn(96, 160))
        with dispatch.using(chip("sm100")), quantized("block"):
            assert error(layer(x), want) < 1e-6
