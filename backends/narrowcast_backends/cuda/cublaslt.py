"""cuBLASLt's C interface, on raw addresses. The constants are those of cublasLt.h, 12.9.

The data types are `cudaDataType_t`, from library_types.h.
"""

import ctypes
import functools
import threading
import weakref
from ctypes import byref, c_float, c_int, c_int8, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any

from narrowcast_backends.cuda.gemm import Problem, Scale
from narrowcast_backends.target import RefusedError
from narrowcast_core.capabilities import Version, dotted

DATA_TYPE = {"float32": 0, "float16": 2, "bfloat16": 14, "e4m3": 28, "e5m2": 29, "e2m1": 33}
COMPUTE_32F, OP_T, EPILOGUE_BIAS = 68, 1, 4
POINTER_MODE, ON_DEVICE, TRANSB, ALPHA_VECTOR_BATCH_STRIDE = 2, 1, 4, 14
TRANSA, EPILOGUE, BIAS_POINTER, A_SCALE_POINTER, B_SCALE_POINTER = 3, 7, 8, 17, 18
FAST_ACCUM, BIAS_DATA_TYPE, A_SCALE_MODE, B_SCALE_MODE = 25, 26, 31, 32
PREF_MAX_WORKSPACE, PREF_MIN_ALIGNMENTS = 1, (5, 6, 7, 8)
WORKSPACE_LIMIT = 32 << 20  # What NVIDIA recommends for Hopper.
OLDEST = {
    Scale.NONE: (12,),
    Scale.TENSOR: (12, 1, 3),
    Scale.VEC16_UE4M3: (12, 8),
    Scale.VEC32_UE8M0: (12, 8),
}
"""By scale mode. The others came with 12.9."""


class _Heuristic(ctypes.Structure):
    _fields_ = (
        ("algo", c_uint64 * 8),
        ("workspace", c_size_t),
        ("state", c_int),
        ("waves", c_float),
        ("reserved", c_int * 4),
    )


@functools.cache
def _library() -> Any:
    """Reuses the copy that a framework has already loaded, if there is one."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    try:
        library = ctypes.CDLL(load_nvidia_dynamic_lib("cublasLt").abs_path)
    except (OSError, RuntimeError) as error:
        raise RefusedError(f"cuBLASLt did not load: {error}") from error
    library.cublasLtGetVersion.restype = c_size_t
    library.cublasLtMatmul.argtypes = [c_void_p] * 14 + [c_size_t, c_void_p]
    return library


def version() -> Version:
    number = _library().cublasLtGetVersion()
    return number // 10000, number // 100 % 100, number % 100


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), name)(*arguments):
        raise RefusedError(f"{name} returned status {status}")


@functools.cache
def _handle(device: int) -> c_void_p:
    """Binds to the thread's device, which must be `device`."""
    _call("cublasLtCreate", byref(handle := c_void_p()))
    return handle


def _set(kind: str, owner: c_void_p, attribute: int, value: Any) -> None:
    _call(
        f"cublasLt{kind}SetAttribute",
        owner,
        attribute,
        byref(value),
        c_size_t(ctypes.sizeof(value)),
    )


