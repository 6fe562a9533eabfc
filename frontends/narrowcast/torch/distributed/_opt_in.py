"""High-precision weights that FSDP2 gathers as codes. Their shards stay plain tensors."""

import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.nn import Module
from torch.optim.optimizer import register_optimizer_step_post_hook

from narrowcast.torch import _context, _layer_host
from narrowcast.torch._agreement import agree
from narrowcast.torch._autocast import get_default_recipe
from narrowcast.torch._collectives import process_group
from narrowcast.torch._convert import llama
from narrowcast.torch._convert.binding import binding_of
from narrowcast.torch._convert.layers import ConvertedConv1D
from narrowcast.torch._host import HOST, device_capabilities
from narrowcast.torch.distributed import _gather
from narrowcast.torch.distributed._places import place_of
from narrowcast.torch.module._parallel import SplitLayer
from narrowcast.torch.module._scaled import Scaled
from narrowcast.torch.tensor import _sharing
from narrowcast.torch.tensor._tensor import is_quantized, local
from narrowcast_core.cast import cdiv
from narrowcast_core.host import Arrays
from narrowcast_core.layers.parallel import Split
from narrowcast_core.layout import Layout
from narrowcast_core.numerics import delayed
from narrowcast_core.numerics.delayed import TENSORS, WEIGHT
from narrowcast_core.ops.quantize import Quantize
from narrowcast_core.place import Place, chunks
from narrowcast_core.plan import Plan, Recipe, Setting

_steps = 0


def _count_step(*_: Any) -> None:
    global _steps
    _steps += 1


register_optimizer_step_post_hook(_count_step)


class _Product(NamedTuple):
    """The weights that a layer stacks for one product, and its row of the delayed state."""

    name: str
    weights: list[Tensor]
    owner: Scaled
    slot: int
    setting: Setting
    flipped: bool = False


class _Cohort:
    """The matrices whose maxima travel together, once in each forward pass.

    No version counter shows every write to a weight. So the maxima serve each matrix only once,
    and none after an optimizer's step, or in another call of the model.
    """

    def __init__(self) -> None:
        self.matrices: list[_Live] = []
        self._unused: dict[_Live, tuple[_sharing.Notes, list[int]]] = {}

    @_disable_dynamo
    def forget(self, *_: Any) -> None:
        self._unused.clear()

    def notes(self, matrix: "_Live") -> _sharing.Notes:
        if matrix not in self._unused or self._unused[matrix][1] != matrix.stamp():
            matrices = self.matrices
            multipliers = [each.own_multiplier() for each in matrices]
            found = _sharing.survey([(each.layout, each.parts) for each in matrices], multipliers)
            self._unused = {m: (x, m.stamp()) for m, x in zip(matrices, found, strict=True)}
        return self._unused.pop(matrix)[0]


class _Live(_gather.Matrix):
    stands_in = True

    def __init__(
        self, params: Sequence[Any], product: _Product, plan: Plan, cohort: _Cohort
    ) -> None:
        super().__init__(params)
        self._places = _places(params)
        self._layout, self._cohort = _layout(product, plan), cohort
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


def _layout(product: _Product, plan: Plan) -> Layout:
    layout = Layout.of_weight(plan, training=True)
    return layout.flipped() if product.flipped else layout


def _place(param: Any) -> Place:
    spec = param.sharded_param._spec
    return place_of(spec.shape, spec.mesh, spec.placements)


def _split(module: Module) -> Split | None:
    """Of a layer that `tp_group` splits, whose weights do not show it."""
    return module._split() if isinstance(module, SplitLayer) else None


def _places(params: Sequence[Any]) -> list[Place]:
    """In a matrix that stacks the parts as the layer does: each tensor-parallel rank's together."""
    whole, mesh, info = _place(params[0]), params[0].mesh_info, params[0]._module_info
    way, ways = _gather.tensor_parallel_rows(params[0])
    width, columns, across = whole.shape[1], whole.spans[1], whole.cuts[1]
    if split := _split(info.module):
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


def _setting(module: Module, recipe: Recipe | None, emulate: bool) -> Setting | None:
    if (bound := binding_of(module)) and (recipe is None or bound.recipe is None):
        return Setting.of(bound.recipe, bound.emulate or emulate) if bound.recipe else None
    return Setting.of(recipe or get_default_recipe(), emulate)


