"""The groups of a `DotProductAttention`. They are held by name, so that it can be copied."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from narrowcast.torch import _seeds
from narrowcast.torch._collectives import as_group, process_group
from narrowcast.torch.attention import _consent, _context
from narrowcast.torch.attention._inputs import Share
from narrowcast.torch.module._arguments import check_size
from narrowcast.torch.module.base import Leaf
from narrowcast_core.checks import check_choice
from narrowcast_core.layers.transformer import Heads


class Parallel(Leaf):
    """The defaults, of one device, also serve a layer that was pickled without them."""

    _share = Share()
    _cp: _context.Context | None = None
    _met: Tensor
    sequence_parallel = False
    get_rng_state_tracker: Any = None
    cp_comm_type = "p2p"

    def _split_heads(self, heads: Heads, tp_size: int, tp_group: Any) -> None:
        size = check_size("tp_size", tp_size)
        if size == 1 and tp_group is not None:
            size = as_group(tp_group).size
        if heads.groups % size:
            raise ValueError(
                f"tensor parallelism over {size} ranks shares out whole groups of heads, so "
                f"num_attention_heads={heads.queries} and num_gqa_groups={heads.groups} must be "
                f"multiples of {size}"
            )
        self._share = Share(size)
        self.set_tensor_parallel_group(tp_group)

    @property
    def tp_size(self) -> int:
        return self._share.size

    @property
    def tp_group(self) -> dist.ProcessGroup | None:
        return None if self._share.group is None else process_group(self._share.group)

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        """For a layer that was built with `tp_size` alone."""
        size = self._share.size
        if tp_group is None:
            self._share = Share(size, 0 if size == 1 else None)
        elif (group := as_group(tp_group)).size == size:
            self._share = Share(size, tp_group.rank(), group)
        else:
            raise ValueError(
                f"tp_group has {group.size} ranks, but the layer has the heads of tp_size={size}; "
                f"build it with tp_size={group.size}"
            )

    @property
    def cp_group(self) -> Any:
        groups = [] if self._cp is None else [process_group(group) for group in self._cp.groups]
        return groups if len(groups) > 1 else next(iter(groups), None)

    def set_context_parallel_group(
        self,
        cp_group: Any,
        cp_global_ranks: Any = None,
        cp_stream: Any = None,
        cp_comm_type: str = "p2p",
    ) -> None:
        """From now on the layer takes this rank's tokens. A `cp_group` of None ends that.

        Args:
            cp_group: a process group; for "a2a+p2p", that of the all-to-all and that of the ring.
            cp_global_ranks: None, or the group's ranks, which are then checked.
            cp_stream: a hint. Transfers run on the group's own stream.
            cp_comm_type: "p2p" passes keys and values round a ring, "all_gather" fetches them all
                at once, and "a2a" trades tokens for heads.
        """
        check_choice("cp_comm_type", cp_comm_type, _context.KINDS)
        if cp_group is None:
            self._cp = None
        else:
            self._cp = _context.resolve(cp_group, cp_comm_type, cp_global_ranks)
            self._met = _consent.new_table()
        self.cp_comm_type = cp_comm_type

    def _seed(self, device: torch.device) -> Tensor | None:
        """For dropout; None where the default generator serves as it is."""
        tracker = None if self.sequence_parallel else self.get_rng_state_tracker
        place, size = self._share.rank, self._share.size
        if place is None:
            place = dist.get_rank() if dist.is_initialized() else 0
        if self._cp is not None:
            place, size = place * self._cp.size + self._cp.rank, size * self._cp.size
        if device.type == "meta" or (size == 1 and tracker is None):
            return None
        return _seeds.draw(device, tracker, place)
