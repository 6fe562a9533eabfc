"""What a long run keeps."""

import runpy

import jax
import pytest

from narrowcast_backends import dispatch
from support import ROOT

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu", reason="tests/gpu has the GPU's soak"
)


@pytest.fixture(scope="module")
def soak():
    return runpy.run_path(str(ROOT / "benchmarks" / "soak.py"))


def test_nothing_keeps_growing(soak):
    result = soak["soak"](soak["with_jax"](False, ("delayed", "rules"), (1, 5)), 2000)
    assert result.growth() == {}
    assert result.losses[-4:].max() < result.losses[0] / 10


def test_nor_on_the_cuda_path(soak):
    with dispatch.using(soak["stubbed"]()):
        result = soak["soak"](soak["with_jax"](False, ("rules",), (1, 5)), 2000)
    assert result.middle["narrowcast.jax._ffi._handlers"]
    assert result.growth() == {}
