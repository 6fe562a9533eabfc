"""The `narrowcast` command, as users run it."""

import functools
import itertools
import json
import math
import textwrap
from xml.etree import ElementTree

import numpy as np
import pytest

from narrowcast.cli import main
from narrowcast.cli.bench import report as bench_report
from narrowcast.cli.bench import workload
from narrowcast.cli.check import cases
from narrowcast.cli.demo import text
from narrowcast_backends import dispatch
from support import RECIPES, normal, python

PROSE = "Où est la plume de ma tante?\nElle est là, près du café.\n" * 20


def report_of(capsys, *arguments):
    assert main([*arguments, "--json"]) == 0
    printed = capsys.readouterr()
    assert not printed.err  # No progress bar, off a terminal.
    return json.loads(printed.out)


def test_info(capsys):
    report = report_of(capsys, "info", "--arch", "gfx942")
    assert (report["arch"], report["backend"], list(report["recipes"])) == (
        "gfx942",
        "rocm",
        list(RECIPES),
    )
    assert report["recipes"]["block"] == {"native": True, "reason": ""}
    assert main(["info", "--arch", "sm999"]) == 0
    assert "unknown architecture 'sm999'" in capsys.readouterr().out


def test_the_demo_learns_under_a_recipe(capsys, tmp_path, framework_name):
    (tmp_path / "t.txt").write_text(PROSE)
    options = "--framework", framework_name, "--recipe", "delayed", "--steps", "12"
    report = report_of(
        capsys,
        "demo",
        *options,
        "--text",
        str(tmp_path / "t.txt"),
        "--plot",
        str(tmp_path / "l.png"),
    )
    assert (report["framework"], report["backend"], report["recipe"]) == (
        framework_name,
        dispatch.current().name,
        "delayed",
    )
    assert report["native"] == bool(dispatch.current().drivers)
    assert len(report["losses"]) == len(report["baseline_losses"]) == 12
    assert report["losses"] != report["baseline_losses"]
    assert report["losses"][-1] < 0.8 * math.log(256)
    assert abs(report["gap"]) < 0.05
    assert (tmp_path / "l.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "t").write_bytes(
        PROSE.replace("\n", newline).replace("é", "e\u0301").encode(encoding)
    )
    assert text.read(tmp_path / "t") == PROSE.rstrip().encode()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--text missing", "'missing': No such file"),
        ("--text .", "Is a directory"),
        ("--text empty", "has 0 bytes"),
        ("--text latin", "save it as UTF-8"),
        ("--text bare16", "byte-order mark"),
        ("--text huge", "limit of 256 MiB"),
        ("--steps 0", "--steps must be an integer from 1"),
        ("--plot nowhere/a.png", "cannot write"),
        ("--plot latin", "must end in"),
    ],
)
def test_bad_input_gets_one_line(capsys, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    for name, content in {
        "empty": b"",
        "latin": PROSE.encode("cp1252"),
        "bare16": "text".encode("utf-16-le"),
    }.items():
        (tmp_path / name).write_bytes(content)
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(1 << 32)
    assert main(["demo", "--json", *arguments.split()]) == 1
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("\n")) == ("", 1)
    assert message in printed.err


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        ("demo --recipe fp6", {}, "invalid choice: 'fp6'"),
        ("info", {"backend": "tpu"}, "NARROWCAST_BACKEND"),
        ("demo --recipe nvfp4", {"arch": "sm90"}, "Pass --emulate"),
    ],
)
def test_a_failing_process_prints_one_line(arguments, variables, message):
    done = python("-m", "narrowcast", *arguments.split(), **variables)
    assert done.returncode
    assert (done.stdout, done.stderr.count("\n")) == ("", 1)
    assert message in done.stderr


@pytest.mark.parametrize("missing", ["torch", "jax"])
def test_a_missing_framework_names_its_extra(missing):
    done = python("-c", f"import sys; sys.modules['{missing}'] = None; import narrowcast.{missing}")
    assert f"install narrowcast[{missing}]" in done.stderr


