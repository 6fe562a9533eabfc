"""What the layers that are made of other layers share."""

from typing import Any

import torch

from narrowcast.torch.module import LayerNorm, RMSNorm

NORMS = {"LayerNorm": LayerNorm, "RMSNorm": RMSNorm}


def child_name(name: str | None, child: str) -> str | None:
    return None if name is None else f"{name}.{child}"


def given_or(given: Any, default: Any) -> Any:
    return default if given is None else given


class Composite(torch.nn.Module):
    def reset_parameters(self) -> None:
        """Initialises the layers inside. Those still on "meta" get the default device."""
        for child in self.children():
            if reset := getattr(child, "reset_parameters", None):
                reset()

    def set_context_parallel_group(self, *arguments: Any, **keywords: Any) -> None:
        """Passes them on to each `DotProductAttention` inside."""
        for child in self.children():
            if setter := getattr(child, "set_context_parallel_group", None):
                setter(*arguments, **keywords)
