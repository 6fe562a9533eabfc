"""A whole training step of a Llama: the loss, the gradients, and AdamW."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from narrowcast.cli.bench.llama import Llama
from narrowcast.cli.bench.training import allocated, built, compiled, compiled_peers, under, wait
from narrowcast.cli.bench.workload import Model, Variant, Workload, for_each, titled
from narrowcast.recipe import Recipe
from narrowcast.torch.optimizers import FusedAdam

_ADAM: dict[str, Any] = {"lr": 1e-4, "betas": (0.9, 0.95), "weight_decay": 0.1}


def _variant(size: Model, model: Any, optimizer: Any, recipe: Recipe | None) -> Variant:
    shape, device = (size.block.sequences, size.block.length + 1), model.embedding.weight.device

    def forward() -> Any:
        # New tokens each step: a model that had learned its batch would have no gradients.
        tokens = torch.randint(size.vocabulary, shape, device=device)
        with under(recipe):
            return model(tokens[:, :-1], tokens[:, 1:].flatten())

    def backward(loss: Any) -> None:
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def step() -> Tensor:
        backward(loss := forward())
        return loss.detach()  # type: ignore[no-any-return]

    def facts() -> dict[str, float]:
        if not (loss := step()).isfinite():
            raise FloatingPointError(f"the loss is {loss.item()}")
        return allocated(forward, backward)

    return Variant(step, facts)


def workload(size: Model, dtype: str, recipes: Mapping[str, Recipe]) -> Workload:
    """Weights, gradients and moments all have `dtype`, as PyTorch's fused AdamW requires.

    The variants are all alive at once, and a set of weights and moments is 7.4 GB at the GPU's
    size. So the stock ones share one set, and ours another.
    """

    @functools.cache
    def shared(fused: bool) -> tuple[Any, Any]:
        model = built(functools.partial(Llama, size, fused), dtype)
        if not fused:
            return model, torch.optim.AdamW(model.parameters(), fused=True, **_ADAM)
        moments: dict[str, Any] = dict.fromkeys(
            ("exp_avg_dtype", "exp_avg_sq_dtype"), getattr(torch, dtype)
        )
        return model, FusedAdam(model.parameters(), **moments, **_ADAM)

    def eager(recipe: Recipe | None) -> Variant:
        return _variant(size, *shared(recipe is not None), recipe)

    def peer(convert: Callable[[nn.Module], nn.Module]) -> Variant:
        stock, optimizer = shared(False)
        model = copy.deepcopy(stock, {id(weight): weight for weight in stock.parameters()})
        # The blocks are alike, so compiling them one by one compiles only the first.
        model.blocks = nn.Sequential(*(compiled(convert(block)) for block in model.blocks))
        model.head = compiled(model.head)
        return _variant(size, model, optimizer, None)

    peers = compiled_peers(peer, dtype)
    name = titled(f"training step, {size.layers} layers,", *size.block.batch)
    variants = for_each(eager, {dtype: None, **recipes}) | peers
    return Workload(name, variants, wait, tokens=size.block.rows, peers=tuple(peers))
