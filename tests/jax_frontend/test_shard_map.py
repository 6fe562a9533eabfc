"""Inside shard_map, a layer's scales are those of the whole tensors."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import narrowcast.jax as te
from jax_blocks import KEY, Layer, filled
from jax_mesh_support import collectives, compiled_on, make_mesh, put
from jax_support import (
    assert_equal,
    assert_same_up_to_summation,
    layer,
    quantized,
    quantizers,
    step,
)
from narrowcast.jax import MeshResource, sharding
from narrowcast.jax.dense import CollectiveOp, CollectiveOpSet, dense
from support import RECIPES, normal

pytestmark = pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")

G, X, W = normal(16, 16, seed=1), normal(16, 32), normal(32, 16)
GATHER, SCATTER = (CollectiveOpSet.create(op, chunks=2) for op in list(CollectiveOp)[1:])


def product(x, w, q):
    return layer(x, w, None, q)


@functools.cache
def on_one_device(name):
    return jax.jit(step(product))(G, X, W, quantizers(name))


@pytest.mark.parametrize("inside", [False, True])
def test_without_check_vma_delayed_state_is_still_the_maximum(inside):
    """Whether the gradient is taken inside the shard_map or outside it."""
    mapped = functools.partial(jax.shard_map, mesh=make_mesh(data=4), check_vma=False)

    def local_step(*arguments):
        y, dx, dw, state = step(product)(*arguments)
        return y, dx, lax.psum(dw, "data"), state

    specs = P("data"), P("data"), P(), P()
    run = step(mapped(product, in_specs=specs[1:], out_specs=P("data")))
    run = mapped(local_step, in_specs=specs, out_specs=specs) if inside else run
    got = jax.jit(run)(G, X, W, quantizers("delayed"))
    assert_same_up_to_summation(got, on_one_device("delayed"))
    assert_equal(got[3], on_one_device("delayed")[3])


@pytest.mark.parametrize(
    ("name", "mode", "checked"),
    [
        ("current", "column", False),
        ("current", "row", True),
        ("row", "column", True),
        ("row", "row", False),
    ],
)
def test_data_and_tensor_parallel_shards_get_the_whole_tensors_scales(name, mode, checked):
    """Types say what splits the operands. Without them, the resource and `kernel_axes` do."""
    mesh, row = make_mesh(data=2, model=2), mode == "row"
    names = None if checked else (sharding.W_TP_AXES, None)[:: 1 if row else -1]

    def local(x, w, q):
        y = dense(x, w, kernel_axes=names, quantizer_set=q)
        return lax.psum(y, "model") if row else y

    specs = (P("data", "model"), P("model")) if row else (P("data"), P(None, "model"))
    out = P("data") if row else P("data", "model")
    mapped = jax.shard_map(
        local, mesh=mesh, in_specs=(*specs, P()), out_specs=out, check_vma=checked
    )
    with sharding.global_shard_guard(None if checked else MeshResource("data", "model")):
        got = jax.jit(step(mapped))(G, X, W, quantizers(name))
    assert_same_up_to_summation(got, on_one_device(name))


def test_the_stages_of_a_pipeline_share_no_scale():
    mesh, q = make_mesh(stage=4), quantizers("current")
    mapped = jax.shard_map(lambda x, w: product(x, w, q), in_specs=P("stage"), out_specs=P("stage"))
    arguments = put(mesh, (X, normal(128, 16)), P("stage"))
    assert not collectives(compiled_on(mesh, MeshResource(pp_resource="stage"), mapped, *arguments))


def test_overlapped_products_take_a_devices_own_shards():
    mesh, q = make_mesh(model=4), quantizers("current")
    arrays = normal(2, 8, 16, seed=1), normal(2, 8, 16), normal(16, 32), normal(32, 16), normal(16)

    def two(x, w, w2, bias):
        options = {"contracting_dims": ((2,), (0,)), "quantizer_set": q}
        h = jnp.sin(dense(x, w, collective_op_set=GATHER, **options))
        return dense(h, w2, bias, collective_op_set=SCATTER, **options)

    specs = P(None, "model"), P(None, "model"), P("model"), P()
    mapped = jax.shard_map(two, in_specs=specs, out_specs=specs[0])
    placed = put(mesh, arrays, (specs[0], *specs))
    ours = compiled_on(mesh, MeshResource(tpsp_resource="model"), step(mapped), *placed)
    assert_same_up_to_summation(ours(*placed), jax.jit(step(two))(*arrays))
    assert {each.dtype for each in collectives(ours, "all-gather")} == {"u8"}


def test_overlapped_products_take_an_empty_batch():
    mlp = te.flax.LayerNormMLP(8, collective_op_sets=(GATHER, SCATTER))
    x, resource = normal(0, 8, 16), MeshResource(tpsp_resource="model")
    with (
        jax.set_mesh(make_mesh(model=4)),
        quantized("current"),
        sharding.global_shard_guard(resource),
    ):
        y, gradients, _ = jax.jit(step(lambda v, x: mlp.apply(v, x)[0]))(x, filled(mlp, x), x)
    assert y.shape == x.shape
    assert not any(np.asarray(leaf).any() for leaf in jax.tree.leaves(gradients))


def test_a_partly_manual_shard_map_gathers_none_of_the_axes_that_it_leaves():
    mesh, q = make_mesh(stage=1, data=2, model=2), quantizers("row")
    names = {"input_axes": (sharding.BATCH_AXES, None), "kernel_axes": (None, sharding.W_TP_AXES)}
    local = functools.partial(dense, quantizer_set=q, **names)
    mapped = jax.shard_map(local, in_specs=P("stage"), out_specs=P("stage"), axis_names={"stage"})
    placed = put(mesh, (G, X, W), (P("data", "model"), P("data"), P(None, "model")))
    ours = compiled_on(mesh, MeshResource("data", "model"), step(mapped), *placed)
    assert_same_up_to_summation(ours(*placed), on_one_device("row")[:3])
    assert not collectives(ours, "all-gather")


def test_it_needs_no_jit():
    specs = {"in_specs": (P("data"), P(), P()), "out_specs": P("data")}
    y = jax.shard_map(product, mesh=make_mesh(data=4), **specs)(X, W, quantizers("current"))
    assert_same_up_to_summation(y, on_one_device("current")[0])


def test_where_a_product_cannot_be_overlapped_the_partitioner_runs_it():
    """Inside a partly manual shard_map, with a stored gated kernel, and for a single token."""
    overlapped = functools.partial(dense, collective_op_set=GATHER)
    gated = te.quantize_kernel(W.reshape(32, 2, 8), RECIPES["current"], emulate=True)
    specs = {"in_specs": (P("data"), P()), "out_specs": P("data"), "axis_names": {"data"}}

    def run(product, mapped):
        return step(mapped)(G, X, W), product(X, gated), product(X[:1], W)

    resource = MeshResource("data", tpsp_resource="model")
    with jax.set_mesh(make_mesh(data=2, model=2)), sharding.global_shard_guard(resource):
        got = jax.jit(lambda: run(overlapped, jax.shard_map(overlapped, **specs)))()
    assert_same_up_to_summation(got, jax.jit(lambda: run(dense, dense))())


@pytest.mark.parametrize("checked", [False, True])
def test_each_shard_drops_its_own_values_but_an_example_skips_a_branch_whole(checked):
    x, rows = np.ones((32, 2, 16), np.float32), P("data", "tokens")
    skipping = Layer(hidden_dropout=0, attention_dropout=0, drop_path=0.5)
    modules = skipping, skipping.clone(hidden_dropout=0.5, drop_path=0)
    variables = filled(skipping, x)

    @jax.shard_map(in_specs=rows, out_specs=rows, check_vma=checked)
    def run(x):
        return [module.apply(variables, x, rngs={"dropout": KEY}) == x for module in modules]

    resource = MeshResource("data", cp_resource="tokens")
    with jax.set_mesh(make_mesh(data=2, tokens=2)), sharding.global_shard_guard(resource):
        skipped, dropped = map(np.asarray, jax.jit(run)(x))
    assert (skipped == skipped[:, :1, :1]).all()
    assert (skipped[:16] != skipped[16:]).any()
    assert len(np.unique(dropped.reshape(2, 16, 2, 16).swapaxes(1, 2).reshape(4, -1), axis=0)) == 4


def split_kernel(kernel, spec):
    """The product of a stored kernel, whose features `shard_map` splits."""
    with jax.set_mesh(make_mesh(model=4)):
        specs = te.leaf_shardings(kernel, spec)
        run = jax.shard_map(lambda w: dense(X, w), in_specs=(specs,), out_specs=spec)
        return jax.jit(lambda w: run(w))(jax.device_put(kernel, specs))


def test_shard_map_splits_a_stored_kernel():
    kernel = te.quantize_kernel(W, RECIPES["mxfp8"], emulate=True)
    assert_same_up_to_summation(split_kernel(kernel, P(None, "model")), X @ kernel.dequantize())
    gated = te.quantize_kernel(W.reshape(32, 2, 8), RECIPES["mxfp8"], emulate=True)
    with pytest.raises(ValueError, match="no part of it"):
        split_kernel(gated, P(None, None, "model"))
