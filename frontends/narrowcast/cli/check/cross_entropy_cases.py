"""The cross entropy's ops, forward and backward: whole, in shards, and through windows."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from narrowcast.cli.check.comparing import Case, Framework, difference
from narrowcast_backends import dispatch
from narrowcast_core.host import Array, Arrays
from narrowcast_core.ops.cross_entropy import (
    CrossEntropy,
    CrossEntropyGradient,
    JoinShards,
    Objective,
    Window,
)

TOLERANCE = {"float32": 2e-6, "float16": 1e-3, "bfloat16": 8e-3}
"""Relative L2. The order of the sums differs, which may round a gradient to its neighbour."""
_TOKENS = 2, 3


def _step(
    framework: Framework,
    move: Callable[[Array], Array],
    objective: Objective,
    window: Window | None,
    dtype: str,
    shards: int,
) -> Arrays:
    """The losses, and the gradient of each shard."""
    run, rng, width = framework.HOST.run, np.random.default_rng(0), objective.vocabulary // shards
    x = rng.standard_normal((window.end,) if window else (*_TOKENS, objective.vocabulary)) * 4
    if not window:
        x[0, 1, 2], x[0, 2, 1] = math.inf, math.nan
        x[0, 0, 1 : width + 1] = x[1, 2, :-1] = -9.0 if objective.smoothing else -math.inf
    words = [
        [0, 1, objective.ignored],
        [objective.vocabulary, width // 2, objective.vocabulary - 1],
    ]

    def array(values: Array, dtype: str) -> Array:
        return move(framework.array(np.asarray(values), dtype))

    target, g = array(words, "int32"), array(rng.standard_normal(_TOKENS), "float32")
    parts = [
        (array(part, dtype), array([i * width], "int32") if shards > 1 else None, target)
        for i, part in enumerate(np.split(x.astype(np.float32), shards, -1))
    ]
    found = [run(CrossEntropy(objective, window), *part) for part in parts]
    if shards > 1:
        summaries = framework.HOST.xp.stack([summary for _, summary in found])
        found = [run(JoinShards(objective), summaries, target)]
    (loss, statistics), backward = found[0], CrossEntropyGradient(objective, window)
    return loss, *(run(backward, *part, statistics, g)[0] for part in parts)


def _compare(framework: Framework, step: Callable[..., Arrays], dtype: str) -> str | None:
    got = step(framework.move)
    with dispatch.using(dispatch.Dispatcher("reference", None)):
        want = step(lambda x: x)
    for i, pair in enumerate(zip(got, want, strict=True)):
        a, b = map(framework.numpy, pair)
        if fault := difference(a, b, TOLERANCE[dtype if i else "float32"]):
            return f"result {i}: {fault}"
    return None


def cases(framework: Framework) -> Iterator[Case]:
    for objective, window, dtype, shards in (
        (Objective(16411), None, "bfloat16", 1),
        (Objective(3 * 37, 0.0, 5), None, "float32", 3),
        (Objective(2 * 5, 0.2), None, "float16", 2),
        (Objective(4099, 0.1), Window((*_TOKENS, 4099), (4112, 8224), 3), "float32", 1),
        (Objective(72), Window((*_TOKENS, 72), (320, 80)), "bfloat16", 1),
    ):
        step = partial(
            _step, framework, objective=objective, window=window, dtype=dtype, shards=shards
        )
        where = f"strides {window.strides}" if window else f"{shards} shards"
        name = f"cross entropy {objective.vocabulary} {dtype}, {where}"
        yield Case(name, partial(_compare, framework, step, dtype))
