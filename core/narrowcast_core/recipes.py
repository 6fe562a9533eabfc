"""The named recipes, with Transformer Engine's arguments. Each is only a way to write a Plan."""

from __future__ import annotations

import abc
import enum
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from narrowcast_core.cast import Cast
from narrowcast_core.checks import check_choice, check_defaults, check_flag
from narrowcast_core.host import Array
from narrowcast_core.numerics.delayed import DEFAULT_LENGTH, History
from narrowcast_core.plan import Plan, Product, Recipe


class _Maxima(NamedTuple):
    max_fwd: float
    max_bwd: float


class Format(enum.Enum):
    """Element formats. HYBRID is E4M3 for inputs and weights, and E5M2 for gradients."""

    E2M1 = _Maxima(6, 6)
    E4M3 = _Maxima(448, 448)
    E5M2 = _Maxima(57344, 57344)
    HYBRID = _Maxima(448, 57344)

    def __repr__(self) -> str:
        return f"Format.{self.name}"


@dataclass(frozen=True)
class MMParams:
    """How one product accumulates. Split moves partial sums into true fp32 as it goes."""

    use_split_accumulator: bool = True

    def __post_init__(self) -> None:
        check_flag("use_split_accumulator", self.use_split_accumulator)


_SPLIT, _FAST = MMParams(True), MMParams(False)


def _fp8(fp8_format: Format, cast: Cast) -> tuple[Cast, Cast]:
    """`cast`, for the forward operands and for the gradient."""
    check_choice("fp8_format", fp8_format, (Format.E4M3, Format.HYBRID))
    return cast, replace(cast, format="e5m2") if fp8_format is Format.HYBRID else cast


def _plan(x: Cast, w: Cast, g: Cast, gemms: tuple[MMParams, ...] = (_SPLIT,) * 3) -> Plan:
    products = []
    for name, pair, params in zip(
        ("fprop", "dgrad", "wgrad"), ((x, w), (g, w), (g, x)), gemms, strict=True
    ):
        if not isinstance(params, MMParams):
            raise TypeError(f"fp8_gemm_{name} must be an MMParams; got {params!r}")
        products.append(Product(*pair, fast_accumulate=not params.use_split_accumulator))
    return Plan(*products)


@dataclass(frozen=True, kw_only=True)
class Named(Recipe):
    """The options that every named recipe takes."""

    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None

    def __post_init__(self) -> None:
        overrides = None, "high_precision", "dequantized"
        check_choice("backward_override", self.backward_override, overrides)
        self.plan()

    @abc.abstractmethod
    def _build(self) -> Plan:
        """Checks the options, and spells them out."""

    @functools.cached_property
    def _built(self) -> Plan:
        return self._overridden(self._build())

    def _overridden(self, plan: Plan) -> Plan:
        if self.backward_override is not None:
            dequantized = self.backward_override == "dequantized"
            plan = Plan(plan.fprop, None, None, dequantize_saved=dequantized)
        return replace(plan, fp8_dpa=self.fp8_dpa, fp8_mha=self.fp8_mha)

    def plan(self) -> Plan:
        return self._built

    # Transformer Engine's tests of a recipe's kind.

    def delayed(self) -> bool:
        return isinstance(self, DelayedScaling)

    def float8_current_scaling(self) -> bool:
        return isinstance(self, Float8CurrentScaling)

    def float8_per_tensor_scaling(self) -> bool:
        return self.delayed() or self.float8_current_scaling()

    def float8_block_scaling(self) -> bool:
        return isinstance(self, Float8BlockScaling)

    def mxfp8(self) -> bool:
        return isinstance(self, MXFP8BlockScaling)

    def mxfp4(self) -> bool:
        return isinstance(self, MXFP4BlockScaling)

    def nvfp4(self) -> bool:
        return isinstance(self, NVFP4BlockScaling)

    def custom(self) -> bool:
        return hasattr(self, "qfactory")


@dataclass(frozen=True)
class _UserMultiplier:
    """Hands a user's `scaling_factor_compute_algo` the recipe as its fourth argument."""

    function: Callable[..., Array]
    recipe: DelayedScaling

    def __call__(self, amax: Array, multiplier: Array, top: float) -> Array:
        return self.function(amax, multiplier, top, self.recipe)


