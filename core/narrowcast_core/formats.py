"""The number formats of elements and of one-byte scales."""

import functools
import math
from dataclasses import dataclass

FP32_MAX = 3.4028234663852886e38
FLOAT_MAX = {"float32": FP32_MAX, "bfloat16": 3.3895313892515355e38, "float16": 65504.0}
"""The high-precision dtypes, and the largest finite value of each."""


@dataclass(frozen=True)
class Element:
    """A sign bit, an exponent and a mantissa. `dtype` is the array type that holds its codes."""

    name: str
    bits: int
    mantissa: int
    bias: int
    max_code: int
    nan_code: int  # E2M1 has no NaN: it stores 0, and its block's scale becomes NaN.
    dtype: str

    @property
    def fnuz(self) -> bool:
        """Whether the code that would be -0 is NaN instead."""
        return self.nan_code == 0x80

    @functools.cached_property
    def max(self) -> float:
        return self.decode(self.max_code)

    @property
    def emax(self) -> int:
        return math.floor(math.log2(self.max))

    @functools.cached_property
    def values(self) -> tuple[float, ...]:
        return tuple(map(self.decode, range(1 << self.bits)))

    def decode(self, code: int) -> float:
        """E5M2's infinities, which no cast produces, read as NaN."""
        negative, size = divmod(code, 1 << (self.bits - 1))
        if size > self.max_code or (self.fnuz and code == self.nan_code):
            return math.nan
        exponent, fraction = divmod(size, 1 << self.mantissa)
        steps = fraction + ((exponent > 0) << self.mantissa)
        value = math.ldexp(steps, max(exponent, 1) - self.bias - self.mantissa)
        return -value if negative else value


E4M3 = Element("e4m3", 8, 3, 7, 0x7E, 0x7F, "float8_e4m3fn")
E5M2 = Element("e5m2", 8, 2, 15, 0x7B, 0x7F, "float8_e5m2")
E4M3FNUZ = Element("e4m3fnuz", 8, 3, 8, 0x7F, 0x80, "float8_e4m3fnuz")
E5M2FNUZ = Element("e5m2fnuz", 8, 2, 16, 0x7F, 0x80, "float8_e5m2fnuz")
E2M1 = Element("e2m1", 4, 1, 1, 0x7, 0, "uint8")
ELEMENTS = {element.name: element for element in (E4M3, E5M2, E4M3FNUZ, E5M2FNUZ, E2M1)}

E8M0_NAN = 0xFF
E8M0_VALUES = *(math.ldexp(1, code - 127) for code in range(E8M0_NAN)), math.nan
