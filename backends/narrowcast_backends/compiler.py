"""Compiling a kernel for a target, whether or not that GPU is present. No C compiler is needed.

Triton keeps the results on disk (`TRITON_CACHE_DIR`, by default `~/.triton/cache`). It renames
each file into place, so any number of processes can share the folder.
"""

import functools
import hashlib
import inspect
import threading
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from narrowcast_backends.program import Kernel
from narrowcast_backends.target import DeclinedError, Target
from narrowcast_core import cast, formats

TRITON_LOCK = threading.RLock()
"""The interpreter patches Triton's language while it runs, so it excludes the compiler too."""


@functools.cache
def _core_digest() -> str:
    sources = (Path(inspect.getfile(module)).read_bytes() for module in (cast, formats))
    return hashlib.sha256(b"".join(sources)).hexdigest()


class _Source(ASTSource):  # type: ignore[misc]
    """Kernels read properties of Casts and formats, whose code Triton's cache key would miss."""

    def hash(self) -> str:
        return f"{super().hash()}-{_core_digest()}"


def compile_kernel(kernel: Kernel, target: Target) -> Any:
    names, constants = kernel.function.arg_names, dict(kernel.constants)
    types = dict(kernel.types)
    signature = {name: types.get(name, "constexpr") for name in names}
    hints = {(names.index(name),): [["tt.divisibility", 16]] for name in kernel.aligned}
    if target.arch.startswith("sm"):
        gpu = GPUTarget("cuda", int(target.arch[2:]), target.warp_size)
    else:
        gpu = GPUTarget("hip", target.arch, target.warp_size)
    # A fused multiply-add rounds once where the specification rounds twice.
    options = {"num_warps": kernel.warps, "num_stages": kernel.stages, "enable_fp_fusion": False}
    options |= {"maxnreg": kernel.registers} if kernel.registers else {}
    with TRITON_LOCK:
        compiled = triton.compile(
            _Source(kernel.function, signature, constants, hints), gpu, options
        )
    meta = compiled.metadata
    if getattr(meta, "global_scratch_size", 0) or meta.profile_scratch_size:
        raise DeclinedError(f"{meta.name} needs scratch memory, which the launcher does not pass")
    if meta.shared > target.shared_memory:
        raise DeclinedError(f"{meta.name} needs {meta.shared} bytes of shared memory")
    return compiled
