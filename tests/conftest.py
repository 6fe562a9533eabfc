"""tox runs this suite once for each framework and backend.

The backend comes from NARROWCAST_BACKEND and NARROWCAST_ARCH. Tests marked `backend` run under
each; the rest run once for each framework, on the reference.
"""

import gc
import importlib
import importlib.util
import os
import sys

import pytest

# Before JAX starts: the sharding tests need several devices, and PyTorch may share a real GPU.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# With PyTorch 2.11 on Python 3.12, Inductor's pool of workers can hang for five minutes at exit.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

gc.set_threshold(50_000)  # Tracing makes so many objects that the default costs seconds.

FRAMEWORKS = [name for name in ("torch", "jax") if importlib.util.find_spec(name)]
collect_ignore = [f"{name}_frontend" for name in ("torch", "jax") if name not in FRAMEWORKS]
collect_ignore += ["both"] * (len(FRAMEWORKS) < 2)


@pytest.fixture(autouse=True)
def _seeded():
    """So that no test depends on those before it."""
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)


@pytest.fixture(params=FRAMEWORKS)
def framework_name(request):
    return request.param


@pytest.fixture
def framework(framework_name):
    """Makes and reads one framework's arrays."""
    return importlib.import_module(f"narrowcast.cli.check.with_{framework_name}")
