"""On four devices: the same results as on one, and no gather that high precision lacks."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import narrowcast as nc
from jax_support import assert_equal, assert_same_up_to_summation, layer, quantizers, step
from narrowcast.jax.dense import dense
from narrowcast_backends import dispatch
from support import RECIPES, normal

pytestmark = [
    pytest.mark.backend,
    pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices"),
]


def place(arrays, specs, kind=AxisType.Auto):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (kind, kind))
    return mesh, [
        jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in zip(arrays, specs, strict=True)
    ]


LAYOUTS = {  # The output's gradient, the input and the kernel.
    "data": (P(("data", "model")), P(("data", "model")), P()),
    "column": (P("data", "model"), P("data"), P(None, "model")),
    "row": (P("data"), P("data", "model"), P("model")),
}


@pytest.mark.parametrize(
    ("name", "layout", "kind"),
    [
        ("delayed", "data", AxisType.Auto),
        ("current", "column", AxisType.Explicit),
        ("row", "row", AxisType.Auto),
        ("block", "column", AxisType.Auto),
        ("nvfp4", "row", AxisType.Auto),
        ("delayed", "row", AxisType.Explicit),
    ],
)
def test_sharded_equals_whole(name, layout, kind):
    size = 256 if name == "block" else 64
    arrays = normal(size, size, seed=1), normal(size, size), normal(size, size, seed=2) / 8
    rest = normal(size), quantizers(RECIPES[name])
    run = jax.jit(
        step(lambda x, w, b, q: dense(x, w, b, quantizer_set=q, sr_rng=jax.random.key(0)))
    )
    want = run(*arrays, *rest)
    mesh, sharded = place(arrays, LAYOUTS[layout], kind)
    with jax.set_mesh(mesh):
        compiled = run.lower(*sharded, *rest).compile()
        assert_same_up_to_summation(compiled(*sharded, *rest), want)
    if dispatch.current().backend:
        assert 'custom_call_target="narrowcast' in compiled.as_text()
        assert "all-gather" not in compiled.as_text()


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_shards_that_cut_blocks_give_the_same_codes(kind):
    x, cast = normal(40, 72), nc.Cast("e4m3", (32, 32), "mx_round_up")
    _, (sharded,) = place([x], [P("data", "model")], kind)
    want = nc.quantize(jax.numpy.asarray(x), cast)
    got = nc.quantize(sharded, cast)
    assert_equal(
        [got.codes(), got.scales(), got.dequantize()],
        [want.codes(), want.scales(), want.dequantize()],
    )


@pytest.mark.parametrize("name", ["delayed", "mxfp8"])
def test_shard_map_sums_gradients_and_takes_the_largest_amax(name):
    g, x, w, q = normal(128, 32, seed=1), normal(128, 32), normal(32, 32), quantizers(name)
    mesh, placed = place([g, x], [P("data")] * 2)
    mapped = jax.shard_map(
        lambda x, w, q: layer(x, w, None, q),
        mesh=mesh,
        in_specs=(P("data"), P(), P()),
        out_specs=P("data"),
    )
    want = jax.jit(step(lambda x, w, q: layer(x, w, None, q)))(g, x, w, q)
    assert_same_up_to_summation(jax.jit(step(mapped))(*placed, w, q), want)
    assert np.any(want[2])


@pytest.mark.parametrize(
    ("name", "sizes", "specs"),
    [
        ("current", (32, 120, 120), (P(None, "all"), P(None, "all"), P("all"))),  # Padded axes.
        ("current", (96, 32, 32), (P("all"), P("all"), P())),  # Six runs of 16 rows, four devices.
        ("mxfp4", (120, 128, 32), (P(), P("all"), P("all"))),
    ],
)
def test_awkward_shards(name, sizes, specs):
    (m, k, n), mesh = sizes, jax.make_mesh((4,), ("all",), (AxisType.Auto,))
    arrays, q = (normal(m, n, seed=1), normal(m, k), normal(k, n, seed=2)), quantizers(name)
    placed = [jax.device_put(x, NamedSharding(mesh, s)) for x, s in zip(arrays, specs, strict=True)]
    run = jax.jit(step(lambda x, w: layer(x, w, None, q)))
    assert_same_up_to_summation(run(*placed), run(*arrays))


def test_a_partly_manual_shard_map():
    x, w, q = normal(64, 32), normal(32, 64), quantizers("row")
    mesh, placed = place([x, w], [P("data"), P(None, "model")])
    whole = functools.partial(layer, bias=None, q=q)
    specs = {"in_specs": (P("data"), P()), "out_specs": P("data")}
    mapped = jax.shard_map(whole, mesh=mesh, axis_names={"data"}, **specs)
    assert_same_up_to_summation(jax.jit(mapped)(*placed), whole(x, w))
