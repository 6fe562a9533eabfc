"""Finds ranks that train under different recipes, where one would wait for ever for the other.

Only delayed scaling has a collective of its own, so a rank under another recipe cannot be asked.
Instead each posts its recipe when that changes, with how many training passes came before.
"""

import json
import time
import weakref
from collections.abc import MutableMapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch.distributed as dist

from narrowcast.torch._agreement import compare, is_pretend
from narrowcast_core.numerics.delayed import History
from narrowcast_core.plan import Setting

PATIENCE = 3.0
"""The seconds that a recipe's first pass waits for the others' posts. A later rank finds ours."""


def reduces(setting: Setting) -> bool:
    return setting.plan.history.reduce and setting.plan.delayed


def describe(setting: Setting) -> str:
    """The same in every process, which the address of a user's function is not."""
    plan, rule = setting.plan, setting.plan.history
    amax = rule.amax if isinstance(rule.amax, str) else "max"
    stable = replace(plan, history=History(rule.length, rule.margin, amax, None, rule.reduce))
    return f"{setting.label} ({stable.name[-6:]})"


@dataclass
class _Progress:
    passes: int = 0
    setting: Setting | None = None
    post: list[Any] = field(default_factory=list)
    """The pass at which the recipe changed, its description, and whether all must share it."""
    used: set[str] = field(default_factory=set)


_progress: MutableMapping[Any, _Progress] = weakref.WeakKeyDictionary()


def _key(rank: int) -> str:
    return f"narrowcast/recipe/{rank}"


def begin(group: dist.ProcessGroup, setting: Setting, named: bool) -> None:
    """A training pass begins. `named` says that the user gave the group, so all of it trains."""
    own = _progress.setdefault(group, _Progress())
    own.passes += 1
    if setting == own.setting or is_pretend(group):
        return
    recipe = describe(setting)
    own.setting, own.post = setting, [own.passes, recipe, named or reduces(setting)]
    group.get_group_store().set(_key(group.rank()), json.dumps(own.post))
    if recipe not in own.used:
        own.used.add(recipe)
        start = time.monotonic()
        while not check(group) and (waited := time.monotonic() - start) < PATIENCE:
            time.sleep(max(waited / 8, 1e-4))


def check(group: dist.ProcessGroup) -> bool:
    """Raises if a rank took up another recipe at the same pass. Says whether all have got there."""
    store, keys = group.get_group_store(), [_key(rank) for rank in range(group.size())]
    if group not in _progress or not store.check(keys):
        return False
    passes, recipe, _ = _progress[group].post
    posts = [json.loads(post) for post in store.multi_get(keys)]
    if any(strict for at, _, strict in posts if at == passes):
        notes = [{"recipe": theirs if at == passes else recipe} for at, theirs, _ in posts]
        compare(group, "training under autocast", notes)
    return all(at >= passes or theirs == recipe for at, theirs, _ in posts)
