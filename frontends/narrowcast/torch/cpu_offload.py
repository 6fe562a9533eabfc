"""Moves what layers save for backward to the host's memory, and back before it is needed."""

import contextlib
import warnings
import weakref
from typing import Any

import torch
from torch import Tensor

from narrowcast.torch import _checkpoints, _kept
from narrowcast.torch._host import default_device
from narrowcast_core.checks import check_flag, check_integer

__all__ = ["get_cpu_offload_context", "mark_not_offload"]

_SMALLEST = 4096
"""Bytes. Less is not worth a copy's launch."""
_LEAST_SHARE = 1 / 8
"""A smaller part of its memory is a slice of what someone holds, such as a batch of a data set."""


def mark_not_offload(*tensors: Tensor | None) -> None:
    """Their memory stays on the device, and so does that of any view of them."""
    _kept.keep(tensors)


class _Memory:
    """The bytes behind any number of saved tensors. On the device, the host, or both."""

    def __init__(self, x: Tensor) -> None:
        self.where = x.device
        self.there: Tensor | None = x.new_empty(0, dtype=torch.uint8).set_(x.untyped_storage())
        self.here: Tensor | None = None
        self._done: Any = None
        self.used = 0
        """The bytes of the saved tensors."""

    def _copy(self, target: Tensor, source: Tensor, stream: Any) -> None:
        if stream is None:
            target.copy_(source)
            return
        stream.wait_stream(torch.cuda.current_stream(self.where))
        with torch.cuda.stream(stream):
            target.copy_(source, non_blocking=True)
        self._done = stream.record_event()

    def wait(self) -> None:
        """Later work on the device comes after the copy. The host goes on."""
        if self._done is not None:
            torch.cuda.current_stream(self.where).wait_event(self._done)
            self._done = None

    def __del__(self) -> None:
        self.wait()  # The allocator is about to reuse what the copy reads or writes.

    def is_whole(self) -> bool:
        """FSDP frees a parameter's memory behind its views, and fills it again for backward."""
        return self.there is not None and self.there.untyped_storage().nbytes() == len(self.there)

    def offload(self, stream: Any) -> None:
        if self.here is None and self.there is not None and self.is_whole():
            if self.used < _LEAST_SHARE * len(self.there):
                return
            pinned = stream is not None
            self.here = torch.empty_like(self.there, device="cpu", pin_memory=pinned)
            self._copy(self.here, self.there, stream)

    def release(self) -> None:
        self.wait()
        self.there = None

    def reload(self, stream: Any) -> Tensor:
        if self.there is None:
            assert self.here is not None
            self.there = torch.empty_like(self.here, device=self.where)
            self._copy(self.there, self.here, stream)
            self.here = None
        return self.there


class _Saved:
    """What autograd holds in a tensor's place. Without `memory`, the tensor stays."""

    def __init__(self, x: Tensor, memory: _Memory | None, stream: Any) -> None:
        self.memory, self._stream = memory, stream
        self._tensor: Tensor | None = x.detach()
        self._version, self._changed = x._version, False
        if memory:
            self._layout = x.dtype, x.storage_offset(), x.shape, x.stride()

    def let_go(self) -> None:
        if self._tensor is not None:
            self._changed, self._tensor = self._tensor._version != self._version, None

    def unpack(self) -> Tensor:
        # Autograd leaves this check to the hooks.
        if self._changed or (self._tensor is not None and self._tensor._version != self._version):
            raise RuntimeError("a tensor that was saved for backward has been changed in place")
        if self._tensor is not None:
            return self._tensor
        assert self.memory
        there, (dtype, *view) = self.memory.reload(self._stream), self._layout
        self.memory.wait()
        return there.new_empty(0, dtype=dtype).set_(there.untyped_storage(), *view)


class _Layer:
    """What one call of a layer saved. Autograd owns it, and frees each tensor after its use."""

    def __init__(self, stream: Any) -> None:
        self._stream, self._device = stream, default_device().type
        self._saved: weakref.WeakSet[_Saved] = weakref.WeakSet()
        self._memories: weakref.WeakValueDictionary[int, _Memory] = weakref.WeakValueDictionary()
        self.started = False

    def pack(self, x: Tensor) -> _Saved:
        plain = type(x) is Tensor and x.layout is torch.strided and not (x.is_conj() or x.is_neg())
        if not plain or x.device.type != self._device or x.nbytes < _SMALLEST or _kept.is_kept(x):
            return _Saved(x, None, None)
        address = x.untyped_storage().data_ptr()
        memory = self._memories.get(address)
        if memory is None or self.started:  # It may have been freed, and its address reused.
            memory = self._memories[address] = _Memory(x)
        memory.used += x.nbytes
        self._saved.add(saved := _Saved(x, memory, self._stream))
        return saved

    def _moving(self) -> list[_Memory]:
        """A tensor may have been marked since it was saved."""
        found = self._memories.values()
        return [each for each in found if each.there is None or not _kept.is_kept(each.there)]

    def offload(self) -> None:
        self.started = True
        for memory in self._moving():
            memory.offload(self._stream)

    def release(self) -> None:
        for saved in self._saved:
            memory = saved.memory
            if memory and memory.here is not None and (memory.there is None or memory.is_whole()):
                saved.let_go()
                memory.release()

    def reload(self) -> None:
        for memory in reversed(self._moving()):  # Backward wants the last first.
            memory.reload(self._stream)


