"""Compiles every kernel for GPUs that need not be present, and reads the assembly.

    python build/compile_kernels.py [--all] [--verbose] [ARCH ...]

Each architecture gets its own process and cache, because Triton 3.6 keeps the FP8 conversions of
the first one that a process compiles for.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import attention_kernels
import grouped_kernels
import triton

from narrowcast_backends.backend import lower
from narrowcast_backends.compiler import compile_kernel
from narrowcast_backends.cuda.targets import TARGETS as NVIDIA
from narrowcast_backends.kernels import attention, pad, swizzle
from narrowcast_backends.kernels.matmul import is_native
from narrowcast_backends.program import Kernel, Launch
from narrowcast_backends.rocm.targets import TARGETS as AMD
from narrowcast_backends.target import Target
from narrowcast_core.arranged import Turned, arranged
from narrowcast_core.capabilities import ARCHITECTURES, Capabilities, microscaling
from narrowcast_core.cast import Cast
from narrowcast_core.host import Spec, Specs
from narrowcast_core.layers import routing
from narrowcast_core.layout import Layout
from narrowcast_core.numerics.activations import from_name
from narrowcast_core.numerics.delayed import GRAD, INPUT, WEIGHT, History
from narrowcast_core.numerics.narrow import scale_spec
from narrowcast_core.numerics.norms import Norm
from narrowcast_core.ops import cross_entropy
from narrowcast_core.ops.apply import Apply
from narrowcast_core.ops.attention import Attend, QuantizeHeads
from narrowcast_core.ops.dequantize import Dequantize
from narrowcast_core.ops.grouped.products import GroupedMatmul, GroupedWgrad
from narrowcast_core.ops.grouped.quantize import GroupedQuantize
from narrowcast_core.ops.matmul import Matmul
from narrowcast_core.ops.norm import Normalize, NormGradient
from narrowcast_core.ops.op import Op
from narrowcast_core.ops.prologue import (
    Activated,
    ActivationGradient,
    Added,
    Normalized,
    Prologue,
    Stacked,
)
from narrowcast_core.ops.quantize import KEY, Quantize
from narrowcast_core.ops.quantize_both import QuantizeBoth
from narrowcast_core.ops.rescale import Rescale
from narrowcast_core.ops.rope import Packing, Rope
from narrowcast_core.ops.sort import SortByExpert, SortChunks
from narrowcast_core.ops.step import SETTINGS, Operands, Step
from narrowcast_core.ops.top_k import TopK, TopKGradient
from narrowcast_core.ops.transpose import Transpose
from narrowcast_core.ops.update_scales import UpdateScales
from narrowcast_core.plan import Product
from narrowcast_core.recipes import RECIPES

TARGETS = NVIDIA | AMD
USUAL = "sm80", "sm89", "sm90", "sm100", "sm120", "gfx90a", "gfx942", "gfx950", "gfx1201"
SIZE, STATE = 4096, Spec((3, 1026), "float32")
MATRIX, VECTOR = Spec((SIZE, SIZE), "bfloat16"), Spec((SIZE,), "bfloat16")
GATED, PAIRS = Spec((SIZE, 2 * SIZE), "bfloat16"), Spec((SIZE, 2), "float32")
MAX_STACK = 8
"""Bytes. With registers to spare, ptxas may still park one pair around its division routine."""
MAX_CAPPED_STACK = 128
"""For a tile that caps its registers, trading a little stack for a second resident program."""
MAX_STREAMING_REGISTERS = 128
"""For a quantizer on Hopper. With more, no second program is resident to hide its loads."""

_NORM, _SWIGLU = Norm(True, 1e-5), from_name("swiglu")
_FUSED: dict[str, tuple[int, Prologue, Specs, dict[str, Any]]] = {
    "norm": (INPUT, Normalized(_NORM, "bfloat16"), (MATRIX, PAIRS, VECTOR, VECTOR), {}),
    "gelu": (INPUT, Activated(from_name("gelu")), (MATRIX,), {}),
    "swiglu": (INPUT, Activated(_SWIGLU), (GATED,), {"deferred": 1}),
    "stacked": (WEIGHT, Stacked(), (MATRIX, MATRIX), {"deferred": 0}),
    "swiglu gradient": (GRAD, ActivationGradient(_SWIGLU), (GATED, MATRIX), {"sums": "float32"}),
}

# What must show in the assembly. AMD's compiler silently emulates a type that the chip lacks.
_CONVERSION = {
    "sm": {name: rf"cvt\.rn\.satfinite\.{name}x2\.f32" for name in ("e4m3", "e5m2", "e2m1")},
    "gfx": {
        "e4m3": "v_cvt_scalef32_pk_fp8_f32",
        "e5m2": "v_cvt_scalef32_pk_bf8_f32",
        "e4m3fnuz": "v_cvt_pk_fp8_f32",
        "e5m2fnuz": "v_cvt_pk_bf8_f32",
    },
}
_FP8_PRODUCT = {
    "sm90": r"wgmma\.mma_async\S*\.f32\.{lhs}\.{rhs}",
    "sm10": r"tcgen05\.mma\S*kind::f8f6f4",
    "sm11": r"tcgen05\.mma\S*kind::f8f6f4|mma\.sync\S*\.{lhs}\.{rhs}",
    "sm": r"mma\.sync\S*\.{lhs}\.{rhs}",
    "gfx942": r"v_mfma_f32_\w+_({lhs}_{rhs}|{rhs}_{lhs})",
    "gfx950": r"v_mfma_(scale_)?f32_\w+_f8f6f4",
    "gfx": r"v_wmma_f32_\w+_({lhs}_{rhs}|{rhs}_{lhs})",
}
_SWIZZLED = dict.fromkeys(("sm10", "sm12"), ("block fprop", "nvfp4 wgrad"))
_PRODUCTS = "matmul_kernel", "wgrad_kernel"
_SCALED_PRODUCT = {
    "sm": {
        "mxfp8": r"mma\S*kind::mxf8f6f4\.block_scale",
        "mxfp4": r"mma\S*kind::mxf4\w*\.block_scale\.(scale_vec::2X|block32)",
        "nvfp4": r"mma\S*kind::mxf4nvf4\.block_scale\.(scale_vec::4X|block16)",
    },
    "gfx": {
        "mxfp8": r"v_mfma_scale_f32_\w+_f8f6f4",
        "mxfp4": r"v_mfma_scale_f32_\w+_f8f6f4.*cbsz:4 blgp:4",
    },
}
_BF16_PRODUCT = {"sm": r"mma\S*(\.bf16|kind::f16)", "gfx": r"v_(mfma|wmma)_f32_\w*bf16"}
_WIDE_LOAD = {"sm": r"ld\.global\.v4\.b32", "gfx": r"_load_(dwordx4|b128)"}
_WIDE_STORE = {"sm": r"st\.global\.v4\.b32", "gfx": r"_store_(dwordx4|b128)"}
_DIVISION = {"sm": r"div\.rn\.f32", "gfx": "v_div_fixup_f32"}
# Flushed subnormals (outside a sigmoid), approximate division, and a detour through fp16.
_BANNED = {
    "sm": r"(?<!ex2\.approx)(?<!rsqrt\.approx)\.ftz|div\.(full|approx)|cvt\.r.\.f16\.f32",
    "gfx": r"denorm_mode_32 [012]|v_cvt_f16_f32",
}


def _for(table: dict[str, Any], arch: str) -> Any:
    return next(value for prefix, value in table.items() if arch.startswith(prefix))


def _cases(arch: str, everything: bool) -> Iterator[tuple[str, Op, Specs]]:
    """Each recipe's ops. The usual ones reach every branch of every kernel between them."""
    usual = {
        "delayed": ("swiglu gradient", "fprop", *["both"] * (arch == "sm90")),
        "current": ("stacked", "both", "dgrad"),
        "row": ("norm",),
        "block": ("x", "w", "fprop", "dequantize", "decode", "transpose"),
        "mxfp8": ("gelu",),
        "mxfp4": ("w", "fprop"),
        "nvfp4": ("w", "g", "wgrad", "dequantize"),
    }
    for name, recipe in RECIPES.items():
        plan = Capabilities(arch).resolve(recipe, emulate=True)
        fprop, dgrad, wgrad = plan.products()
        ops: dict[str, tuple[Op, Specs]] = {}
        for slot, (tensor, pair) in enumerate(zip("xwg", plan.pairs(), strict=True)):
            ops[tensor] = Quantize(*pair, slot), (MATRIX, STATE, KEY, None, None)
        for role, (slot, prologue, (first, *rest), options) in _FUSED.items():
            op = Quantize(*plan.pairs()[slot], slot, prologue, **options)
            ops[role] = op, (first, STATE, KEY, None, None, *rest)
        if fprop.lhs.plain_tensor:
            both = QuantizeBoth(
                dgrad.lhs, None, GRAD, ActivationGradient(_SWIGLU), activated=wgrad.rhs
            )
            ops["both"] = both, (GATED, STATE, KEY, None, Spec((1, 1), "float32"), MATRIX)
        for role, product in ("fprop", fprop), ("dgrad", dgrad), ("wgrad", wgrad):
            sides = *product.lhs.stored(SIZE, SIZE), *product.rhs.stored(SIZE, SIZE)
            bias = Spec((SIZE,), "bfloat16") if role == "fprop" else None
            into = Spec((SIZE, SIZE), "float32") if role == "wgrad" else None
            ops[role] = Matmul(product, into.dtype if into else "bfloat16"), (*sides, bias, into)
        ops["dequantize"] = Dequantize(wgrad.rhs, "bfloat16"), wgrad.rhs.stored(SIZE, SIZE)
        few = *fprop.lhs.stored(16, SIZE), *fprop.rhs.stored(SIZE, SIZE), None, None
        ops["decode"] = Matmul(fprop, "bfloat16"), few
        if fprop.rhs.mirrors:
            ops["transpose"] = Transpose(fprop.rhs, 0), fprop.rhs.stored(SIZE, SIZE)[:2]
        for role in ops if everything else usual[name]:
            yield f"{name} {role}", *ops[role]
    yield "update", UpdateScales(History(), (448.0, 448.0, 0.0)), (STATE, STATE)
    given = UpdateScales(History(), (448.0,) * 3, given=True)
    yield "update from all ranks", given, (STATE, STATE, Spec((2, 3), "float32"))
    yield "norm", Normalize(_NORM, "bfloat16"), (MATRIX, VECTOR, VECTOR)
    for cols in (SIZE, 8192, 16384) if everything else (SIZE,):
        x, gain = Spec((SIZE, cols), "bfloat16"), Spec((cols,), "bfloat16")
        yield "norm gradient", NormGradient(_NORM, ("bfloat16",) * 3), (x, x, PAIRS, gain, x)
    yield "residual", Apply(Added()), (MATRIX, MATRIX)
    qkv, table = Spec((SIZE, 48, 128), "bfloat16"), Spec((SIZE, 128), "float32")
    yield "rope", Rope(packing=Packing(1, 32, 8)), (qkv, table, table)
    yield from _microscaling_cases(arch, everything)
    yield from _optimizer_cases(arch, everything)
    yield from _routing_cases(arch, everything)
    yield from grouped_kernels.cases(arch, everything)
    if everything or arch in ("sm90", "gfx942"):  # These kernels have no code for one chip.
        yield from _cross_entropy_cases()
        yield from attention_kernels.cases(arch, everything)
    if everything:
        yield "rope backward", Rope(interleaved=True, transposed=True), (qkv, table, table)


