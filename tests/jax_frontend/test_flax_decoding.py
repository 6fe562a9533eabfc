"""Linen's KV cache."""

import functools

import jax
import numpy as np
import pytest
from flax import nnx
from jax.experimental import checkify

import jax_plain_model as plain
import narrowcast.jax as te
from jax_blocks import (
    BLOCKS,
    KEY,
    PADDED,
    Layer,
    X,
    filled,
    others,
)
from jax_support import assert_equal, assert_same_up_to_summation
from narrowcast.jax import flax as linen


@pytest.mark.parametrize("name", BLOCKS)
def test_cached_decoding_matches_the_full_pass(name):
    (options, _), rest = BLOCKS[name], others(name)
    layer = Layer(**options)
    variables = filled(layer, X, *rest, decode=True)
    want = jax.jit(lambda: layer.apply(variables, X, *rest, True))()

    @jax.jit
    def decode(cache, x):
        return layer.apply(variables | cache, x, *rest, True, True, 6, mutable=["cache"])

    cache, got = {}, []
    for start in 0, 2, 4, 4:
        y, cache = decode({"cache": variables["cache"]} | cache, X[:, start : start + 2])
        got.append(y)
    assert_same_up_to_summation(np.concatenate(got[:3], 1), want)
    assert np.isnan(got[3]).all()  # The cache was full.


def test_lengths_count_from_the_start_of_the_cache():
    module = linen.MultiHeadAttention(4, 2, attn_mask_type="padding_causal")
    lengths = te.attention.SequenceDescriptor.from_seqlens(np.array([6, 4]))
    variables = filled(module, X[:, :1], mask=lengths, decode=True, max_decode_length=6)
    apply = functools.partial(module.apply, mask=lengths, decode=True, mutable=["cache"])
    decode = jax.jit(apply)
    (first, _), cache = decode(variables, X[:, :3])
    (second, _), _ = decode(variables | cache, X[:, 3:])
    want, _ = jax.jit(module.apply)(variables, X, mask=PADDED)
    assert_same_up_to_summation(np.concatenate([first, second], 1), want)


@pytest.mark.parametrize("rows", [1, 2, 6])
def test_the_call_that_makes_the_cache_takes_the_masks_of_later_ones(rows):
    module, mask = linen.MultiHeadAttention(4, 2, attn_mask_type="padding"), PADDED[:, :, :rows]
    variables = filled(module, X[:, :2], None, mask, mask / 2, decode=True, max_decode_length=6)
    assert variables["cache"]["cached_key"].shape == (2, 6, 2, 4)


def test_a_full_cache_raises_where_it_can():
    module = linen.MultiHeadAttention(4, 2, attn_mask_type="padding")
    variables, mask = filled(module, X, mask=PADDED, decode=True), np.zeros((2, 1, 1, 6), bool)
    apply = functools.partial(module.apply, mask=mask, decode=True, mutable=["cache"])
    check = jax.jit(checkify.checkify(apply))
    error, ((y, _), after) = check(variables, X[:, :4])
    assert error.get() is None
    p = variables["params"]
    normed = plain.norm(p["qkv"], X[:, :4])
    assert_same_up_to_summation(y, jax.jit(lambda: plain.attention(p, normed, None, 4, False))())
    message = "the KV cache is full: it holds 6 tokens, and this step needs 8"
    error, ((y, _), full) = check(variables | after, X[:, :4])
    assert message in error.get()
    assert np.isnan(y).all(axis=(0, 2)).tolist() == [False, False, True, True]
    assert_equal(*(c["cache"]["cached_key"][:, :4] for c in (after, full)))
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda x: apply(variables | after, x), X[:, :4])


def test_the_cache_is_split_as_the_input_is_on_an_explicit_mesh():
    module = linen.MultiHeadAttention(4, 2, enable_rotary_pos_emb=True)

    def decode(x):
        variables = module.init(KEY, x, decode=True)
        return module.apply(variables, x[:, :1], decode=True, mutable=["cache"])[1]["cache"]

    with jax.set_mesh(jax.make_mesh((2,), ("data",))):
        cache = jax.eval_shape(decode, jax.device_put(X, jax.P("data")))
    assert cache["cached_key"].sharding.spec == jax.P("data", None, None, None)


def test_errors_of_a_module_that_has_its_variables():
    module = linen.MultiHeadAttention(4, 2)
    variables = filled(module, X, decode=True)
    decode = functools.partial(module.apply, variables, decode=True, mutable=["cache"])
    for call, message in (
        (lambda x: module.apply(variables, x, x + 0), "parameters of self attention"),
        (lambda x: module.apply(variables, x, decode=True), r"mutable=\['cache'\]"),
        (lambda x: decode(x[:1]), "this batch size"),
        (lambda x: decode(x, max_decode_length=9), "made for 6 tokens"),
        (
            lambda x: module.clone(attn_mask_type="no_mask").apply(variables, x, **decode.keywords),
            "sees later ones",
        ),
        (lambda x: te.nnx.LayerNorm(8, rngs=nnx.Rngs(0))(x), "check its in_features"),
    ):
        with pytest.raises(ValueError, match=message):
            jax.eval_shape(call, X)
