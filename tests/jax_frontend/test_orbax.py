"""Saving and resuming runs, and loading them under other recipes and formats."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization
from flax.training.train_state import TrainState

import narrowcast.jax as te
import oracle
from jax_support import amaxes, assert_equal, layer, quantizers
from narrowcast.recipe import DelayedScaling
from narrowcast_backends import dispatch
from narrowcast_core.recipes import RECIPES
from support import ROOT, STEADY, normal, plan_here

XS, W = normal(4, 8, 16) * np.float32([1, 8, 2, 4])[:, None, None], normal(16, 8) / 4
TX = te.with_master_weights(optax.sgd(0.01, momentum=0.9))


def save(folder, tree):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder, tree)
    return folder


def bits(tree):
    def plain(x):
        is_key = jnp.issubdtype(jnp.result_type(x), jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(x) if is_key else x)

    return [plain(x).tobytes() for x in jax.tree.leaves(tree)]


def linen_run(recipe, quantize):
    model = te.flax.DenseGeneral(8)

    def start(key):
        variables = model.init(key, XS[0])
        state = TrainState.create(apply_fn=None, params=variables, tx=TX)
        if quantize:
            variables = te.flax.quantize_params(model, variables, XS[0], training=True)
        return state.replace(params=variables), key

    def step(run, x):
        state, (key, rest) = run[0], jax.random.split(run[1])
        g = te.grad(lambda v: model.apply(v, x, rngs={"sr_rng": key}).var())(state.params)
        return state.apply_gradients(grads=g), rest

    return start, step


def nnx_run(recipe, quantize):
    wanted = (nnx.Param, te.nnx.Scaling) if recipe.plan().delayed else nnx.Param

    def build(key):
        model = te.nnx.Linear(16, 8, rngs=nnx.Rngs(key, sr_rng=key))
        optimizer = nnx.Optimizer(model, TX, wrt=wanted)
        return te.nnx.quantize_params(model, training=True) if quantize else model, optimizer

    def step(state, x):
        model, optimizer = nnx.merge(graph[0], state, copy=True)
        g = te.nnx.grad(lambda m: m(x).var(), argnums=nnx.DiffState(0, wanted))(model)
        optimizer.update(model, g)
        return nnx.state((model, optimizer))

    def start(key):
        graph[:] = nnx.split(build(key))
        return graph.pop()

    graph = []
    return start, step


@pytest.mark.parametrize(
    ("run", "name", "quantize"),
    [(linen_run, "delayed", True), (nnx_run, "delayed", False), (nnx_run, "nvfp4", True)],
)
def test_a_resumed_run_continues_bit_for_bit(run, name, quantize, tmp_path):
    start, step = map(jax.jit, run(RECIPES[name], quantize))
    with te.autocast(True, RECIPES[name], emulate=True):
        first = start(jax.random.key(0))
        middle = step(step(first, XS[0]), XS[1])
        folder, other = save(tmp_path / "run", middle), start(jax.random.key(1))
        want = step(step(middle, XS[2]), XS[3])
        for resumed in ocp.StandardCheckpointer().restore(folder, other), te.restore(folder, other):
            resumed = jax.tree.map(uncommitted, resumed)
            assert bits(step(step(resumed, XS[2]), XS[3])) == bits(want)
    leaves = zip(jax.tree.leaves_with_path(want), bits(want), bits(first), strict=True)
    still = [jax.tree_util.keystr(path) for (path, _), now, was in leaves if now == was]
    assert not [path for path in still if "codes" in path or "master" in path]
    if name == "delayed":
        assert not [path for path in still if "x_amax_history" in path]


def uncommitted(x):
    """An array with a device of its own would compile the step again."""
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(np.asarray(jax.random.key_data(x)))
    return np.asarray(x)


def contents(name, history=None):
    """What a model has under a recipe; without a name, its kernel is plain."""
    kernel = te.quantize_kernel(W, STEADY[name], training=True, emulate=True) if name else W
    tree = {"params": {"kernel": kernel}}
    if history:
        tree["fp8_metas"] = quantizers(DelayedScaling(amax_history_len=history))._state
    return tree


def test_a_checkpoint_loads_under_another_recipe(tmp_path):
    saved = contents("delayed", 4)
    saved["fp8_metas"]["x_amax_history"] = np.float32([9, 1, 2, 3])
    folder, values = save(tmp_path / "run", saved), saved["params"]["kernel"].dequantize()
    with pytest.raises(ValueError, match="e4m3,1x32,mx_round_up"):
        ocp.StandardCheckpointer().restore(folder, contents("mxfp8", 4))
    other = te.restore(folder, jax.eval_shape(lambda: contents("mxfp8")))
    assert_equal(other, [te.quantize_kernel(values, STEADY["mxfp8"], training=True, emulate=True)])
    for length, history in (3, [9, 2, 3]), (5, [9, 0, 1, 2, 3]):
        plain = te.restore(folder, contents(None, length))
        assert_equal(plain["params"], [values])
        assert plain["fp8_metas"]["x_amax_history"].tolist() == history
    assert_equal(te.restore(contents(None), contents("delayed", 4)), contents("delayed", 4))


@pytest.mark.parametrize("absent", [("fitted_to",), ("fitted_to", "uses")])
def test_state_of_only_scales_and_histories_runs_as_it_is(absent):
    model, recipe = te.flax.DenseGeneral(8, use_bias=False), DelayedScaling(amax_history_len=4)
    whole = {"params": {"kernel": W}, "fp8_metas": quantizers(recipe)._state}
    state = {name: x for name, x in whole["fp8_metas"].items() if name not in absent}
    warns = pytest.warns(match="no counter") if "uses" in absent else contextlib.nullcontext()

    @jax.jit
    def step(v, xs):
        g = jax.grad(lambda v: model.apply(v, xs[0]).sum() + model.apply(v, xs[1]).sum())(v)
        return optax.apply_updates(v, TX.update(g, TX.init(v), v)[0])

    with te.autocast(True, recipe, emulate=True), warns:
        after = step(step(whole | {"fp8_metas": state}, XS[:2]), XS[2:])
    state, tops = after["fp8_metas"], np.abs(XS).max((1, 2))
    assert amaxes(state["x_amax_history"]) == [tops[3], tops[1]]
    np.testing.assert_allclose(state["x_scale"] * tops[1], plan_here(recipe).fprop.lhs.element.max)
    assert_equal(te.next_state(jax.tree.map(np.zeros_like, state), state), state)
    assert_equal(te.restore(after, whole)["fp8_metas"], whole["fp8_metas"] | state)


def test_numpys_arrays_keep_their_64_bits():
    like = {"tokens": np.zeros(1, np.int64), "loss": np.float64(0)}
    stored = {"tokens": np.int64([2**40]), "loss": np.float64(1 / 3)}
    assert_equal(te.restore(stored, like), stored)


def test_codes_and_scales_mean_the_same_on_another_vendor():
    def stepper():
        return jax.jit(jax.grad(lambda q, x: layer(x, W, None, q).sum()))

    def on(arch):
        return dispatch.using(dispatch.Dispatcher("reference", arch))

    with on("sm90"):
        ocp_kernel, q = contents("current"), quantizers(DelayedScaling(amax_history_len=4))
        step = stepper()
        q = step(step(q, XS[1]), XS[1] * 0)  # No amax is pending, so the scale is not made anew.
    with on("gfx942"):
        fnuz = te.restore(ocp_kernel, contents("current"))["params"]["kernel"]
        own, after = contents("current"), stepper()(q, XS[1])
    assert fnuz.cast.format == "e4m3fnuz"
    assert_equal(fnuz.dequantize(), ocp_kernel["params"]["kernel"].dequantize())
    back = te.restore(own, ocp_kernel)["params"]["kernel"]
    assert oracle.error(back.dequantize(), own["params"]["kernel"].dequantize()) < 1e-4
    top = np.abs(XS[1]).max()
    np.testing.assert_allclose([q.x.scale * top, after.x.scale * top], [[448], [240]], 1e-6)
    assert amaxes(after.x.amax_history) == [top, top]


def test_version_1_still_loads():
    """It has a kernel, that kernel under three recipes, and the state after a step on ones * 3."""
    kernels = dict.fromkeys(("original", "delayed", "mxfp8", "nvfp4"), W)
    like = {"kernels": kernels, "fp8_metas": contents(None, 4)["fp8_metas"]}
    found = te.restore(ROOT / "tests" / "data" / "orbax-version-1", like)
    original = np.asarray(found["kernels"].pop("original"))
    for name, values in found["kernels"].items():
        cast = STEADY[name].plan().fprop.rhs.standalone()
        np.testing.assert_array_equal(values, oracle.quantize(original.T, cast)[-1].T)
    state = found["fp8_metas"]
    assert amaxes(state["x_amax_history"]) == [3, 3]
    np.testing.assert_allclose([*state["x_scale"], state["fitted_to"][0]], [448 / 3, 448])


def test_what_does_not_fit_is_refused(tmp_path):
    like = contents("current")
    ((key, arrays),) = serialization.to_state_dict(like)["params"]["kernel"].items()
    faults = {
        "version 2 .* upgrade": {key.replace("narrowcast1", "narrowcast2"): arrays},
        "its header is": {key[:-9]: arrays},
        "must have exactly codes, scales": {key: {"codes": arrays["codes"]}},
        "the codes of": {key: arrays | {"codes": np.asarray(arrays["codes"])[:4]}},
        r"shape \(8, 16\), not \(16, 8\)": W.T,
    }
    for message, kernel in faults.items():
        for load in te.restore, lambda state, like: serialization.from_state_dict(like, state):
            with pytest.raises(ValueError, match=message):
                load({"params": {"kernel": kernel}}, like)
    with pytest.raises(ValueError, match="lacks params/kernel; it has params/weight"):
        te.restore({"params": {"weight": W}}, like)
    with pytest.raises(ValueError, match="also holds step; pass partial=True"):
        te.restore(like | {"step": 3}, like)
    assert_equal(te.restore(like | {"step": 3}, like, partial=True), like)
    folder = save(tmp_path / "run", like)
    (folder / "_METADATA").write_bytes((folder / "_METADATA").read_bytes()[:99])
    with pytest.raises(ValueError, match="is damaged"):
        te.restore(folder, like)
