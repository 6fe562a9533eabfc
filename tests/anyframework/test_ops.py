"""The cases of `narrowcast check`, and the layer against the oracle, on this run's backend."""

import pytest

import narrowcast as nc
import oracle
from narrowcast.cli.check import INTERPRETED_SHAPES, fault_of
from narrowcast.cli.check.cases import Suite
from narrowcast.recipe import (
    Float8BlockScaling,
    Float8CurrentScaling,
    Format,
    MXFP4BlockScaling,
    MXFP8BlockScaling,
    NVFP4BlockScaling,
    Plan,
    Product,
)
from narrowcast_backends import dispatch
from support import STATELESS, STEADY, normal, plan_here

pytestmark = pytest.mark.backend

_FP8, _FP4 = nc.Cast("e4m3", (1, 64)), nc.Cast("e2m1", (1, 32), "mx_floor")
RECIPES = {name: STEADY[name] for name in STATELESS} | {
    "current-pow2-e4m3": Float8CurrentScaling(True, Format.E4M3),
    "block-hybrid-2d-grad": Float8BlockScaling(True, Format.HYBRID, 1, 1, 2),
    "mxfp8-2d-floor": MXFP8BlockScaling(enable_2d_quantization=True, scale_rule="floor"),
    "mxfp4-hadamard": MXFP4BlockScaling(use_hadamard=True),
    "nvfp4-plain": NVFP4BlockScaling(True, True, True),
    "own-plan": Plan(
        Product(_FP8, _FP4), Product(nc.Cast("e5m2"), _FP8), Product(_FP4, nc.Cast("e4m3", (1, 0)))
    ),
}


@pytest.mark.parametrize("name", RECIPES)
def test_layer_is_the_product_of_the_oracles_operands(framework, name):
    # Multiples of 1/256, so that a Hadamard transform's sums are exact in any order.
    x, w, bias, g = (
        (normal(*s) * 256).round() / 256 for s in ((133, 144), (48, 144), (48,), (133, 48))
    )
    operands = [framework.move(framework.array(t, "float32")) for t in (x, w, bias, g)]
    got = framework.train(RECIPES[name], *operands)
    y, dx, dw = oracle.linear(plan_here(RECIPES[name]), x, w, g)
    # A GPU's matrix units keep about 14 bits; on a CPU only the order of an fp32 sum differs.
    on_gpu = dispatch.current().backend and not dispatch.current().interpreted
    for result, want in zip(got, (y + bias, dx, dw, g.sum(0)), strict=True):
        assert oracle.error(framework.numpy(result), want) < (1e-3 if on_gpu else 1e-6)


@pytest.mark.parametrize("path", ["tuned", "portable"])
def test_every_op_matches_the_reference(framework, framework_name, path):
    dispatcher = dispatch.current()
    if dispatcher.backend is None or (path == "portable" and dispatcher.name == "rocm"):
        pytest.skip("it would be compared with itself, or has just been")
    cases = list(Suite(framework, nc.capabilities().arch, INTERPRETED_SHAPES))
    if path == "portable":
        cases = [case for case in cases if case.portable]
    if framework_name == "jax":  # The kernels are PyTorch's too, and XLA compiles for each case.
        cases = cases[::11]
    with dispatch.using(dispatcher if path == "tuned" else dispatcher.portable()):
        faults = {case.name: fault_of(case) for case in cases}
    assert faults
    assert not {name: fault for name, fault in faults.items() if fault}


@pytest.mark.parametrize("block", [(3, 5), (0, 7), (1, 256)])
def test_a_block_that_no_kernel_takes_falls_back_with_one_warning(framework, block, recwarn):
    cast = nc.Cast("e4m3", block)
    for x in normal(9, 300), normal(10, 300):
        q = nc.quantize(framework.move(framework.array(x, "float32")), cast)
        assert (framework.numpy(q.codes()) == oracle.quantize(x, cast)[0]).all()
    warned = [w for w in recwarn if "Quantize runs on" in str(w.message)]
    assert len(warned) == (dispatch.current().name != "reference")
