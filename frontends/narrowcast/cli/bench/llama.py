"""A Llama, its block and its MLP, in stock PyTorch and in narrowcast's layers."""

import torch
from torch import Tensor, nn
from torch.nn import functional

import narrowcast.torch as te
from narrowcast.cli.bench.workload import EPSILON, Block, Model


class StockMLP(nn.Module):
    def __init__(self, block: Block) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(block.hidden, EPSILON)
        self.gate, self.up = (nn.Linear(block.hidden, block.inner, bias=False) for _ in range(2))
        self.down = nn.Linear(block.inner, block.hidden, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(x)
        y: Tensor = self.down(functional.silu(self.gate(x)) * self.up(x))
        return y


class StockBlock(nn.Module):
    cos: Tensor
    sin: Tensor

    def __init__(self, block: Block) -> None:
        super().__init__()
        self.size, self.norm = block.hidden // block.heads, nn.RMSNorm(block.hidden, EPSILON)
        self.query, self.key, self.value, self.out = (
            nn.Linear(block.hidden, heads * self.size, bias=False)
            for heads in (block.heads, block.groups, block.groups, block.heads)
        )
        self.mlp = StockMLP(block)
        angles = te.RotaryPositionEmbedding(self.size)(block.length).flatten(1)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def _rotate(self, x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * self.cos + torch.cat([-second, first], -1) * self.sin

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        q, k, v = (
            layer(normed).unflatten(-1, (-1, self.size)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        attended = functional.scaled_dot_product_attention(
            self._rotate(q), self._rotate(k), v, is_causal=True, enable_gqa=True
        )
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        y: Tensor = x + self.mlp(x)
        return y


def fused_mlp(block: Block) -> nn.Module:
    return te.LayerNormMLP(
        block.hidden,
        block.inner,
        EPSILON,
        bias=False,
        normalization="RMSNorm",
        activation="swiglu",
    )


class FusedBlock(nn.Module):
    def __init__(self, block: Block) -> None:
        super().__init__()
        self.layer = te.TransformerLayer(
            block.hidden,
            block.inner,
            block.heads,
            block.groups,
            EPSILON,
            hidden_dropout=0.0,
            attention_dropout=0.0,
            attn_input_format="bshd",
            bias=False,
            activation="swiglu",
            normalization="RMSNorm",
        )
        # Not a buffer, which would take the layer's dtype.
        self.angles = te.RotaryPositionEmbedding(block.hidden // block.heads)(block.length)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.layer(x, rotary_pos_emb=self.angles)
        return y


def stock_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(logits.float(), targets)


def fused_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return te.parallel_cross_entropy(logits, targets, reduce_loss=True)


class _Head(nn.Module):
    """The last norm, the logits and the loss. Its product stays in high precision, as is usual."""

    def __init__(self, width: int, fused: bool) -> None:
        super().__init__()
        self.norm = (te.RMSNorm if fused else nn.RMSNorm)(width, EPSILON)
        self.loss = fused_loss if fused else stock_loss

    def forward(self, x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        return self.loss(functional.linear(self.norm(x).flatten(0, 1), weight), targets)


class Llama(nn.Module):
    def __init__(self, size: Model, fused: bool) -> None:
        super().__init__()
        self.embedding = nn.Embedding(size.vocabulary, size.block.hidden)
        nn.init.normal_(self.embedding.weight, std=0.02)
        kind = FusedBlock if fused else StockBlock
        self.blocks = nn.Sequential(*(kind(size.block) for _ in range(size.layers)))
        self.head = _Head(size.block.hidden, fused)

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        """The mean loss. `targets` is flat."""
        x = self.blocks(self.embedding(tokens))
        loss: Tensor = self.head(x, self.embedding.weight, targets)
        return loss
