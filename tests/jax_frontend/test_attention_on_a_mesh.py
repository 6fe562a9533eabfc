"""Attention with its batch, its heads and its rows split over devices."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_cudnn_model
import narrowcast.jax as te
from attention_oracle import Case, assert_matches
from jax_context_support import dealt, mesh_of, roles, run, sent
from jax_support import assert_same_up_to_summation
from narrowcast.jax._attention import blocks
from narrowcast.jax.attention import (
    CPStrategy,
    ReorderStrategy,
    SequenceDescriptor,
    _attend,
    dot_product_attention,
    inverse_reorder_causal_load_balancing,
    last_choice,
    reorder_causal_load_balancing,
)
from narrowcast_core.attention import plain
from support import normal

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu" or jax.device_count() < 4, reason="needs 4 virtual devices"
)
BALANCED = {"context_parallel_axis": "c", "context_parallel_causal_load_balanced": True}
HALF = 2**-8


@pytest.fixture
def patch(monkeypatch):
    _attend.clear_cache()
    monkeypatch.setattr(plain, "CHUNK", 3)
    yield monkeypatch.setattr
    _attend.clear_cache()


def test_split_by_batch_and_heads_sends_only_the_gradient_of_the_bias(patch):
    case = Case("padding_causal", (7, 4), bias="post_scale_bias")
    results, step = run(case, "unnamed", d=2, t=2)
    assert_matches(case, *results)
    assert set(sent(step)) == {"all-reduce"}


def test_cudnn_with_fewer_groups_than_devices(patch):
    jax_cudnn_model.install(patch)
    case = Case("padding_causal", (6, 3))
    results, step = run(case, "explicit", dtype=np.float16, t=3)
    assert_matches(case, *results, HALF)
    assert (last_choice().kernel, set(sent(step))) == ("cudnn", {"all-reduce"})


def test_a_ring_on_cudnn_sends_only_to_neighbours(patch):
    jax_cudnn_model.install(patch)
    case = Case(queries=(16, 16))
    results, step = run(case, "auto", "balanced", dtype=np.float16, c=4)
    assert_matches(case, *results, HALF)
    # Keys and values go three steps in each pass, and so do their gradients.
    assert (last_choice().kernel, sent(step)) == ("cudnn", {"collective-permute": 3 * 3 * 256})


def test_packed_rows_on_cudnn_inside_a_partly_manual_shard_map(patch):
    jax_cudnn_model.install(patch)
    case = Case("padding_causal", (5, 0, 7), softmax="learnable", sizes=(6, 10))
    results, _ = run(case, "partly", "striped", packed=16, dtype=np.float16, c=2, t=2)
    assert_matches(case, *results, HALF)
    assert last_choice().kernel == "cudnn"


def test_an_all_gather_with_a_mask_and_a_bias(patch):
    case = Case("arbitrary", (8, 8), bias="pre_scale_bias", softmax="learnable", max_logit=True)
    results, step = run(case, "explicit", "", CPStrategy.ALL_GATHER, d=2, c=2)
    assert_matches(case, *results)
    counts, own = sent(step), 2 * 4 * 2 * 8  # A device's keys and values.
    assert counts["reduce-scatter"] == own
    assert 2 * own <= counts["all-gather"] <= 4 * own  # A CPU merges those of the two passes.


def test_padding_and_alibi_inside_shard_map():
    case = Case("padding_causal_bottom_right", (8, 3), (5, 12), window=(4, 0), bias="alibi")
    assert_matches(case, *run(case, "manual", "balanced", c=2, t=2)[0])


@pytest.mark.parametrize(("balanced", "want"), [(True, [9] * 4), (False, [4, 8, 12, 16])])
def test_causal_work(balanced, want, patch):
    """In 64ths of the logits."""
    work = collections.Counter()

    def count(kernel, call, mask, x, rng):
        area = x.query.shape[1] * x.key.shape[1] / 4
        jax.debug.callback(lambda rank: work.update({int(rank): area}), jax.lax.axis_index("c"))
        return blocks.Partial(x.query, x.query[..., 0]), None

    patch(blocks, "attend", count)
    x = normal(1, 16, 1, 2)
    with jax.set_mesh(mesh_of("auto", c=4)), roles("c"):
        dot_product_attention(x, x, x, context_parallel_causal_load_balanced=balanced)
    jax.effects_barrier()
    assert [work[rank] for rank in range(4)] == want


@pytest.mark.parametrize("sizes", [{"d": 2, "t": 2}, {"d": 2, "c": 2}], ids=["heads", "rows"])
def test_each_device_drops_its_own_weights(sizes):
    """With equal logits, and the identity for values, the output shows what was kept."""
    q, v = np.zeros((2, 16, 2, 4), np.float32), np.eye(16, dtype=np.float32)[None, :, None]
    spec = P(*(name if name in sizes else None for name in "dct"))

    @jax.shard_map(in_specs=spec, out_specs=spec, check_vma="c" in sizes)
    def step(q, v):
        options = {"attn_mask_type": "no_mask", "dropout_rate": 0.5}
        attend = functools.partial(dot_product_attention, dropout_rng=jax.random.key(0), **options)
        out, pullback = jax.vjp(lambda v: attend(q, q, v), v)
        return out, *pullback(jnp.ones_like(out))

    with jax.set_mesh(mesh_of("auto", **sizes)), roles(*sizes):
        out, grad = map(np.asarray, jax.jit(step)(q, np.tile(v, (2, 1, 2, 1))))
    assert np.unique(out).tolist() == [0, 1 / 8]
    quarters = out.reshape(2, 2, 8, 2, 2, 8).transpose(0, 1, 3, 4, 2, 5).reshape(16, 64)
    assert len(np.unique(quarters, axis=0)) == 16
    np.testing.assert_allclose(grad[..., 0], out.sum(1).swapaxes(1, 2))  # Backward drops the same.


@pytest.mark.parametrize("packed", [False, True], ids=["whole rows", "packed rows"])
def test_a_transformer_layer_knows_its_positions(packed):
    """Whole rows are inside `shard_map`, and have the relative bias too."""
    sizes = {"hidden_dropout": 0, "attention_dropout": 0, "enable_rotary_pos_emb": True}
    if packed:
        sizes |= {"self_attn_mask_type": "padding_causal", "enable_relative_embedding": False}
    layer = functools.partial(te.flax.TransformerLayer, 8, 8, 2, **sizes)
    x, order = normal(2, 8, 8), dealt(8, 2, "striped" if packed else "balanced")
    ids = np.array([[1, 1, 1, 2, 2, 2, 2, 0], [1] * 8])
    places = np.array([[0, 1, 2, 0, 1, 2, 3, 0], range(8)])
    shapes = jax.eval_shape(layer().init, jax.random.key(0), x)
    params = jax.tree.map(lambda a: normal(*a.shape) / 2, shapes)

    def step(apply, order):
        given = SequenceDescriptor.from_segment_ids_and_pos(ids[:, order], places[:, order])
        y, pullback = jax.vjp(lambda params: apply(params, x[:, order], None, given), params)
        return y[:, np.argsort(order)], pullback(y)

    want, apply = jax.jit(lambda: step(layer().apply, np.arange(8)))(), layer(**BALANCED).apply
    if not packed:
        rows = P("d", "c")
        apply = jax.shard_map(apply, in_specs=(P(), rows, None, rows), out_specs=rows)
    with jax.set_mesh(mesh_of("auto", d=2, c=2)), roles("d"):
        assert_same_up_to_summation(jax.jit(lambda: step(apply, order))(), want)


def test_reordering():
    @jax.jit
    def there_and_back(x):
        for *how, stripe in (ReorderStrategy.DualChunkSwap, None), (ReorderStrategy.Striped, 2):
            y = reorder_causal_load_balancing(x, *how, 3, -1, stripe)
            x = jnp.vstack([y, inverse_reorder_causal_load_balancing(y, *how, 3, 1, stripe)])
        return x

    swapped, striped = (
        [0, 1, 10, 11, 2, 3, 8, 9, 4, 5, 6, 7],
        [0, 1, 6, 7, 2, 3, 8, 9, 4, 5, 10, 11],
    )
    assert there_and_back(np.arange(12)[None])[1:].tolist() == [striped, swapped, [*range(12)]]


def test_what_context_parallelism_refuses():
    def refused(message, f, length=8, **options):
        with pytest.raises((ValueError, TypeError), match=message):
            jax.eval_shape(lambda x: f(x, **options), normal(2, length, 2, 4))

    def attend(x, given=None, **options):
        return dot_product_attention(x, x, x, given, **options)

    def layer(x, **options):
        block = te.flax.TransformerLayer(4, 4, 2, self_attn_mask_type="padding", **BALANCED)
        return block.init(jax.random.key(0), x[:, :, 0], deterministic=True, **options)

    ids, describe = np.ones((2, 8), int), SequenceDescriptor.from_segment_ids_and_pos
    refused("needs a mesh", attend, **BALANCED)
    refused("needs a context_parallel_axis", attend, context_parallel_causal_load_balanced=True)
    refused("one of 'DEFAULT', 'ALL_GATHER', 'RING'", attend, context_parallel_strategy="p2p")
    reorder = functools.partial(reorder_causal_load_balancing, cp_size=2, seq_dim=1)
    refused("multiple of 4 tokens", reorder, 6, strategy=ReorderStrategy.DualChunkSwap)
    refused("multiple of 6 tokens", reorder, strategy=ReorderStrategy.Striped, stripe_size=3)
    with jax.set_mesh(mesh_of("auto", c=4)):
        refused("the mesh's axes are", attend, context_parallel_axis="cp")
        refused("multiple of 4 tokens long; got 6", attend, 6, context_parallel_axis="c")
        refused("multiple of 8 tokens long in all; got 12", attend, 12, **BALANCED)
        refused(
            "only segment_pos", attend, given=describe(ids), attn_mask_type="padding", **BALANCED
        )
        refused("takes no KV cache", layer, decode=True)
        refused("enable_relative_embedding=False", layer, attention_mask=describe(ids, ids))
