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


def _block(size: Size) -> nn.Module:
    return te.TransformerLayer(
        size.width,
        4 * size.width,
        size.heads,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        init_method=_init,
        output_layer_init_method=_init,
        attn_input_format="bshd",
        bias=False,
        fuse_qkv_params=True,
    )


class Model(nn.Module):
    """The embeddings and the head stay in high precision, as is usual."""

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, size.width)
        self.positions = nn.Parameter(torch.empty(size.context, size.width))
        self.blocks = nn.ModuleList(_block(size) for _ in range(size.layers))
        self.norm, self.head = (
            nn.LayerNorm(size.width),
            nn.Linear(size.width, VOCABULARY, bias=False),
        )
        for weight in self.tokens.weight, self.positions, self.head.weight:
            _init(weight)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.positions
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x.float()))  # type: ignore[no-any-return]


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
            logits = model(tokens[:, :-1])
        loss = functional.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), CLIP_NORM)
        optimizer.param_groups[0]["lr"] = size.rate(step)
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()
