"""What the PyTorch tests share."""

import functools

import torch

import narrowcast.torch as te
from narrowcast.torch._host import default_device
from support import STEADY, normal

DEVICE = default_device()


def randn(*shape, seed=0, grad=False):
    return torch.tensor(normal(*shape, seed=seed), device=DEVICE, requires_grad=grad)


def linear(inputs=24, outputs=40, seed=0, **options):
    torch.manual_seed(seed)
    init = functools.partial(torch.nn.init.normal_, std=inputs**-0.5)
    return te.Linear(inputs, outputs, init_method=init, **options)


def mlp(width=32, **options):
    layers = linear(width, 48, **options), linear(48, width, seed=1, **options)
    return torch.nn.Sequential(layers[0], torch.nn.Tanh(), layers[1])


def quantized(recipe):
    return te.autocast(recipe=STEADY.get(recipe, recipe), emulate=True)


def step(model, recipe, x, g=None, **options):
    """The output, then the gradients of the input and the parameters."""
    x = x.detach().requires_grad_()
    with quantized(recipe):
        y = model(x, **options)
    g = randn(*y.shape, seed=9).to(y.dtype) if g is None else g
    return [y.detach(), *torch.autograd.grad(y, [x, *model.parameters()], g)]


def fp32_step(layer, x, g):
    x = x.detach().float().requires_grad_()
    w, b = (p.detach().float().requires_grad_() for p in layer.parameters())
    y = torch.nn.functional.linear(x, w, b)
    return [y.detach(), *torch.autograd.grad(y, (x, w, b), g.float())]


def error(got, want):
    assert got.shape == want.shape
    return ((got.float() - want).norm() / want.norm()).item()


def assert_equal(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def scales(layer):
    """The multipliers of the input, the weight and the gradient."""
    return layer.state_dict()["_extra_state"][:, 0].tolist()


def history(layer, row):
    """The amaxes that are remembered, oldest first; then one that awaits its update, if any."""
    amaxes = layer.state_dict()["_extra_state"][row, 2:].roll(-1)
    return amaxes[amaxes != 0].tolist()


def saved_tensors(run):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        run()
    return saved