def _microscaling_cases(arch: str, everything: bool) -> Iterator[tuple[str, Op, Specs]]:
    here = Capabilities(arch)
    for name in ARCHITECTURES[arch].microscaled:
        plan = here._swizzled(here.resolve(RECIPES[name]))
        (pair, *_), (fprop, *_) = plan.pairs(), plan.products()
        if everything or name == "mxfp8":
            yield f"{name}, arranged", Quantize(*pair), (MATRIX, None, None, None, None)
            sides = *fprop.lhs.stored(SIZE, SIZE), *fprop.rhs.stored(SIZE, SIZE)
            yield f"{name}, arranged", Matmul(fprop, "bfloat16"), (*sides, None, None)
    if here._turns(RECIPES["current"].plan()):
        turned = arranged(Turned, Cast("e4m3"))
        op = Matmul(Product(turned, turned), "float32")
        yield "turned", op, (*turned.stored(SIZE, SIZE) * 2, None, None)


def _step(layout: Layout | None, master: str, moments: str) -> tuple[Op, Specs]:
    shape = MATRIX.shape if layout else (SIZE * SIZE,)
    grad, states = Spec(shape, "bfloat16"), [Spec(shape, d) for d in (master, moments, moments)]
    held = [each for state in states for each in (state, scale_spec(state))]
    codes = layout.stored(SIZE, SIZE) if layout else ()
    operands = Operands(grad, SETTINGS, None if layout else grad, *held, *codes)
    return Step("adam", layout, penalized=False), operands


