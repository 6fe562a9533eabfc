"""The layers under Transformer Engine's arguments of tensor and sequence parallelism."""

import copy
import functools
import io

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import narrowcast.torch as te
from narrowcast.recipe import DelayedScaling
from ranks import run
from support import RECIPES
from torch_parallel_support import assert_near, compare, context, gradients, pair, shard
from torch_support import assert_equal, randn

SEQUENCE = {"set_parallel_mode": True, "sequence_parallel": True}
STILL = {"hidden_dropout": 0, "attention_dropout": 0}


def mlp(**options):
    return pair(te.LayerNormMLP, 24, 64, parallel=SEQUENCE | {"ub_overlap_ag": True}, **options)


def every_recipe_on_four_ranks():
    for name, recipe in RECIPES.items():
        inner = 512 if name == "block" else 128
        whole, part = pair(te.LayerNormMLP, 24, inner, parallel=SEQUENCE, activation="relu")
        for step in range(2 if name == "delayed" else 1):
            compare(whole, part, recipe, randn(16, 4, 24, seed=step), (0, 0))
        torch.testing.assert_close(part.get_extra_state(), whole.get_extra_state())


def test_every_recipe_on_four_ranks():
    run(4, every_recipe_on_four_ranks)


def linears():
    column = {"parallel_mode": "column", "sequence_parallel": True}
    whole, part = pair(te.Linear, 24, 48, parallel=column, parameters_split={"a": 16, "b": 32})
    assert (part.a_weight.shape, part.b_bias.shape, part.out_features) == ((8, 24), (16,), 24)
    x = randn(6, 3, 24)
    with context("current"):
        a, b = whole(x).split([16, 32], -1)
        assert_near(part(shard(x, 0)), torch.cat([shard(a, 2), shard(b, 2)], 2), "parts")
    whole, part = pair(te.Linear, 24, 64, parallel=column)
    for name in "delayed", "nvfp4":
        with context(name):
            got, want = part(shard(x, 0), fp8_output=True), whole(x, fp8_output=True)
        assert_near(got.dequantize(), shard(want.dequantize(), 2), name)
    for sequence, axis in (False, None), (True, 0):
        row = {"parallel_mode": "row", "sequence_parallel": sequence, "ub_overlap_rs": True}
        compare(*pair(te.Linear, 24, 40, parallel=row), "row", x, (2, axis), 40)
        compare(*pair(te.Linear, 24, 40, parallel=row), "current", x[:0], (2, axis), 40)

    options = {"return_layernorm_output": True, "return_layernorm_output_gathered": True}
    whole, part = pair(te.LayerNormLinear, 24, 48, parallel=column, **options)

    def with_norm(model):
        def call(x):
            y, normed = model(x)
            return y * normed.sum(-1, keepdim=True)

        return call

    compare(whole, part, None, x, (0, 2), 48, with_norm)


def test_linear_layers():
    run(2, linears)


def transformers():
    rope = te.RotaryPositionEmbedding(8)(16)
    llama = {"normalization": "RMSNorm", "activation": "swiglu", "bias": False, "num_gqa_groups": 2}
    for name, parallel, options in (
        ("current", SEQUENCE | {"ub_tp_comm_overlap": True}, llama | {"fuse_qkv_params": True}),
        ("row", {"set_parallel_mode": True}, {"qk_norm_type": "RMSNorm"}),
        (None, SEQUENCE, {"qk_norm_type": "LayerNorm", "output_layernorm": True}),
        (None, SEQUENCE, {"attn_input_format": "bshd", "drop_path_rate": 0.5}),
    ):
        whole, part = pair(te.TransformerLayer, 32, 64, 4, parallel=parallel, **STILL, **options)
        axis = 0 if part.sequence_parallel else None
        call = functools.partial(functools.partial, rotary_pos_emb=rope)
        compare(whole, part, name, randn(8, 6, 32), (axis, axis), call=call)

    late = SEQUENCE | {"tp_group": None, "tp_size": 2}
    whole, part = pair(te.TransformerLayer, 32, 64, 4, parallel=late, layer_type="decoder", **STILL)
    with pytest.raises(RuntimeError, match="call set_tensor_parallel_group"):
        part(randn(4, 2, 32), encoder_output=randn(4, 2, 32))
    part.set_tensor_parallel_group(dist.group.WORLD)
    memory = randn(6, 2, 32, seed=3)

    def decode(model):
        return lambda x: model(x, encoder_output=shard(memory, 0 if model is part else None))

    compare(whole, part, None, randn(8, 2, 32), (0, 0), call=decode)