def test_availability_follows_the_architecture(framework_name):
    code = {
        "torch": """
            from narrowcast.torch import *
            print(is_fp8_available(), is_bf16_available(True), fp8.check_mxfp8_support()[0], end="")
            print("", get_device_compute_capability())
        """,
        "jax": """
            from narrowcast.jax import autocast
            from narrowcast.jax.quantize import *
            print(is_fp8_available()[0], is_scaling_mode_supported(ScalingMode.NO_SCALING), end=" ")
            print(is_fp8_available(ScalingMode.MXFP8_1D_SCALING)[0], end=" ")
            print(divmod(get_device_compute_capability(0), 10))
        """,
    }
    enter = "import narrowcast\nautocast(True, recipe=narrowcast.recipe.MXFP8BlockScaling())"
    script = f"{textwrap.dedent(code[framework_name])}{enter}.__enter__()"
    done = python("-c", script, arch="gfx942")
    assert done.stdout == "True (True, '') False (9, 4)\n"
    assert "MXFP8BlockScaling is not native on gfx942" in done.stderr


def test_check_passes_and_then_catches_a_wrong_kernel(capsys, monkeypatch, framework_name):
    from narrowcast_backends.kernels import quantize

    every = cases.Suite.__iter__
    wanted = "quantize block input (32, 128) bfloat16", "matmul row (131, 150, 48) bfloat16 bias"
    monkeypatch.setattr(
        cases.Suite, "__iter__", lambda self: (c for c in every(self) if c.name in wanted)
    )
    if dispatch.current().drivers:
        pytest.skip("on a GPU, tests/gpu runs the whole check")
    with dispatch.using(dispatch.Dispatcher("cuda", "sm90")):
        runs = report_of(capsys, "check", "--framework", framework_name)["runs"]
    assert [(run["path"], run["passed"]) for run in runs] == [("tuned", 2), ("portable", 1)]
    monkeypatch.setattr(quantize.elements, "triton_type", lambda _: quantize.tl.float8e5)
    with dispatch.using(dispatch.Dispatcher("cuda", "sm90")):
        assert main(["check", "--framework", framework_name]) == 1
    assert f"FAILED {framework_name}, tuned: {wanted[0]}" in capsys.readouterr().out


@pytest.fixture
def brief(monkeypatch):
    for name in "ON_CPU", "ON_GPU":
        monkeypatch.setattr(workload, name, workload.INTERPRETED)
    monkeypatch.setattr(workload, "ROUNDS", 1)
    monkeypatch.setattr(workload, "_BURST_SECONDS", 0)


def test_bench_times_each_recipe_beside_its_baseline(capsys, brief, framework_name):
    kinds = ["linear", "mlp", "block", "step", "decode", "cross-entropy", "quantize"]
    choice = "--framework", framework_name, "--recipe", "row", "--workload", *kinds
    groups = bench_report.grouped(report_of(capsys, "bench", *choice)["results"])
    assert len(groups) == {"torch": 7, "jax": 3}[framework_name]
    tiny = workload.INTERPRETED.block
    shared = ["linear 32 x 32 x 32", tiny.mlp_name, tiny.name]
    assert [name for _, name in groups][:3] == shared
    for (_, name), (baseline, ours, *_) in groups.items():
        assert (baseline["ours"], ours["ours"]) == (False, True)
        assert ours["speedup"] == pytest.approx(baseline["microseconds"] / ours["microseconds"])
        if "training step" in name:
            assert ours["tokens_per_second"] == pytest.approx(32e6 / ours["microseconds"])
        if framework_name == "jax":  # At least the result and the input's gradient, in 16 bits.
            assert baseline["mebibytes_at_peak"] > 2 * 32 * 32 * 2 / 2**20
            share = ours["mebibytes_at_peak"] / baseline["mebibytes_at_peak"]
            assert ours["share_of_peak"] == share


