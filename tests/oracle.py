"""docs/numerics.md, block by block, in NumPy and ml_dtypes. It shares no code with narrowcast."""

import math

import ml_dtypes
import numpy as np

f32 = np.float32
FMAX = np.finfo(f32).max
TYPES = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "e5m2fnuz": ml_dtypes.float8_e5m2fnuz,
    "e2m1": ml_dtypes.float4_e2m1fn,
}
SIGNS = np.array([1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1])
HADAMARD = np.array([[(-1) ** (i & j).bit_count() for j in range(16)] for i in range(16)]) / 4


def largest(name):
    return f32(ml_dtypes.finfo(np.float32 if name == "float32" else TYPES.get(name, name)).max)


def rounded(v, name):
    return np.clip(v, -largest(name), largest(name)).astype(TYPES[name])


def _scale(amax, cast, dtype, tensor_s):
    """The multiplier and the scale of one block."""
    top = largest(cast.format)
    if cast.scale == "nvfp4":
        scale = f32(rounded(amax * (tensor_s * (f32(1) / f32(6))), "e4m3"))
        return min(f32(1) / (scale * (f32(1) / tensor_s)), FMAX), scale
    if cast.scale.startswith("mx"):
        power = -127
        if cast.scale == "mx_round_up":
            while 2.0**power < float(amax * (f32(1) / top)):
                power += 1
        elif amax:
            fraction, exponent = math.frexp(amax)
            carry = cast.scale == "mx_even" and 2 * fraction >= 1.75
            power = max(exponent - 1 + carry - math.floor(math.log2(top)), -127)
        return f32(2.0**-power), f32(2.0**power)
    amax = max(amax, f32(cast.amax_epsilon))
    s = top / amax if amax else f32(1)
    if np.isinf(s):
        s = FMAX if 0 in cast.block else largest(dtype)
    if cast.scale == "pow2":
        s = f32(2.0 ** (math.frexp(s)[1] - 1))
    return s, f32(1) / s


def rotated(x, kind):
    """Along the rows, padded to whole runs."""
    x = np.pad(x, ((0, 0), (0, -x.shape[1] % 16)))
    matrix = HADAMARD * (SIGNS[:, None] if kind == "signed" else 1)
    y = (x.reshape(len(x), -1, 16) @ matrix).reshape(x.shape).astype(f32)
    return y.astype(ml_dtypes.bfloat16).astype(f32) if kind == "signed" else y


@np.errstate(all="ignore")
def quantize(x, cast, dtype="float32"):
    """Codes, scales, tensor scale and values, of a finite fp32 matrix, rounding to the nearest."""
    high, wide = (side or size for side, size in zip(cast.block, x.shape, strict=True))
    whole = np.abs(x).max()
    tensor_s = min(f32(2688) / whole, FMAX) if whole and cast.scale == "nvfp4" else f32(1)
    codes, values = np.zeros(x.shape, np.uint8), np.zeros(x.shape, f32)
    scales = np.zeros((-(-x.shape[0] // high), -(-x.shape[1] // wide)), f32)
    for i, j in np.ndindex(scales.shape):
        where = np.s_[i * high : (i + 1) * high, j * wide : (j + 1) * wide]
        s, scales[i, j] = _scale(np.abs(x[where]).max(), cast, dtype, tensor_s)
        elements = rounded(x[where] * s, cast.format)
        codes[where] = elements.view(np.uint8)
        values[where] = elements.astype(f32) * scales[i, j] * (f32(1) / tensor_s)
    return codes, scales, f32(1) / tensor_s, values


def product(a, b, spec):
    """`a @ b.T`, exactly, of operands quantized as the Product `spec` says."""
    sides = []
    for x, cast in (a, spec.lhs), (b, spec.rhs):
        x = rotated(x, cast.hadamard) if cast.hadamard else x
        sides.append(quantize(x, cast)[3].astype(float))
    return sides[0] @ sides[1].T


def linear(plan, x, w, g):
    """y, dx and dw."""
    return product(x, w, plan.fprop), product(g, w.T, plan.dgrad), product(g.T, x.T, plan.wgrad)


class Delayed:
    """One tensor's delayed state."""

    def __init__(self, top, length=1024, margin=0, algo="max"):
        self.top, self.margin, self.algo = f32(top), margin, algo
        self.s, self.h = f32(1), [f32(0)] * length

    def values(self, x, name):
        self.h[0] = max(self.h[0], np.abs(x).max())
        return rounded(x * self.s, name).astype(f32) * (f32(1) / self.s)

    def update(self):
        if self.h[0]:
            amax = max(self.h) if self.algo == "max" else self.h[0]
            self.h = [f32(0), *self.h[2:], self.h[0]][: len(self.h)]
            self.s = self.top * f32(2.0**-self.margin) / amax


def error(got, want):
    got, want = np.asarray(got, float), np.asarray(want, float)
    assert got.shape == want.shape
    return np.linalg.norm(got - want) / np.linalg.norm(want)
