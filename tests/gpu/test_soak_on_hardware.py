"""2,000 steps of a transformer block leave the GPU's memory, the host's and every cache bounded."""

import runpy

import numpy as np
import pytest

from narrowcast.cli import _frameworks
from narrowcast_backends import dispatch
from support import ROOT

pytestmark = pytest.mark.skipif(
    dispatch.current().backend is None or dispatch.current().interpreted, reason="needs a GPU"
)


def test_nothing_keeps_growing(framework_name):
    if _frameworks.device(framework_name).kind != "gpu":
        pytest.skip(f"needs a GPU build of {framework_name}")
    soak = runpy.run_path(str(ROOT / "benchmarks" / "soak.py"))
    result = soak["soak"](soak["TRAINERS"][framework_name](block=True), 2000)
    assert result.growth() == {}
    assert np.isfinite(result.losses).all()
