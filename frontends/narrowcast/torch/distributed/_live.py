"""High-precision weights that FSDP2 gathers as codes. Their shards stay plain tensors."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.nn import Module
from torch.optim.optimizer import register_optimizer_step_post_hook

from narrowcast.torch import _context, _layer_host
from narrowcast.torch._host import HOST
from narrowcast.torch.distributed import _gather
from narrowcast.torch.distributed._places import place_of
from narrowcast.torch.module._parallel import SplitLayer
from narrowcast.torch.module._scaled import Scaled
from narrowcast.torch.tensor import _sharing
from narrowcast.torch.tensor._tensor import local
from narrowcast_core.cast import cdiv
from narrowcast_core.host import Arrays
from narrowcast_core.layers.parallel import Split
from narrowcast_core.layout import Layout
from narrowcast_core.numerics import delayed
from narrowcast_core.ops.quantize import Quantize
from narrowcast_core.place import Place, chunks
from narrowcast_core.plan import Plan, Setting

_steps = 0


def _count_step(*_: Any) -> None:
    global _steps
    _steps += 1


register_optimizer_step_post_hook(_count_step)


class Product(NamedTuple):
    """The weights that a layer stacks for one product, and its row of the delayed state."""

    name: str
    weights: list[Tensor]
    owner: Scaled
    slot: int
    setting: Setting
    flipped: bool = False

    def layout(self, plan: Plan) -> Layout:
        layout = Layout.of_weight(plan, training=True)
        return layout.flipped() if self.flipped else layout


class Cohort:
    """The matrices whose maxima travel together, once in each forward pass.

    No version counter shows every write to a weight. So the maxima serve each matrix only once,
    and none after an optimizer's step, or in another call of the model.
    """

    def __init__(self) -> None:
        self.matrices: list[Live] = []
        self._unused: dict[Live, tuple[_sharing.Notes, list[int]]] = {}

    @_disable_dynamo
    def forget(self, *_: Any) -> None:
        self._unused.clear()

    def notes(self, matrix: "Live") -> _sharing.Notes:
        if matrix not in self._unused or self._unused[matrix][1] != matrix.stamp():
            matrices = self.matrices
            multipliers = [each.own_multiplier() for each in matrices]
            found = _sharing.survey([(each.layout, each.parts) for each in matrices], multipliers)
            self._unused = {m: (x, m.stamp()) for m, x in zip(matrices, found, strict=True)}
        return self._unused.pop(matrix)[0]


class Live(_gather.Matrix):
    """A weight that is quantized for each gather."""

    stands_in = True

    def __init__(self, params: Sequence[Any], product: Product, plan: Plan, cohort: Cohort) -> None:
        super().__init__(params)
        self._places = stacked_places(params)
        self._layout, self._cohort = product.layout(plan), cohort
        self._owner, self._slot = product.owner, product.slot
        self._width = _context.state_width(plan)
        self._notes: _sharing.Notes | None = None
        self._codes: dict[tuple[int, int], Arrays] = {}
        cohort.matrices.append(self)

    @property
    def layout(self) -> Layout:
        return self._layout

    def _part(self, part: int) -> _sharing.Part:
        """In the dtype that FSDP would have gathered."""
        shard = local(self.params[part].sharded_param).detach()
        return _sharing.Part(shard.to(self.device, self.dtype, True), self._places[part])

    def parts(self) -> list[_sharing.Part]:
        return list(map(self._part, range(len(self.params))))

    def _state(self) -> Tensor:
        return self._owner._state(self._width, self.device)

    def own_multiplier(self) -> Tensor | None:
        """Ranks differ in it if they reduce no amaxes, and only some have run the layer."""
        if not (cast := self.layout.first).delayed:
            return None
        return delayed.current_multiplier(HOST, self._state()[self._slot, None], cast.element.max)  # type: ignore[no-any-return]

    def stamp(self) -> list[int]:
        return [_steps, *(param.sharded_param._version for param in self.params)]

    def begin_forward(self) -> None:
        super().begin_forward()
        self._notes = self._cohort.notes(self)
        self._codes.clear()

    def codes(self, part: int, copy: int) -> Arrays:
        """A lone copy is kept for the backward gather."""
        assert self._notes
        if (found := self._codes.pop((part, copy), None)) is None:
            found = _sharing.encode(
                self._part(part), self._notes, copy, self._notes.multiplier.get(0)
            )
            if not self.layout.second and not _gather.in_backward():
                self._codes[part, copy] = found
        return found

    def multiplied(self) -> None:
        """Records the whole weight's amax, as quantizing it there would have."""
        if self._notes and (cast := self.layout.first).delayed:
            amax = self._notes.spanning[0]
            if amax.is_cuda:  # It was made on FSDP's stream.
                amax.record_stream(torch.cuda.current_stream(amax.device))
            operands = amax, self._state(), None, None, None
            _layer_host.execute(Quantize(cast, None, self._slot), operands)

    def values(self) -> Tensor:
        started = []
        for (x, _), (top, bottom) in zip(self.parts(), self.spans, strict=True):
            padded = HOST.pad(x, cdiv(bottom - top, self.group.size), x.shape[1])
            started.append((HOST.collectives.all_gather(padded, self.group), bottom - top))
        return torch.cat([HOST.collectives.wait(each)[:rows] for each, rows in started])


def place_of_param(param: Any) -> Place:
    spec = param.sharded_param._spec
    return place_of(spec.shape, spec.mesh, spec.placements)


def split_of(module: Module) -> Split | None:
    """Of a layer that `tp_group` splits, whose weights do not show it."""
    return module._split() if isinstance(module, SplitLayer) else None


def stacked_places(params: Sequence[Any]) -> list[Place]:
    """In a matrix that stacks the parts as the layer does: each tensor-parallel rank's together."""
    whole, mesh, info = place_of_param(params[0]), params[0].mesh_info, params[0]._module_info
    way, ways = _gather.tensor_parallel_rows(params[0])
    width, columns, across = whole.shape[1], whole.spans[1], whole.cuts[1]
    if split := split_of(info.module):
        rank, size = HOST.collectives.index(split.group), split.group.size
        whole = whole._replace(groups=(*whole.groups, split.group))
        if info.module._partition[info.param_name]:
            spans = chunks((0, width := width * size), size)
            columns, across = spans[rank], tuple(stop for _, stop in spans)
        else:
            way, ways = rank, size
    edges = [0, *itertools.accumulate([param._orig_size[0] for param in params] * ways)]
    parts = [chunks(span, mesh.shard_mesh_size) for span in itertools.pairwise(edges)]
    down = tuple(sorted({stop for shards in parts for _, stop in shards}))
    return [
        Place(
            (edges[-1], width), (rows[mesh.shard_mesh_rank], columns), (down, across), whole.groups
        )
        for rows in parts[way * len(params) :][: len(params)]
    ]
