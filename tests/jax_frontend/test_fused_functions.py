"""layernorm, layernorm_dense, layernorm_mlp and activation."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_support import amaxes, assert_equal, assert_same_up_to_summation, quantizers, step
from narrowcast.jax import SAVED_NAMES
from narrowcast.jax.activation import activation
from narrowcast.jax.layernorm import layernorm
from narrowcast.jax.layernorm_dense import layernorm_dense
from narrowcast.jax.layernorm_mlp import layernorm_mlp
from narrowcast.jax.quantize import noop_quantizer_set
from support import limits, normal

SWIGLU = "silu", "linear"
OFF = noop_quantizer_set, noop_quantizer_set


def operands(rows=(4, 8)):
    """The output's gradient, x, gain and shift, the kernels and the biases."""
    kernels = normal(24, 2, 40) * 24**-0.5, normal(40, 24) * 40**-0.5
    vectors = [0.2 * normal(24, seed=seed) for seed in range(3)]
    x, g = normal(*rows, 24), normal(*rows, 24, seed=1)
    return g, x, *vectors[:2], kernels, (0.2 * normal(2, 40), vectors[2])


def stock(x, gain, shift, kernels, biases):
    normed = jax.nn.standardize(x, epsilon=1e-6) * (1 + gain) + shift
    h = jnp.tensordot(normed, kernels[0], 1) + biases[0]
    return x + (jax.nn.silu(h[..., 0, :]) * h[..., 1, :]) @ kernels[1] + biases[1]


def mlp(x, gain, shift, kernels, biases, sets, **options):
    options |= {"activation_type": SWIGLU, "quantizer_sets": sets, "add_residual": True}
    return layernorm_mlp(x, gain, shift, kernels, biases, "layernorm", True, **options)


@functools.cache
def stock_step():
    return jax.jit(step(stock))(*operands())


def test_with_quantization_off_it_is_the_stock_mlp():
    assert_same_up_to_summation(jax.jit(step(mlp))(*operands(), OFF), stock_step())


def stock_activations(x):
    (a, b), sigmoid = x.swapaxes(0, 1), jax.nn.sigmoid
    gate, up = jnp.minimum(a, 0.5), b.clip(-0.5, 0.5) + 1
    return {
        ("gelu",): jax.nn.gelu(a),
        ("quick_gelu",): a * sigmoid(1.702 * a),
        ("linear", "relu"): jax.nn.relu(a) * b,
        ("squared_relu", "sigmoid"): jax.nn.relu(a) ** 2 * sigmoid(b),
        ("clamped_silu", "clamped_linear"): gate * sigmoid(1.702 * gate) * up,
    }


def test_activations_and_their_slopes_are_the_stock_ones():
    def ours(x):
        return {
            names: activation(
                x[:, : len(names)], names, {"limit": 0.5} if "clamped" in names[0] else None
            )
            for names in want[0]
        }

    x = normal(5, 2, 7) * 30 ** normal(5, 1, 1)
    with jax.enable_x64():  # In fp32, the tail of the stock GELU is lost to cancellation.
        want = jax.jit(lambda x: jax.jvp(stock_activations, (x,), (x,)))(x.astype(np.float64))
    got = jax.jit(lambda x: jax.jvp(ours, (x,), (x,)))(x)
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5), got, want)


@pytest.mark.parametrize(
    "name", [pytest.param("delayed", marks=pytest.mark.backend), "current", "block"]
)
def test_the_quantized_mlp_is_within_the_recipes_error(name):
    got = jax.jit(step(mlp))(*operands(), (quantizers(name), quantizers(name)))
    pairs = zip(jax.tree.leaves(got[:-1]), jax.tree.leaves(stock_step()), strict=True)
    errors = [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]
    assert 0.01 < errors[0] < limits(name)[0]
    assert max(errors) < 2 * limits(name)[1]  # Two products deep.


