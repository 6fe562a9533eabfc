"""Comparing recipes, product by product, on one batch."""

import glob
import json
from collections.abc import Iterable, Sequence
from numbers import Real

from narrowcast._inspection.report import shown
from narrowcast._inspection.session import Call, Session
from narrowcast._text import table
from narrowcast_core.checks import check_flag, check_integer
from narrowcast_core.inspection.measures import Deviation
from narrowcast_core.plan import PRODUCTS, Recipe, Setting, check_recipe
from narrowcast_core.rules import Rule, Rules


class BaseAdvisor(Session):
    """Put it around one step, forward and backward, which it runs in high precision.

    It computes each product of each layer again under each recipe, from that step's own tensors.
    Entering it again adds another batch.

    Args:
        recipes: the most wanted first, which is usually the fastest.
        emulate: allows recipes that are not native on this GPU, which otherwise raise.
    """

    def __init__(self, recipes: Sequence[Recipe], *, emulate: bool = False) -> None:
        check_flag("emulate", emulate)
        if not isinstance(recipes, list | tuple) or not recipes:
            raise TypeError(f"recipes must be a list of one or more recipes; got {recipes!r}")
        self._recipes = tuple(map(check_recipe, recipes))
        self._settings = tuple(Setting.of(recipe, emulate) for recipe in self._recipes)
        Rules(None, [Rule("*", recipe) for recipe in self._recipes])  # They must go together.
        self._totals: dict[tuple[str, str, int], Deviation] = {}

    def _begin(self) -> tuple[Setting, ...]:
        return self._settings

    def _end(self, calls: Iterable[Call], failed: bool) -> None:
        if failed:
            return
        own = [
            (label.layer, label.product, int(label.format), each)
            for call in calls
            for label, measures in zip(*call, strict=True)
            for each in measures
        ]
        found = [item for text in self._gather(json.dumps(own)) for item in json.loads(text)]
        for layer, product, _, each in found:
            if Deviation(*each).nonfinite:
                raise ValueError(
                    f"even in high precision, the {product} of {layer!r} has an inf or NaN on this "
                    "batch; take another, or find the cause with an Inspector"
                )
        for layer, product, recipe, each in found:
            total = self._totals.get((layer, product, recipe), Deviation())
            self._totals[layer, product, recipe] = total.merged(Deviation(*each))

    @property
    def errors(self) -> dict[str, dict[str, tuple[float, ...]]]:
        """By layer and product, a relative error for each recipe."""
        if not self._totals:
            raise RuntimeError("no layer has been measured; run a step inside the Advisor first")
        found: dict[str, dict[str, tuple[float, ...]]] = {}
        for layer, product, _ in self._totals:
            each = (self._totals[layer, product, i] for i in range(len(self._recipes)))
            found.setdefault(layer, {})[product] = tuple(total.error for total in each)
        return found

    def rules(self, budget: float) -> Rules:
        """Gives each product the first recipe whose error is within `budget`, or high precision.

        A product that did not run follows its layer's forward product.
        """
        if isinstance(budget, bool) or not isinstance(budget, Real) or not 0 <= budget <= 1:
            raise ValueError(f"budget must be a relative error from 0 to 1; got {budget!r}")
        rules = []
        for layer, errors in self.errors.items():
            chosen: dict[int | None, list[str]] = {}
            for product in PRODUCTS:
                each = errors.get(product) or errors.get("fprop", (0.0,))
                first = next((i for i, error in enumerate(each) if error <= budget), None)
                chosen.setdefault(first, []).append(product)
            rules += [
                Rule(glob.escape(layer), None if i is None else self._recipes[i], products)
                for i, products in chosen.items()
                if i != 0
            ]
        return Rules(self._recipes[0], rules)

    def table(self, limit: int | None = 20) -> str:
        """The `limit` products that the first recipe harms most; with None, all."""
        if limit is not None:
            check_integer("limit", limit, 0, 2**63)
        found = [(layer, *item) for layer, each in self.errors.items() for item in each.items()]
        found.sort(key=lambda row: -row[2][0])
        lines = [
            [shown(layer), product, *(f"{error:.2%}" for error in errors)]
            for layer, product, errors in found[:limit]
        ]
        return table([["layer", "product", *(each.label for each in self._settings)], *lines])
