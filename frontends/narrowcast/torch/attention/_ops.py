"""Declares a forward and a backward pass that `torch.compile` sees as one op each.

The forward op takes a list of constants, then the LEARNED operands, then static arguments. Only its
first result has a gradient. The backward op takes that gradient and the results that were kept,
then the same, and returns the gradient of each learned operand that is there.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from narrowcast.torch._host import dtype_name
from narrowcast_core.attention.call import Call
from narrowcast_core.attention.operands import Operands

LEARNED = "query", "key", "value", "bias", "sinks"
_OPERANDS = (
    "Tensor?[] constants, Tensor query, Tensor key, Tensor value, Tensor? bias, Tensor? sinks, "
    "float scale, SymInt left, SymInt right, bool bottom_right, str sequences, str bias_type, "
    "float dropout, bool max_logit"
)


def _op(name: str, schema: str, function: Callable[..., Any]) -> Any:
    tags = (torch.Tag.cudagraph_unsafe,)  # The host reads the seed.
    return torch.library.custom_op(
        f"narrowcast::{name}", function, mutates_args=(), schema=schema, tags=tags
    )


def declare(
    name: str,
    forward: Callable[..., Any],
    backward: Callable[..., Any],
    fake: Callable[..., Any],
    kept: int = 0,
    more: str = "",
) -> Any:
    """The forward op. It returns `kept` results, or one if none is, and then the largest logits.

    `more` is the schema of its own static arguments.
    """
    results = ", ".join(["Tensor"] * (max(kept, 1) + 1))
    forward_op = _op(name, f"({_OPERANDS}{more}) -> ({results})", forward)
    given = "".join(f"Tensor result_{i}, " for i in range(kept))
    schema = f"(Tensor grad, {given}{_OPERANDS}{more}) -> Tensor[]"
    backward_op = _op(f"{name}_backward", schema, backward)
    count = len(LEARNED)

    def fake_gradients(*arguments: Any) -> list[Tensor]:
        return [a.new_empty(a.shape) for a in arguments[kept + 2 :][:count] if a is not None]

    def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.save_for_backward(*output[:kept], *inputs[0], *inputs[1 : 1 + count])
        ctx.static = inputs[1 + count :]
        ctx.mark_non_differentiable(*output[1:])

    def gradients(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Any, ...]:
        saved = ctx.saved_tensors
        constants, learned = saved[kept:-count], saved[-count:]
        grads = iter(backward_op(grad, *saved[:kept], list(constants), *learned, *ctx.static))
        found = (None if a is None else next(grads) for a in learned)
        # PyTorch takes a list that holds a None for one argument, and any other for several.
        nothing = None if any(a is None for a in constants) else [None] * len(constants)
        return nothing, *found, *[None] * len(ctx.static)

    forward_op.register_fake(fake)
    backward_op.register_fake(fake_gradients)
    forward_op.register_autograd(gradients, setup_context=save)
    return forward_op


def common_arguments(call: Call, x: Operands) -> tuple[Any, ...]:
    """Those that follow the constants."""
    return (
        *(x.query, x.key, x.value, x.bias, x.sinks),
        *(call.scale, call.left, call.right, call.bottom_right),
        *(call.sequences, call.bias, call.dropout, call.max_logit),
    )


def read_common(*arguments: Any) -> tuple[Call, Operands, list[Any]]:
    """The inverse, and the arguments that are left."""
    q, k, v, bias, sinks, scale, left, right, bottom_right, *rest = arguments
    sequences, bias_type, dropout, max_logit, *rest = rest
    sizes = q.shape[2], k.shape[2], k.shape[3], v.shape[3]
    call = Call(dtype_name(q.dtype), *sizes, scale, left, right, bottom_right, sequences)
    call = call._replace(bias=bias_type, dropout=dropout, max_logit=max_logit)
    return call, Operands(q, k, v, bias=bias, sinks=sinks), rest