def _products(model: Module, recipe: Recipe | None, emulate: bool) -> Iterator[_Product]:
    fused: set[Module] = set()
    module: Any
    for name, module in model.named_modules():
        if not isinstance(module, Scaled) or module in fused:
            continue
        if (setting := _setting(module, recipe, emulate)) is None:
            continue
        if isinstance(module, llama.FusedDecoder):
            if not llama.obstacle(module, _context.register(setting)):
                gate, up, down = module.mlp.gate_proj, module.mlp.up_proj, module.mlp.down_proj
                fused |= {gate, up, down}
                path = f"{name}.mlp".lstrip(".")
                yield _Product(path, [gate.weight, up.weight], module, WEIGHT, setting)
                yield _Product(
                    f"{path}.down_proj", [down.weight], module, TENSORS + WEIGHT, setting
                )
            continue
        names = module._product_names()  # type: ignore[operator]
        stacks = [module.weight_names] if hasattr(module, "weight_names") else [[k] for k in names]
        keys: Any
        for i, keys in enumerate(stacks):
            weights: Any = [module._parameters.get(key) for key in keys]
            how = setting.for_layer(names[keys[0]]), isinstance(module, ConvertedConv1D)
            path = f"{name}.{keys[0]}".lstrip(".")
            yield _Product(path, weights, module, module._first_row(i) + WEIGHT, *how)


def _sharded(model: Module) -> dict[int, Any]:
    """FSDP's record of each parameter, by the parameter's identity."""
    found = {}
    for group in _gather.groups_in(model):
        for param in group.fsdp_params:
            param._together, found[id(param.sharded_param)] = group, param
    if any(param.all_gather_outputs for param in found.values()):
        raise RuntimeError(
            "this model has already been gathered; "
            "call enable_quantized_all_gather before its first forward pass"
        )
    if not found:
        raise ValueError(
            f"this {type(model).__name__} has no parameter that fully_shard has sharded; "
            "call enable_quantized_all_gather after fully_shard"
        )
    return found


def _obstacle(params: Sequence[Any], layout: Layout, plan: Plan) -> str | None:
    if params[0].sharded_param.dim() != 2:
        return "it stacks the matrices of several experts"
    if any(cast.stochastic for cast in layout.casts()):
        return "the recipe rounds weights at random"
    if not plan.dgrad and not plan.dequantize_saved:
        return "the recipe's backward pass reads it in high precision"
    if layout.second and layout.second.delayed != layout.first.delayed:
        return "only one of its copies has a delayed scale"
    kinds = {(p._together, p.sharded_param.dtype, p.sharded_param.placements) for p in params}
    if len(kinds) > 1:
        return "its parts differ in their dtype or their sharding"
    if reason := next(filter(None, (_gather.obstacle(p, layout, _place(p)) for p in params)), None):
        return reason
    place, rows = _places(params)[0], sum(param._orig_size[0] for param in params)
    return _gather.uneven(layout, place.shape[0], place.shape[0] // rows) or place.obstacle(layout)


def _agree(model: Module, sharded: dict[int, Any], chosen: list[Any]) -> None:
    """Each group, on the weights that it shares. Beyond it, ranks may hold other experts."""
    matrices = [param for param in sharded.values() if param.sharded_param.dim() == 2]
    groups = [group for param in matrices for group in _place(param).groups]
    splits = filter(None, (_split(module) for module in model.modules()))
    facts: dict[Any, dict[str, Any]] = {g: {} for g in (*groups, *(each.group for each in splits))}
    for params, product, plan in chosen:
        dtype = params[0].mp_policy.param_dtype or product.weights[0].dtype
        for group in _places(params)[0].groups:
            facts[group] |= {
                f"recipe for {product.name}": product.setting.label,
                f"casts for {product.name}": _layout(product, plan),
                f"shape and dtype of {product.name}": [(*w.shape, dtype) for w in product.weights],
            }
    for group, shared in facts.items():
        agree(process_group(group), "enable_quantized_all_gather", shared)


def enable(model: Module, recipe: Recipe | None, emulate: bool) -> None:
    sharded, chosen, left = _sharded(model), [], {}
    for product in _products(model, recipe, emulate):
        params: list[Any] = [sharded.get(id(weight)) for weight in product.weights]
        stored = any(map(is_quantized, product.weights))
        if stored or not all(p and not p._module_info.shared_modules for p in params):
            continue
        plan = device_capabilities(params[0].device).admit(product.setting)
        if plan.fprop is None:
            left[product.name] = "the recipe's forward pass reads it in high precision"
        elif reason := _obstacle(params, _layout(product, plan), plan):
            left[product.name] = reason
        else:
            chosen.append((params, product, plan))
    _agree(model, sharded, chosen)
    cohort = _Cohort()
    model.register_forward_pre_hook(cohort.forget, prepend=True)
    for params, product, plan in chosen:
        for param in params:
            param.__class__ = _gather.Hooked
        _Live(params, product, plan, cohort)
        for param in params:
            param._init_extensions()
    for reason in dict.fromkeys(left.values()):
        names = [name for name, why in left.items() if why == reason]
        more = f" and {len(names) - 1} more" * (len(names) > 1)
        warnings.warn(
            f"{names[0]}{more} will be gathered in high precision: {reason}", stacklevel=3
        )
