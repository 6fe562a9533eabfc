"""Which recipes each architecture runs natively, and the gate that holds users to it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

from narrowcast_core.arranged import Swizzled, arranged
from narrowcast_core.cast import Cast
from narrowcast_core.checks import UnsupportedError
from narrowcast_core.plan import Plan, Product, Recipe, Setting, check_recipe
from narrowcast_core.recipes import RECIPES

Version: TypeAlias = tuple[int, ...]
CPU = "cpu"


class Architecture(NamedTuple):
    fp8: tuple[str, ...] = ()
    """The element formats that its matrix units multiply."""
    needs: Mapping[str, Version] = {}
    """The oldest libraries with which we reach those units."""
    bf16: bool = True
    mixes: bool = True
    """Whether Triton multiplies E5M2 by E4M3 on it. If not, only the BLAS can, tensor by tensor."""
    microscaled: tuple[str, ...] = ()
    """The formats whose block scales its matrix units apply themselves."""
    any_layout: bool = False
    """Whether its BLAS multiplies FP8 matrices that are not contiguous along the summed axis."""
    scaled_dot: Version = 3, 6
    """The oldest Triton with which we have seen `dot_scaled` compile to its block-scaled units."""


_OCP, _FNUZ = ("e4m3", "e5m2"), ("e4m3fnuz", "e5m2fnuz")


def _nvidia(*cuda: int) -> Architecture:
    return Architecture(_OCP, {"triton": (3, 6), "cuda": cuda})


def _blackwell(*cuda: int, any_layout: bool) -> Architecture:
    return _nvidia(*cuda)._replace(microscaled=("mxfp8", "mxfp4", "nvfp4"), any_layout=any_layout)


def _amd(fp8: tuple[str, ...], *hip: int) -> Architecture:
    return Architecture(fp8, {"triton": (3, 6), "hip": hip})


ARCHITECTURES = {
    "sm70": Architecture(bf16=False),
    "sm75": Architecture(bf16=False),
    "sm80": Architecture(),
    "sm86": Architecture(),
    "sm87": Architecture(),
    "sm89": _nvidia(12, 1),
    "sm90": _nvidia(12, 0),
    "sm100": _blackwell(12, 8, any_layout=True),
    "sm103": _blackwell(12, 9, any_layout=True),
    "sm110": _nvidia(13, 0),
    "sm120": _blackwell(12, 8, any_layout=False),
    "sm121": _blackwell(12, 9, any_layout=False)._replace(scaled_dot=(3, 9)),
    "gfx90a": Architecture(),
    "gfx942": _amd(_FNUZ, 6, 2),
    "gfx950": _amd(_OCP, 7, 0)._replace(microscaled=("mxfp8", "mxfp4")),
    "gfx1100": Architecture(),
    "gfx1200": _amd(_OCP, 6, 4)._replace(mixes=False),
    "gfx1201": _amd(_OCP, 6, 4)._replace(mixes=False),
}
NATIVE_SUMMED_BLOCKS = 0, 32, 64, 128
"""An FP8 matrix instruction sums at least 32 products, and a tile at most 128."""


def canonical_arch(name: str) -> str:
    """Accepts the spellings of other tools: "SM_90a", "gfx942:sramecc+:xnack-"."""
    name = name.strip().lower().split(":")[0]
    nvidia = re.fullmatch(r"sm_?(\d+)[af]?", name)
    return f"sm{nvidia[1]}" if nvidia else name


def dotted(version: Version) -> str:
    return ".".join(map(str, version))


def _microscaling(cast: Cast) -> str | None:
    if cast.scale == "nvfp4":
        return "nvfp4" if cast.block[1] == 16 else None
    standard = cast.byte_scales and cast.block[1] == 32 and not cast.element.fnuz
    return f"mxfp{cast.element.bits}" if standard else None


def microscaling(product: Product) -> str | None:
    """The standard format that both its sides have, if any: "mxfp8", "mxfp4" or "nvfp4"."""
    kind = _microscaling(product.lhs)
    return kind if kind == _microscaling(product.rhs) else None


def emulation_reason(arch: str, product: Product) -> str | None:
    """Why this product does not run on the low-precision matrix units of a known architecture."""
    lhs, rhs = product.lhs, product.rhs
    if kind := microscaling(product):
        known = kind in ARCHITECTURES[arch].microscaled
        return None if known else f"{arch} has no matrix instruction for {kind.upper()}"
    if reason := _cast_reason(arch, lhs) or _cast_reason(arch, rhs):
        return reason
    if lhs.format != rhs.format and not ARCHITECTURES[arch].mixes and any(lhs.block + rhs.block):
        return f"on {arch}, E5M2 times E4M3 is native only with one scale a tensor"
    return None


def _cast_reason(arch: str, cast: Cast) -> str | None:
    formats = ARCHITECTURES[arch].fp8
    if not formats:
        return f"{arch} has no FP8 matrix units"
    if cast.byte_scales or cast.packed:
        return "one-byte scales and FP4 are native only as MXFP8, MXFP4 or NVFP4, on both sides"
    if cast.format not in formats:
        return f"the matrix units of {arch} multiply {' and '.join(formats)}, not {cast.format}"
    if cast.block[1] not in NATIVE_SUMMED_BLOCKS:
        return f"a native block spans 32, 64, 128 or all of the summed axis, not {cast.block[1]}"
    return None


class Support(NamedTuple):
    """Whether a recipe runs on low-precision matrix units and, if not, why."""

    native: bool
    reason: str

    def __bool__(self) -> bool:
        return self.native


@dataclass(frozen=True)
class Capabilities:
    """What one architecture can do. Get one from `narrowcast.capabilities`."""

    arch: str
    _versions: Mapping[str, Version] | None = field(default=None, repr=False, hash=False)
    """The libraries found on this machine; None assumes that they are new enough."""
    _obstacle: str = field(default="", repr=False)
    """Why this machine's backend is not in use, if it is not."""

    def supports(self, recipe: Recipe) -> Support:
        reason = self._reason(self._adapt(check_recipe(recipe)))
        return Support(not reason, reason or "")

    def supports_bf16(self) -> Support:
        if self.arch == CPU:
            return Support(True, "")
        if self.arch not in ARCHITECTURES:
            return Support(False, self._unknown())
        native = ARCHITECTURES[self.arch].bf16
        return Support(native, "" if native else f"{self.arch} has no bfloat16 matrix units")

    def default_recipe(self) -> Recipe:
        return RECIPES["mxfp8" if self.supports(RECIPES["mxfp8"]) else "current"]

    def resolve(self, recipe: Recipe, emulate: bool = False) -> Plan:
        """The plan to run here. A GPU emulates only when `emulate` allows it; a CPU always does."""
        return self.admit(Setting.of(recipe, emulate))

    def admit(self, setting: Setting) -> Plan:
        plan = self._adapt(setting.plan)
        if not setting.emulate and self.arch != CPU and (reason := self._reason(plan)):
            names = [name for name, known in RECIPES.items() if self.supports(known)]
            raise UnsupportedError(
                f"{setting.label} is not native on {self.arch}: {reason}. "
                f"Native recipes: {', '.join(names) or 'none'}. "
                "Pass emulate=True to get the same numbers without the speed."
            )
        return plan

    @property
    def _fnuz(self) -> bool:
        return self.arch in ARCHITECTURES and ARCHITECTURES[self.arch].fp8 == _FNUZ

    def _turns(self, *plans: Plan) -> bool:
        """Whether a layer can do with fewer copies. No emulated product reads one turned."""
        products = [product for plan in plans for product in plan.products()]
        return (
            ARCHITECTURES.get(self.arch, Architecture()).any_layout
            and any((0, 0) in (product.lhs.block, product.rhs.block) for product in products)
            and not any(emulation_reason(self.arch, product) for product in products)
        )

    def _swizzled(self, plan: Plan) -> Plan:
        """With the scales of each row's own blocks written as this chip's BLAS reads them."""
        if "nvfp4" not in ARCHITECTURES.get(self.arch, Architecture()).microscaled:
            return plan

        def swizzled(product: Product | None) -> Product | None:
            if product is None or microscaling(product) not in ("mxfp8", "nvfp4"):
                return product
            sides = product.lhs, product.rhs
            lhs, rhs = (arranged(Swizzled, c) if c.block[0] == 1 else c for c in sides)
            return replace(product, lhs=lhs, rhs=rhs)

        fprop, dgrad, wgrad = map(swizzled, (plan.fprop, plan.dgrad, plan.wgrad))
        return replace(plan, fprop=fprop, dgrad=dgrad, wgrad=wgrad)

    def _adapt(self, recipe: Recipe) -> Plan:
        return recipe.plan().as_fnuz() if self._fnuz else recipe.plan()

    def _unknown(self) -> str:
        return f"unknown architecture {self.arch!r}; known ones are {', '.join(ARCHITECTURES)}"

    def _reason(self, plan: Plan) -> str | None:
        if self.arch == CPU:
            return "a CPU has no FP8 matrix units, so it emulates every recipe"
        if self.arch not in ARCHITECTURES:
            return self._unknown()
        for product in plan.products():
            if reason := emulation_reason(self.arch, product):
                return reason
        if self._obstacle or self._versions is None:
            return self._obstacle
        needs = dict(ARCHITECTURES[self.arch].needs)
        if "mxfp4" in map(microscaling, plan.products()):  # No BLAS takes it.
            needs["triton"] = ARCHITECTURES[self.arch].scaled_dot
        for library, oldest in needs.items():
            if (found := self._versions.get(library, ())) < oldest:
                return (
                    f"it needs {library} {dotted(oldest)} or newer; found {dotted(found) or 'none'}"
                )
        return None
