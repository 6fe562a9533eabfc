"""Finds ranks that train under different recipes, where one would wait for ever for the other.

Only delayed scaling has a collective of its own, so a rank under another recipe cannot be asked.
Instead each posts its recipe when that changes, with how many training passes came before.
"""

import json
import weakref
from collections.abc import MutableMapping
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist

from narrowcast.torch._agreement import compare, is_pretend
from narrowcast_core.agreement import describe, wait_briefly
from narrowcast_core.plan import Setting


def reduces(setting: Setting) -> bool:
    return setting.plan.history.reduce and setting.plan.delayed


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
        wait_briefly(lambda: check(group))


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
