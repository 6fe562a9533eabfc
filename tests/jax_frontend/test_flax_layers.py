"""The Linen modules of a transformer."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax.traverse_util import flatten_dict

import jax_plain_model as plain
import narrowcast.jax as te
import oracle
from jax_blocks import (
    AHEAD,
    BLOCKS,
    DECODER,
    ENCODED,
    KEY,
    PADDED,
    G,
    Layer,
    X,
    filled,
    others,
    shapes_of,
)
from jax_support import amaxes, assert_equal, assert_same_up_to_summation, quantized, step
from narrowcast.jax import flax as linen
from narrowcast.recipe import DelayedScaling
from support import RECIPES, limits, normal


def assert_matches(ours, theirs, g, *operands):
    got, want = jax.jit(lambda *xs: [step(f)(*xs) for f in (ours, theirs)])(g, *operands)
    assert_same_up_to_summation(got, want)


@pytest.mark.parametrize("name", BLOCKS)
def test_off_a_block_is_the_plain_model(name):
    (options, meaning), (encoded, *masks) = BLOCKS[name], others(name)
    layer = Layer(**options)
    params = filled(layer, X, encoded, *masks)["params"]
    assert_matches(
        lambda p, x, encoded: layer.apply({"params": p}, x, encoded, *masks, True),
        functools.partial(plain.block, size=4, **meaning),
        G,
        params,
        X,
        encoded,
    )


@pytest.mark.parametrize("bidirectional", [True, False])
def test_relative_position_biases(bidirectional):
    table, module = normal(3, 32), linen.RelativePositionBiases(32, 128, 3)
    apply = functools.partial(module.apply, {"params": {"rel_embedding": table}})
    got = jax.jit(lambda: (apply(140, 150, bidirectional), apply(0, 3)))()
    assert_equal(got[0][0], plain.relative_bias(table, 140, 150, bidirectional))
    assert got[1].shape == (1, 3, 0, 3)


def test_the_smaller_modules_give_the_norm_and_take_either_layout():
    modules = {
        "dense": linen.LayerNormDenseGeneral(
            (2, 8), epsilon=0.5, use_bias=True, return_layernorm_output=True, depth_scaling=4
        ),
        "mlp": linen.LayerNormMLP(8, False, activations=("squared_relu",)),
        "attention": linen.MultiHeadAttention(4, num_heads=2, transpose_batch_sequence=True),
    }
    params = {name: filled(module, X)["params"] for name, module in modules.items()}

    def ours(p, x):
        apply = {k: functools.partial(m.apply, {"params": p[k]}) for k, m in modules.items()}
        y, normed = apply["dense"](x)
        (y, first), x = apply["mlp"](y.reshape(x.shape)), normed.swapaxes(0, 1)
        z, second = apply["attention"](x, x)
        assert first is second is None
        return y + z.swapaxes(0, 1)

    def theirs(p, x):
        normed = plain.norm(p["dense"], x, epsilon=0.5)
        y = plain.linear(p["dense"], normed).reshape(x.shape) / 4
        z = plain.attention(
            p["attention"], plain.norm(p["attention"]["qkv"], normed), 0, 4, AHEAD > 0
        )
        return plain.mlp(p["mlp"], y, [lambda h: jax.nn.relu(h) ** 2]) + z

    assert_matches(ours, theirs, G, params, X)


def test_packed_attention_takes_its_sizes_head_first():
    module = linen.DotProductAttention(4, 2, 1, qkv_layout="bshd_bs2hd", attn_mask_type="no_mask")
    assert_matches(
        lambda q, kv: module.apply({}, q, kv, None),
        lambda q, kv: jax.nn.dot_product_attention(q, kv[:, :, 0], kv[:, :, 1]),
        normal(2, 6, 2, 4, seed=1),
        normal(2, 6, 2, 4),
        normal(2, 5, 2, 1, 4),
    )


def test_names_shapes_and_dtypes():
    x = X.astype(jnp.bfloat16)
    layer = Layer(layer_type=DECODER, mlp_activations=("silu", "linear"), output_layernorm=True)
    with quantized("delayed"):
        y, boxed = jax.eval_shape(lambda: layer.init_with_output(KEY, x, ENCODED))
    variables = nn.unbox(boxed)
    assert (y.dtype, {leaf.dtype.name for leaf in jax.tree.leaves(variables)}) == (
        x.dtype,
        {"float32"},
    )
    assert flatten_dict(jax.tree.map(np.shape, variables["params"]), sep="/") == {
        "relpos_bias/rel_embedding": (4, 32),
        "self_attention/qkv/kernel": (16, 3, 16),
        "self_attention/out/kernel": (16, 16),
        "encoder_decoder_attention/query/scale": (16,),
        "encoder_decoder_attention/query/ln_bias": (16,),
        "encoder_decoder_attention/query/kernel": (16, 16),
        "encoder_decoder_attention/kv/kernel": (12, 2, 16),
        "encoder_decoder_attention/out/kernel": (16, 16),
        "mlp/scale": (16,),
        "mlp/ln_bias": (16,),
        "mlp/wi_kernel": (16, 2, 24),
        "mlp/wo_kernel": (24, 16),
        "output_layernorm/scale": (16,),
        "output_layernorm/ln_bias": (16,),
    }
    assert {"x_0_scale", "kernel_1_amax_history"} < set(variables["fp8_metas"]["mlp"])
    assert "grad_scale" in variables["fp8_metas"]["self_attention"]["qkv"]
    spec = nn.get_partition_spec(boxed)["params"]["mlp"]["wi_kernel"]
    assert spec == jax.P("nvte_w_fsdp", "nvte_w_joined", "nvte_w_tp")


def test_initial_values():
    module = linen.MultiHeadAttention(16, 4, zero_centered_gamma=True)
    qkv = nn.unbox(jax.jit(module.init)(KEY, np.ones((1, 1, 64), np.float32)))["params"]["qkv"]
    np.testing.assert_allclose(np.std(qkv["kernel"], (0, 2)), [1 / 32, 1 / 8, 1 / 8], rtol=0.05)
    assert not np.array_equal(qkv["kernel"][:, 1], qkv["kernel"][:, 2])
    assert not np.any([qkv["scale"], qkv["ln_bias"]])


@pytest.mark.parametrize("name", ["current", "nvfp4"])
def test_a_recipe_reaches_every_product(name):
    layer = Layer(intermediate_dropout=0.1)

    def products():
        run = functools.partial(layer.apply, rngs={"dropout": KEY, "sr_rng": KEY})
        jaxpr = jax.make_jaxpr(run)(shapes_of(layer, X), X)
        return sum(eqn.primitive.name == "custom_vjp_call" for eqn in jaxpr.eqns)

    with quantized(RECIPES[name]):
        on = products()
    assert on - products() == 4


class Stack(nn.Module):
    @nn.compact
    def __call__(self, x):
        def body(module, x, _):
            return Layer(self_attn_mask_type="padding", name="layer")(
                x, None, PADDED, None, True
            ), 0

        scan = nn.scan(
            nn.remat(body),
            variable_axes={"params": 0, "fp8_metas": 0},
            split_rngs={"params": True},
            length=2,
            metadata_params={nn.PARTITION_NAME: None},
        )
        return scan(self, x, None)[0]


def test_a_scanned_stack_trains_with_delayed_scaling_on_bfloat16():
    x, g, model = X.astype(jnp.bfloat16), jnp.asarray(G, jnp.bfloat16), Stack()

    def theirs(params, x):
        for i in range(2):
            p = jax.tree.map(lambda leaf, i=i: leaf[i], params["layer"])
            x = plain.block(p, x, hidden=PADDED > 0, size=4)
        return x

    run = jax.jit(step(model.apply))
    with quantized(DelayedScaling(amax_history_len=4)):
        variables = filled(model, x)
        for _ in range(2):
            variables = jax.device_get(variables)  # As at first, so that nothing is compiled again.
            y, gradients, dx = run(g, variables, x)
            variables = te.update_collections({"fp8_metas": gradients["fp8_metas"]}, variables)
    want = jax.jit(step(theirs))(G, variables["params"], X)
    got = [
        np.concatenate([np.ravel(a) for a in jax.tree.leaves(t)])
        for t in (y, gradients["params"], dx)
    ]
    for i, (a, b) in enumerate(zip(got, want, strict=True)):
        b = np.concatenate([np.ravel(a) for a in jax.tree.leaves(b)])
        assert 0.005 < oracle.error(a, b) < limits("delayed")[i > 0]
    for name, history in flatten_dict(variables["fp8_metas"]).items():
        if name[-1].endswith("history"):
            assert [len(amaxes(row)) for row in history] == [2, 2]
            assert history[0, 0] != history[1, 0]


def test_dropout():
    x = np.ones((64, 3, 16), np.float32)
    layer = Layer(hidden_dropout=0.0, attention_dropout=0.0, drop_path=0.5, dropout_rng_name="d")
    mlp = linen.LayerNormMLP(
        1, intermediate_dropout_rate=0.75, intermediate_hidden_dropout_dims=(-2,)
    )
    variables, mlp_variables = filled(layer, x, deterministic=True), filled(mlp, x)

    @jax.jit
    def run(key):
        ratio = mlp.apply(mlp_variables, x, rngs={"dropout": key})[0]
        return layer.apply(variables, x, rngs={"d": key}), ratio / mlp.apply(
            mlp_variables, x, True
        )[0]

    (y, ratio), (other, _) = (jax.device_get(run(jax.random.key(seed))) for seed in (0, 1))
    assert (
        len(np.unique(y.round(3), axis=0)) == 4
    )  # An example takes or skips each of two branches.
    assert (y == x).all(axis=(1, 2)).any()
    assert not np.array_equal(y, other)
    assert np.unique(ratio.round(3).reshape(64, -1), axis=0).tolist() == [[0] * 48, [4] * 48]


QKV = np.ones((2, 6, 2, 4), np.float32)


@pytest.mark.parametrize(
    ("make", "arguments", "message"),
    [
        (lambda: Layer(num_attention_heads=3), (), "hidden_size=16 must be a multiple"),
        (lambda: Layer(num_gqa_groups=3), (), "multiple of num_gqa_groups=3"),
        (lambda: Layer(layer_type="decoder"), (), "layer_type must be"),
        (lambda: Layer(drop_path=1.5), (), "drop_path must be"),
        (lambda: Layer(low_rank_adaptation_scope="all"), (), "low_rank_adaptation_scope='all'"),
        (lambda: Layer(mlp_activations=("swiglu",)), (X,), "got 'swiglu'"),
        (lambda: Layer(hidden_dropout_dims=(3,)), (X,), "out of range"),
        (lambda: Layer(layer_type=DECODER), (X,), "needs `encoded`"),
        (Layer, (X, PADDED), "attention_mask by keyword"),
        (Layer, (ENCODED,), r"hidden_size=16\]; got \(2, 5, 12\)"),
        (lambda: linen.LayerNorm(layernorm_type="batch"), (), "got 'batch'"),
        (lambda: linen.LayerNormMLP(activations="gelu"), (), "must be a tuple"),
        (lambda: linen.LayerNormDenseGeneral(4, axis=1), (X,), "last axis only"),
        (lambda: linen.MultiHeadAttention(3, 2, enable_rotary_pos_emb=True), (), "even; got 3"),
        (lambda: linen.DotProductAttention(2, 4), (QKV,) * 3, r"end in the axes \(4, 2\)"),
    ],
)
def test_errors(make, arguments, message):
    with pytest.raises(ValueError, match=message):
        shapes_of(make(), *arguments)
