"""The recipes' `fp8_dpa` and `fp8_mha`, in PyTorch's layers."""

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import narrowcast.torch as te
import ranks
import torch_flash_model
from attention_oracle import CASES, GROUPS, HEADS, Case, assert_matches, expected
from fp8_attention_oracle import CAUSAL, DPA, LIMITS, MHA
from narrowcast.recipe import DelayedScaling, Float8CurrentScaling, Rule, Rules
from narrowcast.torch.attention import _fp8, last_choice
from narrowcast_backends.dispatch import FallbackWarning
from oracle import error
from torch_attention_support import run
from torch_context_support import group_for, mine
from torch_support import DEVICE, assert_equal, quantized, randn, saved_tensors

pytestmark = pytest.mark.skipif(DEVICE.type != "cpu", reason="a GPU's FP8 takes no float32")


def operands(tokens=12):
    return [randn(tokens, 2, h, 16, seed=i, grad=True) for i, h in enumerate((4, 2, 2))]


def step(layer, xs, recipe=DPA):
    with quantized(recipe):
        out = layer(*xs)
    return out, *torch.autograd.grad(out, xs, randn(*out.shape))


@pytest.mark.parametrize(
    ("case", "layout", "recipe", "backward"),
    [
        (Case(queries=(300,), sizes=(16, 16)), "bshd", DPA, "chunked"),
        (CAUSAL, "sbhd", MHA, "varlen"),
        (CASES["no mask"], "sbhd", DPA, "varlen"),
        (CASES["more queries"], "bshd", MHA, "chunked"),
        (CASES["bottom right"], "bshd", DPA, "varlen"),
        (CASES["bottom right"], "sbhd", DPA, "chunked"),
        (Case("no_mask", window=(1, 2)), "sbhd", DPA, "varlen"),
    ],
)
def test_it_is_near_the_textbooks(monkeypatch, case, layout, recipe, backward):
    monkeypatch.setattr(_fp8, "route_backward", lambda *_: backward)
    with torch_flash_model.installed(), quantized(recipe):
        out, _, grads = run(case, layout)
    want, _, want_grads = expected(case)
    assert last_choice().kernel == "fp8"
    assert 0.01 < error(out, want) < LIMITS[0]
    assert max(map(error, grads[:3], want_grads)) < LIMITS[1]


@pytest.mark.parametrize(
    ("name", "reason"),
    [("padding causal", "padded"), ("alibi", "ALiBi"), ("arbitrary", "mask"), ("window", "sinks")],
)
def test_what_it_does_not_take_warns_and_stays_exact(name, reason):
    with quantized(DPA), pytest.warns(FallbackWarning, match=f"despite fp8_dpa.*{reason}"):
        assert_matches(CASES[name], *run(CASES[name]))
    assert reason in last_choice().declined["fp8"]


def test_dropout_and_a_cache_warn_and_no_tokens_do_not():
    layer, xs = te.DotProductAttention(4, 16, 2, attention_dropout=0.1), operands()
    cache = te.InferenceParams(2, 16)
    cache.pre_step({"a": 12, "b": 12})
    with quantized(DPA), torch.no_grad():
        assert layer(*operands(0)).shape == (0, 2, 64)
        with pytest.warns(FallbackWarning, match="dropout"):
            layer(*xs)
        with pytest.warns(FallbackWarning, match="cached"):
            layer.eval()(*xs, inference_params=cache)


@pytest.mark.parametrize(("recipe", "output"), [(DPA, 2), (MHA, 1)])
def test_it_saves_codes_the_output_and_the_log_sum_exp(recipe, output):
    xs = [x.bfloat16() for x in operands(128)]
    with quantized(recipe):
        saved = saved_tensors(lambda: te.DotProductAttention(4, 16, 2)(*xs))
    codes, heads = sum(x.numel() for x in xs) + output * xs[0].numel(), 2 * 4
    scales = heads * (2 + (recipe is MHA))
    assert sum(x.nbytes for x in saved) == codes + 4 * (128 * heads + scales)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_replays_it_in_fp8(reentrant):
    layer, xs = te.DotProductAttention(4, 16, 2), operands()
    want = step(layer, xs)
    with quantized(DPA):
        out = checkpoint(layer, *xs, use_reentrant=reentrant)
    out.backward(randn(*out.shape))
    assert_equal((out, *(x.grad for x in xs)), want)


def test_it_compiles_whole_for_any_length():
    layer = te.DotProductAttention(4, 16, 2)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in (130, "default"), (260, "fail_on_recompile"):
        with torch.compiler.set_stance(stance):
            assert_equal(step(compiled, operands(tokens), MHA), step(layer, operands(tokens), MHA))


def test_delayed_state_keeps_its_shape():
    def state(recipe):
        layer = te.MultiheadAttention(HEADS * 16, HEADS, None, 0, num_gqa_groups=GROUPS)
        with quantized(recipe):
            y = layer(randn(8, 2, HEADS * 16))
        y.sum().backward()
        return {name: x.shape for name, x in layer.state_dict().items()}

    assert state(DelayedScaling()) == state(DelayedScaling(fp8_dpa=True, fp8_mha=True))
    assert last_choice().kernel == "fp8"


def test_rules_reach_attention_by_name():
    model = torch.nn.ModuleList(te.DotProductAttention(4, 16, 2) for _ in range(2))
    rules = Rules(DPA, [Rule("0", Float8CurrentScaling())])
    with quantized(rules):
        with pytest.raises(ValueError, match="name_layers"):
            model[0](*operands())
        kernels = [(layer(*operands()), last_choice().kernel)[1] for layer in te.name_layers(model)]
    assert np.equal(kernels, "fp8").tolist() == [False, True]


def _split_by_sequence():
    def layer(kind):
        return te.DotProductAttention(4, 16, 2, cp_group=group_for(kind), cp_comm_type=kind)

    whole, rows = operands(), mine([0, 12])
    with quantized(DPA):
        want = te.DotProductAttention(4, 16, 2)(*whole)
        torch.testing.assert_close(layer("a2a")(*(x[rows] for x in whole)), want[rows])
        with pytest.warns(FallbackWarning, match="other devices"):
            layer("p2p")(*(x[rows] for x in whole))


def test_an_all_to_all_gives_one_devices_output_and_a_ring_warns():
    ranks.run(2, _split_by_sequence)
