"""The routing functions, against loops in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import routing_oracle as oracle
from narrowcast.jax.permutation import sort_chunks_by_index, token_combine, token_dispatch
from narrowcast.jax.router import ScoreFunction, fused_moe_aux_loss, fused_topk_with_score_function
from support import normal


def close(got, want):
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=2e-6)


def pulled(function, g, *operands):
    """The result and its gradients, from one compilation."""

    def run(g, *operands):
        y, pullback = jax.vjp(function, *operands)
        return y, *pullback(g)

    return jax.jit(run)(g, *operands)


@pytest.mark.parametrize(("tokens", "align"), [(0, None), (8, 4)])
def test_there_and_back(tokens, align):
    mask, x, p = oracle.mask_of(tokens, 5), normal(tokens, 7), normal(tokens, 5)
    (token, expert), routed = oracle.permuted(mask), int(mask.sum())
    dispatch = jax.jit(lambda x, mask, p: token_dispatch(x, mask, routed, p, align))
    rows, probs, _, offsets, counts = dispatch(
        *(a.reshape(2, tokens // 2, a.shape[1]) for a in (x, mask, p))
    )
    assert counts.tolist() == [-(-n // (align or 1)) * (align or 1) for n in mask.sum(0)]
    at = np.arange(routed) + (np.asarray(offsets)[expert] if align else 0)
    want = np.zeros((len(rows), 8), np.float32)
    want[at] = np.column_stack([x[token], p[token, expert]])
    assert np.array_equal(np.column_stack([rows, probs]), want)

    def both_ways(x, p):
        rows, probs, row_map, offsets, _ = token_dispatch(x, mask, routed, p, align)
        return token_combine(rows * probs[:, None], row_map, p, offsets)

    g, total = normal(tokens, 7, seed=1), (p * p * mask).sum(1, keepdims=True)
    wanted = x * total, g * total, 2 * p * mask * (g * x).sum(1, keepdims=True)
    for got, want in zip(pulled(both_ways, g, x, p), wanted, strict=True):
        close(got, want)


def test_chunks():
    x, order, sources = normal(6, 3), np.array([2, 1, 0]), [2, 3, 4, 5, 0, 1]
    sort = jax.jit(lambda x, sizes: sort_chunks_by_index(x, sizes, order))
    y, row_map = sort(x, np.array([2, 0, 4]))
    assert np.array_equal(y, x[sources])
    assert np.array_equal(jax.jit(token_combine)(y, row_map), x)
    assert np.array_equal(pulled(lambda x: sort(x, np.array([2, 0, 4]))[0], y, x)[1], x)
    assert np.array_equal(sort(x, np.array([1, 0, 4]))[0], [*x[1:5], x[0], 0 * x[0]])
    assert np.isnan(sort(x, np.array([3, 0, 4]))[0]).all()
    with pytest.raises(ValueError, match="sum to the 6 rows"):
        sort_chunks_by_index(x, [3, 0, 4], order)


@pytest.mark.parametrize("options", oracle.ROUTERS[2::2])
def test_router(options):
    x, g = normal(6, 12), normal(6, 12, seed=1)
    probs, slope = pulled(lambda x: fused_topk_with_score_function(x, *options)[0], g, x)
    close(probs, oracle.top_k(x.astype(float), *options)[0])
    close(slope, oracle.gradient(lambda x: oracle.top_k(x, *options)[0], x.astype(float), g))


def test_aux_loss():
    def loss(x):
        scores, mask = fused_topk_with_score_function(
            x, 3, score_function=ScoreFunction.SIGMOID, compute_aux_scores=True
        )
        return fused_moe_aux_loss(scores, mask.sum(0), 3, 5.0)

    x = normal(6, 12).astype(float)
    weights = (x >= np.sort(x)[:, -3:-2]).sum(0) * 5 * 12 / (3 * 6**2)
    value, slope = pulled(loss, 1.0, x)
    close(value, oracle.aux_scores(x, "sigmoid").sum(0) @ weights)
    close(slope, oracle.gradient(lambda x: oracle.aux_scores(x, "sigmoid"), x, weights))


def _layer(x, logits):
    probs, mask = fused_topk_with_score_function(logits, 2)
    rows, _, row_map, _, _ = token_dispatch(x, mask, 2 * len(x))
    return token_combine(rows, row_map, probs * jnp.arange(6.0)[None])


@pytest.mark.parametrize(
    "how", ["vmap", "shard_map", pytest.param("Explicit", marks=pytest.mark.backend)]
)
def test_under_transformations(how):
    x, logits, g = normal(8, 4), normal(8, 6), normal(8, 4, seed=1)

    def total(logits):
        return (oracle.top_k(logits, *oracle.ROUTERS[0])[0] * np.arange(6)).sum(1, keepdims=True)

    wide, layer, operands = logits.astype(float), _layer, (g, x, logits)
    wanted = x * total(wide), g * total(wide), oracle.gradient(total, wide, (g * x).sum(1)[:, None])
    if how == "vmap":
        layer, operands = jax.vmap(_layer), [a.reshape(2, 4, -1) for a in operands]
    else:
        mesh = jax.make_mesh((2,), ("dp",), (getattr(AxisType, how, AxisType.Auto),))
        operands = jax.device_put(operands, jax.NamedSharding(mesh, P("dp")))
    if how == "shard_map":
        layer = jax.shard_map(_layer, mesh=mesh, in_specs=P("dp"), out_specs=P("dp"))
    for got, want in zip(pulled(layer, *operands), wanted, strict=True):
        close(np.reshape(np.asarray(got), want.shape), want)
