"""Under jit, a split layer gives one device's results, and gathers only what a plain one does."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn
from flax import nnx
from jax._src import config
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import narrowcast.jax as te
from jax_blocks import KEY, filled
from jax_mesh_support import collectives, compiled_on, gathered_bytes, make_mesh, put
from jax_support import assert_same_up_to_summation, layer, quantized, quantizers, step
from narrowcast.jax import MeshResource, sharding
from narrowcast.jax.dense import CollectiveOp, CollectiveOpSet, dense
from narrowcast.jax.layernorm_dense import layernorm_dense
from narrowcast.jax.layernorm_mlp import layernorm_mlp
from narrowcast_backends import dispatch
from support import RECIPES, normal

pytestmark = pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")

TENSOR = MeshResource(dp_resource="data", tp_resource="model")
EVERYTHING = MeshResource(fsdp_resource="data", tpsp_resource="model")
GATHER = CollectiveOpSet.create(CollectiveOp.ALL_GATHER, chunks=2)


def assert_gathers_codes(ours, plain):
    """A CPU widens bf16 for a collective, so the plain model's bytes are counted as bf16's."""
    theirs = sum(2 * math.prod(x.shape) for x in collectives(plain, "all-gather"))
    gathers = collectives(ours, "all-gather")
    assert {each.dtype for each in gathers} <= {"u8"}
    assert len(gathers) <= len(collectives(plain, "all-gather"))
    assert gathered_bytes(ours) <= 0.55 * theirs
    assert not collectives(ours, "all-to-all")
    if dispatch.current().backend:
        assert 'custom_call_target="narrowcast' in ours.as_text()


def swiglu(x, w, w2, sets):
    options = {"activation_type": ("silu", "linear"), "sr_rng": jax.random.key(0)}
    return layernorm_mlp(x, None, None, (w, w2), None, "rmsnorm", quantizer_sets=sets, **options)


def plain_swiglu(x, w, w2):
    h = jnp.einsum("bsh,hnf->bsnf", x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True)), w)
    return (jax.nn.silu(h[..., 0, :]) * h[..., 1, :]) @ w2


@pytest.mark.backend
@pytest.mark.parametrize("fsdp", [None, "data"])
def test_a_gated_mlp_keeps_its_columns_split_given_only_shardings(fsdp):
    """Its shards are 12 columns wide, which is no whole row of codes."""
    mesh, sets = make_mesh(data=2, model=2), (quantizers("delayed"),) * 2
    arrays = normal(2, 5, 16, seed=1), normal(2, 5, 16), normal(16, 2, 24), normal(24, 16)
    placed = put(mesh, arrays, (P("data"), P("data"), P(fsdp, None, "model"), P("model", fsdp)))
    if fsdp:  # Only where the tokens outweigh them does XLA choose to gather the weights.
        tokens = jax.ShapeDtypeStruct((2, 256, 16), jnp.float32, sharding=placed[0].sharding)
        placed = tokens, tokens, *placed[2:]
    ours = jax.jit(step(swiglu)).lower(*placed, sets).compile()
    assert_gathers_codes(ours, jax.jit(step(plain_swiglu)).lower(*placed).compile())
    if not fsdp:
        assert_same_up_to_summation(ours(*placed, sets), jax.jit(step(swiglu))(*arrays, sets))


def test_a_split_sequence_and_split_branches_draw_the_whole_tensors_random_numbers():
    mesh, sets = make_mesh(tokens=2, model=2), (quantizers(RECIPES["nvfp4"]),) * 2
    arrays = normal(2, 64, 32, seed=1), normal(2, 64, 32), normal(32, 2, 64), normal(64, 32)
    placed = put(mesh, arrays, (*[P(None, "tokens")] * 2, P(None, None, "model"), P("model")))
    ours = jax.jit(step(swiglu)).lower(*placed, sets).compile()
    assert_same_up_to_summation(ours(*placed, sets), jax.jit(step(swiglu))(*arrays, sets))
    assert not collectives(ours, "all-gather")


@pytest.mark.backend
def test_dense_gathers_a_sharded_weight_as_codes_and_scatters_its_gradient():
    mesh, q = make_mesh(data=4), quantizers("current")
    arrays = normal(128, 16, seed=1), normal(128, 32), normal(32, 16)
    placed = put(mesh, arrays, (P("data"),) * 3)
    ours, plain = (
        jax.jit(step(function), out_shardings=placed[0].sharding).lower(*placed).compile()
        for function in (lambda x, w: layer(x, w, None, q), jnp.dot)
    )
    assert_gathers_codes(ours, plain)
    assert [each.shape for each in collectives(ours, "reduce-scatter")] == [(8, 16)]


def test_without_shardy():
    q, arrays = quantizers("current"), (normal(8, 16), normal(16, 16))
    run = jax.jit(lambda x, w: layer(x, w, None, q))
    placed = put(make_mesh(data=2, model=2), arrays, (P("data"), P(None, "model")))
    with config.use_shardy_partitioner(False):
        assert_same_up_to_summation(run(*placed), run(*arrays))


def test_the_persistent_cache_tells_ops_apart_without_the_rules_addresses():
    x, q = put(make_mesh(data=4), normal(8, 16), P("data")), quantizers("current")

    def program(epsilon):
        options = {"epsilon": epsilon, "quantizer_set": q}
        run = jax.jit(lambda x: layernorm_dense(x, x.T, None, None, **options))
        return re.sub(r'backend_config = "\d+"', "", run.lower(x).as_text())

    assert program(1.0) != program(0.5)


def block(**options):
    options |= {"hidden_dropout": 0, "attention_dropout": 0, "enable_relative_embedding": False}
    return te.flax.TransformerLayer(32, 32, 2, mlp_activations=("silu", "linear"), **options)


def boxed(model, x):
    """Its variables with their logical names, made without compiling `init`."""
    names = jax.tree.structure(jax.eval_shape(model.init, KEY, x))
    return jax.tree.unflatten(names, jax.tree.leaves(filled(model, x)))


def placed_block(model, mesh, resource, variables):
    """The arguments of its step: the result's gradient, the variables and the input."""
    with sharding.global_shard_guard(resource):
        rules = te.flax.extend_logical_axis_rules(())
    specs = nn.logical_to_mesh(nn.get_partition_spec(variables), rules)
    tokens = P("data", "model" if model.enable_sequence_parallel else None)
    g, x = put(mesh, (normal(2, 8, 32, seed=1), normal(2, 8, 32)), tokens)
    return g, put(mesh, nn.unbox(variables), nn.unbox(specs)), x


