"""Runs ops on the second mock GPU. Buffer `i` of a program is at address 4096 (i + 1)."""

import ctypes
import json
import os
import sys
from types import SimpleNamespace

import narrowcast as nc
from narrowcast_backends import dispatch
from narrowcast_core.host import Spec
from narrowcast_core.ops.matmul import Matmul
from narrowcast_core.ops.quantize import Quantize

STREAM = 0x7F00DEADBEE0


def say(call, **facts):
    print(json.dumps({"call": call, **facts}), flush=True)


def run(label, op, *specs):
    say("begin", label=label)
    executable = dispatcher.route(op, specs, dispatch.Device("gpu", 1, here.arch))
    (step,) = executable.program.steps
    os.environ["MOCK_ARGUMENTS"] = str(len(step.buffers) + len(getattr(step, "sizes", ())) + 2)
    executable.runtime.activate(1)
    executable.run(executable.runtime.active(), STREAM, range(4096, 4096 * 99, 4096))


def product(label, spec, m, n, dtype, bias=None, into=None):
    run(label, Matmul(spec, dtype), *spec.lhs.stored(m, 512), *spec.rhs.stored(n, 512), bias, into)


ctypes.CDLL(sys.argv[1])  # As a framework would have. Another copy is on the search path.
dispatcher, here = dispatch.current(), nc.capabilities()
say(
    "found",
    arch=here.arch,
    backend=dispatcher.name,
    native=here.supports(nc.recipe.DelayedScaling()).native,
)
block = here.resolve(nc.recipe.Float8BlockScaling())
for rows in 256, 1, 1001, 1 << 22:
    run(
        f"{rows} rows",
        Quantize(block.fprop.lhs, block.wgrad.rhs),
        Spec((rows, 1024), "bfloat16"),
        *[None] * 4,
    )
if dispatcher.name == "cuda":
    import cuda.pathfinder

    cuda.pathfinder.load_nvidia_dynamic_lib = lambda _: SimpleNamespace(abs_path=sys.argv[1])
    current = here.resolve(nc.recipe.Float8CurrentScaling())
    product("bias", current.fprop, 100, 48, "bfloat16", bias=Spec((48,), "bfloat16"))
    product("sum", current.wgrad, 100, 48, "float32", into=Spec((100, 48), "float32"))
    product("block", block.fprop, 256, 384, "float16")
    from narrowcast_backends.cuda import cublaslt
    from narrowcast_backends.cuda.gemm import Problem, Scale

    version = cublaslt.version
    for label, name, mode, options in (
        ("nvfp4", "e2m1", Scale.VEC16_UE4M3, {"factors": True}),
        ("mxfp8", "e4m3", Scale.VEC32_UE8M0, {}),
        ("turned", "e4m3", Scale.TENSOR, {"turned": (True, True)}),
        ("decoded", "bfloat16", Scale.NONE, {}),
        ("12.8.3", "e5m2", Scale.VEC32_UE8M0, {}),
    ):
        say("begin", label=label)
        cublaslt.version = (lambda: (12, 8, 3)) if label == "12.8.3" else version
        problem = Problem(96, 48, 512, name, name, mode, mode, "bfloat16", *[False] * 3, **options)
        cublaslt.plan(problem, 1, 0)(STREAM, *range(4096, 4096 * 9, 4096))
    cublaslt.version = version
for rows in 256, 77:
    product(f"refused, {rows} rows", block.fprop, rows - rows % 8, 1008, "bfloat16")
say("begin", label="end")
say("refusals", notes=dispatcher.backend.refusals)
