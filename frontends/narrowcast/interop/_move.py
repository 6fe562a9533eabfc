"""The two directions."""

import itertools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import torch
from flax import linen as nn
from flax import nnx
from torch import Tensor

from narrowcast.interop import _rows, _scales
from narrowcast.interop._links import Link, Pairing, Path, Scales
from narrowcast.jax import _restore, _state
from narrowcast.jax._quantized import is_quantized
from narrowcast.torch._delayed import fresh_state
from narrowcast.torch.module._scaled import _fitted
from narrowcast.torch.tensor import QuantizedTensor
from narrowcast_core.numerics.delayed import TENSORS
from narrowcast_core.plan import Recipe, check_recipe
from narrowcast_core.quantized import Quantized

Flat = dict[Path, Any]


def _flat(tree: Any) -> Flat:
    return {_restore.path_of(keys): x for keys, x in jax.tree.leaves_with_path(tree, is_quantized)}


def _contents(layer: Any, variables: Any) -> tuple[Flat, Flat]:
    """A Flax layer's parameters, and its delayed state."""
    if isinstance(layer, nnx.Module):
        if variables is not None:
            raise TypeError("an NNX layer holds its own variables; leave that argument out")
        return _flat(nnx.state(layer, nnx.Param)), _flat(nnx.state(layer, _state.Scaling))
    if not isinstance(layer, nn.Module):
        raise TypeError(f"the Flax layer must be a Linen or an NNX module; got {type(layer)}")
    if not isinstance(variables, Mapping) or "params" not in variables:
        raise TypeError("a Linen layer needs its variables, as in {'params': ...}")
    return _flat(variables["params"]), _flat(variables.get(_state.COLLECTION, {}))


def _names(paths: Any) -> str:
    return ", ".join(sorted("/".join(path) for path in paths))


def _pair(module: Any, layer: Any, variables: Any) -> tuple[Pairing, Flat, Flat]:
    """Makes every check."""
    pairing = Pairing()
    pairing.add(module, layer)
    params, state = _contents(layer, variables)
    linked = {path for link in pairing.links for path in link.paths}
    moved = {id(x) for link in pairing.links for x in link.tensors}
    unmatched = {(name,) for name, x in module.named_parameters() if id(x) not in moved}
    for side, paths in (
        ("PyTorch", linked - params.keys() | unmatched),
        ("Flax", params.keys() - linked),
    ):
        if paths:
            raise ValueError(
                f"the layers do not match: only the {side} one has {_names(paths)}. Build both "
                "with the same options, such as for biases"
            )
    if any(x.is_meta for x in module.parameters()):
        raise ValueError("the PyTorch layer is on the meta device; call to_empty first")
    for link in pairing.links:
        ours = [tuple(x.shape) for x in link.tensors]
        theirs = [_rows.shape_of(params[path].shape, link.summed) for path in link.paths]
        sizes = [(sum(s[0] for s in side), {s[1:] for s in side}) for side in (ours, theirs)]
        if sizes[0] != sizes[1]:
            raise ValueError(
                f"the layers do not match: {_names(link.paths)} has shape "
                f"{', '.join(str(params[path].shape) for path in link.paths)} in Flax, and "
                f"{', '.join(map(str, ours))} in PyTorch"
            )
    if pairing.differences:
        listed = "; ".join(pairing.differences)
        warnings.warn(f"the layers will give different results: {listed}", stacklevel=3)
    return pairing, params, state


def _regrouped(
    link: Link, parts: Sequence[Any], order: Tensor | None, targets: Sequence[tuple[int, Any]]
) -> Iterator[Any]:
    """The rows for each target, which is a number of rows and what holds them now."""
    counts = [count for count, _ in targets]
    order = torch.arange(sum(counts)) if order is None else order
    for rows, (_, target) in zip(order.split(counts), targets, strict=True):
        value = _rows.gather(parts, rows)
        both = isinstance(parts[0], Quantized) and isinstance(target, Quantized | QuantizedTensor)
        if both and not isinstance(value, Quantized):
            warnings.warn(
                f"the codes of {_names(link.paths)} are rounded again, since the layers divide its "
                "rows differently across its blocks; to keep them, fuse and order the projections "
                "alike",
                stacklevel=3,
            )
        yield value


