"""DotProductAttention against a textbook's attention, on every route that a CPU can follow."""

import copy
import math

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import narrowcast.torch as te
from attention_oracle import CASES, GROUPS, HEADS, Case, assert_matches, expected
from narrowcast.torch.attention import _chunked, _kernels, last_choice
from narrowcast_core.attention import plain
from narrowcast_core.attention.visibility import located
from torch_attention_support import layer_for, on_kernel, run, tensor
from torch_support import DEVICE, assert_equal, randn, saved_tensors


def layouts(case):
    packed = "padding" in case.mask and "scale" not in case.bias
    return [("bshd", 0), ("sbhd", 0), *[("thd", 0), ("thd", 2)] * packed]


def qkv(s=6, b=2, grad=False):
    return [randn(s, b, h, 8, seed=i, grad=grad) for i, h in enumerate((HEADS, GROUPS, GROUPS))]


def attention(**options):
    return te.DotProductAttention(HEADS, 8, GROUPS, **options)


@pytest.mark.parametrize("name", CASES)
def test_matches_the_oracle(name):
    for layout, gap in layouts(CASES[name]):
        assert_matches(CASES[name], *run(CASES[name], layout, gap))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("as_one_op", [False, True])
def test_in_chunks(name, as_one_op, monkeypatch):
    def one_op(call, x):
        return _chunked._as_one_op(call, located(_chunked.ARITHMETIC, call, x))

    monkeypatch.setattr(plain, "CHUNK", 3)
    if as_one_op:
        monkeypatch.setattr(_chunked, "attend", one_op)
    with on_kernel("chunked"):
        assert_matches(CASES[name], *run(CASES[name], *layouts(CASES[name])[-1]))


VARLEN = ["causal", "no mask", "bottom right", "window", "both sides", "padding", "padding causal"]


@pytest.mark.parametrize("name", [*VARLEN, "padding bottom right"])
def test_on_varlen(name):
    with on_kernel("varlen"):
        for layout, gap in layouts(CASES[name]):
            assert_matches(CASES[name], *run(CASES[name], layout, gap))


def test_varlen_keeps_a_window_wider_than_the_keys():
    case = Case("no_mask", (9, 9), (3, 3), window=(-1, 3), bottom_right=True)
    with on_kernel("varlen"):
        assert_matches(case, *run(case))


def test_on_flex():
    case = CASES["padding alibi"]._replace(softmax="learnable", max_logit=True)
    with on_kernel("flex"):
        assert_matches(case, *run(case, "thd", 2))


@pytest.mark.parametrize("name", ["no mask", "more queries"])
def test_on_expanded_sdpa_without_a_mask(name):
    with on_kernel("sdpa_expanded"):
        assert_matches(CASES[name], *run(CASES[name]))


def test_lengths_may_stand_for_a_padding_mask():
    case = CASES["padding bottom right"]
    q, kv = (tensor(np.cumsum([0, *lengths]), torch.int32) for lengths in case.lengths)
    assert_matches(case, *run(case, cu_seqlens_q=q, cu_seqlens_kv=kv))


def test_padding_may_come_first():
    layer, (q, k, v) = attention(window_size=(2, 0)), qkv()
    mask = (torch.arange(6, device=DEVICE) < 2).expand(2, 1, 1, 6)
    out = layer(q, k, v, mask, attn_mask_type="padding_causal")
    torch.testing.assert_close(out[2:], layer(q[2:], k[2:], v[2:]))
    assert not out[:2].any()


def test_slopes_for_each_packed_sequence():
    layer, (q, k, v), slopes = attention(), qkv(), randn(2, HEADS).abs()
    alibi = {"core_attention_bias_type": "alibi"}
    alone = [
        layer(*(x[:, [i]] for x in (q, k, v)), alibi_slopes=slopes[i], **alibi) for i in (0, 1)
    ]
    torch.testing.assert_close(layer(q, k, v, alibi_slopes=slopes, **alibi), torch.cat(alone, 1))
    packed = layer(
        *(x.transpose(0, 1).flatten(0, 1) for x in (q, k, v)),
        qkv_format="thd",
        attn_mask_type="padding_causal",
        cu_seqlens_q=tensor([0, 6, 12]),
        alibi_slopes=slopes,
        **alibi,
    )
    torch.testing.assert_close(packed, torch.cat(alone)[:, 0])


