"""The Linen and NNX modules, and `autocast`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import narrowcast.jax as te
import oracle
from jax_blocks import filled
from jax_support import amaxes, assert_equal, layer, quantized, quantizers, step
from narrowcast.jax.flax import DenseGeneral
from narrowcast.recipe import DelayedScaling
from support import RECIPES, normal

X, KEY = normal(7, 24), jax.random.key(0)


def test_off_it_is_flaxs_dense_general():
    x, options = normal(3, 4, 6), {"features": (2, 5), "axis": (-1, 1)}
    ours = DenseGeneral(kernel_axes=("a", "b", "c", "d"), bias_init=nn.initializers.ones, **options)
    variables = ours.init(KEY, x)
    assert nn.get_partition_spec(variables)["params"]["kernel"] == jax.P("a", "b", "c", "d")
    assert set(variables) == {"params"}
    with te.autocast():
        got = ours.apply(variables, x)
    params = nn.unbox(variables)["params"]
    assert params["kernel"].shape == (6, 4, 2, 5)  # In the order given; Flax sorts the axes.
    params["kernel"] = np.swapaxes(params["kernel"], 0, 1)
    want = nn.DenseGeneral(**options).apply({"params": params}, x)
    np.testing.assert_allclose(got, want, atol=1e-6)


def test_changing_the_recipe_retraces_and_a_pullback_keeps_its_own():
    model = DenseGeneral(40, use_bias=False)
    variables = filled(model, X)
    apply, kernel, g = jax.jit(model.apply), variables["params"]["kernel"], normal(7, 40)
    off, plain = apply(variables, X), jax.jit(step(layer))
    for name in "current", "mxfp4", "current":
        with quantized(name):
            y, pullback = jax.vjp(apply, variables, X)
            with te.autocast(False):
                assert_equal(apply(variables, X), off)
        want = plain(g, X, kernel, None, quantizers(name))
        assert_equal([y, pullback(g)[1]], list(want[:2]))
    with pytest.raises(KeyError), quantized("current"):
        raise KeyError
    assert_equal(apply(variables, X), off)


class Twice(nn.Module):
    @nn.compact
    def __call__(self, x, skip=False):
        f = DenseGeneral(24, name="f")
        y = f(x) + f(4 * x)
        return y if skip else DenseGeneral(8, name="last")(y)


def test_linen_state_travels_as_a_gradient():
    model, x = Twice(), jnp.ones((7, 24), jnp.bfloat16)
    gradient = jax.jit(jax.grad(lambda v, skip: model.apply(v, x, skip).sum()), static_argnums=1)
    with te.fp8_autocast(True, DelayedScaling(amax_history_len=4), te.MeshResource(), emulate=True):
        variables = jax.jit(model.init)(KEY, x)
        assert jax.eval_shape(model.apply, variables, x).dtype == x.dtype
        for skip in False, True:
            state = {te.NVTE_FP8_COLLECTION_NAME: gradient(variables, skip)["fp8_metas"]}
            variables = te.update_collections(state, variables)
        with pytest.raises(ValueError, match="call init inside"):
            model.apply({"params": variables["params"]}, x)
    with quantized("delayed"), pytest.raises(ValueError, match=r"1024, but .* holds 4"):
        model.apply(variables, x)
    state = variables["fp8_metas"]
    assert (state["f"]["x_scale"].shape, state["f"]["grad_amax_history"].shape) == ((1,), (4,))
    assert amaxes(state["f"]["x_amax_history"]) == [4, 4]
    assert amaxes(state["last"]["grad_amax_history"]) == [1]  # It sat out the second step.


def test_linen_scan_and_remat():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return DenseGeneral(24)(x), None

    axes = {"params": 0, "fp8_metas": 0}
    stack = nn.scan(
        nn.remat(Block),
        variable_axes=axes,
        split_rngs={"params": True},
        length=3,
        metadata_params={nn.PARTITION_NAME: None},
    )()
    with quantized("delayed"):
        variables = filled(stack, X, None)
        state = jax.jit(jax.grad(lambda v: stack.apply(v, X, None)[0].sum()))(variables)[
            "fp8_metas"
        ]
    seen = state["DenseGeneral_0"]["x_amax_history"][:, 0]
    assert seen[0] == np.abs(X).max()
    assert len(set(seen.tolist())) == 3


def test_sr_rng_stream():
    model = DenseGeneral(40)
    with quantized(RECIPES["nvfp4"]):
        variables = filled(model, X)
        dx = jax.jit(
            lambda key: step(lambda x: model.apply(variables, x, rngs={"sr_rng": key}))(
                normal(7, 40), X
            )[1]
        )
        assert not np.array_equal(dx(KEY), dx(jax.random.key(1)))


@pytest.mark.parametrize("name", ["current", "delayed"])
def test_nnx(name):
    model, stock = te.nnx.Linear(24, 40, rngs=nnx.Rngs(0)), nnx.Linear(24, 40, rngs=nnx.Rngs(0))
    assert_equal(model(X), stock(X))

    @nnx.jit
    def train(model):
        wanted = nnx.DiffState(0, (nnx.Param, te.nnx.Scaling))
        gradients = nnx.grad(lambda m: (m(X) + m(X / 2)).sum(), argnums=wanted)(model)
        states = nnx.filter_state(gradients, te.nnx.Scaling), nnx.state(model, te.nnx.Scaling)
        nnx.update(model, te.next_state(*states))
        return gradients["kernel"][...]

    with quantized(name):
        dw = [train(model) for _ in range(2)][-1]
    train(model)  # A step with quantization off leaves the state as it is.
    assert 0 < oracle.error(dw, 1.5 * X.T @ np.ones((7, 40))) < 0.1
    assert amaxes(model.x_amax_history[...]) == [np.abs(X).max()] * 2 * (name == "delayed")


def test_unsupported_arguments_are_named():
    with pytest.raises(ValueError, match="enable_low_rank_adaptation=True"):
        DenseGeneral(4, enable_low_rank_adaptation=True)
    with pytest.raises(TypeError, match="got 'row'"), te.autocast(True, "row"):
        pass
