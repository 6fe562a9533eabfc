"""The inspector, the advisor and profiler ranges."""

import contextlib
import json

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import narrowcast.torch as te
import ranks
from inspection_support import assert_is_that_of, by_label, with_outliers
from narrowcast.recipe import Rule, Rules
from narrowcast_core.recipes import RECIPES
from support import normal
from torch_support import DEVICE, assert_equal, error, linear, mlp, quantized, randn, step

CURRENT, ROW, MXFP4 = (RECIPES[name] for name in ("current", "row", "mxfp4"))


def inspected(model, recipe, x, g=None, **options):
    with te.Inspector(model) as inspector:
        step(model, recipe, x, g, **options)
    return inspector.report


@pytest.mark.backend
def test_figures_are_those_of_numpy():
    layer, x, g = linear(), with_outliers(normal(8, 24)), normal(8, 40) * 1e-30
    given = torch.tensor(x, device=DEVICE), torch.tensor(g, device=DEVICE)
    rows = by_label(inspected(layer, "current", *given))
    assert len(rows) == 9
    w = layer.weight.detach().cpu().numpy()
    for products, tensor, values in (
        (("fprop", "wgrad"), "input", x),
        (("fprop", "dgrad"), "weight", w),
        (("dgrad", "wgrad"), "grad_output", g),
    ):
        for product in products:
            assert_is_that_of(rows["", product, tensor], values)
    assert rows["", "fprop", "input"].underflow > 0.5
    assert rows["", "fprop", "output"].error is None


def test_a_stale_delayed_scale_saturates():
    layer, x = linear(), randn(8, 24)
    step(layer, "delayed", x)
    row = by_label(inspected(layer, "delayed", 4 * x))["", "fprop", "input"]
    assert_is_that_of(row, 4 * x.cpu().numpy(), amax=float(x.abs().max()))
    assert row.saturation > 0.3


@pytest.mark.parametrize("name", ["delayed", "block", "nvfp4"])
def test_it_changes_no_bit_of_fused_and_grouped_layers(name):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.mlp, self.experts = te.LayerNormMLP(32, 24), te.GroupedMLP(2, 32, 16)
            pair = te.ops.BasicLinear(32, 32), te.ops.BasicLinear(32, 32)
            self.ops = te.ops.Sequential(pair[0], te.ops.GELU(), pair[1])

        def forward(self, x):
            return self.experts(self.ops(self.mlp(x)), [5, 3])

    results = []
    for watched in False, True:
        torch.manual_seed(0)
        model, found = Model(), []
        inspector = te.Inspector(model)
        for weight in model.parameters():
            torch.nn.init.normal_(weight, std=0.3)
        for _ in range(4):  # Delayed scales take a few steps to settle.
            with inspector if watched else contextlib.nullcontext():
                found += step(model, Rules(RECIPES[name]), randn(8, 32))
        results.append([*found, *model.state_dict().values()])
    assert_equal(*results)
    rows = inspector.report.rows
    layers = "mlp.fc1", "mlp.fc2", "ops.0", "ops.2", "experts.fc1", "experts.fc2"
    assert inspector.report.layers == layers
    errors = [row.error for row in rows if row.error is not None]
    assert (len(rows), len(errors)) == (54, 36)
    assert all(0.01 < each < (0.25 if name == "nvfp4" else 0.07) for each in errors)


def test_prologues_and_groups_are_measured_as_if_alone():
    layer, x = te.LayerNormMLP(32, 24, name="m"), randn(8, 32)
    rows = by_label(inspected(layer, "current", x))
    normed = torch.nn.functional.layer_norm(x, (32,), eps=1e-5).cpu().numpy()
    assert_is_that_of(rows["m.fc1", "fprop", "input"], normed)

    experts, x = te.GroupedLinear(2, 32, 16), randn(8, 32)
    x[6:] = torch.nan  # These rows are no expert's.
    report = inspected(experts, "current", x, m_splits=torch.tensor([6, 0], device=DEVICE))
    assert_is_that_of(by_label(report)["", "wgrad", "input"], x[:6].cpu().numpy())
    assert report.fault is None


