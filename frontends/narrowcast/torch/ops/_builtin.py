"""What the built-in operations share.

Each is a differentiable function, `_forward`, which is all that runs unless a user's fusion needs
its two passes apart.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from narrowcast.torch._autocast import active_key, state_width
from narrowcast.torch.module._scaled import Scaled
from narrowcast.torch.ops.op import BasicOperation, Gradients, OperationContext
from narrowcast_core.checks import UnsupportedError

_PASSES = "op_forward", "op_backward", "fuser_forward", "fuser_backward"


def autocasts(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def group_or_world(name: str, group: dist.ProcessGroup | None) -> Any:
    if group is None and not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError(f"{name}=None means the default group; call init_process_group first")
    return dist.group.WORLD if group is None else group


def _leaf(x: Any, wanted: bool) -> Any:
    if not isinstance(x, Tensor):
        return x
    return x.detach().requires_grad_(wanted and x.is_floating_point())


class Builtin(BasicOperation):
    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._is_stock = all(getattr(cls, name) is getattr(Builtin, name) for name in _PASSES)

    def _forward(self, x: Tensor, *extras: Any) -> Any:
        """The output or, with extra outputs, a tuple."""
        raise NotImplementedError

    def _saving(self, ctx: OperationContext, x: Tensor, *extras: Any) -> Any:
        """`_forward`, which also fills the context."""
        ctx.save_for_backward(x, *extras)
        ctx._recorded = True
        return self._forward(x, *extras)

    def _backward(self, ctx: OperationContext, g: Tensor, *more: Tensor) -> Sequence[Any]:
        """The gradients of the input, the extra inputs and the parameters.

        It runs the op again. To the recipes that is a checkpoint's replay.
        """
        count, name, key = 1 + self.num_extra_inputs, type(self).__name__, active_key()
        if len(saved := ctx.saved_tensors or ()) < count:
            raise RuntimeError(
                f"{name}'s backward needs its input{', then its extra input' * (count > 1)}; a "
                "forward fusion must pass that to save_for_backward of this op's context"
            )
        if isinstance(self, Scaled) and key and state_width(key) and "_recorded" not in vars(ctx):
            raise UnsupportedError(
                f"a forward fusion took {name}'s place, so its delayed scales never move; fuse "
                "both passes, or return the ops as they are under that recipe"
            )
        own = dict(self.named_parameters(recurse=False))
        given = dict(zip(own, ctx._parameters, strict=False)) if ctx._op is self else own
        # Stand-ins, so that a parameter's hooks fire once. They share its `main_grad`.
        copies = {key: _leaf(p, p.requires_grad) for key, p in given.items()}
        for key, p in given.items():
            copies[key].__dict__ = p.__dict__
        leaves = [*(_leaf(x, True) for x in saved[:count]), *copies.values()]
        casting = torch.autocast(*ctx._autocast) if ctx._autocast else torch._C._DisableAutocast()
        self._parameters.update(copies)
        try:
            with torch.enable_grad(), casting:
                y = self._forward(*leaves[:count])
        finally:
            self._parameters.update(own)
        found = iter(
            torch.autograd.grad(y, [x for x in leaves if x.requires_grad], g, allow_unused=True)
        )
        return [next(found) if x.requires_grad else None for x in leaves]

    def op_forward(
        self,
        ctx: OperationContext,
        input_: Tensor,
        prev_op_grad_output_quantizer: None = None,
        next_op_input_quantizer: None = None,
        **kwargs: Any,
    ) -> Tensor:
        self._refuse_extras("fuser_forward")
        refuse_keywords(self, kwargs)
        return self._saving(ctx, input_)  # type: ignore[no-any-return]

    def op_backward(
        self, ctx: OperationContext, grad_output: Tensor
    ) -> tuple[Tensor | None, Gradients]:
        self._refuse_extras("fuser_backward")
        dx, *rest = self._backward(ctx, grad_output)
        return dx, rest

    def fuser_forward(
        self, basic_op_ctxs: list[OperationContext], input_: Tensor, **options: Any
    ) -> tuple[Tensor, Sequence[Iterable[Tensor]]]:
        if not (self.num_extra_inputs or self.num_extra_outputs):
            return super().fuser_forward(basic_op_ctxs, input_, **options)
        results = self._saving(basic_op_ctxs[0], input_, *options["basic_op_extra_inputs"][0])
        return (results[0], [results[1:]]) if self.num_extra_outputs else (results, [()])

    def fuser_backward(
        self, basic_op_ctxs: list[OperationContext], grad_output: Tensor, **options: Any
    ) -> tuple[Tensor | None, Sequence[Gradients], Sequence[Gradients]]:
        if not (self.num_extra_inputs or self.num_extra_outputs):
            return super().fuser_backward(basic_op_ctxs, grad_output, **options)
        more = options["basic_op_grad_extra_outputs"][0]
        dx, *rest = self._backward(basic_op_ctxs[0], grad_output, *more)
        return dx, [rest[self.num_extra_inputs :]], [rest[: self.num_extra_inputs]]


class Affine(Builtin):
    """One whose backward needs nothing of its forward pass."""

    def _saving(self, ctx: OperationContext, x: Tensor, *extras: Any) -> Any:
        return self._forward(x, *extras)


def refuse_keywords(op: BasicOperation, kwargs: dict[str, Any]) -> None:
    if kwargs:
        raise TypeError(f"{type(op).__name__} takes no keyword arguments; got {', '.join(kwargs)}")
