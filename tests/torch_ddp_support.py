"""What the tests of DDP share, on CPUs and on a GPU."""

import copy
import dataclasses

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import narrowcast.torch as te
import ranks
from narrowcast.recipe import DelayedScaling, MXFP8BlockScaling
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
                ("Int", 4 * 3 * 2 * (len(model.experts) + 2)),
            ]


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
