"""A saved Llama, and ways to run the command on it."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from narrowcast.cli import main


@pytest.fixture(scope="module")
def model():
    from export_formats import QKV, build  # It skips where transformers is missing.

    made = build(dtype=torch.bfloat16, tie_word_embeddings=True, attention_bias=True)
    made.get_submodule(QKV[1]).weight.data *= 3  # So that a shared scale shows.
    return made


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    """Each matrix has a shard of its own."""
    folder = tmp_path_factory.mktemp("llama")
    model.save_pretrained(folder, max_shard_size="40KB")
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    return folder


@pytest.fixture
def source(saved, tmp_path):
    return Path(shutil.copytree(saved, tmp_path / "source"))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run(capsys):
    def run(*arguments):
        capsys.readouterr()
        assert main(["export", *map(str, arguments), "--json"]) == 0
        captured = capsys.readouterr()
        assert "\r" not in captured.err  # No progress bar off a terminal.
        return json.loads(captured.out)

    return run


@pytest.fixture
def refused(capsys, tmp_path):
    """It fails with one line, and changes nothing."""

    def snapshot():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    def refused(message, *arguments):
        before = snapshot()
        capsys.readouterr()
        assert main(["export", *map(str, arguments)]) == 1
        captured = capsys.readouterr()
        assert (captured.out, captured.err.count("\n")) == ("", 1)
        assert message in captured.err
        assert snapshot() == before

    return refused