def _optimizer_cases(arch: str, everything: bool) -> Iterator[tuple[str, Op, Specs]]:
    yield "step", *_step(None, "int16", "bfloat16")
    for name in RECIPES if everything else ("block",):
        layout = Layout.of_weight(Capabilities(arch).resolve(RECIPES[name], emulate=True), True)
        yield f"{name} step", *_step(layout, "float32", "float32")
    if everything:
        yield "step, master weights", *_step(None, "float32", "float32")
        yield "step, FP8 moments", *_step(None, "float32", "uint8")
        yield "rescale", Rescale(), (Spec((1,), "float32"), Spec((1,), "int32"), MATRIX, MATRIX)


def _routing_cases(arch: str, everything: bool) -> Iterator[tuple[str, Op, Specs]]:
    logits, room = Spec((SIZE, 256), "float32"), Spec((SIZE,), "uint8")
    slots, probs = Spec((SIZE, 8), "int32"), Spec((SIZE, 8), "float32")
    router = routing.router(8, "sqrtsoftplus", False, 8, 4, 2.5)
    if everything or arch == "sm90":
        yield "sort", SortByExpert(256, True), (slots,)
        yield "unpermute backward", routing.SPREAD, (MATRIX, slots, room, None, probs, MATRIX)
    if everything or arch == "gfx942":
        yield "router", TopK(router), (logits, Spec((256,), "float32"))
        yield "unpermute", routing.COLLECT, (MATRIX, slots, probs, None)
    if everything:
        dense, sizes = logits._replace(dtype="int32"), Spec((256,), "int64")
        yield "router backward", TopKGradient(router), (probs, logits, slots)
        yield "softmax router", TopK(routing.router(8, "softmax", form="dense")), (logits, None)
        yield "sort a mask", SortByExpert(256, False), (logits._replace(dtype="bool"),)
        yield "sort chunks", SortChunks(), (sizes, sizes, room)
        yield "permute", routing.SPREAD, (MATRIX, dense, room, logits, None, None)
        yield "permute backward", routing.COLLECT, (MATRIX, dense, None, VECTOR)
        codes = MATRIX._replace(dtype="uint8")
        yield "permute codes", routing.SPREAD, (codes, slots, room, None, None, None)
        yield "gather", routing.COLLECT, (MATRIX, Spec((SIZE, 1), "int32"), None, None)


