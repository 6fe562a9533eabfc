"""A user's functions, held so that they never stop a model from being copied or saved."""

import pickle
from collections.abc import Callable
from typing import Any, NoReturn, Self

from torch import Tensor


def _lost(_: Tensor) -> NoReturn:
    raise RuntimeError(
        "this layer's init_method could not be saved with it, as a lambda or a local function "
        "cannot; build a new layer to initialise it again"
    )


def _lost_tracker() -> NoReturn:
    raise RuntimeError(
        "this layer's get_rng_state_tracker could not be saved with it, as a lambda or a local "
        "function cannot; build a new layer, and load this one's state dict"
    )


class _Held:
    def __init__(self, function: Callable[..., Any], name: str, job: str) -> None:
        if not callable(function):
            raise TypeError(f"{name} must be a function that {job}; got {function!r}")
        self._function = function

    def __call__(self, *arguments: Any) -> Any:
        return self._function(*arguments)

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def _reduce(self, lost: Callable[..., Any]) -> tuple[Any, ...]:
        try:
            pickle.dumps(self._function)
        except (pickle.PicklingError, AttributeError, TypeError):
            return type(self), (lost,)
        return type(self), (self._function,)


class Initializer(_Held):
    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        super().__init__(function, "init_method", "fills a tensor")

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduce(_lost)


class TrackerGetter(_Held):
    def __init__(self, function: Callable[[], Any]) -> None:
        super().__init__(function, "get_rng_state_tracker", "returns a CudaRNGStatesTracker")

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduce(_lost_tracker)
