"""A Triton kernel of your own, as an op between quantized layers, in PyTorch and in JAX.

The op is the Snake activation, `x + sin(a * x) ** 2 / a`. Without a GPU its kernels run in Triton's
interpreter. Needs `narrowcast[torch,jax,triton]`.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
import triton
import triton.language as tl

import narrowcast as nc
import narrowcast.jax as te_jax
import narrowcast.torch as te
from narrowcast.jax.dense import dense
from narrowcast.torch import ops

FREQUENCY, BLOCK = 2.0, 1024


@triton.jit  # type: ignore[untyped-decorator]
def snake_kernel(
    x: tl.tensor,
    g: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    A: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The activation or, given the gradient `g` of its output, that of its input."""
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    v = tl.load(x + i, i < size).to(tl.float32)
    if g is None:
        y = v + tl.sin(A * v) * tl.sin(A * v) / A
    else:
        y = tl.load(g + i, i < size).to(tl.float32) * (1 + tl.sin(2 * A * v))
    tl.store(out + i, y.to(out.dtype.element_ty), i < size)


def run_snake(x: Any, g: Any = None) -> Any:
    """The same call serves torch tensors and JAX arrays."""
    size, outputs = math.prod(x.shape), {"out": (x.shape, x.dtype)}
    programs = triton.cdiv(size, BLOCK)
    return nc.launch(
        snake_kernel, programs, outputs, x=x, g=g, size=size, A=FREQUENCY, BLOCK=BLOCK
    )[0]


class Snake(ops.BasicOperation):
    def op_forward(self, ctx: ops.OperationContext, input_: torch.Tensor, **unused: Any) -> Any:
        ctx.save_for_backward(input_)
        return run_snake(input_)

    def op_backward(self, ctx: ops.OperationContext, grad_output: torch.Tensor) -> Any:
        return run_snake(ctx.saved_tensors[0], grad_output), ()


@jax.custom_vjp
def snake(x: jax.Array) -> Any:
    return run_snake(x)


snake.defvjp(lambda x: (run_snake(x), x), lambda x, g: (run_snake(x, g),))


def main() -> None:
    recipe = nc.recipe.Float8CurrentScaling()
    first, second = ops.Linear(32, 64, bias=False), ops.Linear(64, 32, bias=False)
    model = ops.Sequential(first, Snake(), second)
    x = torch.randn(16, 32, device=first.weight.device, requires_grad=True)
    with te.autocast(recipe=recipe, emulate=True):
        loss = model(x).square().sum()
    (gradient,) = torch.autograd.grad(loss, x)

    def jax_loss(x: jax.Array, w1: jax.Array, w2: jax.Array) -> jax.Array:
        quantizers = te_jax.quantize.QuantizerFactory.create_set()
        h = snake(dense(x, w1, quantizer_set=quantizers))
        return jnp.square(dense(h, w2, quantizer_set=quantizers)).sum()

    arrays = (jnp.asarray(t.detach().cpu().numpy()) for t in (x, first.weight.T, second.weight.T))
    with te_jax.autocast(True, recipe, emulate=True):
        jax_value, jax_gradient = jax.jit(jax.value_and_grad(jax_loss))(*arrays)

    want = gradient.cpu().numpy()
    apart = np.linalg.norm(jax_gradient - want) / np.linalg.norm(want)
    print(f"loss: PyTorch {loss.item():.3f}, JAX {jax_value:.3f}")
    print(f"the gradients differ by {apart:.2%}")


if __name__ == "__main__":
    main()
