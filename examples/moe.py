"""Trains a small mixture of experts on bytes of text, in high precision and under each recipe."""

import argparse
from pathlib import Path
from typing import Any

import _arguments
import torch
from torch import Tensor, nn

import narrowcast.torch as te
from narrowcast.cli.demo import text

BYTES, HEAD = 256, 32


class Block(nn.Module):
    def __init__(self, width: int, experts: int) -> None:
        super().__init__()
        self.attention = te.MultiheadAttention(
            width,
            width // HEAD,
            attention_dropout=0.0,
            input_layernorm=True,
            normalization="RMSNorm",
            qkv_format="bshd",
        )
        self.norm, self.moe = (
            te.RMSNorm(width),
            te.MoE(width, width, experts, 2, aux_loss_coeff=0.01),
        )

    def forward(self, x: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
        x = x + self.attention(x, rotary_pos_emb=angles)
        y, imbalance = self.moe(self.norm(x))
        return x + y, imbalance


class Model(nn.Module):
    def __init__(self, width: int, experts: int) -> None:
        super().__init__()
        self.embedding, self.rope = nn.Embedding(BYTES, width), te.RotaryPositionEmbedding(HEAD)
        self.blocks = nn.ModuleList(Block(width, experts) for _ in range(2))
        self.norm, self.head = te.RMSNorm(width), nn.Linear(width, BYTES, False)

    def forward(self, windows: Tensor) -> tuple[Tensor, Any]:
        """The loss of each byte given those before it, and the layers' auxiliary losses."""
        x, angles = self.embedding(windows[:, :-1]), self.rope(windows.shape[1] - 1)
        imbalances = []
        for block in self.blocks:
            x, imbalance = block(x, angles)
            imbalances.append(imbalance)
        logits = self.head(self.norm(x))
        return te.parallel_cross_entropy(logits, windows[:, 1:], reduce_loss=True), sum(imbalances)


def train(name: str, data: Tensor, arguments: argparse.Namespace) -> float:
    """The mean loss of the last tenth of the steps. Every run has the same start and batches."""
    torch.manual_seed(0)
    model = Model(arguments.width, arguments.experts).to(data.device)
    optimizer, recipe = torch.optim.AdamW(model.parameters(), 3e-3), _arguments.RECIPES.get(name)
    windows, losses = data.unfold(0, arguments.length + 1, 1), []
    for starts in torch.randint(len(windows), (arguments.steps, arguments.batch)):
        with te.autocast(recipe is not None, recipe=recipe, emulate=True):
            loss, imbalance = model(windows[starts].long())
        optimizer.zero_grad()
        (loss + imbalance).backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses[-max(len(losses) // 10, 1) :]).mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="default: Python's reference manual")
    parser.add_argument("--recipes", nargs="+", choices=_arguments.RECIPES, default=["block"])
    defaults = {"steps": 200, "batch": 8, "length": 64, "width": 128, "experts": 8}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=_arguments.positive, default=default)
    arguments = parser.parse_args()
    if arguments.width % HEAD or arguments.experts < 2:
        _arguments.fail(f"--width must be a multiple of {HEAD}, and --experts 2 or more")
    try:
        raw = text.read(arguments.text) if arguments.text else text.builtin()
    except (OSError, ValueError) as error:
        _arguments.fail(error)
    if len(raw) <= arguments.length:
        _arguments.fail(f"the text has {len(raw)} bytes, and --length is {arguments.length}")
    data = torch.frombuffer(bytearray(raw), dtype=torch.uint8)
    data = data.to("cuda" if torch.cuda.is_available() else "cpu")
    for name in "float32", *arguments.recipes:
        print(f"{name}: loss {train(name, data, arguments):.3f}", flush=True)


if __name__ == "__main__":
    main()
