"""`MoE` with its experts split over all the GPUs that there are, against the same on the first."""

import pytest

from support import normal

jax = pytest.importorskip("jax")
pytestmark = pytest.mark.skipif(jax.default_backend() == "cpu", reason="needs a GPU build of JAX")


@pytest.mark.parametrize("name", ["delayed", "current", "row", "block"])
def test_expert_parallelism_matches_one_device(name):
    import narrowcast.jax as te
    from jax_mesh_support import compiled_on, make_mesh
    from jax_support import quantized, step

    devices = jax.device_count()
    model = te.flax.MoE(256, 128, 3 * devices, 2)
    x, g = normal(devices, 200, 256), normal(devices, 200, 256, seed=1)
    run = step(lambda variables, x: model.apply(variables, x)[0])
    with quantized(name):
        arrays = g, jax.device_get(model.init(jax.random.key(0), x)), x
        want = jax.device_get(jax.jit(run)(*arrays))
        mesh, resource = make_mesh(experts=devices), te.MeshResource(ep_resource="experts")
        got = jax.device_get(compiled_on(mesh, resource, run, *arrays)(*arrays))
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        # Tokens that travel as codes are rounded twice for a weight's gradient, by 3.6% each time.
        assert ((ours - theirs) ** 2).sum() <= 0.06**2 * (theirs**2).sum()
