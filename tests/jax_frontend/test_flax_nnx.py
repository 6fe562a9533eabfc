"""The NNX counterparts of the Linen modules."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import narrowcast.jax as te
from jax_blocks import BLOCKS, KEY, SIZES, G, Layer, X, filled, others
from jax_support import amaxes, assert_equal, assert_same_up_to_summation, quantized
from narrowcast.jax import flax as linen


def loaded(make, params):
    """An NNX module with these parameters."""
    graph, own, rest = nnx.split(nnx.eval_shape(make), nnx.Param, ...)
    assert jax.tree.map(np.shape, nnx.to_pure_dict(own)) == jax.tree.map(np.shape, params)
    nnx.replace_by_pure_dict(own, jax.tree.map(jnp.asarray, params))
    keys = jax.dtypes.prng_key
    rest = jax.tree.map(
        lambda v: KEY if jnp.issubdtype(v.dtype, keys) else jnp.zeros(v.shape, v.dtype), rest
    )
    return nnx.merge(graph, own, rest)


def test_nnx_decodes_as_linen_computes():
    options, rest = BLOCKS["decoder"][0], others("decoder")
    variables = filled(Layer(**options), X, *rest)
    layer = loaded(
        lambda: te.nnx.TransformerLayer(**SIZES, **options, encoded_features=12, rngs=nnx.Rngs(0)),
        variables["params"],
    )
    layer.eval()
    with pytest.raises(ValueError, match="init_cache"):
        nnx.eval_shape(lambda m: m(X, *rest, decode=True), layer)
    layer.init_cache(X.shape)
    decode = jax.jit(lambda m, x: (m(x, *rest, decode=True), m))
    prompt, layer = decode(layer, X[:, :3])
    got = np.concatenate([prompt, decode(layer, X[:, 3:])[0]], 1)
    want = jax.jit(lambda: Layer(**options).apply(variables, X, *rest, True))()
    assert_same_up_to_summation(got, want)


@pytest.mark.parametrize("options", [{}, {"num_gqa_groups": 1}, {"fuse_qkv_params": False}])
@pytest.mark.parametrize(("width", "memory", "held"), [(None, G, "self"), (16, None, "cross")])
def test_nnx_attention_is_called_only_as_it_was_built(options, width, memory, held):
    def call():
        module = te.nnx.MultiHeadAttention(
            16, 4, 2, **options, in_kv_features=width, rngs=nnx.Rngs(0)
        )
        return module(X, memory)

    with pytest.raises(ValueError, match=f"parameters of {held} attention.*in_kv_features"):
        jax.eval_shape(call)


def test_nnx_trains_as_linen_does_under_its_transforms():
    options = {"activations": ["silu", "linear"], "use_bias": True}
    module, xs = linen.LayerNormMLP(24, **options), np.stack([X, 3 * G])

    @jax.jit
    def train(mlp):
        def loss(mlp):
            body = nnx.remat(lambda m, x: m(x)[0].var())
            return nnx.vmap(body, in_axes=(None, 0))(mlp, xs).sum()

        gradients = nnx.grad(loss, argnums=nnx.DiffState(0, (nnx.Param, te.nnx.Scaling)))(mlp)
        state = nnx.filter_state(gradients, te.nnx.Scaling)
        nnx.update(mlp, te.next_state(state, nnx.state(mlp, te.nnx.Scaling)))
        return nnx.to_pure_dict(gradients), mlp

    with quantized("delayed"):
        variables = filled(module, X)
        mlp = loaded(
            lambda: te.nnx.LayerNormMLP(16, 24, **options, rngs=nnx.Rngs(0)), variables["params"]
        )
        got, mlp = train(mlp)
        want = jax.jit(
            jax.grad(lambda v: jax.vmap(lambda x: module.apply(v, x)[0].var())(xs).sum())
        )(variables)
    assert_same_up_to_summation(got, want["params"] | want["fp8_metas"])
    assert amaxes(mlp.grad_1_amax_history[...])


def test_nnx_dropout_follows_the_mode_and_equal_layers_share_a_trace():
    def make(seed):
        init = nn.initializers.ones
        return te.nnx.LayerNormMLP(
            16,
            8,
            kernel_init=lambda *a: init(*a),
            intermediate_dropout_rate=0.5,
            rngs=nnx.Rngs(seed),
        )

    @jax.jit
    def run():
        mlp = make(0)
        assert nnx.graphdef(mlp) == nnx.graphdef(make(1))
        training = [mlp(X, flag)[0] for flag in (None, None, True)]
        mlp.eval()
        return *training, mlp(X)[0]

    first, second, steady, evaluated = run()
    assert not np.array_equal(first, second)
    assert_equal(evaluated, steady)


def test_layers_are_equal_to_jit_however_their_initialisers_were_given():
    def layer(*arguments, **options):
        return nnx.graphdef(te.nnx.DenseGeneral(4, 4, *arguments, **options, rngs=nnx.Rngs(0)))

    assert layer(nnx.initializers.normal()) == layer(kernel_init=nnx.initializers.normal())


def test_linear_says_what_rngs_must_be():
    with pytest.raises(TypeError, match="Linear needs rngs="):
        te.nnx.Linear(4, 4, rngs=0)
