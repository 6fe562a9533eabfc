"""PyTorch as a Host."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from narrowcast.torch._collectives import TorchCollectives
from narrowcast.torch._launch import launch
from narrowcast.torch._upload import table
from narrowcast_backends import dispatch, first_use
from narrowcast_backends.dispatch import Device, Dispatcher
from narrowcast_backends.runtime import Executable, Route
from narrowcast_core.capabilities import Capabilities, canonical_arch
from narrowcast_core.host import Arrays, Spec, Specs
from narrowcast_core.ops.matmul import add_terms
from narrowcast_core.ops.op import Op


@functools.cache
def describe(device: torch.device) -> Device:
    if device.type != "cuda":
        return Device(device.type)
    found = torch.cuda.get_device_properties(device)
    arch = (
        canonical_arch(found.gcnArchName) if torch.version.hip else f"sm{found.major}{found.minor}"
    )
    return Device("gpu", device.index, arch)


def default_device() -> torch.device:
    """The GPU if there is one, else the CPU."""
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def resolve_device(device: torch.device | str | int | None) -> torch.device:
    if device is None:
        ambient = torch.get_default_device()
        return default_device() if ambient.type == "cpu" else ambient
    if torch.device(device).type == "cuda" and not torch.cuda.is_available():
        raise RuntimeError(
            f"device={device!r}, but PyTorch sees no GPU; leave it out to use the CPU"
        )
    return torch.device(device)


def device_capabilities(device: torch.device) -> Capabilities:
    return dispatch.current().capabilities(describe(device))


def capabilities() -> Capabilities:
    return device_capabilities(default_device())


def random_key(device: torch.device) -> Tensor:
    """For stochastic rounding, from the device's default generator."""
    seeds = torch.randint(2**31 - 1, (2,), dtype=torch.int32, device=device)
    return torch.nn.functional.pad(seeds, (0, 2))


def dtype_name(dtype: torch.dtype) -> str:
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"expected a torch dtype, such as torch.bfloat16; got {dtype!r}")
    return str(dtype).removeprefix("torch.")


def signature(arrays: Sequence[Any]) -> list[Any]:
    """All that the choice of a route depends on, in the form that is quickest to get."""
    return [None if x is None else (x.shape, x.dtype, x.device) for x in arrays]


def read_signature(operands: Sequence[Any]) -> tuple[Specs, Device]:
    devices = {operand[2] for operand in operands if operand}
    if len(devices) > 1:
        raise ValueError(f"operands must be on one device; got {sorted(map(str, devices))}")
    specs = (operand and Spec(tuple(operand[0]), dtype_name(operand[1])) for operand in operands)
    return tuple(specs), describe(*devices)


def write_back(operand: Tensor, result: Tensor) -> None:
    """Through `.data`, as a kernel writes: a compiled graph may have saved the operand."""
    if result is not operand:
        operand.data.copy_(result)


@functools.lru_cache(maxsize=8192)
def _resolve(dispatcher: Dispatcher, op: Op, *operands: Any) -> tuple[Route, list[tuple[int, int]]]:
    specs, device = read_signature(operands)
    return dispatcher.route(op, specs, device), list(op.updates(specs).items())


def _raw(x: Tensor) -> Tensor:
    """FP8 has few kernels."""
    return x.view(torch.uint8) if x.element_size() == 1 else x


