"""Gives a layer's definition the variables and the RNG streams of NNX."""

import inspect
from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from flax.core import FrozenDict
from flax.linen import logical_to_mesh_axes
from jax.sharding import PartitionSpec

from narrowcast.jax import _state
from narrowcast.jax._constraints import entries_for
from narrowcast.jax._layers.attention import DotProductAttention as Attention
from narrowcast.jax._layers.base import Child, Layer, Parameter, Parts
from narrowcast.jax._operands import as_operand
from narrowcast_core.host import Array
from narrowcast_core.numerics.delayed import DEFAULT_LENGTH

_M = TypeVar("_M", bound=nnx.Module)


def _hashable(option: Any) -> Any:
    if isinstance(option, list):
        return tuple(option)
    return FrozenDict(option) if isinstance(option, dict) else option


def _parameter(name: str, part: Parameter, dtype: Any, rngs: nnx.Rngs) -> nnx.Param[Array]:
    """As in Linen, logical axis names matter only if there are rules for them."""
    initializer, spec = part.initializer, tuple(logical_to_mesh_axes(part.axes) or ())
    if not jax.sharding.get_abstract_mesh().empty:
        entries = entries_for(repr(name), part.shape, part.axes)
        spec = tuple(PartitionSpec(*(entry or None for entry in entries)))
    if any(spec):
        initializer = nnx.with_partitioning(initializer, spec)
    return nnx.Param(initializer(rngs.params(), part.shape, dtype))


class Module(nnx.Module, Layer):
    """Comes first among a module's bases, and the definition second."""

    dtype: Any
    _narrowcast_name: str

    def __init_subclass__(cls, **options: Any) -> None:
        definition = cls.__bases__[-1]
        if issubclass(definition, Layer) and not issubclass(definition, nnx.Module):
            texts = filter(None, (definition.__doc__, cls.__doc__))
            cls.__doc__ = "\n\n".join(map(inspect.cleandoc, texts))
        super().__init_subclass__(**options)

    @classmethod
    def _with_widths(cls, widths: tuple[Any, ...], **options: Any) -> "Module":
        return cls(*widths, **options)

    def _build(
        self,
        widths: tuple[Any, ...],
        *arguments: Any,
        rngs: nnx.Rngs | None = None,
        dtype: Any = None,
        param_dtype: Any = jnp.float32,
        **options: Any,
    ) -> None:
        """Sets the definition's options, and makes all that it holds."""
        options = {name: _hashable(value) for name, value in options.items()}
        super().__init__(*map(_hashable, arguments), **options)
        self.dtype, self.deterministic = dtype, False
        parts, stream = self._parts(*widths), self._dropout_stream()
        rngs = self._checked_rngs(rngs) if parts or stream or rngs is not None else nnx.Rngs()
        for name, part in parts.items():
            if isinstance(part, Child):
                held = part.module(Module)._with_widths(
                    part.widths, **part.options, dtype=dtype, param_dtype=param_dtype, rngs=rngs
                )
            else:
                held = _parameter(name, part, param_dtype, rngs)
            setattr(self, name, nnx.data(held))
        if stream:
            self.dropout_rngs = rngs[stream].fork()
        self._add_state(rngs)
        # Initialisers are often closures, which would make equal layers unequal to `jit`.
        given = inspect.signature(super().__init__).bind(*arguments, **options).arguments
        for name, value in given.items():
            if name.endswith("_init") and callable(value):
                delattr(self, name)

    def _checked_rngs(self, rngs: object) -> nnx.Rngs:
        if not isinstance(rngs, nnx.Rngs):
            raise TypeError(f"{type(self).__name__} needs rngs=nnx.Rngs(...); got {rngs!r}")
        return rngs

    def _add_state(self, rngs: nnx.Rngs) -> None:
        """What the products need, whichever recipe they may meet."""
        setting = self._setting()
        self._add_scaling(max(DEFAULT_LENGTH, setting.plan.history.length if setting else 0))
        self._add_rounding(rngs)

    def _add_scaling(self, length: int) -> None:
        for names in map(_state.variable_names, self._products):
            for part, value in _state.initial(length, self._groups()).items():
                setattr(self, names[part], _state.Scaling(value))

    def _add_rounding(self, rngs: nnx.Rngs | None) -> None:
        if self._products and rngs is not None and "sr_rng" in rngs:
            self.sr_rngs = rngs["sr_rng"].fork()

    def set_view(self, deterministic: bool | None = None) -> None:
        """For `nnx.view`.

        Args:
          deterministic: turns dropout off.
        """
        if deterministic is not None:
            self.deterministic = deterministic

    def _bind(self, parts: Parts) -> dict[str, Any]:
        own = {}
        for name, part in parts.items():
            own[name] = getattr(self, name)
            if isinstance(part, Parameter):
                own[name] = own[name][...]
                if own[name].shape != part.shape:
                    raise ValueError(
                        f"this input needs a {name!r} of shape {part.shape}, but "
                        f"{type(self).__name__} holds {own[name].shape}; "
                        f"{part.advice or 'check its in_features'}"
                    )
        return own

    def _operand(self, x: Any) -> Any:
        return as_operand(x, self.dtype)

    def _delayed_state(self, names: Mapping[str, str], length: int) -> _state.State:
        return {part: getattr(self, name).get_value() for part, name in names.items()}

    def _path(self) -> str | None:
        return getattr(self, "_narrowcast_name", None)

    def _rounding_key(self) -> Array:
        return self.sr_rngs() if hasattr(self, "sr_rngs") else None

    def _random_key(self, stream: str) -> Array:
        return self.dropout_rngs()

    def _is_deterministic(self, deterministic: bool | None) -> bool:
        return self.deterministic if deterministic is None else deterministic


def name_layers(model: _M) -> _M:
    """Names each quantized layer by its path in `model`, in place, and returns the model.

    A name is static, so layers that differ only in it are no longer equal to `jit`.
    """
    if not isinstance(model, nnx.Module):
        raise TypeError(
            f"model must be an NNX module; got a {type(model).__name__}. Linen's know their paths"
        )
    for path, layer in nnx.iter_modules(model):
        if isinstance(layer, Module) and (layer._products or isinstance(layer, Attention)):
            # A stock layer's product goes by that layer's.
            own = path[:-1] if path[-1:] == ("dot_general",) else path
            layer._narrowcast_name = ".".join(map(str, own))
    return model
