"""Layers whose parameters are DTensors: the weight's placement says how the product is split.

    weight       input                        output
    Shard(0)     Replicate, or by sequence    by features
    Shard(1)     by features                  Partial, or by sequence
    Replicate    anything but by features     as the input

An input that is split by sequence travels as codes. What is left Partial, DTensor sums later, so
the gradients that several layers send to one input are added before they travel.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed._functional_collectives import all_to_all_single_autograd, wait_tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from narrowcast.torch import _context, _overlap
from narrowcast.torch._autocast import active_key
from narrowcast.torch._launch import dense_strides
from narrowcast.torch.tensor._tensor import plain
from narrowcast_core.collectives import Group
from narrowcast_core.layers.parallel import COLUMN, ROW, Split


def group_of(x: DTensor) -> Group:
    return Group(x.device_mesh.get_group().group_name, x.device_mesh.size())


def _placement(w: Tensor, x: Any) -> Placement:
    if not isinstance(w, DTensor) or not isinstance(x, DTensor):
        raise TypeError(
            f"a layer's input and weights must all be DTensors, or none; got a {type(x).__name__} "
            f"and a {type(w).__name__}. Under FSDP, call the module and not its forward"
        )
    if w.device_mesh.ndim != 1 or x.device_mesh != w.device_mesh:
        raise ValueError(
            f"a layer's input and weights must share a mesh of one axis, such as mesh['tp']; "
            f"got {x.device_mesh} and {w.device_mesh}"
        )
    (placement,) = w.placements
    if isinstance(placement, Shard):
        check_divides("a weight", w.shape, placement.dim, w.device_mesh.size())
    return placement


def check_divides(name: str, shape: Sequence[int], axis: int, ranks: int) -> None:
    if shape[axis] % ranks:
        raise ValueError(
            f"{name} of shape {tuple(shape)} cannot be split evenly over {ranks} ranks along axis "
            f"{axis}; pad it, or leave this layer out of the plan"
        )


def _local(x: Any, placement: Placement, partial: bool = False) -> Any:
    """With `partial`, each rank's gradient will be one term of the whole."""
    if x is None:
        return None
    if x.placements != (placement,):
        x = x.redistribute(placements=[placement])
    return x.to_local(grad_placements=[Partial()] if partial else None)


def _wrap(y: Tensor, placement: Placement, like: DTensor, width: int) -> DTensor:
    shape = *like.shape[:-1], width
    return DTensor.from_local(
        y, like.device_mesh, [placement], shape=torch.Size(shape), stride=dense_strides(shape)
    )


def _tokens(x: DTensor) -> Placement:
    """How it is split, unless that is by features."""
    (placement,) = x.placements
    by_rows = type(placement) is Shard and placement.dim % x.dim() < x.dim() - 1
    return placement if by_rows else Replicate()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _run_of_tokens(key: str | None) -> int:
    """How many neighbouring tokens share a scale or a rotation."""
    pairs = _context.SETTINGS[key].plan.pairs()[::2] if key else ()
    casts = [(cast, axis) for pair in pairs for axis, cast in enumerate(pair) if cast]
    return math.lcm(
        *(cast.block[axis] or 1 for cast, axis in casts), *(16 for c, _ in casts if c.hadamard)
    )


def sequences(x: DTensor, placement: Placement | None) -> int:
    """How many sequences `placement` cuts; 0 if their parts cannot travel as codes.

    Gathered rows come rank by rank, not sequence by sequence. That must change no block.
    """
    if not isinstance(placement, Shard) or (axis := placement.dim % x.dim()) == x.dim() - 1:
        return 0
    count, ranks = math.prod(x.shape[:axis]), x.device_mesh.size()
    span = math.prod(x.shape[axis:-1]) // ranks
    if x.shape[axis] % ranks or (count > 1 and span % _run_of_tokens(active_key())):
        return 0
    return count


