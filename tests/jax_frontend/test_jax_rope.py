"""The rotary embedding under JAX's transformations."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from narrowcast.jax._host import HOST
from narrowcast.jax.rope import apply_rotary_pos_emb
from narrowcast_core.ops.rope import Rope
from support import normal

X, FREQS = normal(2, 4, 2, 8), normal(6, 8)


def rotate(x, starts):
    return apply_rotary_pos_emb(x, FREQS, start_positions=starts)


def test_a_traced_position_outside_the_table_gives_nan():
    y = jax.jit(jax.vmap(rotate, (None, 0)))(X, np.array([[0, 4], [-1, 2**31 - 1]], np.int32))
    lost = [[[0, 0, 0, 0], [0, 0, 1, 1]], [[1, 0, 0, 0], [1, 1, 1, 1]]]
    np.testing.assert_array_equal(np.isnan(y).mean((-2, -1)), lost)


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_equals_whole(kind):
    mesh, starts = jax.make_mesh((2, 2), ("data", "model"), (kind, kind)), np.array([2, 1])
    x = jax.device_put(X, NamedSharding(mesh, P("data", None, "model")))
    compiled = jax.jit(rotate).lower(x, starts).compile()
    np.testing.assert_allclose(compiled(x, starts), jax.jit(rotate)(X, starts), atol=1e-6)
    assert "all-gather" not in compiled.as_text()


@pytest.mark.backend
@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
def test_the_op_splits_by_tokens_and_heads():
    mesh = jax.make_mesh((2, 2), ("data", "model"), (AxisType.Auto,) * 2)
    x = jax.device_put(X, NamedSharding(mesh, P(None, "data", "model")))
    tables = np.cos(FREQS[None, :4]), np.sin(FREQS[None, :4])
    compiled = jax.jit(lambda *arrays: HOST.run(Rope(), *arrays)[0]).lower(x, *tables).compile()
    np.testing.assert_allclose(compiled(x, *tables), jax.jit(rotate)(X, None), atol=1e-6)
    assert "all-gather" not in compiled.as_text()