@functools.cache
def on_one_device(name):
    model, x = block(use_bias=True), normal(2, 8, 32)
    with quantized(name):
        variables = boxed(model, x)
        run = jax.jit(step(model.apply))
        return variables, run(normal(2, 8, 32, seed=1), nn.unbox(variables), x)


@pytest.mark.parametrize(
    ("resource", "kind", "overlap"),
    [
        (TENSOR, AxisType.Auto, False),
        (EVERYTHING, AxisType.Explicit, False),
        (EVERYTHING, AxisType.Auto, True),
    ],
    ids=["tensor", "everything", "overlapped"],
)
def test_a_transformer_layer_matches_one_device(resource, kind, overlap):
    mesh, (variables, want) = make_mesh(kind, data=2, model=2), on_one_device("delayed")
    sequence = resource is EVERYTHING
    model = block(use_bias=True, enable_sequence_parallel=sequence, overlap_collectives=overlap)
    placed = placed_block(model, mesh, resource, variables)
    with quantized("delayed"):
        ours = compiled_on(mesh, resource, step(model.apply), *placed)
    got = ours(*placed)
    assert_same_up_to_summation(got, want)
    assert got[0].sharding.is_equivalent_to(placed[0].sharding, 3)
    gathers = collectives(ours, "all-gather")
    assert bool(gathers) == sequence
    if overlap:  # Two inputs and two gradients, each in chunks of one token from each device.
        assert sum(each[1:3] == ("u8", (2, 32)) for each in gathers) == 4 * 4


@pytest.mark.backend
def test_a_transformer_layer_gathers_codes_where_a_plain_one_gathers_values():
    mesh, model = make_mesh(data=2, model=2), block(enable_sequence_parallel=True)
    variables = boxed(model, normal(2, 8, 32))
    placed = placed_block(model, mesh, EVERYTHING, variables)
    plain = compiled_on(mesh, EVERYTHING, step(model.apply), *placed)
    with quantized("current"):
        assert_gathers_codes(compiled_on(mesh, EVERYTHING, step(model.apply), *placed), plain)


@pytest.mark.filterwarnings("ignore:.with mesh:DeprecationWarning")
def test_the_older_mesh_context_and_a_users_own_rules_split_a_module():
    model = te.flax.DenseGeneral(16, kernel_axes=("embed", "mlp"), input_axes=("batch", "embed"))
    x, mesh = normal(8, 16), make_mesh(data=2, model=2)
    variables = boxed(model, x)
    with mesh, nn.logical_axis_rules((("batch", "data"), ("mlp", "model"))), quantized("row"):
        y = jax.jit(model.apply)(*put(mesh, (variables, x), P()))
    assert y.sharding.spec == P("data", "model")