def swapped(x: Tensor, outer: int, inner: int) -> Tensor:
    """Rows that are `[outer, inner, any]`, as `[inner, outer, any]`."""
    rows, width = math.prod(x.shape[:-1]), x.shape[-1]
    if 1 in (outer, inner):
        return x.reshape(rows, width)
    return (
        x.reshape(outer, inner, rows // (outer * inner), width).transpose(0, 1).reshape(rows, width)
    )


def _norm(norm: Any, partial: bool) -> Any:
    if norm is None:
        return None
    gain, shift = (_local(v, Replicate(), partial) for v in (norm.gain, norm.shift))
    return type(norm)(norm.kind, gain, shift, norm.epsilon, norm.zero_centered)


def _each(parts: Sequence[Tensor] | None, placement: Placement, partial: bool = False) -> Any:
    return None if parts is None else [_local(part, placement, partial) for part in parts]


def normalize(run: Callable[..., Tensor], x: Any, norm: Any) -> Tensor:
    if norm.gain is not None:
        _placement(norm.gain, x)
    tokens = _tokens(x)
    return _wrap(run(_local(x, tokens), _norm(norm, tokens.is_shard())), tokens, x, x.shape[-1])


def dense(
    run: Callable[..., Tensor],
    owner: Any,
    x: Any,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor] | None,
    norm: Any,
) -> Tensor:
    """`run(x, weights, biases, norm, split=)` is the layer on local tensors.

    `owner` knows the placement that the output of a row product is going to be given.
    """
    wanted, chunks = owner._output_placement, _overlap.chunks_of(owner)
    placement, tokens, last = _placement(weights[0], x), _tokens(x), Shard(x.dim() - 1)
    group, width = group_of(x), sum(w.shape[0] for w in weights)
    if placement == Shard(0):
        count = sequences(x, tokens)
        local = _local(x, tokens) if count else _local(x, Replicate(), True)
        split = Split(group, COLUMN, count > 0, chunks, outside=not count)
        y = run(
            local,
            _each(weights, placement),
            _each(biases, placement),
            _norm(norm, True),
            split=split,
        )
        y = swapped(y, group.size, count or 1).view(*x.shape[:-1], y.shape[-1])
        return _wrap(y, last, x, width)
    if placement == Shard(1):
        if norm is not None:
            raise ValueError("a norm needs whole rows, so its layer cannot be split by rows")
        count = sequences(x, wanted)
        local, shape = swapped(_local(x, last), count or 1, group.size), [*x.shape[:-1], width]
        split = Split(group, ROW, count > 0, chunks, outside=not count)
        y = run(
            local, _each(weights, placement), _each(biases, Replicate(), count > 0), split=split
        )
        if not isinstance(wanted, Shard) or not count:
            return _wrap(y.view(shape), Partial(), x, width)
        shape[wanted.dim] //= group.size
        return _wrap(y.view(shape), Shard(wanted.dim % x.dim()), x, width)
    whole, some = Replicate(), tokens.is_shard()
    parameters = _each(weights, whole, some), _each(biases, whole, some), _norm(norm, some)
    return _wrap(run(_local(x, tokens), *parameters), tokens, x, width)


def _paired(part: Tensor, like: DTensor) -> Tensor:
    """A gated layer's rows are all the gates, then all the values. A rank needs some of each."""
    mesh, half = like.device_mesh, part.shape[0] // 2
    rank, ranks = mesh.get_local_rank(), mesh.size()
    takers = [(2 * rank + i) % ranks for i in range(2)]
    givers = [rank // 2, (ranks + rank) // 2]
    part = plain(part).roll(half, 0) if takers[0] > takers[1] else plain(part)
    received, sent = ([half * peers.count(r) for r in range(ranks)] for peers in (givers, takers))
    got = all_to_all_single_autograd(part.contiguous(), received, sent, mesh.get_group())
    return wait_tensor(got)  # type: ignore[no-any-return]


def mlp(
    run: Callable[..., Tensor],
    owner: Any,
    x: Any,
    first: tuple[Sequence[Tensor], Sequence[Tensor] | None],
    second: tuple[Any, Tensor | None],
    norm: Any,
) -> Tensor:
    """`run(x, weights1, biases1, weight2, bias2, norm=, split=)` is the layer on local tensors."""
    (weights, biases), (weight2, bias2) = first, second
    placements, tokens = (_placement(weights[0], x), _placement(weight2, x)), _tokens(x)
    if placements == (Shard(0), Shard(1)):
        tokens = tokens if sequences(x, tokens) else Replicate()
        chunks = _overlap.chunks_of(owner)
        split, partial = Split(group_of(x), COLUMN, tokens.is_shard(), chunks), False
    elif placements == (Replicate(), Replicate()):
        split, partial = None, tokens.is_shard()
    else:
        raise ValueError(
            f"an MLP's weights must be placed as (Shard(0), Shard(1)); got {placements}"
        )
    parts = [_each(each, placements[0], partial) for each in (weights, biases)]
    if split and weights[0].shape[0] == 2 * weight2.shape[1]:
        parts = [each and [_paired(each[0], x)] for each in parts]
    rest = _local(weight2, placements[1], partial), _local(bias2, Replicate(), tokens.is_shard())
    y = run(_local(x, tokens), *parts, *rest, norm=_norm(norm, tokens.is_shard()), split=split)
    return _wrap(y, tokens, x, weight2.shape[0])
