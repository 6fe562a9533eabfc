"""Rules by layer name."""

import copy

import pytest
import torch

import narrowcast.torch as te
from narrowcast.recipe import DelayedScaling, Rule, Rules
from support import STEADY
from torch_support import assert_equal, history, linear, mlp, quantized, randn, step

CURRENT, DELAYED, ROW, FP4 = (STEADY[name] for name in ("current", "delayed", "row", "nvfp4"))


def precise(model, x, g):
    x = x.detach().requires_grad_()
    y = model(x)
    return [y.detach(), *torch.autograd.grad(y, [x, *model.parameters()], g)]


@pytest.mark.parametrize("other", [None, FP4], ids=["high precision", "nvfp4"])
@pytest.mark.parametrize(("index", "product"), list(enumerate(["fprop", "dgrad", "wgrad"])))
def test_a_rule_changes_its_product_and_no_other(index, product, other):
    layer, x, g = linear(name="a.b", bias=False), randn(8, 24), randn(8, 40, seed=1)
    want = step(layer, CURRENT, x, g)
    want[index] = (step(layer, other, x, g) if other else precise(layer, x, g))[index]
    rules = [Rule("a", ROW), Rule("*.b", other, product), Rule("a.*", ROW, product)]
    assert_equal(step(layer, Rules(CURRENT, rules), x, g), want)


def test_an_mlp_with_only_its_gradients_quantized():
    layer, x = te.LayerNormMLP(32, 32, name="m"), randn(8, 32)
    found = step(layer, Rules(CURRENT, [Rule("m.*", None, "fprop")]), x)
    want = precise(layer, x, randn(8, 32, seed=9))
    torch.testing.assert_close(found[0], want[0])
    assert all(
        0 < (a - b).norm() < 0.1 * b.norm() for a, b in zip(found[1:3], want[1:3], strict=True)
    )


def test_layers_go_by_their_paths():
    model, x, rules = mlp(), randn(8, 32), Rules(CURRENT, [Rule("2", None)])
    with pytest.raises(ValueError, match="name_layers"):
        step(model, rules, x)
    with quantized(CURRENT):
        hidden = model[:2](x)
    want = model[2](hidden)
    compiled = te.name_layers(torch.compile(model, fullgraph=True, backend="aot_eager"))
    with quantized(rules):
        assert_equal([model(x), compiled(x)], [want, want])


@pytest.mark.parametrize("delayed", ["fc1", "fc2"])
def test_one_product_of_an_mlp_is_delayed(delayed):
    layer = te.name_layers(te.LayerNormMLP(32, 32))
    for _ in range(2):
        step(layer, Rules(None, [Rule(delayed, DELAYED)]), randn(8, 32))
    want = [2 * (product == delayed) for product in ("fc1", "fc2") for _ in range(3)]
    assert [len(history(layer, row)) for row in range(6)] == want


def test_grouped_layers():
    layer, x = te.GroupedLinear(2, 32, 16, bias=False, name="experts"), randn(8, 32)
    rules = Rules(ROW, [Rule("experts", None, ["fprop", "wgrad"])])
    found = step(layer, rules, x, m_splits=[3, 5])
    assert_equal(found[0], layer(x, [3, 5]))
    assert_equal(found[1], step(layer, ROW, x, m_splits=[3, 5])[1])


def test_convert_takes_rules_and_leaves_precise_weights():
    stock = torch.nn.Sequential(torch.nn.Linear(32, 32), te.Linear(32, 32), torch.nn.Linear(32, 8))
    with pytest.raises(ValueError, match="'head' matches no quantized layer"):
        te.convert(copy.deepcopy(stock), Rules(ROW, [Rule("head", None)]))
    model = te.convert(stock, Rules(ROW, [Rule("[01]", None)]), quantize_weights=True, emulate=True)
    assert [isinstance(layer.weight, te.QuantizedTensor) for layer in model] == [False, False, True]
    model(randn(4, 32).to(model[0].weight.device)).sum().backward()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Rule(3, None), "layers must be a glob"),
        (lambda: Rule("a", "row"), "recipe must be an instance"),
        (lambda: Rule("a", None, "forward"), "'fprop', 'dgrad', 'wgrad'; got 'forward'"),
        (lambda: Rule("a", None, []), "must be one of"),
        (lambda: Rules(ROW, {"a": None}), "list of Rule"),
        (lambda: Rules(DELAYED, [Rule("a", DelayedScaling(margin=1))]), "move by one rule"),
    ],
)
def test_bad_rules(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
