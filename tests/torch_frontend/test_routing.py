"""The routing functions, against loops in NumPy. `narrowcast check`'s cases cover the kernels."""

import numpy as np
import pytest
import torch

import narrowcast as nc
import narrowcast.torch as te
import routing_oracle as oracle
from narrowcast.cli.bench import permutation as bench
from narrowcast.torch import _routing, permutation, router
from narrowcast_core.layers import routing
from support import normal


def leaf(*shape, seed=0):
    return torch.tensor(normal(*shape, seed=seed), requires_grad=True)


def close(got, want):
    np.testing.assert_allclose(got.detach().numpy(), want, rtol=1e-5, atol=2e-6)


@pytest.mark.backend
@pytest.mark.parametrize("tokens", [0, 9])
def test_a_mask_there_and_back(tokens):
    mask = oracle.mask_of(tokens, 5)
    token, expert = oracle.permuted(mask)
    x, p = leaf(tokens, 7), leaf(tokens, 5)
    rows, probs, row_map = te.moe_permute_with_probs(x, p, torch.tensor(mask), len(token) + 2)
    assert torch.equal(rows, torch.cat([x[token], torch.zeros(2, 7)]))
    assert torch.equal(probs, torch.cat([p[token, expert], torch.zeros(2)]))
    g, to_probs = leaf(*rows.shape, seed=1), leaf(len(probs))
    dx, dp = torch.autograd.grad((rows, probs), (x, p), (g, to_probs))
    close(dx, oracle.summed(g.detach().numpy()[:-2], token, tokens))
    assert torch.equal(dp[token, expert], to_probs[:-2])
    assert not dp[~mask].any()

    y = torch.cat([g[:-2], torch.full((2, 7), torch.nan)])  # Spare rows are never read.
    for weights in None, p:
        got = te.moe_unpermute(y, row_map, weights, x.shape)
        terms = y[:-2] if weights is None else y[:-2] * p[token, expert, None]
        want = torch.zeros_like(x).index_add(0, torch.tensor(token), terms)
        leaves = (y,) if weights is None else (y, p)
        torch.testing.assert_close(got, want)
        torch.testing.assert_close(*(torch.autograd.grad(z, leaves, x) for z in (got, want)))