class Plan:
    """Descriptors and an algorithm for one Problem. Call it as a `Gemm` step.

    The library is column-major, so it computes the transposed product: its A is our rhs.
    """

    def __init__(self, problem: Problem, device: int, workspace: int) -> None:
        if version() < (oldest := OLDEST.get(problem.lhs_scale, (12, 9))):
            raise RefusedError(f"it needs cuBLASLt {dotted(oldest)}; found {dotted(version())}")
        self._handle = _handle(device)
        self._desc = self._create("MatmulDesc", COMPUTE_32F, DATA_TYPE["float32"])
        settings: dict[int, Any] = {
            TRANSA: c_int(0 if problem.turned[1] else OP_T),
            TRANSB: c_int(OP_T if problem.turned[0] else 0),
            POINTER_MODE: c_int(ON_DEVICE if problem.factors else 0),
            FAST_ACCUM: c_int8(problem.fast_accumulate),
        }
        if problem.lhs_scale > Scale.TENSOR:
            settings[A_SCALE_MODE] = c_int(problem.rhs_scale)
            settings[B_SCALE_MODE] = c_int(problem.lhs_scale)
        if problem.lhs_scale is Scale.VEC32_UE8M0 and version() <= (12, 8, 3):
            # Its cache of heuristics takes MXFP8 for plain FP8, unless an unused attribute
            # differs: Transformer Engine's cublaslt_gemm.cu.
            settings[ALPHA_VECTOR_BATCH_STRIDE] = c_int64(1)
        # By attribute, the position of its address among a call's.
        scaled = problem.lhs_scale is not Scale.NONE
        self._pointers = {B_SCALE_POINTER: 1, A_SCALE_POINTER: 3} if scaled else {}
        if problem.bias:
            settings[EPILOGUE] = c_int(EPILOGUE_BIAS)
            settings[BIAS_DATA_TYPE] = c_int(DATA_TYPE[problem.out])
            self._pointers[BIAS_POINTER] = 4
        # A stand-in for the heuristic, with the least alignment that we promise.
        settings |= dict.fromkeys(self._pointers, c_void_p(16))
        for attribute, value in settings.items():
            _set("MatmulDesc", self._desc, attribute, value)
        self._a = self._layout(problem.rhs, problem.n, problem.k, problem.turned[1])
        self._b = self._layout(problem.lhs, problem.m, problem.k, problem.turned[0])
        self._d = self._layout(problem.out, problem.m, problem.n)

        best = self._choose(workspace)
        self.workspace: int = best.workspace
        self._algo = byref(best)
        self._alpha, self._beta = byref(c_float(1)), byref(c_float(problem.accumulate))
        self._factors, self._slot = problem.factors, c_void_p()
        self._slot_arguments = byref(self._slot), c_size_t(8)
        self._set_attribute = _library().cublasLtMatmulDescSetAttribute
        self._matmul = _library().cublasLtMatmul
        self._lock = threading.Lock()  # The scales' addresses live in the shared descriptor.

    def _create(self, kind: str, *arguments: Any) -> c_void_p:
        _call(f"cublasLt{kind}Create", byref(made := c_void_p()), *arguments)
        weakref.finalize(self, getattr(_library(), f"cublasLt{kind}Destroy"), made).atexit = False
        return made

    def _layout(self, dtype: str, rows: int, cols: int, turned: bool = False) -> c_void_p:
        """A row-major `[rows, cols]` is a column-major `[cols, rows]`. FP4 counts values too."""
        rows, cols = (cols, rows) if turned else (rows, cols)
        sizes = c_uint64(cols), c_uint64(rows), c_int64(cols)
        return self._create("MatrixLayout", DATA_TYPE[dtype], *sizes)

    def _choose(self, workspace: int) -> _Heuristic:
        preference = self._create("MatmulPreference")
        _set("MatmulPreference", preference, PREF_MAX_WORKSPACE, c_uint64(workspace))
        for attribute in PREF_MIN_ALIGNMENTS:
            _set("MatmulPreference", preference, attribute, c_int(16))  # The default assumes 256.
        best, found = _Heuristic(), c_int()
        problem = self._handle, self._desc, self._a, self._b, self._d, self._d, preference
        _call("cublasLtMatmulAlgoGetHeuristic", *problem, 1, byref(best), byref(found))
        if not found.value:
            raise RefusedError("cuBLASLt has no algorithm for it")
        return best

    def __call__(self, stream: int, *addresses: int) -> None:
        lhs, _, rhs, _, _, out, workspace, factors = addresses
        alpha, beta = (factors, factors + 16) if self._factors else (self._alpha, self._beta)
        status = 0
        with self._lock:
            for attribute, position in self._pointers.items():
                self._slot.value = addresses[position]
                status |= self._set_attribute(self._desc, attribute, *self._slot_arguments)
            status = status or self._matmul(
                self._handle, self._desc, alpha, rhs, self._a, lhs, self._b, beta,
                out, self._d, out, self._d, self._algo,
                workspace if self.workspace else None, self.workspace, stream,
            )  # fmt: skip
        if status:
            raise RuntimeError(f"cublasLtMatmul failed with status {status}")


plan = functools.lru_cache(maxsize=4096)(Plan)
