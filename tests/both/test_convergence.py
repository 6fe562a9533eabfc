"""The convergence script, at a size that takes seconds."""

import json
import math
import runpy

import pytest

from support import ROOT

SCRIPT = runpy.run_path(str(ROOT / "benchmarks" / "convergence.py"))
TEXT = "Où est la plume de ma tante?\nElle est là, près du café.\n" * 200


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(arguments):
        small = "--width 32 --layers 1 --steps 8 --seeds 1 --recipe current"
        monkeypatch.setattr("sys.argv", ["convergence", *small.split(), *arguments.split()])
        with pytest.raises(SystemExit) as ended:
            SCRIPT["main"]()
        return ended.value.code

    monkeypatch.chdir(tmp_path)
    (tmp_path / "text").write_text(TEXT)
    return run


def test_both_frameworks_train_one_model_and_no_run_is_repeated(run, tmp_path, capsys):
    assert run("--text text") == 0
    results, table = tmp_path / "convergence.jsonl", capsys.readouterr().out
    runs = [json.loads(line) for line in results.read_text().splitlines()]
    losses = {(each["of"]["framework"], each["of"]["recipe"]): each["losses"] for each in runs}
    assert len(losses) == 4
    for name in "bfloat16", "current":
        assert losses["torch", name][-1] < losses["torch", name][0] - 0.2
        assert losses["jax", name] == pytest.approx(losses["torch", name], rel=1e-3)
    assert losses["torch", "current"] != losses["torch", "bfloat16"]
    assert (tmp_path / "convergence.png").read_bytes().startswith(b"\x89PNG")

    (tmp_path / "text").write_text(TEXT, "utf-16", newline="\r\n")
    results.write_text(results.read_text().rstrip(), "utf-8-sig", newline="\r\n")
    assert run("--text text") == 0
    assert capsys.readouterr().out == table
    assert run("--framework torch --seeds 2 --text text") == 0
    assert len(SCRIPT["stored"](results)) == 6


def test_precise_forward_products_leave_only_the_gradients_quantized(run, tmp_path):
    assert run("--framework torch --steps 2 --precise fprop --text text") == 0
    plain, skipped = SCRIPT["stored"](tmp_path / "convergence.jsonl").values()
    assert skipped["losses"][-1] == skipped["unquantized"] != plain["unquantized"]


@pytest.mark.parametrize(
    ("name", "baseline", "ends", "within"),
    [
        ("current", (2, 2), (2.009, 2.009), True),
        ("current", (2, 2), (2.011, 2.011), False),
        ("current", (1.99, 2.01), (2.019, 2.019), True),
        ("nvfp4", (2, 2), (2.039, 2.039), True),
        ("nvfp4", (1.9, 2.1), (2.041, 2.041), False),
        ("mxfp4", (2, 2), (2, math.nan), False),
    ],
)
def test_the_verdict(name, baseline, ends, within):
    def runs(losses):
        return [{"losses": [loss], "unquantized": loss} for loss in losses]

    table, passed = SCRIPT["summary"]({"jax": {"bfloat16": runs(baseline), name: runs(ends)}})
    assert (passed, "MISSED" in table) == (within, not within)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--text absent", "'absent': No such file"),
        ("--text short", "needs 10250 bytes"),
        ("--results text --text text", "--results 'text' is not this script's"),
        ("--seeds 0 --text text", "--seeds must be an integer from 1"),
        ("--width 30 --text text", "multiple of 8"),
    ],
)
def test_bad_input(run, tmp_path, arguments, message):
    (tmp_path / "short").write_text("short")
    assert message in run(arguments)
    assert (tmp_path / "text").read_text() == TEXT
