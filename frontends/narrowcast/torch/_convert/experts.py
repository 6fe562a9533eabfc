"""Runs Hugging Face's stacked experts as one grouped MLP."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, functional
from torch.nn.utils.parametrize import is_parametrized

from narrowcast.torch import _grouped, _routing
from narrowcast.torch._autocast import is_idle
from narrowcast.torch._convert.layers import Converted, stock_class
from narrowcast.torch._convert.llama import GATED
from narrowcast_core.checks import UnsupportedError
from narrowcast_core.ops.grouped.slabs import MAX_GROUPS

STACKS = "gate_up_proj", "down_proj"
"""`[experts, 2 * inner, hidden]`, the gate's rows first, and `[experts, hidden, inner]`."""

_HOME = "transformers.integrations.moe"
_DECLARED = {
    "has_gate": (True, "its experts have no gate"),
    "has_bias": (False, "its experts have biases"),
    "is_transposed": (False, "its weights are transposed"),
    "is_concatenated": (True, "its gate and up rows are interleaved"),
    "has_post_expert_norm": (False, "its experts end in a norm"),
}
"""What transformers' own grouped products go by: the value needed, and what another means."""


def stacks_in(module: Module) -> dict[str, Any]:
    """Its own parameters. A parametrized one is not computed, which could change the module."""
    found = dict(module.named_parameters(recurse=False))
    if is_parametrized(module):
        lists: Any = module.parametrizations
        found |= {key: next(each.parameters(), None) for key, each in lists.items()}
    return found


def stack_names(path: str) -> dict[str, str]:
    """What recipes call the two products of the experts at `path`."""
    return {key: f"{path}.{key}".lstrip(".") for key in STACKS}


def _is_from_home(function: Any) -> bool:
    """`functools.wraps` hides a wrapper's module, but not its globals."""
    return getattr(function, "__globals__", {}).get("__name__") == _HOME


def is_stacked(module: Module) -> bool:
    """Whether it holds a layer's experts, whether or not they can be converted."""
    stock = stock_class(module)
    if "is_concatenated" in vars(module):
        return True
    named = stock.__module__.startswith("transformers") and "Expert" in stock.__name__
    return bool(named and any(x is not None and x.dim() == 3 for x in stacks_in(module).values()))


def _activation(module: Any) -> str | None:
    act_fn = module.act_fn
    return "swiglu" if act_fn is functional.silu else GATED.get(type(act_fn).__name__)


def obstacle(module: Any) -> str | None:
    """Why the grouped MLP would not compute what this module does."""
    stock, stacks = stock_class(module), stacks_in(module)
    if not _is_from_home(stock.forward):
        return f"{stock.__name__} has its own forward"
    for flag, (needed, otherwise) in _DECLARED.items():
        if getattr(module, flag, needed) != needed:
            return otherwise
    if not _is_from_home(getattr(module._apply_gate, "__func__", None)):
        return f"{stock.__name__} has its own gating"
    if _activation(module) is None:
        return f"{type(module.act_fn).__name__} has no fused form"
    if stacks.keys() != {*STACKS} or any(x is None or x.dim() != 3 for x in stacks.values()):
        return f"its parameters are not just {' and '.join(STACKS)}"
    groups, hidden, inner = stacks["down_proj"].shape
    if stacks["gate_up_proj"].shape != (groups, 2 * inner, hidden):
        return "gate_up_proj's shape does not go with down_proj's"
    return f"it has more than {MAX_GROUPS} experts" if groups > MAX_GROUPS else None


@contextlib.contextmanager
def with_features(module: Module) -> Iterator[None]:
    """Lends it the widths of its input and output, which `skip`'s predicates ask of any layer."""
    lent = {"in_features", "out_features"} - vars(module).keys()
    vars(module).update(dict.fromkeys(lent, stacks_in(module)["down_proj"].shape[1]))
    try:
        yield
    finally:
        for key in lent:
            del vars(module)[key]


class ConvertedExperts(Converted):
    """The state has the rows of each expert's first product, and then those of its second."""

    gate_up_proj: Tensor
    down_proj: Tensor
    _narrowcast_name: str
    _is_grouped = True

    @property
    def products(self) -> int:  # type: ignore[override]
        return len(STACKS) * len(stacks_in(self)["down_proj"])

    def _product_names(self) -> dict[str, str]:
        return stack_names(self._narrowcast_name)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if is_idle():
            return self._stock.forward(self, hidden_states, top_k_index, top_k_weights)  # type: ignore[no-any-return]
        if (activation := _activation(self)) is None:
            raise UnsupportedError(
                f"the experts' act_fn is now a {type(self.act_fn).__name__}, which has no fused "
                "form; convert the model again"
            )
        x, first, second = hidden_states, self.gate_up_proj, self.down_proj
        if x.is_meta or not torch.is_autocast_enabled(x.device.type):
            x = x.to(first.dtype)
        if getattr(self, "_is_expert_parallel", False):  # One past the last is another rank's.
            top_k_index = torch.where(top_k_index == len(first), -1, top_k_index)
        slots, sizes = _routing.sort_by_expert(top_k_index, len(first))
        rows, probs = _routing.spread(x, slots, slots.numel(), top_k_weights)
        y = _grouped.grouped(self, rows, sizes, [[first], [second]], None, probs, (activation, ()))
        return _routing.collect(y, slots)[0].to(hidden_states.dtype)  # type: ignore[no-any-return]

    def extra_repr(self) -> str:
        return f"recipe={type(self._narrowcast_binding.recipe).__name__}"
