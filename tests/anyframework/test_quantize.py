"""`narrowcast.quantize` against an independent oracle, on seeded random inputs."""

import numpy as np
import pytest

import narrowcast as nc
import oracle
from support import normal

pytestmark = pytest.mark.backend

CASTS = [
    *(nc.Cast(name) for name in oracle.TYPES),
    nc.Cast("e5m2", scale="pow2", amax_epsilon=1e-3),
    nc.Cast("e4m3", (1, 0), "pow2", 1e-12),
    nc.Cast("e4m3fnuz", (0, 1)),
    nc.Cast("e4m3", (1, 128), "pow2"),
    nc.Cast("e5m2fnuz", (128, 1)),
    nc.Cast("e4m3", (128, 128)),
    nc.Cast("e2m1", (4, 8)),
    nc.Cast("e4m3", (1, 32), "mx_round_up"),
    nc.Cast("e5m2", (32, 1), "mx_floor"),
    nc.Cast("e4m3", (32, 32), "mx_round_up"),
    nc.Cast("e2m1", (1, 32), "mx_even"),
    nc.Cast("e2m1", (1, 32), "mx_round_up"),
    nc.Cast("e2m1", (1, 16), "nvfp4"),
    nc.Cast("e2m1", (16, 1), "nvfp4"),
    nc.Cast("e2m1", (16, 16), "nvfp4"),
]
every_cast = pytest.mark.parametrize("cast", CASTS, ids=lambda c: f"{c.format}-{c.block}-{c.scale}")
SHAPE = 37, 150


def quantized(framework, values, cast, dtype="float32", **options):
    return nc.quantize(framework.move(framework.array(values, dtype)), cast, **options)


def assert_matches_oracle(framework, x, cast, dtype):
    x = framework.numpy(framework.array(x, dtype))
    q = quantized(framework, x, cast, dtype)
    codes, scales, tensor_scale, values = oracle.quantize(x, cast, dtype)
    np.testing.assert_array_equal(framework.numpy(q.codes()), codes, strict=True)
    np.testing.assert_array_equal(framework.numpy(q.scales()), scales, strict=True)
    want = framework.numpy(framework.array(values, dtype))
    np.testing.assert_array_equal(framework.numpy(q.dequantize()), want, strict=True)
    if cast.scale == "nvfp4":
        np.testing.assert_array_equal(framework.numpy(q.tensor_scale()), [tensor_scale])
    else:
        assert q.tensor_scale() is None


@every_cast
def test_random_inputs_match_the_oracle(framework, cast):
    dtype = ("float32", "bfloat16", "float16")[CASTS.index(cast) % 3]
    for seed in range(4):
        rng = np.random.default_rng(seed)
        reach = 2 if dtype == "float16" else 20
        x = normal(*SHAPE, seed=seed) * 2.0 ** rng.uniform(-reach, reach, (SHAPE[0], 1))
        if seed % 2:  # Few significant bits, so that many values fall on ties.
            x = np.round(normal(*SHAPE, seed=seed) * 16) / 16
            x[0, 0] = 7 if seed == 1 else 6
        assert_matches_oracle(framework, x.astype(np.float32), cast, dtype)


@pytest.mark.parametrize("name", oracle.TYPES)
def test_every_code_and_every_tie_rounds_as_ml_dtypes(framework, name):
    top = oracle.largest(name)
    grid = np.arange(256 if name != "e2m1" else 16, dtype=np.uint8).view(oracle.TYPES[name])
    grid = np.unique(grid.astype(np.float32))
    grid = grid[np.abs(grid) <= top]
    ties = (grid[1:] + grid[:-1]) / 2
    x = np.concatenate([grid, ties, np.nextafter(ties, top), np.nextafter(ties, -top), [-0.0]])
    assert_matches_oracle(framework, x.astype(np.float32)[None], nc.Cast(name), "float32")


@every_cast
def test_inf_and_nan_stay_visible_and_zero_stays_zero(framework, cast):
    dtype = ("float32", "bfloat16", "float16")[CASTS.index(cast) % 3]
    for odd in np.inf, -np.inf, np.nan:
        x = normal(*SHAPE)
        x[20, 133] = odd
        assert np.isnan(framework.numpy(quantized(framework, x, cast, dtype).dequantize())[20, 133])
    zeros = quantized(framework, np.zeros(SHAPE, np.float32), cast, dtype)
    assert not framework.numpy(zeros.codes()).any()
    assert not framework.numpy(zeros.dequantize()).any()


