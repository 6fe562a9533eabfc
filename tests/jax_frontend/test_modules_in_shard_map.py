"""Inside shard_map, a module that has its shards of the parameters gives one device's results."""

import functools

import jax
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax.sharding import PartitionSpec as P

import narrowcast.jax as te
from jax_blocks import BLOCKS, KEY, SIZES, G, Layer, X, filled
from jax_mesh_support import collectives, make_mesh, put
from jax_support import assert_equal, assert_same_up_to_summation, quantized, step
from narrowcast.jax import MeshResource, sharding
from support import normal

pytestmark = pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")

WHOLE, TOKENS = P("data"), P("data", "model")
MLP = functools.partial(
    te.flax.LayerNormMLP,
    kernel_axes_1=(None, None, sharding.W_TP_AXES),
    kernel_axes_2=(sharding.W_TP_AXES, None),
    bias_axes_1=(None, sharding.W_TP_AXES),
)


@pytest.fixture
def mesh():
    return make_mesh(data=2, model=2)


def on(mesh, function, *arguments):
    with jax.set_mesh(mesh), sharding.global_shard_guard(MeshResource("data", None, "model")):
        return function(*arguments)


def specs_of(mesh, module):
    boxed = jax.eval_shape(lambda: module.init(KEY, X))
    rules = on(mesh, te.flax.extend_logical_axis_rules, ())
    return nn.logical_to_mesh(nn.get_partition_spec(boxed), rules)


def compare(mesh, apply, variables, specs, rows, checked=True):
    """Returns the collectives of both passes."""
    mapped = jax.shard_map(apply, in_specs=(specs, rows), out_specs=rows, check_vma=checked)
    placed = put(mesh, (G, variables, X), (rows, specs, rows))
    ours = on(mesh, lambda: jax.jit(step(mapped)).lower(*placed).compile())
    assert_same_up_to_summation(ours(*placed), jax.jit(step(apply))(G, variables, X))
    return collectives(ours)


def test_a_block_sums_each_branch_once_in_each_pass(mesh):
    block = Layer(**BLOCKS["llama"][0] | {"output_layernorm": False, "use_bias": True})
    apply = functools.partial(block.apply, deterministic=True)
    moved = compare(mesh, apply, filled(block, X), specs_of(mesh, block), WHOLE)
    assert {each.kind for each in moved} == {"all-reduce"}
    assert [each.shape for each in moved].count((1, 6, 16)) == 4


def test_an_nnx_block_splits_its_sequence(mesh):
    options = SIZES | {"enable_sequence_parallel": True, "enable_rotary_pos_emb": True}
    block = on(mesh, nnx.eval_shape, lambda: te.nnx.TransformerLayer(**options, rngs=nnx.Rngs(0)))
    graph, params, rest = nnx.split(block, nnx.Param, ...)
    specs = nnx.get_partition_spec(params)
    params = jax.tree.map(lambda p: normal(*p.shape) / 3, params)

    def apply(params, x):
        return nnx.merge(graph, params, rest)(x, deterministic=True)

    moved = compare(mesh, apply, params, specs, TOKENS, checked=False)
    assert {"all-gather", "reduce-scatter"} <= {each.kind for each in moved}


@pytest.mark.parametrize(("recipe", "rows"), [("row", WHOLE), ("delayed", TOKENS)])
def test_an_mlp_has_the_whole_tensors_scales(mesh, recipe, rows):
    names = (sharding.BATCH_AXES, sharding.SEQLEN_TP_AXES, None) if rows == TOKENS else None
    mlp = MLP(8, use_bias=True, layernorm_input_axes=names)

    def apply(variables, x):
        return mlp.apply(variables, x, add_residual=True)[0]

    with quantized(recipe):
        moved = compare(mesh, apply, filled(mlp, X), specs_of(mesh, mlp), rows, rows == TOKENS)
    assert {each.dtype for each in moved if each.kind == "all-gather" and each.bytes > 8} <= {"u8"}


def test_init_inside_gives_the_shards_of_one_devices_parameters(mesh):
    mlp = MLP(8, kernel_init=lambda key, shape, dtype: jax.random.bits(key, shape) / shape[0])

    def init(x):
        return nn.unbox(mlp.init(jax.random.key(0, impl="rbg"), x))

    mapped = jax.shard_map(init, in_specs=WHOLE, out_specs=specs_of(mesh, mlp))
    assert_equal(on(mesh, jax.jit(mapped), X), jax.jit(init)(X))


