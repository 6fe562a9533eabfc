"""What the JAX tests share."""

import jax
import numpy as np

import narrowcast.jax as te
from narrowcast.jax.dense import dense
from narrowcast.jax.quantize import QuantizerFactory
from support import STEADY


def quantizers(recipe):
    return QuantizerFactory.create_set(fp8_recipe=STEADY.get(recipe, recipe), emulate=True)


def quantized(recipe):
    return te.autocast(True, STEADY.get(recipe, recipe), emulate=True)


def layer(x, w, bias, q):
    return dense(x, w, bias, ((-1,), (0,)), quantizer_set=q)


def step(function):
    """Takes the output's gradient, then the operands; gives the output, then their gradients."""

    def run(g, *operands):
        y, pullback = jax.vjp(function, *operands)
        return y, *pullback(g)

    return run


def assert_equal(got, want):
    jax.tree.map(np.testing.assert_array_equal, jax.tree.leaves(got), jax.tree.leaves(want))


def assert_same_up_to_summation(got, want):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-5 * np.abs(b).max())


def amaxes(history):
    return [float(amax) for amax in np.asarray(history) if amax]