def _state_paths(scales: Scales, state: Flat) -> list[dict[str, Path]]:
    """For each Flax layer, where the parts of the product's state are. Empty, without state."""

    def paths(layer: Path) -> dict[str, Path]:
        names = _state.variable_names(scales.suffix)
        held = _state.held_names(names, lambda name: (*layer, name) in state)
        return {part: (*layer, name) for part, name in held.items()}

    found = [*map(paths, scales.layers)]
    return found if all(found) else []


def _rows_of(scales: Scales) -> slice:
    return slice(TENSORS * scales.product, TENSORS * (scales.product + 1))


def torch_to_flax(module: torch.nn.Module, layer: Any, variables: Any = None) -> Any:
    """Gives a Flax layer the weights and the delayed scales of a PyTorch one.

    An NNX layer is changed in place, and returned. For a Linen layer, it returns new variables like
    those given, which may come from `jax.eval_shape`.
    """
    pairing, params, state = _pair(module, layer, variables)
    new: Flat = {}
    for link in pairing.links:
        parts = [_rows.from_torch(x) for x in link.tensors]
        likes = [params[path] for path in link.paths]
        targets = [(_rows.shape_of(like.shape, link.summed)[0], like) for like in likes]
        values = _regrouped(link, parts, link.order, targets)
        for path, like, value in zip(link.paths, likes, values, strict=True):
            value = value.float() + link.shift if link.shift else value
            value = _rows.to_flax(value, like.shape, link.summed)
            new[path] = _restore.fitted("/".join(path), value, like)
    for scales in pairing.scales:
        arrays = _scales.to_flax(scales.module._scaling[_rows_of(scales)].cpu())
        for part, path in itertools.chain(*map(dict.items, _state_paths(scales, state))):
            new[path] = _restore.fitted_state(path[-1], arrays[part], state[path])

    def filled(tree: Any) -> Any:
        def value(keys: Any, x: Any) -> Any:
            return new.get(_restore.path_of(keys), x)

        return jax.tree.map_with_path(value, tree, is_leaf=is_quantized)

    if isinstance(layer, nnx.Module):
        nnx.update(layer, filled(nnx.state(layer, (nnx.Param, _state.Scaling))))
        return layer
    collections = {"params", _state.COLLECTION} & set(variables)
    return type(variables)({**variables} | {name: filled(variables[name]) for name in collections})


def flax_to_torch(
    layer: Any, module: torch.nn.Module, variables: Any = None, *, recipe: Recipe | None = None
) -> torch.nn.Module:
    """Gives a PyTorch layer the weights and the delayed scales of a Flax one, and returns it.

    Args:
        variables: a Linen layer's.
        recipe: the delayed one that the Flax layer ran under, if its format, margin or algorithms
            are not the default. It makes the update of the scales that the last step left pending.
    """
    recipe = None if recipe is None else check_recipe(recipe)
    pairing, params, state = _pair(module, layer, variables)
    writes: list[tuple[Tensor, Tensor]] = []
    for link in pairing.links:
        parts = [_rows.from_flax(params[path], link.summed) for path in link.paths]
        order = None if link.order is None else link.order.argsort()
        values = _regrouped(link, parts, order, [(x.shape[0], x) for x in link.tensors])
        for target, value in zip(link.tensors, map(_rows.to_torch, values), strict=True):
            writes.append((target, value.float() - link.shift if link.shift else value))
    scaling = []
    for scales in pairing.scales:
        found = _state_paths(scales, state)
        states = [{part: state[path] for part, path in each.items()} for each in found]
        scaling.append(
            _scales.from_flax(states, recipe) if states else fresh_state(torch.device("cpu"))
        )
    with torch.no_grad():
        for target, value in writes:
            target.copy_(value)
        for scales, rows in zip(pairing.scales, scaling, strict=True):
            own = scales.module._state(rows.shape[1], scales.module._scaling.device)
            own[_rows_of(scales)] = _fitted(rows, own.shape[1], own.device)
    return module
