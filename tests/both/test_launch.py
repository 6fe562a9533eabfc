"""A user's own Triton kernel, from both frameworks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from jax.sharding import NamedSharding, PartitionSpec

import narrowcast as nc
from narrowcast_backends import compiler, dispatch, user_kernel
from narrowcast_backends.rocm.targets import TARGETS
from support import normal


@triton.jit
def sums_kernel(x, total, weights, top, N, factor: tl.constexpr = 2.0):
    c = tl.arange(0, 8)
    v = tl.load(x + tl.program_id(0) * N + c, c < N, 0.0)
    if weights is not None:
        v *= tl.load(weights + c, c < N, 0.0)
    tl.store(total + tl.program_id(0), factor * tl.sum(v))
    tl.store(top + tl.program_id(0), tl.argmax(v, 0))


def sums(x, **arguments):
    outputs = {"top": (x.shape[:1], "int32"), "total": (x.shape[:1], x.dtype)}
    arguments = {"weights": None, "N": x.shape[1]} | arguments
    return nc.launch(sums_kernel, len(x), outputs, x=x, **arguments)


def check(results, x):
    np.testing.assert_array_equal(results[0], x.argmax(-1))
    np.testing.assert_allclose(results[1], 2 * x.sum(-1), rtol=1e-6)


@pytest.mark.parametrize("rows", [4, 0])
def test_either_framework(rows):
    x, w = abs(normal(5, rows)).T, abs(normal(5))
    check(sums(torch.tensor(x.T).T), x)
    check(sums(torch.tensor(x), weights=torch.tensor(w)), x * w)
    check(sums(jnp.asarray(x)), x)


def test_transformations():
    x = abs(normal(3, 4, 5))
    check(jax.jit(jax.vmap(sums))(x), x)
    for kind in jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit:
        rows = NamedSharding(jax.make_mesh((2,), ("r",), (kind,)), PartitionSpec("r"))
        check(jax.jit(sums)(split := jax.device_put(x[0], rows)), x[0])
    check(jax.jit(jax.shard_map(sums, mesh=rows.mesh, out_specs=rows.spec))(split), x[0])
    check(torch.compile(sums, backend="eager")(torch.tensor(x[0])), x[0])
    assert sums(torch.empty(4, 5, device="meta"))[0].shape == (4,)


def test_torchs_vmap():
    x, w = torch.tensor(abs(normal(2, 3, 4, 5))), torch.tensor(abs(normal(5, 3)))
    check(torch.vmap(torch.vmap(sums))(x), x.numpy())
    weighted = torch.vmap(lambda w: sums(x[0, 0], weights=w), in_dims=1)(w)
    check(weighted, (x[0, 0] * w.T[:, None]).numpy())
    check(torch.vmap(sums)(x[0, :0]), x[0, :0].numpy())


def test_as_a_gpu_would_get_it(monkeypatch):
    seen, lower = [], user_kernel.lower
    monkeypatch.setattr(user_kernel, "lower", lambda *given: seen.append(given) or lower(*given))
    sums(torch.ones(2, 3), num_warps=2)
    ((op, specs, _),) = seen
    (step,) = lower(op, specs, TARGETS["gfx942"]).steps
    assert (step.buffers, step.sizes) == ((0, 2, 1), (3,))
    assert compiler.compile_kernel(step.kernel, TARGETS["gfx942"]).metadata.num_warps == 2
    with pytest.raises(RuntimeError, match="cannot run on this gpu"):
        dispatch.Dispatcher("reference", None).route(op, specs, dispatch.Device("gpu", 0, "sm90"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"other": 1}, r"takes \(x, total, weights, top, N, factor\), each once"),
        ({"N": 1.5}, "N, which is no array and no tl.constexpr, must be an integer"),
        ({"weights": 1}, "must take top before weights"),
        ({"factor": [1]}, "the constant factor must be"),
        ({"weights": jnp.ones(3)}, "and not both"),
        ({"weights": torch.ones(3).double()}, "the dtype of weights must be one of"),
        ({"weights": torch.ones(0)}, "weights is empty"),
    ],
)
def test_misuse(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sums(torch.ones(2, 3), **arguments)
