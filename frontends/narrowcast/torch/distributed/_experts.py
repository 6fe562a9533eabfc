"""Expert parallelism: each rank has a run of the experts, and tokens travel to them and back."""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from narrowcast.torch import _context, _seeds
from narrowcast.torch._agreement import agree
from narrowcast.torch._autocast import active_key
from narrowcast.torch._collectives import process_group
from narrowcast.torch._functional import keys_of
from narrowcast.torch._host import HOST, device_capabilities, dtype_name
from narrowcast.torch._layer_host import own, refuse_second_derivative
from narrowcast.torch._routing import room
from narrowcast.torch._upload import is_capturing
from narrowcast.torch.module._parallel import Membership
from narrowcast.torch.module.grouped_mlp import GroupedMLP
from narrowcast_core.agreement import describe
from narrowcast_core.cast import Cast
from narrowcast_core.checks import UnsupportedError
from narrowcast_core.collectives import Group
from narrowcast_core.host import Arrays
from narrowcast_core.layers import routing
from narrowcast_core.layers.routing import COLLECT, SPREAD
from narrowcast_core.ops.dequantize import Dequantize
from narrowcast_core.ops.quantize import Quantize
from narrowcast_core.ops.sort import SortChunks

_SORT_CHUNKS = SortChunks()


class _Route(NamedTuple):
    """The way from a rank's tokens to the rows of its experts. Rows arrive sorted by sender."""

    group: Group
    slots: Tensor
    sent: list[int]
    received: list[int]
    order: Tensor
    """For each of the experts' rows, its place among those that arrive."""

    def _swap(self, arrays: Arrays, to: list[int], of: list[int]) -> list[Any]:
        wire = HOST.collectives
        started = [None if x is None else wire.exchange(x, of, to, self.group) for x in arrays]
        return [each and wire.wait(each) for each in started]

    def out(self, values: Tensor | None, *matrices: Tensor) -> Arrays:
        """Matrices with a row for each token, of any dtype; and a value for each of its slots."""
        rows = room(sum(self.sent), self.slots)
        first, values, _ = HOST.run(SPREAD, matrices[0], self.slots, rows, values, None, None)
        rest = (HOST.run(SPREAD, x, self.slots, rows, None, None, None)[0] for x in matrices[1:])
        values, first, *more = self._swap((values, first, *rest), self.sent, self.received)
        first, values = HOST.run(COLLECT, first, self.order, None, values)
        gathered = (HOST.run(COLLECT, x, self.order, None, None)[0] for x in more)
        return None if values is None else values[:, 0], first, *gathered

    def back(self, values: Tensor | None, y: Tensor) -> Arrays:
        """The transpose of `out`: each token's rows are summed."""
        values, rows = None if values is None else values[:, None], room(len(y), y)
        y, values, _ = HOST.run(SPREAD, y, self.order, rows, values, None, None)
        y, values = self._swap((y, values), self.received, self.sent)
        return HOST.run(COLLECT, y, self.slots, None, values)[::-1]


def _route(group: Group, slots: Tensor, counts: Tensor) -> tuple[_Route, Tensor]:
    """Also the rows of each of this rank's experts."""
    wire = HOST.collectives
    arriving = wire.wait(wire.all_to_all(counts, group))
    by_rank = torch.stack([counts, arriving]).view(2, group.size, -1)
    sent, received = by_rank.sum(2).tolist()  # The layer's one wait for the device.
    by_expert = torch.arange(len(counts), device=counts.device).view(group.size, -1).T.flatten()
    (order,) = HOST.run(_SORT_CHUNKS, arriving, by_expert, room(sum(received), slots))
    return _Route(group, slots, sent, received, order), by_rank[1].sum(0)


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, probs: Tensor, route: _Route, cast: Cast | None) -> Arrays:
        ctx.route = route
        if cast is None:
            return tuple(map(own, route.out(probs, x)))

        def turned(scales: Tensor) -> Tensor:
            return scales.T.contiguous() if cast.scales_transposed else scales

        codes, scales, *_ = HOST.run(Quantize(cast, None), x, None, None, None, None)
        probs, codes, scales = route.out(probs, codes, turned(scales))
        (rows,) = HOST.run(Dequantize(cast, dtype_name(x.dtype)), codes, turned(scales), None)
        return own(probs), own(rows[:, : x.shape[1]])

    @staticmethod
    def backward(ctx: Any, to_probs: Tensor, g: Tensor) -> Arrays:
        refuse_second_derivative()
        to_probs, dx = ctx.route.back(to_probs, g)
        return dx, to_probs, None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, route: _Route) -> Tensor:
        ctx.route = route
        return own(route.back(None, y)[1])

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Arrays:
        refuse_second_derivative()
        return ctx.route.out(None, g)[1], None


