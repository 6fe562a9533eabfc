"""Attention with its tokens, or its heads, split among ranks."""

import copy
import functools
import itertools
import pickle

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import narrowcast.torch as te
import torch_flash_model
from attention_oracle import Case
from narrowcast.torch._collectives import TorchCollectives
from narrowcast.torch.attention import _blocks, _varlen
from narrowcast.torch.attention.dot_product_attention import context_parallel as helpers
from narrowcast.torch.attention.rope import apply_rotary_pos_emb
from narrowcast_core.attention import plain
from ranks import Wire, run
from torch_attention_support import on_kernel
from torch_context_support import check, check_dropout, group_for, mine, summed
from torch_support import randn

WHOLE, RAGGED, OTHER = (16, 16), (16, 0, 11, 1), (5, 3, 32, 0)
ON_FLASH = [
    # The case, its layout, and whether a ring takes it.
    (Case(queries=WHOLE, softmax="learnable"), "sbhd", True),
    (Case("no_mask", WHOLE, (32, 32), sizes=(6, 10)), "bshd", True),
    (Case("padding_causal", RAGGED, softmax="learnable"), "thd", True),
    (Case("padding_causal", (8, 0, 16), (8, 0, 16)), "thd", True),
    (Case("padding_causal", RAGGED), "bshd", True),
    (Case("padding", RAGGED, OTHER, softmax="off-by-one"), "thd", True),
    (Case("padding_causal", RAGGED, window=(3, 0)), "thd", False),
    (Case("no_mask", WHOLE, window=(5, 2)), "sbhd", False),
]
ONLY_PLAIN = [
    (Case("arbitrary", WHOLE, bias="pre_scale_bias", max_logit=True), "bshd", True),
    (Case(queries=WHOLE, bias="post_scale_bias"), "sbhd", True),
    (Case("padding_causal", RAGGED, bias="alibi", max_logit=True), "thd", True),
]


def attention(kind, heads=4, groups=2, size=8, **options):
    return te.DotProductAttention(
        heads, size, groups, cp_group=group_for(kind), cp_comm_type=kind, **options
    )


def operands(*tokens, heads=4, groups=2):
    counts = enumerate((heads, groups, groups))
    return [randn(*tokens, n, 8, seed=3 * dist.get_rank() + i, grad=True) for i, n in counts]


def step(layer, x, **arguments):
    out = layer(*x, **arguments)
    return out, *torch.autograd.grad(out, x, randn(*out.shape, seed=99).to(out.dtype))


def _as_on_rocm(patch, forward=_varlen._forward, backward=_varlen._backward):
    """There PyTorch 2.11 has the log-sum-exp as `[sequences, heads, max_q]`."""

    def batched(*given, **options):
        out, lse, *rest = forward(*given, **options)
        rows = lse.tensor_split(given[3][1:].tolist(), 1)[:-1]
        rows = [torch.nn.functional.pad(a, (0, given[5] - a.shape[1]), value=9) for a in rows]
        return out, torch.stack(rows), *rest

    def packed(*given, **options):
        rows = [a[:, :n] for a, n in zip(given[5], given[6].diff(), strict=True)]
        return backward(*given[:5], torch.cat(rows, 1), *given[6:], **options)

    patch(_varlen, "_forward", batched)
    patch(_varlen, "_backward", packed)


def _match_the_oracle(kinds, flash, others):
    plain.CHUNK = 5
    for kind, (case, layout, ring) in itertools.product(kinds, flash + others):
        if ring or "p2p" not in kind:
            with on_kernel("varlen" if (case, layout, ring) in flash else "chunked"):
                check(case, kind, layout)


def _on_two_ranks():
    flash, others = ON_FLASH[:-1], [ON_FLASH[-1], *ONLY_PLAIN]
    _match_the_oracle(["p2p", "all_gather", "a2a"], flash, others)
    case, layout, _ = ON_FLASH[2]
    check(case, "p2p", layout, torch.bfloat16, 2**-5)  # A few roundings of 2**-8.
    _as_on_rocm(pytest.MonkeyPatch().setattr)
    with on_kernel("varlen"):
        check(case, "p2p", layout)


