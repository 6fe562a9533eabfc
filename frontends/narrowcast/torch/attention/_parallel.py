"""A `DotProductAttention`'s place among the ranks that share its heads or its tokens."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from narrowcast.torch import _seeds
from narrowcast.torch._collectives import process_group
from narrowcast.torch._tracing import is_tracing
from narrowcast.torch.attention import _consent, _context
from narrowcast.torch.module._parallel import Marked, Member, Membership
from narrowcast.torch.module.base import Leaf
from narrowcast_core.attention.call import alibi_slopes
from narrowcast_core.checks import check_choice


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _drawn_in_fork(device: torch.device, get_tracker: Callable[[], Any], place: int) -> Tensor:
    return _seeds.draw(device, get_tracker, place)


class Parallel(Member, Marked, Leaf):
    """The defaults, of one device, also serve a layer that was pickled without them."""

    cp_comm_type = "p2p"
    _cp: _context.Context | None = None
    _cp_members: tuple[Membership | None, ...] = ()
    _met: Tensor

    def __setstate__(self, state: dict[str, Any]) -> None:
        """It may have been saved by another rank, or in a run with other groups."""
        super().__setstate__(state)
        if groups := self.cp_group:
            self.set_context_parallel_group(groups, cp_comm_type=self.cp_comm_type)

    @property
    def cp_group(self) -> Any:
        """What `set_context_parallel_group` was given; None if the layer takes whole sequences."""
        groups = [process_group(m.group) for m in self._cp_members if m is not None]
        if not groups or len(groups) < len(self._cp_members):
            return None
        return groups if len(groups) > 1 else groups[0]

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
            self._cp, self._cp_members = None, ()
        else:
            self._cp = _context.resolve(cp_group, cp_comm_type, cp_global_ranks)
            self._cp_members = tuple(Membership(process_group(g)) for g in self._cp.groups)
            self._met = _consent.new_table()
        self.cp_comm_type = cp_comm_type

    def _agree(self, cp: _context.Context, settings: dict[str, Any], arrays: list[Any]) -> Any:
        if any(member is None for member in self._cp_members):
            raise RuntimeError(
                "this layer was saved with a cp_group that is not here; call "
                "set_context_parallel_group with a group, or with None for whole sequences"
            )
        return _consent.check(self._met, cp.groups, {"cp_comm_type": cp.kind, **settings}, arrays)

    def _slopes(self, q: Tensor) -> Tensor:
        """ALiBi's, for this rank's heads."""
        member, heads = self._member(), q.shape[2]
        every = torch.arange(heads * self.tp_size, dtype=torch.float32, device=q.device)
        first = 0 if member is None else member.rank * heads
        return alibi_slopes(every)[first : first + heads]  # type: ignore[no-any-return]

    def _place(self, rank: int) -> int:
        """From a tensor-parallel rank, a number that no rank with other tokens has either."""
        return rank if self._cp is None else rank * self._cp.size + self._cp.rank

    def _seed(self, device: torch.device) -> Tensor | None:
        """For dropout; None where the default generator serves as it is."""
        tracker = None if self.sequence_parallel else self.get_rng_state_tracker
        split = self.tp_size > 1 or (self._cp is not None and self._cp.size > 1)
        if device.type == "meta" or (tracker is None and not split):
            return None
        rank = 0 if self._membership is None else self._membership.rank
        if self._membership is None and self.tp_size > 1 and dist.is_initialized():
            rank = dist.get_rank()
        # In a graph a fork would be a break, and the place already sets a split rank apart.
        if tracker is None or (split and is_tracing()):
            return _seeds.draw(device, None, self._place(rank))
        return _drawn_in_fork(device, tracker, self._place(rank))  # type: ignore[no-any-return]
