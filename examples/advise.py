"""Finds the layers of a language model that a recipe hurts, and rules that spare them.

It inspects one step under the first recipe, asks the advisor about the same window of text, and
measures each budget's rules by perplexity on other windows.
"""

import collections
import math
from typing import Any

import _arguments
import _inputs
import torch

import narrowcast.torch as te
from narrowcast.recipe import Recipe


def loss(model: Any, window: torch.Tensor) -> Any:
    return model(window[None], labels=window[None], use_cache=False).loss


@torch.no_grad()
def perplexity(model: Any, recipe: Recipe | None, windows: torch.Tensor) -> float:
    with te.autocast(recipe is not None, recipe=recipe, emulate=True):
        return math.exp(torch.stack([loss(model, window) for window in windows]).mean())


def main() -> None:
    parser = _inputs.parser(__doc__, length=256)
    choices = [name for name in _arguments.RECIPES if name != "delayed"]  # It needs a warm-up.
    parser.add_argument("--recipes", nargs="+", choices=choices, default=["nvfp4", "block"])
    parser.add_argument("--budgets", nargs="+", type=float, default=[0.2, 0.15, 0.1])
    parser.add_argument("--windows", type=_arguments.positive, default=4, help="default: 4")
    parser.add_argument("--plot", help="a file for the inspection's picture")
    arguments = parser.parse_args()
    if not all(0 <= budget <= 1 for budget in arguments.budgets):
        _arguments.fail(f"--budgets are relative errors from 0 to 1; got {arguments.budgets}")
    count, recipes = arguments.windows, [_arguments.RECIPES[name] for name in arguments.recipes]
    model, _, rows = _inputs.load(arguments, count + 1)
    batch, *others = rows[torch.arange(count + 1) * len(rows) // (count + 1)].to(model.device)
    windows = torch.stack(others)
    torch.manual_seed(0)
    te.convert(model, recipes[0], emulate=True)

    with te.Inspector(model) as inspector:
        loss(model, batch).backward()
    print(inspector.report.table(6), end="\n\n", flush=True)
    if arguments.plot:
        inspector.plot(arguments.plot)

    with te.Advisor(model, recipes, emulate=True) as advisor:
        loss(model, batch).backward()
    print(advisor.table(6), end="\n\n", flush=True)

    print(f"perplexity over {count} windows of {arguments.length} tokens; forward products changed")
    print(f"{'original':12} {perplexity(model, None, windows):8.2f}", flush=True)
    for name, recipe in zip(arguments.recipes, recipes, strict=True):
        print(f"{name:12} {perplexity(model, recipe, windows):8.2f}", flush=True)
    names: dict[Any, str] = dict(
        zip([*recipes, None], [*arguments.recipes, "high precision"], strict=True)
    )
    for budget in arguments.budgets:
        rules = advisor.rules(budget)
        moved = collections.Counter(names[r.recipe] for r in rules.rules if "fprop" in r.products)
        changes = ", ".join(f"{n} to {name}" for name, n in moved.items()) or "none"
        found = perplexity(model, rules, windows)
        print(
            f"{f'budget {budget}':12} {found:8.2f}  of {len(advisor.errors)}: {changes}", flush=True
        )


if __name__ == "__main__":
    main()
