"""The classes that a user's own operations and fusions derive from."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from narrowcast.torch._saving import scales

__all__ = ["BasicOperation", "FusedOperation", "FusibleOperation", "OperationContext"]

Gradients = Iterable[Tensor | None]


class OperationContext:
    """What one call of a basic operation leaves for its backward pass. It takes any attribute."""

    requires_grad = True
    """False if no backward pass will reach this call, so that nothing need be saved."""
    saved_tensors: Any = None
    """In backward, what `save_for_backward` was given."""
    to_save: tuple[Any, ...] | None = None
    _op: Any = None
    _parameters: tuple[Tensor, ...] = ()
    """Those that `_op` had in the forward pass."""
    _autocast: tuple[str, torch.dtype] | None = None
    """The arguments of any `torch.autocast` around that pass."""

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Keeps them as `saved_tensors`, in place of any that were saved before."""
        self.to_save = tensors

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"this OperationContext has no {name!r}. A forward fusion must leave in each context "
            "what that op's own backward reads"
        )

    if TYPE_CHECKING:

        def __setattr__(self, name: str, value: Any) -> None: ...


class FusibleOperation(torch.nn.Module):
    """A module that `Sequential` may fuse with its neighbours.

    Lists have an entry for each basic operation that it stands for. Both passes run with autograd
    off. The two quantizers are always None: a product quantizes its own operands.
    """

    is_fused_op = False
    num_extra_inputs = 0
    num_extra_outputs = 0
    _has_own_forward = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._has_own_forward = cls.forward.__module__ != __name__

    def fuser_forward(
        self,
        basic_op_ctxs: list[OperationContext],
        input_: Tensor,
        *,
        basic_op_extra_inputs: list[tuple[Tensor, ...]],
        prev_op_grad_output_quantizer: None,
        next_op_input_quantizer: None,
        basic_op_kwargs: list[dict[str, Any]],
    ) -> tuple[Tensor, Sequence[Iterable[Tensor]]]:
        """The output, and the extra outputs."""
        raise NotImplementedError(f"{type(self).__name__} must define fuser_forward")

    def fuser_backward(
        self,
        basic_op_ctxs: list[OperationContext],
        grad_output: Tensor,
        *,
        basic_op_grad_extra_outputs: list[tuple[Tensor, ...]],
    ) -> tuple[Tensor | None, Sequence[Gradients], Sequence[Gradients]]:
        """The gradients of the input, of the parameters, and of the extra inputs."""
        raise NotImplementedError(f"{type(self).__name__} must define fuser_backward")


class BasicOperation(FusibleOperation):
    """One step, which owns its parameters whatever it is fused with.

    Define `op_forward` and `op_backward`. One with extra inputs or outputs sets `num_extra_inputs`
    and `num_extra_outputs`, and defines `fuser_forward` and `fuser_backward` instead.
    """

    _is_stock = False
    """Whether it is a built-in one, with its passes as they came."""

    def op_forward(self, ctx: OperationContext, input_: Tensor, **kwargs: Any) -> Tensor:
        """`kwargs` are the two quantizers, and any keywords that the op was called with."""
        raise NotImplementedError(f"{type(self).__name__} must define op_forward")

    def op_backward(
        self, ctx: OperationContext, grad_output: Tensor
    ) -> tuple[Tensor | None, Gradients]:
        """The gradient of the input, and one for each of `parameters()`."""
        raise NotImplementedError(f"{type(self).__name__} must define op_backward")

    def _refuse_extras(self, method: str) -> None:
        if self.num_extra_inputs or self.num_extra_outputs:
            raise NotImplementedError(
                f"{type(self).__name__} has extra inputs or outputs, so it must define {method}"
            )

    def fuser_forward(
        self,
        basic_op_ctxs: list[OperationContext],
        input_: Tensor,
        *,
        basic_op_extra_inputs: list[tuple[Tensor, ...]],
        basic_op_kwargs: list[dict[str, Any]],
        **quantizers: None,
    ) -> tuple[Tensor, Sequence[Iterable[Tensor]]]:
        """Calls `op_forward`."""
        self._refuse_extras("fuser_forward")
        return self.op_forward(basic_op_ctxs[0], input_, **quantizers, **basic_op_kwargs[0]), [()]

    def fuser_backward(
        self,
        basic_op_ctxs: list[OperationContext],
        grad_output: Tensor,
        *,
        basic_op_grad_extra_outputs: list[tuple[Tensor, ...]],
    ) -> tuple[Tensor | None, Sequence[Gradients], Sequence[Gradients]]:
        """Calls `op_backward`."""
        self._refuse_extras("fuser_backward")
        results = self.op_backward(basic_op_ctxs[0], grad_output)
        if not isinstance(results, tuple | list) or len(results) != 2:
            raise TypeError(
                f"{type(self).__name__}.op_backward must return (grad_input, parameter_grads); "
                f"got a {type(results).__name__}"
            )
        return results[0], [results[1]], [()]

    def forward(self, input: Tensor, *extra_inputs: Tensor, **kwargs: Any) -> Any:
        """Runs it alone. Returns the output or, with extra outputs, a tuple."""
        from narrowcast.torch.ops import _fuser

        return _fuser.run_alone(self, input, extra_inputs, kwargs)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Transformer Engine saves an `_extra_state` for every op."""
        if type(self).set_extra_state is torch.nn.Module.set_extra_state:
            state_dict.pop(prefix + scales.KEY, None)  # From `load_state_dict`'s own copy.
        super()._load_from_state_dict(state_dict, prefix, *rest)


class FusedOperation(FusibleOperation):
    """Stands for a run of basic operations, in one pass or in both. They keep the parameters.

    Its passes run where a registered fusion has put it. Called, or listed in a `Sequential`, it is
    short for its `basic_ops`.
    """

    is_fused_op = True

    def __init__(self, basic_ops: Iterable[FusibleOperation]) -> None:
        super().__init__()
        ops = list(basic_ops)
        if not ops or not all(isinstance(op, FusibleOperation) for op in ops):
            found = ", ".join(type(op).__name__ for op in ops) or "none"
            raise TypeError(f"a fused operation stands for one or more operations; got {found}")
        self.basic_ops: Any = torch.nn.ModuleList(ops)
        self.num_extra_inputs = sum(op.num_extra_inputs for op in ops)
        self.num_extra_outputs = sum(op.num_extra_outputs for op in ops)

    def forward(self, input: Tensor, *extra_inputs: Tensor) -> Any:
        """Runs its `basic_ops`, as a `Sequential` of them would."""
        from narrowcast.torch.ops import _fuser

        return _fuser.run(self, input, extra_inputs)