@pytest.mark.parametrize("softmax_type", ["vanilla", "learnable"])
def test_a_row_that_a_bias_hides_gives_zeros(softmax_type):
    inputs, bias = qkv(grad=True), randn(1, 1, 6, 6)
    bias[..., 3, :] = -math.inf
    layer = attention(softmax_type=softmax_type)
    out = layer(*inputs, core_attention_bias_type="post_scale_bias", core_attention_bias=bias)
    assert not out[3].any()
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(out.sum(), inputs))


@pytest.mark.parametrize("far", [-1e5, 1e5])
def test_a_bias_may_be_too_large_for_the_operands(far):
    inputs, bias = [x.half() for x in qkv()], randn(1, 1, 6, 6).round()
    got, want = (
        attention()(*inputs, core_attention_bias_type="post_scale_bias", core_attention_bias=b)
        for b in (bias + far, bias)
    )
    torch.testing.assert_close(got, want, rtol=0, atol=2**-8)  # A few float16 roundings.


@pytest.mark.parametrize("options", [{}, {"window_size": (2, 0)}, {"attn_mask_type": "arbitrary"}])
def test_nan_stays(options):
    nothing = torch.zeros(6, 6, dtype=torch.bool, device=DEVICE)
    for operand in range(3):
        inputs = qkv()
        inputs[operand][4, 0, 0, 0] = math.nan
        out = attention(**options)(*inputs, nothing)
        assert out[4, 0].isnan().any()
        assert out[:, 1].isfinite().all()
    q, k, v = qkv()
    assert attention(**options)(q, k * math.nan, v, nothing).isnan().all()


def test_scale_and_autocast():
    case = CASES["both sides"]
    inputs = [tensor(x) for x in case.arrays()[0][:3]]
    with torch.autocast(DEVICE.type, torch.bfloat16):
        out = layer_for(case, "bshd", softmax_scale=0.5)(*inputs)
    assert out.dtype == torch.bfloat16
    want = tensor(expected(case, 0.5)[0], torch.float32).flatten(2)
    torch.testing.assert_close(out.float(), want, rtol=0, atol=0.04)  # A few bfloat16 roundings.


@pytest.mark.parametrize(("s", "t", "b"), [(0, 3, 2), (3, 0, 2), (3, 3, 0)])
def test_nothing_to_attend(s, t, b):
    q, (_, k, v) = qkv(s, b, grad=True)[0], qkv(t, b, grad=True)
    out, largest = attention(return_max_logit=True)(q, k, v)
    assert_equal(out, q.new_zeros(s, b, HEADS * 8))
    assert largest.tolist() == [-math.inf] * HEADS
    assert not any(grad.any() for grad in torch.autograd.grad(out.sum(), (q, k, v)))


@pytest.mark.parametrize("options", [{}, {"window_size": (40, 40)}])
def test_dropout(options, monkeypatch):
    """With the identity for values, the output is the weights."""
    monkeypatch.setattr(plain, "CHUNK", 16)
    layer = te.DotProductAttention(2, (8, 32), 2, 0.25, "bshd", "no_mask", **options)
    q, k = randn(3, 32, 2, 8), randn(3, 32, 2, 8, seed=1)
    v = torch.eye(32, device=DEVICE)[None, :, None].repeat(3, 1, 2, 1).requires_grad_()
    torch.manual_seed(0)
    dropped = layer(q, k, v)
    weights, kept = layer.eval()(q, k, v), dropped != 0
    torch.testing.assert_close(dropped, weights * kept / 0.75)
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.02)
    assert not torch.equal(kept[:, :16], kept[:, 16:])
    (grad,) = torch.autograd.grad(dropped.sum(), v)  # Backward drops the same weights.
    torch.testing.assert_close(grad[..., 0], dropped.view(3, 32, 2, 32).sum(1).transpose(1, 2))


