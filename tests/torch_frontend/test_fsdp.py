"""`fully_shard`, against the same model with no sharding."""

import copy
import importlib.util

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import narrowcast.torch as te
import ranks
from narrowcast.recipe import DelayedScaling
from narrowcast.torch.distributed import enable_quantized_all_gather
from narrowcast.torch.tensor.utils import quantize_master_weights
from narrowcast_core.checks import UnsupportedError
from torch_fsdp_support import (
    KINDS,
    RECIPES,
    WIDTH,
    adam,
    assert_alike,
    build,
    pair,
    sgd,
    shard,
    train,
    under,
    whole,
    whole_state,
)
from torch_support import randn


def in_turn(*checks):
    """Ranks take a second to warm up, so several checks share them."""
    for check in checks:
        globals()[check]()


def same_steps(name, alone, sharded, optimizer=sgd, steps=2):
    got, want = (train(m, name, optimizer(m), range(steps)) for m in (sharded, alone))
    assert_alike(got, want, name)
    assert_alike(whole_state(sharded), whole_state(alone), name)


def every_recipe():
    stored = "row", "block", "nvfp4", "hadamard"
    for name in RECIPES:
        kind = "stored" if name in stored else "opted"
        same_steps(name, *pair(name, kind, reshard_after_forward=name != "row"))


def empty_shards_and_replicas():
    same_steps("nvfp4", *pair("nvfp4", "opted"), steps=1)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    same_steps("current", *pair("current", "stored", mesh=mesh), steps=1)


def two_axes():
    """The weight is also split by rows or by columns, so a scale spans both axes of the mesh."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    for name, kind, axis in ("row", "opted", 0), ("row", "stored", 1), ("nvfp4", "stored", 0):
        torch.manual_seed(0)
        with te.quantized_model_init(kind == "stored", RECIPES[name]):
            layer = te.Linear(64, 64 if axis == 0 else 41, bias=False)
        split = distribute_tensor(layer.weight, mesh["tp"], [Shard(axis)])
        layer.weight, shape = torch.nn.Parameter(split), split.shape
        fully_shard(layer, mesh=mesh["dp"])
        enable_quantized_all_gather(layer, RECIPES[name])
        values = randn(*shape) * randn(shape[0], 1, seed=1) * randn(1, shape[1], seed=2)
        with torch.no_grad():
            layer.weight.copy_(distribute_tensor(values, mesh, layer.weight.placements))
        with te.quantized_model_init(recipe=RECIPES[name]):
            want = te.Linear(*shape[::-1]).weight.quantize_(values)
        want = distribute_tensor(want, mesh["tp"], [Shard(axis)], src_data_rank=None).to_local()
        layer.unshard()
        got = layer.weight.to_local()
        assert_alike(
            *(
                [x.view(torch.uint8) for x in q._map(torch.clone)._arrays() if x is not None]
                for q in (got, want)
            )
        )
        if kind == "stored":
            with te.quantized_model_init(recipe=RECIPES[name]):
                alone = te.Linear(*shape[::-1], bias=False)
            alone.weight.quantize_(values)
            layer.reshard()
            assert_alike(whole_state(layer), whole_state(alone))
            part = alone.weight.dequantize().chunk(2, axis)[mesh["tp"].get_local_rank()]
            assert_alike(want.dequantize(), part)


def with_a_tp_group():
    mesh, runs = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")), []
    for kind in KINDS[:2]:
        torch.manual_seed(0)
        split = {"tp_group": mesh["tp"].get_group(), "bias": False}
        layers = (
            te.Linear(WIDTH, 64, parallel_mode="column", parameters_split=("a", "b"), **split),
            te.Linear(64, 9, parallel_mode="row", **split),
        )
        runs.append(train(shard(torch.nn.Sequential(*layers), "row", kind, mesh["dp"]), "row"))
    assert_alike(*runs)


def test_on_four_ranks():
    ranks.run(4, in_turn, "empty_shards_and_replicas", "two_axes", "with_a_tp_group")


def optimizers():
    def stock(model):
        return torch.optim.AdamW(model.parameters(), 0.02, foreach=True)

    same_steps("block", *pair("block", "opted"), stock)
    for name, kind in ("current", "plain"), ("delayed", "stored"):
        models = [build(name, kind, params_dtype=torch.bfloat16) for _ in range(2)]
        shard(models[1], name, kind)
        steps = [adam(model, store_param_remainders=True) for model in models]
        runs = [
            train(m, name, step, range(2), dtype=torch.bfloat16)
            for m, step in zip(models, steps, strict=True)
        ]
        assert_alike(*runs)
        masters = [
            step.get_unscaled_state(m[0].weight, "master_param")
            for m, step in zip(models, steps, strict=True)
        ]
        assert_alike(masters[1].to_local(), masters[0].chunk(2)[dist.get_rank()])

    models = pair("mxfp8", "stored")
    for model in models:
        with under("mxfp8"):
            model(randn(8, WIDTH)).sum().backward()
    norms = [whole(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)) for model in models]
    torch.testing.assert_close(*norms)
    optimizer, before = adam(models[1]), whole_state(models[1])
    optimizer.found_inf = torch.ones(1)  # As a GradScaler says that the step is to be skipped.
    optimizer.step()
    assert_alike(whole_state(models[1]), before)


def policies():
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    plain, opted = (shard(build("delayed"), "delayed", k, mp_policy=policy) for k in KINDS[:2])
    same_steps("delayed", plain, opted)
    for kind in KINDS[::2]:
        alone, sharded = pair("row", kind, mp_policy=policy)
        assert_alike(*(train(m, "row", dtype=torch.bfloat16) for m in (sharded, alone.bfloat16())))


def other_contexts():
    """Where its codes are not the recipe's, an opted-in weight is gathered in high precision."""
    alone, sharded = pair("mxfp8", "opted")
    for name in None, "delayed", "mxfp8":
        assert_alike(train(sharded, name), train(alone, name), name)
    with torch.inference_mode(), under("mxfp8"):
        assert_alike(sharded(randn(4, WIDTH)), alone(randn(4, WIDTH)))
    sharded.reshard()
    for model in alone, sharded:  # No version counter sees this.
        model[0].weight.data.mul_(100)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
        assert_alike(train(sharded, "mxfp8"), train(alone, "mxfp8"))