def test_delayed_multiplier_saturates_what_outgrew_it(framework):
    x = np.array([[1.0, -3e38, 0.5, np.inf]], np.float32)
    q = quantized(framework, x, nc.Cast("e4m3", scale="delayed"), multiplier=512.0)
    np.testing.assert_array_equal(framework.numpy(q.dequantize()), [[0.875, -0.875, 0.5, np.nan]])
    assert framework.numpy(q.scales()) == 1 / 512


@pytest.mark.parametrize("shape", [(), (5,), (2, 3, 20), (0, 20), (4, 0), (2, 0, 3)])
@pytest.mark.parametrize(
    "cast", [CASTS[0], CASTS[7], CASTS[-3]], ids=["tensor", "columns", "nvfp4"]
)
def test_leading_axes_are_rows(framework, shape, cast):
    x = np.asarray(normal(*shape))
    q = quantized(framework, x, cast)
    matrix = x.reshape(int(np.prod(shape[:-1])), shape[-1] if shape else 1)
    assert q.shape == tuple(q.dequantize().shape) == shape
    assert tuple(q.codes().shape) == matrix.shape
    if x.size:
        np.testing.assert_array_equal(framework.numpy(q.codes()), oracle.quantize(matrix, cast)[0])


@pytest.mark.parametrize(
    ("kind", "rule", "side"), [("signed", "nvfp4", 16), ("plain", "mx_even", 32)]
)
def test_hadamard_is_the_stated_matrix_and_is_undone(framework, kind, rule, side):
    x = np.round(normal(40, 24) * 64) / 64  # Sums of these are exact in any order.
    q = quantized(framework, x, nc.Cast("e2m1", (side, 1), rule, hadamard=kind))
    codes, scales, _, _ = oracle.quantize(
        oracle.rotated(x.T, kind), nc.Cast("e2m1", (1, side), rule)
    )
    np.testing.assert_array_equal(framework.numpy(q.scales()), scales.T)
    # A sum that cancels has a sign of zero that depends on the order.
    got = framework.numpy(q.codes())
    np.testing.assert_array_equal(np.where(got == 8, 0, got), np.where(codes == 8, 0, codes).T)
    assert oracle.error(framework.numpy(q.dequantize()), x) < 0.15


@pytest.mark.parametrize(
    ("name", "low", "high"), [("e2m1", 0, 0.5), ("e2m1", 4, 6), ("e4m3", 15, 16)]
)
def test_stochastic_rounding_is_unbiased_and_independent(framework, name, low, high):
    x = np.full((128, 128), -(low + 0.3 * (high - low)), np.float32)
    x[0, 0] = oracle.largest(name)
    cast = nc.Cast(name, stochastic=True)
    first, again, other = (
        -framework.numpy(quantized(framework, x, cast, seed=seed).dequantize())
        for seed in (1, 1, 2)
    )
    np.testing.assert_array_equal(first, again)
    assert first[0, 0] == -x[0, 0]
    assert set(np.unique(first[1:])) == {low, high}
    up, sigma = (first[1:] == high) - 0.3, (0.3 * 0.7) ** 0.5
    assert abs(up.mean()) < 4 * sigma / 127
    for a, b in (up[1:], up[:-1]), (up[:, 1:], up[:, :-1]), (up, (other[1:] == high) - 0.3):
        assert abs((a * b).mean()) < 4 * sigma**2 / 126
    assert 0.7 < up.mean(0).std() / (sigma / 127**0.5) < 1.3


def test_bad_arguments_are_named(framework):
    x = framework.array(normal(4, 4), "float32")
    with pytest.raises(TypeError, match="int32"):
        nc.quantize(framework.array(np.ones((4, 4), np.int32), "int32"), CASTS[0])
    with pytest.raises(TypeError, match="ndarray"):
        nc.quantize(normal(4, 4), CASTS[0])
    with pytest.raises(TypeError, match="'e4m3'"):
        nc.quantize(x, "e4m3")
    with pytest.raises(ValueError, match="seed=None"):
        nc.quantize(x, nc.Cast("e4m3", stochastic=True))
    with pytest.raises(ValueError, match="needs scale='delayed'"):
        nc.quantize(x, CASTS[0], multiplier=2.0)
    with pytest.raises(TypeError, match="int32"):
        nc.quantize(x, CASTS[0]).dequantize(framework.HOST.xp.int32)
