"""A quantized tensor as a pytree.

Its leaves are its codes and scales. Transforms such as `vmap` and `scan` add and remove leading
axes on all of them, so those axes are a *stack* of tensors, each with its own scales.

Codes have no gradient. `narrowcast.jax.grad` adds a leaf, the *handle*, which has the tensor's
shape and is never read. What uses the tensor gives its gradient to that.
"""

import functools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from narrowcast.jax import _header, _partition
from narrowcast.jax._host import HOST
from narrowcast.jax._mesh import devices_along
from narrowcast.jax._underivable import refusing
from narrowcast_core import quantized
from narrowcast_core.host import Array, Arrays, check_float
from narrowcast_core.layout import Layout
from narrowcast_core.ops.op import stored_labels
from narrowcast_core.stored_format import ARRAYS, Header

TRAINING = (
    "To train quantized weights, take their gradients with narrowcast.jax.grad (in NNX, "
    "narrowcast.jax.nnx.grad), and make narrowcast.jax.with_master_weights the outermost wrapper "
    "of the optimizer"
)
_MOST_BRANCHES = 3


_constant = refusing(
    f"the codes of a quantized tensor have no gradient. {TRAINING}. To keep them frozen, "
    "leave them out of the arguments that are differentiated"
)


@jax.custom_jvp
def _standing_for(values: Array, handle: Array) -> Array:
    return values


_standing_for.defjvp(lambda primals, tangents: (primals[0], tangents[1]))