def checkpointed():
    for name, kind in ("mxfp8", "stored"), ("delayed", "opted"):
        model = build(name, kind)
        model[0], model[1] = checkpoint_wrapper(model[0]), checkpoint_wrapper(model[1])
        alone, sharded = build(name, kind), shard(model, name, kind)
        got, want = (train(m, name, sgd(m), range(2)) for m in (sharded, alone))
        assert_alike(got, want, name)


def from_meta():
    for kind in KINDS[1:]:
        model = shard(build("block", kind, device="meta"), "block", kind).to_empty(device="cpu")
        torch.manual_seed(dist.get_rank())
        for layer in model:
            layer.reset_parameters()
        alone = build("block", kind)
        with torch.no_grad():
            for own, given in zip(alone.parameters(), model.parameters(), strict=True):
                values = given.to_local()
                if isinstance(values, te.QuantizedTensor):
                    values = values.get_high_precision_init_val()
                dist.all_gather_object(parts := [None, None], values.detach())
                own.copy_(values := torch.cat(parts))
                if isinstance(own, te.QuantizedTensor):
                    own._keep_initial(values)
        assert 0.02 < whole(model[0].weight).std() < 0.026
        same_steps("block", alone, model, steps=1)


def zero_rows():
    for kind in KINDS[:2]:
        alone, sharded = pair("delayed", kind)
        (want,), (got,) = (
            train(alone, "delayed"),
            train(sharded, "delayed", rows=8 * (1 - dist.get_rank())),
        )
        assert_alike([2 * grad for grad in got[2:]], want[2:])
        if dist.get_rank() == 0:
            assert_alike(got[:2], want[:2])