def test_nnx_splits_its_parameters_as_the_resource_says_and_stored_kernels_are_not_gathered():
    mesh, x = make_mesh(data=2, model=2), normal(2, 8, 32)
    names = sharding.W_FSDP_AXES, sharding.W_JOINED_AXES, sharding.W_TP_AXES
    options = {"kernel_axes": names, "input_axes": (sharding.BATCH_AXES, None, None)}
    with jax.set_mesh(mesh), sharding.global_shard_guard(TENSOR):
        model = te.nnx.DenseGeneral(32, (3, 32), rngs=nnx.Rngs(0), **options)
        assert model.kernel[...].sharding.spec == P(None, None, "model")
        te.nnx.quantize_params(model, RECIPES["current"], emulate=True)
    ours = compiled_on(mesh, TENSOR, lambda model, x: model(x), model, put(mesh, x, P("data")))
    want = jnp.tensordot(x, model.kernel[...].dequantize(), 1)
    assert_same_up_to_summation(ours(model, put(mesh, x, P("data"))), want)
    assert not collectives(ours, "all-gather")


@pytest.mark.backend
def test_vmap_keeps_its_axis_split():
    mesh, q, arrays = make_mesh(data=4), quantizers("current"), (normal(4, 8, 16), normal(16, 16))
    run = jax.jit(jax.vmap(lambda x, w: layer(x, w, None, q), (0, None)))
    placed = put(mesh, arrays, (P("data"), P()))
    ours = run.lower(*placed).compile()
    assert_same_up_to_summation(ours(*placed), run(*arrays))
    assert not collectives(ours)


def test_the_rules_follow_the_resource_and_the_given_ones_come_first():
    with te.autocast(mesh_resource=MeshResource("dp", tpsp_resource="tp", fsdp_resource="fsdp")):
        with te.autocast(enabled=False):
            rules = te.flax.extend_logical_axis_rules([("mine", "dp"), ("nvte_head", None)])
        with jax.set_mesh(make_mesh(dp=2, fsdp=1, tp=2)):
            assert dict(te.flax.extend_logical_axis_rules(()))[sharding.BATCH_AXES] == "dp"
    assert rules[:2] == (("mine", "dp"), ("nvte_head", None))
    assert len(dict(rules)) == len(rules) == 14
    assert {name: axis for name, axis in rules[2:] if axis} == {
        "nvte_batch": "fsdp",
        "nvte_w_fsdp": "fsdp",
        "nvte_seqlen_tp": "tp",
        "nvte_hidden_tp": "tp",
        "nvte_w_tp": "tp",
    }
    assert sharding.global_mesh_resource() == MeshResource()


def test_changing_the_resource_retraces():
    seen = []
    run = jax.jit(lambda: seen.append(sharding.global_mesh_resource()))
    for resource in TENSOR, EVERYTHING, TENSOR:
        with sharding.global_shard_guard(resource):
            run()
    assert seen == [TENSOR, EVERYTHING]


def initialising(model, *shape):
    return lambda: model.init(jax.random.key(0), jnp.ones(shape))


def overlapping(rows, features):
    return lambda: dense(jnp.ones((rows, 8)), jnp.ones((8, features)), collective_op_set=GATHER)


@pytest.mark.parametrize(
    ("resource", "function", "message"),
    [
        (MeshResource("batch"), initialising(block(), 2, 8, 32), "dp_resource is 'batch'.*'data'"),
        (MeshResource(None, "data", "model"), initialising(block(), 2, 8, 32), "both split"),
        (TENSOR, initialising(block(num_gqa_groups=1), 2, 8, 32), "2 heads in 1 groups"),
        (TENSOR, initialising(block().clone(mlp_hidden_size=7), 2, 8, 32), "axis 2 of 'wi_kernel'"),
        (EVERYTHING, initialising(block(enable_sequence_parallel=True), 2, 7, 32), "multiple of 2"),
        (TENSOR, overlapping(8, 8), "tpsp_resource"),
        (EVERYTHING, overlapping(7, 8), "the sequence evenly; got 7"),
        (EVERYTHING, overlapping(8, 7), "the features evenly; got 7"),
        (TENSOR, lambda: block(overlap_collectives=True), "needs enable_sequence_parallel"),
        (TENSOR, lambda: te.flax.LayerNormMLP(collective_op_sets=(GATHER,) * 2), "and then"),
        (TENSOR, lambda: te.flax.extend_logical_axis_rules(("a", "data")), "each rule"),
    ],
)
def test_what_cannot_be_split_is_an_error(resource, function, message):
    with (
        jax.set_mesh(make_mesh(data=2, model=2)),
        sharding.global_shard_guard(resource),
        pytest.raises(ValueError, match=message),
    ):
        jax.eval_shape(function)


def test_a_rule_for_an_axis_that_the_mesh_lacks_is_an_error():
    with (
        jax.set_mesh(make_mesh(data=4)),
        nn.logical_axis_rules((("mlp", "model"),)),
        pytest.raises(ValueError, match="logical axis 'mlp' is 'model'"),
    ):
        jax.eval_shape(initialising(te.flax.LayerNormMLP(8), 2, 8))
