"""Measures a language model's perplexity under each recipe, on windows spread through a text."""

import math
from typing import Any

import _inputs
import torch

import narrowcast as nc


def perplexity(model: Any, windows: torch.Tensor) -> float:
    losses = [model(row, labels=row, use_cache=False).loss for row in windows[:, None]]
    return math.exp(torch.stack(losses).mean())


def main() -> None:
    parser = _inputs.parser(__doc__, length=1024)
    parser.add_argument("--windows", type=_inputs.positive, default=12, help="default: 12")
    parser.add_argument(
        "--recipes",
        nargs="+",
        choices=_inputs.RECIPES,
        default=_inputs.RECIPES,
        help="default: all",
    )
    arguments = parser.parse_args()
    count = arguments.windows
    model, _, rows = _inputs.load(arguments, count + 1)
    windows = rows[torch.arange(count) * (len(rows) - 1) // count].to(model.device)

    # Frozen, and not under `no_grad`: delayed scales move only while gradients are enabled.
    model.requires_grad_(False)
    original = perplexity(model, windows)
    print(f"perplexity over {count} windows of {arguments.length} tokens")
    print(f"original {original:8.2f}", flush=True)
    for name in arguments.recipes:
        recipe = _inputs.RECIPES[name]
        nc.torch.convert(model, recipe, emulate=True)
        if recipe.plan().delayed:  # Its scales start at 1. The last window is not a measured one.
            perplexity(model, rows[-1:].to(model.device))
        found = perplexity(model, windows)
        print(f"{name:8} {found:8.2f} {found / original - 1:+7.1%}", flush=True)


if __name__ == "__main__":
    main()