class Experts(torch.nn.Sequential):
    def forward(self, x):
        return self[1 + dist.get_rank()](self[0](x))


def other_experts():
    """Ranks read other weights in backward, and fit other delayed scales."""
    alone = DelayedScaling(reduce_amax=False)
    for name, kind, recipe in ("mxfp8", "stored", "mxfp8"), ("delayed", "opted", alone):
        with te.quantized_model_init(kind == "stored", RECIPES[name]):
            model = Experts(*(te.Linear(WIDTH, WIDTH) for _ in range(3))).requires_grad_(False)
        sharded = enable_quantized_all_gather(fully_shard(copy.deepcopy(model)), RECIPES[name])
        assert_alike(*(train(m, recipe, sgd(m), range(2)) for m in (sharded, model)), name)


def loaded_between_calls():
    layers = torch.nn.ModuleList(te.Linear(WIDTH, WIDTH) for _ in range(2))
    alone, x = te.Linear(WIDTH, WIDTH), randn(4, WIDTH)
    for layer in layers:
        fully_shard(layer)
    enable_quantized_all_gather(layers, RECIPES["current"])
    with torch.no_grad(), under("current"):
        layers[0](x)
        alone.weight.copy_(whole(layers[1].weight.mul_(9)))
        assert_alike(layers[1](x), alone(x))


def sharded_masters():
    rank, values = dist.get_rank(), randn(40, 24)
    quantizer = te.NVFP4Quantizer(with_amax_reduction=True, amax_reduction_group=dist.group.WORLD)
    want = te.NVFP4Quantizer()(values)
    assert_alike(quantizer(values.chunk(2)[rank]).dequantize(), want.dequantize().chunk(2)[rank])
    weights = [te.NVFP4Quantizer().make_empty((40, 24)) for _ in range(2)]
    masters = values.flatten().split([101, 859])[rank], None if rank else values
    quantize_master_weights(weights, masters, [101 * rank, None if rank else 0], dist.group.WORLD)
    for weight in weights:
        assert_alike(
            [weight.codes(), weight._columnwise_data], [want.codes(), want._columnwise_data]
        )
    with pytest.raises(RuntimeError, match="must hold each value once"):
        quantize_master_weights(weights[:1], [values.flatten()[:9]], [0], dist.group.WORLD)


def refusals():
    mesh, name = init_device_mesh("cpu", (2,)), ("current", "block")[dist.get_rank()]
    with pytest.raises(ValueError, match=r"same recipe for 0.weight.*Float8BlockScaling on rank 1"):
        shard(build(name), name, "opted")
    with pytest.raises(ValueError, match=r"fully_shard, for Linear.weight, needs the same recipe"):
        shard(build(name, "stored"), name, "stored")
    with pytest.raises(ValueError, match="after fully_shard"):
        enable_quantized_all_gather(build("row"))
    train(model := shard(build("row"), "row", "plain"), None)
    with pytest.raises(RuntimeError, match="before its first forward pass"):
        enable_quantized_all_gather(model)
    with pytest.raises(UnsupportedError, match="sharded already"):
        te.convert(model, quantize_weights=True)
    by_columns = {"shard_placement_fn": lambda weight: Shard(weight.dim() - 1)}
    with pytest.raises(UnsupportedError, match="shards it by columns"):
        fully_shard(build("row", "stored")[0], **by_columns)
    with pytest.warns(UserWarning, match="weight will be gathered in high precision: shard_place"):
        enable_quantized_all_gather(fully_shard(build("row")[0], **by_columns))
    with pytest.raises(ValueError, match="40 columns are cut at 20, not at a multiple of 32"):
        distribute_tensor(build("mxfp8", "stored")[0].weight, mesh, [Shard(1)])


def test_on_two_ranks():
    training = "every_recipe", "optimizers", "policies", "from_meta", "checkpointed", "zero_rows"
    others = "other_contexts", "other_experts", "loaded_between_calls"
    ranks.run(2, in_turn, *training, *others, "sharded_masters", "refusals")