def test_cached_and_held_weights():
    layer, x = linear(), randn(8, 24)
    step(layer, "current", x, is_first_microbatch=True)
    rows = by_label(inspected(layer, "current", x, is_first_microbatch=False))
    assert_is_that_of(rows["", "dgrad", "weight"], layer.weight.detach().cpu().numpy())
    with te.quantized_model_init(recipe=ROW, emulate=True), torch.no_grad():
        layer = linear()
    rows = by_label(inspected(layer, "current", x))
    assert rows["", "fprop", "weight"].format.startswith("e4m3")
    assert rows["", "fprop", "weight"].error is None
    assert_is_that_of(rows["", "wgrad", "input"], x.cpu().numpy())
    with (
        pytest.raises(ValueError, match="quantized already"),
        te.Advisor(layer, [ROW], emulate=True),
    ):
        layer(x)


@pytest.mark.parametrize(
    ("spoil", "want"),
    [
        (lambda m, x, g: m[0].weight.fill_(3e38), ("0", "fprop", "output", True)),
        (lambda m, x, g: m[2].weight[0].fill_(torch.nan), ("2", "fprop", "weight", True)),
        (lambda m, x, g: x[0].fill_(torch.inf), ("0", "fprop", "input", False)),
        (lambda m, x, g: g[0].fill_(torch.inf), ("2", "dgrad", "grad_output", False)),
        (lambda m, x, g: (g.fill_(1e38), m[2].weight.abs_()), ("2", "dgrad", "grad_input", True)),
    ],
)
@pytest.mark.parametrize("recipe", [MXFP4, Rules(None)], ids=["mxfp4", "high precision"])
def test_it_names_the_first_inf_or_nan(spoil, want, recipe):
    model, x, g = mlp(), randn(32, 32), randn(32, 32)
    inspector = te.Inspector(model)
    for i in range(3):
        if i == 1:
            with torch.no_grad():
                spoil(model, x, g)
        with inspector:
            step(model, recipe, x, g)
    assert inspector.fault == (1, *want)
    assert inspector.report.rows[0].nonfinite
    assert f"step 2: '{want[0]}'" in inspector.report.table()


def test_every_nth_step_goes_to_each_output_and_names_stay_text(tmp_path):
    class Writer(dict):
        def add_scalar(self, tag, value, step):
            self[tag, step] = value

    name, writer, log = '_$\\frac{$ <b>"\n\x1b[2J', Writer(), tmp_path / "log.jsonl"
    layer = linear(name=name)
    inspector = te.Inspector(layer, every=2, log=log, writer=writer, keep=2)
    for _ in range(5):
        with inspector:
            step(layer, "row", randn(8, 24))
    assert [report.step for report in inspector.reports] == [2, 4]
    records = [json.loads(line) for line in log.read_text().splitlines()]
    assert [(each["step"], each["layer"]) for each in records[::9]] == [
        (n, name) for n in (0, 2, 4)
    ]
    escaped, worst = repr(name)[1:-1].replace("\\\\", "\\"), inspector.report.rows[0]
    assert records[18] == {"step": 4, "fault": False, **worst._asdict()}
    assert writer[f"{escaped}/{worst.product}.{worst.tensor}/harm", 4] == worst.harm
    lines = inspector.report.table(3).splitlines()
    assert (len(lines), lines[2].startswith(escaped), lines[-1]) == (6, True, "and 6 more")
    inspector.plot(tmp_path / "harm.svg")
    assert "&lt;b&gt;" in (tmp_path / "harm.svg").read_text()


def test_compiled_and_checkpointed_models_give_the_same_report():
    model, x = te.name_layers(torch.nn.Sequential(te.LayerNormMLP(32, 16))), randn(8, 32)
    want = inspected(model, "current", x)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    plain = step(compiled, "current", x)
    with te.Inspector(compiled) as inspector:
        assert_equal(step(compiled, "current", x), plain)
    assert inspector.report.rows == want.rows
    with inspector, quantized("current"):
        y = checkpoint(model, x.requires_grad_(), use_reentrant=False)
        y.backward(randn(8, 32, seed=9))
    assert inspector.report.rows == want.rows


