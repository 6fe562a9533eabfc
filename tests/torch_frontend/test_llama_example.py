"""The example that trains with FSDP2 and tensor parallelism."""

import contextlib
import importlib
import io
import os
import re
import signal
import sys
import time

import pytest

import ranks
from support import ROOT
from torch_support import DEVICE

SMALL = "--steps 4 --save-every 2 --batch 2 --length 32 --width 64 --layers 1 --recipe delayed"


def losses(folder, tp, killed=False):
    sys.path.insert(0, str(ROOT / "examples"))
    example = importlib.import_module("llama_parallel")
    arguments = example.parse([*SMALL.split(), "--tp", str(tp), "--checkpoints", str(folder)])
    save = example.dcp.async_save

    def die_during_the_second_save(state, checkpoint_id, **options):
        if checkpoint_id.name == "2":
            return save(state, checkpoint_id=checkpoint_id, **options)
        checkpoint_id.mkdir(exist_ok=True)
        (checkpoint_id / "__0_0.distcp").write_bytes(b"cut short")
        time.sleep(0.1)
        return os.kill(os.getpid(), signal.SIGKILL)

    if killed:
        example.dcp.async_save = die_during_the_second_save
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        example.train(arguments, DEVICE)
    return [float(loss) for loss in re.findall(r"loss (\S+)", printed.getvalue())]


def test_it_is_killed_and_resumes_with_the_same_losses(tmp_path):
    whole = ranks.run(4, losses, tmp_path / "whole", 2)[0]
    assert whole[3] < whole[0]
    with pytest.raises(EOFError):
        ranks.run(4, losses, tmp_path / "killed", 2, True)
    assert ranks.run(4, losses, tmp_path / "killed", 2)[0] == whole[2:]
