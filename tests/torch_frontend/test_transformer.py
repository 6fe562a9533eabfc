"""`MultiheadAttention` and `TransformerLayer`, against a model in stock PyTorch."""

import copy
import itertools
from collections import OrderedDict

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import narrowcast.torch as te
import transformer_model as model
from support import every_recipe, limits
from torch_support import DEVICE, assert_equal, error, quantized, randn, step

H = 20
ANGLES = te.RotaryPositionEmbedding(4)(16)
GPT = {"num_attention_heads": 4}
LLAMA = GPT | {"num_gqa_groups": 2, "kv_channels": 6, "normalization": "RMSNorm", "bias": False}
SWIGLU = LLAMA | {"activation": "swiglu"}


def build(kind, options, **more):
    """With no parameter left at a value that would hide a fault."""
    torch.manual_seed(0)
    if kind is te.TransformerLayer:
        more = {"ffn_hidden_size": 28, "hidden_dropout": 0} | more
    layer = kind(H, **{"attention_dropout": 0} | options | more)
    with torch.no_grad():
        for p in layer.parameters():
            p.add_(torch.randn_like(p) * p.shape[-1] ** -0.5 / 2)
    return layer


def block(options=SWIGLU, **more):
    return build(te.TransformerLayer, options, **{"attn_input_format": "bshd"} | more)


def future(length):
    return torch.ones(length, length, dtype=torch.bool, device=DEVICE).triu(1)


def with_gradients(results, layer, *inputs):
    gradients = [randn(*y.shape, seed=5 + i).to(y.dtype) for i, y in enumerate(results)]
    return *results, *torch.autograd.grad(results, [*inputs, *layer.parameters()], gradients)


def assert_matches(got, want, layer, *inputs):
    got, want = (with_gradients(results, layer, *inputs) for results in (got, want))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=2e-5)


def plain(layer, *arguments, **options):
    return model.block(dict(layer.named_parameters()), *arguments, **options)


@pytest.mark.parametrize("angles", [None, ANGLES, (ANGLES, ANGLES * 3)], ids=["0", "1", "2"])
@pytest.mark.parametrize(
    "options",
    [
        GPT,
        GPT | {"fuse_qkv_params": True, "softmax_type": "learnable", "qk_norm_type": "LayerNorm"},
        LLAMA | {"fuse_qkv_params": True, "input_layernorm": True, "rotary_pos_interleaved": True},
        LLAMA | {"fuse_qkv_params": True, "qkv_weight_interleaved": False},
        LLAMA | {"qk_norm_type": "RMSNorm", "qk_norm_before_rope": True, "qk_norm_eps": 0.1},
        LLAMA | {"qk_norm_type": "L2Normalization", "qk_norm_eps": 0.1},
        GPT | {"attention_type": "cross", "softmax_type": "off-by-one"},
        LLAMA | {"attention_type": "cross", "fuse_qkv_params": True, "input_layernorm": True},
    ],
)
def test_attention(options, angles):
    layer, x = build(te.MultiheadAttention, options), randn(5, 2, H, grad=True)
    memory = [randn(7, 2, H, grad=True)] * ("attention_type" in options)
    mask_type = "no_mask" if memory else None
    got = layer(x, None, *memory, attn_mask_type=mask_type, rotary_pos_emb=angles)
    want, _ = model.attention(
        dict(layer.named_parameters()),
        x.transpose(0, 1),
        options,
        None if memory else future(5),
        angles,
        *(m.transpose(0, 1) for m in memory),
    )
    assert_matches([got], [want.transpose(0, 1)], layer, x, *memory)


def test_attention_returns_its_bias_and_norm_and_passes_on_a_window_and_a_score_bias():
    options = GPT | {"input_layernorm": True, "qkv_format": "bshd", "window_size": (2, 0)}
    layer = build(te.MultiheadAttention, options, return_bias=True, return_layernorm_output=True)
    x, added = randn(2, 5, H, grad=True), randn(1, 4, 5, 5, grad=True)
    y, bias, normed = layer(
        x, core_attention_bias_type="post_scale_bias", core_attention_bias=added
    )
    hidden = future(5) | future(5).T.tril(-3)
    want = model.attention(dict(layer.named_parameters()), x, options, hidden, bias=added)
    assert_matches([y + bias, normed], want, layer, x, added)