def compiled_llama():
    """Its gate and up are gathered as one matrix, and its embedding is tied."""
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=9, num_hidden_layers=1, tie_word_embeddings=True, **sizes
    )
    runs, tokens = [], torch.arange(8)[None]
    for sharded in False, True:
        torch.manual_seed(0)
        model = te.convert(transformers.LlamaForCausalLM(config), RECIPES["delayed"])
        if sharded:
            block = model.model.layers[0]
            block.self_attn.o_proj.compile(backend="aot_eager", fullgraph=True)
            fully_shard(block, reshard_after_forward=True)
            enable_quantized_all_gather(fully_shard(model))
        optimizer = sgd(model)
        for _ in range(2):
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
        refit = {key: x.float() for key, x in te.export.named_tensors(model)}
        runs.append([whole_state(model), refit])
    assert_alike(*runs)


def mixtral():
    """Three experts, so that ranks hold different numbers of them."""
    from export_formats import TOKENS, build

    runs = []
    for sharded in False, True:
        model = te.convert(build("mixtral", 32, 32, num_local_experts=3), RECIPES["delayed"])
        for part in (model.model.layers[0], model.model, model) if sharded else ():
            fully_shard(part)
        optimizer = sgd(model)
        for _ in range(2):
            model(TOKENS, labels=TOKENS).loss.backward()
            optimizer.step()
        refit = {key: x.float() for key, x in te.export.named_tensors(model)}
        runs.append([whole_state(model), refit])
    assert_alike(*runs)


def test_converted_models_train_and_are_exported_as_if_unsharded():
    if not importlib.util.find_spec("transformers"):
        pytest.skip("needs transformers")
    ranks.run(1, in_turn, "compiled_llama", "mixtral")


def traffic(name, kind):
    """What each pass sent, and the bytes that autograd held between them."""
    with te.quantized_model_init(kind == "stored", RECIPES[name]):
        layers = [te.Linear(256, 192, bias=False), te.Linear(192, 256, bias=False)]
    model = shard(torch.nn.Sequential(*layers, torch.nn.Identity()).bfloat16(), name, kind)
    x = randn(2, 256).bfloat16().requires_grad_()
    with under(name), ranks.Wire() as forward:
        y = model(x)
    memory = {t.untyped_storage()._cdata: t.untyped_storage().nbytes() for t in held(y.grad_fn)}
    with ranks.Wire() as backward:
        y.sum().backward()
    return forward, backward, sum(memory.values())


def held(node):
    yield from (x for x in getattr(node, "saved_tensors", ()) if x is not None)
    for earlier, _ in node.next_functions:
        yield from held(earlier) if earlier else ()


def on_the_wire():
    cases = [(name, "opted") for name in RECIPES] + [("mxfp8", "plain"), ("mxfp8", "stored")]
    return {case: traffic(*case) for case in cases}


def test_a_gather_is_half_of_bf16s_bytes_and_nothing_is_held_until_backward():
    found = ranks.run(2, on_the_wire)[0]
    bf16 = 2 * 96 * 256
    for (name, kind), (forward, backward, kept) in found.items():
        share = 1 if kind == "plain" else 0.27 if "fp4" in name or name == "hadamard" else 0.52
        gathers = [sent.size for sent in (*forward, *backward) if sent.kind == "all_gather"]
        assert len(gathers) == 4
        assert all(0.9 * share * bf16 < size <= share * bf16 for size in gathers), (name, gathers)
        maxima = [sent.size for sent in forward if sent.kind != "all_gather"]
        assert len(maxima) == (kind == "opted" and name not in ("mxfp8", "mxfp4", "hadamard"))
        assert sum(maxima) <= 4 * (256 + 192)
        assert sum(sent.kind != "all_gather" for sent in backward) == 2 + (name == "delayed")
        assert kept < bf16 / 2  # The inputs' codes, padded.
