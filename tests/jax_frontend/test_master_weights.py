"""Quantizing a model's kernels, and training them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from jax.sharding import AxisType, NamedSharding

import narrowcast as nc
import narrowcast.jax as te
import oracle
from jax_support import assert_equal, assert_same_up_to_summation, layer
from narrowcast.jax.quantize import noop_quantizer_set
from support import STEADY, normal

pytestmark = pytest.mark.filterwarnings("ignore:only an optimizer")

KEY, X, RECIPE = jax.random.key(0), normal(2, 4, 16), STEADY["current"]
PRODUCT = te.flax.make_dot_general_cls(RECIPE, emulate=True)
PARAMS = {"w": normal(16, 8) / 4, "b": normal(8), "narrow": normal(8, seed=1)}


def held(params, recipe=RECIPE):
    w = te.quantize_kernel(params["w"], recipe, training=True, emulate=True)
    return params | {"w": w, "narrow": params["narrow"].astype(jnp.bfloat16)}


def stepper(tx):
    def step(params, state, gradients):
        updates, state = tx.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    return jax.jit(step)


def quantized_names(tree):
    found = jax.tree.leaves_with_path(tree, lambda x: isinstance(x, nc.Quantized))
    name = functools.partial(jax.tree_util.keystr, simple=True, separator="/")
    return {name(p).removesuffix("/value") for p, x in found if isinstance(x, nc.Quantized)}


def test_the_masters_follow_plain_optax_and_the_parameters_follow_them():
    inner = optax.chain(optax.clip_by_global_norm(1), optax.adamw(0.02, weight_decay=0.1))
    inner = optax.apply_if_finite(optax.MultiSteps(inner, 2), 3)
    tx, recipe = te.with_master_weights(inner), STEADY["mxfp4"]
    hold = jax.jit(lambda params: held(params, recipe))
    ours, plain = (hold(PARAMS), jax.jit(tx.init)(PARAMS)), (PARAMS, jax.jit(inner.init)(PARAMS))
    our_step, plain_step = stepper(tx), stepper(inner)
    for i in range(7):
        spoiled = np.float32(np.nan if i == 2 else 1)
        g = {name: normal(*p.shape, seed=i + 2) * spoiled for name, p in PARAMS.items()}
        ours, plain = our_step(*ours, g), plain_step(*plain, g)
        assert_same_up_to_summation(ours[1].master, plain[0])
        assert_equal(ours[0], hold(ours[1].master))
    assert oracle.error(plain[0]["w"], PARAMS["w"]) > 0.05


def test_small_updates_add_up_and_a_frozen_weight_keeps_its_codes():
    w = jax.jit(lambda w: te.quantize_kernel(w, STEADY["mxfp8"], training=True, emulate=True))
    params = {"w": w(PARAMS["w"]), "frozen": w(PARAMS["w"]), "b": jnp.ones(8, jnp.bfloat16)}
    labels = {"w": "on", "frozen": "off", "b": "on"}
    tx = optax.multi_transform({"on": optax.sgd(1e-3), "off": optax.set_to_zero()}, labels)
    tx = te.with_master_weights(tx)
    after, state, step = params, jax.jit(tx.init)(params), stepper(tx)
    ones = {name: np.ones(p.shape, p.dtype) for name, p in params.items()}
    for _ in range(500):
        after, state = step(after, state, ones)
    assert oracle.error(after["w"].dequantize(), PARAMS["w"] - 0.5) < 0.04
    assert_equal([after["b"], after["frozen"]], [ones["b"] / 2, params["frozen"]])


def test_an_infinite_parameter_stays_so():
    params = [np.array([-np.inf, 1], dtype) for dtype in (np.float32, jnp.bfloat16)]
    tx, gradients = te.with_master_weights(optax.sgd(0.5)), [np.float32([0, 1])] * 2
    after, _ = jax.jit(lambda p: stepper(tx)(p, tx.init(p), gradients))(params)
    assert [p.tolist() for p in after] == [[-np.inf, 0.5]] * 2


def test_stacked_layers_keep_their_delayed_state_beside_their_kernels():
    wanted, tx = (nnx.Param, te.nnx.Scaling), te.with_master_weights(optax.sgd(0.5))

    @jax.jit
    def step():
        keys = jax.random.split(KEY, 2)
        build = nnx.vmap(lambda r: te.nnx.Linear(4, 4, kernel_init=nn.initializers.ones, rngs=r))
        before = nnx.state(build(nnx.Rngs(keys)), wanted)
        # Only the first layer ran.
        gradients = jax.tree.map(lambda x: jnp.zeros_like(x).at[0].set(4), before)
        return optax.apply_updates(before, tx.update(gradients, tx.init(before), before)[0])

    after = jax.device_get(nnx.to_pure_dict(step()))
    assert (after["kernel"][:, 0, 0].tolist(), after["x_scale"].tolist()) == ([-1, 1], [[4], [1]])


def test_other_optimizers_cannot_corrupt_the_codes(monkeypatch):
    params = jax.jit(held)(PARAMS)
    monkeypatch.setattr("narrowcast.jax._optimizer._in_use", set())
    with pytest.warns(UserWarning, match="with_master_weights"):
        jax.eval_shape(te.grad(lambda p: p["w"].dequantize().sum()), params)
    ours = te.with_master_weights(optax.sgd(0.1))
    for tx in optax.sgd(0.1, 0.9), optax.chain(ours, optax.scale(0.5)):
        with pytest.raises(TypeError, match="with_master_weights"):
            jax.eval_shape(lambda p: stepper(tx)(p, tx.init(p), PARAMS), params)  # noqa: B023
    with pytest.raises(TypeError, match=r"narrowcast\.jax\.grad"):
        jax.eval_shape(lambda p: ours.update(p, ours.init(p), p), params)
    tx = optax.chain(ours, optax.clip(1e6))
    after, _ = jax.jit(lambda p: stepper(tx)(p, tx.init(p), PARAMS))(params)
    assert np.isnan(after["w"].dequantize()).all()


class Mixed(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = x + nn.Embed(3, 16)(jnp.zeros(4, int)) + nn.Conv(16, 2)(x) + nn.Dense(16)(x)
        hooks = {"qkv_dot_general_cls": PRODUCT, "out_dot_general_cls": PRODUCT}
        x = nn.MultiHeadDotProductAttention(2, dtype=jnp.bfloat16, name="stock", **hooks)(x)
        axes = {"variable_axes": {"params": 0}, "metadata_params": {nn.PARTITION_NAME: "layers"}}
        scanned = nn.scan(te.flax.LayerNormMLP, split_rngs={"params": True}, length=3, **axes)
        x, _ = scanned(8, name="blocks")(x, None)
        return te.flax.DenseGeneral(2, axis=(1, 2), name="head")(x)


def test_a_linen_model_has_the_right_kernels_quantized():
    model, shapes = Mixed(), jax.eval_shape(Mixed().init, KEY, X)

    def quantize(variables, **options):
        return te.flax.quantize_params(model, variables, X, recipe=RECIPE, emulate=True, **options)

    variables = jax.eval_shape(functools.partial(quantize, skip="stock/key"), shapes)
    names = "stock/query", "stock/value", "stock/out", "head"
    assert quantized_names(variables["params"]) == {f"{name}/kernel" for name in names} | {
        "blocks/wi_kernel",
        "blocks/wo_kernel",
    }
    box = variables["params"]["blocks"]["wi_kernel"]
    assert isinstance(box, nn.LogicallyPartitioned)
    assert (box.names, box.value.shape) == (("layers", "embed", "act", "mlp"), (3, 16, 1, 8))
    with te.autocast(True, RECIPE, emulate=True):
        gradients = jax.eval_shape(te.grad(lambda v: model.apply(v, X).sum()), variables)
    assert jax.tree.structure(gradients) == jax.tree.structure(shapes)
    with pytest.raises(ValueError, match="'haed' matches no kernel"):
        quantize(shapes, skip="haed")


def test_a_model_with_its_own_training_argument_is_given_it():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x, training):
            x = te.flax.DenseGeneral(4, name="body")(x)
            return te.flax.DenseGeneral(4, name="extra")(x) if training else x

    def names(*inputs, **options):
        def quantize():
            variables = Model().init(KEY, X, True)
            return te.flax.quantize_params(Model(), variables, *inputs, emulate=True, **options)

        return quantized_names(jax.eval_shape(quantize)["params"])

    assert names(jax.ShapeDtypeStruct(X.shape, X.dtype)) == {"body/kernel"}
    assert names(X, training=True) == names(X, True) == {"body/kernel", "extra/kernel"}


def test_flaxs_own_layers_take_stored_kernels():
    model = nn.DenseGeneral((2, 4), axis=(1, 2), dot_general_cls=PRODUCT)
    twin = nnx.LinearGeneral(
        (4, 16),
        (2, 4),
        axis=(1, 2),
        dot_general=te.nnx.make_dot_general_cls(RECIPE, emulate=True)(),
        kernel_init=lambda _, shape, dtype: normal(4, 16, 2, 4).reshape(shape),
        rngs=nnx.Rngs(0),
    )

    def loss(variables):
        return model.apply(variables, X).var()

    @nnx.jit
    def run(twin):
        variables = {"params": {"kernel": twin.kernel[...], "bias": twin.bias[...]}}
        stored = te.flax.quantize_params(model, variables, X)
        assert quantized_names([stored, te.nnx.quantize_params(twin)]) == {
            "0/params/kernel",
            "1/kernel",
        }
        from_nnx = te.nnx.value_and_grad(lambda twin: twin(X).var())(twin)
        return jax.value_and_grad(loss)(variables), te.value_and_grad(loss)(stored), from_nnx

    want, *results = run(twin)
    for got in results:
        assert_same_up_to_summation(got, want)


def test_an_nnx_model_keeps_its_variables_and_its_tied_head():
    def build():
        rngs, keys = nnx.Rngs(0), jax.random.split(KEY, 3)
        model = nnx.Dict(
            embed=nnx.Embed(16, 16, rngs=rngs),
            head=te.nnx.Linear(16, 16, rngs=rngs),
            first=te.nnx.Linear(16, 8, rngs=rngs, kernel_metadata={"note": 1}),
            stack=nnx.vmap(lambda rngs: te.nnx.LayerNormMLP(16, 8, rngs=rngs))(nnx.Rngs(keys)),
        )
        model.head.kernel = model.embed.embedding
        return te.nnx.quantize_params(model, RECIPE, emulate=True)

    model = nnx.eval_shape(build)
    assert quantized_names(model) == {"first/kernel", "stack/wi_kernel", "stack/wo_kernel"}
    assert (type(model.first.kernel), model.first.kernel.note) == (nnx.Param, 1)
    assert jax.eval_shape(lambda q: q[2], model.stack.wi_kernel[...]).shape == (16, 1, 8)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_step_gives_the_same_codes(kind):
    if jax.device_count() < 4:
        pytest.skip("needs four devices")
    mesh = jax.make_mesh((2, 2), ("a", "b"), (kind,) * 2)
    sharding, w = NamedSharding(mesh, jax.P("a", None, "b")), normal(32, 2, 32)
    tx, x = te.with_master_weights(optax.sgd(0.5)), np.eye(32, dtype=np.float32)

    @jax.jit
    def step(q, w):
        g = te.grad(lambda q: (layer(x, q, None, noop_quantizer_set) ** 2).sum() / 2)(q)
        return optax.apply_updates(q, tx.update(g, tx.init(w), q)[0])

    q = te.quantize_kernel(w, STEADY["row"], emulate=True)
    placed = jax.device_put(q, te.leaf_shardings(q, sharding))
    assert {leaf.sharding.spec for leaf in jax.tree.leaves(placed)} == {
        jax.P("b", "a"),
        jax.P("b", None),
    }
    assert_equal(step(placed, jax.device_put(w, sharding)), step(q, w))
