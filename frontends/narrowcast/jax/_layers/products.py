"""`lax.dot_general` and `jnp.einsum`, quantized, for stock Flax layers to call."""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec
from opt_einsum.parser import parse_einsum_input

from narrowcast.jax import _arrange, _partition, _state
from narrowcast.jax._autocast import make_setting
from narrowcast.jax._layers.base import Layer
from narrowcast.jax._operands import as_operand
from narrowcast.jax._quantized import dequantized, explicit_spec, is_quantized
from narrowcast.jax.dense import dense
from narrowcast_core.host import Array
from narrowcast_core.plan import Recipe, Setting

_Pair: TypeAlias = tuple[Sequence[int], Sequence[int]]


def _promoted(*operands: Any) -> Any:
    return jnp.result_type(*(x.dtype if is_quantized(x) else x for x in operands))


def _batch_first(x: Array, summed: Sequence[int], batch: Sequence[int]) -> tuple[Array, list[int]]:
    """Also says where the summed axes then are, within one element of the batch."""
    rest = [axis for axis in range(x.ndim) if axis not in batch]
    return _arrange.batch_first(x, batch), [rest.index(axis) for axis in summed]


def _result_spec(lhs: Array, rhs: Array, summed: _Pair, depth: int) -> PartitionSpec:
    """On Explicit mesh axes, each axis of the result stays split, unless its mesh axis is taken."""
    left, right = map(explicit_spec, (lhs, rhs))
    entries = [a or b for a, b in zip(left[:depth], right[:depth], strict=True)]
    for spec, axes in zip((left, right), summed, strict=True):
        entries += [entry for axis, entry in enumerate(spec[depth:]) if axis not in axes]
    return PartitionSpec(*(None if e in entries[:i] else e for i, e in enumerate(entries)))


def _reduce(x: Array, labels: str, wanted: str) -> tuple[Array, str]:
    """Takes the diagonals of `x`, and sums over the axes that nothing else wants."""
    kept = "".join(label for label in dict.fromkeys(labels) if label in wanted)
    return (x if kept == labels else jnp.einsum(f"{labels}->{kept}", dequantized(x))), kept


def _drop_broadcast(x: Array, labels: str, sizes: dict[str, int]) -> tuple[Array, str]:
    """Drops the axes of length 1 that have another length in `sizes`."""
    axes = [i for i, label in enumerate(labels) if x.shape[i] == 1 != sizes.get(label, 1)]
    x = dequantized(x).squeeze(axes) if axes else x
    return x, "".join(label for i, label in enumerate(labels) if i not in axes)


class Product(Layer):
    """A product under a recipe of its own, whatever `autocast` says."""

    _products = ("",)
    _bound: ClassVar[Setting]

    def _setting(self) -> Setting:
        return self._bound

    def _multiply(self, lhs: Array, rhs: Array, summed: _Pair, batch: _Pair, dtype: Any) -> Array:
        dtype = _promoted(lhs, rhs) if dtype is None else dtype
        # `dense` rounds its result to the dtype of `lhs`.
        lhs = lhs.astype(_promoted(lhs, dtype))
        lhs, lhs_summed = _batch_first(lhs, summed[0], batch[0])
        rhs, rhs_summed = _batch_first(rhs, summed[1], batch[1])
        axes, depth = (lhs_summed, rhs_summed), len(batch[0])

        def product(depth: int, lhs: Array, rhs: Array, key: Array, quantizers: Any) -> Array:
            if not depth:
                return dense(lhs, rhs, None, axes, quantizer_set=quantizers, sr_rng=key)
            keys = None if key is None else jax.random.split(key, lhs.shape[0])
            each = functools.partial(product, depth - 1, quantizers=quantizers)
            return jax.vmap(each)(lhs, rhs, keys)

        arguments = lhs, rhs, self._sr_rng(), _state.shared(self._quantizers())
        out = _result_spec(lhs, rhs, axes, depth)
        y = _partition.automatically(functools.partial(product, depth), arguments, out)
        return y.astype(dtype)


class DotGeneral(Product):
    """`lax.dot_general`, with `lhs` quantized as an input and `rhs` as a weight."""

    def __call__(
        self,
        lhs: Array,
        rhs: Array,
        dimension_numbers: tuple[_Pair, _Pair],
        precision: Any = None,
        preferred_element_type: Any = None,
        *,
        out_sharding: Any = None,
    ) -> Array:
        """`precision` is a hint: the recipe sets the operands' precision."""
        lhs, rhs = as_operand(lhs), as_operand(rhs)
        shapes = (jax.ShapeDtypeStruct(x.shape, jnp.float32) for x in (lhs, rhs))
        jax.eval_shape(lambda a, b: lax.dot_general(a, b, dimension_numbers), *shapes)  # Checks.
        y = self._multiply(lhs, rhs, *dimension_numbers, preferred_element_type)
        return y if out_sharding is None else jax.sharding.reshard(y, out_sharding)


class Einsum(Product):
    """`jnp.einsum` of two operands, the first quantized as an input and the second as a weight."""

    def __call__(
        self,
        equation: str,
        *operands: Array,
        precision: Any = None,
        preferred_element_type: Any = None,
        out_sharding: Any = None,
    ) -> Array:
        """`precision` is a hint: the recipe sets the operands' precision."""
        if len(operands) != 2:
            raise ValueError(
                f"a quantized einsum takes two operands; got {len(operands)} for {equation!r}. "
                "Write it as products of two, and pass any other argument by keyword"
            )
        # `jnp.einsum` could be given our product, but swaps the operands as it sees fit.
        lhs, rhs = map(as_operand, operands)
        shapes = [jax.ShapeDtypeStruct(x.shape, jnp.float32) for x in (lhs, rhs)]
        jax.eval_shape(functools.partial(jnp.einsum, equation), *shapes)  # Checks.
        inputs, out, _ = parse_einsum_input((equation, *shapes))
        left, right = inputs.split(",")
        lhs, left = _drop_broadcast(lhs, left, dict(zip(right, rhs.shape, strict=True)))
        rhs, right = _drop_broadcast(rhs, right, dict(zip(left, lhs.shape, strict=True)))
        lhs, left = _reduce(lhs, left, right + out)
        rhs, right = _reduce(rhs, right, left + out)
        batch = [label for label in left if label in right and label in out]
        summed = [label for label in left if label not in out]

        def axes(labels: list[str]) -> _Pair:
            return [*map(left.index, labels)], [*map(right.index, labels)]

        y = self._multiply(lhs, rhs, axes(summed), axes(batch), preferred_element_type)
        found = batch + [label for label in left + right if label not in batch + summed]
        y = y.transpose([*map(found.index, out)])
        return y if out_sharding is None else jax.sharding.reshard(y, out_sharding)


@functools.lru_cache(maxsize=256)
def _subclass(module: type, setting: Setting) -> type:
    """One class for each recipe, so that equal models are equal static arguments."""
    return type(module.__name__, (module,), {"_bound": setting, "__module__": module.__module__})


def bind(module: type, recipe: Recipe | None, emulate: bool) -> type[Any]:
    return _subclass(module, make_setting(recipe, emulate))