def test_outputs_and_gradients_match_the_oracle_on_two_ranks():
    run(2, _on_two_ranks)


def test_outputs_and_gradients_match_the_oracle_on_four_ranks():
    run(4, _match_the_oracle, ["p2p", "all_gather", "a2a+p2p"], ON_FLASH[2:3], ON_FLASH[:1])


def _costs():
    """By kind: the bytes of each pass, what was saved, the logits formed, and the ring's events."""
    events, found, patch = [], {}, pytest.MonkeyPatch().setattr

    def log(owner, name, event):
        original = getattr(owner, name)

        def logged(*arguments):
            events.append(event)
            return original(*arguments)

        patch(owner, name, logged)

    def counted(*arguments, original=torch_flash_model._sequences):
        for rows, keys, logits in original(*arguments):
            pairs.append((int(logits[0].isfinite().sum()), logits[0].numel()))
            yield rows, keys, logits

    def pack(a):
        saved.append(a)
        return a

    patch(torch_flash_model, "_sequences", counted)
    for owner, name, event in (
        *[(TorchCollectives, "shift", "s"), (TorchCollectives, "wait", "w")],
        *[(_blocks.Forward, "add", "B"), (_blocks.Backward, "add", "B")],
    ):
        log(owner, name, event)
    bounds = torch.tensor([0, 8, 32], dtype=torch.int32)
    for kind in "p2p", "all_gather", "a2a":
        layer, x, saved, pairs = attention(kind, 8, 4), operands(8, heads=8, groups=4), [], []
        events.clear()
        with on_kernel("varlen"):
            keep = torch.autograd.graph.saved_tensors_hooks(pack, lambda a: a)
            with Wire() as forward, keep:
                out = layer(
                    *x, qkv_format="thd", attn_mask_type="padding_causal", cu_seqlens_q=bounds
                )
            work = [sum(each) for each in zip(*pairs, strict=True)]
            with Wire() as backward:
                out.sum().backward()
        kept = max(a.numel() for a in saved)
        found[kind] = forward.bytes(), backward.bytes(), kept, work, "".join(events)
    return found


