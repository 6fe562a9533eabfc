"""The `narrowcast` command, as users run it."""

import itertools
import json
import math
import textwrap

import pytest

from narrowcast.cli import main
from narrowcast.cli.bench import workload
from narrowcast.cli.check import cases
from narrowcast.cli.demo import text
from narrowcast_backends import dispatch
from support import RECIPES, python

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


def test_bench_times_each_recipe_beside_its_baseline(capsys, monkeypatch, framework_name):
    for name in "ON_CPU", "ON_GPU":
        monkeypatch.setattr(workload, name, workload.INTERPRETED)
    monkeypatch.setattr(workload, "ROUNDS", 1)
    monkeypatch.setattr(workload, "_BURST_SECONDS", 0)
    choice = (
        "--framework",
        framework_name,
        "--recipe",
        "row",
        "--workload",
        "linear",
        "mlp",
        "block",
        "decode",
    )
    results = report_of(capsys, "bench", *choice)["results"]
    pairs = [pair for pair in itertools.pairwise(results) if pair[1]["variant"] == "row"]
    assert len(pairs) == {"torch": 4, "jax": 2}[framework_name]
    for baseline, result in pairs:
        assert result["speedup"] == pytest.approx(baseline["microseconds"] / result["microseconds"])
