"""What the built-in operations share.

Each is a differentiable function, `_forward`, which is all that runs unless a user's fusion needs
its two passes apart.
"""

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from narrowcast.torch import _checkpoints, _context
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


def _wanted(x: Any) -> bool:
    return isinstance(x, Tensor) and x.requires_grad


def _leaf(x: Any, wanted: bool) -> Any:
    if not isinstance(x, Tensor):
        return x
    return x.detach().requires_grad_(wanted and x.is_floating_point())


@contextlib.contextmanager
def _standing_in(op: torch.nn.Module, copies: Sequence[Tensor]) -> Iterator[None]:
    """For `op.parameters()`, wherever each is tied. No gradient of a copy may be postponed."""
    by_id = dict(zip(map(id, op.parameters()), copies, strict=True))
    tables: list[Any] = [module._parameters for module in op.modules()]
    before, queue = list(map(dict, tables)), vars(op).pop("_postponed", None)
    for table in tables:
        table.update({name: by_id[id(p)] for name, p in table.items() if p is not None})
    try:
        yield
    finally:
        for table, own in zip(tables, before, strict=True):
            table.update(own)
        if queue is not None:
            op._postponed = queue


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
        y = self._forward(x, *extras)
        ctx._recorded, ctx.dtype = True, y.dtype
        return y

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _materialize(self) -> None:
        if not (empty := [p for p in self.parameters() if p.is_meta]):
            return
        # A replay would skip the random draws. Dynamo's guards keep a tensor from being swapped.
        traced = any(map(weakref.getweakrefcount, empty))
        if traced or _checkpoints.hooked() or _checkpoints.will_replay():
            raise RuntimeError(
                f'this {type(self).__name__} is on "meta", and cannot be initialised inside a '
                "checkpoint or torch.compile; call reset_parameters() first"
            )
        with torch.inference_mode(False):
            self.reset_parameters()  # type: ignore[operator]

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: Any, *rest: Any
    ) -> None:
        """Values copied to "meta" would be lost, and the first input would draw others."""
        given = (state_dict.get(prefix + name) for name in self._parameters)
        real = any(isinstance(x, Tensor) and not x.is_meta for x in given)
        if real and not metadata.get("assign_to_params_buffers"):
            self._materialize()
        super()._load_from_state_dict(state_dict, prefix, metadata, *rest)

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
        delayed = isinstance(self, Scaled) and key and state_width(key)
        if delayed and _context.is_graphed():
            raise UnsupportedError(
                f"{name} runs again in backward, where a graph would see delayed scales that have "
                "moved; leave it out of your fusion or subclass, or use another recipe"
            )
        if delayed and "_recorded" not in vars(ctx):
            raise UnsupportedError(
                f"a forward fusion took {name}'s place, so its delayed scales never move; fuse "
                "both passes, or return the ops as they are under that recipe"
            )
        given = ctx._parameters if ctx._op is self else tuple(self.parameters())
        # Stand-ins, so that a parameter's hooks fire once. They share its `main_grad`.
        copies = [_leaf(p, p.requires_grad) for p in given]
        for copy, p in zip(copies, given, strict=True):
            copy.__dict__ = p.__dict__
        leaves = [*(_leaf(x, True) for x in saved[:count]), *copies]
        casting = torch.autocast(*ctx._autocast) if ctx._autocast else torch._C._DisableAutocast()
        with _standing_in(self, copies), torch.enable_grad(), casting:
            y = self._forward(*leaves[:count])
        found = iter(
            torch.autograd.grad(y, [x for x in leaves if _wanted(x)], g, allow_unused=True)
        )
        return [next(found) if _wanted(x) else None for x in leaves]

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
