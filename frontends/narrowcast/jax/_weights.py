"""Quantizing kernels ahead of their use."""

import functools
from collections.abc import Callable, Collection, Iterable
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

import jax
from jax.sharding import NamedSharding, PartitionSpec

from narrowcast.jax._autocast import setting_for
from narrowcast.jax._host import capabilities
from narrowcast.jax._operands import as_operands
from narrowcast.jax._quantized import TRAINING, Quantized, converted, is_quantized
from narrowcast.jax._underivable import refusing
from narrowcast_core.checks import UnsupportedError, check_flag, check_integer
from narrowcast_core.layout import Layout
from narrowcast_core.plan import Recipe, Setting
from narrowcast_core.rules import needs_name

Skip: TypeAlias = str | Iterable[str] | Callable[[str], Any]


_undifferentiated = refusing(
    "a kernel that is quantized inside the function that is differentiated would get a "
    f"gradient of zero. Give the layer the plain kernel, or quantize it outside. {TRAINING}"
)


def stored(kernel: Any, setting: Setting, training: bool, summed: int, depth: int) -> Quantized:
    check_flag("training", training)
    if needs_name(setting):
        raise UnsupportedError(
            "kernels are not quantized ahead by Rules; give one recipe at a time, and skip the "
            "layers that take another"
        )
    layout = Layout.of_weight(capabilities().admit(setting), training).flipped()
    (kernel,) = as_operands(kernel=kernel)
    q: Quantized = converted(_undifferentiated(kernel), layout, summed, depth)
    if is_quantized(kernel) or isinstance(kernel, jax.core.Tracer):
        return q
    if isinstance(sharding := kernel.sharding, NamedSharding) and not sharding.mesh.explicit_axes:
        q = jax.device_put(q, leaf_shardings(q, sharding))
    return q


def quantize_kernel(
    kernel: Any,
    recipe: Recipe | None = None,
    *,
    training: bool = False,
    summed_axes: int = 1,
    stacked_axes: int = 0,
    emulate: bool = False,
) -> Quantized:
    """A kernel `[stacked..., summed..., features...]`, as the recipe's products read it.

    Args:
        recipe: by default, that of `autocast`; outside it, the default recipe.
        training: also holds backward's copy, where that is not the transpose of the forward one.
        summed_axes, stacked_axes: how many there are. A stack is for `scan` or `vmap`, and each
            kernel in it has its own scales.
    """
    (kernel,) = as_operands(kernel=kernel)
    depth = check_integer(f"for shape {kernel.shape}, stacked_axes", stacked_axes, 0, kernel.ndim)
    summed = check_integer(
        f"for shape {kernel.shape}, summed_axes", summed_axes, 0, kernel.ndim - depth
    )
    return stored(kernel, setting_for(recipe, emulate), training, summed, depth)


def leaf_shardings(params: Any, shardings: Any) -> Any:
    """Shardings for `params`, from those that its quantized tensors would have as arrays.

    `shardings` holds NamedShardings or PartitionSpecs, and is a prefix of the tree. Codes are
    stored as a matrix, perhaps transposed, so a kernel's own sharding does not fit its leaves.
    """

    def one(sharding: Any, x: Any) -> Any:
        if is_quantized(x) and isinstance(sharding, NamedSharding):
            specs = x._leaf_specs(sharding.spec, sharding.mesh)
            return jax.tree.map(lambda spec: sharding.update(spec=spec), specs)
        if is_quantized(x) and isinstance(sharding, PartitionSpec):
            mesh = jax.sharding.get_abstract_mesh()
            return x._leaf_specs(sharding, None if mesh.empty else mesh)
        return sharding

    def below(sharding: Any, tree: Any) -> Any:
        return jax.tree.map(functools.partial(one, sharding), tree, is_leaf=is_quantized)

    return jax.tree.map(below, shardings, params)


def chosen(names: Collection[str], skip: Skip) -> set[str]:
    """The kernels' names, such as "mlp/wi_kernel", less those that `skip` matches or contains."""
    if not names:
        raise ValueError(
            "the model has no kernel to quantize; build it from narrowcast's layers, or give "
            "Flax's a product from make_dot_general_cls"
        )
    if callable(skip):
        return {name for name in names if not skip(name)}
    left = set(names)
    for pattern in [skip] if isinstance(skip, str) else skip:
        if not isinstance(pattern, str):
            raise TypeError(f"skip takes patterns, such as 'head', or a predicate; got {pattern!r}")
        found = {n for n in names if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}/*")}
        if not found:
            raise ValueError(
                f"skip={pattern!r} matches no kernel; their names are like {sorted(names)[:4]}"
            )
        left -= found
    return left
