"""What a recipe comes down to: a Cast for each operand of a linear layer's three products."""

from __future__ import annotations

import abc
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, NamedTuple

from narrowcast_core.cast import Cast
from narrowcast_core.checks import UnsupportedError, check_flag
from narrowcast_core.numerics.delayed import History
from narrowcast_core.value import Value

PRODUCTS = "fprop", "dgrad", "wgrad"


def _check_type(name: str, value: object, kind: type, optional: bool = False) -> None:
    if not isinstance(value, kind) and not (optional and value is None):
        raise TypeError(f"{name} must be a {kind.__name__}{' or None' * optional}; got {value!r}")


@dataclass(frozen=True)
class Product:
    """`lhs @ rhs.T`. Each Cast sees its operand as `[kept axis, summed axis]`.

    So a block of (1, 128) is 128 values along the summed axis, in all three products.
    `fast_accumulate` lets Ada and Hopper leave the whole sum in their narrow FP8 accumulator.
    """

    lhs: Cast
    rhs: Cast
    fast_accumulate: bool = False

    def __post_init__(self) -> None:
        _check_type("lhs", self.lhs, Cast)
        _check_type("rhs", self.rhs, Cast)
        check_flag("fast_accumulate", self.fast_accumulate)
        if self.lhs.hadamard != self.rhs.hadamard:
            raise ValueError(
                "a Hadamard transform cancels only if both operands have the same one; "
                f"got {self.lhs.hadamard!r} and {self.rhs.hadamard!r}"
            )

    def swapped(self) -> Product:
        return replace(self, lhs=self.rhs, rhs=self.lhs)

    def as_fnuz(self) -> Product:
        return replace(self, lhs=self.lhs.adapted(True), rhs=self.rhs.adapted(True))


class Recipe(abc.ABC):
    """Anything that says how linear layers are quantized."""

    @abc.abstractmethod
    def plan(self) -> Plan:
        """The recipe's casts, before they are adapted to an architecture."""


@dataclass(frozen=True, eq=False)
class Plan(Recipe, Value):
    """A recipe spelled out, for input `X`, weight `W` and output gradient `G`.

    Args:
        fprop: `Y = X @ W.T`; its operands are X, then W. None computes it in high precision.
        dgrad: `dX = G @ W`; G, then W. None computes it in high precision.
        wgrad: `dW = G.T @ X`; G, then X. None computes it in high precision.
        history: how the scales of delayed casts are updated.
        dequantize_saved: high-precision gradients use fprop's operands, dequantized, instead of
            the originals.
        fp8_dpa: attention's own two products are in FP8, in the forward pass.
        fp8_mha: the same, and attention saves its output as codes too.
    """

    fprop: Product | None
    dgrad: Product | None
    wgrad: Product | None
    _: KW_ONLY
    history: History = History()  # noqa: RUF009 (frozen)
    dequantize_saved: bool = False
    fp8_dpa: bool = False
    fp8_mha: bool = False

    def __post_init__(self) -> None:
        _check_type("fprop", self.fprop, Product, optional=True)
        _check_type("dgrad", self.dgrad, Product, optional=True)
        _check_type("wgrad", self.wgrad, Product, optional=True)
        _check_type("history", self.history, History)
        for flag in "dequantize_saved", "fp8_dpa", "fp8_mha":
            check_flag(flag, getattr(self, flag))
        object.__setattr__(self, "fp8_dpa", self.fp8_dpa or self.fp8_mha)
        if self.dequantize_saved and self.dgrad and self.wgrad:
            raise ValueError("dequantize_saved=True needs dgrad or wgrad to be None")
        if self.dequantize_saved and not self.fprop:
            raise ValueError("dequantize_saved=True needs a quantized fprop")
        if self.history != History() and not self.delayed:
            raise ValueError(f"history={self.history} needs a Cast with scale='delayed'")

        (x, _), (w, _), _ = self.pairs()
        for name, product, forward in ("dgrad", self.dgrad, w), ("wgrad", self.wgrad, x):
            # Otherwise a pass that needs no gradient, like a checkpoint's first, would see no amax.
            if product and product.rhs.delayed and not (forward and forward.delayed):
                raise ValueError(
                    f"{name}.rhs can be delayed only if fprop's cast of that tensor is"
                )

    def plan(self) -> Plan:
        return self

    @property
    def _forward(self) -> Product:
        """`fprop`, for what stores or sends its operands as codes."""
        if self.fprop is None:
            raise UnsupportedError(
                "this needs the codes of a forward product, which the recipe leaves in high "
                "precision; give a recipe that quantizes it"
            )
        return self.fprop

    def products(self) -> Iterator[Product]:
        return filter(None, (self.fprop, self.dgrad, self.wgrad))

    def casts(self) -> Iterator[Cast]:
        return (cast for product in self.products() for cast in (product.lhs, product.rhs))

    def pairs(
        self, dx: bool = True, dw: bool = True
    ) -> tuple[tuple[Cast | None, Cast | None], ...]:
        """For X, W and G: its Cast as it is, and transposed, given which gradients are wanted."""
        g, w_t = (self.dgrad.lhs, self.dgrad.rhs) if self.dgrad and dx else (None, None)
        g_t, x_t = (self.wgrad.lhs, self.wgrad.rhs) if self.wgrad and dw else (None, None)
        x, w = (self.fprop.lhs, self.fprop.rhs) if self.fprop else (None, None)
        return (x, x_t), (w, w_t), (g, g_t)

    @property
    def delayed(self) -> bool:
        return any(cast.delayed for cast in self.casts())

    @property
    def stochastic(self) -> bool:
        return any(cast.stochastic for cast in self.casts())

    def as_fnuz(self) -> Plan:
        fprop, dgrad, wgrad = (p and p.as_fnuz() for p in (self.fprop, self.dgrad, self.wgrad))
        return replace(self, fprop=fprop, dgrad=dgrad, wgrad=wgrad)


class Setting(NamedTuple):
    """A recipe as it stood when it was chosen. It is hashable, whatever the user's class is."""

    plan: Plan
    label: str
    emulate: bool
    by_name: Any = None
    """The recipe, if its plan depends on the layer's name."""

    @staticmethod
    def of(recipe: Recipe, emulate: bool) -> Setting:
        plan = recipe.plan()
        _check_type("what a recipe's plan() returns", plan, Plan)
        by_name = recipe if hasattr(recipe, "_plan_for") else None
        return Setting(plan, type(recipe).__name__, emulate, by_name)

    def for_layer(self, name: str) -> Setting:
        if self.by_name is None:
            return self
        return Setting(self.by_name._plan_for(name), self.label, self.emulate)


def check_recipe(recipe: object) -> Recipe:
    if not isinstance(recipe, Recipe):
        raise TypeError(
            f"recipe must be an instance from narrowcast.recipe, such as Float8CurrentScaling(); "
            f"got {recipe!r}"
        )
    return recipe
