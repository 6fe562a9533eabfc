"""Styles for `parallelize_module`. They place the parameters, and the layers do the rest."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Placement,
    Replicate,
    Shard,
    distribute_tensor,
    parallel,
)
from torch.nn import Module, Parameter

from narrowcast.torch import _dtensor
from narrowcast.torch._convert.layers import ConvertedConv1D, ConvertedLinear
from narrowcast.torch.attention import MultiheadAttention
from narrowcast.torch.distributed import _shared_input
from narrowcast.torch.module import LayerNormMLP
from narrowcast.torch.module._initializer import TrackerGetter
from narrowcast.torch.module._parallel import Membership
from narrowcast.torch.module._projection import Projection
from narrowcast.torch.transformer import TransformerLayer

__all__ = ["ColwiseParallel", "PrepareQuantizedModuleInput", "RowwiseParallel", "TensorParallel"]

_Placements = Mapping[str, Placement]
"""By parameter. Those that it does not name are replicated."""


def _check(module: Module, mesh: DeviceMesh, placements: _Placements) -> None:
    kind = type(module).__name__
    if mesh.ndim != 1:
        raise ValueError(f"tensor parallelism takes one axis, such as mesh['tp']; got {mesh}")
    if getattr(module, "_mode", None) or getattr(module, "tp_size", 1) > 1:
        raise ValueError(f"this {kind} is already split by its tp_group; build it without one")
    if getattr(module, "fuse_wgrad_accumulation", False):
        raise ValueError(f"a {kind} with fuse_wgrad_accumulation=True needs tp_group, not DTensors")
    for name, parameter in module.named_parameters(recurse=False):
        if isinstance(parameter, DTensor):
            raise ValueError(
                f"{kind}.{name} is already a DTensor; parallelize a layer once, before fully_shard"
            )
        if isinstance(placement := placements.get(name), Shard):
            _dtensor.check_divides(f"{kind}.{name}", parameter.shape, placement.dim, mesh.size())


def _place(module: Module, mesh: DeviceMesh, placements: _Placements, source: int | None) -> None:
    _check(module, mesh, placements)
    for name, old in list(module.named_parameters(recurse=False)):
        where = [placements.get(name, Replicate())]
        placed = distribute_tensor(old, mesh, where, src_data_rank=source)
        module.register_parameter(name, Parameter(placed, old.requires_grad))


def _enter(mesh: DeviceMesh, layout: Placement, module: Module, inputs: Any) -> Any:
    if not inputs:
        raise TypeError(f"give the input of a parallelized {type(module).__name__} by position")
    x = inputs[0]
    if not isinstance(x, DTensor):
        x = DTensor.from_local(x, mesh, [_counted(layout, x)])
    return x, *inputs[1:]


def _counted(layout: Placement, x: Tensor) -> Placement:
    """With its axis counted from the front."""
    return Shard(layout.dim % x.dim()) if isinstance(layout, Shard) else layout


def _leave(layout: Placement, local: bool, module: Module, inputs: Any, outputs: Any) -> Any:
    y, *rest = outputs if isinstance(outputs, tuple) else (outputs,)
    if y.placements != (wanted := _counted(layout, y),):
        y = y.redistribute(placements=[wanted])
    if local:
        # A returned bias will be added to this rank's tokens.
        partial = [Partial()] if wanted.is_shard() and not wanted.is_shard(y.dim() - 1) else None
        y, rest = y.to_local(), [_unwrapped(x, partial) for x in rest]
    return (y, *rest) if rest else y


def _unwrapped(x: Any, partial: Any) -> Any:
    if not isinstance(x, DTensor):
        return x
    return x.to_local(grad_placements=partial if x.placements[0].is_replicate() else None)


def _hook(module: Module, mesh: DeviceMesh, given: Any, wanted: Any, local: bool = True) -> Module:
    module.register_forward_pre_hook(functools.partial(_enter, mesh, given))
    module.register_forward_hook(functools.partial(_leave, wanted, local))
    return module


def _product(layer: Any, axis: int) -> _Placements:
    """Those of a layer whose weight, as `[out, in]`, is split along `axis`."""
    weights = getattr(layer, "weight_names", ["weight"])
    biases = getattr(layer, "bias_names", ["bias"]) if axis == 0 else []
    stored = Shard(1 - axis if isinstance(layer, ConvertedConv1D) else axis)
    return dict.fromkeys(weights, stored) | dict.fromkeys(biases, Shard(0))


class ColwiseParallel(parallel.ColwiseParallel):
    """PyTorch's, for our layers too. An input that is split by sequence is gathered as codes."""

    def _apply(self, module: Module, device_mesh: DeviceMesh) -> Module:
        if not isinstance(module, Projection | ConvertedLinear):
            return super()._apply(module, device_mesh)
        (given,), (wanted,), local = self.input_layouts, self.output_layouts, self.use_local_output
        if len(getattr(module, "weight_names", ())) > 1 and (wanted != Shard(-1) or not local):
            raise ValueError(
                "with parameters_split, each rank's output holds its share of every part; leave "
                "output_layouts and use_local_output at their defaults"
            )
        _place(module, device_mesh, _product(module, 0), self.src_data_rank)
        return _hook(module, device_mesh, given, wanted, local)


