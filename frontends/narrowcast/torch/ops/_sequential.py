"""The container that fuses."""

from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor

from narrowcast.torch.ops import _fuser


class Sequential(torch.nn.Sequential):
    """As `torch.nn.Sequential`, but neighbouring operations are fused as they run.

    It takes ordinary modules too. Those, and ops that have hooks, are called on their own.
    """

    def forward(self, input: Tensor, *extra_inputs: Any) -> Any:
        """The extra inputs go, in order, to the ops that take them.

        Returns the output or, if any op has extra outputs, `(output, *extra_outputs)`.
        """
        return _fuser.run(self, input, extra_inputs)

    def explain(self) -> str:
        """What is fused under the recipe that is in force, with a line for each step."""
        return "\n".join(step.describe() for step in _fuser.steps_of(self))

    def reset_parameters(self) -> None:
        """Initialises the modules inside. Ops still on "meta" get the default device."""
        for child in self.children():
            if reset := getattr(child, "reset_parameters", None):
                reset()

    def __add__(self, other: Iterable[torch.nn.Module]) -> "Sequential":
        return Sequential(*self, *other)

    def __iadd__(self, other: Iterable[torch.nn.Module]) -> Self:
        return self.extend(list(other))

    def __mul__(self, other: int) -> "Sequential":
        return Sequential(*super().__mul__(other))
