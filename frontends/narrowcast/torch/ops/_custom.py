"""Users' operations and fusions, wired to autograd."""

import copy
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from narrowcast.torch import _context
from narrowcast.torch._checks import check_tensors
from narrowcast.torch._layer_host import refuse_second_derivative
from narrowcast.torch.ops._builtin import autocasts
from narrowcast.torch.ops._chains import Step, listed
from narrowcast.torch.ops._fusions import leaves
from narrowcast.torch.ops.op import OperationContext


def _parted(values: Iterable[Any], counts: Iterable[int]) -> list[tuple[Any, ...]]:
    rest = iter(values)
    return [tuple(itertools.islice(rest, count)) for count in counts]


def _spans(ops: Sequence[Any]) -> list[tuple[Any, slice]]:
    """Each op, and where its basic ops are."""
    ends = itertools.accumulate((len(leaves([op])) for op in ops), initial=0)
    return list(zip(ops, itertools.starmap(slice, itertools.pairwise(ends)), strict=True))


def _results(op: Any, method: str, results: Any, *names: str) -> Any:
    if not isinstance(results, tuple | list) or len(results) != len(names):
        raise TypeError(
            f"{type(op).__name__}.{method} must return ({', '.join(names)}); "
            f"got a {type(results).__name__}"
        )
    return results


def _lists(op: Any, what: str, lists: Any, counts: list[int]) -> list[tuple[Any, ...]]:
    """What `op` returned for each of its basic ops. A None stands for Nones."""
    found = None
    if isinstance(lists, Iterable) and not isinstance(lists, Tensor):
        lists = list(lists)
        if not any(isinstance(each, Tensor) for each in lists):
            found = [None if each is None else tuple(each) for each in lists]
    if found is not None and len(found) == len(counts):
        whole = [
            (None,) * n if each is None else each for each, n in zip(found, counts, strict=True)
        ]
        if list(map(len, whole)) == counts:
            return whole
    got = "no such sequences" if found is None else [len(each or ()) for each in found]
    raise ValueError(
        f"{type(op).__name__} must return a sequence of {what} for each of "
        f"[{listed(leaves([op]))}], of lengths {counts}; got {got}"
    )


def _wants_grad(*values: Any) -> bool:
    return any(isinstance(x, Tensor) and x.requires_grad for x in values)


def _unshared(outputs: Iterable[Tensor], inputs: Iterable[Any]) -> tuple[Tensor, ...]:
    """Autograd would not see an edit of one reach an input, or another output, in its memory."""
    taken, found = [x for x in inputs if isinstance(x, Tensor)], []
    for y in outputs:
        shared = any(torch._C._is_alias_of(y, x) for x in taken)  # type: ignore[attr-defined]
        found.append(y.clone() if shared else y.detach())
        taken.append(y)
    return tuple(found)


class Custom(Step):
    """Basic ops that a user's code runs in one pass or both, as one autograd node."""

    def __init__(
        self, forward: list[Any], backward: list[Any], kwargs: dict[str, Any] | None = None
    ) -> None:
        super().__init__(*leaves(forward))
        self.forward, self.backward, self.kwargs = _spans(forward), _spans(backward), kwargs or {}

    def run(self, x: Tensor, extras: Sequence[Any]) -> Sequence[Any]:
        check_tensors(input=x)
        parameters = [tuple(op.parameters()) for op in self.ops]
        given = _parted(extras, (op.num_extra_inputs for op in self.ops))
        device = x.device.type
        casting = (device, torch.get_autocast_dtype(device)) if autocasts(x) else None
        contexts, wanted = [OperationContext() for _ in self.ops], x.requires_grad
        for op, context, own, more in zip(self.ops, contexts, parameters, given, strict=True):
            wanted = wanted or _wants_grad(*own, *more)
            context.requires_grad = wanted and torch.is_grad_enabled()
            context._op, context._parameters, context._autocast = op, own, casting
        flat = itertools.chain.from_iterable(parameters)
        return _Passes.apply(self, contexts, x, *extras, *flat)  # type: ignore[no-any-return, no-untyped-call]

    def describe(self) -> str:
        forward, backward = (listed([op for op, _ in ops]) for ops in (self.forward, self.backward))
        if [op for op, _ in self.forward] != [op for op, _ in self.backward]:
            return f"{listed(self.ops)}: forward as {forward}; backward as {backward}"
        return (
            forward
            if self.forward[0][0] is self.ops[0]
            else f"{listed(self.ops)}: fused as {forward}"
        )