def test_a_device_caches_its_own_heads(mesh):
    attention = te.flax.MultiHeadAttention(4, 4, 2)
    variables, bias = filled(attention, X), normal(1, 4, 6, 6)

    def decode(variables, x):
        run = functools.partial(attention.apply, bias=bias, decode=True, mutable="cache")
        (y, _), cache = run(variables | run(variables, x)[1], x[:, :3])
        return y, cache["cache"]["cached_key"]

    specs = {"in_specs": (specs_of(mesh, attention), WHOLE)}
    mapped = jax.shard_map(decode, **specs, out_specs=(WHOLE, P("data", None, "model")))
    got = on(mesh, jax.jit(mapped), variables, X)
    assert_same_up_to_summation(got, jax.jit(decode)(variables, X))


def test_the_shards_of_an_mlp_drop_their_own_features(mesh):
    mlp = MLP(64, False, activations=("linear",), intermediate_dropout_rate=0.5)
    variables = {"params": {"wi_kernel": np.ones((1, 1, 64)), "wo_kernel": np.ones((64, 1))}}
    specs = {"params": {"wi_kernel": P(None, None, "model"), "wo_kernel": P("model")}}

    @jax.shard_map(in_specs=(specs,), out_specs=P(), check_vma=False)
    def kept(variables):
        return mlp.apply(variables, np.ones((32, 1), np.float32), rngs={"dropout": KEY})[0] / 2

    assert (np.asarray(on(mesh, jax.jit(kept), variables)) % 2).any()  # Equal masks keep pairs.


def test_parts_of_a_sequence_drop_their_own_values_but_skip_a_branch_together(mesh):
    options = {"enable_sequence_parallel": True, "attention_dropout": 0}
    blocks = Layer(**options, hidden_dropout=0, drop_path=0.5), Layer(**options, hidden_dropout=0.5)
    x, specs = np.ones((32, 2, 16), np.float32), specs_of(mesh, blocks[0])

    @jax.shard_map(in_specs=(specs, TOKENS), out_specs=TOKENS, check_vma=False)
    def run(variables, x):
        return [block.apply(variables, x, rngs={"dropout": KEY}) == x for block in blocks]

    skipped, dropped = map(np.asarray, on(mesh, jax.jit(run), filled(blocks[0], x), x))
    assert skipped.any()
    assert (skipped == skipped[:, :1, :1]).all()
    assert (dropped[:, 0] != dropped[:, 1]).any()


@pytest.mark.parametrize(
    ("module", "split", "rows", "options", "message"),
    [
        (Layer(), False, WHOLE, {}, r"shard of \(16, 3, 16\), so in_specs must split axis 2"),
        (Layer(), True, TOKENS, {}, "set enable_sequence_parallel=True"),
        (MLP(8), True, TOKENS, {}, "SEQLEN_TP_AXES in layernorm_input_axes"),
        (MLP(7), False, WHOLE, {}, "must split intermediate_dim evenly"),
        (Layer(num_gqa_groups=1), False, WHOLE, {}, "cannot split 4 heads in 1 groups"),
        (Layer(enable_sequence_parallel=True), True, TOKENS, {"decode": True}, "no KV cache"),
    ],
)
def test_shards_that_do_not_fit_are_an_error(mesh, module, split, rows, options, message):
    apply = functools.partial(module.apply, deterministic=True, mutable="cache", **options)
    specs = specs_of(mesh, module) if split else P()
    mapped = jax.shard_map(apply, in_specs=(specs, rows), out_specs=rows)
    with pytest.raises(ValueError, match=message):
        on(mesh, jax.eval_shape, mapped, filled(module, X), X)


def test_vmap_cannot_stand_for_the_devices_of_a_sequence():
    attention = te.flax.MultiHeadAttention(4, 4, enable_sequence_parallel=True)
    with (
        sharding.global_shard_guard(MeshResource(tpsp_resource="model")),
        pytest.raises(ValueError, match="vmap has bound 'model'"),
    ):
        jax.eval_shape(jax.vmap(lambda x: attention.init(KEY, x), axis_name="model"), X[:, None])