@pytest.mark.parametrize("kept", [0, 7])
def test_indices_there_and_back(kept):
    index = torch.tensor([[3, 0], [-1, 3], [1, 1], [900, 0], [0, 3]])
    order = torch.tensor([1, 7, 8, 4, 5, 0, 3, 9, 6])[: kept or None]
    x, p = leaf(5, 3).bfloat16(), leaf(5, 2)
    rows, row_map = te.moe_permute(x, index, kept, map_type="index")
    assert len(rows) == (kept or 10)
    assert torch.equal(rows[: len(order)], x[order // 2])
    got = te.moe_unpermute(rows, row_map, map_type="index", probs=p)
    want = torch.zeros(5, 3).index_add(0, order // 2, x[order // 2] * p.view(-1, 1)[order])
    assert torch.equal(got, want.bfloat16())


@pytest.mark.parametrize("align", [1, 4])
def test_padding(align):
    mask, x, p = torch.tensor(oracle.mask_of(9, 5)), leaf(9, 7), leaf(9, 5)
    rows, probs, row_map, offsets, sizes = te.moe_permute_and_pad_with_probs(
        x, p, mask.int(), mask.sum(0), align
    )
    assert sizes.tolist() == [-(-n // align) * align for n in mask.sum(0).tolist()]
    assert (offsets is None) == (align == 1)
    both = torch.cat([rows, probs[:, None]], 1)
    for e, part in enumerate(both.split(sizes.tolist())):
        want = torch.cat([x, p[:, e, None]], 1)[mask[:, e]]
        assert torch.equal(part, torch.cat([want, torch.zeros(len(part) - len(want), 8)]))
    got = te.moe_unpermute(rows, row_map, p, pad_offsets=offsets)
    want = x * (p * mask).sum(1, keepdim=True)
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(z, (x, p), x) for z in (got, want)))


def test_chunks():
    x, p, sizes, order = leaf(9, 3), leaf(9), [2, 0, 4, 3], [3, 1, 0, 2]
    got = te.moe_sort_chunks_by_index_with_probs(x, p, torch.tensor(sizes), torch.tensor(order))
    want = tuple(torch.cat([z.split(sizes)[i] for i in order]) for z in (x, p))
    assert all(map(torch.equal, got, want))
    assert all(map(torch.equal, *(torch.autograd.grad(z, (x, p), (x, p)) for z in (got, want))))
    nothing = torch.zeros(2, dtype=torch.int32), torch.tensor([1, 0])
    assert te.moe_sort_chunks_by_index(x[:0], *nothing).shape == (0, 3)


@pytest.mark.parametrize(
    ("cast", "kept"),
    [
        (nc.Cast("e4m3"), True),
        (nc.Cast("e5m2", (1, 16), "pow2"), True),
        (nc.Cast("e2m1", (1, 16), "nvfp4"), True),
        (nc.Cast("e4m3", (4, 16)), False),
    ],
)
def test_quantized_tokens_move_as_codes(cast, kept):
    x = te.QuantizedTensor(nc.quantize(leaf(9, 40).detach(), cast)).requires_grad_()
    mask = oracle.mask_of(9, 5)
    rows, _ = te.moe_permute(x, torch.tensor(mask), mask.sum() + 1)
    assert isinstance(rows, te.QuantizedTensor) == kept
    want = torch.cat([x.dequantize()[oracle.permuted(mask)[0]], torch.zeros(1, 40)])
    assert torch.equal(rows.float(), want)
    rows.backward(torch.ones(rows.shape))
    close(x.grad[:, 0], mask.sum(1))


def test_wrong_arguments_are_named():
    x, p, mask = leaf(4, 3), leaf(4, 2), torch.ones(4, 2, dtype=torch.bool)
    rows, row_map = te.moe_permute(x, mask, 8)
    top, two = router.fused_topk_with_score_function, torch.tensor([1, 0])
    for message, function, *arguments in [
        ("sends 8 tokens", te.moe_permute, x, mask, 7),
        ("num_out_tokens must", te.moe_permute, x, mask),
        ("the map has 3", te.moe_permute, x, mask[:3], 8),
        ("must be integers", te.moe_permute, x, p, 0, -1, "index"),
        ("must have shape", te.moe_permute_with_probs, x, x, mask, 8),
        ("sums of routing_map", te.moe_permute_and_pad_with_probs, x, p, mask, two, 4),
        ("names 8 rows", te.moe_unpermute, rows[:7], row_map),
        ("restore_shape", te.moe_unpermute, rows, row_map, None, (8, 3)),
        ("sum to the 4 rows", te.moe_sort_chunks_by_index, x, torch.tensor([5, -1]), two),
        ("each chunk once", te.moe_sort_chunks_by_index, x, two + two + 1, two * 0),
        ("more than the 3", top, x, 4),
        ("must divide", top, x, 1, False, 2, 1),
        ("go together", top, x, 1, False, 3),
        ("expert_bias needs", top, x, 1, False, None, None, None, "softmax", x[0]),
        ("multiple of the 2", router.fused_moe_aux_loss, x, two, 4, 2, 1, 1.0),
    ]:
        with pytest.raises(ValueError, match=message):
            function(*arguments)


def test_wrong_values_that_the_host_cannot_read_give_nan(monkeypatch):
    monkeypatch.setattr(permutation, "_readable", lambda _: False)
    x, order = leaf(4, 3), torch.tensor([1, 0])
    back = te.moe_unpermute(*te.moe_permute(x, torch.ones(4, 2), 7))
    assert torch.equal(back[:3], 2 * x[:3])
    assert back[3].isnan().all()
    for sizes in [5, -1], [3, 2], [2**40, 0]:
        assert te.moe_sort_chunks_by_index(x, torch.tensor(sizes), order).isnan().all()


@pytest.mark.parametrize("options", oracle.ROUTERS)
def test_router(options):
    logits, g, (*rule, bias) = leaf(6, 12), normal(6, 12, seed=1), options
    wide, bias = logits.detach().double().numpy(), None if bias is None else torch.tensor(bias)
    probs, mask = router.fused_topk_with_score_function(logits.view(2, 3, 12), *rule, bias)
    want, chosen = oracle.top_k(wide, *options)
    close(probs, want.reshape(2, 3, 12))
    assert mask.view(6, 12).tolist() == chosen.tolist()
    slope = oracle.gradient(lambda x: oracle.top_k(x, *options)[0], wide, g)
    close(torch.autograd.grad(probs, logits, torch.tensor(g).view(2, 3, 12))[0], slope)

    buffer = torch.empty(6, rule[0], dtype=torch.int16)
    assert (
        router.fused_topk_with_score_function(logits, *rule, bias, topk_indices=buffer)[1] is buffer
    )
    few, indices, _ = _routing.top_k(logits, bias, routing.router(rule[0], rule[5], *rule[1:5]))
    assert indices.tolist() == buffer.tolist()
    close(few, np.take_along_axis(want, indices.numpy(), 1))
    close(torch.autograd.grad(few, logits, torch.tensor(g).gather(1, indices.long()))[0], slope)


@pytest.mark.parametrize("function", ["softmax", "sigmoid", "sqrtsoftplus"])
def test_aux_loss_and_odd_logits(function):
    logits = leaf(6, 12)
    wide = logits.detach().double().numpy()
    mask, scores = router.fused_compute_score_for_moe_aux_loss(logits, 3, function)
    assert torch.equal(mask, logits >= logits.topk(3).values[:, -1:])
    close(scores, oracle.aux_scores(wide, function))
    weights = mask.sum(0).numpy() * 5 * 12 / (3 * 6**2)
    loss = router.fused_moe_aux_loss(scores, mask.sum(0), 6, 12, 3, 5.0)
    close(loss, oracle.aux_scores(wide, function).sum(0) @ weights)
    assert loss == router.fused_moe_aux_loss(scores, mask.sum(0), torch.tensor(6), 12, 3, 5.0)
    loss.backward()
    close(logits.grad, oracle.gradient(lambda x: oracle.aux_scores(x, function), wide, weights))
    mask, scores = router.fused_compute_score_for_moe_aux_loss(logits[:0], 3, function)
    assert router.fused_moe_aux_loss(scores, mask.sum(0), 0, 12, 3, 5.0) == 0

    odd = torch.tensor([[value, 0, 0, 0] for value in (torch.nan, torch.inf, -torch.inf)])
    probs, mask = router.fused_topk_with_score_function(
        odd.requires_grad_(), 2, score_function=function
    )
    probs.backward(leaf(3, 4))
    assert mask.sum(1).tolist() == [2, 2, 2]
    assert probs[:2][mask[:2]].isnan().all()
    assert probs[2].tolist() == [0, 0.5, 0.5, 0]
    assert odd.grad.isfinite().all(1).tolist() == [False, False, True]


def test_the_benchmarks_variants_agree():
    there, back = bench.workloads((8, 4, 5, 2), "float32")
    for each in there, back:
        *results, copy = (build().step() for build in each.variants.values())
        assert 2 * copy.nbytes == each.moved == (8 + 16) * 4 * 4
        for result in results[1:]:
            torch.testing.assert_close(result[0] if each is there else result, results[0])


def test_one_graph_serves_every_batch():
    def layer(x, logits, sizes, order):
        probs, mask = router.fused_topk_with_score_function(logits, 2, False, 2, 1, 1.5, "sigmoid")
        rows, each, row_map = te.moe_permute_with_probs(x, probs, mask, 2 * len(x))
        rows, each = te.moe_sort_chunks_by_index_with_probs(rows, each, sizes, order)
        y = te.moe_unpermute(rows * each[:, None], row_map, probs, x.shape)
        return y + router.fused_moe_aux_loss(probs, mask.sum(0), len(x), 6, 2, 0.1)

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for tokens in 7, 11:
        x, logits = leaf(tokens, 3), leaf(tokens, 6)
        for t in x, logits:
            torch._dynamo.mark_dynamic(t, 0)
        given = x, logits, torch.tensor([tokens - 1, tokens + 1]), torch.tensor([1, 0])
        with torch._dynamo.config.patch(error_on_recompile=True):
            both = compiled(*given), layer(*given)
        torch.testing.assert_close(*both)
        torch.testing.assert_close(*(torch.autograd.grad(y, (x, logits), x) for y in both))
