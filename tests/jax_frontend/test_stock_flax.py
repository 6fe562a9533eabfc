"""Quantized products inside Flax's own layers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from flax.training.train_state import TrainState

import narrowcast.jax as te
import oracle
from jax_support import amaxes, assert_equal, step
from narrowcast.recipe import DelayedScaling
from support import RECIPES, limits, normal

KEY, STATE = jax.random.key(0), "_overwrite_with_gradient"
DELAYED = DelayedScaling(amax_history_len=4)


def dot_general(recipe):
    return te.flax.make_dot_general_cls(RECIPES.get(recipe, recipe), emulate=True)


def einsum(recipe):
    return te.flax.make_einsum_cls(RECIPES.get(recipe, recipe), emulate=True)


def assert_close(got, want, name):
    for i, (a, b) in enumerate(zip(*map(jax.tree.leaves, (got, want)), strict=True)):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        assert 0 < oracle.error(a, b) < limits(name)[i > 0]


def test_any_contraction_and_batch_axes():
    lhs, rhs, g = normal(5, 2, 7, 6), normal(6, 9, 5, 2), normal(2, 7, 9)
    numbers, module = (((3, 0), (0, 2)), ((1,), (3,))), dot_general("mxfp8")()

    def ours(a, b):
        return module.init_with_output(KEY, a, b, numbers)[0]

    want = jax.jit(step(lambda a, b: jax.lax.dot_general(a, b, numbers)))(g, lhs, rhs)
    assert_close(jax.jit(step(ours))(g, lhs, rhs), want, "mxfp8")


@pytest.mark.parametrize(
    ("equation", "lhs", "rhs"),
    [
        ("...qhd,...khd->...hqk", (2, 3, 2, 4), (2, 5, 2, 4)),
        ("ab,cb", (3, 4), (5, 4)),
        ("a b, b c -> c a", (3, 4), (4, 5)),
        ("...ab,...bc->...ac", (2, 1, 3, 4), (3, 4, 5)),
        ("aabx,byc->ac", (3, 3, 4, 2), (4, 1, 5)),
        ("ab,ab->", (3, 4), (3, 1)),
        ("a,b->ba", (3,), (4,)),
        ("eab,ebc->eac", (0, 3, 4), (0, 4, 5)),
    ],
)
def test_einsum_is_exact_on_values_that_fp8_holds(equation, lhs, rhs):
    operands = [np.sign(normal(*shape)) for shape in (lhs, rhs)]
    got = jax.jit(lambda *xs: einsum(DELAYED)().init_with_output(KEY, equation, *xs)[0])(*operands)
    np.testing.assert_array_equal(got, np.einsum(equation, *operands), strict=True)


def test_einsum_takes_the_second_operand_as_the_weight_and_a_batch_as_one_use():
    module, x, w = einsum(DELAYED)(), normal(2, 3, 4), 5 * normal(2, 4, 6)

    @jax.jit
    def state():
        variables = module.init(KEY, "eab,ebc->eca", x, w)
        gradient = jax.grad(lambda v, x: module.apply(v, "eab,ebc->eca", x, w).sum(), (0, 1))
        return gradient(variables, x)[0][STATE]

    seen = [amaxes(state()[f"{tensor}_amax_history"]) for tensor in ("x", "kernel", "grad")]
    assert seen == [[np.abs(x).max()], [np.abs(w).max()], [1]]
    assert state()["uses"] == 1


def test_a_batch_stays_split_on_an_explicit_mesh():
    apply = functools.partial(einsum("current")().apply, {}, "eab,ebc->ace")
    with jax.set_mesh(jax.make_mesh((2,), ("experts",))):
        x = jax.device_put(normal(2, 3, 4), jax.P("experts"))
        y = jax.eval_shape(apply, x, normal(2, 4, 5))
    assert y.sharding.spec == jax.P(None, None, "experts")


def test_result_dtypes():
    call = functools.partial(dot_general("current")().apply, {})
    x, numbers = jnp.ones((4, 4), jnp.bfloat16), (((1,), (0,)), ((), ()))
    for rhs, preferred, want in (
        ("bfloat16", None, "bfloat16"),
        ("float32", None, "float32"),
        ("float32", "bfloat16", "bfloat16"),
    ):
        f = functools.partial(call, x, x.astype(rhs), numbers, None, preferred)
        assert jax.eval_shape(f).dtype == want
    row = np.ones((1, 257), jnp.bfloat16)  # The sum is no bfloat16.
    assert abs(jax.jit(lambda: call(row, row.T, numbers, None, jnp.float32))() - 257) < 0.01


class Stock(nn.Module):
    dot: type | None = None
    einsum: type | None = None

    @nn.compact
    def __call__(self, x):
        x += nn.MultiHeadDotProductAttention(
            num_heads=2,
            qkv_dot_general_cls=self.dot,
            out_dot_general_cls=self.dot,
            qk_attn_weights_einsum_cls=self.einsum,
            attn_weights_value_einsum_cls=self.einsum,
        )(x)
        return nn.DenseGeneral((2, 4), batch_dims=(0,), dot_general_cls=self.dot)(x)


def test_attention_and_dense_general_keep_their_parameters():
    x, g, ours = normal(2, 8, 16), normal(2, 8, 2, 4), Stock(dot_general("row"), einsum("row"))
    assert ours == Stock(dot_general("row"), einsum("row"))
    shapes = jax.eval_shape(Stock().init, KEY, x)
    assert jax.eval_shape(ours.init, KEY, x) == shapes
    variables = jax.tree.map(lambda leaf: normal(*leaf.shape) / 6, shapes)
    got, want = (
        jax.jit(step(functools.partial(model.apply, variables)))(g, x) for model in (ours, Stock())
    )
    assert_close(got, want, "row")


def called_twice(layer, x):
    return layer(x) + layer(8 * x)


def scanned(layer, x):
    body = nn.scan(
        lambda layer, total, x: (total + layer(x), None),
        variable_broadcast=True,
        split_rngs={"params": False},
    )
    return body(layer, jnp.zeros((4, 3)), jnp.stack([x, 8 * x, 2 * x]))[0]


def checkpointed(layer, x):
    call = nn.remat(lambda layer, x: layer(x))
    return call(layer, x) + call(layer, 8 * x)


@pytest.mark.parametrize("use", [called_twice, scanned, checkpointed])
def test_a_stock_train_state_keeps_the_state_of_a_layer_used_many_times(use):
    layer, x = nn.Dense(3, dot_general_cls=dot_general(DELAYED)), np.ones((4, 16), np.float32)
    variables = jax.jit(layer.init)(KEY, x)
    state = TrainState.create(apply_fn=nn.apply(use, layer), params=variables, tx=optax.sgd(0.1))

    @jax.jit
    def train(state):
        mark = te.shared if use is checkpointed else lambda variables: variables
        gradients = jax.grad(lambda v: state.apply_fn(mark(v), x).sum())(state.params)
        return state.apply_gradients(grads=gradients)

    after = train(train(state)).params
    scaling = after[STATE]["DotGeneral_0"]
    assert (amaxes(scaling["x_amax_history"]), scaling["x_scale"]) == ([8, 8], 448 / 8)
    assert (after["params"]["kernel"] < variables["params"]["kernel"]).all()


def test_state_survives_a_loss_scalers_division_and_a_step_without_the_layer():
    layer, x = nn.Dense(3, dot_general_cls=dot_general(DELAYED)), np.full((4, 16), 2, np.float32)
    gradient = jax.jit(jax.grad(lambda v, scale: scale * layer.apply(v, x).sum()))
    variables = jax.jit(layer.init)(KEY, x)
    for _ in range(3):
        unscaled = jax.tree.map(lambda g: np.asarray(g) / 1024, gradient(variables, 1024.0))
        variables = te.update_collections({STATE: unscaled[STATE]}, variables)
    idle = jax.tree.map(np.zeros_like, {STATE: variables[STATE]})
    scaling = gradient(te.update_collections(idle, variables), 1024.0)[STATE]["DotGeneral_0"]
    assert (amaxes(scaling["x_amax_history"]), scaling["x_scale"]) == ([2] * 4, 448 / 2)


def test_stochastic_rounding_follows_the_stream_and_differs_across_a_batch():
    x, w, g = (jnp.stack([normal(*shape)] * 2) for shape in ((16, 16), (16, 8), (16, 8)))

    @jax.jit
    def dx(key):
        apply = functools.partial(einsum("nvfp4")().apply, {}, rngs={"sr_rng": key})
        return step(lambda x: apply("eab,ebc->eac", x, w))(g, x)[1]

    assert_equal(dx(KEY), dx(KEY))
    assert not np.array_equal(dx(KEY), dx(jax.random.key(1)))
    assert not np.array_equal(*dx(KEY))


class StockNNX(nnx.Module):
    def __init__(self, dot, einsum):
        rngs, init = nnx.Rngs(0), lambda key, shape, dtype: jnp.asarray(normal(*shape) / 6)
        common = {"kernel_init": init, "rngs": rngs}
        self.attention = nnx.MultiHeadAttention(
            2, 16, decode=False, qkv_dot_general=dot(), out_dot_general=dot(), **common
        )
        self.linear = nnx.Linear(16, 16, dot_general=dot(), **common)
        self.einsum = nnx.Einsum("bsh,hnd->bnsd", (16, 2, 4), einsum_op=einsum(), **common)

    def __call__(self, x):
        return self.einsum(self.linear(x + self.attention(x)))


def test_nnx_layers_hold_the_state():
    makers = te.nnx.make_dot_general_cls, te.nnx.make_einsum_cls
    model, x = StockNNX(*(make(DELAYED, emulate=True) for make in makers)), normal(2, 8, 16)

    graph, state = nnx.split(model)

    @jax.jit
    def train(state):
        model = nnx.merge(graph, state)
        wanted = nnx.DiffState(0, (nnx.Param, te.nnx.Scaling))
        run = nnx.grad(lambda m: ((y := m(x)).sum(), y), argnums=wanted, has_aux=True)
        gradients, y = run(model)
        nnx.update(model, nnx.filter_state(gradients, te.nnx.Scaling))
        return y, nnx.state(model)

    for _ in range(2):
        y, state = train(state)
    nnx.update(model, state)
    stock = jax.jit(lambda m: m(x))(StockNNX(lambda: jax.lax.dot_general, lambda: jnp.einsum))
    assert 0 < oracle.error(y, stock) < 0.1
    assert amaxes(model.attention.key.dot_general.x_amax_history[...]) == [np.abs(x).max()] * 2
    assert amaxes(model.einsum.einsum_op.grad_amax_history[...]) == [1, 1]


def test_nnx_has_state_and_a_stream_only_where_asked():
    cls = te.nnx.make_dot_general_cls(RECIPES["nvfp4"], emulate=True)
    assert not nnx.state(cls(rngs=nnx.Rngs(0)))
    product, x = cls(rngs=nnx.Rngs(sr_rng=0)), normal(16, 16)
    nnx.jit(lambda product: product(x, x, (((1,), (0,)), ((), ()))).shape)(product)
    assert [count[...] for _, count in nnx.to_flat_state(nnx.state(product, nnx.RngCount))] == [1]


def test_errors():
    x, apply = np.ones((2, 3), np.float32), einsum("current")().apply
    with pytest.raises(TypeError, match="got 'fp8'"):
        te.flax.make_dot_general_cls("fp8")
    with pytest.raises(ValueError, match="two operands; got 3"):
        apply({}, "ab,cb,cd", x, x, x)
    with pytest.raises(ValueError, match="'b'"):
        apply({}, "ab,bc", x, x)
    with pytest.raises(TypeError, match="batch dimensions"):
        dot_general("current")().apply({}, x, x, (((), ()), ((0,), (1,))))
    with pytest.raises(ValueError, match=f"needs the collection '{STATE}'"):
        einsum(DELAYED)().apply({}, "ab,cb", x, x)
