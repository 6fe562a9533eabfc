"""What the tests of state dicts and checkpoints share."""

import contextlib
import copy

import pytest
import torch

import narrowcast.torch as te
from narrowcast.torch.checkpoints import CheckpointError
from support import RECIPES
from torch_support import assert_equal, mlp


def stored(name, build=mlp, **options):
    """A model whose weights are quantized under that recipe; under None, they are plain."""
    flag = options.pop("preserve", False)
    with te.quantized_model_init(name is not None, RECIPES.get(name), flag, emulate=True):
        return build(**options)


def snapshot(holder):
    return copy.deepcopy(holder.state_dict())


def values(model):
    return {name: p.detach().float() for name, p in model.named_parameters()}


@contextlib.contextmanager
def refused(message, *holders):
    """That error is raised, and these models and optimizers are as they were."""
    before = [snapshot(holder) for holder in holders]
    with pytest.raises(CheckpointError, match=message):
        yield
    for holder, state in zip(holders, before, strict=True):
        if isinstance(holder, torch.optim.Optimizer):
            assert holder.state_dict()["param_groups"] == state["param_groups"]
            assert_equal(holder.state_dict()["state"], state["state"])
        else:
            assert_equal(holder.state_dict(), state)
