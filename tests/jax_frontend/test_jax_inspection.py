"""The inspector, the advisor and named scopes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax.sharding import AxisType, NamedSharding

import narrowcast.jax as te
from inspection_support import assert_is_that_of, by_label, with_outliers
from jax_support import assert_equal, layer, quantized, step
from narrowcast.jax.dense import grouped_dense
from narrowcast.jax.quantize import QuantizerFactory
from narrowcast.recipe import Rule, Rules
from support import STEADY, normal

CURRENT = STEADY["current"]


def product(name, x, w):
    return layer(x, w, None, QuantizerFactory.create_set(name=name))


@jax.jit
def one(g, x, w):
    return step(functools.partial(product, "one"))(g, x, w)


def test_figures_are_those_of_numpy_and_no_bit_changes():
    g, x, w = operands = normal(8, 32), with_outliers(normal(8, 16)), normal(16, 32)
    inspector = te.Inspector(every=2)
    with quantized(CURRENT):
        want, text = one(*operands), one.lower(*operands).as_text(debug_info=True)
        assert "callback" not in text
        assert "transpose(jvp(one))" in text
        for _ in range(2):
            with inspector:
                assert_equal(one(*operands), want)
        with inspector:
            one(g, x * 1e30, w * 1e30)
    first, second = inspector.reports
    rows = by_label(first)
    assert (first.step, second.step, len(rows)) == (0, 2, 9)
    for label, values in (
        (("wgrad", "input"), x),
        (("fprop", "weight"), w),
        (("dgrad", "grad_output"), g),
    ):
        assert_is_that_of(rows["one", *label], values)
    assert inspector.fault == (2, "one", "fprop", "output", True)


def test_on_a_mesh_it_gives_the_figures_of_the_whole():
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,), devices=jax.devices()[:2])
    x, w = normal(4, 2, 24), normal(24, 8)
    rows = jax.device_put(x, NamedSharding(mesh, jax.P("data")))
    whole = functools.partial(product, "a")
    by_shards = jax.shard_map(whole, in_specs=(jax.P("data"), jax.P()), out_specs=jax.P("data"))
    for function in whole, by_shards:
        with jax.set_mesh(mesh), quantized(CURRENT), te.Inspector() as inspector:
            jax.jit(function)(rows, w)
        assert_is_that_of(by_label(inspector.report)["a", "fprop", "input"], x)


def test_the_advisor_rules_out_a_layer_with_outliers():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = te.flax.DenseGeneral(16, name="clean")(x).at[:, 3].set(1e6)
            return te.flax.DenseGeneral(16, name="hurt")(x)

    kernels = {
        "clean": normal(16, 16),
        "hurt": normal(16, 16, seed=1) * (np.arange(16) != 3)[:, None],
    }
    params = {"params": {name: {"kernel": w, "bias": w[0]} for name, w in kernels.items()}}
    x, run = normal(32, 16), jax.jit(Model().apply)
    with te.Advisor([CURRENT], emulate=True) as advisor:
        exact = jax.jit(step(run))(normal(32, 16, seed=1), params, x)[0]
    rules = advisor.rules(0.1)
    assert rules == Rules(CURRENT, [Rule("hurt", None, ["fprop", "wgrad"])])
    with quantized(rules):
        assert jnp.linalg.norm(run(params, x) - exact) < 0.06 * jnp.linalg.norm(exact)


def test_grouped_layers():
    x, w = normal(8, 16), normal(2, 16, 16)

    def experts(x):
        quantizers = QuantizerFactory.create_set(n_groups=2, name="experts")
        return grouped_dense(x, w, jnp.array([6, 0]), quantizer_set=quantizers)

    with quantized(CURRENT), te.Inspector() as inspector:
        jax.jit(step(experts))(x, x)
    rows = by_label(inspector.report)
    assert_is_that_of(rows["experts", "fprop", "input"], x[:6])
    assert_is_that_of(rows["experts", "dgrad", "grad_output"], x[:6])


def test_it_is_entered_outside_jit():
    with pytest.raises(RuntimeError, match="not inside it"):
        jax.jit(lambda: te.Inspector().__enter__() and None)()
