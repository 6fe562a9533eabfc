"""The recipes' `fp8_dpa` and `fp8_mha`, in JAX."""

import jax
import numpy as np
import pytest
from flax import nnx

import jax_context_support
import jax_cudnn_model
import narrowcast.jax as te
from attention_oracle import expected
from fp8_attention_oracle import CAUSAL, DPA, LIMITS, MHA
from jax_attention_support import run
from narrowcast.jax.attention import _attend, dot_product_attention, last_choice
from narrowcast.recipe import Rule, Rules
from narrowcast_backends.dispatch import FallbackWarning
from oracle import error
from support import normal

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs virtual devices")


def assert_near(case, out, _, grads):
    want, _, want_grads = expected(case)
    assert last_choice().kernel == "fp8"
    assert 0.01 < error(out, want) < LIMITS[0]
    assert max(map(error, grads[:3], want_grads)) < LIMITS[1]


def test_a_window_is_near_the_textbooks():
    case = CAUSAL._replace(window=(4, 0), sizes=(12, 20))
    with te.autocast(True, DPA):
        assert_near(case, *run(case))


def test_on_a_mesh_with_cudnns_backward_pass_nothing_is_sent(monkeypatch):
    jax_cudnn_model.install(monkeypatch.setattr)
    with te.autocast(True, MHA, emulate=True):
        results, step = jax_context_support.run(CAUSAL, "explicit", dtype=np.float16, d=2, t=2)
    _attend.clear_cache()
    assert_near(CAUSAL, *results)
    assert not jax_context_support.sent(step)


@pytest.mark.parametrize(("recipe", "wide"), [(DPA, 1), (MHA, 0)])
def test_under_vmap_it_saves_no_operand_in_high_precision(recipe, wide):
    x = jax.ShapeDtypeStruct((3, 2, 16, 4, 16), "bfloat16")
    with te.autocast(True, recipe):
        saved = jax.eval_shape(
            lambda *xs: jax.vjp(jax.vmap(dot_product_attention), *xs)[1], x, x, x
        )
    sizes = [a.dtype.itemsize for a in jax.tree.leaves(saved) if a.size == x.size]
    assert sorted(sizes) == [1] * (4 - wide) + [2] * wide


def test_what_it_does_not_take_warns():
    x = normal(1, 4, 2, 8)
    with te.autocast(True, DPA), pytest.warns(FallbackWarning, match="despite fp8_dpa.*cached"):
        jax.eval_shape(lambda: dot_product_attention(x, x, x, query_offset=0))


def test_rules_reach_attention_by_name():
    x, kernels = normal(1, 4, 2, 8), []
    model = nnx.List([te.nnx.DotProductAttention(8, 2) for _ in range(2)])
    with te.autocast(True, Rules(DPA, [Rule("0", None)])):
        for layer in te.nnx.name_layers(model):
            jax.eval_shape(lambda layer=layer: layer(x, x, x))
            kernels.append(last_choice().kernel)
    assert kernels == ["chunked", "fp8"]
