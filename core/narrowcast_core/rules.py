"""The recipe that makes exceptions by layer name."""

import functools
import hashlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from narrowcast_core.checks import check_choice
from narrowcast_core.plan import PRODUCTS, Plan, Product, Recipe, Setting, check_recipe
from narrowcast_core.value import Value

HIGH_PRECISION = Plan(None, None, None)


def _plan(recipe: Recipe | None, name: str = "") -> Plan:
    return HIGH_PRECISION if recipe is None else Setting.of(recipe, False).for_layer(name).plan


@dataclass(frozen=True)
class Rule:
    """Another recipe for some layers.

    Args:
        layers: a glob that must match a layer's whole name, such as "*.down_proj".
        recipe: None is high precision.
        products: one or more of "fprop", "dgrad" and "wgrad"; by default, all.
    """

    layers: str
    recipe: Recipe | None
    products: str | Iterable[str] = PRODUCTS

    def __post_init__(self) -> None:
        if not isinstance(self.layers, str):
            raise TypeError(f"layers must be a glob, such as '*.fc2'; got {self.layers!r}")
        if self.recipe is not None:
            check_recipe(self.recipe)
        several = isinstance(self.products, Iterable) and not isinstance(self.products, str)
        products = tuple(self.products) if several else (self.products,)
        for product in products or (products,):
            check_choice("each of a rule's products", product, PRODUCTS)
        object.__setattr__(self, "products", tuple(p for p in PRODUCTS if p in products))


@dataclass(frozen=True, eq=False)
class Rules(Recipe, Value):
    """A recipe with exceptions. Each product of a layer follows the first rule that names it.

    Args:
        default: for the products that no rule names. None is high precision.
    """

    default: Recipe | None
    rules: Iterable[Rule] = ()

    def __post_init__(self) -> None:
        if self.default is not None:
            check_recipe(self.default)
        rules = tuple(self.rules) if isinstance(self.rules, Iterable) else None
        if rules is None or not all(isinstance(rule, Rule) for rule in rules):
            raise TypeError(f"rules must be a list of Rule; got {self.rules!r}")
        object.__setattr__(self, "rules", rules)
        histories = {plan.history for plan in self._plans if plan.delayed}
        if len(histories) > 1:
            raise ValueError(
                f"a model's delayed scales all move by one rule; got {sorted(map(str, histories))}"
            )

    @functools.cached_property
    def _plans(self) -> list[Plan]:
        recipes = self.default, *(rule.recipe for rule in self.rules)
        return [HIGH_PRECISION if recipe is None else recipe.plan() for recipe in recipes]

    @functools.cached_property
    def name(self) -> str:
        """A user's recipe may not show its plan in its `repr`."""
        return hashlib.sha256(repr((self, self._plans)).encode()).hexdigest()

    def plan(self) -> Plan:
        """The default's. If only a rule has delayed scales, that rule's, since they need state."""
        return next((plan for plan in self._plans if plan.delayed), self._plans[0])

    def _plan_for(self, name: str) -> Plan:
        matching = [rule for rule in self.rules if fnmatchcase(name, rule.layers)]
        recipes = (
            next((rule.recipe for rule in matching if product in rule.products), self.default)
            for product in PRODUCTS
        )
        return _mixed(*(_plan(recipe, name) for recipe in recipes))

    def _check_names(self, names: Collection[str]) -> None:
        for rule in self.rules:
            if not any(fnmatchcase(name, rule.layers) for name in names):
                raise ValueError(
                    f"the rule for {rule.layers!r} matches no quantized layer. It must match a "
                    f"whole name, and these are like {sorted(names)[:4]}"
                )


def needs_name(setting: Setting) -> bool:
    """Whether a layer that has none could miss a rule that was meant for it."""
    rules = setting.by_name.rules if isinstance(setting.by_name, Rules) else ()
    return any(rule.layers != "*" for rule in rules)


def _mixed(first: Plan, second: Plan, third: Plan) -> Plan:
    """The forward product of the first, the dgrad of the second and the wgrad of the third."""
    fprop = first.fprop

    def following(product: Product | None, delayed: bool) -> Product | None:
        """Only the forward product records the amaxes of the input and the weight."""
        if product and product.rhs.delayed and not delayed:
            return replace(product, rhs=product.rhs.standalone(key=True))
        return product

    dgrad = following(second.dgrad, bool(fprop and fprop.rhs.delayed))
    wgrad = following(third.wgrad, bool(fprop and fprop.lhs.delayed))
    precise = [plan for plan, product in ((second, dgrad), (third, wgrad)) if not product]
    dequantizes = bool(fprop and precise) and all(plan.dequantize_saved for plan in precise)
    plan = Plan(fprop, dgrad, wgrad, dequantize_saved=dequantizes)
    plan = replace(plan, fp8_dpa=first.fp8_dpa, fp8_mha=first.fp8_mha)
    if plan.delayed:
        return replace(plan, history=next(p.history for p in (first, second, third) if p.delayed))
    return plan
