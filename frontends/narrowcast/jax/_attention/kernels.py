"""Chooses between cuDNN and the plain form, and runs a whole call on the one chosen."""

import os
import re
from collections.abc import Callable

from jax import lax

from narrowcast.jax._attention import chunked, cudnn
from narrowcast.jax._attention.arithmetic import ARITHMETIC, Result
from narrowcast.jax._host import device_of
from narrowcast_backends.attention import FP8, Site, route, route_backward
from narrowcast_core.attention.call import Call
from narrowcast_core.attention.operands import Operands
from narrowcast_core.attention.visibility import located
from narrowcast_core.host import Array

_DETERMINISTIC = re.compile(r"--xla_gpu_(deterministic|exclude_nondeterministic)_ops(?!=(false|0))")


def choose(call: Call, query: Array, obstacle: Callable[[], str]) -> tuple[str, Call]:
    """The framework's kernel, and the call. If that is still in FP8, the kernel is for backward.

    `obstacle` gives any reason, in the operands or the mesh, why cuDNN cannot take the call.
    """
    device = device_of(query)
    obstacles = (("cudnn", obstacle() or cudnn.missing()),) if device.kind == "gpu" else ()
    deterministic = bool(_DETERMINISTIC.search(os.environ.get("XLA_FLAGS", "")))
    site = Site("jax", device, deterministic, obstacles)
    if (kernel := route(call, site)) == FP8:
        return route_backward(call, site), call
    return kernel, call._replace(fp8="", fp8_output=False)


def run(kernel: str, call: Call, x: Operands, rng: Array) -> Result:
    x = located(ARITHMETIC, call, x)
    if kernel != "cudnn":
        return chunked.attend(call, x, rng)
    # A traced function may yet be given arrays that live on the CPU.
    return lax.platform_dependent(  # type: ignore[no-any-return]
        x,
        cuda=lambda x: (cudnn.attend(call, x), None),
        default=lambda x: chunked.attend(call, x, rng),
    )
