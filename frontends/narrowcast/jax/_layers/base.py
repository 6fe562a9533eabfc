"""What a layer's definition asks of Linen or NNX.

A definition is a dataclass of options, with `_parts`, which lists its parameters and children, and
`__call__`. A module inherits from a definition and from its framework's `Module`.
"""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

from narrowcast.jax import _state
from narrowcast.jax._autocast import active, for_layer
from narrowcast.jax._quantized import dequantized
from narrowcast.jax.quantize import QuantizerSet
from narrowcast_core.host import Array
from narrowcast_core.plan import Setting

Initializer: TypeAlias = Callable[..., Array]
Axes: TypeAlias = tuple[Any, ...]
"""For each axis: a logical name, or None."""

_NAMES = {"": "", "_0": "fc1", "_1": "fc2"}
"""By a product's suffix: what its name adds to the layer's, as in PyTorch."""


class Parameter(NamedTuple):
    shape: tuple[int, ...]
    initializer: Initializer
    axes: Axes
    advice: str = ""
    """For one who gives it in another shape."""


class Child(NamedTuple):
    """`widths` are the arguments of its `_parts`. It takes its parent's `dtype`."""

    definition: Any
    widths: tuple[Any, ...]
    options: Mapping[str, Any]

    def module(self, framework: type) -> Any:
        return next(cls for cls in self.definition.__subclasses__() if issubclass(cls, framework))


Parts: TypeAlias = dict[str, Parameter | Child]


class Layer:
    _products: ClassVar[tuple[str, ...]] = ()
    """For each quantized product, the suffix of its delayed state's names."""

    def __post_init__(self) -> None:
        """Checks the options."""

    def _parts(self, *widths: Any) -> Parts:
        """The parameters and children, for inputs of these widths."""
        return {}

    def _dropout_stream(self) -> str | None:
        """The RNG stream of the layer's own dropout, if it has any."""
        return None

    def _setting(self) -> Setting | None:
        return active()

    @abc.abstractmethod
    def _bind(self, parts: Parts) -> dict[str, Any]:
        """Each parameter's value, and each child's module."""

    @abc.abstractmethod
    def _operand(self, x: Any) -> Any:
        """`x`, in the dtype of the computation. If it is quantized it stays so."""

    def _input(self, x: Any) -> Array:
        return dequantized(self._operand(x))

    def _kernels(self) -> dict[str, int]:
        """The parameters that products read, and how many leading axes of each they sum."""
        return {}

    def _groups(self) -> tuple[int, ...]:
        """The leading axis of its kernels and delayed state, if its products are grouped."""
        return ()

    @abc.abstractmethod
    def _delayed_state(self, names: Mapping[str, str], length: int) -> _state.State:
        """One product's state, from the variables with these names."""

    @abc.abstractmethod
    def _rounding_key(self) -> Array:
        """The next key of the stream "sr_rng"; None without one."""

    @abc.abstractmethod
    def _random_key(self, stream: str) -> Array:
        """The next key of `_dropout_stream`."""

    def _is_deterministic(self, deterministic: bool | None) -> bool:
        return bool(deterministic)

    def _dropout_key(self, deterministic: bool | None) -> Array:
        """None if nothing is to be dropped."""
        stream = self._dropout_stream()
        if stream is None or self._is_deterministic(deterministic):
            return None
        return self._random_key(stream)

    @abc.abstractmethod
    def _path(self) -> str | None:
        """In the model, with dots between its parts. None if the layer cannot tell."""

    def _named(self, suffix: str) -> tuple[Setting | None, str]:
        """One product's recipe and name."""
        setting, path = self._setting(), self._path()
        name = ".".join(filter(None, (path, _NAMES[suffix])))
        return setting and for_layer(setting, None if path is None else name), name

    def _quantizers(self, suffix: str = "") -> QuantizerSet:
        (setting, name), state = self._named(suffix), None
        if setting and setting.plan.delayed:
            state = self._delayed_state(_state.variable_names(suffix), setting.plan.history.length)
        return QuantizerSet(setting, state, name)

    def _sr_rng(self) -> Array:
        settings = (self._named(suffix)[0] for suffix in self._products)
        return self._rounding_key() if any(s and s.plan.stochastic for s in settings) else None


def as_tuple(value: int | Sequence[int]) -> tuple[int, ...]:
    return tuple(value) if isinstance(value, Sequence) else (value,)
