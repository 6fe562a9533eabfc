"""`convert` on Hugging Face's mixtures of experts, tiny and randomly initialised."""

import copy
import pickle
import re

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

import narrowcast.torch as te
from export_formats import TOKENS, build, transformers
from narrowcast import Cast, quantize
from narrowcast.recipe import CustomRecipe, Rule, Rules
from narrowcast_core.numerics.delayed import MULTIPLIER
from support import STEADY
from torch_support import assert_equal, error

MLP = "model.layers.0.mlp"
EXPERTS = f"{MLP}.experts"


def moe(family="mixtral", **options):
    sizes = {"num_local_experts": 4}
    if family.startswith("qwen"):
        sizes = {"num_experts": 4, "moe_intermediate_size": 48}
        sizes |= {"shared_expert_intermediate_size": 16} if family == "qwen2_moe" else {}
    options |= {"num_experts_per_tok": 2, "initializer_range": 0.1}
    return build(family, 32, 48, **sizes | options).train()


def convert(model, recipe="current", *skip, **options):
    reports = []
    te.convert(model, STEADY.get(recipe, recipe), *skip, report=reports.append, **options)
    return reports[0]


def step(model):
    """The logits, the auxiliary loss and the gradients."""
    model.zero_grad()
    output = model(TOKENS, labels=TOKENS, use_cache=False, output_router_logits=True)
    output.loss.backward()
    grads = [p.grad.flatten() for p in model.parameters() if p.requires_grad]
    return output.logits.detach(), output.aux_loss.detach(), torch.cat(grads)


def routed(tokens=40):
    """Expert 3 gets nothing."""
    torch.manual_seed(1)
    index = torch.rand(tokens, 3).topk(2).indices
    return torch.randn(tokens, 32).requires_grad_(), index, torch.rand(tokens, 2).requires_grad_()


def through(experts, x, index, probs):
    y = experts(x, index, probs)
    g = torch.linspace(-1, 1, y.numel()).view(y.shape).to(y.dtype)
    return y, *torch.autograd.grad(y, [x, probs, *experts.parameters()], g)


@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe", "qwen3_moe"])
def test_families(family, tmp_path):
    stock, model = moe(family), moe(family)
    model.get_submodule(EXPERTS).down_proj.requires_grad_(False)
    stock.get_submodule(EXPERTS).down_proj.requires_grad_(False)
    before, report = list(model.parameters()), convert(model, "row", "self_attn")
    shared = family == "qwen2_moe"
    assert EXPERTS in report.converted
    assert len(report.converted) == 1 + 3 * shared
    routers = {f"{MLP}.shared_expert_gate": "a router"} if shared else {}
    left = {name: why for name, why in report.left.items() if "self_attn" not in name}
    assert left == routers | {"lm_head": "the model's output head"}
    assert list(model.state_dict()) == list(stock.state_dict())
    assert list(map(id, model.parameters())) == list(map(id, before))
    pickled, want, got = pickle.dumps(model), step(stock), step(model)
    assert_equal(got[1], want[1])  # With attention left as it is, so is the routing.
    assert 0 < error(got[0], want[0]) < 0.12
    assert 0 < error(got[2], want[2]) < 0.12
    with te.autocast(enabled=False):
        assert_equal(step(model), want)
    assert_equal(step(pickle.loads(pickled)), got)
    for reentrant in False, True:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        assert_equal(step(model)[: 3 - reentrant], got[: 3 - reentrant])
    options = {"max_new_tokens": 2, "min_new_tokens": 2, "do_sample": False}
    assert model.eval().generate(TOKENS + 1, **options).shape == (1, 10)
    convert(model, "row", "*")
    assert repr(model) == repr(stock)


@pytest.mark.parametrize(
    ("recipe", "activation"),
    [("current", "silu"), ("block", "gelu_pytorch_tanh"), ("mxfp8", "silu"), ("row", "silu")],
)
def test_against_the_stock_loop(recipe, activation):
    """Each gradient has passed through up to four FP8 products, each 4% off."""
    stock = moe(hidden_act=activation, experts_implementation="eager").get_submodule(EXPERTS)
    experts = te.convert(copy.deepcopy(stock), STEADY[recipe])
    got = through(experts, *routed())
    for ours, theirs in zip(got, through(stock, *routed()), strict=True):
        assert 0 < error(ours, theirs) < 0.12
    assert not got[3][3].any()
    assert through(experts, *routed(0))[0].shape == (0, 32)


def test_dtypes_and_other_ranks_experts():
    stock = moe().get_submodule(EXPERTS)
    experts, (x, index, probs) = te.convert(copy.deepcopy(stock), STEADY["row"]), routed()
    with torch.autocast("cpu", torch.bfloat16):
        assert experts(x, index, probs).dtype == torch.float32
    for each in stock, experts:
        each.bfloat16()._is_expert_parallel = True
    index = torch.where(index == 1, 4, index)
    got, want = (through(each, x, index, probs) for each in (experts, stock))
    assert got[0].dtype == torch.float32
    assert all(error(*pair) < 0.12 for pair in zip(got, want, strict=True))


