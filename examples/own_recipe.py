"""Compares a recipe of your own with the built-in ones, by the error of one layer's results.

This one keeps the forward pass in FP8 blocks, and does both gradients in MXFP4 with a Hadamard
transform and stochastic rounding.
"""

import torch

import narrowcast as nc
import narrowcast.torch as te
from narrowcast.recipe import Float8BlockScaling, MXFP4BlockScaling, Plan, Product

FP8 = nc.Cast("e4m3", (1, 128), "pow2")
FP4 = nc.Cast("e2m1", (1, 32), "mx_round_up", hadamard="plain", stochastic=True)
OWN = Plan(fprop=Product(FP8, FP8), dgrad=Product(FP4, FP4), wgrad=Product(FP4, FP4))


def main() -> None:
    torch.manual_seed(0)
    layer = te.Linear(512, 512, bias=False)
    x = torch.randn(256, 512, device=layer.weight.device, requires_grad=True)
    g = torch.randn_like(x)

    def results(recipe: nc.recipe.Recipe | None) -> tuple[torch.Tensor, ...]:
        with te.autocast(enabled=recipe is not None, recipe=recipe, emulate=True):
            y = layer(x)
        return y.detach(), *torch.autograd.grad(y, (x, layer.weight), g)

    exact = results(None)
    print("relative error of the output, the input's gradient and the weight's")
    for name, recipe in (
        ("block", Float8BlockScaling()),
        ("mxfp4", MXFP4BlockScaling()),
        ("own", OWN),
    ):
        errors = [(a - b).norm() / b.norm() for a, b in zip(results(recipe), exact, strict=True)]
        print(f"{name:6}", *(f"{error:6.1%}" for error in errors))


if __name__ == "__main__":
    main()