@pytest.mark.parametrize(
    "options",
    [
        SWIGLU,
        GPT | {"zero_centered_gamma": True, "layernorm_epsilon": 0.1, "output_layernorm": True},
        GPT | {"apply_residual_connection_post_layernorm": True, "layer_type": "decoder"},
        GPT | {"apply_residual_connection_post_layernorm": True, "output_layernorm": True},
        SWIGLU | {"parallel_attention_mlp": True, "softmax_type": "learnable"},
        SWIGLU | {"layer_type": "decoder", "fuse_qkv_params": True, "qk_norm_type": "RMSNorm"},
    ],
)
def test_block(options):
    layer, x = block(options), randn(2, 5, H, grad=True)
    inputs, cross, hidden = [x], {}, None
    if "layer_type" in options:
        inputs.append(randn(2, 3, H, grad=True))
        hidden = torch.tensor([[0, 1, 0], [0, 0, 1]], device=DEVICE).bool()[:, None, None]
        cross = {"encoder_output": inputs[1], "enc_dec_attn_mask": hidden}
    got = layer(x, rotary_pos_emb=ANGLES, enc_dec_attn_mask_type="arbitrary", **cross)
    want = plain(layer, x, options, future(5), ANGLES, cross.get("encoder_output"), hidden)
    assert_matches([got], [want], layer, *inputs)


def test_packed_sequences_are_each_on_their_own():
    options = SWIGLU | {"layer_type": "decoder"}
    masks = {"self_attn_mask_type": "padding_causal", "enc_dec_attn_mask_type": "padding"}
    layer = block(options, attn_input_format="thd", **masks)
    x, memory = randn(7, H, grad=True), randn(6, H, grad=True)
    q, kv = (torch.tensor(ends, device=DEVICE).int() for ends in ([0, 3, 7], [0, 4, 6]))
    got = layer(x, encoder_output=memory, cu_seqlens_q=q, cu_seqlens_kv=kv, rotary_pos_emb=ANGLES)
    each = zip(x.split([3, 4]), memory.split([4, 2]), strict=True)
    want = [plain(layer, a[None], options, future(len(a)), ANGLES, b[None])[0] for a, b in each]
    assert_matches([got], [torch.cat(want)], layer, x, memory)


def test_parameters_have_transformer_engines_names():
    layer = block(LLAMA, layer_type="decoder", output_layernorm=True, qk_norm_type="RMSNorm")
    shared = {"q_norm.weight": (6,), "k_norm.weight": (6,), "proj.weight": (H, 24)}
    q, kv = {"query_weight": (24, H)}, {"key_weight": (12, H), "value_weight": (12, H)}
    gain = {"layer_norm_weight": (H,)}
    children = {
        "self_attention": shared,
        "self_attention.qkv": q | kv,
        "inter_attention": shared,
        "inter_attention.layernorm_query": gain | q,
        "inter_attention.key_value": kv,
        "layernorm_mlp": gain | {"fc1_weight": (28, H), "fc2_weight": (H, 28)},
        "layernorm": {"weight": (H,)},
    }
    want = {f"{c}.{key}": shape for c, own in children.items() for key, shape in own.items()}
    assert {key: p.shape for key, p in layer.named_parameters()} == want
    leaves = (key for key, child in layer.named_modules() if not list(child.children()))
    saved = {f"{key}._extra_state": torch.empty(0, dtype=torch.uint8) for key in leaves}
    layer.load_state_dict(saved | dict(layer.named_parameters()))


@every_recipe
def test_a_quantized_block_is_within_the_recipes_error(name):
    layer, x = block(), randn(3, 11, H, grad=True)
    with quantized(name):
        y = layer(x, rotary_pos_emb=ANGLES)
    got = with_gradients([y], layer, x)
    want = with_gradients([plain(layer, x, SWIGLU, future(11), ANGLES)], layer, x)
    errors = [error(a, b) for a, b in zip(got, want, strict=True)]
    assert 1e-3 < errors[0] < limits(name)[0]
    assert errors[1] < limits(name)[1]
    # The limits are for one product. A parameter's gradient has come through about four.
    assert max(errors[2:]) < 4**0.5 * limits(name)[1]


def steps(layer, run, count=3):
    results = []
    for seed in range(count):
        torch.manual_seed(seed)
        x = randn(2, 5, H, seed=seed, grad=True)
        with quantized("delayed"):
            y = run(x, rotary_pos_emb=ANGLES)
        y.backward(randn(*y.shape))
        results += [y, x.grad]
    return results, [p.grad for p in layer.parameters()], layer.state_dict()


