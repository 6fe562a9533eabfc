"""The `narrowcast` command."""

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from narrowcast import __version__
from narrowcast.cli import bench, check, demo, export, info
from narrowcast.cli._output import printable

_COMMANDS = {"info": info, "demo": demo, "check": check, "bench": bench, "export": export}
"""Each has `add_arguments`, `run`, which gives a report, and `render`, which puts it in words."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {_one_line(message)} (see {self.prog} --help)\n")


def _one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="narrowcast", description="FP8 and FP4 training for PyTorch and JAX.")
    parser.add_argument("--version", action="version", version=f"narrowcast {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        sub = commands.add_parser(
            name, help=command.__doc__, description=command.__doc__, allow_abbrev=False
        )
        command.add_arguments(sub)
        sub.add_argument("--json", action="store_true", help="print the report as JSON")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    command = _COMMANDS[options.command]
    # JAX would take most of the GPU's memory at once, and PyTorch may have to share it.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    try:
        with contextlib.redirect_stdout(sys.stderr):  # Whatever a library prints is not the report.
            report = command.run(options)
        print(json.dumps(report, indent=2) if options.json else command.render(report), flush=True)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except Exception as error:
        if sys.flags.dev_mode:  # `python -X dev -m narrowcast` shows the traceback.
            raise
        message = str(error).replace("emulate=True", "--emulate") or type(error).__name__
        print(f"narrowcast {options.command}: {_one_line(message)}", file=sys.stderr)
        return 1
    return 0 if report.get("ok", True) else 1