def test_bytes_memory_balance_and_overlap():
    first, *others = run(4, _costs)
    assert others == [first] * 3
    query, key = 8 * 8 * 8, 8 * 4 * 8  # A rank's elements, of 4 bytes each.
    assert first["p2p"][:3] == (3 * 2 * key * 4, 2 * 3 * 2 * key * 4, query)
    assert first["all_gather"][:3] == (2 * key * 4, (1 + 4) * 2 * key * 4, query)
    assert first["a2a"][:3] == (2 * (query + key) * 4, 2 * (query + key) * 4, query)
    # A quarter of the causal triangles, and of the blocks that they touch: 9 of a rank's 16.
    work = [(8 * 9 // 2 + 24 * 25 // 2) // 4, 9 * (1**2 + 3**2)]
    assert first["p2p"][3] == first["all_gather"][3] == work
    # Keys and values are sent (s) before a step's blocks (B), and waited for (w) after them.
    forward = "ssBBBww" + "ssBBww" * 2 + "BB"
    backward = "ssBBww" + "ssBBssww" + "ssBBwwssww" + "BBwwss" + "Bww"
    assert first["p2p"][4] == forward + backward


def _frameworks_tools():
    bounds = [torch.tensor(each, dtype=torch.int32) for each in ([0, 3, 14], [0, 4, 16])]
    packed = {"cu_seqlens_q": bounds[0], "cu_seqlens_q_padded": bounds[1]}
    for kind in "p2p", "all_gather", "a2a":
        options = {"qkv_format": "thd", "attn_mask_type": "padding_causal"}
        layer, x = attention(kind, attention_dropout=0.3, **options), operands(8)

        def seeded(layer, **more):
            torch.manual_seed(1)
            return step(layer, x, **packed, **more)  # noqa: B023

        want = seeded(layer)
        for same in (
            seeded(copy.deepcopy(layer)),
            seeded(pickle.loads(pickle.dumps(layer))),
            seeded(layer, checkpoint_core_attention=True),
            seeded(functools.partial(checkpoint, layer, use_reentrant=False)),
        ):
            assert_close(same, want, rtol=0, atol=0)
        assert step(layer, operands(0), cu_seqlens_q=bounds[0][:1])[0].shape == (0, 32)
        x[2].data[0, 0, 0] = torch.inf if dist.get_rank() == 0 else 0
        assert not layer.eval()(*x, **packed)[4].isfinite().all()
    saved = [pickle.dumps(layer)]
    dist.broadcast_object_list(saved)
    assert pickle.loads(saved[0])._cp == layer._cp
    return saved[0]


def test_copies_checkpoints_no_tokens_and_infinities():
    layer, x = pickle.loads(run(2, _frameworks_tools)[0]), randn(4, 1, 4, 8)
    call = functools.partial(
        layer, x, x[:, :, :2], x[:, :, :2], qkv_format="sbhd", attn_mask_type="causal"
    )
    with pytest.raises(RuntimeError, match="saved with a cp_group that is not here"):
        call()
    layer.set_context_parallel_group(None)
    assert call().shape == (4, 1, 32)


def _compiled():
    """A compiler that saw both passes gather the keys would do it once, and keep them."""
    layer, x = attention("all_gather"), operands(4, 2)
    with Wire() as traced:
        got = step(torch.compile(layer, fullgraph=True, backend="aot_eager"), x)
    assert layer._met.any()
    with Wire() as eager:
        assert_close(got, step(layer, x), rtol=0, atol=0)
    assert traced == eager
    assert [sent.kind for sent in eager].count("all_gather") == 4


def test_a_whole_graph_sends_the_same_and_still_compares_the_ranks():
    run(1, _compiled)


def _dropout():
    options = {"attention_dropout": 0.5, "attn_mask_type": "no_mask"}
    layers = [attention(kind, 2, 2, 16, **options) for kind in ("p2p", "all_gather", "a2a")]
    layers.append(te.DotProductAttention(4, 16, tp_group=dist.group.WORLD, **options))
    found = [[check_dropout(layer), check_dropout(layer)] for layer in layers]
    tracker, before = te.distributed.CudaRNGStatesTracker(), torch.get_rng_state()
    tracker.add("model-parallel-rng", 7)
    layer = te.DotProductAttention(2, 16, get_rng_state_tracker=lambda: tracker, **options)
    states, first = tracker.get_states(), check_dropout(layer)
    assert not torch.equal(first, check_dropout(layer))
    tracker.set_states(states)
    assert torch.equal(first, check_dropout(layer))
    assert torch.equal(before, torch.get_rng_state())

    layer = te.TransformerLayer(
        16, 16, 2, None, 1e-5, 0.5, 0, drop_path_rate=0.5, attn_input_format="thd"
    )
    layer.set_context_parallel_group(dist.group.WORLD, None, None)
    x, bounds = randn(64, 16), torch.arange(0, 129, 8)
    changed = layer(x, self_attn_mask_type="padding_causal", cu_seqlens_q=bounds) != x
    return found, before, changed.view(16, 64)


def test_dropout_differs_between_ranks_steps_and_blocks_and_is_the_same_in_backward():
    (ours, state, changed), (theirs, other, also_changed) = run(2, _dropout)
    assert torch.equal(changed.any(1), also_changed.any(1))  # Sequences are dropped whole.
    assert 0 < changed.any(1).sum() < 16
    assert not torch.equal(changed, also_changed)
    assert torch.equal(state, other)
    for a, b in zip(ours, theirs, strict=True):
        pieces = torch.stack([*a, *b]).unflatten(3, (2, 8)).permute(0, 2, 3, 1, 4).flatten(0, 2)
        assert len(pieces.unique(dim=0)) == len(pieces)
        assert 0.4 < pieces.float().mean() < 0.6


def _heads_and_tokens():
    """Pairs of ranks share the heads, and the tokens go across the pairs."""
    (tp, cp), share = group_for("a2a+p2p"), dist.get_rank() % 2
    options = {"softmax_type": "learnable", "attn_mask_type": "causal"}
    whole = te.DotProductAttention(12, 8, 2, **options)
    layer = te.DotProductAttention(12, 8, 2, tp_size=2, cp_group=cp, **options)
    x = [randn(8, 2, n, 8, seed=i) for i, n in enumerate((12, 2, 2))]
    own = [helpers.split_for_cp_rank(a, cp).chunk(2, 2)[share] for a in x]
    with pytest.raises(RuntimeError, match="set_tensor_parallel_group"):
        layer(*own, core_attention_bias_type="alibi")
    with pytest.raises(ValueError, match="tp_group has 4 ranks"):
        layer.set_tensor_parallel_group(dist.group.WORLD)
    layer.set_tensor_parallel_group(tp)
    assert (layer.tp_group, layer.cp_group, layer.softmax_offset.partition_dim) == (tp, cp, 0)
    whole.softmax_offset.data = randn(12)
    layer.softmax_offset.data = randn(12).chunk(2)[share]
    want = whole(*x, core_attention_bias_type="alibi").chunk(2, 2)[share]
    got = layer(*own, core_attention_bias_type="alibi")
    assert_close(helpers.gather_from_cp_ranks(got, cp), want)


def _layers():
    """A Transformer layer with RoPE, on a batch that the helpers pad, split and join again."""
    _heads_and_tokens()
    bounds, angles = torch.tensor([0, 11, 11, 16]), te.RotaryPositionEmbedding(4)(32)
    ids, labels, starts = helpers.pad_thd_sequences_for_cp(*[torch.arange(16)[None]] * 2, bounds, 8)
    positions = helpers.generate_positional_ids_for_cp(bounds, 8)
    assert labels.tolist() == [*range(11), *[-100] * 5, *range(11, 16), *[-100] * 3]
    assert (starts.tolist(), positions.tolist()) == ([0, 16, 16, 24], [*range(16), *range(8)])
    held = mine(starts.tolist())
    got = helpers.get_batch_on_this_cp_rank(starts, labels.clamp(min=0)[None], None, positions)
    assert_close(got, (ids[None, held], None, positions[held]))
    got = helpers.get_batch_on_this_cp_rank(None, ids[None], None, None, qvk_format="bshd")
    assert_close(got[0], ids[None, mine([0, 24])])

    packed = {"cu_seqlens_q": bounds, "cu_seqlens_q_padded": starts}
    for kind, layout, shape, dim, arguments in (
        ("p2p", "thd", (24, 16), 0, packed | {"self_attn_mask_type": "padding_causal"}),
        ("a2a+p2p", "sbhd", (16, 2, 16), 0, {}),
        ("a2a", "bshd", (2, 16, 16), 1, {}),
    ):
        layer = te.TransformerLayer(16, 16, 4, 2, 1e-5, 0, 0, attn_input_format=layout)
        for parameter in layer.parameters():
            torch.nn.init.normal_(parameter, std=0.5)
        x, grad = randn(*shape, grad=True), randn(*shape, seed=1)
        leaves, split = (
            [x, *layer.parameters()],
            (group_for(kind), dim, starts if arguments else None),
        )
        want = layer(x, rotary_pos_emb=angles, **arguments)
        layer.set_context_parallel_group(split[0], range(4), None, kind)
        got = layer(helpers.split_for_cp_rank(x, *split), rotary_pos_emb=angles, **arguments)
        got = helpers.gather_from_cp_ranks(got, *split)
        pairs = zip(*(torch.autograd.grad(y, leaves, grad) for y in (got, want)), strict=True)
        for a, b in (got, want), *((summed(a), b) for a, b in pairs):
            assert_close(a, b, rtol=0, atol=2e-5 * max(1, b.abs().max().item()))


def test_layers_with_rope_and_with_tensor_parallelism_match_one_device():
    run(4, _layers)


@pytest.mark.parametrize("layout", ["sbhd", "bshd", "thd"])
@pytest.mark.parametrize("starts", [None, [3, 1]])
def test_rope_turns_a_ranks_tokens_as_it_does_the_whole(layout, starts):
    shape = {"sbhd": (12, 2), "bshd": (2, 12), "thd": (12,)}[layout]
    x, dim = randn(*shape, 2, 8), int(layout == "bshd")
    rotate = functools.partial(
        apply_rotary_pos_emb,
        freqs=te.RotaryPositionEmbedding(8)(15),
        tensor_format=layout,
        start_positions=starts and torch.tensor(starts),
        cu_seqlens=torch.tensor([0, 4, 12]),
    )
    held = torch.tensor([0, 3, 4, 5, 10, 11] if layout == "thd" else [0, 1, 2, 9, 10, 11])
    for rank, index in enumerate([held, torch.tensor([i for i in range(12) if i not in held])]):
        own, want = (a.index_select(dim, index.to(x.device)) for a in (x, rotate(x)))
        assert torch.equal(rotate(own, cp_size=2, cp_rank=rank), want)
    with pytest.raises(ValueError, match="cp_rank must be an integer from 0 to 1; got 2"):
        rotate(own, cp_size=2, cp_rank=2)
    with pytest.raises(ValueError, match="freqs covers 7 positions"):
        rotate(own, freqs=te.RotaryPositionEmbedding(8)(7), cp_size=2)
    with pytest.raises(ValueError, match="multiple of 8"):
        rotate(x.narrow(dim, 0, 3), cp_size=4)


def _refusals():
    last = dist.get_rank() == 3

    def packed(*bounds, **more):
        given = {"cu_seqlens_q": bounds, **more}
        options = {"qkv_format": "thd", "attn_mask_type": "padding_causal"}
        return options | {name: torch.tensor(each) for name, each in given.items()}

    cases = [
        ("p2p", (3, 1), {}, "multiple of 8 tokens long in all; got 12"),
        (
            "p2p",
            (0 if last else 2, 1),
            {},
            r"\[1, 2, 4, 8\] on ranks 0, 1, 2; \[1, 0, 4, 8\] on rank 3",
        ),
        ("a2a+p2p", (3 if last else 2, 1), {}, "same shape of the query"),
        ("a2a", (2, 1), {"attn_mask_type": "no_mask" if last else "causal"}, "same attn_mask_type"),
        ("p2p", (2, 1), {"window_size": (1, 0)}, "window_size; use 'all_gather' or 'a2a'"),
        ("a2a", (4,), packed(0, 4, 16), "at a multiple of 8; pad them"),
        ("p2p", (8,), packed(0, 8), "counts the tokens of all the ranks"),
        ("p2p", (8,), packed(0, 8 + 8 * last, 32), "same cu_seqlens_q on every rank"),
        ("all_gather", (8,), packed(0, 8, 32, cu_seqlens_kv=(0, 16, 32)), "otherwise use 'a2a'"),
        ("p2p", (2, 1), {"inference_params": te.InferenceParams(1, 8)}, "KV cache"),
    ]
    layers = [attention(kind) for kind, *_ in cases]
    with Wire() as wire:
        for layer, (_, tokens, arguments, message) in zip(layers, cases, strict=True):
            with pytest.raises(ValueError, match=message):
                layer(*operands(*tokens), **arguments)
        with pytest.raises(ValueError, match="6 are not a multiple of the 4 ranks"):
            attention("a2a", 6)(*operands(2, 1, heads=6))
        with pytest.raises(ValueError, match="same cp_comm_type"):
            attention("a2a" if last else "p2p")(*operands(2, 1))
        x = operands(2, 1)
        with pytest.raises(ValueError, match="same need for gradients"):
            attention("p2p")(*[a.detach() if last else a for a in x])
    assert not wire
    with pytest.raises(ValueError, match="cp_global_ranks must be None, or the 4 ranks"):
        attention("p2p", cp_global_ranks=[0, 1])
    with pytest.raises(ValueError, match="a list of two"):
        layer.set_context_parallel_group(dist.group.WORLD, None, None, "a2a+p2p")
    store = dist.group.WORLD.get_group_store()
    layer(*x)
    dist.barrier()
    keys = store.num_keys()
    layer(*x)
    assert store.num_keys() == keys  # A call that it has met costs no round trip.


def test_every_rank_is_told_of_bad_sizes_and_disagreements_before_anything_is_sent():
    run(4, _refusals)
