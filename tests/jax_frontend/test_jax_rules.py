"""Rules by layer name."""

import jax
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import narrowcast.jax as te
from jax_support import assert_equal, layer, quantized, quantizers, step
from narrowcast.jax.quantize import QuantizerFactory
from narrowcast.recipe import Rule, Rules
from support import STEADY, normal

CURRENT, DELAYED = STEADY["current"], STEADY["delayed"]


def test_a_rule_changes_its_product_and_no_other():
    x, w, g = normal(8, 16), normal(16, 32), normal(8, 32)
    rules = Rules(CURRENT, [Rule("a", None, "fprop")])
    named = QuantizerFactory.create_set(fp8_recipe=rules, name="a", emulate=True)
    (y, *found), (_, *want) = (
        jax.jit(step(lambda x, w, q=q: layer(x, w, None, q)))(g, x, w)
        for q in (named, quantizers(CURRENT))
    )
    np.testing.assert_allclose(y, x @ w, rtol=1e-5, atol=1e-5)
    assert_equal(found, want)
    with pytest.raises(ValueError, match="give create_set a name"):
        quantizers(rules)
    with pytest.raises(ValueError, match="one recipe at a time"):
        te.quantize_kernel(w, rules, emulate=True)


def test_linen_layers_go_by_their_paths():
    rules = Rules(CURRENT, [Rule("mlp.fc2", DELAYED), Rule("stock", DELAYED)])

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = te.flax.LayerNormMLP(16, name="mlp")(x)[0]
            product = te.flax.make_dot_general_cls(rules, emulate=True)
            x = nn.Dense(8, dot_general_cls=product, name="stock")(x)
            return nn.Dense(8, dot_general_cls=product, name="other")(x)

    with quantized(rules):
        variables = jax.eval_shape(Model().init, jax.random.key(0), normal(4, 16))
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(variables)]
    found = [path for path in paths if "'x" in path and "history" in path]
    assert len(found) == 2
    assert any("'mlp'" in path and "x_1" in path for path in found)
    assert any("'stock'" in path for path in found)


def test_nnx_layers_go_by_their_paths_once_named():
    model = nnx.Sequential(*(te.nnx.Linear(16, 16, rngs=nnx.Rngs(0)) for _ in range(2)))
    x, rules = normal(4, 16), Rules(CURRENT, [Rule("layers.1", None)])
    with quantized(rules):
        with pytest.raises(ValueError, match="name_layers"):
            model(x)
        text = str(jax.make_jaxpr(te.nnx.name_layers(model).layers[1])(x))
        assert "f8_e4m3" not in text
        assert "f8_e4m3" in str(jax.make_jaxpr(model.layers[0])(x))
