"""A gated MLP split over all the GPUs that there are, against the same on the first."""

import pytest

from support import normal

jax = pytest.importorskip("jax")
pytestmark = pytest.mark.skipif(jax.default_backend() == "cpu", reason="needs a GPU build of JAX")


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("name", ["current", "row", "mxfp8"])
def test_sequence_parallelism_matches_one_device(name, overlap):
    from jax_mesh_support import compiled_on, make_mesh, put
    from jax_support import quantizers, step
    from narrowcast.jax import MeshResource
    from narrowcast.jax.dense import CollectiveOp, CollectiveOpSet
    from narrowcast.jax.layernorm_mlp import layernorm_mlp

    ops = [CollectiveOp.ALL_GATHER, CollectiveOp.REDUCE_SCATTER]
    options = {"activation_type": ("silu", "linear"), "quantizer_sets": (quantizers(name),) * 2}
    options |= {"collective_op_sets": [*map(CollectiveOpSet.create, ops)]} if overlap else {}
    run = step(lambda x, *w: layernorm_mlp(x, None, None, w, None, "rmsnorm", **options))
    mesh, size = make_mesh(model=jax.device_count()), 32 * jax.device_count()
    tokens = normal(2, size, 64, seed=1), normal(2, size, 64)
    arrays = *tokens, normal(64, 2, size) / 8, normal(size, 64) / 8
    specs = *[jax.P(None, "model")] * 2, jax.P(None, None, "model"), jax.P("model")
    placed = put(mesh, arrays, specs)
    got = compiled_on(mesh, MeshResource(tpsp_resource="model"), run, *placed)(*placed)
    for ours, want in zip(map(jax.device_get, got), jax.jit(run)(*arrays), strict=True):
        # Another order of summation moves a few codes to their neighbours.
        assert ((ours - want) ** 2).sum() <= 0.01**2 * (want**2).sum()