@dataclass(frozen=True)
class DelayedScaling(Named):
    """One scale a tensor, from the amaxes of earlier steps, so each tensor is read only once."""

    margin: float = 0
    fp8_format: Format = Format.HYBRID
    amax_history_len: int = DEFAULT_LENGTH
    amax_compute_algo: str | Callable[[Array], Array] = "max"
    scaling_factor_compute_algo: Callable[..., Array] | None = None
    reduce_amax: bool = True
    interval: int = 1
    override_linear_precision: tuple[bool, bool, bool] = (False, False, False)

    def _build(self) -> Plan:
        if isinstance(override := self.override_linear_precision, Iterable):
            object.__setattr__(self, "override_linear_precision", tuple(override))
        check_defaults(
            "DelayedScaling",
            backward_override=(self.backward_override, None),
            interval=(self.interval, 1),
            override_linear_precision=(self.override_linear_precision, (False,) * 3),
        )
        algo = self.scaling_factor_compute_algo
        if algo is not None and not callable(algo):
            raise TypeError(f"scaling_factor_compute_algo must be a function or None; got {algo!r}")
        multiplier = None if algo is None else _UserMultiplier(algo, self)
        history = History(
            self.amax_history_len, self.margin, self.amax_compute_algo, multiplier, self.reduce_amax
        )
        x, g = _fp8(self.fp8_format, Cast("e4m3", scale="delayed"))
        return replace(_plan(x, x, g, (_FAST, _SPLIT, _SPLIT)), history=history)


@dataclass(frozen=True)
class Float8CurrentScaling(Named):
    """One scale a tensor, from its own amax."""

    use_power_2_scales: bool = False
    fp8_format: Format = Format.HYBRID
    fp8_gemm_fprop: MMParams = _FAST
    fp8_gemm_dgrad: MMParams = _SPLIT
    fp8_gemm_wgrad: MMParams = _SPLIT

    def _build(self) -> Plan:
        check_flag("use_power_2_scales", self.use_power_2_scales)
        rule = "pow2" if self.use_power_2_scales else "float32"
        x, g = _fp8(self.fp8_format, Cast("e4m3", scale=rule))
        return _plan(x, x, g, (self.fp8_gemm_fprop, self.fp8_gemm_dgrad, self.fp8_gemm_wgrad))


@dataclass(frozen=True)
class Float8RowScaling(Named):
    """One scale for each line along the summed axis: torchao's `rowwise`."""

    use_power_2_scales: bool = True
    fp8_format: Format = Format.E4M3

    def _build(self) -> Plan:
        check_flag("use_power_2_scales", self.use_power_2_scales)
        rule = "pow2" if self.use_power_2_scales else "float32"
        x, g = _fp8(self.fp8_format, Cast("e4m3", (1, 0), rule, amax_epsilon=1e-12))
        return _plan(x, x, g, (_FAST, _SPLIT, _SPLIT))


@dataclass(frozen=True)
class Float8BlockScaling(Named):
    """DeepSeek-V3's blocks. A dim of 1 is 128 values along the summed axis; 2 is 128 x 128."""

    use_f32_scales: bool = False
    fp8_format: Format = Format.E4M3
    x_block_scaling_dim: int = 1
    w_block_scaling_dim: int = 2
    grad_block_scaling_dim: int = 1
    fp8_gemm_fprop: MMParams = _SPLIT
    fp8_gemm_dgrad: MMParams = _SPLIT
    fp8_gemm_wgrad: MMParams = _SPLIT

    def _build(self) -> Plan:
        check_flag("use_f32_scales", self.use_f32_scales)
        dims = {
            name: getattr(self, name)
            for name in ("x_block_scaling_dim", "w_block_scaling_dim", "grad_block_scaling_dim")
        }
        for name, dim in dims.items():
            check_choice(name, dim, (1, 2))
        if sum(dims.values()) > 4:
            raise ValueError(f"at most one block scaling dim may be 2; got {dims}")
        for name in ("fp8_gemm_fprop", "fp8_gemm_dgrad", "fp8_gemm_wgrad"):
            check_choice(f"with block scaling, {name}", getattr(self, name), (_SPLIT,))
        rule = "float32" if self.use_f32_scales else "pow2"
        x, w, g = (Cast("e4m3", (128 if dim == 2 else 1, 128), rule) for dim in dims.values())
        return _plan(x, w, _fp8(self.fp8_format, g)[1])