@dataclass(frozen=True, eq=False, repr=False)
class Quantized(quantized.Quantized):
    __doc__ = quantized.Quantized.__doc__

    _handle: Array = None

    @staticmethod
    def _of(q: quantized.Quantized) -> "Quantized":
        split = q._split + len(q._spec.shape) if q._split < 0 else q._split
        handle = getattr(q, "_handle", None)
        return Quantized(q._layout, q._spec, HOST, tuple(q._stored), max(split, 0), handle)

    @property
    def _stack(self) -> tuple[int, ...]:
        return tuple(getattr(self._stored[0], "shape", ())[:-2])

    @property
    def shape(self) -> tuple[int, ...]:
        """The original's, after any axes along which such tensors are stacked."""
        return self._stack + self._local()._spec.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> Any:
        """The original's."""
        return jnp.dtype(self._spec.dtype)

    def astype(self, dtype: Any) -> "Quantized":
        """The same codes, standing for a tensor of that dtype."""
        check_float("a quantized tensor", name := HOST.dtype_name(dtype))
        handle = None if self._handle is None else self._handle.astype(name)
        return replace(self, _spec=self._spec._replace(dtype=name), _handle=handle)

    def __getitem__(self, index: Any) -> "Quantized":
        """Picks among stacked tensors."""
        parts = () if index is ... else index if isinstance(index, tuple) else (index,)
        axes = sum(part is not None for part in parts)
        if axes > len(self._stack) or any(part is ... for part in parts):
            raise TypeError(
                f"only the axes along which quantized tensors are stacked, here {self._stack}, "
                f"can be indexed; got {index!r}. Index the result of dequantize()"
            )
        return jax.tree.map(lambda leaf: leaf[parts], self) if parts else self

    def _refuse_arithmetic(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            f"{self!r} is not an array; call dequantize() to compute with it. {TRAINING}. For the "
            "kernels of Flax's own layers, use quantize_params"
        )

    __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = __pow__ = _refuse_arithmetic
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rmatmul__ = _refuse_arithmetic
    __array__ = __jax_array__ = _refuse_arithmetic
    __array_ufunc__ = __iter__ = None

    def _local(self) -> "Quantized":
        """Inside a `shard_map` that has split the codes, the tensor that this device holds."""
        codes = self._stored[0]
        if not isinstance(codes, jax.Array) or not jax.sharding.get_abstract_mesh().manual_axes:
            return self
        due, shape = Header.of(self).stored()[0], [*self._spec.shape]
        if due is None or codes.ndim < 2 or codes.shape[-2:] == due.shape:
            return self
        sides = range(self._split), range(self._split, len(shape))
        ordered = sides[:: -1 if self._layout.transposed else 1]
        for axes, had, has in zip(ordered, due.shape, codes.shape[-2:], strict=True):
            if had == has:
                continue
            first, *rest = [axis for axis in axes if shape[axis] > 1] or [0]
            padded = axes is ordered[1] and self._layout.first.extent(due)[1] != math.prod(
                shape[axis] for axis in axes
            )
            if padded or shape[first] * has % had or (rest and shape[first] <= _MOST_BRANCHES):
                raise ValueError(
                    f"shard_map has split the codes of a quantized {tuple(shape)} from {due.shape} "
                    f"to {codes.shape[-2:]}, which is no part of it. Only the first of the summed "
                    "axes, or of the others, can be split: not the features after a gated or a "
                    "fused kernel's branches, nor an axis that is padded"
                )
            shape[first] = shape[first] * has // had
        return replace(self, _spec=self._spec._replace(shape=tuple(shape)))

    def _checked(self) -> "Quantized":
        """Itself, if its leaves are still what its layout says, and are not differentiated."""
        self = self._local()
        for name, x, due in zip(ARRAYS, self._stored, Header.of(self).stored(), strict=True):
            found = getattr(x, "shape", None), getattr(getattr(x, "dtype", None), "name", None)
            if due and found != (self._stack + due.shape, due.dtype):
                raise ValueError(
                    f"the {name} of {self!r} must be {due.dtype} {self._stack + due.shape}; got "
                    f"{found[1]} {found[0]}. Its leaves cannot be cast, and can be mapped or "
                    "scanned only along leading axes that stack whole tensors. For shard_map, take "
                    "its in_specs from leaf_shardings, and cut no block"
                )
        return replace(self, _stored=_constant(self._stored))

    def _each(self, function: Callable[[quantized.Quantized], Array]) -> Array:
        """A function of the core's tensor, for each in the stack."""

        def one(stored: Arrays) -> Array:
            return function(quantized.Quantized(q._layout, q._spec, HOST, stored, q._split))

        q = self._checked()
        return stacked(one, len(q._stack))(q._stored)

    def codes(self) -> Array:
        return self._each(quantized.Quantized.codes)

    def scales(self) -> Array:
        return self._each(quantized.Quantized.scales)

    def _values(self, dtype: str) -> Array:
        def values(q: Quantized) -> Array:
            x = q._each(lambda one: one._values(dtype))
            return x if q._handle is None else _standing_for(x, q._handle.astype(dtype))

        return _partition.automatically(values, (self,), self._explicit_spec())

    def _new_handle(self) -> Array:
        if self._handle is not None:
            return self._handle
        mesh, sharding = _partition.mesh_of(self._stored), None
        if mesh.explicit_axes:
            sharding = jax.NamedSharding(mesh, self._explicit_spec())
        zeros = jnp.zeros(self.shape, self.dtype, out_sharding=sharding)
        return _partition.alike(zeros, self._stored)

    def _sides(self) -> tuple[list[int], list[int]]:
        """The axes of the rows and of the columns, with those that can be sharded first."""
        depth, shape = len(self._stack), self.shape
        rows, cols = (
            sorted(axes, key=lambda axis: shape[axis] <= _MOST_BRANCHES)
            for axes in (range(depth, depth + self._split), range(depth + self._split, self.ndim))
        )
        return rows, cols

    def _explicit_spec(self) -> PartitionSpec:
        """How Explicit mesh axes split the values, given how they split the codes."""
        *entries, down, across = _partition.explicit_spec(self._stored[0])
        entries += [None] * len(self._spec.shape)
        mesh, sides = _partition.mesh_of(self._stored), self._sides()
        for axes, entry in zip(
            sides[:: -1 if self._layout.transposed else 1], (down, across), strict=True
        ):
            fits = [axis for axis in axes if self.shape[axis] % devices_along(mesh, entry) == 0]
            if fits:
                entries[fits[0]] = entry
        return PartitionSpec(*entries)

    def _leaf_specs(self, spec: Sequence[Any], mesh: Any = None) -> "Quantized":
        """A PartitionSpec for each leaf, from the tensor's. Its entries may be logical names.

        Without a mesh to say what divides, scales are split only where each row has its own.
        """
        entries = [*spec, *[None] * (self.ndim - len(spec))]
        sides = [next(filter(None, (entries[a] for a in axes)), None) for axes in self._sides()]
        named, layout = dict(zip("rc", sides, strict=True)), self._layout
        first, second = ("cr", "rc") if layout.transposed else ("rc", "cr")
        labels = *stored_labels(layout.first, first), *stored_labels(layout.second, second)
        sizes = dict(zip("rc", quantized.as_matrix(self._spec.shape, self._split), strict=True))

        def entry(name: str, letter: str, size: int) -> Any:
            given = named.get(letter)
            if mesh is not None:
                return None if size % devices_along(mesh, given) else given
            return given if name.endswith("codes") or size == sizes.get(letter) else None

        stack = entries[: len(self._stack)]
        specs = [
            due and PartitionSpec(*stack, *map(entry, repeat(name), letters, due.shape))
            for name, letters, due in zip(ARRAYS, labels, Header.of(self).stored(), strict=True)
        ]
        handle = None if self._handle is None else PartitionSpec(*entries)
        return replace(self, _stored=tuple(specs), _handle=handle)