def test_checkpoints_change_nothing():
    def step(call):
        torch.manual_seed(0)
        out = call(layer, *inputs)
        return out, torch.autograd.grad(out.square().sum(), [*inputs, layer.softmax_offset])

    layer, inputs = attention(attention_dropout=0.3, softmax_type="learnable"), qkv(grad=True)
    want = step(lambda f, *xs: f(*xs))
    assert_equal(step(lambda f, *xs: f(*xs, checkpoint_core_attention=True)), want)
    assert_equal(step(lambda f, *xs: checkpoint(f, *xs, use_reentrant=False)), want)
    saved = saved_tensors(lambda: layer(*inputs, checkpoint_core_attention=True))
    assert not any(x.shape[-2:] == (6, 6) for x in saved)


def test_a_reentrant_checkpoint_asks_for_the_same_kernel(monkeypatch):
    """Another kernel would drop other weights in backward."""
    layer, calls = attention(qkv_format="thd", attn_mask_type="padding_causal"), []
    monkeypatch.setattr(_kernels, "choose", lambda call, device: calls.append(call) or "chunked")

    def attend(q, k, v, q_bounds, k_bounds):
        return layer(q, k, v, cu_seqlens_q=q_bounds, cu_seqlens_kv=k_bounds)

    inputs = *(x[:, 0] for x in qkv(grad=True)), *[tensor([0, 2, 6])] * 2
    checkpoint(attend, *inputs, use_reentrant=True).sum().backward()
    assert [call.square for call in calls] == [True, True]


def test_no_packed_sequences_reach_no_kernel():
    layer = attention(qkv_format="thd", attn_mask_type="padding")
    assert not layer(*(x[:, 0] for x in qkv()), cu_seqlens_q=tensor([0])).any()
    assert "no queries" in last_choice().declined["varlen"]


def test_plain_causal_attention_is_one_call_and_no_copy():
    layer, inputs = attention(qkv_format="bshd"), [x.bfloat16() for x in qkv(2, 64)]
    with torch.profiler.profile() as profile:
        layer(*inputs)
    ops = [event.name for event in profile.events() if event.cpu_parent is None]
    work = {op for op in ops if op.startswith("aten::")} - {"aten::transpose", "aten::flatten"}
    assert work == {"aten::scaled_dot_product_attention"}
    assert not any(event.name == "aten::clone" for event in profile.events())
    assert str(last_choice()) == "sdpa"


def test_the_fallback_keeps_no_logits():
    def kept(s):
        with on_kernel("chunked"):
            saved = saved_tensors(lambda: attention()(*qkv(s, 1, grad=True)))
        return max((x.numel() for x in saved), default=0)

    assert kept(600) <= 600 * HEADS * 8


def compiled(layer):
    torch.compiler.reset()
    return torch.compile(layer, fullgraph=True, backend="aot_eager")


def test_compiles():
    case = CASES["padding alibi"]
    assert_matches(case, *run(case, "thd", 2, wrap=compiled, checkpoint_core_attention=True))


def test_compiles_on_varlen():
    with on_kernel("varlen"):
        assert_matches(CASES["padding"], *run(CASES["padding"], wrap=compiled))


def test_compiles_once_for_any_length():
    layer = attention()
    torch.compiler.reset()
    fast = torch.compile(layer, fullgraph=True, backend="eager", dynamic=True)
    assert_equal(fast(*qkv(5, 3)), layer(*qkv(5, 3)))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_equal(fast(*qkv(9, 4)), layer(*qkv(9, 4)))


def test_the_fallback_compiles_once_for_any_length(monkeypatch):
    """The output is linear in the values, so their gradient shows what backward dropped."""
    monkeypatch.setattr(plain, "CHUNK", 4)
    torch.compiler.reset()
    layer = attention(attention_dropout=0.5)
    with on_kernel("chunked"):
        fast = torch.compile(layer, fullgraph=True, backend="eager")
        for s, stance in (11, "default"), (19, "fail_on_recompile"):
            q, k, v = inputs = qkv(s, grad=True)
            for x in inputs:
                torch._dynamo.mark_dynamic(x, 0)
            with torch.compiler.set_stance(stance):
                out, again = fast(q, k, v), fast(q, k, v)
            (grad,) = torch.autograd.grad(out.sum(), v)
            torch.testing.assert_close((grad * v).sum(), out.sum(), rtol=0, atol=1e-3)
            assert not torch.equal(out, again)


