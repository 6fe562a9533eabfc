"""What the optimizers' tests share."""

import copy
import math

import torch

from narrowcast.torch.optimizers import FusedAdam, FusedSGD
from torch_support import randn

BF16, FP16, FP8 = torch.bfloat16, torch.float16, torch.uint8
NARROW = {
    "remainders": {"store_param_remainders": True, "exp_avg_dtype": BF16, "exp_avg_sq_dtype": BF16},
    "fp16": {"master_weight_dtype": FP16, "exp_avg_dtype": FP16, "exp_avg_sq_dtype": FP16},
    "fp8": {"exp_avg_dtype": FP8, "exp_avg_sq_dtype": FP8, "capturable": True},
}


def awkward(dtype=torch.float32):
    """A matrix, a scalar, an empty one, channels-last, one with gaps, and one off the boundary."""
    shapes = (5, 16), (), (0, 3), (2, 3, 4, 2), (6, 8), (33,)
    a, b, c, d, e, f = (randn(math.prod(s)).view(s).to(dtype) for s in shapes)
    tensors = a, b, c, d.contiguous(memory_format=torch.channels_last), e[:, ::2], f[1:]
    return [torch.nn.Parameter(x) for x in tensors]


def widened(params):
    return [torch.nn.Parameter(p.detach().float().clone()) for p in params]


def members(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


def train(optimizer, steps, idle=lambda step, i: False, size=1):
    for step in steps:
        for i, p in enumerate(members(optimizer)):
            grad = (randn(p.numel(), seed=1 + step) * size).bfloat16().view(p.shape)
            p.grad = None if idle(step, i) else grad.to(p.dtype)
        optimizer.step()
    return optimizer


def snapshot(optimizer):
    saved = copy.deepcopy(optimizer.state_dict())
    counts = [int(group.get("step", 0)) for group in saved["param_groups"]]
    return [p.detach().clone() for p in members(optimizer)], saved["state"], counts


PAIRS = {
    "adamw": (FusedAdam, {}, torch.optim.AdamW, {"betas": (0.8, 0.99), "eps": 1e-3}),
    "capturable": (FusedAdam, {"capturable": True}, torch.optim.AdamW, {}),
    "adam": (FusedAdam, {"adam_w_mode": False}, torch.optim.Adam, {}),
    "sgd": (FusedSGD, {}, torch.optim.SGD, {}),
    "damped": (FusedSGD, {}, torch.optim.SGD, {"momentum": 0.9, "dampening": 0.3}),
    "nesterov": (FusedSGD, {}, torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
}


def pair(name, dtype=torch.float32, **extra):
    ours, own, stock, shared = PAIRS[name]

    def build(kind, params, **options):
        groups = [{"params": params[:3], "weight_decay": 0}, {"params": params[3:], "lr": 0.02}]
        return kind(groups, lr=0.05, weight_decay=0.1, **shared, **options)

    params = awkward(dtype)
    return build(ours, params, **own, **extra), build(stock, widened(params))


def sometimes(step, i):
    """One starts late, one pauses, and for a step the second group does."""
    return (i == 0 and step < 2) or (i == 1 and step == 1) or (i >= 3 and step == 2)
