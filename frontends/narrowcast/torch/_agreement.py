"""How ranks compare notes before a collective that would hang, or mix up bytes, if they differed.

Notes go through the group's key-value store, which needs no device and cannot be taken for another
collective. A round trip takes a fraction of a millisecond, so it is not for every step.
Ranks count the notes that are like their own, and read the others' only if some are not: one server
answers them all.
"""

import collections
import hashlib
import json
import time
import weakref
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import torch.distributed as dist

from narrowcast_core import agreement

_rounds: MutableMapping[Any, collections.Counter[str]] = weakref.WeakKeyDictionary()
_spent: MutableMapping[Any, dict[str, tuple[str, ...]]] = weakref.WeakKeyDictionary()


def _timeout(group: Any) -> float:
    """The group's own, less a little, so that our error comes before that of a waiting peer."""
    options = getattr(group._get_backend(group._device_types[0]), "options", None)
    limit = getattr(options, "_timeout", dist.constants.default_pg_timeout)
    return 0.9 * limit.total_seconds()


def is_pretend(group: dist.ProcessGroup) -> bool:
    """PyTorch's fake backend, under which one process stands for all."""
    return dist.get_backend(group) == "fake"


def exchange(
    group: dist.ProcessGroup,
    what: str,
    note: Any,
    *,
    topic: str = "",
    watch: Callable[[], object] | None = None,
) -> list[Any]:
    """Every rank's note, through JSON. All ranks call this equally often with each `topic`.

    `watch` is called now and then while a rank is late. It may raise.
    """
    if is_pretend(group):
        return [json.loads(json.dumps(note, default=str))] * group.size()
    rounds, store = _rounds.setdefault(group, collections.Counter()), group.get_group_store()
    folder, size = f"narrowcast/{topic}/{rounds[topic]}", group.size()
    rounds[topic] += 1
    keys, text = [f"{folder}/{rank}" for rank in range(size)], json.dumps(note, default=str)
    alike = f"{folder}/{hashlib.sha256(text.encode()).hexdigest()}"
    store.set(keys[group.rank()], text)
    store.add(alike, 1)
    if store.add(f"{folder}/count", 1) == size:
        store.set(f"{folder}/done", "1")
    start = time.monotonic()
    while not store.check([f"{folder}/done"]):
        waited = time.monotonic() - start
        if waited > 1:
            late = [rank for rank, key in enumerate(keys) if not store.check([key])]
            if late and watch:
                watch()
            if late and waited > _timeout(group):
                raise RuntimeError(
                    f"{what} waited {waited:.0f} s for {name_ranks(group, late)} to confirm "
                    f"{note}. Every rank of the group must make the same calls, under the same "
                    "recipe and with the same shapes"
                )
        time.sleep(min(max(waited / 8, 1e-4), 1))
    # Every rank has now read the round before.
    spent = _spent.setdefault(group, {})
    for key in spent.get(topic, ()):
        store.delete_key(key)
    shared = (f"{folder}/count", f"{folder}/done") if group.rank() == 0 else ()
    spent[topic] = keys[group.rank()], alike, *shared
    if store.add(alike, 0) == size:
        return [json.loads(text)] * size
    return [json.loads(value) for value in store.multi_get(keys)]


def name_ranks(group: dist.ProcessGroup, ranks: list[int]) -> str:
    """By the global ranks that users see in their logs."""
    return agreement.name_ranks([dist.get_global_rank(group, rank) for rank in ranks])


def compare(group: dist.ProcessGroup, what: str, notes: Sequence[Mapping[str, Any]]) -> None:
    for fact in dict.fromkeys(fact for note in notes for fact in note):
        values = [str(note.get(fact)) for note in notes]
        if len(set(values)) > 1:
            ranks = (dist.get_global_rank(group, rank) for rank in range(len(notes)))
            found = agreement.differences(zip(ranks, values, strict=True))
            raise ValueError(f"{what} needs the same {fact} on every rank; got {found}")


def agree(group: dist.ProcessGroup, what: str, facts: Mapping[str, Any]) -> None:
    """Raises the same error on every rank, unless all give the same facts."""
    notes = exchange(group, what, dict(facts))
    if notes.count(notes[0]) < len(notes):
        compare(group, what, notes)
