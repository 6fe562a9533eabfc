"""FP8 attention's error against float32, and the bytes that it saves for backward."""

import torch
from torch import Tensor

import narrowcast.torch as te
from narrowcast.recipe import Float8CurrentScaling, Recipe
from narrowcast.torch._host import default_device

TOKENS, HEADS, GROUPS, SIZE = 2048, 4, 1, 128
RECIPES = {
    "bfloat16": None,
    "fp8_dpa": Float8CurrentScaling(fp8_dpa=True),
    "fp8_mha": Float8CurrentScaling(fp8_mha=True),
}


def step(recipe: Recipe | None, spread: float, *given: Tensor) -> tuple[list[Tensor], int]:
    """The output and the gradients, and the bytes. `spread` is the logits' standard deviation."""
    layer = te.DotProductAttention(HEADS, SIZE, GROUPS, softmax_scale=spread * SIZE**-0.5)
    operands, saved = [x.clone().requires_grad_() for x in given[:3]], []

    def count(x: Tensor) -> Tensor:
        saved.append(x.nbytes)
        return x

    with (
        torch.autograd.graph.saved_tensors_hooks(count, lambda x: x),
        te.autocast(recipe is not None, recipe=recipe, emulate=True),
    ):
        out = layer(*operands)
    return [out.detach(), *torch.autograd.grad(out, operands, given[3].flatten(2))], sum(saved)


def main() -> None:
    torch.manual_seed(0)
    shapes = ((TOKENS, 1, heads, SIZE) for heads in (HEADS, GROUPS, GROUPS, HEADS))
    given = [torch.randn(shape).to(default_device(), torch.bfloat16) for shape in shapes]
    print("spread  precision  output      dq      dk      dv  bytes a token")
    for spread in 1.0, 4.0:
        exact, _ = step(None, spread, *(x.float() for x in given))
        for name, recipe in RECIPES.items():
            found, saved = step(recipe, spread, *given)
            errors = (
                f"{(a - b).norm() / b.norm():6.2%}" for a, b in zip(found, exact, strict=True)
            )
            print(f"{spread:6}  {name:9}", *errors, saved // TOKENS, sep="  ")


if __name__ == "__main__":
    main()
