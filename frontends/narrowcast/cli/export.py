"""Quantize a Hugging Face model into a checkpoint for transformers and vLLM."""

import argparse
import contextlib
import re
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from narrowcast._extras import installed, require
from narrowcast.cli._output import printable, table
from narrowcast_core.plan import Recipe
from narrowcast_core.recipes import RECIPES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a model's folder, or its name on the Hub")
    parser.add_argument("out", metavar="OUT", help="the folder to make")
    parser.add_argument("--recipe", choices=RECIPES, default="block", help="by default, block")
    parser.add_argument(
        "--scales",
        choices=("pow2", "float32"),
        help="by default, as in training: pow2 for block and row, float32 for current",
    )
    parser.add_argument(
        "--layout",
        choices=("transformers", "vllm", "compressed-tensors", "modelopt"),
        help="for current and delayed, transformers (the default) or vllm; "
        "for mxfp8 and nvfp4, compressed-tensors (the default) or modelopt",
    )
    parser.add_argument(
        "--disable-2d-quantization",
        action="store_true",
        help="for nvfp4: a scale for each 16 weights, not for each 16 x 16 as in training",
    )
    parser.add_argument(
        "--skip",
        action="append",
        default=[],
        metavar="GLOB",
        help="leave these layers too, such as down_proj or 'layers.0.*'; may be repeated",
    )
    parser.add_argument("--force", action="store_true", help="replace the checkpoint at OUT")


def _recipe(options: argparse.Namespace) -> Recipe | str:
    name: str = options.recipe
    changes: dict[str, Any] = {}
    if options.scales:
        if name not in ("block", "current", "row"):
            raise ValueError(f"--scales goes with --recipe block, current or row; got {name}")
        pow2 = options.scales == "pow2"
        changes = {"use_f32_scales": not pow2} if name == "block" else {"use_power_2_scales": pow2}
    if options.disable_2d_quantization:
        if name != "nvfp4":
            raise ValueError(f"--disable-2d-quantization goes with --recipe nvfp4; got {name}")
        changes = {"disable_2d_quantization": True}
    return replace(RECIPES[name], **changes) if changes else name  # type: ignore[type-var]


@contextlib.contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """By default these end the process at once, which would leave the unfinished files."""
    main = threading.current_thread() is threading.main_thread()
    known = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    caught = [number for number in known if main and signal.getsignal(number) == signal.SIG_DFL]
    for number in caught:
        signal.signal(number, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        for number in caught:
            signal.signal(number, signal.SIG_DFL)


def _in_flags(message: str) -> str:
    return re.sub(r"\b(layout|skip)=", r"--\1 ", message.replace("force=True", "--force"))


def run(options: argparse.Namespace) -> dict[str, Any]:
    recipe = _recipe(options)
    require("export", "torch", "safetensors")
    from narrowcast.torch import export

    if not sys.stderr.isatty() and installed("huggingface_hub"):
        from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

        disable_progress_bars()
    with _unwinding_on_signals(), warnings.catch_warnings():
        warnings.simplefilter("ignore", export.ExportWarning)  # They are in the report.
        try:
            report = export.quantize_checkpoint(
                options.source,
                options.out,
                recipe,
                layout=options.layout,
                skip=options.skip,
                force=options.force,
                progress=True,
            )
        except (OSError, ValueError) as error:
            raise ValueError(_in_flags(str(error))) from error
    return vars(report) | {
        "source": options.source,
        "out": str(report.out),
        "recipe": options.recipe,
        "layers": [layer._asdict() for layer in report.layers],
        "warnings": list(map(_in_flags, report.warnings)),
    }


def render(report: dict[str, Any]) -> str:
    layers = report["layers"]
    rows = [
        (printable(layer["name"]), " x ".join(map(str, layer["shape"])), f"{layer['error']:.2%}")
        for layer in layers
    ]
    worst = max(layers, key=lambda layer: layer["error"])
    lines = [
        *(f"Left {name}: {why}." for name, why in report["left"].items()),
        f"Wrote {report['out']}: {len(layers)} layers under {report['recipe']}, "
        f"{report['bytes'] / 2**20:,.1f} MiB from {report['source_bytes'] / 2**20:,.1f}.",
        f"The largest error is {worst['error']:.2%}, in {worst['name']}.",
        *(f"Warning: {warning}." for warning in report["warnings"]),
    ]
    return "\n".join([table([("layer", "shape", "error"), *rows]), "", *map(printable, lines)])
