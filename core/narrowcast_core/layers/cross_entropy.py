"""What both frontends do around the cross entropy's ops: check the arguments, and take the mean."""

import math
from numbers import Real

from narrowcast_core.checks import check_integer
from narrowcast_core.host import Array, Host, check_float
from narrowcast_core.ops.cross_entropy import Objective

_NARROW = "int8", "uint8", "int16", "uint16", "uint32"


def objective_of(host: Host, x: Array, shards: int, smoothing: float, ignored: int) -> Objective:
    shape, dtype = host.spec(x)
    check_float("inp", dtype)
    if len(shape) < 2 or shape[-1] == 0:
        raise ValueError(
            f"inp must be logits of shape [*tokens, vocabulary], with at least one axis of tokens "
            f"and one word; got shape {shape}"
        )
    if isinstance(smoothing, bool) or not isinstance(smoothing, Real) or not 0 <= smoothing <= 1:
        raise ValueError(f"label_smoothing must be a number from 0 to 1; got {smoothing!r}")
    ignored = check_integer("ignore_idx", ignored, -(2**31), 2**31 - 1)
    return Objective(int(shape[-1]) * shards, float(smoothing), ignored)


def targets_for(host: Host, x: Array, target: Array) -> Array:
    """In the shape of the tokens of `x`, and in a dtype that the ops take."""
    (shape, dtype), tokens = host.spec(target), tuple(x.shape[:-1])
    if dtype not in ("int32", "int64", *_NARROW):
        raise TypeError(f"target must hold the words' ids, as int32 or int64; got {dtype}")
    if shape != tokens:
        # Equal counts are not enough: [b, s] for [s, b] would pair each token with another's word.
        if [n for n in shape if n != 1] not in ([n for n in tokens if n != 1], [math.prod(tokens)]):
            raise ValueError(
                f"logits of shape {tuple(x.shape)} need a target of shape {tokens}, or a flat one; "
                f"got {shape}"
            )
        target = target.reshape(tokens)
    return host.astype(target, "int32") if dtype in _NARROW else target


def check_targets(objective: Objective, target: Array) -> None:
    """For when reading them would not wait on a device."""
    vocabulary, _, ignored = objective
    unknown = target[((target < 0) | (target >= vocabulary)) & (target != ignored)]
    if len(unknown):
        raise ValueError(
            f"target holds {int(unknown[0])}, which is neither an id in the vocabulary of "
            f"{vocabulary} words nor ignore_idx={ignored}"
        )


def mean(host: Host, objective: Objective, loss: Array, target: Array) -> Array:
    """Over the tokens that are not ignored; 0 if there are none."""
    return loss.sum() / host.xp.clip((target != objective.ignored).sum(), 1, None)
