"""Cached decoding matches the full pass, and a full cache loses nothing."""

import contextlib
import itertools

import pytest
import torch

import narrowcast.torch as te
from narrowcast.torch.attention import CacheFullError
from torch_attention_support import on_kernel
from torch_support import randn

STEPS = [
    {"a": 5, "b": 2},
    {"a": 1, "b": 1, "c": 4},
    {"c": 1, "a": 1},
    {"d": 6, "a": 0, "c": 2},
    {"d": 1, "a": 1, "c": 1},
    {"b": 3},
]
"""Sequences join, change places, pause and leave; "b" comes back as a new one."""
PAGED = {"is_paged": True, "page_size": 2, "total_num_pages": 12}


def attention(**options):
    return te.DotProductAttention(4, (8, 16), 2, attn_mask_type="padding_causal", **options)


def cache_of(**options):
    return te.InferenceParams(3, 8, 2, 8, torch.float32, 16, **options)


class Decoder:
    """Feeds layers through a cache, and compares each step with a pass over the whole history."""

    def __init__(self, cache, layers, layout="bshd", call=lambda layer: layer, **arguments):
        self.cache, self.layout, self.arguments = cache, layout, arguments
        self.layers = [(layer, call(layer)) for layer in layers]
        self.history, self.seeds = {}, itertools.count()

    def step(self, counts, context=contextlib.nullcontext):
        self.cache.pre_step(counts)
        self.history = {name: self.history.get(name, []) for name in counts}
        before = [sum(len(part[0]) for part in parts) for parts in self.history.values()]
        assert self.cache.get_seqlens_pre_step().tolist() == before + [0] * (3 - len(before))
        for name, n in counts.items():
            shapes = (n, 4, 8), (n, 2, 8), (n, 2, 16)
            self.history[name].append([randn(*shape, seed=next(self.seeds)) for shape in shapes])
        new = list(zip(*(parts[-1] for parts in self.history.values()), strict=True))
        for layer, call in self.layers:
            inputs = [self.batch(x, torch.nan) * layer.layer_number for x in new]
            with context():
                out = call(
                    *inputs, qkv_format=self.layout, inference_params=self.cache, **self.arguments
                )
            want = [self.full_pass(layer, name)[n:] for name, n in zip(counts, before, strict=True)]
            torch.testing.assert_close(out, self.batch(want, 0))

    def batch(self, parts, fill):
        if self.layout == "thd":
            return torch.cat(parts)
        return torch.nn.utils.rnn.pad_sequence(parts, self.layout == "bshd", fill)

    def full_pass(self, layer, name):
        whole = (torch.cat(x)[:, None] for x in zip(*self.history[name], strict=True))
        inputs = (x * layer.layer_number for x in whole)
        return layer(*inputs, attn_mask_type="causal", **self.arguments)[:, 0]


@pytest.mark.parametrize("kernel", ["chunked", "varlen"])
@pytest.mark.parametrize("layout", ["bshd", "sbhd", "thd"])
@pytest.mark.parametrize("options", [{}, PAGED], ids=["plain", "paged"])
def test_decoding_matches_the_full_pass(options, layout, kernel):
    windowed = attention(layer_number=2, window_size=(2, 0), softmax_type="off-by-one")
    decoder = Decoder(cache_of(**options), [attention(layer_number=1), windowed], layout)
    with torch.inference_mode():
        for counts in STEPS:
            decoder.step(counts, lambda: on_kernel(kernel))
    decoder.cache.reset()
    decoder.history.clear()
    decoder.step({"b": 2}, lambda: on_kernel(kernel))


def test_with_alibi_and_sizes_left_out():
    decoder = Decoder(te.InferenceParams(3, 8), [attention()], core_attention_bias_type="alibi")
    for counts in STEPS:
        decoder.step(counts)


def test_compiled():
    torch.compiler.reset()
    decoder = Decoder(
        cache_of(**PAGED), [attention()], call=torch.compile(fullgraph=True, backend="eager")
    )
    for counts in {"a": 3, "b": 2}, {"a": 1, "b": 1}:
        decoder.step(counts, torch.no_grad)
    with torch.compiler.set_stance("fail_on_recompile"):
        for _ in range(3):
            decoder.step({"a": 1, "b": 1}, torch.no_grad)


def test_gradients_reach_earlier_steps():
    layer, cache = attention(), cache_of()
    inputs = [randn(4, 1, *shape, grad=True) for shape in ((4, 8), (2, 8), (2, 16))]
    for rows in slice(0, 3), slice(3, 4):
        cache.pre_step({0: rows.stop - rows.start})
        out = layer(*(x[rows] for x in inputs), inference_params=cache)
    full = layer(*inputs, attn_mask_type="causal")[3:]
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), inputs) for y in (out, full)))


@pytest.mark.parametrize(
    ("options", "counts", "message"),
    [
        ({}, {"b": 1, "a": 4}, "'a' would have 9 tokens, and max_sequence_length=8"),
        ({}, {"a": 1, "c": 1, "d": 1, "e": 1}, "4 sequences, and max_batch_size=3"),
        (PAGED | {"total_num_pages": 5}, {"a": 1, "c": 5}, "needs 6 pages.*total_num_pages=5"),
    ],
)
def test_a_full_cache_loses_nothing(options, counts, message):
    decoder = Decoder(cache_of(**options), [attention()])
    decoder.step({"a": 5, "b": 2})
    with pytest.raises(CacheFullError, match=message):
        decoder.cache.pre_step(counts)
    assert decoder.cache.sequences == {"a": 5, "b": 2}
    decoder.step({"a": 1, "b": 1})


def test_a_layer_that_missed_a_step_refuses_until_the_sequence_ends():
    decoder = Decoder(cache_of(), [attention()])
    decoder.step({"a": 2, "b": 2})
    decoder.cache.pre_step({"a": 0, "b": 1})
    decoder.cache.pre_step({"a": 0, "b": 1})
    inputs = randn(1, 2, 4, 8), randn(1, 2, 2, 8), randn(1, 2, 2, 16)
    with pytest.raises(RuntimeError, match="layer 1 never stored"):
        attention()(*inputs, inference_params=decoder.cache)
    decoder.step({"c": 3, "a": 1})


def test_misuse():
    layer, cache = attention(qkv_format="bshd"), cache_of()
    q, k, v = randn(1, 2, 4, 8), randn(1, 2, 2, 8), randn(1, 2, 2, 16)
    with pytest.raises(RuntimeError, match="call pre_step"):
        layer(q, k, v, inference_params=cache)
    with pytest.raises(ValueError, match=r"new tokens of sequence 0.*got -1"):
        cache.pre_step({0: -1})
    cache.pre_step({0: 2})
    cache.allocate_memory(1)
    with pytest.raises(ValueError, match="announced 1 rows of up to 2 tokens"):
        layer(q[:, :1], k[:, :1], v[:, :1], inference_params=cache)
    with pytest.raises(ValueError, match=r"layer 1 has \(2, 8, 16, torch.float16\)"):
        layer(q.half(), k.half(), v.half(), inference_params=cache)
    layer(q, k, v, inference_params=cache)
    with pytest.raises(RuntimeError, match="a layer_number of its own"):
        attention(qkv_format="bshd")(q, k, v, inference_params=cache)
    with pytest.raises(ValueError, match="page_size"):
        cache_of(is_paged=True)
