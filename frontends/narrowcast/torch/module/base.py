"""What the layers share."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn import Parameter

from narrowcast.torch._host import default_device
from narrowcast.torch._model_init import STORING
from narrowcast.torch._overlap import UserBufferQuantizationMode, destroy_ub, initialize_ub
from narrowcast.torch._postponed import Queue
from narrowcast.torch._saving import preflight, scales, split
from narrowcast.torch.module._initializer import Initializer
from narrowcast.torch.module._microbatches import Microbatched
from narrowcast.torch.module._parallel import SplitLayer
from narrowcast.torch.module._scaled import Scaled
from narrowcast.torch.module._weights import QuantizedWeights, move
from narrowcast.torch.tensor._tensor import QuantizedTensor, is_quantized, local

__all__ = [
    "TransformerEngineBaseModule",
    "UserBufferQuantizationMode",
    "destroy_ub",
    "initialize_ub",
]

default_init = functools.partial(torch.nn.init.normal_, std=0.023)


def _initialize(weight: Tensor, initializer: Initializer) -> None:
    """A quantized weight is rounded once, from the values that a plain one would get."""
    if isinstance(held := local(weight), QuantizedTensor):
        initializer(values := torch.empty_like(weight))
        held.quantize_(local(values))._keep_initial(local(values))
    elif weight.dim() == 3:  # Each group's matrix, as if it were alone. A DTensor may cut them.
        sharded = isinstance(weight, DTensor)
        whole = local(weight).new_empty(weight.shape) if sharded else weight
        for matrix in whole:
            initializer(matrix)
        if isinstance(weight, DTensor):
            where = weight.device_mesh, weight.placements
            weight.copy_(distribute_tensor(whole, *where, src_data_rank=None))
    else:
        initializer(weight)


class Leaf(torch.nn.Module):
    """A layer that can be built on the meta device, and can load Transformer Engine's keys."""

    def _leave_meta(self) -> None:
        """Gives the default device's memory to what has none, keeping ties and attributes."""
        for tensor in *self.parameters(recurse=False), *self.buffers(recurse=False):
            if tensor.is_meta:
                if is_quantized(tensor):
                    move(tensor, functools.partial(torch.empty_like, device=default_device()))
                    continue
                real = torch.empty_like(tensor, device=default_device())
                if isinstance(tensor, Parameter):
                    real = Parameter(real, tensor.requires_grad)
                real.__dict__.update(tensor.__dict__)
                torch.utils.swap_tensors(tensor, real)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Transformer Engine saves an `_extra_state` even for layers that have no scales."""
        if not isinstance(self, Scaled):
            preflight.check_running_load(state_dict, prefix)
            inner = tuple(f"{prefix}{n}." for n, m in self.named_modules() if isinstance(m, Scaled))
            for key in [key for key in state_dict if key.startswith(prefix) and scales.is_key(key)]:
                if not key.startswith(inner):
                    del state_dict[key]  # From `load_state_dict`'s own copy.
        super()._load_from_state_dict(state_dict, prefix, *rest)


class TransformerEngineBaseModule(SplitLayer, Microbatched, QuantizedWeights, Leaf):
    """The base of the quantized layers, under the name that scripts test for with `isinstance`."""

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        products: int,
        bias: bool,
        return_bias: bool,
        fuse_wgrad_accumulation: bool,
        name: str | None,
    ) -> None:
        super().__init__()
        self._add_state(device, products)
        self._cached = None
        self.use_bias, self.return_bias, self.name = bool(bias), bool(return_bias), name
        self.fuse_wgrad_accumulation = fuse_wgrad_accumulation
        self._empty = functools.partial(torch.empty, dtype=dtype, device=device)
        self._initializers: dict[str, Initializer | float] = {}

    @property
    def delay_wgrad_compute(self) -> bool:
        """Whether backward leaves the weights' gradients for `backward_dw`."""
        return self._postponed is not None

    def _delay_wgrad(self, delay: bool) -> None:
        self._postponed = Queue() if delay else None

    def backward_dw(self) -> None:
        """Computes the weights' gradients that the oldest backward pass postponed, if any did."""
        if self._postponed is not None:
            self._postponed.run_oldest()

    def _add_weight(
        self,
        name: str,
        rows: int,
        cols: int,
        init_method: Callable[[Tensor], Any] | None,
        axis: int,
    ) -> None:
        """The sizes are this rank's, and `axis` is the one that a parallel mode splits."""
        self._note_axis(name, axis)
        self._initializers[name] = Initializer(default_init if init_method is None else init_method)
        storing, like = STORING.get(), self._empty(0)
        if storing and (layout := storing.layout(self._product_name(name), like.device)):
            weight: Tensor = storing.blank(layout, (rows, cols), like.dtype, like.device)
        else:
            weight = self._empty(rows, cols)
        self.register_parameter(name, Parameter(weight))

    def _product_name(self, weight: str) -> str:
        """What recipes and reports call the product that this weight belongs to."""
        return self.name or self._narrowcast_name or ""

    def _product_names(self) -> dict[str, str]:
        matrices = (key for key, how in self._initializers.items() if isinstance(how, Initializer))
        return {key: self._product_name(key) for key in matrices}

    def _add_vector(self, name: str, size: int, value: float) -> None:
        self._initializers[name] = value
        self.register_parameter(name, Parameter(self._empty(size)))

    def _add_bias(self, name: str, size: int, sharded: bool) -> None:
        """Without biases the attribute is an empty tensor, which is not saved."""
        self._note_axis(name, 0 if sharded else None)
        if self.use_bias:
            self._add_vector(name, size, 0.0)
        else:
            self.register_buffer(name, self._empty(0), persistent=False)

    def _finish_building(self) -> None:
        del self._empty
        self._mark_parameters()
        if not self._scaling.is_meta:
            self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialises the parameters and scales. Those still on "meta" get the default device."""
        self._leave_meta()
        with torch.no_grad():
            for name, initializer in self._initializers.items():
                if isinstance(initializer, Initializer):
                    with self._weight_stream(name, getattr(self, name).device):
                        _initialize(getattr(self, name), initializer)
                elif (vector := getattr(self, name)) is not None:
                    vector.fill_(initializer)
        self._reset_state(next(self.parameters()).device)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._mode and self.tp_size > 1 and not keep_vars:
            ranks = self._membership._ranks if self._membership else None
            destination[prefix + scales.KEY] = split.entry(self._scaling, ranks)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        """`assign=True` takes the parameters off "meta", and the absent biases must follow."""
        super()._load_from_state_dict(*arguments)
        for name, buffer in self.named_buffers(recurse=False):
            if buffer.is_meta and not buffer.numel():
                setattr(self, name, next(self.parameters()).new_empty(0))

    def _results(self, out: Tensor, bias: Tensor | None, normed: Tensor | None = None) -> Any:
        """The output, then the unadded bias and the norm's output if they were asked for."""
        results = [out]
        if self.return_bias:
            results.append(out.new_empty(0) if bias is None else bias.to(out.dtype))
        if normed is not None:
            results.append(normed)
        return out if len(results) == 1 else tuple(results)

    def _describe(self, sizes: str) -> str:
        label = "" if self.name is None else f", name={self.name!r}"
        return f"{sizes}, bias={self.use_bias}{label}"
