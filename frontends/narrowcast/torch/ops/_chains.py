"""The built-in fusions: runs of ops that are one of the modules' functions."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from narrowcast.torch import _functional, _grouped
from narrowcast.torch.ops._activations import Activation
from narrowcast.torch.ops._builtin import autocasts
from narrowcast.torch.ops._norms import NormOperation
from narrowcast.torch.ops._products import BasicLinear, Bias, GroupedLinear, differs, like
from narrowcast_core.layers.parallel import COLUMN, ROW


def listed(ops: Sequence[Any]) -> str:
    return ", ".join(type(op).__name__ for op in ops)


class Step:
    """Some neighbouring modules, as they will run. This one is a built-in op alone."""

    def __init__(self, *ops: Any) -> None:
        self.ops = [op for op in ops if op is not None]
        self.extras = sum([getattr(op, "num_extra_inputs", 0) for op in self.ops])

    def run(self, x: Tensor, extras: Sequence[Any]) -> Sequence[Any]:
        """The output, then any extra outputs."""
        (op,) = self.ops
        results = op._forward(x, *extras)
        return results if op.num_extra_outputs else (results,)

    def describe(self) -> str:
        return listed(self.ops)


def _alike(first: Tensor, second: Tensor, x: Tensor) -> bool:
    """Whether products with these weights give one dtype."""
    return first.dtype == second.dtype or autocasts(x)


class Dense(Step):
    """Norm, product, bias, activation, product, bias. All but the first product may be None."""

    def __init__(self, *ops: Any) -> None:
        super().__init__(*ops)
        self.links = ops

    def run(self, x: Tensor, extras: Sequence[Any]) -> Sequence[Any]:
        norm, fc1, bias1, activation, fc2, bias2 = self.links
        w = fc1.weight
        if norm is not None and differs(x, w):
            x, norm = norm._forward(x), None
        x, split = like(x, w), fc1._split()
        norm, biases = None if norm is None else norm._norm(), None
        if bias1 is not None:
            biases = [like(bias1._vector(), w)]
        if fc2 is None:
            return (_functional.dense(fc1, x, [w], biases, norm, split=split),)
        if not (_alike(w, fc2.weight, x) and _joins(fc1, activation, fc2)):
            h = activation._forward(_functional.dense(fc1, x, [w], biases, norm, split=split))
            return Dense(None, fc2, bias2, None, None, None).run(h, ())
        (name, parameters), last = (
            activation._settings(),
            None if bias2 is None else like(bias2._vector(), w),
        )
        options: Any = {"activation_params": parameters, "split": split, "second": fc2}
        return (_functional.mlp(fc1, x, [w], biases, fc2.weight, last, name, norm, **options),)

    def describe(self) -> str:
        norm, fc2 = self.links[0], self.links[4]
        like = "Linear" if norm is None else "LayerNormLinear"
        if fc2 is not None:
            like = "LayerNormMLP" + " without its norm" * (norm is None)
        return f"{listed(self.ops)}: fused as {like}"


class Experts(Step):
    """Grouped product, activation, grouped product."""

    def run(self, x: Tensor, extras: Sequence[Any]) -> Sequence[Any]:
        (fc1, activation, fc2), (sizes, *probs, again) = self.ops, extras
        weights = fc1._weights(), fc2._weights()
        joined = _alike(weights[0][0], weights[1][0], x) and _joins(fc1, activation, fc2)
        if sizes is not again or not joined:
            return (fc2._forward(activation._forward(fc1._forward(x, sizes), *probs), again),)
        x, factors, how = (
            like(x, weights[0][0]),
            probs[0] if probs else None,
            activation._settings(),
        )
        return (_grouped.grouped(fc1, x, sizes, weights, fc1._added(), factors, how, second=fc2),)

    def describe(self) -> str:
        return f"{listed(self.ops)}: fused as GroupedMLP, if both are given one tensor of sizes"


def _at(ops: Sequence[Any], i: int, kind: type) -> Any:
    return ops[i] if i < len(ops) and isinstance(ops[i], kind) else None


def _bias_after(ops: Sequence[Any], i: int) -> Any:
    bias = _at(ops, i + 1, Bias)
    return bias if bias is not None and bias.local_size == ops[i].out_features else None


def _joins(first: Any, activation: Any, second: Any) -> bool:
    """Whether the two products can be one layer's. A step asks again, since settings change."""
    if activation is None or second is None or activation.glu_interleave_size:
        return False
    return bool(
        first.out_features == activation._branches * second.in_features
        and not (first.delay_wgrad_compute or second.delay_wgrad_compute)
        and first.fuse_wgrad_accumulation == second.fuse_wgrad_accumulation
    )


def _split_together(first: Any, second: Any) -> bool:
    one, other = first._split(), second._split()
    if one is None or other is None:
        return one is None and other is None
    modes = one.mode, other.mode
    return modes == (COLUMN, ROW) and (one.group, one.sequence) == (other.group, other.sequence)


def _dense(ops: Sequence[Any]) -> Step | None:
    norm = _at(ops, 0, NormOperation)
    i = int(norm is not None)
    if (fc1 := _at(ops, i, BasicLinear)) is None:
        return None
    if norm is not None and (norm.normalized_shape != (fc1.in_features,) or fc1._mode == ROW):
        return None
    bias = _bias_after(ops, i)
    i += 1 + int(bias is not None)
    activation, fc2 = _at(ops, i, Activation), _at(ops, i + 1, BasicLinear)
    if (
        _joins(fc1, activation, fc2)
        and not activation.num_extra_inputs
        and _split_together(fc1, fc2)
    ):
        return Dense(norm, fc1, bias, activation, fc2, _bias_after(ops, i + 1))
    return None if norm is None and bias is None else Dense(norm, fc1, bias, None, None, None)


def _experts(ops: Sequence[Any]) -> Step | None:
    fc1, activation, fc2 = (
        _at(ops, 0, GroupedLinear),
        _at(ops, 1, Activation),
        _at(ops, 2, GroupedLinear),
    )
    if fc1 is None or not _joins(fc1, activation, fc2):
        return None
    return None if fc2.use_bias or fc1.num_gemms != fc2.num_gemms else Experts(fc1, activation, fc2)


def fuse(ops: Sequence[Any]) -> list[Step]:
    """For a run of built-in ops: from the left, the longest chain that starts at each."""
    steps = []
    while ops:
        steps.append(_dense(ops) or _experts(ops) or Step(ops[0]))
        ops = ops[len(steps[-1].ops) :]
    return steps