def test_no_value_is_read():
    experts = te.convert(moe().get_submodule(EXPERTS), STEADY["block"])
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert through(experts, *routed())[0].shape == (40, 32)


def test_delayed_scales_compiled_and_saved(tmp_path):
    model, eager = moe(), moe()
    for each in model, eager:
        convert(each, "delayed", "self_attn")
        step(each)  # transformers adds its hooks for the routers' logits, only in eager code.
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for _ in range(2):
        torch.testing.assert_close(step(compiled), step(eager))
    state, key = model.state_dict(), f"{EXPERTS}._extra_state"
    assert len(state[key]) == 2 * 4 * 3
    torch.testing.assert_close(state[key], eager.state_dict()[key])
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_equal(list(loaded.parameters()), list(model.parameters()))
    convert(loaded, "delayed", "self_attn")
    model.load_state_dict(moe().state_dict())  # Other weights' scales would be stale.
    assert_equal(model.state_dict()[key], loaded.state_dict()[key])


@pytest.mark.parametrize(
    "skip",
    ["experts", "mlp", "down_proj", re.compile("gate_up"), lambda name, x: x.in_features == 32],
)
def test_skip(skip):
    model = moe()
    assert convert(model, "row", skip).left[EXPERTS] == "matched by skip"
    assert vars(model.get_submodule(EXPERTS)).keys() == vars(moe().get_submodule(EXPERTS)).keys()


def test_what_is_left_is_reported():
    def reason(change, **options):
        change((model := moe(**options)).get_submodule(EXPERTS))
        return convert(model).left[EXPERTS]

    assert reason(id, hidden_act="tanh") == "Tanh has no fused form"
    assert reason(id, family="gpt_oss") == "its experts have biases"
    assert reason(nn.Module.double) == "its weight is torch.float64"
    assert reason(lambda x: setattr(x, "_apply_gate", abs)) == "MixtralExperts has its own gating"
    assert reason(lambda x: setattr(x, "forward", abs)) == "its forward has been replaced"
    report = convert(model := moe(), quantize_weights=True)
    assert report.unquantized == {EXPERTS: "a stack of experts' weights cannot be held as codes"}
    assert step(model)[2].isfinite().all()


def test_a_module_for_each_expert():
    """As in transformers 4, where the router is a linear layer too."""
    block = nn.ModuleDict({"gate": nn.Linear(8, 2), "experts": nn.ModuleList([nn.Linear(8, 8)])})
    report = convert(nn.ModuleDict({"moe": block, "gate": nn.Linear(8, 8)}))
    assert (report.converted, report.left) == (["moe.experts.0", "gate"], {"moe.gate": "a router"})


def test_a_custom_recipe_sees_each_product():
    seen = set()

    def casts(role):
        seen.add(role.name)
        return Cast("e4m3")

    convert(model := moe(), CustomRecipe(qfactory=casts), "self_attn")
    step(model)
    assert seen - {""} == {f"{EXPERTS}.gate_up_proj", f"{EXPERTS}.down_proj"}


def test_calibration_fits_each_experts_scales():
    stock = moe().get_submodule(EXPERTS)
    experts, (x, index, probs) = te.convert(copy.deepcopy(stock), STEADY["delayed"]), routed()
    with torch.no_grad(), te.autocast(False, calibrating=True, recipe=STEADY["delayed"]):
        torch.testing.assert_close(experts(x, index, probs), stock(x, index, probs))
    rows = x[(index == 1).any(1)]
    gate, up = (rows @ stock.gate_up_proj[1].T).chunk(2, 1)
    hidden = nn.functional.silu(gate) * up * probs[index == 1, None]
    want = [448 / t.abs().max() for t in (rows, stock.gate_up_proj[1], hidden, stock.down_proj[1])]
    scales = experts.get_extra_state()[:, MULTIPLIER].view(2, 4, 3)
    torch.testing.assert_close(scales[:, 1, :2].flatten(), torch.stack(want))


@pytest.mark.parametrize("left", [0, 1])
def test_a_rule_names_one_product(left):
    """A weight of the product that is quantized can be rounded first, with no effect."""
    rules = Rules(STEADY["row"], [Rule(("gate_up_proj", "down_proj")[left], None)])
    experts = te.convert(moe().get_submodule(EXPERTS), rules)
    for i in 1 - left, left:
        want, w = experts(*routed()), [*experts.parameters()][i].data.flatten(0, 1)
        w.copy_(quantize(w, STEADY["row"].plan().fprop.rhs).dequantize())
        assert (error(experts(*routed()), want) > 1e-3) == (i == left)
