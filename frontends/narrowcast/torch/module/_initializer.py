"""A user's `init_method`, held so that it never stops a model from being saved."""

import pickle
from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor


def _lost(_: Tensor) -> NoReturn:
    raise RuntimeError(
        "this layer's init_method could not be saved with it, as a lambda or a local function "
        "cannot; build a new layer to initialise it again"
    )


class Initializer:
    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        if not callable(function):
            raise TypeError(f"init_method must be a function that fills a tensor; got {function!r}")
        self._function = function

    def __call__(self, weight: Tensor) -> None:
        self._function(weight)

    def __deepcopy__(self, memo: Any) -> "Initializer":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            pickle.dumps(self._function)
        except (pickle.PicklingError, AttributeError, TypeError):
            return Initializer, (_lost,)
        return Initializer, (self._function,)