class TorchHost:
    """Runs ops at once, on real tensors. Results that update an operand are written into it."""

    xp = torch
    collectives = TorchCollectives()
    launch = staticmethod(launch)
    dtype_name = staticmethod(dtype_name)

    def run(self, op: Op, *arrays: Any) -> Arrays:
        route, updates = _resolve(dispatch.current(), op, *signature(arrays))
        if type(route) is Executable:
            results = launch(route, arrays)
        else:
            with torch.no_grad(), torch._C._DisableAutocast():
                results = tuple(x if x is None else x.contiguous() for x in route(HOST, arrays))
        for result, operand in updates:
            if results[result] is not arrays[operand]:
                write_back(arrays[operand], results[result])
                results = *results[:result], arrays[operand], *results[result + 1 :]
        return results

    def spec(self, x: Tensor) -> Spec:
        return Spec(tuple(x.shape), dtype_name(x.dtype))

    def contiguous(self, x: Tensor) -> Tensor:
        return x.contiguous()

    def astype(self, x: Tensor, dtype: str) -> Tensor:
        wanted = getattr(torch, dtype)
        return x if x.dtype is wanted else x.to(wanted)

    def bitcast(self, x: Tensor, dtype: str) -> Tensor:
        return x.view(getattr(torch, dtype))

    def constant(self, values: Sequence[Any] | float, dtype: str, like: Tensor) -> Tensor:
        kind, device = getattr(torch, dtype), like.device
        if device.type != "cuda" or type(like) not in (Tensor, torch.nn.Parameter):
            return torch.tensor(values, dtype=kind, device=device)
        if isinstance(values, int | float):
            return torch.full((), values, dtype=kind, device=device)
        return table(values, kind, device)

    def arange(self, size: int, like: Tensor) -> Tensor:
        return torch.arange(size, dtype=torch.int32, device=like.device)

    def pad(self, x: Tensor, rows: int, cols: int) -> Tensor:
        if x.shape == (rows, cols):
            return x
        edges = 0, cols - x.shape[1], 0, rows - x.shape[0]
        return torch.nn.functional.pad(_raw(x), edges).view(x.dtype)

    def take(self, table: Tensor, index: Tensor) -> Tensor:
        return table.index_select(0, index.reshape(-1).int()).view(index.shape)

    def rows(self, x: Tensor, index: Tensor) -> Tensor:
        picked = _raw(x).index_select(0, index.reshape(-1))
        return picked.view((*index.shape, *x.shape[1:])).view(x.dtype)

    def add_rows(self, x: Tensor, index: Tensor, size: int) -> Tensor:
        out = x.new_zeros((size, *x.shape[1:]))  # On its device, each of these keeps the order.
        return out.index_add_(0, index, x) if x.is_cpu else out.index_put_((index,), x, True)

    def put(self, x: Tensor, index: Tensor, value: Tensor) -> Tensor:
        return x.index_copy_(0, index.reshape(1).long(), value[None])

    def scan(
        self, step: Callable[[Arrays, Arrays], tuple[Arrays, Arrays]], carry: Arrays, xs: Arrays
    ) -> tuple[Arrays, Arrays]:
        ys = []
        for i in range(len(xs[0])):
            carry, y = step(carry, tuple(None if x is None else x[i] for x in xs))
            ys.append(y)
        return carry, tuple(
            None if y[0] is None else torch.stack(list(map(_raw, y))).view(y[0].dtype)
            for y in zip(*ys, strict=True)
        )

    def divide(self, a: Tensor | float, b: Tensor) -> Tensor:
        return torch.div(a if isinstance(a, Tensor) else torch.full_like(b, a), b)

    def settle(self, x: Tensor) -> Tensor:
        return x

    def after(self, x: Tensor, other: Tensor) -> Tensor:
        return x

    def column_sums(self, x: Tensor, dtype: str) -> Tensor:
        wide = torch.float32 if dtype == "float32" else None
        return self.astype(x.contiguous().sum(0, dtype=wide), dtype)

    def sigmoid(self, x: Tensor) -> Tensor:
        return torch.sigmoid(x)

    def dot(self, a: Tensor, b: Tensor, dtype: str, bias: Any = None) -> Tensor:
        with torch._C._DisableAutocast():
            if dtype != "float32" or a.dtype is torch.float32:
                return self.astype(torch.nn.functional.linear(a, b, bias), dtype)
            y = torch.mm(a, b.T, out_dtype=torch.float32) if a.is_cuda else a.float() @ b.float().T
            return y if bias is None else y + bias

    def scaled_dot(
        self,
        a: Tensor,
        a_scale: Tensor,
        b: Tensor,
        b_scale: Tensor,
        bias: Any,
        dtype: str,
        fast: bool,
    ) -> Tensor:
        if a_scale.numel() == b_scale.numel() == 1:
            scales = a_scale.reshape(()), b_scale.reshape(())
        elif a.is_cpu and torch.__version__ < "2.13":  # There, 2.11 takes no scales by row.
            one = a_scale.new_ones(())
            y = self.scaled_dot(a, one, b, one, None, "float32", fast) * a_scale * b_scale.T
            return add_terms(self, y, bias, None, dtype)  # type: ignore[no-any-return]
        else:
            scales = a_scale, b_scale.reshape(1, -1)
        if bias is not None:
            bias = bias.contiguous()
        out = getattr(torch, dtype)
        return torch._scaled_mm(a, b.T, *scales, bias=bias, out_dtype=out, use_fast_accum=fast)


HOST = TorchHost()


def bench(device: torch.device) -> first_use.Bench:
    def make(values: Any, dtype: str) -> Tensor:
        return torch.tensor(values, device=device).to(getattr(torch, dtype))

    return first_use.Bench(HOST, make)


def vouch(
    dispatcher: Dispatcher, device: torch.device, products: Any, grouped: bool = False
) -> None:
    first_use.vouch(dispatcher, describe(device), bench(device), tuple(products), grouped)
