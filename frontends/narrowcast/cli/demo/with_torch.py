"""The demo's model and training step, in PyTorch."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import narrowcast.torch as te
from narrowcast.cli.demo.task import ADAM_BETAS, CLIP_NORM, NORM_EPSILON, Size
from narrowcast.recipe import Recipe
from narrowcast.torch._host import default_device


def _block(size: Size, weights: list[Any]) -> nn.Module:
    block = te.TransformerLayer(
        size.width,
        4 * size.width,
        size.heads,
        layernorm_epsilon=NORM_EPSILON,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        attn_input_format="bshd",
        bias=False,
        fuse_qkv_params=True,
        qkv_weight_interleaved=False,
    )
    matrices = (each for each in block.parameters() if each.ndim == 2)
    for matrix, values in zip(matrices, weights, strict=True):
        matrix.detach().copy_(torch.from_numpy(values))
    return block


class Model(nn.Module):
    """The embeddings and the head stay in high precision, as is usual."""

    def __init__(self, size: Size, seed: int) -> None:
        super().__init__()
        ends, blocks = size.weights(seed)
        self.tokens, self.positions, self.head = (nn.Parameter(torch.from_numpy(w)) for w in ends)
        self.blocks = nn.Sequential(*(_block(size, weights) for weights in blocks))
        self.norm = nn.LayerNorm(size.width, NORM_EPSILON)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.blocks(functional.embedding(tokens, self.tokens) + self.positions)
        return functional.linear(self.norm(x.float()), self.head)


class Trainer:
    def __init__(
        self, size: Size, seed: int, precision: str, recipe: Recipe | None, emulate: bool
    ) -> None:
        torch.manual_seed(seed)  # For stochastic rounding.
        self._size, self._recipe, self._emulate = size, recipe, emulate
        self._device, self._mixed = default_device(), precision == "bfloat16"
        self._model = Model(size, seed).to(self._device)
        self._optimizer = torch.optim.Adam(self._model.parameters(), betas=ADAM_BETAS, fused=True)

    def _loss(self, batch: Any, recipe: Recipe | None) -> Tensor:
        tokens = torch.from_numpy(batch).to(self._device, torch.int64)
        mixed = torch.autocast(self._device.type, torch.bfloat16, enabled=self._mixed)
        with mixed, te.autocast(enabled=recipe is not None, recipe=recipe, emulate=self._emulate):
            logits = self._model(tokens[:, :-1])
        return functional.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten())

    def step(self, batch: Any, step: int) -> float:
        loss = self._loss(batch, self._recipe)
        loss.backward()
        nn.utils.clip_grad_norm_(self._model.parameters(), CLIP_NORM)
        self._optimizer.param_groups[0]["lr"] = self._size.rate(step)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.item()

    @torch.no_grad()
    def loss(self, batch: Any, quantized: bool = True) -> float:
        return self._loss(batch, self._recipe if quantized else None).item()