class ExpertShare(GroupedMLP):
    """One rank's experts. Their parameters keep the numbers that they have among all the experts,
    and the delayed state has rows for all, so a checkpoint does not depend on the ranks."""

    def __init__(self, group: dist.ProcessGroup, experts: int, *sizes: int, **options: Any) -> None:
        member = Membership(group)
        if experts % member.size:
            raise ValueError(
                f"num_experts={experts} must be a multiple of ep_group's {member.size} ranks"
            )
        if options["single_grouped_weight"]:
            raise ValueError(
                "with ep_group, each expert is saved under its own number; "
                "leave single_grouped_weight=False"
            )
        mine = experts // member.size
        vars(self).update(_member_of=member, _agreed=set())
        self._others = mine * member.rank, experts - mine * (member.rank + 1)
        super().__init__(mine, *sizes, **options)

    _member_of: Membership | None
    _agreed: set[Any]

    def _group(self) -> Group:
        member = self._member_of
        if member is None or member.rank * self.num_gemms != self._others[0]:
            raise RuntimeError(
                "this MoE was saved by another rank, or with an ep_group that is not here; "
                "build a new one, and load the state dict"
            )
        return member.group

    def _weight_stream(self, name: str, device: torch.device) -> AbstractContextManager[Any]:
        return _seeds.seeded(device, _seeds.draw(device, None, self._others[0]))

    def _refuse_sharing(self, ranks: list[int], what: str, advice: str) -> None:
        ours = dist.get_process_group_ranks(process_group(self._group()))
        if len(set(ours).intersection(ranks)) > 1:
            raise ValueError(
                f"{what} would mix the different experts of ep_group's ranks; {advice}"
            )

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, DTensor) and (mesh := value.device_mesh) not in self._agreed:
            advice = "first shard `experts` over a mesh whose ranks have the same ones"
            self._refuse_sharing(mesh.mesh.flatten().tolist(), "fully_shard", advice)
            self._agreed.add(mesh)
        super().__setattr__(name, value)

    def _check(self, keys: tuple[str, ...], x: Tensor, probs: Tensor, quantize: bool) -> None:
        """Once for each configuration."""
        ddp: Any = DistributedDataParallel._get_active_ddp_module()
        grad = torch.is_grad_enabled()
        facts = {
            "recipe": keys,
            "experts and width": (self.num_gemms, x.shape[1]),
            "dtype": x.dtype,
            "quantize_dispatch": quantize,
            "need for gradients": (
                grad and (x.requires_grad or probs.requires_grad),
                grad and any(weight.requires_grad for weight in self.parameters()),
            ),
        }
        if (configuration := (id(ddp), *facts.values())) in self._agreed:
            return
        if ddp and not set(self.parameters()).isdisjoint(ddp._module_parameters):
            advice = "have it ignore the parameters of `experts`"
            self._refuse_sharing(dist.get_process_group_ranks(ddp.process_group), "DDP", advice)
        recipe = ", ".join(describe(_context.SETTINGS[key]) for key in keys) or None
        agree(process_group(self._group()), "expert parallelism", facts | {"recipe": recipe})
        self._agreed.add(configuration)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_agreed": set()}

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _on_tokens(self, x: Tensor, routed: Arrays, first: bool | None, quantize: bool) -> Tensor:
        """`routed` has the tokens' slots and probabilities, and the counts of all the experts."""
        if is_capturing(x.device):
            raise UnsupportedError(
                "a MoE with ep_group reads its sizes on the host, so a CUDA graph cannot hold it"
            )
        (slots, probs, counts), key = routed, active_key()
        keys = keys_of(self, key) if key else ()
        self._check(keys, x, probs, quantize)
        plan = None
        if keys and quantize:
            plan = device_capabilities(x.device).admit(_context.SETTINGS[keys[0]])
        route, sizes = _route(self._group(), slots, counts)
        probs, rows = _Dispatch.apply(x, probs, route, routing.travelling_cast(plan))  # type: ignore[no-untyped-call]
        return _Combine.apply(self(rows, sizes, probs, first), route)  # type: ignore[no-any-return, no-untyped-call]