def _is_recomputing() -> bool:
    return _checkpoints.replayed() is not None


class _Offloader:
    """The context that each layer runs in. The first `count` of every `total` calls are offloaded,
    and at most the others' number are on the device at once."""

    def __init__(self, count: int, total: int, manual: bool, stream: Any) -> None:
        self._count, self._total, self._manual = count, total, manual
        self._stream = stream
        self._layers: list[_Layer] = []
        """Those of the latest forward pass."""
        self._hooks: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a model that holds it starts afresh, with a stream of its own."""
        return _Offloader, (self._count, self._total, self._manual, None)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __enter__(self) -> None:
        if self._hooks is not None:
            raise RuntimeError("this offload context is already open; wrap each layer in it once")
        self._hooks = contextlib.nullcontext()
        if _is_recomputing():
            return
        if self._stream is None and torch.cuda.is_available():  # Now the device has been chosen.
            self._stream = torch.cuda.Stream()
        if len(self._layers) == self._total:
            self._layers = []
        index, resident = len(self._layers), self._total - self._count
        if not self._manual and index >= resident:
            self._layers[index - resident].release()
        self._layers.append(layer := _Layer(self._stream))
        if index < self._count and not _checkpoints.hooked():  # A checkpoint around it saves less.
            self._hooks = torch.autograd.graph.saved_tensors_hooks(layer.pack, _Saved.unpack)
        self._hooks.__enter__()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __exit__(self, kind: Any, *error: Any) -> None:
        hooks, self._hooks = self._hooks, None
        hooks.__exit__(kind, *error)
        if _is_recomputing():  # Which a checkpoint ends with an exception.
            return
        if kind is not None:
            self._layers = []
        elif not self._manual:
            self._layers[-1].offload()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def sync(self, x: Tensor) -> Tensor:
        """As this layer's backward pass begins, the one after it has made room for another."""
        if not isinstance(x, Tensor):
            raise TypeError(f"sync takes one tensor of the layer's output; got {type(x).__name__}")
        index = len(self._layers) - (self._total - self._count)
        if not self._manual and x.grad_fn and 0 <= index < self._count and not _is_recomputing():
            layer = self._layers[index]
            x.register_hook(lambda _: layer.reload())
        return x

    def _layer(self, index: int) -> _Layer:
        if not 0 <= index < len(self._layers):
            raise ValueError(
                f"there is no layer {index}: {len(self._layers)} have run in this pass"
            )
        return self._layers[index]


class _Controller:
    """For manual synchronization. Layers are numbered from 0, in the latest forward pass."""

    def __init__(self, offloader: _Offloader | None) -> None:
        self._offloader = offloader

    def start_offload_layer(self, layer_id: int) -> None:
        """Starts to copy what that layer saved to the host."""
        if self._offloader:
            self._offloader._layer(layer_id).offload()

    def release_activation_forward_gpu_memory(self, layer_id: int) -> None:
        """Has the device wait for that layer's copy, and frees what was copied."""
        if self._offloader:
            if not (layer := self._offloader._layer(layer_id)).started:
                raise RuntimeError(f"call start_offload_layer({layer_id}) before releasing it")
            layer.release()

    def start_reload_layer(self, layer_id: int) -> None:
        """Starts to copy it back, ahead of its backward pass."""
        if self._offloader:
            self._offloader._layer(layer_id).reload()


def _unchanged(x: Tensor) -> Tensor:
    return x


def get_cpu_offload_context(
    enabled: bool = False,
    num_layers: int | None = 1,
    model_layers: int = 1,
    offload_activations: bool = True,
    offload_weights: bool = False,
    double_buffering: bool = False,
    manual_synchronization: bool = False,
    retain_pinned_cpu_buffers: bool = False,
    offload_stream: Any = None,
) -> tuple[Any, ...]:
    """`(context, sync)`. Run each of the model's layers in the first, then `x = sync(x)`.

    Args:
        num_layers: how many, from the first, have their saved tensors moved to the host.
        manual_synchronization: nothing moves until it is told to, by a third result.
        offload_stream: the copies' stream; by default, a new one.
        offload_weights: parameters always stay, so True warns.
        double_buffering, retain_pinned_cpu_buffers: hints. Reloading always runs ahead, and PyTorch
            keeps pinned memory for reuse.
    """
    check_flag("manual_synchronization", manual := manual_synchronization)
    if offload_weights:
        warnings.warn("offload_weights=True has no effect: parameters stay", stacklevel=2)
    if not (enabled and offload_activations):
        return contextlib.nullcontext(), _unchanged, *[_Controller(None)] * manual
    count = total = check_integer("model_layers", model_layers, 1, 2**31 - 1)
    if not manual:
        name = f"the last of model_layers={total} is needed at once and stays, so num_layers"
        count = check_integer(name, num_layers, 0, total - 1)
    offloader = _Offloader(count, total, manual, offload_stream)
    return offloader, offloader.sync, *[_Controller(offloader)] * manual
