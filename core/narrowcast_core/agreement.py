"""What the frontends share to find processes that disagree, before a collective can hang."""

import collections
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from narrowcast_core.numerics.delayed import History
from narrowcast_core.plan import Setting

PATIENCE = 3.0
"""The seconds that a recipe's first use waits for the others' posts. A later process finds ours."""


def describe(setting: Setting) -> str:
    """The same in every process, which the address of a user's function is not."""
    plan, rule = setting.plan, setting.plan.history
    amax = rule.amax if isinstance(rule.amax, str) else "max"
    stable = replace(plan, history=History(rule.length, rule.margin, amax, None, rule.reduce))
    return f"{setting.label} ({stable.name[-6:]})"


def wait_briefly(arrived: Callable[[], bool]) -> bool:
    """Whether the others arrived before `PATIENCE` ran out."""
    start = time.monotonic()
    while not arrived():
        if (waited := time.monotonic() - start) >= PATIENCE:
            return False
        time.sleep(max(waited / 8, 1e-4))
    return True


def name_ranks(ranks: Sequence[int]) -> str:
    names = ", ".join(map(str, ranks[:8]))
    return f"rank{'s' * (len(ranks) > 1)} {names}{', ...' * (len(ranks) > 8)}"


def differences(values: Iterable[tuple[int, str]]) -> str:
    """Which ranks have which value."""
    holders = collections.defaultdict(list)
    for rank, value in values:
        holders[value].append(rank)
    return "; ".join(f"{value} on {name_ranks(ranks)}" for value, ranks in holders.items())
