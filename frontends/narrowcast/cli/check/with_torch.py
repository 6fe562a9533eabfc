"""`comparing.Framework`, for PyTorch."""

from typing import Any

import torch
from torch import Tensor

import narrowcast.torch as te
from narrowcast.recipe import Recipe
from narrowcast.torch._host import HOST as HOST
from narrowcast.torch._host import default_device
from narrowcast_core.host import Arrays

UPDATES_IN_PLACE = True


def array(values: Any, dtype: str) -> Tensor:
    return torch.tensor(values, device="cpu").to(getattr(torch, dtype))


def move(x: Tensor) -> Tensor:
    return x.to(default_device(), copy=True)


def numpy(x: Tensor) -> Any:
    x = x.detach().cpu()
    return (x.float() if x.is_floating_point() else x).numpy()


def train(recipe: Recipe, x: Tensor, w: Tensor, bias: Tensor, g: Tensor) -> Arrays:
    layer = te.Linear(w.shape[1], w.shape[0], params_dtype=w.dtype, device=w.device)
    layer.load_state_dict({"weight": w, "bias": bias})
    x, module = x.detach().requires_grad_(), torch.get_device_module(x.device)
    module.synchronize()
    # On a stream of its own, which a launcher that serves only the default one would fail.
    with module.stream(module.Stream()):
        for _ in range(2):
            with te.autocast(recipe=recipe, emulate=True):
                y = layer(x)
            gradients = torch.autograd.grad(y, (x, layer.weight, layer.bias), g)
    module.synchronize()
    return y, *gradients
