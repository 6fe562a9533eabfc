"""`parallelize_module`, against the same model on one device."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, parallel
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module

import narrowcast.torch as te
import ranks
from narrowcast.torch.distributed import parallel as ours
from narrowcast.torch.optimizers import FusedAdam
from support import STEADY
from torch_parallel_support import assert_near, context, shard
from torch_support import DEVICE, randn

TOKENS = Shard(1)


class Gated(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.gate, self.up = nn.Linear(32, inner), nn.Linear(32, inner, bias=False)
        self.down = nn.Linear(inner, 32)

    def forward(self, x):
        return self.down(self.gate(x).sigmoid() * self.up(x))


def block(name):
    torch.manual_seed(0)
    model = nn.Sequential(te.LayerNorm(32), Gated(128 * dist.get_world_size())).to(DEVICE)
    return te.convert(model, STEADY[name or "current"], emulate=True)


def plan(styles, shared=None):
    """With a `shared` style, the input is gathered once for both layers that read it."""
    made = {"0": SequenceParallel(use_local_output=True)}
    if shared:
        made["1"] = shared(input_layouts=TOKENS, desired_input_layouts=Replicate())
    column = styles.ColwiseParallel(input_layouts=None if shared else TOKENS)
    row = styles.RowwiseParallel(output_layouts=TOKENS)
    return made | {"1.gate": column, "1.up": column, "1.down": row}


def line():
    return init_device_mesh(DEVICE.type, (dist.get_world_size(),))


def results(model, name, x, g, **keywords):
    model.zero_grad()
    x = x.clone().requires_grad_()
    with context(name):
        y = model(x, **keywords)
    y.backward(g)
    return {"y": y.detach(), "x": x.grad} | {k: p.grad for k, p in model.named_parameters()}


def compare(whole, split, name, shape, axis, mesh, **keywords):
    """Returns what the split model's last step sent."""

    def own(t):
        return t if axis is None else t.chunk(mesh.size(), axis)[mesh.get_local_rank()]

    for step in range(1 + (name == "delayed")):
        x, g = randn(*shape, seed=step), randn(*shape, seed=7)
        want = results(whole, name, x, g, **keywords)
        with ranks.Wire() as wire:
            got = results(split, name, own(x), own(g), **keywords)
        for (key, value), found in zip(want.items(), got.values(), strict=True):
            found = found.full_tensor() if isinstance(found, DTensor) else found
            if not key.endswith("key_bias"):  # That is zero, since softmax ignores it.
                assert_near(found, own(value) if key in "xy" else value, (name, key))
    return wire


def converted_layers(names):
    mesh, sent = line(), {}
    shape = 2, 128 * mesh.size(), 32
    for name in names:
        plans = {"stock": plan(parallel, parallel.PrepareModuleInput), "each": plan(ours)}
        if name != "delayed":  # There the shared codes have a scale of their own.
            plans["shared"] = plan(ours, ours.PrepareQuantizedModuleInput)
        for kind, styles in plans.items():
            split = parallelize_module(block(name), mesh, styles)
            sent[name, kind] = compare(block(name), split, name, shape, 1, mesh).bytes("all_gather")
    # Sequences whose parts cut a block are gathered in high precision.
    split = parallelize_module(block("mxfp8"), mesh, plan(ours, ours.PrepareQuantizedModuleInput))
    compare(block("mxfp8"), split, "mxfp8", (3, 5 * mesh.size(), 32), 1, mesh)
    return sent


def test_converted_layers_gather_codes():
    sent = ranks.run(2, converted_layers, [None, *STEADY])[0]
    values = 2 * 128 * 32  # Of a rank's input, and of its output's gradient.
    assert sent[None, "stock"] == sent["current", "stock"] == 2 * 4 * values
    assert sent["current", "shared"] == 2 * values
    assert sent["mxfp8", "shared"] == 2 * 2 * values * 33 // 32
    assert sent["delayed", "each"] == 5 * (values + 4)


def transformer_layers():
    mesh = line()
    size, steps = mesh.size(), 32 * mesh.size()
    angles = te.RotaryPositionEmbedding(8).to(DEVICE)(steps)
    llama = {"activation": "swiglu", "normalization": "RMSNorm", "qk_norm_type": "RMSNorm"}
    others = {"fuse_qkv_params": True, "softmax_type": "learnable", "output_layernorm": True}
    for name, axis, shape, options in (
        ("mxfp8", 1, (2, steps, 32), llama | {"attn_input_format": "bshd"}),
        ("delayed", 0, (steps, 2, 32), others),
        (None, None, (steps, 2, 32), llama | {"apply_residual_connection_post_layernorm": True}),
    ):
        torch.manual_seed(0)
        quiet = {"hidden_dropout": 0, "attention_dropout": 0, "kv_channels": 8}
        groups = 4 * size if name == "mxfp8" else size  # Each rank's keys must fill whole blocks.
        whole = te.TransformerLayer(32, 32 * size, 4 * size, groups, **quiet, **options)
        style = ours.TensorParallel(sequence_dim=axis)
        split = parallelize_module(copy.deepcopy(whole), mesh, style)
        assert split.state_dict().keys() == whole.state_dict().keys()
        compare(whole, split, name, shape, axis, mesh, rotary_pos_emb=angles)