@dataclass(frozen=True)
class MXFP8BlockScaling(Named):
    """OCP microscaling: FP8 in blocks of 32, each with a power-of-two scale in one byte."""

    margin: int = 0
    fp8_format: Format = Format.E4M3
    enable_2d_quantization: bool = False
    scale_rule: str = "round_up"

    def _build(self) -> Plan:
        check_defaults("MXFP8BlockScaling", margin=(self.margin, 0))
        check_flag("enable_2d_quantization", self.enable_2d_quantization)
        check_choice("scale_rule", self.scale_rule, ("round_up", "floor"))
        x, g = _fp8(self.fp8_format, Cast("e4m3", (1, 32), f"mx_{self.scale_rule}"))
        return _plan(x, replace(x, block=(32, 32)) if self.enable_2d_quantization else x, g)


@dataclass(frozen=True)
class MXFP4BlockScaling(Named):
    """OCP microscaling with FP4 elements. `use_hadamard` rotates the operands of every product."""

    margin: int = 0
    fp4_format: Format = Format.E2M1
    use_hadamard: bool = False
    scale_rule: str = "even"

    def _build(self) -> Plan:
        check_defaults("MXFP4BlockScaling", margin=(self.margin, 0))
        check_choice("fp4_format", self.fp4_format, (Format.E2M1,))
        check_flag("use_hadamard", self.use_hadamard)
        check_choice("scale_rule", self.scale_rule, ("even", "floor", "round_up"))
        hadamard = "plain" if self.use_hadamard else None
        cast = Cast("e2m1", (1, 32), f"mx_{self.scale_rule}", hadamard=hadamard)
        return _plan(cast, cast, cast)


@dataclass(frozen=True)
class NVFP4BlockScaling(Named):
    """FP4 in blocks of 16 with E4M3 scales, under one fp32 scale a tensor.

    Weights use 16 x 16 blocks, gradients round stochastically, and the operands of the weight
    gradient get a random Hadamard transform; each can be disabled.
    """

    disable_rht: bool = False
    disable_stochastic_rounding: bool = False
    disable_2d_quantization: bool = False
    fp4_format: Format = Format.E2M1
    fp8_format: Format = Format.E4M3
    row_scaled_activation: bool = False
    nvfp4_4over6: str = "none"

    def _build(self) -> Plan:
        for name in ("disable_rht", "disable_stochastic_rounding", "disable_2d_quantization"):
            check_flag(name, getattr(self, name))
        check_choice("fp4_format", self.fp4_format, (Format.E2M1,))
        check_choice("fp8_format", self.fp8_format, (Format.E4M3,))
        check_defaults(
            "NVFP4BlockScaling",
            row_scaled_activation=(self.row_scaled_activation, False),
            nvfp4_4over6=(self.nvfp4_4over6, "none"),
        )
        x = Cast("e2m1", (1, 16), "nvfp4")
        w = x if self.disable_2d_quantization else replace(x, block=(16, 16))
        g = replace(x, stochastic=not self.disable_stochastic_rounding)
        hadamard = None if self.disable_rht else "signed"
        wgrad = Product(replace(g, hadamard=hadamard), replace(x, hadamard=hadamard))
        return Plan(Product(x, w), Product(g, w), wgrad)


RECIPES: dict[str, Recipe] = {
    "delayed": DelayedScaling(),
    "current": Float8CurrentScaling(),
    "row": Float8RowScaling(),
    "block": Float8BlockScaling(),
    "mxfp8": MXFP8BlockScaling(),
    "mxfp4": MXFP4BlockScaling(),
    "nvfp4": NVFP4BlockScaling(),
}
"""By the names that the commands use."""
