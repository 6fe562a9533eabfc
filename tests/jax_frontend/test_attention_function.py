"""dot_product_attention against a textbook's attention."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, PartitionSpec

import jax_cudnn_model
from attention_oracle import CASES, GROUPS, HEADS, Case, assert_matches, expected
from jax_attention_support import function, run
from narrowcast.jax._attention import kernels
from narrowcast.jax.attention import SequenceDescriptor, dot_product_attention, last_choice
from narrowcast_backends import dispatch
from narrowcast_core.attention import plain
from support import normal


@pytest.fixture
def patch(monkeypatch):
    """For what tracing reads, so nothing that was traced under another value may be reused."""
    from narrowcast.jax.attention import _attend

    _attend.clear_cache()
    yield monkeypatch.setattr
    _attend.clear_cache()


def assert_close(got, want):
    np.testing.assert_allclose(got, want, rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("no mask", "lengths"),
        ("bottom right", "lengths"),
        ("padding", "lengths"),
        ("padding top left", "offsets"),
        ("padding bottom right", "mask"),
        ("padding alibi", "segments"),
        ("post-scale bias", "lengths"),
    ],
)
def test_matches_the_oracle(name, form):
    assert_matches(CASES[name], *run(CASES[name], form))


@pytest.mark.parametrize(
    ("name", "form"),
    [("both sides", "lengths"), ("pre-scale bias", "lengths"), ("padding causal", "segments")],
)
def test_in_chunks(name, form, patch):
    patch(plain, "CHUNK", 3)
    assert_matches(CASES[name], *run(CASES[name], form))


HALF = 2**-8
"""Of an array's largest value: a few roundings to float16."""
on_a_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="tests/gpu runs the kernel")


@on_a_cpu
@pytest.mark.parametrize(
    "case",
    [
        Case(window=(2, 0), sizes=(12, 4)),
        CASES["no mask"],
        CASES["padding"]._replace(softmax="vanilla"),
        CASES["arbitrary"],
        Case("causal_bottom_right", keys=(4, 4, 4), bias="pre_scale_bias"),
    ],
    ids=["window", "no mask", "padding", "arbitrary", "bias"],
)
def test_on_cudnn(case, patch):
    jax_cudnn_model.install(patch)
    assert_matches(case, *run(case, dtype=np.float16), HALF)
    assert last_choice().kernel == "cudnn"


@on_a_cpu
def test_cudnn_under_vmap_gives_each_example_its_gradients(patch):
    """The keys and the bias are shared, and the bias is too large for float16."""
    jax_cudnn_model.install(patch)
    case = Case(queries=(6, 6), bias="post_scale_bias")
    (q, k, v, bias, _), grad, _ = case.arrays()
    q, k, v, grad = (x.astype(np.float16) for x in (q, k, v, grad))

    def d_bias(q, grad):
        attend = functools.partial(dot_product_attention, q, k, v, None)
        return jax.vjp(attend, bias + 7e4)[1](grad)[0]

    got = jax.jit(jax.vmap(d_bias))(np.stack([q, q]), np.stack([grad, -grad]))
    want = expected(case)[2][3]
    np.testing.assert_allclose(got, [want, -want], rtol=0, atol=4 * HALF * np.abs(want).max())
    assert last_choice().kernel == "cudnn"


def test_cudnn_does_not_repeat_a_bias(patch):
    jax_cudnn_model.install(patch)
    x, bias = jax.ShapeDtypeStruct((2, 6, 4, 8), jnp.bfloat16), normal(1, 4, 6, 6)
    attend = functools.partial(dot_product_attention, attn_mask_type="padding")
    jax.eval_shape(attend, x, x, x, np.zeros((2, 1, 6, 6), bool), bias)
    assert "repeat the bias" in last_choice().declined["cudnn"]


def test_lowers_to_cudnn_on_an_h100(patch):
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    patch(cudnn, "check_cudnn_version", lambda: 91000)
    patch(kernels, "device_of", lambda *_: dispatch.Device("gpu", 0, "sm90"))

    def loss(q, k, lengths):
        given = SequenceDescriptor.from_seqlens(lengths)
        out = dot_product_attention(
            q, k, k, given, attn_mask_type="padding_causal", window_size=(9, 0)
        )
        return out.astype(jnp.float32).sum()

    q, k = (jax.ShapeDtypeStruct((2, 64, h, 16), jnp.bfloat16) for h in (4, 2))
    with dispatch.using(dispatch.Dispatcher(None, None)):
        traced = jax.jit(jax.grad(loss, (0, 1))).trace(q, k, np.array([64, 3]))
    assert last_choice().kernel == "cudnn"
    assert "fmhaSoftmaxBackward" in traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "fmha" not in traced.lower(lowering_platforms=("cpu",)).as_text()


def test_memory_is_linear():
    def temporary(s):
        attend = functools.partial(dot_product_attention, softmax_type="off-by-one")
        x = jax.ShapeDtypeStruct((1, s, 1, 8), jnp.float32)
        step = jax.jit(jax.grad(lambda x: attend(x, x, x).sum()))
        return step.lower(x).compile().memory_analysis().temp_size_in_bytes

    assert temporary(16384) < 16384**2  # A quarter of the logits.


