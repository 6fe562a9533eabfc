"""Delayed state, which comes back as its own gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import narrowcast.jax as te
import oracle
from jax_support import amaxes, layer, quantizers, step
from narrowcast.recipe import DelayedScaling, Format
from support import normal, plan_here

W = normal(16, 16) / 4
XS = np.ones((3, 4, 16), np.float32) * np.float32([1, 8, 2])[:, None, None]


@pytest.mark.backend
@pytest.mark.parametrize(
    ("length", "margin", "algo"), [(3, 1, "max"), (1, 0, "max"), (16, 0, "most_recent")]
)
def test_scales_follow_the_oracle(length, margin, algo):
    recipe = DelayedScaling(margin, Format.HYBRID, length, algo)
    plan, q, run = plan_here(recipe), quantizers(recipe), jax.jit(step(layer))
    names = plan.fprop.lhs.format, plan.fprop.rhs.format, plan.dgrad.lhs.format
    states = [oracle.Delayed(oracle.largest(name), length, margin, algo) for name in names]
    for i, size in enumerate([1, 8, 2, 0, 0.5, 0.25, 1]):
        tensors = normal(9, 16, seed=i) * size, W, normal(9, 16, seed=-~i) / (i + 1)
        *got, _, q = run(tensors[2], tensors[0], W, None, q)
        x, w, g = (s.values(t, n) for s, t, n in zip(states, tensors, names, strict=True))
        for result, want in zip(got, (x @ w, g @ w.T, x.T @ g), strict=True):
            assert oracle.error(result, want) < 1e-3 if want.any() else not result.any()
        for ours, state in zip((q.x, q.kernel, q.dgrad), states, strict=True):
            np.testing.assert_array_equal(ours.amax_history, state.h)
            assert ours.scale == state.s
            state.update()


def use(x, q):
    return layer(x, W, None, q).sum()


def scanned(q):
    return jax.lax.scan(lambda total, x: (total + use(x, q), None), 0.0, XS)[0]


USES = {
    "shared scan": lambda q: scanned(te.shared(q)),
    "scan, not shared": scanned,
    "unrolled": lambda q: sum(use(x, q) for x in XS),
    "vmap": lambda q: jax.vmap(use, (0, None))(jnp.asarray(XS), q).sum(),
    "shared inner jit": lambda q: sum(jax.jit(use)(x, s) for s in [te.shared(q)] for x in XS),
    "checkpoint": lambda q: sum(jax.checkpoint(lambda x: use(x, q))(x) for x in XS),
}


@pytest.mark.parametrize("way", USES)
@pytest.mark.parametrize("order", ["grad", "jit of grad", "grad of jit"])
def test_several_uses_combine_by_maximum(way, order):
    loss = jax.jit(USES[way]) if order == "grad of jit" else USES[way]
    gradient = jax.jit(jax.grad(loss)) if order == "jit of grad" else jax.grad(loss)
    with jax.check_tracer_leaks(order == "jit of grad"):
        q = gradient(gradient(quantizers("delayed")))
    assert amaxes(q.x.amax_history) == [8, 8]
    assert q.x.scale == 448 / 8


def test_uses_that_were_summed_are_repaired():
    def loss(q):
        return sum(jax.jit(use)(x, q) for x in XS)

    once = jax.jit(jax.grad(lambda q: use(XS[1] * 2, q)))
    q = once(jax.grad(loss)(once(quantizers("delayed"))))
    assert amaxes(q.x.amax_history) == [16, 16, 11]  # The sum is a bound; nothing else was tripled.
    assert q.x.scale == 448 / 16


def test_each_member_of_an_ensemble_keeps_its_own_state():
    members = jax.tree.map(lambda leaf: jnp.stack([leaf] * 3), quantizers("delayed"))
    q = jax.jit(jax.vmap(jax.grad(use, 1)))(XS, members)
    np.testing.assert_array_equal(q.x.amax_history[:, 0], [1, 8, 2])


def test_training_without_the_state_warns():
    q = quantizers("delayed")
    with pytest.warns(UserWarning, match="will never move"):
        jax.eval_shape(jax.grad(lambda w: layer(XS[0], w, None, q).sum()), W)


def test_a_branch_that_was_not_taken_keeps_its_state():
    gradient = jax.jit(
        jax.grad(lambda q, taken: jax.lax.cond(taken, use, lambda *_: 0.0, XS[1], q))
    )
    q = quantizers("delayed")
    for taken in True, False, True:
        q = te.next_state(gradient(q, taken), q)
    assert amaxes(q.x.amax_history) == [8, 8]
