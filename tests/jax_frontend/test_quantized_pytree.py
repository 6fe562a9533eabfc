"""Quantized tensors as pytrees, and as the operands of layers."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization

import narrowcast as nc
import narrowcast.jax as te
import oracle
from jax_support import assert_equal, assert_same_up_to_summation, layer, quantizers
from narrowcast.jax.dense import dense
from narrowcast.jax.layernorm_mlp import layernorm_mlp
from narrowcast.jax.quantize import noop_quantizer_set
from support import STEADY, every_recipe, normal, plan_here

pytestmark = pytest.mark.filterwarnings("ignore:only an optimizer")

X, W, G = normal(5, 40), normal(40, 24) / 6, normal(5, 24)
MX = nc.Cast("e4m3", (1, 32), "mx_round_up")


def stored(kernel, name, **options):
    return te.quantize_kernel(kernel, STEADY[name], emulate=True, **options)


def test_it_passes_through_transforms_and_serializers():
    stack = normal(3, 40, 24) * np.float32([1, 100, 0.01])[:, None, None]
    q = jax.jit(jax.vmap(lambda w: nc.quantize(w, MX)))(stack)
    assert isinstance(q, nc.Quantized)
    assert (q.shape, q.dtype, q[1].shape, q.cast) == ((3, 40, 24), jnp.float32, (40, 24), MX)
    assert jax.eval_shape(lambda q: q, q).shape == q.shape
    values = q.dequantize()
    assert max(map(oracle.error, np.asarray(values), stack)) < 0.04
    assert_equal(jax.lax.scan(lambda _, one: (None, one.dequantize()), None, q)[1], values)
    for copy in (
        pickle.loads(pickle.dumps(q)),
        serialization.from_bytes(q, serialization.to_bytes(q)),
        jax.device_put(jax.device_get(q), jax.devices()[-1]),
    ):
        assert jax.tree.structure(copy) == jax.tree.structure(q)
        assert_equal(copy, q)


def test_misuse_is_refused():
    q = nc.quantize(jnp.asarray(W), nc.Cast("e4m3"))
    with pytest.raises(ValueError, match=r"narrowcast\.jax\.grad"):
        jax.grad(lambda q: dense(X, q).sum())(q)
    with pytest.raises(ValueError, match=r"narrowcast\.jax\.grad"):
        jax.grad(lambda q: q.dequantize().sum())(q)
    with pytest.raises(ValueError, match="leaves cannot be cast"):
        dense(X, jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), q))
    for use in (lambda: X @ q), (lambda: jnp.asarray(q)), (lambda: 2 * q), (lambda: q[0]):
        with pytest.raises(TypeError, match=r"dequantize\(\)"):
            use()
    with pytest.raises(TypeError, match=r"dequantize\(\)"):
        np.asarray(q)


def test_a_kernel_cannot_silently_get_no_gradient():
    def loss(kernel):
        return dense(X, kernel).sum()

    q = jax.eval_shape(lambda: stored(W, "mxfp4"))
    with pytest.warns(UserWarning, match=r"is empty.*narrowcast\.jax\.grad"):
        jax.eval_shape(jax.grad(loss, allow_int=True), q)
    with pytest.raises(ValueError, match="quantize it outside"):
        jax.eval_shape(te.grad(lambda w: loss(stored(w, "mxfp4"))), W)
    jax.eval_shape(jax.grad(lambda w: loss(stored(jax.lax.stop_gradient(w), "mxfp4"))), W)


@every_recipe
def test_a_forward_copy_is_small(name):
    kernel = jax.ShapeDtypeStruct((512, 2, 256), jnp.bfloat16)
    q = jax.eval_shape(lambda w: stored(w, name), kernel)
    size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(q))
    assert size / (2 * kernel.size) <= (0.3 if "fp4" in name else 0.55)


@pytest.mark.parametrize(
    "name", [pytest.param("current", marks=pytest.mark.backend), "mxfp8", "nvfp4"]
)
def test_stored_kernels_give_the_results_of_plain_ones(name):
    def loss(kernels, x, gain):
        sets, options = (quantizers(name),) * 2, {"activation_type": ("silu", "linear")}
        y = layernorm_mlp(x, gain, None, kernels, None, "rmsnorm", quantizer_sets=sets, **options)
        return (y * y).sum()

    def both(kernels, *rest):
        held = [stored(w, name, training=True) for w in kernels]
        return (
            te.value_and_grad(loss, (0, 1, 2))(held, *rest),
            jax.value_and_grad(loss, (0, 1, 2))(kernels, *rest),
        )

    assert_same_up_to_summation(*jax.jit(both)([normal(40, 2, 24) / 6, W.T], X, normal(40)))


@pytest.mark.parametrize(
    ("cast", "shape", "name"),
    [
        (MX.transposed(), (40, 24), "mxfp8"),
        (MX, (40, 24), "mxfp8"),
        (nc.Cast("e4m3", (16, 16)), (40, 24), "current"),
        (nc.Cast("e2m1", (1, 16), "nvfp4"), (40, 2, 12), "current"),
        (nc.Cast("e4m3"), (40, 2, 12), None),
    ],
)
def test_codes_are_used_as_they_are_whichever_way_their_blocks_lie(cast, shape, name):
    def run(x, w):
        x, w = nc.quantize(x, nc.Cast("e5m2", (1, 0))), nc.quantize(w, cast)
        sets = quantizers(name) if name else noop_quantizer_set

        def loss(x, w):
            y = layer(x, w, None, sets).reshape(G.shape)
            return (y * G).sum(), y

        return te.grad(loss, (0, 1), has_aux=True)(x, w), x.dequantize(), w.dequantize()

    ((dx, dw), y), x, w = jax.device_get(jax.jit(run)(X, W.reshape(shape)))
    w = w.reshape(W.shape)
    assert oracle.error(y, x @ w) < 1e-6
    assert oracle.error(dx, G @ w.T) < (0.1 if name else 1e-6)
    assert oracle.error(dw, (x.T @ G).reshape(shape)) < (0.1 if name else 1e-6)


def test_a_scan_reads_no_plain_copy_of_its_kernels():
    def loss(kernels, x):
        step = jax.checkpoint(lambda x, w: (layer(x, w, None, quantizers("current")), None))
        return jax.lax.scan(step, x, kernels)[0].sum()

    shape = jax.ShapeDtypeStruct((3, 48, 48), jnp.bfloat16)
    kernels = jax.eval_shape(lambda w: stored(w, "current", stacked_axes=1), shape)
    assert kernels.cast == plan_here(STEADY["current"]).fprop.rhs
    forward = jax.jit(lambda *a: te.value_and_grad(loss)(*a)[0]).lower(kernels, normal(5, 48))
    assert "48x48xbf16" not in forward.as_text()
    assert jax.eval_shape(te.grad(loss), kernels, normal(5, 48)) == shape
