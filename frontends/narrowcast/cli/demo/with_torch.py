"""The demo's model and training loop, in PyTorch."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

import narrowcast.torch as te
from narrowcast.cli.demo.task import ADAM_BETAS, CLIP_NORM, INIT_STD, SEED, VOCABULARY, Size
from narrowcast.recipe import Recipe
from narrowcast.torch._host import default_device

_init = functools.partial(nn.init.normal_, std=INIT_STD)


class Block(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        width, self.heads = size.width, size.heads
        linear = functools.partial(te.Linear, bias=False, init_method=_init)
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = linear(width, 3 * width), linear(width, width)
        self.up, self.down = linear(width, 4 * width), linear(4 * width, width)

    def forward(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        qkv = self.qkv(self.attention_norm(x).to(dtype))
        q, k, v = qkv.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.mlp_norm(x).to(dtype))))  # type: ignore[no-any-return]


class Model(nn.Module):
    """The embeddings and the head stay in high precision, as is usual."""

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, size.width)
        self.positions = nn.Parameter(torch.empty(size.context, size.width))
        self.blocks = nn.ModuleList(Block(size) for _ in range(size.layers))
        self.norm, self.head = (
            nn.LayerNorm(size.width),
            nn.Linear(size.width, VOCABULARY, bias=False),
        )
        for weight in self.tokens.weight, self.positions, self.head.weight:
            _init(weight)

    def forward(self, tokens: Tensor, dtype: torch.dtype) -> Tensor:
        x = self.tokens(tokens) + self.positions
        for block in self.blocks:
            x = block(x, dtype)
        return self.head(self.norm(x))  # type: ignore[no-any-return]


def train(
    size: Size, text: bytes, precision: str, recipe: Recipe | None, emulate: bool
) -> Iterator[float]:
    device, dtype = default_device(), getattr(torch, precision)
    torch.manual_seed(SEED)
    model = Model(size).to(device)
    optimizer = torch.optim.Adam(model.parameters(), betas=ADAM_BETAS, fused=True)
    for step, batch in enumerate(size.batches(text)):
        tokens = torch.from_numpy(batch).to(device, torch.int64)
        mixed = torch.autocast(device.type, torch.bfloat16, enabled=dtype is torch.bfloat16)
        with mixed, te.autocast(enabled=recipe is not None, recipe=recipe, emulate=emulate):
            logits = model(tokens[:, :-1], dtype)
        loss = functional.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), CLIP_NORM)
        optimizer.param_groups[0]["lr"] = size.rate(step)
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()
