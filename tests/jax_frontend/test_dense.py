"""The layer as a function, under JAX's transformations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import narrowcast as nc
import oracle
from jax_support import assert_equal, assert_same_up_to_summation, layer, quantizers, step
from narrowcast.jax._divide import corrected
from narrowcast.jax.dense import dense
from narrowcast.jax.quantize import noop_quantizer_set
from support import RECIPES, every_recipe, limits, normal

W, BIAS = normal(24, 40) / 5, normal(40) / 10


@every_recipe
def test_any_shape_and_awkward_values(name):
    q, run = quantizers(RECIPES[name]), jax.jit(step(layer))
    for batch in (3, 5), ():
        x, g = normal(*batch, 24), normal(*batch, 40)
        got, want = run(g, x, W, BIAS, q), run(g, x, W, BIAS, noop_quantizer_set)
        assert 0 < oracle.error(got[0], want[0]) < limits(name)[0]
        assert all(oracle.error(got[i], want[i]) < limits(name)[1] for i in (1, 2, 3))
    y, dx, dw, db, _ = run(normal(0, 40), normal(0, 24), W, BIAS, q)
    assert_equal([y, dx, dw, db], [normal(0, 40), normal(0, 24), 0 * W, 0 * BIAS])

    x, g = normal(3, 5, 24), normal(3, 5, 40)
    y, dx, dw, *_ = run(0 * g, 0 * x, W, 0 * BIAS, q)
    assert not any(t.any() for t in (y, dx, dw))
    x[1, 2, 5], g[0, 4, 7] = np.inf, np.nan
    y, dx, dw, _, state = run(g, x, W, BIAS, q)
    assert all(np.isnan(t).all() for t in (y[1, 2], dx[0, 4], dw[:, 7], dw[5]))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state))


@pytest.mark.backend
@pytest.mark.parametrize("name", ["delayed", "block"])
def test_transformations_agree(name):
    q, x, g = quantizers(name), normal(20, 32), normal(20, 32, seed=1)
    w, bias = normal(2, 32, 32) / 6, normal(32)
    operands = g, x, w[0], bias, q
    want = jax.jit(step(layer))(*operands)
    assert_same_up_to_summation(step(layer)(*operands), want)
    assert_same_up_to_summation(step(jax.jit(layer))(*operands), want)
    assert_equal(jax.jit(step(jax.checkpoint(layer)))(*operands), want)

    both = jax.jit(jax.vmap(step(layer), (0, 0, None, None, None)))
    mapped = both(np.stack([-g, g]), np.stack([-x, x]), *operands[2:])
    assert_same_up_to_summation(jax.tree.map(lambda t: t[1], mapped), want)

    def scanned(x, w, q):
        return jax.lax.scan(lambda x, w: (layer(x, w, None, q), None), x, w)[0]

    def unrolled(x, w, q):
        return functools.reduce(lambda x, w: layer(x, w, None, q), w, x)

    assert_equal(jax.jit(step(scanned))(g, x, w, q), jax.jit(step(unrolled))(g, x, w, q))


def test_a_jitted_gradient_maps_over_a_numpy_array_that_it_closes_over():
    x, w, q = normal(2, 8, 16), normal(16, 16), quantizers("current")

    def gradient(x):
        return jax.jit(jax.grad(lambda w: jax.vmap(lambda x: layer(x, w, None, q))(x).sum()))(w)

    assert_equal(gradient(np.asarray(x)), gradient(jnp.asarray(x)))


def test_contracting_dims_and_mixed_dtypes():
    x, w, q = jnp.asarray(normal(4, 6, 8), jnp.bfloat16), normal(5, 8, 4, 3), quantizers("current")
    y, dx, dw = step(lambda x, w: dense(x, w, None, ((0, 2), (2, 1)), quantizer_set=q))(
        jnp.ones((6, 5, 3), x.dtype), x, w
    )
    assert (y.dtype, dx.dtype, dw.dtype, dx.shape, dw.shape) == (
        x.dtype,
        x.dtype,
        w.dtype,
        x.shape,
        w.shape,
    )
    assert 0 < oracle.error(y, np.tensordot(x.astype(np.float32), w, ((0, 2), (2, 1)))) < 0.06


@pytest.mark.backend
@pytest.mark.parametrize("name", ["current", "nvfp4"])
def test_only_the_needed_codes_are_held(name):
    x, w, q = normal(256, 128), normal(128, 128), quantizers(name)

    def held(function, *operands):
        return jax.tree.leaves(jax.eval_shape(lambda *xs: jax.vjp(function, *xs)[1], *operands))

    for leaves, needed in (
        (held(lambda x, w: layer(x, w, None, q), x, w), x.size + w.size),
        (held(lambda x: layer(x, w, None, q), x), w.size),
    ):
        size = sum(leaf.size * leaf.dtype.itemsize for leaf in leaves)
        assert needed / 2 < size < needed * (0.6 if name == "nvfp4" else 1.01)
        # Where XLA may split them they are bytes, since it would widen FP8 for a collective.
        assert name == "nvfp4" or max(leaves, key=np.size).dtype.itemsize == 1


def test_stochastic_rounding_follows_its_key_or_else_the_data():
    q = quantizers(RECIPES["nvfp4"])

    @jax.jit
    def dx(x, key):
        return step(lambda x: dense(x, W, quantizer_set=q, sr_rng=key))(normal(16, 40), x)[1]

    x, keys = normal(16, 24), jax.random.split(jax.random.key(0))
    assert_equal(dx(x, keys[0]), dx(2 * x, keys[0]))
    assert not np.array_equal(dx(x, keys[0]), dx(x, keys[1]))
    assert not np.array_equal(dx(x, None), dx(normal(16, 24, seed=1), None))


@pytest.mark.backend
def test_a_quantized_value_is_a_pytree_and_sees_rounded_inputs():
    cast, x = nc.Cast("e4m3", (1, 128)), jnp.asarray(normal(9, 130))
    q = jax.jit(lambda x: nc.quantize((x * 1.1).astype(jnp.bfloat16), cast))(x)
    want = nc.quantize((x * 1.1).astype(jnp.bfloat16), cast)
    assert_equal([q.codes(), q.scales()], [want.codes(), want.scales()])


@pytest.mark.parametrize("ulps", [-2, -1, 0, 1, 2])
def test_an_approximate_division_is_corrected(ulps):
    rng = np.random.default_rng(0)
    a, b = (np.exp2(rng.uniform(-50, 50, 20000)).astype(np.float32) for _ in range(2))
    b[:3000] = (a[:3000].view(np.int32) + rng.integers(-3, 4, 3000, np.int32)).view(np.float32)
    estimate = ((a / b).view(np.int32) + ulps).view(np.float32)
    np.testing.assert_array_equal(jax.jit(corrected)(a, b, estimate), a / b)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dense(normal(3, 25), W), r"\(3, 25\) .* \(24, 40\)"),
        (lambda: dense(normal(3, 24), W, normal(4)), r"\(40,\); got \(4,\)"),
        (lambda: dense(np.ones((3, 24), np.int32), W), "x has dtype int32"),
        (lambda: dense(normal(24), W), r"axes \(1,\)"),
        (lambda: dense(normal(3, 24), W, quantizer_set=RECIPES["row"]), "create_set"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_second_derivative_is_refused():
    def slope(w):
        return jax.grad(lambda x: layer(x, w, None, quantizers("current")).sum())(
            normal(3, 24)
        ).sum()

    with pytest.raises(NotImplementedError, match="second derivative"):
        jax.eval_shape(jax.grad(slope), W)


def test_strict_promotion_settings():
    with jax.numpy_rank_promotion("raise"):
        for name in "delayed", "nvfp4":
            operands = normal(3, 40), normal(3, 24), W, BIAS, quantizers(RECIPES[name])
            assert jax.eval_shape(step(layer), *operands)[0].shape == (3, 40)