class RowwiseParallel(parallel.RowwiseParallel):
    """PyTorch's, for our layers too. If the output is split by sequence, its gradient is gathered
    as codes."""

    def _apply(self, module: Module, device_mesh: DeviceMesh) -> Module:
        if not isinstance(module, Projection | ConvertedLinear):
            return super()._apply(module, device_mesh)
        (given,), (wanted,) = self.input_layouts, self.output_layouts
        _place(module, device_mesh, _product(module, 1), self.src_data_rank)
        module._output_placement = wanted
        return _hook(module, device_mesh, given, wanted, self.use_local_output)


class PrepareQuantizedModuleInput(parallel.PrepareModuleInput):
    """PyTorch's `PrepareModuleInput`, for a module whose input goes only to column-wise layers.

    What it gathers along the sequence, it gathers once for all of them, as codes. Anything else
    that reads that input sees its rounded values.
    """

    def _apply(self, module: Module, device_mesh: DeviceMesh) -> Module:
        self._seen: set[Any] = set()
        return super()._apply(module, device_mesh)

    def _prepare_input_arg(
        self, input: Any, mesh: DeviceMesh, input_layout: Any, desired_layout: Any
    ) -> Any:
        gathers = isinstance(input_layout, Shard) and isinstance(desired_layout, Replicate)
        if not gathers or self.use_local_output:
            return super()._prepare_input_arg(input, mesh, input_layout, desired_layout)
        if not isinstance(input, DTensor):
            input = DTensor.from_local(input, mesh, [input_layout])
        return _shared_input.gather(input, self._seen)


class TensorParallel(parallel.ParallelStyle):
    """For a whole `LayerNormMLP`, `MultiheadAttention` or `TransformerLayer`.

    Its input and output are plain tensors.

    Args:
        sequence_dim: the axis along which those are split. With None, every rank has all of them.
        get_rng_state_tracker: returns the `CudaRNGStatesTracker` that dropout draws from where
            ranks hold different values.
    """

    def __init__(
        self,
        *,
        sequence_dim: int | None = None,
        get_rng_state_tracker: Callable[[], Any] | None = None,
    ) -> None:
        super().__init__()
        self.sequence_dim = sequence_dim
        self.get_rng_state_tracker = get_rng_state_tracker and TrackerGetter(get_rng_state_tracker)
        self._tokens = Replicate() if sequence_dim is None else Shard(sequence_dim)

    def _apply(self, module: Module, device_mesh: DeviceMesh) -> Module:
        _check(module, device_mesh, {})
        if isinstance(module, LayerNormMLP):
            self._mlp(module, device_mesh)
        elif isinstance(module, MultiheadAttention):
            self._attention(module, device_mesh)
        elif isinstance(module, TransformerLayer):
            self._layer(module, device_mesh)
        else:
            raise TypeError(
                "TensorParallel takes a LayerNormMLP, a MultiheadAttention or a TransformerLayer; "
                f"got {type(module).__name__}. Use ColwiseParallel or RowwiseParallel"
            )
        return module

    def _mlp(self, mlp: LayerNormMLP, mesh: DeviceMesh) -> None:
        placements = {"fc1_weight": Shard(0), "fc1_bias": Shard(0), "fc2_weight": Shard(1)}
        _place(mlp, mesh, placements, self.src_data_rank)
        _hook(mlp, mesh, self._tokens, self._tokens)

    def _norm(self, norm: Module | None, mesh: DeviceMesh, layout: Placement) -> None:
        if norm is not None and next(norm.parameters(), None) is not None:
            _place(norm, mesh, {}, self.src_data_rank)
            _hook(norm, mesh, layout, layout)

    def _attention(self, layer: Any, mesh: DeviceMesh) -> None:
        core, heads, ranks = layer.core_attention, layer._heads, mesh.size()
        columns = [
            child
            for child in layer.children()
            if isinstance(child, Projection) and child is not layer.proj
        ]
        if not heads.interleaved and len(columns[-1].weight_names) == 1:
            raise ValueError(
                "rows of a fused weight that is not interleaved cannot be shared out by heads; "
                "leave qkv_weight_interleaved=True, or fuse_qkv_params=False"
            )
        if heads.groups % ranks:
            raise ValueError(
                f"tensor parallelism over {ranks} ranks shares out whole groups of heads, so "
                f"num_attention_heads={heads.queries} and num_gqa_groups={heads.groups} must be "
                f"multiples of {ranks}"
            )
        _place(core, mesh, {"softmax_offset": Shard(0)}, self.src_data_rank)
        core._join(mesh.get_group(), ranks, self.sequence_dim is not None, None)
        layer._heads = heads._replace(queries=heads.queries // ranks, groups=heads.groups // ranks)
        core.get_rng_state_tracker = self.get_rng_state_tracker
        for child in columns:
            self._inner(ColwiseParallel(input_layouts=self._tokens), child, mesh)
        self._inner(RowwiseParallel(output_layouts=self._tokens), layer.proj, mesh)
        for norm in layer.q_norm, layer.k_norm:
            self._norm(norm, mesh, Shard(-2))

    def _inner(self, style: parallel.ParallelStyle, module: Module, mesh: DeviceMesh) -> None:
        parallel.parallelize_module(module, mesh, style, src_data_rank=self.src_data_rank)

    def _layer(self, layer: Any, mesh: DeviceMesh) -> None:
        for child in layer.children():
            if isinstance(child, LayerNormMLP | MultiheadAttention):
                self._apply(child, mesh)
        self._norm(getattr(layer, "layernorm", None), mesh, self._tokens)
        layer.sequence_parallel = self.sequence_dim is not None
        if self.sequence_dim is not None:  # So that each rank drops other elements.
            layer._membership, layer._sequence_dim = Membership(mesh.get_group()), self.sequence_dim
