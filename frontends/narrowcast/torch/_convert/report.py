"""What `convert` did, by module name."""

import re
from collections import Counter
from dataclasses import dataclass

from narrowcast_core.plan import Recipe


@dataclass(frozen=True)
class Report:
    """What `convert` changed, and what it left.

    Attributes:
        recipe: the recipe that was bound.
        converted: the linear layers that it quantizes. A stack of experts counts as one.
        left: the other linear layers, each with the reason.
        fused: the decoder layers whose norm and MLP run as one.
        unfused: the other Llama-family decoder layers, each with the reason.
        unquantized: under `quantize_weights`, the converted layers whose weights stay in high
            precision, each with the reason.
    """

    recipe: Recipe
    converted: list[str]
    left: dict[str, str]
    fused: list[str]
    unfused: dict[str, str]
    unquantized: dict[str, str]

    def __str__(self) -> str:
        total = len(self.converted) + len(self.left)
        recipe = type(self.recipe).__name__
        rows = [
            *(("converted", name, "") for name in self.converted),
            *(("fused", name, "") for name in self.fused),
            *(("left", name, f": {why}") for name, why in self.left.items()),
            *(("unfused", name, f": {why}") for name, why in self.unfused.items()),
            *(("kept", name, f": {why}") for name, why in self.unquantized.items()),
        ]
        alike = Counter((verb, _any_index(name), why) for verb, name, why in rows)
        lines = {}
        for verb, name, why in rows:
            count = alike[key := (verb, _any_index(name), why)]
            shown = f"{key[1]} ({count})" if count > 1 else name or "the model"
            lines[key] = f"  {verb:9} {shown}{why}"
        title = f"{len(self.converted)} of {total} linear layers use {recipe}"
        return "\n".join([title, *lines.values()])


def _any_index(name: str) -> str:
    """An index below the top level becomes `*`."""
    return re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name)
