"""The rotary embedding of both frontends, against a product of complex numbers in NumPy."""

import importlib

import numpy as np
import pytest

from support import normal

ANGLES = normal(9, 3) * 20


def turned(x, positions, interleaved, sign=1):
    """`x` is `[*positions.shape, heads, size]`."""
    first, second = (slice(0, 6, 2), slice(1, 6, 2)) if interleaved else (slice(3), slice(3, 6))
    z = (x[..., first] + 1j * x[..., second]) * np.exp(sign * 1j * ANGLES[positions][..., None, :])
    y = x.copy()
    y[..., first], y[..., second] = z.real, z.imag
    return y


def table(interleaved=False):
    return (ANGLES.repeat(2, 1) if interleaved else np.tile(ANGLES, 2))[:, None, None]


@pytest.fixture
def rotate(framework, framework_name):
    """From NumPy's arrays, the result and, given `g`, the gradient."""
    module = {"torch": "torch.attention.rope", "jax": "jax.rope"}[framework_name]
    apply = importlib.import_module(f"narrowcast.{module}").apply_rotary_pos_emb

    def run(x, freqs, tensor_format, g=None, interleaved=False, **positions):
        def array(values):
            values = np.asarray(values)
            return framework.array(values, values.dtype.name.replace("64", "32"))

        x, freqs = framework.move(array(x)), framework.move(array(freqs))
        positions = {name: array(values) for name, values in positions.items()}

        def function(x):
            return apply(x, freqs, tensor_format, interleaved=interleaved, **positions)

        if g is None:
            return framework.numpy(function(x))
        g = framework.move(array(g))
        if framework_name == "torch":
            (y := function(x.requires_grad_())).backward(g)
            return framework.numpy(y), framework.numpy(x.grad)
        jax = importlib.import_module("jax")
        return map(np.asarray, jax.jit(lambda x: (function(x), *jax.vjp(function, x)[1](g)))(x))

    return run


@pytest.mark.parametrize(
    ("layout", "positions", "size", "options"),
    [
        ("sbhd", [[0, 0], [1, 1], [2, 2]], 6, {}),
        ("bshd", [[0, 1, 2], [0, 1, 2]], 9, {"interleaved": True}),
        ("bshd", [[6, 7, 8], [1, 2, 3]], 8, {"start_positions": [6, 1]}),
        ("thd", [0, 1, 0, 1, 2, 0, 0], 6, {"cu_seqlens": [0, 2, 2, 5], "interleaved": True}),
        ("thd", [7, 8, 3, 4, 5], 7, {"cu_seqlens": [0, 2, 2, 5], "start_positions": [7, 9, 3]}),
        ("sbhd", np.zeros((0, 2), int), 8, {}),
    ],
)
def test_each_token_turns_by_its_position(rotate, layout, positions, size, options):
    positions, interleaved = np.array(positions), options.get("interleaved", False)
    x, g = (normal(*positions.shape, 3, size, seed=seed) for seed in (0, 1))
    y, dx = rotate(x, table(interleaved), layout, g, **options)
    np.testing.assert_allclose(y, turned(x, positions, interleaved), atol=1e-6)
    np.testing.assert_allclose(dx, turned(g, positions, interleaved, -1), atol=1e-6)


@pytest.mark.parametrize(
    ("shape", "freqs", "layout", "options", "message"),
    [
        ((4, 2, 1, 6), table(), "bhsd", {}, "tensor_format must be one of"),
        ((4, 2, 6), table(), "sbhd", {}, r"must be \[s, b, h, d\]"),
        ((10, 2, 1, 6), table(), "sbhd", {}, "covers 9 positions, but 10"),
        ((4, 2, 1, 4), table(), "sbhd", {}, "6 channels.* 4 of a head"),
        ((4, 2, 1, 6), table()[..., :5], "sbhd", {}, "even number"),
        ((4, 2, 1, 6), table()[:, 0], "sbhd", {}, "freqs must be angles of shape"),
        ((4, 2, 1, 6), table(), "sbhd", {"start_positions": [0]}, "each of the 2 sequences"),
        ((4, 2, 1, 6), table(), "sbhd", {"start_positions": [0.0, 1.0]}, "int32 or int64"),
        ((4, 2, 1, 6), table(), "sbhd", {"start_positions": [0, 6]}, "sequence 1 needs 10"),
        ((4, 2, 1, 6), table(), "sbhd", {"start_positions": [0, -1]}, "negative"),
        ((4, 1, 6), table(), "thd", {}, "cu_seqlens goes with"),
        ((4, 1, 6), table(), "thd", {"cu_seqlens": [0, 3, 2]}, "must rise"),
        ((4, 1, 6), table(), "thd", {"cu_seqlens": [0, 5]}, "the 4 tokens"),
    ],
)
def test_inconsistent_arguments(rotate, shape, freqs, layout, options, message):
    with pytest.raises(ValueError, match=message):
        rotate(normal(*shape), freqs, layout, **options)