def test_compiled_equals_eager():
    layer = block()
    twin = copy.deepcopy(layer)
    compiled = torch.compile(twin, fullgraph=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_equal(steps(twin, compiled), steps(layer, layer))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_equals_plain(reentrant):
    layer = block(hidden_dropout=0.2, attention_dropout=0.2, drop_path_rate=0.2)
    twin = copy.deepcopy(layer)

    def run(x, **options):
        return checkpoint(lambda x: twin(x, **options), x, use_reentrant=reentrant)

    assert_equal(steps(twin, run), steps(layer, layer))


def test_microbatches_accumulate_into_main_grad():
    layers = [block(fuse_qkv_params=True, fuse_wgrad_accumulation=on) for on in (False, True)]
    for p in layers[1].parameters():
        p.main_grad = torch.ones_like(p)
    for layer, i in itertools.product(layers, range(2)):
        with quantized("current"):
            layer(randn(2, 5, H, seed=i), is_first_microbatch=i == 0).sum().backward()
    got = [p.main_grad if p.dim() == 2 else p.grad for p in layers[1].parameters()]
    torch.testing.assert_close(got, [p.grad for p in layers[0].parameters()])


@pytest.mark.parametrize("centered", [False, True])
def test_built_on_the_meta_device(centered):
    options = {"layer_type": "decoder", "qk_norm_type": "LayerNorm", "softmax_type": "learnable"}
    layer = te.TransformerLayer(H, 28, 4, zero_centered_gamma=centered, device="meta", **options)
    assert all(t.is_meta for t in layer.state_dict().values())
    for p in layer.to_empty(device=DEVICE).parameters():
        p.data.fill_(torch.nan)
    layer.reset_parameters()
    layer.reset_parameters()
    for key, t in layer.state_dict().items():
        if key.endswith("_extra_state"):
            assert t[:, 0].eq(1).all()
            assert not t[:, 2:].any()
        elif t.dim() == 2:
            assert 0.015 < t.std() < 0.03
        else:
            assert t.eq(key.endswith("weight") and not (centered and "layer_norm" in key)).all(), (
                key
            )
    with quantized("delayed"):
        layer(randn(5, 2, H), encoder_output=randn(3, 2, H)).square().sum().backward()
    assert all(p.grad.isfinite().all() for p in layer.parameters())


@pytest.mark.parametrize("shape", [(0, 3), (2, 0), (1, 1)])
def test_odd_shapes(shape):
    x = randn(*shape, H)
    y, *gradients = step(block(), "current", x, rotary_pos_emb=ANGLES)
    assert y.shape == gradients[0].shape == x.shape
    assert all(t.isfinite().all() and (x.numel() or not t.any()) for t in (y, *gradients))


def test_strided_input_and_torch_autocast():
    layer, x = block(qk_norm_type="L2Normalization"), randn(5, 2, H).transpose(0, 1)
    want = step(layer, "mxfp8", x.contiguous(), rotary_pos_emb=ANGLES)
    assert_equal(step(layer, "mxfp8", x, rotary_pos_emb=ANGLES), want)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        y = layer(x, rotary_pos_emb=ANGLES)
    y.sum().backward()
    assert y.dtype is torch.bfloat16
    assert error(y, layer(x, rotary_pos_emb=ANGLES)) < 0.01
    assert {p.grad.dtype for p in layer.parameters()} == {torch.float32}


@pytest.mark.parametrize("layout", ["sbhd", "bshd", "thd"])
def test_drop_path_takes_whole_sequences(layout):
    layer = block(attn_input_format=layout, parallel_attention_mlp=True, drop_path_rate=0.5)
    x = randn(*{"sbhd": (3, 16), "bshd": (16, 3), "thd": (48,)}[layout], H)
    packed = {"self_attn_mask_type": "padding", "cu_seqlens_q": torch.arange(17).to(x).int() * 3}
    options = packed if layout == "thd" else {}
    got, full = (layer.train(mode)(x, **options) - x for mode in (True, False))
    got, full = (
        (y.transpose(0, 1) if layout == "sbhd" else y).reshape(16, -1) for y in (got, full)
    )
    kept = got.any(1, keepdim=True)
    assert 0 < kept.sum() < 16
    torch.testing.assert_close(got, 2 * full * kept)


def test_dropout_spares_the_residual_and_only_in_training():
    layer, x = block(hidden_dropout=1), randn(2, 5, H)
    assert_equal(layer(x), x)
    assert_equal(layer.eval()(x), block()(x))


def test_a_hook_on_the_mlp_sees_it_without_the_residual():
    layer, x = block(), randn(2, 5, H)
    want, seen = layer(x), []
    layer.layernorm_mlp.register_forward_hook(lambda _, inputs, y: seen.append(inputs[0] + y))
    torch.testing.assert_close([layer(x), *seen], [want, want])


@pytest.mark.parametrize(
    ("layout", "paged", "kind"),
    [("bshd", False, "encoder"), ("sbhd", True, "decoder"), ("thd", False, "encoder")],
)
@torch.no_grad()
def test_cached_decoding_matches_the_full_pass(layout, paged, kind):
    """The angles only just suffice: the last step's padding lies past them."""
    options, angles = SWIGLU | {"layer_type": kind}, ANGLES[:6]
    more = {"attn_input_format": layout, "self_attn_mask_type": "padding_causal"}
    layers = [block(options, layer_number=n, **more) for n in (1, 2)]
    want = x = randn(2, 6, H)
    memory = randn(2, 3, H) if kind == "decoder" else None
    for layer in layers:
        want = plain(layer, want, options, future(6), angles, memory)
    pages = {"is_paged": True, "total_num_pages": 8, "page_size": 2} if paged else {}
    cache = te.InferenceParams(2, 8, 2, 6, torch.float32, max_ctx_len=4, qkv_format=layout, **pages)

    def chunk(t, starts, counts):
        pieces = [row[i : i + n] for row, i, n in zip(t, starts, counts, strict=True)]
        if layout == "thd":
            return torch.cat(pieces)
        return torch.nn.utils.rnn.pad_sequence(pieces, batch_first=layout == "bshd")

    for starts, counts in ((0, 0), (4, 2)), ((4, 2), (1, 1)), ((5, 3), (1, 3)):
        cache.pre_step(OrderedDict(enumerate(counts)))
        y, live = chunk(x, starts, counts), chunk(torch.ones_like(x), starts, counts)
        cross = {} if memory is None else {"encoder_output": memory.transpose(0, 1)}
        for layer in layers:
            y = layer(y, inference_params=cache, rotary_pos_emb=angles, **cross)
        torch.testing.assert_close(y * live, chunk(want, starts, counts), rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_attention_heads": 3}, "hidden_size=20 must be a multiple"),
        ({"num_gqa_groups": 3}, "multiple of num_gqa_groups=3"),
        ({"layer_type": "both"}, "layer_type must be one of"),
        ({"attn_input_format": "bhsd"}, "attn_input_format must be one of"),
        ({"self_attn_mask_type": "casual"}, "casual"),
        ({"qk_norm_type": "rms"}, "qk_norm_type must be one of"),
        ({"drop_path_rate": -0.1}, "drop_path_rate must be a probability"),
        ({"parallel_attention_mlp": True, "output_layernorm": True}, "cannot go with"),
        ({"fuse_wgrad_accumulation": True}, "set fuse_qkv_params=True"),
        ({"tp_size": 2}, "tp_size=2 needs set_parallel_mode=True"),
        ({"symmetric_ar_type": "two_shot"}, "does not support symmetric_ar_type"),
    ],
)
def test_bad_constructor_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        block(GPT | options, attn_input_format=options.get("attn_input_format", "bshd"))


def test_bad_calls():
    layer, x = block(GPT, ub_overlap_ag=True, seq_length=5), randn(2, 5, H)
    for call, message in (
        (lambda: layer(x[0]), r"must be \[b, s, 20\]; got shape \(5, 20\)"),
        (lambda: layer(x, encoder_output=x), "layer_type='decoder'"),
        (lambda: block(layer_type="decoder")(x), "takes encoder_output"),
        (lambda: layer.self_attention(x, None, x), "attention_type='cross'"),
        (lambda: layer(x, rotary_pos_emb=ANGLES[:4]), "covers 4 positions, but 5"),
        (lambda: layer(x, rotary_pos_emb=te.RotaryPositionEmbedding(4)), "that calling a"),
        (lambda: layer(x, rotary_emb=ANGLES), "unexpected keyword argument 'rotary_emb'"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            call()
