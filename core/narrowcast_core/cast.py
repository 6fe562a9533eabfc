"""How one tensor is quantized, and how the result is laid out in memory."""

from __future__ import annotations

import struct
from dataclasses import KW_ONLY, dataclass, replace

from narrowcast_core.checks import check_choice, check_flag, check_integer
from narrowcast_core.formats import E4M3, ELEMENTS, FP32_MAX, Element
from narrowcast_core.host import Spec, Specs

FP32_RULES = "float32", "pow2", "delayed"
MX_RULES = "mx_round_up", "mx_floor", "mx_even"
SCALE_RULES = *FP32_RULES, *MX_RULES, "nvfp4"


def cdiv(a: int, b: int) -> int:
    return (a + b - 1) // b


def round_up(a: int, multiple: int) -> int:
    return cdiv(a, multiple) * multiple


@dataclass(frozen=True)
class Cast:
    """How one tensor is quantized.

    Args:
        format: the element format: e4m3, e5m2, e4m3fnuz, e5m2fnuz or e2m1.
        block: the rows and columns that share one scale; 0 means the whole axis.
        scale: how a block's scale follows from its amax: float32, pow2, delayed, mx_round_up,
            mx_floor, mx_even or nvfp4.
        amax_epsilon: a floor on amax, for the float32 and pow2 rules.
        hadamard: rotates each run of 16 values along the block first. "plain" stays in fp32;
            "signed" is NVFP4's, which flips fixed signs and rounds to bfloat16.
        stochastic: rounds elements at random, without bias, instead of to the nearest.
    """

    format: str
    block: tuple[int, int] = (0, 0)
    scale: str = "float32"
    amax_epsilon: float = 0.0
    _: KW_ONLY
    hadamard: str | None = None
    stochastic: bool = False

    swizzled = turned = False
    """See `narrowcast_core.arranged`."""

    def __post_init__(self) -> None:
        check_choice("format", self.format, ELEMENTS)
        check_choice("scale", self.scale, SCALE_RULES)
        check_choice("hadamard", self.hadamard, (None, "plain", "signed"))
        check_flag("stochastic", self.stochastic)
        if not isinstance(self.block, tuple | list) or len(self.block) != 2:
            raise ValueError(f"block must be a pair (rows, cols); got {self.block!r}")
        name = f"each side of block={self.block!r}"
        block = tuple(check_integer(name, side, 0, 2**31 - 1) for side in self.block)
        epsilon = self.amax_epsilon
        if not isinstance(epsilon, int | float) or not 0 <= epsilon <= FP32_MAX:
            raise ValueError(f"amax_epsilon must be a finite number, 0 or more; got {epsilon!r}")
        object.__setattr__(self, "block", block)
        object.__setattr__(self, "amax_epsilon", float(epsilon))
        if conflict := self._conflict():
            raise ValueError(f"scale={self.scale!r} {conflict}")

    def _conflict(self) -> str | None:
        if self.amax_epsilon and self.scale not in ("float32", "pow2"):
            return f"has no use for amax_epsilon={self.amax_epsilon}; leave it at 0"
        if self.scale in ("mx_even", "nvfp4") and self.format != "e2m1":
            return f"needs format 'e2m1'; got {self.format!r}"
        if self.byte_scales and 0 in self.block:
            return f"needs a block of fixed size, such as (1, 32) or (1, 16); got {self.block}"
        if self.delayed and (self.block != (0, 0) or self.packed or self.hadamard):
            return f"needs an FP8 format, block (0, 0) and no Hadamard transform; got {self!r}"
        return None

    @property
    def element(self) -> Element:
        return ELEMENTS[self.format]

    @property
    def epsilon(self) -> float:
        """`amax_epsilon`, rounded to fp32."""
        return float(struct.unpack("f", struct.pack("f", self.amax_epsilon))[0])

    @property
    def delayed(self) -> bool:
        return self.scale == "delayed"

    @property
    def packed(self) -> bool:
        """Two codes to a byte, the first in the low half."""
        return self.element.bits == 4

    @property
    def byte_scales(self) -> bool:
        return self.scale not in FP32_RULES

    @property
    def scale_element(self) -> Element | None:
        """The format of NVFP4's block scales. The MX rules' E8M0 is only an exponent."""
        return E4M3 if self.scale == "nvfp4" else None

    @property
    def amax_block(self) -> tuple[int, int] | None:
        """The blocks of the amax stage: those that span an axis, and so outgrow any tile."""
        if self.scale == "nvfp4":
            return 0, 0
        return self.block if 0 in self.block and not self.delayed else None

    @property
    def scales_transposed(self) -> bool:
        """fp32 scales of 1 x n blocks are stored `[blocks, rows]`, as matrix kernels read them."""
        return not self.byte_scales and self.block[0] == 1 and self.block[1] > 0

    @property
    def mirrors(self) -> bool:
        """Whether the transpose of a copy is a copy of the transpose, with scales laid alike."""
        return self.block[0] == self.block[1] != 1 and not self.hadamard

    @property
    def plain_tensor(self) -> bool:
        """FP8 under one scale, rounded to the nearest: a code does not depend on where it lies."""
        return self.block == (0, 0) and not (self.hadamard or self.packed or self.stochastic)

    def storage(self, ignored_suffix: str = "") -> tuple[object, ...]:
        """All that the meaning of stored arrays depends on, as against how they were chosen."""
        rule = "fp32" if not self.byte_scales else "e8m0" if self.scale in MX_RULES else self.scale
        return self.format.removesuffix(ignored_suffix), self.block, rule, self.hadamard

    def adapted(self, fnuz: bool) -> Cast:
        """For a chip whose FP8 is FNUZ, or OCP. Microscaled formats are defined on OCP only."""
        if self.packed or self.byte_scales:
            return self
        return replace(self, format=self.format.removesuffix("fnuz") + "fnuz" * fnuz)

    def standalone(self, multiplier: bool = False, key: bool = False) -> Cast:
        """As it quantizes given only these: by the tensor's own amax, and to the nearest."""
        scale = "float32" if self.delayed and not multiplier else self.scale
        return replace(self, scale=scale, stochastic=self.stochastic and key)

    def transposed(self) -> Cast:
        return replace(self, block=(self.block[1], self.block[0]))

    def width(self, cols: int) -> int:
        """Rows of codes are padded with zeros to a multiple of 16 bytes, as matrix units need."""
        return round_up(cols, 32 if self.packed else 16)

    def stored(self, rows: int, cols: int) -> Specs:
        """The codes, scales and tensor scale that a `[rows, cols]` matrix becomes."""
        width = self.width(cols)
        grid = block_grid(self.block, rows, width)
        return (
            Spec((rows, width // 2 if self.packed else width), self.element.dtype),
            Spec(
                grid[::-1] if self.scales_transposed else grid,
                "uint8" if self.byte_scales else "float32",
            ),
            Spec((1,), "float32") if self.scale == "nvfp4" else None,
        )

    def extent(self, codes: Spec) -> tuple[int, int]:
        """The rows and padded columns that stored codes stand for."""
        return codes.shape[0], codes.shape[1] * (2 if self.packed else 1)


def block_grid(block: tuple[int, int], rows: int, cols: int) -> tuple[int, int]:
    """How many blocks cover each axis."""
    return cdiv(rows, block[0]) if block[0] else 1, cdiv(cols, block[1]) if block[1] else 1
