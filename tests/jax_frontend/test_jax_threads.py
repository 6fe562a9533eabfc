"""Threads under different recipes get the bits that each would get alone."""

import threading
from concurrent.futures import ThreadPoolExecutor

import jax
from flax import linen as nn

from jax_support import assert_equal, quantized
from narrowcast.jax.flax import DenseGeneral
from support import normal

NAMES = "delayed", "current"


def test_traces_and_steps_that_interleave():
    layer, x = DenseGeneral(16, use_bias=False), normal(7, 16)
    with quantized("delayed"):
        variables = nn.unbox(jax.jit(layer.init)(jax.random.key(0), x))

    def trainer(meet):
        """All threads share one jitted function. They meet as forward and backward are traced."""

        @jax.custom_vjp
        def between(y):
            return y

        between.defvjp(lambda y: (meet(), (y, None))[1], lambda _, g: (meet(), (g,))[1])

        def loss(variables, x):
            return (layer.apply(variables, between(layer.apply(variables, x))) ** 2).sum()

        gradient = jax.jit(jax.value_and_grad(loss))

        def train(name):
            found, now = [], variables if name == "delayed" else {"params": variables["params"]}
            for size in 1, 3, 2:
                with quantized(name):
                    meet()
                    found.append(gradient(now, x * size))
                    meet()
                now = found[-1][1] | {"params": now["params"]}
            return found

        return train

    with ThreadPoolExecutor(len(NAMES)) as pool:
        together = list(pool.map(trainer(threading.Barrier(len(NAMES), timeout=60).wait), NAMES))
    assert_equal(together, list(map(trainer(lambda: None), NAMES)))
    assert together[0][0][0] != together[1][0][0]