def test_transformer_layers():
    ranks.run(3, transformer_layers)


def dropping_and_overlapping():
    """The ranks are seeded alike. With one input for both, what they leave alone shows masks."""
    mesh, x, masks = line(), randn(4, 4, 16), []
    for layout, axis in itertools.product(("sbhd", "bshd"), (0, 1)):
        options = {"attn_input_format": layout, "attention_dropout": 0}
        style = ours.TensorParallel(sequence_dim=axis)
        layer = te.TransformerLayer(16, 16, 2, hidden_dropout=0.5, **options)
        masks.append(parallelize_module(layer, mesh, style)(x) == x)

        options |= {"hidden_dropout": 0, "drop_path_rate": 0.5, "ub_tp_comm_overlap": True}
        whole = te.TransformerLayer(16, 16, 2, **options)
        split = parallelize_module(copy.deepcopy(whole), mesh, style)
        with torch.random.fork_rng([]):
            want = shard(whole(x), axis)
        with ranks.Wire() as wire:
            assert_near(split(shard(x, axis)), want, (layout, axis))
        assert [sent.kind for sent in wire] == (["all_gather"] * 4 + ["all_reduce"] * 4) * 2
    return masks


def test_ranks_drop_other_elements_and_the_same_sequences_along_either_axis():
    for first, second in zip(*ranks.run(2, dropping_and_overlapping), strict=True):
        assert not torch.equal(first, second)


def marked_norms():
    """Under FSDP alone, a marked gradient is summed by hand. Under a style it must not be again."""
    mesh, x = init_device_mesh(DEVICE.type, (1, 2), mesh_dim_names=("dp", "tp")), randn(1, 4, 8)
    want = results(te.RMSNorm(8), None, x, x)["weight"]
    for styled, sharded in (True, False), (True, True), (False, True):
        norm = te.RMSNorm(8, sequence_parallel=True)
        if styled:
            parallelize_module(norm, mesh["tp"], SequenceParallel(use_local_output=True))
        if sharded:
            fully_shard(norm, mesh=mesh["dp"])
        norm(shard(x, 1)).backward(shard(x, 1))
        te.distributed.sum_sequence_parallel_grads(norm, mesh["tp"].get_group())
        assert_near(norm.weight.grad.full_tensor(), want, (styled, sharded))


def test_a_sequence_parallel_gradient_is_summed_once():
    ranks.run(2, marked_norms)


def compiled():
    mesh = line()
    split = parallelize_module(block("current"), mesh, plan(ours, ours.PrepareQuantizedModuleInput))
    split.compile(backend="aot_eager", fullgraph=True)
    compare(block("current"), split, "current", (2, 16 * mesh.size(), 32), 1, mesh)


def test_compiled():
    ranks.run(2, compiled)


def two_axes(name):
    """FSDP2 over tensor parallelism. Ranks of one row have the same batch, as one device does."""
    ways = min(dist.get_world_size(), 2)
    mesh = init_device_mesh(DEVICE.type, (ways, ways), mesh_dim_names=("dp", "tp"))
    for stored in False, True:
        whole, split = (
            te.convert(block(name), STEADY[name], emulate=True, quantize_weights=stored)
            for _ in range(2)
        )
        fully_shard(parallelize_module(split, mesh["tp"], plan(ours)), mesh=mesh["dp"])
        te.distributed.enable_quantized_all_gather(split)
        models = whole, split
        optimizers = [FusedAdam(m.parameters(), 0.01, eps=1, master_weights=True) for m in models]
        for _ in range(2):
            compare(whole, split, name, (1, 128 * ways, 32), 1, mesh["tp"])
            for optimizer in optimizers:
                optimizer.step()


@pytest.mark.parametrize("name", ["delayed", "block"])
def test_with_fsdp_on_two_axes(name):
    ranks.run(4, two_axes, name)


def refusals():
    mesh = line()
    for layer, style, message in (
        (te.Linear(32, 33), ours.ColwiseParallel(), r"weight of shape \(33, 32\) cannot be split"),
        (te.Linear(33, 32), ours.RowwiseParallel(), "evenly over 2 ranks along axis 1"),
        (te.MultiheadAttention(48, 3), ours.TensorParallel(), "must be multiples of 2"),
        (te.LayerNorm(8), ours.TensorParallel(), "got LayerNorm"),
        (
            te.Linear(8, 8, parallel_mode="row", tp_group=dist.group.WORLD),
            ours.RowwiseParallel(),
            "already split",
        ),
        (
            te.Linear(8, 8, parameters_split=("a", "b")),
            ours.ColwiseParallel(output_layouts=Replicate()),
            "its share of every part",
        ),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            parallelize_module(layer, mesh, style)
        assert not any(isinstance(p, DTensor) for p in layer.parameters())
    for shared in None, ours.PrepareQuantizedModuleInput:
        split = parallelize_module(block("current"), mesh, plan(ours, shared))
        with (
            pytest.raises(ValueError, match="same recipe"),
            context(["current", "row"][dist.get_rank()]),
        ):
            split(randn(1, 16, 32))
        with pytest.raises(ValueError, match="same shape of its input"):
            split(randn(1, 16 + dist.get_rank(), 32))


def test_refusals():
    ranks.run(2, refusals)