def test_state():
    with torch.device("meta"):
        layer = attention(softmax_type="learnable")
    assert layer.softmax_offset.is_meta
    layer.to_empty(device=DEVICE).reset_parameters()
    assert_equal(dict(layer.state_dict()), {"softmax_offset": torch.zeros(HEADS, device=DEVICE)})
    assert_equal(copy.deepcopy(layer)(*qkv()), attention(softmax_type="off-by-one")(*qkv()))
    attention().load_state_dict({"_extra_state": torch.empty(0, dtype=torch.uint8)})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_gqa_groups": 4}, "multiple of num_gqa_groups=4"),
        ({"kv_channels": (8, 8, 8)}, "a size or a pair"),
        ({"attn_mask_type": "casual"}, "'causal'.*got 'casual'"),
        ({"window_size": (-2, 0)}, r"got \(-2, 0\)"),
        ({"attention_dropout": 1.5}, "got 1.5"),
        ({"softmax_scale": math.nan}, "finite"),
        ({"tp_size": 5}, "a multiple of tp_size=5"),
        ({"cp_group": "ring"}, "cp_group"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        te.DotProductAttention(**{"num_attention_heads": 6, "kv_channels": 8} | options)


def test_bad_operands():
    q, k, v = (x.cpu() for x in qkv())
    mask = torch.zeros(2, 1, 1, 6, dtype=torch.bool)

    def refused(message, *inputs, **arguments):
        with pytest.raises((ValueError, TypeError), match=message):
            attention()(*inputs, **arguments)

    refused("num_gqa_groups=2", q, q, q)
    refused("must agree on all but the last", q, k, v[:5])
    refused("one batch size", q[:, :1], k, v)
    refused("4 axes of 'sbhd'", q[0], k[0], v[0])
    refused("float32, float16 and float32", q, k.half(), v)
    refused("needs an attention_mask", q, k, v, attn_mask_type="padding")
    refused("needs an attention_mask", q, k, v, attn_mask_type="arbitrary")
    refused(r"\[2, 1, 1, 6\]; got \[2, 1, 1, 5\]", q, k, v, mask[..., :5], attn_mask_type="padding")
    refused(r"broadcast.*\[2, 6, 6, 6\]", q, k, v, mask[..., :5], attn_mask_type="arbitrary")
    refused("True where hidden; got torch.int64", q, k, v, mask.long(), attn_mask_type="padding")
    refused("does not use it", q, k, v, core_attention_bias=mask.float())
    refused("needs core_attention_bias", q, k, v, core_attention_bias_type="pre_scale_bias")
    refused("alibi_slopes needs", q, k, v, alibi_slopes=torch.ones(6))
    refused("key_layer must be a tensor; got NoneType", q, None, v)
    biased = {"core_attention_bias_type": "post_scale_bias", "core_attention_bias": 0.0}
    refused("core_attention_bias must be a tensor; got float", q, k, v, **biased)
    alibi = {"core_attention_bias_type": "alibi", "alibi_slopes": [1.0] * 6}
    refused("alibi_slopes must be a tensor; got list", q, k, v, **alibi)
    refused("fp8_output=True", q, k, v, fp8_output=True)
    refused("unexpected keyword argument 'mask'", q, k, v, mask=mask)

    def refused_packed(message, bounds, **arguments):
        arguments = {"qkv_format": "thd", "attn_mask_type": "padding"} | arguments
        refused(message, q[:, 0], k[:, 0], v[:, 0], cu_seqlens_q=bounds, **arguments)

    bounds = torch.tensor([0, 2, 6])
    refused_packed("needs a padding mask type", bounds, attn_mask_type="causal")
    refused_packed("needs cu_seqlens_q", None)
    refused_packed("int32 tensor; got torch.float32", bounds.float())
    refused_packed(r"rise from 0; got \[0, 4, 3\]", torch.tensor([0, 4, 3]))
    refused_packed("past the last token", torch.tensor([0, 4, 7]))
    refused_packed("longer than max_seqlen_q", bounds, max_seqlen_q=3)
    refused_packed(r"sequences \+ 1 = 3", bounds, cu_seqlens_kv=bounds[::2])
    refused_packed("leave room", bounds, cu_seqlens_q_padded=torch.tensor([0, 3, 6]))
