"""The MoE layer against a plain loop over experts, and expert parallelism against one device."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

import narrowcast.torch as te
import ranks
from narrowcast.torch.moe import _logits
from support import STEADY
from torch_parallel_support import assert_near, context
from torch_support import DEVICE, assert_equal, error, randn

WIDTH, EXPERTS = 160, 4


def moe(**options):
    torch.manual_seed(0)
    return te.MoE(WIDTH, 16, EXPERTS, 2, init_method=torch.nn.init.xavier_normal_, **options)


def plain(layer, x):
    """Mixtral's block, and the Switch Transformer's loss."""
    scores = functional.linear(x, layer.router_weight).softmax(-1)
    probs, chosen = scores.topk(2)
    probs, y = probs / probs.sum(-1, keepdim=True), 0
    for e in range(EXPERTS):
        gate, up = functional.linear(x, getattr(layer.experts, f"fc1_weight{e}")).chunk(2, -1)
        out = functional.linear(
            functional.silu(gate) * up, getattr(layer.experts, f"fc2_weight{e}")
        )
        y = y + out * (probs * (chosen == e)).sum(-1, keepdim=True)
    share = functional.one_hot(chosen, EXPERTS).flatten(0, -2).float().mean(0)
    return y, layer.aux_loss_coeff * EXPERTS * (share * scores.flatten(0, -2).mean(0)).sum()


def step(layer, name, x, g, function=None):
    layer.zero_grad()
    x = x.clone().requires_grad_()
    with context(name):
        y, loss = (function or layer)(x)
    ((y * g).sum() + loss).backward()
    found = {key: p.grad for key, p in layer.named_parameters()}
    return found | {"y": y.detach(), "loss": loss.detach(), "x": x.grad}


@pytest.mark.parametrize(("name", "limit"), [(None, 1e-5), ("block", 0.1)])
def test_it_is_a_loop_over_experts(name, limit):
    layer, x, g = moe(aux_loss_coeff=3.0), randn(3, 20, WIDTH), randn(3, 20, WIDTH, seed=1)
    got, want = step(layer, name, x, g), step(layer, None, x, g, lambda x: plain(layer, x))
    assert max(error(got[key], want[key]) for key in want) < limit
    empty = step(layer, name, x[:0], g[:0])
    assert not any(value.any() for value in empty.values())


def test_it_compiles_whole_and_its_bias_evens_the_loads():
    eager = moe(score_function="sigmoid", expert_bias=True, aux_loss_coeff=0.1, device="meta")
    eager.to_empty(device=DEVICE).reset_parameters()
    traced = copy.deepcopy(eager)
    traced.compile(backend="aot_eager", fullgraph=True)
    x = randn(64, WIDTH) + 3 * eager.router_weight[0].detach()  # Expert 0 gets too many.
    for _ in range(2):
        assert_equal(step(traced, "delayed", x, x), step(eager, "delayed", x, x))
        for layer in eager, traced:
            layer.update_expert_bias(0.01)
    assert_equal(traced.state_dict(), eager.state_dict())
    assert eager.expert_bias[0] == pytest.approx(-0.02)
    assert_equal(eager.bfloat16().expert_bias, traced.expert_bias)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert [each.dtype for each in traced.forward(x)] == [torch.bfloat16, torch.float32]


def test_autocast_does_not_reach_the_routers_gradient():
    layer, x = moe(), randn(9, WIDTH)
    want = torch.autograd.grad(_logits(x, layer.router_weight), layer.router_weight, x[:, :EXPERTS])
    with torch.autocast(DEVICE.type, torch.bfloat16):  # As a compiler traces backward.
        logits = _logits(x, layer.router_weight)
        assert_equal(torch.autograd.grad(logits, layer.router_weight, x[:, :EXPERTS]), want)


def test_the_bias_still_moves_after_a_loader_assigns_tensors_one_by_one():
    layer, real = (
        moe(score_function="sigmoid", expert_bias=True, device=d) for d in ("meta", None)
    )
    layer.router_weight, layer.experts = real.router_weight, real.experts
    layer.expert_bias = real.expert_bias.bfloat16()
    for each in layer, real:
        each(randn(9, WIDTH))
        each.update_expert_bias()
    assert real.expert_bias.any()
    assert_equal(layer.expert_bias, real.expert_bias)


def test_a_state_dict_restores_the_delayed_scales_or_nothing():
    saved, x = torch.nn.ModuleList([moe()]), randn(9, WIDTH)
    step(saved[0], "delayed", x, x)
    state, loaded = saved.state_dict(), torch.nn.ModuleList([te.MoE(WIDTH, 16, EXPERTS, 2)])
    before = copy.deepcopy(loaded.state_dict())
    with pytest.raises(RuntimeError, match="size mismatch"):
        loaded.load_state_dict(state | {"0.experts.fc2_weight3": x})
    assert_equal(loaded.state_dict(), before)
    loaded.load_state_dict(state)
    assert_equal(loaded.state_dict(), state)


def test_refusals():
    for options, message in (
        ({"expert_bias": True}, "needs score_function"),
        ({"num_groups": 3, "group_topk": 1}, "must divide the 4 experts"),
        ({"aux_loss_coeff": -1}, "0 or more"),
    ):
        with pytest.raises(ValueError, match=message):
            moe(**options)


def split_like(whole, group, **options):
    layer = moe(ep_group=group, **options)
    assert not layer.load_state_dict(whole.state_dict(), strict=False).missing_keys
    return layer


def like_one_device(folder):
    rank, world, sent = dist.get_rank(), dist.get_world_size(), {}
    for name, quantize in (None, True), ("delayed", True), ("block", False), ("mxfp8", True):
        whole = moe()
        split = split_like(whole, dist.group.WORLD, quantize_dispatch=quantize)
        for tokens in [40] * world, [0] + [7] * (world - 1):  # Then rank 0 has none.
            x, g = (randn(sum(tokens), WIDTH, seed=seed) for seed in range(2))
            with ranks.Wire() as wire:
                got = step(split, name, x.split(tokens)[rank], g.split(tokens)[rank])
            sent.setdefault(name, wire.bytes("all_to_all"))
            want = step(whole, name, x, g)
            dist.all_reduce(got["router_weight"])
            for key, value in got.items():
                wanted = want[key].split(tokens)[rank] if key in "xy" else want[key]
                if name == "mxfp8" and "fc1" in key and wanted.any():  # Of tokens rounded twice.
                    assert error(value, wanted) < 0.06
                elif value.numel():
                    assert_near(value, wanted, (name, key))
        assert_equal(split.experts._scaling, whole.experts._scaling)
    dcp.save(split.state_dict(), checkpoint_id=folder)
    loaded = te.MoE(WIDTH, 16, EXPERTS, 2).state_dict()
    dcp.load(loaded, checkpoint_id=folder)
    assert_equal(loaded, whole.state_dict())
    fresh = moe(ep_group=dist.group.WORLD)
    return sent, [weight.sum().item() for weight in fresh.parameters()]


def test_expert_parallelism_matches_one_device_and_sends_codes(tmp_path):
    (sent, first), (more, second) = ranks.run(2, like_one_device, tmp_path)
    rows, total = 2 * 40 * 2, {name: sent[name] + more[name] for name in sent}
    # The counts; then four trips of each row, two of them with its probability.
    assert total[None] == 2 * 4 * EXPERTS + rows * (4 * 4 * WIDTH + 2 * 4)
    assert total[None] - total["mxfp8"] == rows * (4 * WIDTH - WIDTH - WIDTH // 32)
    assert [a == b for a, b in zip(first, second, strict=True)] == [True] + [False] * 4


def with_data_parallelism():
    mesh = init_device_mesh(DEVICE.type, (2, 2), mesh_dim_names=("dp", "ep"))
    group, x = mesh["ep"].get_group(), randn(4, 32, WIDTH)
    whole, mine = moe(), x[dist.get_rank()]
    split = split_like(whole, group)
    fully_shard(split.experts, mesh=mesh["dp"])
    fully_shard(split)
    te.distributed.enable_quantized_all_gather(split, STEADY["delayed"])
    for _ in range(2):
        got, want = step(split, "delayed", mine, mine), step(whole, "delayed", x, x)
        assert_near(got.pop("y"), want["y"][dist.get_rank()], "y")
        for key, _ in split.named_parameters():
            assert_near(got[key].full_tensor() * (2 if "experts" in key else 4), want[key], key)

    with pytest.raises(ValueError, match="fully_shard would mix the different experts"):
        fully_shard(moe(ep_group=group))
    with pytest.raises(ValueError, match="DDP would mix the different experts"):
        DistributedDataParallel(moe(ep_group=group))(mine)
    with pytest.raises(ValueError, match="same recipe"), context([None, "row"][group.rank()]):
        moe(ep_group=group)(mine)
    capturing = mock.patch("narrowcast.torch.distributed._experts.is_capturing")
    with pytest.raises(ValueError, match="a CUDA graph cannot hold it"), capturing:
        moe(ep_group=group)(mine)
    with pytest.raises(ValueError, match="multiple of ep_group's 2 ranks"):
        te.MoE(8, 8, 3, 1, ep_group=group)


def test_expert_parallelism_with_fsdp_and_its_refusals():
    ranks.run(4, with_data_parallelism)
