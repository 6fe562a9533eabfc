"""Gives a layer's definition the variables and the RNG streams of Linen."""

import functools
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
from flax import linen as nn
from flax.errors import ScopeParamShapeError

from narrowcast.jax import _state
from narrowcast.jax._constraints import constrained
from narrowcast.jax._layers.base import Child, Layer, Parameter, Parts
from narrowcast.jax._operands import as_operand
from narrowcast.jax._quantized import is_quantized
from narrowcast_core.host import Array


class Module(nn.Module, Layer):
    """Comes first among a module's bases, and the definition second."""

    _collection: ClassVar[str] = _state.COLLECTION

    def __init_subclass__(cls, **options: Any) -> None:
        if cls.__bases__[0] is Module:
            definition: Any = cls.__bases__[1]
            cls.__doc__ = definition.__doc__
            cls.__call__ = nn.compact(definition.__call__)  # type: ignore[method-assign]
        super().__init_subclass__(**options)

    def __post_init__(self) -> None:
        super(nn.Module, self).__post_init__()
        super().__post_init__()

    @nn.nowrap
    def _bind(self, parts: Parts) -> dict[str, Any]:
        own = {}
        for name, part in parts.items():
            if isinstance(part, Child):
                own[name] = part.module(Module)(**part.options, dtype=self.dtype, name=name)
            else:
                # Flax's own constraint fails on Explicit and manual mesh axes.
                try:
                    with nn.logical_axis_rules(()):
                        value = self._parameter(name, part)
                except ScopeParamShapeError as error:
                    if part.advice:
                        raise ValueError(f"{name!r} has the wrong shape: {part.advice}") from error
                    raise
                own[name] = constrained(repr(name), value, part.axes)
        return own

    @nn.nowrap
    def _parameter(self, name: str, part: Parameter) -> Any:
        if not self._holds_codes(name):
            boxed = nn.with_logical_partitioning(part.initializer, part.axes)
            return self.param(name, boxed, part.shape, self.dtype)
        value = as_operand(nn.unbox(self.get_variable("params", name)))
        if value.shape != part.shape:
            raise ScopeParamShapeError(name, "/".join(self.path), value.shape, part.shape)
        return value

    @nn.nowrap
    def _holds_codes(self, name: str) -> bool:
        """`param` would take the shape of the codes for the kernel's."""
        return any(
            map(is_quantized, jax.tree.leaves(self.get_variable("params", name), is_quantized))
        )

    @nn.nowrap
    def _operand(self, x: Any) -> Any:
        return as_operand(x)

    @nn.nowrap
    def _delayed_state(self, names: Mapping[str, str], length: int) -> _state.State:
        collection = self._collection
        held = _state.held_names(names, functools.partial(self.has_variable, collection))
        if not held:
            if not self.is_mutable_collection(collection):
                raise ValueError(
                    f"delayed scaling needs the collection {collection!r}: call init inside the "
                    "same autocast or with the same recipe, and pass all the variables to apply"
                )
            for part, value in _state.initial(length, self._groups()).items():
                self.put_variable(collection, names[part], value)
        return {part: self.get_variable(collection, name) for part, name in (held or names).items()}

    @nn.nowrap
    def _path(self) -> str:
        """A stock layer's product goes by that layer's."""
        hooked = getattr(self.parent, "dot_general_cls", None) is type(self)
        return ".".join(self.path[:-1] if hooked else self.path)

    @nn.nowrap
    def _rounding_key(self) -> Array:
        return self.make_rng("sr_rng") if self.has_rng("sr_rng") else None

    @nn.nowrap
    def _random_key(self, stream: str) -> Array:
        return self.make_rng(stream)
