"""`parallel_cross_entropy` under JAX's transformations, against NumPy."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from cross_entropy_support import assert_close, batch, expected
from jax_mesh_support import collectives, make_mesh, put
from narrowcast.jax.cross_entropy import parallel_cross_entropy

BATCH = batch(2, 2, 22)
SPECS = P("dp", None, "tp"), P("dp"), P("dp")
smoothed = functools.partial(parallel_cross_entropy, label_smoothing=0.1)


def check(mesh, function):
    def step(x, target, g):
        loss, pullback = jax.vjp(lambda x: function(x, target), x)
        return loss, *pullback(g)

    arrays = put(mesh, BATCH, SPECS)
    with jax.set_mesh(mesh):
        compiled = jax.jit(step).lower(*arrays).compile()
        loss, dx = compiled(*arrays)
    assert_close((loss, dx), expected(*BATCH, 0.1))
    assert dx.sharding.is_equivalent_to(arrays[0].sharding, 3)
    # At most a summary from each of two shards, for each of a device's two tokens.
    assert {(each.kind, each.bytes <= 64) for each in collectives(compiled)} == {
        ("all-reduce", True)
    }


@pytest.mark.parametrize(
    "kind", [pytest.param(AxisType.Auto, marks=pytest.mark.backend), AxisType.Explicit]
)
def test_sharded_logits_are_not_gathered(kind):
    check(make_mesh(kind, dp=2, tp=2), smoothed)


@pytest.mark.backend
def test_nor_is_an_odd_vocabulary_sliced_from_them():
    mesh = make_mesh(dp=2, tp=2)
    step = jax.grad(lambda x, target: smoothed(x[..., :21], target).sum())
    with jax.set_mesh(mesh):
        compiled = jax.jit(step).lower(*put(mesh, BATCH[:2], SPECS[:2])).compile()
    assert not collectives(compiled, "all-gather")


@pytest.mark.parametrize("checked", [True, False])
def test_under_shard_map(checked):
    local = functools.partial(smoothed, axis_name="tp")
    split = jax.shard_map(local, in_specs=SPECS[:2], out_specs=P("dp"), check_vma=checked)
    check(make_mesh(dp=2, tp=2), split)


def test_under_vmap_a_target_outside_the_vocabulary_gives_nan():
    x, target, g = batch(2, 2, 22)
    want = expected(x, target, np.ones_like(g))
    target[1, 1] = 22
    each = jax.value_and_grad(lambda x, target: parallel_cross_entropy(x, target).sum())
    loss, dx = map(np.asarray, jax.jit(jax.vmap(each))(x, target))
    assert_close((loss[0], dx[0], dx[1, 0]), (want[0][0].sum(), want[1][0], want[1][1, 0]))
    assert np.isnan([loss[1], *dx[1, 1]]).all()


def test_refusals():
    x, target, _ = BATCH
    with pytest.raises(ValueError, match="no axis of an enclosing shard_map"):
        parallel_cross_entropy(x, target, axis_name="tp")
    slope = jax.grad(lambda x: parallel_cross_entropy(x, target, reduce_loss=True))
    with pytest.raises(NotImplementedError, match="no second derivative"):
        jax.eval_shape(jax.grad(lambda x: slope(x).sum()), x)