def test_bench_outlives_failures_and_saves_as_it_goes(
    capsys, brief, monkeypatch, tmp_path, framework_name
):
    half = pytest.importorskip(f"narrowcast.cli.bench.with_{framework_name}")

    def workloads(kinds, *_):
        if kinds != ["linear"]:
            raise {"mlp": MemoryError("full"), "block": KeyboardInterrupt()}[kinds[0]]
        works = {name: lambda: workload.Variant(list) for name in ("plain", "row")}
        fails = {name: lambda: workload.Variant(lambda: 1 / 0) for name in ("block", "peer")}
        yield workload.Workload("w", works | fails, id, peers=("peer",))

    monkeypatch.setattr(half, "workloads", workloads)
    path = tmp_path / "r.json"
    command = "bench", "--framework", framework_name, "--save", str(path), "--workload", "linear"
    assert main([*command, "mlp", "block"]) == 130
    results = json.loads(path.read_text())["results"]
    assert [("speedup" in result, result.get("failed")) for result in results] == [
        *[(True, None)] * 2,
        *[(False, failed) for failed in (True, False, True)],
    ]
    assert main([*command, "mlp"]) == 1
    printed = capsys.readouterr().out
    assert "MemoryError: full" in printed
    assert printed.endswith(f"{framework_name}, w: block\nFAILED {framework_name}, mlp: all\n")


def test_a_variant_that_fails_in_a_later_round_loses_no_other(brief):
    calls = iter(range(4))  # As many as come before the rounds.
    variants = {"plain": list, "ours": list, "peer": lambda: next(calls)}
    made = workload.for_each(workload.Variant, variants)
    results = workload.race(workload.Workload("w", made, id, peers=("peer",)))
    assert ["speedup" in result for result in results.values()] == [True, True, False]
    assert (results["peer"]["error"], results["peer"]["failed"]) == ("StopIteration:", False)


def test_a_run_that_times_nothing_leaves_the_saved_one(tmp_path):
    pytest.importorskip("jax")
    (path := tmp_path / "r.json").write_text("earlier")
    assert main(["bench", "--framework", "jax", "--workload", "graph", "--save", str(path)]) == 0
    assert [each.read_text() for each in tmp_path.iterdir()] == ["earlier"]


