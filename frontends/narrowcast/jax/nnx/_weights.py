"""Quantizing an NNX model's kernels, and taking their gradients."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from flax import nnx
from flax.nnx.nn import dtypes

from narrowcast.jax import _boxes, _weights
from narrowcast.jax._autocast import setting_for
from narrowcast.jax._grad import handle, only_gradient, without_handles
from narrowcast.jax._layers.base import Layer, as_tuple
from narrowcast.jax._quantized import is_quantized
from narrowcast_core.plan import Recipe


def _promote_dtype(operands: Sequence[Any], /, **options: Any) -> tuple[Any, ...]:
    return tuple(_boxes.promote_dtype(*operands, **options))


def _kernels(layer: Any) -> dict[str, tuple[int, int]]:
    """For each, how many of its axes are summed, and how many are features."""
    if isinstance(layer, Layer):
        features = {"wi_kernel": 2, "kernel": len(as_tuple(getattr(layer, "features", 1)))}
        return {name: (n, features.get(name, 1)) for name, n in layer._kernels().items()}
    if isinstance(layer, nnx.Linear | nnx.LinearGeneral) and _boxes.hooked_setting(layer):
        return {"kernel": (len(as_tuple(layer.in_features)), len(as_tuple(layer.out_features)))}
    return {}


def quantize_params(
    model: nnx.Module,
    recipe: Recipe | None = None,
    *,
    training: bool = False,
    skip: _weights.Skip = (),
    emulate: bool = False,
) -> Any:
    """Replaces the kernels of quantized products by their codes, in place, and returns the model.

    The variables keep their types and metadata. Embeddings, norms and biases are left, and so is a
    kernel that is tied to a layer of another kind. Layers may be stacked along leading axes.

    Args:
        recipe: by default, that of a stock layer's product, or of `autocast`, or the default one.
        training: also holds backward's copy, where that is not the transpose of the forward one.
        skip: patterns for the kernels or modules to leave, such as "head" or "*/wo_kernel"; or a
            predicate of a kernel's name.
    """
    if not isinstance(model, nnx.Module):
        raise TypeError(
            f"model must be an NNX module; got a {type(model).__name__}. For Linen, use "
            "narrowcast.jax.flax.quantize_params"
        )
    found: dict[str, tuple[Any, str]] = {}
    others = []
    for path, layer in nnx.iter_modules(model):
        kernels = _kernels(layer)
        found |= {"/".join(map(str, (*path, name))): (layer, name) for name in kernels}
        others += [value for name, value in vars(layer).items() if name not in kernels]
    names = _weights.chosen(found, skip)
    spared = {id(x) for x in (*others, *(getattr(*found[n]) for n in found.keys() - names))}
    changes = []
    for layer, name in (found[n] for n in sorted(names) if id(getattr(*found[n])) not in spared):
        kernel, (summed, features) = getattr(layer, name).get_value(), _kernels(layer)[name]
        bound = None if isinstance(layer, Layer) or recipe else _boxes.hooked_setting(layer)
        setting = bound or setting_for(recipe, emulate)
        depth = kernel.ndim - summed - features
        changes.append((layer, name, _weights.stored(kernel, setting, training, summed, depth)))
    for layer, name, q in changes:
        getattr(layer, name).set_value(q)
        if getattr(layer, "promote_dtype", None) is dtypes.promote_dtype:
            layer.promote_dtype = _promote_dtype
    return model


def _variables(args: Any) -> dict[Any, nnx.Variable[Any]]:
    return {path: node for path, node in nnx.iter_graph(args) if isinstance(node, nnx.Variable)}


@contextlib.contextmanager
def _holding(variables: dict[Any, nnx.Variable[Any]], values: dict[Any, Any]) -> Iterator[None]:
    before = {path: variables[path].get_raw_value() for path in values}
    try:
        for path, value in values.items():
            variables[path].set_raw_value(value)
        yield
    finally:
        for path, value in before.items():
            variables[path].set_raw_value(value)


def value_and_grad(
    f: Callable[..., Any], *, argnums: Any = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """`nnx.value_and_grad`, for models whose variables may hold quantized tensors.

    The gradient of each is an array of its shape and dtype. The forward pass reads only the codes.
    """
    chosen = [getattr(x, "argnum", x) for x in as_tuple(argnums)]

    @functools.wraps(f)
    def both(*args: Any, **kwargs: Any) -> Any:
        def differentiated(args: Any) -> dict[Any, nnx.Variable[Any]]:
            return _variables([args[i] for i in chosen])

        outer = differentiated(args)
        held = {p: v.get_raw_value() for p, v in outer.items() if is_quantized(v.get_raw_value())}

        def of_handles(*args: Any) -> Any:
            inner = differentiated(args)
            values = {p: replace(q, _handle=inner[p].get_raw_value()) for p, q in held.items()}
            with _holding(inner, values):
                result = f(*args, **kwargs)
            return without_handles(result) if has_aux else result

        with _holding(outer, {path: handle(q) for path, q in held.items()}):
            return nnx.value_and_grad(of_handles, argnums=argnums, has_aux=has_aux)(*args)

    return both


def grad(f: Callable[..., Any], *, argnums: Any = 0, has_aux: bool = False) -> Callable[..., Any]:
    """`nnx.grad`, for models whose variables may hold quantized tensors: see `value_and_grad`."""
    return only_gradient(value_and_grad(f, argnums=argnums, has_aux=has_aux), has_aux)