def stacked(function: Callable[..., Any], depth: int) -> Callable[..., Any]:
    """`function`, mapped over that many leading axes."""
    return functools.reduce(lambda inner, _: jax.vmap(inner), range(depth), function)


def is_quantized(x: object) -> bool:
    return isinstance(x, Quantized)


def dequantized(x: Any) -> Array:
    return x.dequantize() if is_quantized(x) else x


def explicit_spec(x: Any) -> tuple[Any, ...]:
    return tuple(x._explicit_spec()) if is_quantized(x) else _partition.explicit_spec(x)


def store(x: Array, layout: Layout, split: int, depth: int = 0) -> Quantized:
    """`x` stacks tensors along `depth` axes. In each, the axes before `split` are the rows."""
    one = stacked(lambda x: Quantized._of(quantized.store(HOST, x, layout, split=split)), depth)
    x, out = jnp.asarray(x), None
    if (mesh := _partition.mesh_of((x,))).explicit_axes:
        shapes = jax.eval_shape(one, jax.ShapeDtypeStruct(x.shape, x.dtype))
        out = shapes._leaf_specs(_partition.explicit_spec(x), mesh)
    return _partition.automatically(one, (x,), out)  # type: ignore[no-any-return]


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def converted(x: Any, layout: Layout, split: int, depth: int = 0) -> Quantized:
    """As `store`, but `x` may be quantized. It keeps its codes wherever they serve."""
    if not is_quantized(x):
        return store(x, layout, split, depth)
    if (x._split, len(x._stack)) != (split, depth):
        return store(x.dequantize(jnp.float32), layout, split, depth).astype(x.dtype)
    return stacked(lambda q: quantized.recast(q, layout), depth)(x._checked())  # type: ignore[no-any-return]


def arrays_of(q: Quantized) -> dict[str, Array]:
    return {name: q._stored[i] for i, name in _present(q._layout)}


@functools.lru_cache(maxsize=256)
def _present(layout: Layout) -> list[tuple[int, str]]:
    return [(i, ARRAYS[i]) for i, spec in enumerate(layout.stored(1, 1)) if spec]


def assemble(header: Header, arrays: Mapping[str, Array], handle: Array = None) -> Quantized:
    stored = tuple(map(arrays.get, ARRAYS))
    return Quantized(header.layout, header.spec, HOST, stored, header.split, handle)


def _flatten(q: Quantized) -> tuple[list[Any], Header]:
    return [arrays_of(q), *([] if q._handle is None else [q._handle])], Header.of(q)


def _flatten_with_keys(q: Quantized) -> tuple[list[Any], Header]:
    children, header = _flatten(q)
    keys = map(jax.tree_util.DictKey, (_header.to_key(header), "handle"))
    return list(zip(keys, children, strict=False)), header


def _unflatten(header: Header, children: Any) -> Quantized:
    """Autodiff passes over leaves that are all bytes, so only its result shows the mistake."""
    q = assemble(header, *children)
    if getattr(q._stored[0], "dtype", None) is jax.dtypes.float0 and q._handle is None:
        warnings.warn(
            f"the gradient of {q!r} is empty, since its codes are integers. {TRAINING}",
            stacklevel=2,
        )
    return q


jax.tree_util.register_pytree_with_keys(Quantized, _flatten_with_keys, _unflatten, _flatten)
