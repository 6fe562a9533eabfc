"""Keeps `torch.distributed.checkpoint` from losing the shards of a layer that `tp_group` splits.

They are plain tensors, which it takes for copies of one, and writes once. Every such layer has an
entry for its scales, and a save asks that for its size.
"""

from typing import Any, Self

import torch.distributed as dist
from torch import Tensor

from narrowcast.torch._callers import DCP, running
from narrowcast.torch._saving import scales
from narrowcast_core.checks import UnsupportedError

_SAVER = f"{DCP}.state_dict_saver"
_PLAIN = "a layer that tp_group splits holds its shards as plain tensors"
_STYLES = "or split the layer with parallelize_module"


def _merges(ranks: list[int] | None) -> bool:
    """Whether a save is running that several of these ranks share. None stands for any."""
    call = running(_SAVER, "async_save") or running(_SAVER, "_save_state_dict")
    if call is None:  # A stager's own thread does not know who will share the save.
        return running(f"{DCP}._state_dict_stager") is not None
    if call["no_dist"] or not call["use_collectives"] or not dist.is_initialized():
        return False
    sharing = dist.get_process_group_ranks(call["process_group"] or dist.group.WORLD)
    return len(set(sharing).intersection(ranks or sharing)) > 1


class Entry(scales.Entry):
    _ranks: list[int] | None

    def _check_use(self) -> None:
        if _merges(self._ranks):
            raise UnsupportedError(
                f"{_PLAIN}, and torch.distributed.checkpoint would keep only one rank's. Give each "
                "rank of tp_group a checkpoint_id of its own, with the data-parallel group as "
                f"process_group or with no_dist=True; {_STYLES}"
            )

    def to(self, *arguments: Any, **options: Any) -> Self:
        """As `cpu_offload` moves it."""
        return entry(self._live.to(*arguments, **options), self._ranks)  # type: ignore[return-value]


def entry(state: Tensor, ranks: list[int] | None) -> Tensor:
    """For the layer's state dict. `ranks` are those of its group, if it has one yet."""
    if (call := running(DCP, "_get_model_state_dict")) and call["info"].full_state_dict:
        raise UnsupportedError(
            f"{_PLAIN}, which full_state_dict=True cannot join. "
            f"Save each rank's own state dict, {_STYLES}"
        )
    made: Any = Entry.of(state)
    made._ranks = ranks
    return made  # type: ignore[no-any-return]
