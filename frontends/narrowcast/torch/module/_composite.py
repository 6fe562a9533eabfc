"""What the layers that are made of other layers share."""

from typing import Any

from narrowcast.torch.module import LayerNorm, RMSNorm
from narrowcast.torch.module._parallel import Member

NORMS = {"LayerNorm": LayerNorm, "RMSNorm": RMSNorm}


def child_name(name: str | None, child: str) -> str | None:
    return None if name is None else f"{name}.{child}"


def given_or(given: Any, default: Any) -> Any:
    return default if given is None else given


class Composite(Member):
    def _parallelism(self) -> dict[str, Any]:
        """The arguments that put a layer inside in the same group."""
        return {
            "tp_group": self.tp_group,
            "tp_size": self.tp_size,
            "sequence_parallel": self.sequence_parallel,
            "get_rng_state_tracker": self.get_rng_state_tracker,
        }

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
