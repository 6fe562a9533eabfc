"""What an optimizer's step launches, counted from its program."""

import pytest

from narrowcast_backends.backend import lower
from narrowcast_backends.cuda.targets import TARGETS
from narrowcast_core.capabilities import Capabilities
from narrowcast_core.host import Spec
from narrowcast_core.layout import Layout
from narrowcast_core.ops.step import SETTINGS, Operands, Step
from support import RECIPES

TWO = ["zero", "step_codes", "encode_master"]


@pytest.mark.parametrize(
    ("name", "launches"),
    [
        (None, ["step"]),
        *((name, ["step_codes"]) for name in ("block", "mxfp8", "mxfp4")),
        *((name, TWO) for name in ("delayed", "current", "row", "nvfp4")),
    ],
)
def test_a_whole_model_takes_the_launches_of_one_weight(name, launches):
    layout = name and Layout.of_weight(Capabilities("sm100").resolve(RECIPES[name], True), True)
    specs = []
    for rows, cols in [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)] * 32:
        shape = (rows, cols) if layout else (rows * cols,)
        half, state = Spec(shape, "bfloat16"), (Spec(shape, "float32"), None) * 3
        codes = layout.stored(rows, cols) if layout else ()
        specs += Operands(half, SETTINGS, None if layout else half, *state, *codes)
    op = Step("adam", layout)
    op.infer(tuple(specs))
    steps = lower(op, tuple(specs), TARGETS["sm100"]).steps
    assert [step.kernel.function.__name__.removesuffix("_kernel") for step in steps] == launches
