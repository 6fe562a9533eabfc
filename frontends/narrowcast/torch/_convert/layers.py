"""Converts a layer by changing its class, so that whatever refers to it or hangs on it holds."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn import Module
from torch.nn.utils import parametrize

from narrowcast.torch import _functional
from narrowcast.torch._autocast import is_idle
from narrowcast.torch._callers import DCP, caller
from narrowcast.torch._convert.binding import Binding, call_bound
from narrowcast.torch.module._scaled import Scaled
from narrowcast.torch.module._weights import QuantizedWeights
from narrowcast_core.checks import UnsupportedError
from narrowcast_core.numerics.delayed import FITTED


class _IfSaved:
    """`set_state_dict` demands an `_extra_state` of any module whose class has this method."""

    def __get__(self, module: Module | None, kind: type) -> Any:
        call = caller(DCP, "recurse")
        owner = Module if call and not call["module"]._saves_scales() else Scaled
        return owner.get_extra_state.__get__(module, kind)


class Converted(Scaled):
    """A mixin, put in front of the stock class in a subclass of the same name."""

    products: ClassVar[int] = 1
    _stock: ClassVar[type[Module]]
    _narrowcast_binding: Binding
    get_extra_state = _IfSaved()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """`type(layer)(...)` gives a stock layer."""
        self.__class__ = self._stock  # type: ignore[assignment]
        type(self).__init__(self, *args, **kwargs)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not self._saves_scales():
            del destination[f"{prefix}_extra_state"]

    def _saves_scales(self) -> bool:
        """If the bound recipe has them, or an `autocast` has moved them."""
        state = self._scaling
        return bool(
            self._narrowcast_binding.width or (not state.is_meta and state[:, FITTED].any())
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle cannot find the class by its name."""
        reduced = super().__reduce_ex__(max(protocol, 2))
        if "_stock" not in vars(type(self)):
            return reduced
        return _blank, type(self).__bases__, *reduced[2:]


def _on_values(function: Callable[[Tensor], Tensor], x: Any) -> Tensor:
    """`nn.Linear` takes nested tensors too."""
    if x.layout is not torch.jagged or x._ragged_idx != 1 or x.lengths() is not None:
        raise UnsupportedError(
            "a converted layer takes a nested tensor only if it is jagged, contiguous and ragged "
            "along axis 1; pad it, or skip this layer"
        )
    return torch.nested.nested_tensor_from_jagged(
        function(x.values()), x.offsets(), None, 1, x._maybe_min_seqlen, x._maybe_max_seqlen
    )


class ConvertedLinear(Converted, QuantizedWeights):
    weight: Tensor
    bias: Tensor | None
    _narrowcast_name: str

    def _product_names(self) -> dict[str, str]:
        return {"weight": self._narrowcast_name}

    def forward(self, input: Tensor) -> Tensor:
        return call_bound(self, self._product, input)

    def _matrix(self) -> Tensor:
        return self.weight

    def _product(self, x: Tensor) -> Tensor:
        if is_idle() and not isinstance(x, DTensor):
            return self._stock.forward(self, x)  # type: ignore[no-any-return]
        if isinstance(x, Tensor) and x.is_nested:
            return _on_values(self._product, x)
        bias = self.bias
        return _functional.dense(self, x, [self._matrix()], None if bias is None else [bias])

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={type(self._narrowcast_binding.recipe).__name__}"


class ConvertedConv1D(ConvertedLinear):
    """Hugging Face's name for a linear layer whose weight is `[in, out]`, as in GPT-2."""

    def _matrix(self) -> Tensor:
        return self.weight.T


@functools.cache
def _subclass(mixin: Any, stock: Any) -> type[Converted]:
    """Libraries pick layers to wrap, shard or initialise by their class's name, so it is kept."""
    return type(stock.__name__, (mixin, stock), {"_stock": stock, "__module__": __name__})


def _blank(mixin: Any, stock: Any) -> Converted:
    return object.__new__(_subclass(mixin, stock))


def stock_class(module: Module) -> Any:
    """The class that it would have without us and without parametrizations."""
    own = parametrize.type_before_parametrizations(module)
    return vars(own).get("_stock", own)


def class_for(module: Module, mixin: Any) -> type[Module]:
    """Its class with `mixin`, or with none."""
    if mixin and isinstance(module, mixin):
        return type(module)
    base: type[Module] = _subclass(mixin, stock_class(module)) if mixin else stock_class(module)
    if not mixin and issubclass(base, Converted):
        raise ValueError(
            f"skip cannot undo the conversion of a {base.__name__}, whose class was changed "
            "afterwards; give skip to the first convert"
        )
    if parametrize.is_parametrized(module):  # Removing them drops the topmost class.
        return type(type(module).__name__, (base,), dict(vars(type(module))))
    return base


def has_own_forward(module: Module) -> bool:
    """Whether the instance's `forward` hides its class's. Accelerate's wrapper calls the latter."""
    own = vars(module).get("_old_forward" if "_hf_hook" in vars(module) else "forward")
    return own is not None and getattr(own, "__func__", None) is not type(module).forward


def change_class(module: Module, new: type[Module]) -> None:
    """Accelerate keeps the bound `forward`, and leaves it on the instance when it unwraps."""
    held = [
        name
        for name in ("forward", "_old_forward")
        if getattr(vars(module).get(name), "__func__", None) is type(module).forward
    ]
    module.__class__ = new
    for name in held:
        vars(module)[name] = new.forward.__get__(module)


def device_of(module: Module) -> torch.device:
    return next(module.parameters()).device
