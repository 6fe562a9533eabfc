"""DDP, and the reduction of delayed amaxes, against one device that sees the whole batch."""

import copy
import dataclasses

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import narrowcast.torch as te
import ranks
from narrowcast.recipe import DelayedScaling, Float8CurrentScaling, MXFP8BlockScaling
from support import STEADY
from torch_support import DEVICE, assert_equal, linear, quantized, randn

SHARED = DelayedScaling(amax_history_len=1500)
ALONE = dataclasses.replace(SHARED, reduce_amax=False)


class Branches(torch.nn.Module):
    """Rank r runs `experts[r]`, if there is one. The last rank may run none of our layers."""

    def __init__(self, experts):
        super().__init__()
        self.stock = torch.nn.Linear(32, 32, device=DEVICE)
        self.experts = torch.nn.ModuleList(linear(32, 32, seed=i) for i in range(experts))
        self.mlp = te.LayerNormMLP(32, 48)

    def forward(self, x, rank, shared=True):
        x = self.stock(x)
        if rank < len(self.experts):
            x = checkpoint(self.experts[rank], x, use_reentrant=False)
        return self.mlp(x) if shared else x


def states(model):
    return {key: x for key, x in model.state_dict().items() if key.endswith("_extra_state")}


def assert_mean_gradients(model, whole):
    for got, summed in zip(model.parameters(), whole.parameters(), strict=True):
        want = summed.grad / dist.get_world_size()
        torch.testing.assert_close(got.grad, want, rtol=0, atol=1e-5 * want.abs().max())


def like_one_device():
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model = Branches(min(world, 2))
    whole, ddp = copy.deepcopy(model), DistributedDataParallel(model, find_unused_parameters=True)
    for step in range(4):
        # At step 0, rank 3 runs none of our layers; at step 2, rank 1 has no rows.
        batches = [randn(8 * (step != 2 or r != 1), 32, seed=step * 4 + r) for r in range(world)]
        calls = [(x * (r + 1) * 2**step, r, step > 0 or r < 3) for r, x in enumerate(batches)]
        model.zero_grad(), whole.zero_grad()
        with ranks.Wire() as wire:
            with te.autocast(recipe=SHARED, amax_reduction_group=dist.group.WORLD):
                y = ddp(*calls[rank])
            y.square().sum().backward()
        with quantized(ALONE):
            ys = [whole(*call) for call in calls]
        sum(each.square().sum() for each in ys).backward()

        assert_equal(y, ys[rank])
        assert_mean_gradients(model, whole)
        assert_equal(states(model), states(whole))
        if step > 1 and DEVICE.type == "cpu":  # Before that, DDP sends the order of its buckets.
            # The gradients, DDP's list of the parameters in use, and three amaxes a product.
            assert sorted((sent.dtype, sent.size) for sent in wire)[1:] == [
                ("Int", 4 * len(list(model.parameters()))),
                ("Int", 4 * 3 * 2 * 4),
            ]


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
    compiled = torch.compile(te.convert(model, SHARED), backend="aot_eager", fullgraph=True)
    for _ in range(3):
        with ranks.Wire() as wire:
            compiled(x.chunk(2)[rank]).square().sum().backward()
        whole(x).square().sum().backward()
        assert len(wire) == 1
        assert_equal(states(model), states(whole))


def test_a_converted_model_that_is_compiled():
    ranks.run(2, converted_and_compiled)


def quantized_weights():
    def build(seed, bias):
        with te.quantized_model_init(
            recipe=MXFP8BlockScaling(), preserve_high_precision_init_val=True, emulate=True
        ):
            return linear(40, 48, seed=seed, bias=bias)

    for bias in True, False:  # DDP sends a lone parameter in place.
        layer, want = build(dist.get_rank(), bias), build(0, bias).weight
        DistributedDataParallel(layer)
        assert_equal(layer.weight.get_high_precision_init_val(), want.get_high_precision_init_val())
        for got, array in zip(layer.weight._arrays(), want._arrays(), strict=True):
            assert array is None or torch.equal(got.view(torch.uint8), array.view(torch.uint8))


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
