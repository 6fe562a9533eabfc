"""Linen's boxes around quantized kernels.

A box's names describe the kernel's axes. Codes and scales have other axes, so these boxes translate
the names for each leaf. They also carry a quantized kernel through Flax's own layers.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
from flax import linen as nn
from flax import struct
from flax.core import meta
from flax.linen.module import _context
from jax.sharding import NamedSharding, PartitionSpec

from narrowcast.jax._layers.products import Product
from narrowcast.jax._operands import as_operand
from narrowcast.jax._quantized import Quantized, is_quantized
from narrowcast_core.plan import Setting


class _Whole(Quantized):
    """Not a pytree, since `Module.param` takes the shape of the first leaf for the parameter's."""

    def __getitem__(self, index: Any) -> Quantized:
        return Quantized._of(self)[index]

    def _values(self, dtype: str) -> Any:
        return Quantized._of(self)._values(dtype)


def promote_dtype(*operands: Any, dtype: Any = None, inexact: bool = True) -> list[Any]:
    """As Flax's, but a quantized operand stays so."""
    if dtype is None:
        given = (x.dtype.type(0) if is_quantized(x) else x for x in operands)
        dtype = nn.dtypes.canonicalize_dtype(*given, inexact=inexact)
    return [None if x is None else as_operand(x, dtype) for x in operands]


def hooked_setting(layer: Any) -> Setting | None:
    """The recipe of one of Flax's own dense layers, if it has our product."""
    kind = getattr(layer, "dot_general_cls", None) or type(layer.dot_general)
    return kind._bound if isinstance(kind, type) and issubclass(kind, Product) else None


def _for_reader(q: Any) -> Any:
    """`q`, as the module that is running needs it. Outside any, that is as it is."""
    module = _context.module_stack[-1]
    if module is None or not is_quantized(q):
        return q
    if isinstance(module, nn.Dense | nn.DenseGeneral):
        if not hooked_setting(module):
            return q.dequantize()
        # Flax's attention has no way to pass this on. The module is a copy made for this `apply`.
        if module.promote_dtype is nn.dtypes.promote_dtype:
            object.__setattr__(module, "promote_dtype", promote_dtype)
    return _Whole(**vars(q))


class Kernel(struct.PyTreeNode, meta.AxisMetadata[Any]):
    """For a kernel of Flax's own layers that had no box."""

    value: Any

    def unbox(self) -> Any:
        return _for_reader(self.value)

    def replace_boxed(self, val: Any) -> Self:
        return self.replace(value=Quantized._of(val) if is_quantized(val) else val)

    def add_axis(self, index: int, params: dict[Any, Any]) -> Self:
        return self

    def remove_axis(self, index: int, params: dict[Any, Any]) -> Self:
        return self

    def get_partition_spec(self) -> PartitionSpec:
        return PartitionSpec()

    def _around(self, array: Any) -> Any:
        return array


class _ByLeaf:
    _original: ClassVar[type[Any]]
    value: Any
    names: Any
    replace: Callable[..., Any]

    def _around(self, array: Any, **changes: Any) -> Any:
        """The box that an array in its place has."""
        return self._original(**_fields(self, value=array, **changes))

    def unbox(self, apply_constraint: bool = True) -> Any:
        def constrain(leaf: Any, spec: PartitionSpec) -> Any:
            return self._around(leaf, names=tuple(spec)).unbox(apply_constraint)

        q = self.value
        if is_quantized(q) and isinstance(q._stored[0], jax.Array):
            q = jax.tree.map(constrain, q, q._leaf_specs(self.names))
        return _for_reader(q)

    def replace_boxed(self, val: Any) -> Any:
        return self.replace(value=Quantized._of(val)) if is_quantized(val) else self._around(val)

    def get_partition_spec(self) -> Any:
        return self.replace(value=self.value._leaf_specs(self.names))

    def get_sharding(self, mesh: Any) -> Any:
        specs = self.value._leaf_specs(self.names, mesh)
        return self.replace(value=jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))


class Partitioned(_ByLeaf, nn.Partitioned[Any]):
    _original = nn.Partitioned


class LogicallyPartitioned(_ByLeaf, nn.LogicallyPartitioned):
    _original = nn.LogicallyPartitioned


_OURS = Kernel, Partitioned, LogicallyPartitioned


def _fields(box: Any, **changes: Any) -> dict[str, Any]:
    return {field.name: getattr(box, field.name) for field in dataclasses.fields(box)} | changes


def boxed(like: Any, q: Quantized, stock: bool) -> Any:
    """`q`, in the place of the kernel `like`, which may have a box."""
    for ours in Partitioned, LogicallyPartitioned:
        if type(like) in (ours, ours._original):
            return ours(**_fields(like, value=q))
    if isinstance(like, meta.AxisMetadata):
        return like.replace_boxed(q)
    return Kernel(q) if stock else q


def with_arrays(function: Callable[[Quantized], Any], tree: Any) -> Any:
    """`tree` as it was before it was quantized, with `function` of each quantized tensor."""

    def replace(node: Any) -> Any:
        if isinstance(node, _OURS):
            return node._around(replace(node.value))
        return function(node) if is_quantized(node) else node

    return jax.tree.map(replace, tree, is_leaf=lambda node: isinstance(node, (Quantized, *_OURS)))