def test_transformer_layers():
    run(2, transformers)


def tools():
    x, g = shard(randn(64, 24), 0), shard(randn(64, 24, seed=1), 0)
    for name in "delayed", "nvfp4":
        part, recipe = mlp(activation="swiglu")[1], RECIPES.get(name)
        saved = io.BytesIO()
        torch.save(part, saved)
        loaded = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
        calls = [
            lambda model: lambda x: checkpoint(model, x, use_reentrant=True),
            lambda model: lambda x: checkpoint(model, x, use_reentrant=False),
            lambda model: torch.compile(model, fullgraph=True, backend="aot_eager"),
        ]
        others = [(loaded, loaded)] + [(m := copy.deepcopy(part), call(m)) for call in calls]
        for _ in range(2):
            want = gradients(part, recipe, x, g)
            for model, call in others:
                assert_equal(gradients(model, recipe, x, g, call), want)


def test_checkpoints_compilers_and_copies():
    run(2, tools)


def weights():
    x, g = shard(randn(64, 24), 0), shard(randn(64, 24, seed=1), 0)
    want = gradients(mlp()[1], "current", x, g)
    part = mlp(fuse_wgrad_accumulation=True)[1]
    for weight in part.fc1_weight, part.fc2_weight:
        weight.main_grad = torch.ones_like(weight)
    for first in True, False:
        call = functools.partial(part, is_first_microbatch=first)
        assert_equal(gradients(part, "current", x, g, call)["x"], want["x"])
    for key in "fc1_weight", "fc2_weight":
        assert_equal(part.get_parameter(key).main_grad, 2 * want[key])

    with te.quantized_model_init(recipe=RECIPES["mxfp8"], emulate=True):
        whole, part = mlp()
    assert isinstance(part.fc2_weight, te.QuantizedTensor)
    with torch.no_grad():
        for model in whole, part:
            for name, axis, shape in ("fc1_weight", 0, (64, 24)), ("fc2_weight", 1, (24, 64)):
                model.get_parameter(name).copy_(shard(randn(*shape), axis if model is part else -1))
    compare(whole, part, "mxfp8", randn(64, 24), (0, 0))


def test_cached_accumulated_and_quantized_weights():
    run(2, weights)


def refusals():
    rank, world = dist.get_rank(), dist.group.WORLD
    column = functools.partial(te.Linear, 8, 8, parallel_mode="column", tp_group=world)
    row = te.Linear(8, 8, parallel_mode="row", tp_group=world, sequence_parallel=True)
    gathering = column(sequence_parallel=True)
    for name, layer, x, message in (
        (["current", "row"][rank], column(), randn(4, 8), "same recipe .* on rank 0; .* rank 1"),
        (["current", None][rank], column(), randn(4, 8), "same recipe .* None on rank 1"),
        (None, gathering, randn(4 * rank, 8), r"input .* \[0, 8\] on rank 0; \[4, 8\]"),
        (None, row, randn(3, 2, 4), r"\(3, 2, 4\) .* multiple of 2"),
        (None, gathering, randn(8), "first axis"),
        (DelayedScaling(reduce_amax=False), gathering, randn(4, 8), "reduce_amax=True"),
    ):
        with pytest.raises(ValueError, match=message), context(name):
            layer(x)
    with pytest.raises(ValueError, match="tp_size=4, and tp_group has 2"):
        column(tp_size=4)

    with torch.no_grad(), context("delayed"):
        assert gathering(randn(4, 8)).isfinite().all()
        gathering.get_extra_state()[0, :2] = torch.tensor([1 + rank, 448])
        assert gathering(randn(4, 8)).isnan().all()
    for name in "current", "nvfp4":
        with context(name):
            assert not gathering(randn(4, 8) / (1 - rank)).isfinite()[4:].any()