def _cross_entropy_cases() -> Iterator[tuple[str, Op, Specs]]:
    """An odd vocabulary, whose rows are not aligned, must get wide loads and stores too."""
    objective, each = cross_entropy.Objective(50257, 0.1), Spec((SIZE,), "float32")
    given = Spec((SIZE, 50257), "bfloat16"), None, (target := Spec((SIZE,), "int64"))
    yield "cross entropy", cross_entropy.CrossEntropy(objective), given
    yield "cross entropy", cross_entropy.CrossEntropyGradient(objective), (*given, PAIRS, each)
    summaries = Spec((8, SIZE, cross_entropy.SUMMARY), "float32")
    yield "cross entropy", cross_entropy.JoinShards(objective), (summaries, target)


def _wanted(op: Op, kernel: str, target: Target) -> list[str]:
    arch, kernel = target.arch, kernel.removeprefix("grouped_")
    op = op.each if isinstance(op, GroupedQuantize) else op
    if isinstance(op, Matmul | GroupedMatmul | GroupedWgrad) and kernel in _PRODUCTS:
        if isinstance(op.product, str) or not is_native(op.product, arch):
            return [_for(_BF16_PRODUCT, arch)]
        if kind := microscaling(op.product):
            return [_for(_SCALED_PRODUCT, arch)[kind]]
        names = {"e4m3": "fp8", "e5m2": "bf8"} if arch in AMD else {}
        lhs, rhs = (names.get(c.format[:4], c.format) for c in (op.product.lhs, op.product.rhs))
        return [_for(_FP8_PRODUCT, arch).format(lhs=lhs, rhs=rhs)]
    if isinstance(op, Attend) and kernel != "pad_kernel":
        if not attention.is_native(op, arch):
            return [_for(_BF16_PRODUCT, arch)]
        name = "fp8" if arch in AMD else "e4m3"
        return [_for(_FP8_PRODUCT, arch).format(lhs=name, rhs=name)]
    if isinstance(op, QuantizeHeads) and kernel != "pad_kernel":
        return [_for(_WIDE_LOAD, arch), _for(_WIDE_STORE, arch)]
    if kernel in ("amax_kernel", "row_dots_kernel", "encode_master_kernel"):
        return [_for(_WIDE_LOAD, arch)]
    if kernel == "transpose_kernel":
        return [_for(_WIDE_LOAD, arch), _for(_WIDE_STORE, arch)]
    if kernel in ("rope_kernel", "apply_kernel", "normalize_kernel", "norm_gradient_kernel"):
        return [_for(_WIDE_LOAD, arch), _for(_WIDE_STORE, arch)]
    if kernel in ("step_kernel", "rescale_kernel", "spread_kernel", "collect_kernel"):
        return [_for(_WIDE_LOAD, arch), _for(_WIDE_STORE, arch)]
    if kernel.startswith("cross_entropy"):
        return [_for(_WIDE_LOAD, arch)] + [_for(_WIDE_STORE, arch)] * ("gradient" in kernel)
    if kernel == "step_codes_kernel":
        return [_for(_WIDE_LOAD, arch), _for(_DIVISION, arch)]
    if kernel == "dequantize_kernel":
        return [_for(_WIDE_STORE, arch)]
    if not kernel.startswith("quantize_") or not isinstance(op, Quantize) or not op.casts:
        return []
    cast = op.casts[0]
    patterns = [_for(_WIDE_LOAD, arch)]
    patterns += [] if cast.packed else [_for(_WIDE_STORE, arch)]
    patterns += [] if cast.byte_scales or cast.scale == "pow2" else [_for(_DIVISION, arch)]
    converts = cast.format in target.converts and not cast.stochastic
    return patterns + ([_for(_CONVERSION, arch)[cast.format]] if converts else [])