def test_planted_outliers_are_found_and_ruled_out():
    """One input of the middle layer is huge, and its weights ignore that input."""
    model = torch.nn.Sequential(*(linear(32, 32, seed=i) for i in range(3)))
    with torch.no_grad():
        model[0].bias[3], model[1].weight[:, 3] = 1e6, 0
    x = randn(64, 32)
    assert inspected(model, "current", x).rows[0][:3] == ("1", "fprop", "input")
    with te.Advisor(model, [CURRENT, ROW], emulate=True) as advisor:
        exact = model(x.requires_grad_())
        exact.backward(randn(64, 32, seed=9))
    assert advisor.table(1).splitlines()[1].startswith("1 ")
    rules = advisor.rules(0.15)
    assert rules == Rules(CURRENT, [Rule("1", None, "fprop"), Rule("1", ROW, "wgrad")])
    assert (
        error(step(model, rules, x)[0], exact) < 0.07 < 0.5 < error(step(model, ROW, x)[0], exact)
    )
    assert all(rule.recipe is None for rule in advisor.rules(0).rules)


@pytest.mark.parametrize("grouped", [False, True])
def test_the_advisors_errors_are_those_of_running_each_recipe(grouped):
    layer = te.GroupedLinear(1, 24, 40, bias=False) if grouped else linear(bias=False)
    x, options = randn(8, 24), {"m_splits": [8]} if grouped else {}
    with te.Advisor(layer, [RECIPES["delayed"], MXFP4], emulate=True) as advisor:
        exact = step(layer, Rules(None), x, **options)
    for i, recipe in enumerate([CURRENT, MXFP4]):
        pairs = zip(step(layer, recipe, x, **options), exact, strict=True)
        want = [max(((a - b).norm(dim=i) / b.norm(dim=i)).mean() for i in (0, 1)) for a, b in pairs]
        found = [errors[i] for errors in advisor.errors[""].values()]
        assert found == pytest.approx([float(each) for each in want], rel=1e-4)


def test_ranges_carry_names_only_under_a_profiler():
    model = torch.nn.Sequential(te.LayerNormMLP(32, 16, name="first"), linear(32, 8))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step(model, "current", randn(8, 32))
    names = {f"{layer} {way}" for layer in ("first", "Linear") for way in ("forward", "backward")}
    assert names <= {event.name for event in profile.events()}
    assert te._watching.note(model[0]) is None


def test_misuse():
    layer, x = linear(), randn(8, 24)
    inspector = te.Inspector(layer)
    with pytest.raises(RuntimeError, match="no step has been inspected"):
        inspector.report.table()
    with pytest.warns(UserWarning, match="no quantized layer ran"), inspector:
        layer(x)
    with inspector, quantized("current"):
        y = layer(x)
        with pytest.raises(RuntimeError, match="at a time"), te.Inspector(layer):
            pass
    with pytest.warns(UserWarning, match="put backward inside"):
        y.sum().backward()
    with inspector:
        step(layer, "nvfp4", x[:0])
    with pytest.raises(ValueError, match="every must be an integer"):
        te.Inspector(layer, every=0)
    with pytest.raises(TypeError, match="add_scalar"):
        te.Inspector(layer, writer="runs")
    with pytest.raises(TypeError, match="list of one or more"):
        te.Advisor(layer, ROW)
    with pytest.raises(ValueError, match="budget must be"):
        te.Advisor(layer, [ROW]).rules(5)
    with (
        pytest.raises(ValueError, match="has an inf or NaN"),
        te.Advisor(layer, [ROW], emulate=True),
    ):
        layer(x / 0)


def _on_a_rank():
    rank, group = torch.distributed.get_rank(), torch.distributed.group.WORLD
    x, g = randn(8, 24).chunk(2)[rank], randn(8, 40).chunk(2)[rank]
    rows = inspected(linear(), "mxfp8", x, g).rows
    split = te.LayerNormMLP(32, 64, set_parallel_mode=True, tp_group=group, sequence_parallel=True)
    with te.Advisor(split, [ROW]) as advisor:
        step(split, Rules(None), randn(32, 32, seed=rank))
    found = inspected(split, "row", randn(32, 32, seed=rank)).rows
    return rows, inspected(linear(), "row", x / (1 - rank)).fault, found, advisor.errors


def test_ranks_share_one_report():
    first, second = ranks.run(2, _on_a_rank)
    assert first == second
    whole = by_label(inspected(linear(), "mxfp8", randn(8, 24), randn(8, 40)))
    row = next(row for row in first[0] if row[1:3] == ("fprop", "input"))
    assert row[4:] == pytest.approx(whole[row[:3]][4:])
    assert first[1] == (0, "", "fprop", "input", False)
    assert all(0.01 < row.error < 0.04 for row in first[2] if row.error is not None)
    assert all(0.02 < e < 0.06 for each in first[3].values() for (e,) in each.values())
