"""Quantizing a Linen model's kernels."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.core import meta

from narrowcast.jax import _boxes, _weights
from narrowcast.jax._autocast import autocast, setting_for
from narrowcast.jax._layers.base import Layer, as_tuple
from narrowcast.jax._quantized import Quantized, is_quantized
from narrowcast_core.plan import Recipe, Setting


class _Use(NamedTuple):
    """A kernel as its layer sees it, inside any `scan` or `vmap`."""

    shape: tuple[int, ...]
    batched: int
    summed: int
    bound: Setting | None
    """The recipe of a stock layer's product."""


def _is_parameter(node: Any) -> bool:
    return isinstance(node, meta.AxisMetadata) or is_quantized(node)


def _content(node: Any) -> Any:
    return jax.tree.leaves(node, is_quantized)[0]


def _uses(module: Any) -> dict[str, _Use]:
    kernels, batched, bound = {}, 0, None
    if isinstance(module, Layer):
        kernels, batched = module._kernels(), len(module._groups())
    elif isinstance(module, nn.Dense | nn.DenseGeneral) and (
        bound := _boxes.hooked_setting(module)
    ):
        kernels = {"kernel": len(as_tuple(getattr(module, "axis", -1)))}
        batched = len(getattr(module, "batch_dims", ()))
    return {
        "/".join((*module.path, name)): _Use(
            _content(module.get_variable("params", name)).shape, batched, summed, bound
        )
        for name, summed in kernels.items()
    }


def _find(run: Callable[[Any], Any], variables: Any) -> dict[str, _Use]:
    found: dict[str, _Use] = {}

    def watch(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        result = method(*args, **kwargs)
        if context.method_name == "__call__":
            found.update(_uses(context.module))
        return result

    def trace(variables: Any) -> None:
        run(_boxes.with_arrays(Quantized._new_handle, variables))

    with nn.intercept_methods(watch), autocast(False):
        jax.eval_shape(trace, variables)
    return found


def _lacks_training(model: nn.Module, method: Any, inputs: Any) -> bool:
    """Whether the method has an argument of that name, which `inputs` do not fill."""
    method = method if callable(method) else getattr(type(model), method or "__call__")
    signature = inspect.signature(getattr(method, "__func__", method))
    filled = signature.bind_partial(model, *inputs).arguments
    return "training" in signature.parameters.keys() - filled.keys()


def _example(x: Any) -> Any:
    return jnp.zeros(x.shape, x.dtype) if isinstance(x, jax.ShapeDtypeStruct) else x


def quantize_params(
    model: nn.Module,
    variables: Mapping[str, Any],
    *inputs: Any,
    recipe: Recipe | None = None,
    training: bool = False,
    skip: _weights.Skip = (),
    emulate: bool = False,
    **options: Any,
) -> Any:
    """`variables`, with the kernels of quantized products replaced by their codes.

    It traces `model.apply(variables, *inputs, **options)` to find those kernels and their axes, so
    embeddings, norms, biases and layers that do not run are left. Boxes keep their names.

    Args:
        recipe: by default, that of a stock layer's product, or of `autocast`, or the default one.
        training: also holds backward's copy, where that is not the transpose of the forward one.
            A model that has an argument of this name is given it too.
        skip: patterns for the kernels or modules to leave, such as "head" or "*/wo_kernel"; or a
            predicate of a kernel's name.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model must be a Linen module; got a {type(model).__name__}. For NNX, use "
            "narrowcast.jax.nnx.quantize_params; for one array, narrowcast.jax.quantize_kernel"
        )
    if not isinstance(variables, Mapping) or "params" not in variables:
        raise ValueError("variables must be all that apply takes, as in {'params': ...}")
    if any(isinstance(x, Recipe) for x in inputs):
        raise TypeError("the model's inputs follow its variables; pass the recipe as recipe=")
    options = {"rngs": {"params": jax.random.key(0)}, "mutable": True, **options}
    if _lacks_training(model, options.get("method"), inputs):
        options["training"] = training
    uses = _find(lambda v: model.apply(v, *map(_example, inputs), **options), variables)
    names = _weights.chosen(uses, skip)

    def quantize(path: Any, node: Any) -> Any:
        collection, _, name = jax.tree_util.keystr(path, simple=True, separator="/").partition("/")
        if collection != "params" or name not in names:
            return node
        use, kernel = uses[name], _content(node)
        depth = kernel.ndim - len(use.shape)
        if depth < 0 or kernel.shape[depth:] != use.shape:
            raise ValueError(
                f"{name} has shape {kernel.shape}, and its layer reads {use.shape}; quantized "
                "kernels can be stacked only along leading axes, so scan and map over axis 0"
            )
        setting = use.bound if use.bound and not recipe else setting_for(recipe, emulate)
        q = _weights.stored(kernel, setting, training, use.summed, depth + use.batched)
        return _boxes.boxed(node, q, stock=use.bound is not None)

    return jax.tree.map_with_path(quantize, variables, is_leaf=_is_parameter)
