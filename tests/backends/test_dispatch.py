"""Loading backends, and what happens when one cannot serve."""

import pytest

from narrowcast_backends import dispatch
from narrowcast_backends.dispatch import Device, Dispatcher, FallbackWarning
from narrowcast_core.cast import Cast
from narrowcast_core.host import Spec
from narrowcast_core.ops.quantize import Quantize
from support import RECIPES, python

OP, SPECS = Quantize(Cast("e4m3"), None), (Spec((4, 4), "float32"), None, None, None, None)
no_gpu = pytest.mark.skipif(bool(dispatch.current().drivers), reason="needs a machine with no GPU")


def test_importing_loads_no_framework_triton_or_driver():
    heavy = "{'torch', 'jax', 'triton', 'cuda', 'hip'}"
    assert (
        python("-c", f"import sys, narrowcast; print({heavy} & set(sys.modules))").stdout
        == "set()\n"
    )


@pytest.mark.parametrize(
    ("backend", "arch", "message"),
    [
        ("tpu", None, "NARROWCAST_BACKEND must be one of .* 'tpu'"),
        (None, "hopper", "NARROWCAST_ARCH='hopper' .* sm90"),
        ("cuda", "gfx942", "NARROWCAST_ARCH must be one of 'sm80'.* 'gfx942'"),
    ],
)
def test_bad_variables(backend, arch, message):
    with pytest.raises(ValueError, match=message):
        Dispatcher(backend, arch)


@no_gpu
def test_a_backend_that_was_asked_for_must_load():
    with pytest.raises(RuntimeError, match=r"did not load: .* set NARROWCAST_ARCH"):
        Dispatcher("rocm", None)


@no_gpu
def test_a_gpu_without_its_backend_is_not_native_and_warns_once():
    dispatcher, gpu = Dispatcher(None, None), Device("gpu", 0, "sm90")
    native, reason = dispatcher.capabilities(gpu).supports(RECIPES["current"])
    assert not native
    assert dispatcher.errors["cuda"] in reason
    with pytest.warns(FallbackWarning, match="cuda backend is not in use"):
        assert dispatcher.route(OP, SPECS, gpu) == OP.reference
    assert dispatcher.route(OP, SPECS, gpu) == OP.reference  # A second warning would be an error.
    assert dispatcher.route(OP, SPECS, Device()) == OP.reference


def test_a_backend_that_breaks_shows_its_error():
    dispatcher = Dispatcher("rocm", "gfx950")
    dispatcher.backend.runtime.bind = lambda *_: 1 / 0
    with pytest.warns(FallbackWarning, match="ZeroDivisionError"):
        assert dispatcher.route(OP, SPECS, Device()) == OP.reference
