"""The cases of `narrowcast check`, ragged shapes among them, under NVIDIA's memory checker."""

import os
import shutil
import subprocess
import sys

import pytest

from narrowcast.cli import _frameworks
from narrowcast_backends import dispatch

TOOL = shutil.which("compute-sanitizer")
pytestmark = [
    pytest.mark.skipif(
        dispatch.current().name != "cuda" or dispatch.current().interpreted,
        reason="needs an NVIDIA GPU",
    ),
    pytest.mark.skipif(TOOL is None, reason="needs compute-sanitizer on the PATH"),
]

# An overrun shows only if it leaves its allocation, so nothing may share one.
UNPOOLED = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
CHECK = """
import sys
from narrowcast.cli import main
from narrowcast_backends import memory
memory.SHARED_BELOW = 0
sys.exit(main(["check", "--framework", sys.argv[1]]))
"""


def test_no_kernel_leaves_its_buffers(framework_name):
    if _frameworks.device(framework_name).kind != "gpu":
        pytest.skip(f"needs a GPU build of {framework_name}")
    # The frameworks probe the driver with calls that may fail. Ours raise if they do.
    options = "--tool", "memcheck", "--error-exitcode", "1", "--report-api-errors", "no"
    command = [TOOL, *options, "--padding", "256", sys.executable, "-c", CHECK, framework_name]
    done = subprocess.run(command, env=os.environ | UNPOOLED, capture_output=True, text=True)
    assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]
    assert "Every op matches the reference" in done.stdout
    assert "ERROR SUMMARY: 0 errors" in done.stdout