def test_a_saved_report_compares_the_frameworks_and_is_drawn_as_text(capsys, tmp_path):
    name, path, picture = "$x^$ <b> 1 x 2", tmp_path / "r.json", tmp_path / "r.svg"
    results = [
        {"framework": framework, "workload": name, "variant": variant, "native": True}
        | {"ours": True, "microseconds": time, "speedup": 100 / time}
        for framework, variant, time in [("torch", "row", 50), ("jax", "row", 80), ("jax", "b", 1)]
    ]
    bench_report.compare_frameworks(results)
    assert [result.get("time_over_torch") for result in results] == [None, 1.6, None]
    report = report_of(capsys, "info") | {"hardware": "a $\\bad$ GPU", "results": results}
    path.write_text(json.dumps(report))
    assert main(["bench", "--load", str(path), "--plot", str(picture)]) == 0
    assert "time over PyTorch's" in capsys.readouterr().out
    drawn = {text.text for text in ElementTree.parse(picture).findall(".//{*}text")}
    assert {"JAX: $x^$ <b>", "2.00", "1.25", "Speed-up over the baseline on a $\\bad$ GPU"} <= drawn


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--load missing", "'missing': No such file"),
        ("--load other", "is not a report"),
        ("--load other --recipe row", "takes no --recipe"),
        ("--save nowhere/r.json", "cannot write --save"),
        ("--plot other", "must end in"),
    ],
)
def test_bench_refuses_bad_files_before_it_times(capsys, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other").write_text('{"results": [1]}')
    assert main(["bench", *arguments.split()]) == 1
    assert message in capsys.readouterr().err


def test_the_profile_counts_each_call_of_our_variants(capfd, brief):
    pytest.importorskip("torch")
    choice = "--framework", "torch", "--recipe", "row", "--workload", "linear", "--profile"
    assert main(["bench", *choice, "--json"]) == 0
    report = json.loads(capfd.readouterr().out)
    baseline, ours, *_ = report["results"]
    assert "kernels" not in baseline
    calls = {kernel["name"]: kernel["microseconds"] for kernel in ours["kernels"]}
    totals = list(map(sum, calls.values()))
    assert totals == sorted(totals, reverse=True)
    assert not [name for name in calls if name.endswith(" forward")]  # The layers' ranges.
    if not dispatch.current().drivers:
        assert len(calls["aten::mm"]) == 3
    assert "profile of row" in bench_report.render(report)


def test_the_steps_models_are_the_same_llama():
    torch = pytest.importorskip("torch")
    from narrowcast.cli.bench import llama, training

    for fused in False, True:
        with torch.device("meta"):
            weights = llama.Llama(workload.ON_GPU.model, fused).parameters()
        assert sum(weight.numel() for weight in weights) == 1_235_814_400  # Llama-3.2-1B's.
    size = workload.INTERPRETED.model
    stock, ours = (training.built(lambda f=f: llama.Llama(size, f), "float32") for f in (0, 1))
    values = torch.nn.utils.parameters_to_vector(stock.parameters()).detach()
    values = values + torch.randn_like(values) / 4
    tokens, targets = torch.randint(size.vocabulary, (2, 2, 16), device=values.device)
    seen = []
    for model in stock, ours:
        torch.nn.utils.vector_to_parameters(values, model.parameters())
        (loss := model(tokens, targets.flatten())).backward()
        seen.append((loss, torch.cat([weight.grad.flatten() for weight in model.parameters()])))
    torch.testing.assert_close(*seen)


def test_the_steps_variants_train_two_sets_of_weights(monkeypatch):
    torch = pytest.importorskip("torch")
    from narrowcast.cli.bench import step, training

    graphs, trained = [], []

    def count(graph, _):
        graphs.append(graph)
        return graph

    def note(size, model, optimizer, recipe, variant=step._variant):
        assert set(model.parameters()) == set(optimizer.param_groups[0]["params"])
        trained.append(optimizer)
        return variant(size, model, optimizer, recipe)

    monkeypatch.setattr(training, "compiles", lambda: True)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=count))
    monkeypatch.setattr(step, "_variant", note)
    recipes = {name: RECIPES[name] for name in ("delayed", "block")}
    variants = step.workload(workload.INTERPRETED.model, "bfloat16", recipes).variants
    for name in "bfloat16", "bfloat16, compiled", *recipes:
        assert variants[name]().step().item() == pytest.approx(math.log(100), rel=0.05)
    assert len(graphs) == 2  # One for all the blocks, and one for the head with its loss.
    assert (trained[0], trained[2]) == (trained[1], trained[3])
    for optimizer in trained[::2]:
        moments = [state["exp_avg_sq"] for state in optimizer.state_dict()["state"].values()]
        assert {(moment.dtype, bool(moment.any())) for moment in moments} == {
            (torch.bfloat16, True)
        }


def test_jaxs_blocks_compute_the_same():
    jax = pytest.importorskip("jax")
    from narrowcast.cli.bench import jax_llama

    block = workload.INTERPRETED.block
    layers = jax_llama.StockBlock(block, "float32"), jax_llama.fused_block(block, "float32")
    x, seeds = normal(*block.batch), itertools.count(1)
    shapes = jax.eval_shape(layers[0].init, jax.random.key(0), x)
    stock = jax.tree.map(lambda each: normal(*each.shape, seed=next(seeds)) / 4, shapes)
    q, k, v, out, norm, gate, up, down, mlp_norm = jax.tree.leaves(stock)
    attention = {
        "query": {"scale": norm, "kernel": q},
        "kv": {"kernel": np.stack([k, v], 1)},
        "out": {"kernel": out},
    }
    mlp = {"scale": mlp_norm, "wi_kernel": np.stack([gate, up], 1), "wo_kernel": down}
    ours = {"params": {"attention": attention, "mlp": mlp}}
    with jax.default_matmul_precision("highest"):
        want, got = (jax.jit(f.apply)(v, x) for f, v in zip(layers, (stock, ours), strict=True))
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5)
