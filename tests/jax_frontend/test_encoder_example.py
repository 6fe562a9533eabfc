"""A short form of examples/encoder.py, on generated sentences."""

import re
import runpy

import jax
import pytest

from jax_support import layer, quantizers
from support import ROOT, normal


@pytest.fixture
def encoder(tmp_path, monkeypatch):
    kinds = "1\t\t" + "We don't see it. " * 5, "0\t*\t" + "them of like the, " * 6
    rows = [f"made\t{kinds[i % 2]}{'so ' * (i // 2)}\r\n" for i in range(16)]
    for part, chosen in ("train", rows), ("dev", rows[:3]):
        (tmp_path / f"in_domain_{part}.tsv").write_text("".join(chosen))

    def run(arguments):
        monkeypatch.setattr("sys.argv", ["encoder", "--data", str(tmp_path), *arguments.split()])
        runpy.run_path(str(ROOT / "examples" / "encoder.py"), run_name="__main__")

    return run


def test_it_learns_in_fp8(encoder, capsys):
    encoder("--recipe current --emulate --batch-size 16 --epochs 2 --fsdp")
    printed = capsys.readouterr().out
    assert "f8_e4m3" in printed
    first, last, validation = map(float, re.findall(r"loss (\S+),", printed))
    assert max(last, validation) < first / 2


def test_nvfp4_shows_in_a_jaxpr():
    """Transformer Engine's form of the example looks for FP8 there under every recipe."""
    x = normal(16, 16)
    assert "f8_e4m3" in str(jax.make_jaxpr(layer)(x, x, None, quantizers("nvfp4")))


def test_bad_input(encoder, tmp_path):
    with pytest.raises(SystemExit, match="needs 512 sentences to train on and 1 more; got 16"):
        encoder("--emulate")
    (tmp_path / "in_domain_dev.tsv").write_text("sentence,label\n")
    with pytest.raises(SystemExit, match="needs a source, 0 or 1"):
        encoder("--emulate")
    with pytest.raises(SystemExit, match="must be a folder with CoLA's raw in_domain_train"):
        encoder(f"--emulate --data {tmp_path / 'absent'}")