def test_ranks_that_disagree_are_told_so():
    run(2, refusals)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: te.Linear(4, 6, parallel_mode="column", tp_size=4), "out_features=6 .* tp_size=4"),
        (lambda: te.Linear(6, 4, parallel_mode="row", tp_size=4), "in_features=6"),
        (lambda: te.Linear(4, 4, parallel_mode="rows"), "got 'rows'"),
        (lambda: te.Linear(4, 4, tp_group="tp"), "process group"),
        (lambda: te.Linear(4, 4, ub_overlap_ag="yes"), "ub_overlap_ag"),
        (lambda: te.Linear(4, 4, get_rng_state_tracker=te.CudaRNGStatesTracker()), "a function"),
        (lambda: te.LayerNormLinear(4, 4, parallel_mode="row"), "got 'row'"),
        (lambda: te.LayerNormMLP(4, 6, tp_size=4, **SEQUENCE), "ffn_hidden_size=6"),
        (lambda: te.MultiheadAttention(8, 4, num_gqa_groups=2, tp_size=4, **SEQUENCE), "groups=2"),
        (lambda: te.initialize_ub([6, 8], 4), "6 tokens"),
        (lambda: te.initialize_ub([8, 8], 4, ub_cfgs={"fc3_fprop": {}}), "got 'fc3_fprop'"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_parameters_keep_their_marks():
    def marks(model):
        return {
            name: (tuple(p.shape), p.tensor_model_parallel, p.partition_dim, p.sequence_parallel)
            for name, p in model.named_parameters()
        }

    def build(**options):
        return te.LayerNormMLP(4, 12, activation="swiglu", tp_size=2, **SEQUENCE, **options)

    whole = (4,), False, -1, True
    want = dict.fromkeys(["layer_norm_weight", "layer_norm_bias", "fc2_bias"], whole) | {
        "fc1_weight": ((12, 4), True, 0, False),
        "fc1_bias": ((12,), True, 0, False),
        "fc2_weight": ((4, 6), True, 1, False),
    }
    layer, reset, assigned = build(), build(device="meta"), build(device="meta")
    reset.reset_parameters()
    assigned.load_state_dict(layer.state_dict(), assign=True)
    emptied = build(device="meta").to_empty(device="cpu")
    for model in layer, copy.deepcopy(layer), reset, assigned, emptied:
        assert marks(model) == want
    assert copy.deepcopy(te.RMSNorm(4, sequence_parallel=True)).weight.sequence_parallel


def helpers():
    x, world, helper = randn(4, 3), dist.group.WORLD, te.distributed
    assert helper.get_distributed_world_size(world) == 2
    whole, handle = helper.gather_along_first_dim(shard(x, 0), world, async_op=True)
    handle.wait()
    assert_equal(whole, x)
    assert_equal(helper.reduce_scatter_along_first_dim(x, world)[0], shard(2 * x, 0))
    assert_equal(helper.allreduce(x.clone(), world)[0], 2 * x)
    norm = te.LayerNorm(3, sequence_parallel=True)
    norm.weight.grad = norm.weight.main_grad = x[0].clone()
    norm.bias.main_grad = x[1].clone()
    helper.sum_sequence_parallel_grads(norm, world)
    assert_equal([norm.weight.grad, norm.bias.main_grad], [2 * x[0], 2 * x[1]])
    return helper.get_distributed_rank(world)


def test_helpers():
    assert run(2, helpers) == [0, 1]