class _Passes(torch.autograd.Function):
    """Its arguments: the step, the contexts, the input, the extra inputs, the parameters."""

    @staticmethod
    def forward(ctx: Any, step: Custom, contexts: list[Any], x: Tensor, *rest: Any) -> Any:
        _context.remember()  # So that backward, too, runs under this pass's recipe.
        extras = _parted(rest, (op.num_extra_inputs for op in step.ops))
        inputs = x, *rest
        outputs: list[Any] = []
        for op, span in step.forward:
            results = op.fuser_forward(
                contexts[span],
                x,
                basic_op_extra_inputs=extras[span],
                prev_op_grad_output_quantizer=None,
                next_op_input_quantizer=None,
                basic_op_kwargs=[dict(step.kwargs) for _ in contexts[span]],
            )
            x, more = _results(op, "fuser_forward", results, "out", "extra_outputs")
            counts = [each.num_extra_outputs for each in step.ops[span]]
            outputs += itertools.chain.from_iterable(_lists(op, "extra outputs", more, counts))
            if strays := [y for y in (x, *outputs) if not isinstance(y, Tensor)]:
                raise TypeError(
                    f"{type(op).__name__}'s outputs must be tensors; got {type(strays[0]).__name__}"
                )
        # A fusion's backward may read any of its contexts, if it runs at all.
        saved = [
            (contexts[span][-1].requires_grad and each.to_save) or ()
            for _, span in step.backward
            for each in contexts[span]
        ]
        ctx.others = [
            [None if isinstance(t, Tensor) else copy.copy(t) for t in each] for each in saved
        ]
        for each in contexts:
            each.to_save = None
        ctx.step, ctx.contexts = step, contexts
        ctx.save_for_backward(
            *(t if isinstance(t, Tensor) else None for each in saved for t in each)
        )
        return _unshared((x, *outputs), inputs)

    @staticmethod
    def backward(ctx: Any, g: Any, *more: Tensor) -> Any:
        refuse_second_derivative()
        kept, step, contexts = iter(ctx.saved_tensors), ctx.step, ctx.contexts
        saved = [
            tuple(other if (t := next(kept)) is None else t for other in each)
            for each in ctx.others
        ]
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.contexts = None  # With any tensors that they hold as attributes.
        given = _parted(more, (op.num_extra_outputs for op in step.ops))
        of_extras = [(None,) * op.num_extra_inputs for op in step.ops]
        of_parameters = [(None,) * len(each._parameters) for each in contexts]
        for op, span in reversed(step.backward):
            own = contexts[span]
            if not own[-1].requires_grad:
                g = None
                break
            for each, tensors in zip(own, saved[span], strict=True):
                each.saved_tensors = tensors
            try:
                results = op.fuser_backward(own, g, basic_op_grad_extra_outputs=given[span])
            finally:
                for each in own:
                    each.saved_tensors = None
            names = "grad_input", "parameter_grads", "extra_input_grads"
            g, first, second = _results(op, "fuser_backward", results, *names)
            counts = list(map(len, of_parameters[span]))
            of_parameters[span] = _lists(op, "parameter gradients", first, counts)
            counts = list(map(len, of_extras[span]))
            of_extras[span] = _lists(op, "extra inputs' gradients", second, counts)
            if g is None and span.start and contexts[span.start - 1].requires_grad:
                raise TypeError(f"{type(op).__name__} returned no gradient for its input")
        return None, None, g, *itertools.chain(*of_extras, *of_parameters)
