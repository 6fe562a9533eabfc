"""The cross entropy of both frontends, against NumPy. `narrowcast check` has the kernels' cases."""

import importlib

import numpy as np
import pytest

from cross_entropy_support import assert_close, batch, expected


@pytest.fixture
def entropy(framework, framework_name):
    """From NumPy's arrays, the loss and, given `g`, the gradient."""
    module = importlib.import_module(f"narrowcast.{framework_name}.cross_entropy")

    def run(x, target, g=None, **options):
        x, target = (framework.array(each, each.dtype.name) for each in (x, target))

        def function(x):
            return module.parallel_cross_entropy(x, target, **options)

        if g is None:
            return function(x)
        x, g = framework.move(x), framework.move(framework.array(np.asarray(g), "float32"))
        if framework_name == "torch":
            (loss := function(x.requires_grad_())).backward(g)
            return framework.numpy(loss), framework.numpy(x.grad)
        jax = importlib.import_module("jax")
        both = jax.jit(lambda x: (function(x), *jax.vjp(function, x)[1](g)))
        return tuple(map(np.asarray, both(x)))

    return run


@pytest.mark.backend
def test_masked_and_huge_logits(entropy):
    x, target, g = batch(2, 2, 131)
    x[0, 0, 1:70], x[1, 0, :100] = -np.inf, np.finfo(np.float32).min
    x[1, 1] += 1e6
    want = expected(x, target, g)
    x[0, 1] = np.nan  # It is ignored.
    loss, dx = entropy(x, target, g)
    assert_close((loss, dx), want)
    assert not dx[0, 0, 1:70].any()


@pytest.mark.backend
def test_the_smoothed_mean(entropy):
    x, target, _ = batch(4, 37)
    loss, dx = expected(x, target, np.full(4, 2 / 3), 0.1)
    got = entropy(x, target[:, None], 2.0, label_smoothing=0.1, reduce_loss=True)
    assert_close(got, (loss.sum() / 3, dx))


@pytest.mark.parametrize("tokens", [0, 2])
def test_the_mean_of_no_tokens_is_zero(entropy, tokens):
    x, target = batch(tokens, 5)[0], np.full(tokens, 3, np.uint8)
    assert_close(entropy(x, target, 1.0, reduce_loss=True, ignore_idx=3), (np.zeros(()), 0 * x))


def test_what_is_not_finite_shows(entropy):
    x, g = batch(4, 9)[::2]
    x[0, 3], x[1, 3], x[2], x[3, 0] = np.nan, np.inf, -np.inf, -np.inf
    loss, dx = entropy(x, np.zeros(4, np.int32), g)
    assert str(loss) == "[nan nan nan inf]"
    assert np.isnan(dx[:3]).all()


@pytest.mark.parametrize(
    ("shape", "target", "options", "message"),
    [
        ((2, 3, 5), np.zeros((3, 2), np.int32), {}, r"need a target of shape \(2, 3\)"),
        ((5,), np.zeros(1, np.int32), {}, "at least one axis of tokens"),
        ((1, 5), np.zeros(1, np.float32), {}, "the words' ids"),
        ((2, 5), np.int32([0, 5]), {}, "holds 5, which is neither .* 5 words"),
        ((2, 5), np.int32([-100, 0]), {"ignore_idx": -1}, "holds -100"),
        ((2, 5), np.int32([0, 0]), {"label_smoothing": 1.5}, "from 0 to 1"),
        ((2, 5), np.int32([0, 0]), {"reduce_loss": "sum"}, "reduce_loss must be"),
    ],
)
def test_bad_arguments(entropy, shape, target, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        entropy(np.zeros(shape, np.float32), target, **options)
