"""The optimizers, through their public interface, on the device and on the reference."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from narrowcast.cli.check import with_torch
from narrowcast.cli.check.comparing import Case, difference
from narrowcast.torch import optimizers
from narrowcast.torch._host import HOST, default_device
from narrowcast.torch.tensor import QuantizedTensor
from narrowcast_backends import dispatch
from narrowcast_core.layout import Layout
from narrowcast_core.numerics import narrow
from narrowcast_core.plan import Plan
from narrowcast_core.quantized import store

_CPU, _BF16 = torch.device("cpu"), torch.bfloat16
_ADAM = partial(optimizers.FusedAdam, lr=0.05, weight_decay=0.1)
_SGD = partial(optimizers.FusedSGD, lr=0.05, weight_decay=0.1)
_NARROW = {"exp_avg_dtype": torch.uint8, "exp_avg_sq_dtype": torch.uint8}
_PLAIN: Mapping[str, Callable[..., Any]] = {
    "adam": _ADAM,
    "adam, remainders": partial(
        _ADAM,
        adam_w_mode=False,
        master_weights=True,
        store_param_remainders=True,
        exp_avg_dtype=_BF16,
        exp_avg_sq_dtype=torch.float16,
    ),
    "adam, FP8 moments": partial(
        _ADAM, capturable=True, master_weights=True, master_weight_dtype=torch.float16, **_NARROW
    ),
    "sgd": partial(_SGD, wd_after_momentum=True),
    "nesterov": partial(_SGD, momentum=0.9, nesterov=True, master_weights=True),
}
_TOLERANCE = 1e-6
"""Relative L2, of fp32 weights. On a CPU, PyTorch's square root may be off in its last bit."""


def _values(shape: tuple[int, ...], seed: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    rng = np.random.default_rng((*shape, seed))
    x = rng.standard_normal(shape) * np.exp(rng.standard_normal(shape))
    return torch.tensor(x, device=_CPU).to(dtype).to(device)


def _plain(device: torch.device) -> list[Tensor]:
    """Aligned, in several tiles and in one; ragged; and off the 16-byte boundary."""
    kinds = (2064, _BF16), (32, _BF16), (77, torch.float32), (49, torch.float16)
    *aligned, last = (_values((size,), 0, dtype, device) for size, dtype in kinds)
    return [*aligned, last[1:]]


def _quantized(layout: Layout, shapes: list[tuple[int, int]], device: torch.device) -> list[Tensor]:
    """The last starts at zero, so that a delayed scale must move."""
    weights = [_values(shape, 0, _BF16, _CPU) for shape in shapes]
    weights[-1].zero_()
    with dispatch.using(dispatch.Dispatcher("reference", None)):
        return [QuantizedTensor._wrap(store(HOST, w, layout)).to(device) for w in weights]


def _train(build: Callable[..., Any], params: list[Tensor]) -> tuple[list[Tensor], Any]:
    """A step; one that is skipped; and one with an infinite gradient, and a missing one."""
    optimizer, device = build([p.requires_grad_() for p in params]), params[0].device
    for step in range(3):
        for i, p in enumerate(params):
            p.grad = grad = _values(tuple(p.shape), 1 + step, p.dtype, device)
            if step == 2 and i == 0:
                grad.view(-1)[5] = math.inf
        if step == 2 and len(params) > 2:
            params[1].grad = None
        optimizer.grad_scale = torch.full((), 4.0, device=device)
        optimizer.found_inf = torch.full((), float(step == 1), device=device)
        optimizer.step()
    return params, optimizer


def _fault(name: str, got: Tensor, want: Tensor, tolerance: float = 0) -> str | None:
    fault = difference(with_torch.numpy(got), with_torch.numpy(want), tolerance)
    return fault and f"{name}: {fault}"


def _codes_fault(weight: QuantizedTensor, master: Tensor) -> str | None:
    """They are exactly the reference's, for the master weight as it was computed here."""
    held = weight.detach().cpu()._unwrap()  # type: ignore[attr-defined]
    multiplier = 1 / held._stored[1] if held._layout.first.delayed else None
    fresh = store(HOST, master.cpu(), held._layout, multiplier)._stored
    pairs = [pair for pair in zip(held._stored, fresh, strict=True) if pair[0] is not None]
    faults = (_fault("codes", *pair) for pair in pairs[: 1 if multiplier else None])
    return next(filter(None, faults), None)


def _held(param: Tensor, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """What the state stands for."""
    return {
        name: narrow.join(HOST, param.detach(), x)
        if x.dtype is torch.int16
        else narrow.widen(HOST, x, state.get(f"{name}_scale"))
        for name, x in state.items()
        if not name.endswith("_scale")
    }


def _compare(build: Callable[..., Any], make: Callable[[torch.device], list[Tensor]]) -> str | None:
    params, optimizer = _train(build, make(default_device()))
    with dispatch.using(dispatch.Dispatcher("reference", None)):
        expected, reference = _train(build, make(_CPU))
        faults = []
        for p, q in zip(params, expected, strict=True):
            got, want = _held(p, optimizer.state[p]), _held(q, reference.state[q])
            faults += [_fault(name, got[name], want[name], _TOLERANCE) for name in want]
            if isinstance(p, QuantizedTensor) and isinstance(q, QuantizedTensor):
                faults.append(_codes_fault(p, optimizer.get_unscaled_state(p, "master_param")))
                if p._layout.first.delayed:
                    faults.append(_fault("scale", p._arrays()[1], q._arrays()[1]))
            else:
                faults.append(_fault("weight", p, q, _TOLERANCE))
    return next(filter(None, faults), None)


def _rescale(overflows: bool) -> str | None:
    def run(device: torch.device) -> list[Tensor]:
        sources, flag = _plain(device), torch.zeros(1, dtype=torch.int32, device=device)
        sources[0][-1] = math.nan if overflows else 1
        out = [sources[0], sources[1].float(), sources[2].half(), sources[3]]
        optimizers.multi_tensor_applier(optimizers.multi_tensor_scale, flag, [sources, out], 0.3)
        return [flag, *out]

    got = run(default_device())
    with dispatch.using(dispatch.Dispatcher("reference", None)):
        pairs = zip(got, run(_CPU), strict=True)
    return next(filter(None, (_fault("result", *pair) for pair in pairs)), None)


def cases(plans: Mapping[str, Plan], shapes: list[tuple[int, int]]) -> Iterator[Case]:
    """`shapes` are an aligned one and a ragged one."""
    for name, build in _PLAIN.items():
        yield Case(f"step {name}", partial(_compare, build, _plain))
    for name, plan in plans.items():
        make = partial(_quantized, Layout.of_weight(plan, training=True), shapes[::-1])
        yield Case(f"step {name} weights", partial(_compare, _ADAM, make))
    small = partial(_ADAM, master_weight_dtype=torch.float16, **_NARROW)
    make = partial(_quantized, Layout.of_weight(plans["mxfp8"], True), [(40, 96), (16, 32)])
    yield Case("step mxfp8 weights, FP8 moments", partial(_compare, small, make))
    for overflows in False, True:
        yield Case(f"rescale, overflow {overflows}", partial(_rescale, overflows))