def test_decoding_from_an_offset():
    case = Case(window=(3, 0), bias="alibi")
    (q, k, v, *_), offsets = case.arrays()[0], np.array([0, 5, 2])
    rows = np.arange(3)[:, None], offsets[:, None] + np.arange(2)
    attend = functools.partial(dot_product_attention, window_size=(3, 0), attn_bias_type="alibi")
    assert_close(jax.jit(attend)(q[rows], k, v, query_offset=offsets), expected(case)[0][rows])
    assert str(last_choice()) == "chunked\n  not cudnn: it needs an NVIDIA GPU"


def test_operands_in_one_array():
    @jax.jit
    def three_ways(x):
        return (
            dot_product_attention(x[:, :, 0], x[:, :, 1], x[:, :, 2]),
            dot_product_attention(x[:, :, 0], x[:, :, 1:], None, qkv_layout="bshd_bs2hd"),
            dot_product_attention(x, None, None, qkv_layout="bs3hd"),
        )

    x = normal(2, 5, 3, 2, 8).astype(jnp.bfloat16)
    apart, *together = three_ways(x)
    assert apart.dtype == jnp.bfloat16
    assert all(np.array_equal(out, apart) for out in together)


def test_dropout(patch):
    """With the identity for values, the output is the weights."""
    patch(plain, "CHUNK", 16)
    q, v = normal(3, 32, 2, 8), np.tile(np.eye(32, dtype=np.float32)[:, None], (3, 1, 2, 1))
    attend = functools.partial(dot_product_attention, q, q / 4, attn_mask_type="no_mask")

    @jax.jit
    def step(v, rng):
        dropped, pullback = jax.vjp(lambda v: attend(v, dropout_rate=0.25, dropout_rng=rng), v)
        return attend(v), dropped, *pullback(jnp.ones_like(dropped))

    weights, dropped, grad = map(np.asarray, step(v, jax.random.key(0)))
    kept = dropped != 0
    assert_close(dropped, weights * kept / 0.75)
    assert kept.mean() == pytest.approx(0.75, abs=0.02)
    assert (kept[:, :16] != kept[:, 16:]).any()
    assert_close(grad[..., 0], dropped.sum(1).transpose(0, 2, 1))  # Backward drops the same.


def test_vmap_and_explicit_sharding():
    case = Case("padding_causal", (7, 2, 0, 5))
    (q, k, v, *_), want = case.arrays()[0], expected(case)[0]
    given = SequenceDescriptor.from_seqlens(np.array(case.queries))

    def attend(q, k, v, given):
        return function(case)(q, k, v, None, None, given)[0]

    halves = jax.tree.map(lambda x: x.reshape(2, 2, *x.shape[1:]), (q, k, v, given))
    assert_close(jax.jit(jax.vmap(attend))(*halves).reshape(want.shape), want)
    size = min(jax.device_count(), 2)
    with jax.set_mesh(jax.make_mesh((size,), ("data",), (AxisType.Explicit,))):
        out = jax.jit(attend)(*jax.device_put((q, k, v, given), PartitionSpec("data")))
    assert out.sharding.spec[0] == "data"
    assert_close(out, want)


@pytest.mark.parametrize(("s", "t"), [(0, 3), (3, 0)])
def test_nothing_to_attend(s, t):
    q, k = normal(2, s, HEADS, 8), normal(2, t, GROUPS, 8)
    out, largest = dot_product_attention(q, k, k, return_max_logit=True)
    np.testing.assert_array_equal(out, np.zeros_like(q), strict=True)
    assert largest.tolist() == [-np.inf] * HEADS


def test_bad_arguments():
    q, k = normal(2, 6, HEADS, 8), normal(2, 6, GROUPS, 8)

    def refused(message, *inputs, **options):
        with pytest.raises((ValueError, TypeError), match=message):
            dot_product_attention(*inputs, **options)

    def refused_padding(message, given, **options):
        refused(message, q, k, k, given, attn_mask_type="padding", **options)

    refused("a multiple of the key's", q[:, :, :5], k, k)
    refused("one dtype", q, k, k.astype(np.float16))
    refused(r"\[b, s, 3, h, d\]", q, None, None, qkv_layout="bs3hd")
    refused("needs a SequenceDescriptor", q, k, k, qkv_layout="thd_thd_thd")
    refused("needs a mask", q, k, k, attn_mask_type="arbitrary")
    refused("needs dropout_rng", q, k, k, dropout_rate=0.1)
    refused("and no offset", q, k, k, softmax_type="learnable")
    refused("does not use it", q, k, k, None, np.zeros((6, 6)), attn_bias_type="no_bias")
    refused("query_offset must be an integer or 2", q, k, k, query_offset=np.arange(3))
    refused_padding("must broadcast", np.zeros((2, 1, 6, 5), bool))
    refused_padding(r"shape \(2,\)", SequenceDescriptor.from_seqlens(np.array([1, 2, 3])))
    refused_padding(r"got \[1, 7\]", SequenceDescriptor.from_seqlens(np.array([1, 7])))
    on_host = jax.device_get(SequenceDescriptor.from_seqlens(np.array([1, 7])))
    refused_padding(r"got \[1, 7\]", on_host)
    overlapping = np.array([[3, 2]] * 2), np.array([[0, 2, 4]] * 2)
    refused_padding("before the next", SequenceDescriptor.from_seqlens_and_offsets(*overlapping))
    with pytest.raises(ValueError, match="integer array with 1 axes"):
        SequenceDescriptor.from_seqlens(np.array([1.5]))
