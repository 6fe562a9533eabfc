"""DDP, and the reduction of delayed amaxes, against one device that sees the whole batch."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import narrowcast.torch as te
import ranks
from narrowcast.recipe import DelayedScaling, Float8CurrentScaling
from narrowcast_core.checks import UnsupportedError
from support import STEADY
from torch_ddp_support import (
    ALONE,
    SHARED,
    Branches,
    assert_mean_gradients,
    like_one_device,
    quantized_weights,
    states,
)
from torch_support import assert_equal, history, linear, mlp, quantized, randn


@pytest.mark.parametrize("world", [2, 4])
def test_delayed_scaling_follows_the_whole_batch(world):
    ranks.run(world, like_one_device)


def every_recipe():
    rank = dist.get_rank()
    for name in sorted(STEADY.keys() - {"delayed"}):
        model, whole = linear(32, 32), linear(32, 32)
        batches = [randn(16, 32, seed=r) for r in range(2)]
        with quantized(name):
            y = (_ddp := DistributedDataParallel(model))(batches[rank])
            ys = [whole(x) for x in batches]
        y.square().sum().backward(), torch.cat(ys).square().sum().backward()
        assert_equal(y, ys[rank])
        assert_mean_gradients(model, whole)

    # Two passes in flight, and a model that only rank 0 holds, built before the one they share.
    extra = linear(8, 8) if rank == 0 else None
    model, whole = linear(32, 32), linear(32, 32)
    for _ in range(2):
        losses = []
        for i in range(2):
            x = randn(16, 32, seed=i)
            with quantized(SHARED):
                own = checkpoint(model, x.chunk(2)[rank].requires_grad_(), use_reentrant=True)
            with quantized(ALONE):
                losses.append((own, both := whole(x)))
            assert_equal(own, both.chunk(2)[rank])
        for own, both in losses:
            own.square().sum().backward(), both.square().sum().backward()
        assert_equal(states(model), states(whole))
    assert not extra or not extra.state_dict()["_extra_state"][:, 1].any()

    # Only rank 0 evaluates, and only it has loaded the scales.
    model = linear(32, 32)
    if rank == 0:
        model.load_state_dict(whole.state_dict())
        with torch.no_grad(), quantized(SHARED):
            model(x)
    with quantized(SHARED):
        y = model(x)
    y.sum().backward()
    return model.state_dict()["_extra_state"]


def test_recipes_schedules_and_lone_ranks():
    first, second = ranks.run(2, every_recipe)
    assert_equal(first, second)
    assert (first[0, 3:] > 0).sum() == 5


def converted_and_compiled():
    rank, x = dist.get_rank(), randn(16, 32)
    model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Linear(32, 32))
    whole = te.convert(copy.deepcopy(model), ALONE)
    compiled = torch.compile(
        te.convert(model, SHARED), backend="aot_eager_default_partitioner", fullgraph=True
    )
    for _ in range(3):
        with ranks.Wire() as wire:
            compiled(x.chunk(2)[rank]).square().sum().backward()
        whole(x).square().sum().backward()
        assert len(wire) == 1
        assert_equal(states(model), states(whole))


def zero_redundancy():
    from torch.distributed.optim import ZeroRedundancyOptimizer  # It is slow to import.

    with te.quantized_model_init(recipe=SHARED):
        model, whole = mlp(), mlp()
    kind, ddp = te.optimizers.FusedSGD, DistributedDataParallel(model)
    steps = ZeroRedundancyOptimizer(model.parameters(), kind, lr=0.1), kind(whole.parameters(), 0.1)
    for each, optimizer in zip((ddp, whole), steps, strict=True):
        for _ in range(2):
            with quantized(SHARED):
                y = each(randn(8, 32))
            y.square().mean().backward()
            optimizer.step()
    assert_equal(*([p.float() for p in each.parameters()] for each in (model, whole)))
    with pytest.raises(UnsupportedError, match="parameters_as_bucket_view=False"):
        ZeroRedundancyOptimizer(model.parameters(), kind, parameters_as_bucket_view=True, lr=0.1)


def backward_misses_our_layers():
    """On rank 0. Its next collective must not meet the other's amaxes."""
    model = Branches(1)
    model.forward = lambda x: model.stock((x, model.mlp(x))[dist.get_rank()])
    ddp = DistributedDataParallel(model, find_unused_parameters=True)
    with quantized(SHARED):
        y = ddp(randn(8, 32))
    y.sum().backward()
    dist.all_reduce(summed := model.mlp._scaling.clone())
    assert_equal(summed, 2 * model.mlp._scaling)
    assert history(model.mlp, 2)


def combinations():
    converted_and_compiled()
    zero_redundancy()
    backward_misses_our_layers()


def test_compiled_models_zero_redundancy_and_unused_outputs():
    ranks.run(2, combinations)


def disagreements():
    quantized_weights()
    rank, layer = dist.get_rank(), linear(32, 32)
    for recipes in (SHARED, Float8CurrentScaling()), (DelayedScaling(), DelayedScaling(margin=1)):
        with pytest.raises(ValueError, match=r"same recipe on every rank; got Del.* on rank 0; "):
            quantized(recipes[rank]).__enter__()
        dist.barrier()
    layers = torch.nn.Sequential(layer, *(linear(32, 32) for _ in range(rank)))
    with quantized(SHARED):
        y = layers(randn(8, 32))
    with pytest.raises(ValueError, match="every rank to hold the same layers; got 1 layers"):
        y.sum().backward()
    with pytest.raises(TypeError, match="expected a process group"):
        te.autocast(amax_reduction_group="world")


def test_quantized_weights_start_alike_and_disagreements_raise():
    ranks.run(2, disagreements)
