"""Measures a language model's perplexity under each recipe, on windows spread through a text.

With --exported it measures the checkpoints that `narrowcast export` made of the model instead,
with only the weights quantized.
"""

import copy
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import _arguments
import _inputs
import torch
from safetensors.torch import load_file

import narrowcast as nc

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def perplexity(model: Any, windows: torch.Tensor) -> float:
    losses = [model(row, labels=row, use_cache=False).loss for row in windows[:, None]]
    return math.exp(torch.stack(losses).mean())


def exported_weights(folder: Path) -> Iterator[tuple[str, torch.Tensor]]:
    """Read by the formulas of docs/export.md, with none of narrowcast's code."""
    config = json.loads((folder / "config.json").read_bytes())["quantization_config"]
    stored = {k: x for shard in folder.glob("*.safetensors") for k, x in load_file(shard).items()}
    for key, scale in stored.items():
        layer, _, leaf = key.rpartition(".")
        if leaf not in ("weight_scale", "weight_scale_inv"):
            continue
        codes = stored.get(f"{layer}.weight_packed", stored.get(f"{layer}.weight", scale))
        if codes.dtype is torch.uint8:
            codes = E2M1[torch.stack([codes & 15, codes >> 4], 2).flatten(1).long()]
        scale = torch.exp2(scale - 127.0) if scale.dtype is torch.uint8 else scale.float()
        if scale.dim():
            high, wide = config.get("weight_block_size") or (1, codes.shape[1] // scale.shape[1])
            scale = scale.repeat_interleave(high, 0).repeat_interleave(wide, 1)
            scale = scale[: codes.shape[0], : codes.shape[1]]
        weight = codes.float() * scale * stored.get(f"{layer}.weight_scale_2", 1)
        yield f"{layer}.weight", weight / stored.get(f"{layer}.weight_global_scale", 1)


def with_exported(model: Any, folder: Path) -> Any:
    try:
        weights = dict(exported_weights(folder))
        other = copy.deepcopy(model)
        if other.load_state_dict(weights, strict=False).unexpected_keys or not weights:
            raise ValueError("it has other layers")
    except (OSError, KeyError, ValueError, RuntimeError) as error:
        _arguments.fail(f"--exported {str(folder)!r} must be an export of --model: {error!s:.200}")
    return other


def main() -> None:
    parser = _inputs.parser(__doc__, length=1024)
    parser.add_argument("--windows", type=_arguments.positive, default=12, help="default: 12")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--exported", nargs="+", type=Path, default=[], metavar="FOLDER")
    choice.add_argument(
        "--recipes",
        nargs="+",
        choices=_arguments.RECIPES,
        default=_arguments.RECIPES,
        help="default: all",
    )
    arguments = parser.parse_args()
    count = arguments.windows
    model, _, rows = _inputs.load(arguments, count + 1)
    windows = rows[torch.arange(count) * (len(rows) - 1) // count].to(model.device)

    # Frozen, and not under `no_grad`: delayed scales move only while gradients are enabled.
    model.requires_grad_(False)
    original = perplexity(model, windows)
    print(f"perplexity over {count} windows of {arguments.length} tokens")
    print(f"original {original:8.2f}", flush=True)
    for folder in arguments.exported:
        found = perplexity(with_exported(model, folder), windows)
        print(f"{folder.name:8} {found:8.2f} {found / original - 1:+7.2%}", flush=True)
    for name in () if arguments.exported else arguments.recipes:
        recipe = _arguments.RECIPES[name]
        nc.torch.convert(model, recipe, emulate=True)
        if recipe.plan().delayed:  # Its scales start at 1. The last window is not a measured one.
            perplexity(model, rows[-1:].to(model.device))
        found = perplexity(model, windows)
        print(f"{name:8} {found:8.2f} {found / original - 1:+7.1%}", flush=True)


if __name__ == "__main__":
    main()