def _nvidia_facts(compiled: Any) -> tuple[list[int], int, int]:
    """The sizes of the kernel's parameters, its registers, and its bytes of spills."""
    header = compiled.asm["ptx"].split(".entry")[1].split(")")[0]
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0])
    return (
        [int(bits) // 8 for bits in re.findall(r"\.param \.[ubs](\d+)", header)],
        registers,
        stack,
    )


def _amd_facts(compiled: Any) -> tuple[list[int], int, int]:
    text = compiled.asm["amdgcn"]
    arguments = re.findall(r"\.size:\s+(\d+)\s+\.value_kind:\s+(\w+)", text)
    registers, spills = (
        int(re.findall(rf"\.{key}:\s+(\d+)", text)[0])
        for key in ("vgpr_count", "private_segment_fixed_size")
    )
    return (
        [int(size) for size, kind in arguments if not kind.startswith("hidden")],
        registers,
        spills,
    )


def _faults(op: Op, launch: Launch, target: Target) -> tuple[list[str], str]:
    compiled, nvidia = compile_kernel(launch.kernel, target), target.arch in NVIDIA
    text = compiled.asm["ptx" if nvidia else "amdgcn"]
    wanted = _wanted(op, compiled.metadata.name, target)
    faults = [f"lacks {pattern}" for pattern in wanted if not re.search(pattern, text)]
    if "math.log" in compiled.asm["ttir"]:  # Its polynomial never meets a subnormal.
        text = text.replace("fma.rn.ftz", "fma.rn")
    if banned := re.search(_for(_BANNED, target.arch), text):
        faults.append(f"holds {banned[0]}")
    for what, pattern in ("reads", r"tt\.load .*ptr<bf16>"), ("activates", r"math\.exp2"):
        # The compiler may choose to do the work again for the second layout.
        written, done = (len(re.findall(pattern, compiled.asm[ir])) for ir in ("ttir", "ttgir"))
        pipelined = isinstance(op, GroupedMatmul | GroupedWgrad | Attend)  # It copies a step.
        if done > written and not pipelined:
            faults.append(f"{what} {done} times, not {written}")
    sizes, registers, spills = (_nvidia_facts if nvidia else _amd_facts)(compiled)
    # What the launcher passes: addresses, sizes, and Triton's two scratch pointers.
    if sizes != [8] * len(launch.buffers) + [4] * len(launch.sizes) + [8, 8]:
        faults.append(f"takes arguments of {sizes} bytes")
    if spills > (MAX_CAPPED_STACK if launch.kernel.registers else MAX_STACK):
        faults.append(f"spills {spills} bytes")
    streams = isinstance(op, Quantize) and target.arch == "sm90"
    if streams and registers > MAX_STREAMING_REGISTERS:
        faults.append(f"takes {registers} registers")
    return faults, f"{registers} registers, {compiled.metadata.shared} bytes shared"


def _check(arch: str, everything: bool, verbose: bool) -> bool:
    seen: set[Kernel] = set()
    good, start = True, time.perf_counter()
    for label, op, specs in _cases(arch, everything):
        program = lower(op, specs, TARGETS[arch])
        pad.append(program, program.allocate(Spec((2, 3), "float32")), 4)  # cuBLASLt's helpers.
        if isinstance(op, Matmul) and arch in NVIDIA and label in _SWIZZLED.get(arch[:4], ()):
            run = 16 if op.product.lhs.packed else 32
            swizzle.append(program, op.product, op.sizes(specs), run, False)
        for launch in program.steps:
            if isinstance(launch, Launch) and launch.kernel not in seen:
                seen.add(launch.kernel)
                faults, usage = _faults(op, launch, TARGETS[arch])
                good &= not faults
                if faults or verbose:
                    name = launch.kernel.function.__name__
                    print(f"{arch} {label} {name}: {usage}", *faults, sep="; ", flush=True)
    seconds, verdict = time.perf_counter() - start, "ok" if good else "FAILED"
    print(f"{arch}, Triton {triton.__version__}: {len(seen)} kernels {verdict} in {seconds:.0f} s")
    return good


def _in_own_process(arch: str, flags: list[str]) -> bool:
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, __file__, "--here", *flags, arch]
        return not subprocess.run(command, env=os.environ | {"TRITON_CACHE_DIR": cache}).returncode


def main() -> int:
    parser = argparse.ArgumentParser(description="Cross-compiles the kernels.")
    parser.add_argument("archs", nargs="*", metavar="ARCH", help=f"any of {', '.join(TARGETS)}")
    parser.add_argument("--all", action="store_true", help="every op of every recipe")
    parser.add_argument("--verbose", action="store_true", help="print each kernel's resources")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.archs) - set(TARGETS):
        parser.error(f"unknown architectures: {', '.join(sorted(unknown))}")
    if options.here:
        return not _check(options.archs[0], options.all, options.verbose)
    flags = ["--all"] * options.all + ["--verbose"] * options.verbose
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return not all(
            list(pool.map(lambda arch: _in_own_process(arch, flags), options.archs or USUAL))
        )


if __name__ == "__main__":
    sys.exit(main())