def test_fusing_changes_neither_values_nor_delayed_state():
    def unfused(x, gain, shift, kernels, biases, sets):
        h = layernorm_dense(
            x, kernels[0], gain, shift, biases[0], "layernorm", True, quantizer_set=sets[0]
        )
        a = activation(h, SWIGLU)
        return x + layernorm_dense(
            a, kernels[1], None, None, biases[1], None, quantizer_set=sets[1]
        )

    sets, steps = (quantizers("delayed"),) * 2, [jax.jit(step(f)) for f in (mlp, unfused)]
    for _ in range(2):
        got, want = (run(*operands(), sets) for run in steps)
        assert_same_up_to_summation(got, want)
        sets = got[-1]
    assert [len(amaxes(q.dgrad.amax_history)) for q in sets] == [2, 2]


@pytest.mark.backend
def test_sharded_rows_are_never_gathered():
    mesh, sets = jax.make_mesh((4,), ("data",)), (quantizers("current"),) * 2
    g, x, *rest = operands((4, 16))
    want = jax.jit(step(mlp))(g, x, *rest, sets)
    with jax.set_mesh(mesh):
        arguments = *jax.device_put((g, x), jax.P("data")), *rest, sets
        compiled = jax.jit(step(mlp)).lower(*arguments).compile()
        assert_same_up_to_summation(compiled(*arguments), want)
    assert "all-gather" not in compiled.as_text()


def test_a_gain_may_be_sharded_like_the_rows():
    x, gain = normal(8, 24), normal(24)
    norm = jax.jit(lambda x, gain: layernorm(x, gain, None, "rmsnorm"))
    with jax.set_mesh(jax.make_mesh((4,), ("data",))):
        got = norm(*jax.device_put((x, gain), jax.P("data")))
    assert got.sharding.spec[0] == "data"
    assert_same_up_to_summation(got, norm(x, gain))


def test_rmsnorm_keeps_its_inputs_dtype_and_can_be_returned():
    x, gain, kernel = normal(3, 24).astype(jnp.bfloat16), normal(24), normal(24, 2, 5)
    function = functools.partial(layernorm_dense, norm_type="rmsnorm", return_layernorm_output=True)
    y, normed = jax.jit(function)(x, kernel, gain, None)
    wide = x.astype(np.float32)
    want = wide / np.sqrt((wide**2).mean(-1, keepdims=True) + 1e-6) * gain
    assert (y.shape, y.dtype, normed.dtype) == ((3, 2, 5), x.dtype, x.dtype)
    np.testing.assert_allclose(normed.astype(np.float32), want, rtol=2**-8)


X, GAIN, KERNELS = normal(3, 24), normal(24), (normal(24, 1, 8), normal(8, 24))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: layernorm(X, GAIN, GAIN, "rmsnorm"), "has no beta"),
        (lambda: layernorm(X, GAIN[1:], None, "rmsnorm"), r"\(24,\); got \(23,\)"),
        (lambda: layernorm(X, GAIN, None, "batchnorm"), "got 'batchnorm'"),
        (lambda: layernorm_dense(X, KERNELS[1], GAIN, GAIN), r"of shape \(8, 24\)"),
        (lambda: activation(X, ("gelu",)), r"\[..., 1, F\]"),
        (lambda: activation(X, "gelu"), "one or two names"),
        (lambda: mlp(X, GAIN, GAIN, KERNELS, None, OFF), r"\[H, 2, F\]"),
        (lambda: mlp(X, GAIN, GAIN, KERNELS, None, OFF[0]), "must be a pair"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_a_checkpoint_policy_can_keep_or_offload_what_is_saved():
    (g, *given), sets = operands(), (quantizers("delayed"), quantizers("delayed"))
    names, policies = SAVED_NAMES, jax.checkpoint_policies
    offload = policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=list(names),
        offload_src="device",
        offload_dst="pinned_host",
    )

    def program(function):
        return str(jax.make_jaxpr(step(function))(g, *given, sets))

    keeping = jax.checkpoint(mlp, policy=policies.save_only_these_names(*names))
    moving = jax.checkpoint(mlp, policy=offload)
    plain, *others = (program(f).count("name=_run") for f in (mlp, keeping, jax.checkpoint(mlp)))
    # Only the norm's statistics are computed again; without the names, five more ops are.
    assert others == [plain + 1, plain + 6]
    assert re.search(r"f8_e4m3fn\w*<host>", program(moving))
    assert_equal(*(jax.jit(step(f))(g, *given, sets) for f in (moving, mlp)))
