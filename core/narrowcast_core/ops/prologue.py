"""Matrices that need not reach memory: an op computes each value from other arrays as it reads."""

import abc
from dataclasses import dataclass

from narrowcast_core.host import Array, Arrays, Host, Spec, Specs, check_float
from narrowcast_core.numerics.activations import Activation
from narrowcast_core.numerics.norms import Norm
from narrowcast_core.ops.op import Labels

MAX_OPERANDS = 4


def check_matrix(spec: Spec | None) -> Spec:
    if spec is None or len(spec.shape) != 2:
        raise ValueError(f"expected a matrix; got {spec}")
    check_float("the tensor", spec.dtype)
    return spec


def check_operand(name: str, spec: Spec | None, *shape: int, optional: bool = False) -> None:
    if spec is None and optional:
        return
    if spec is None or spec.shape != shape:
        raise ValueError(f"{name} must have shape {shape}; got {spec and spec.shape}")
    check_float(name, spec.dtype)


def widen(host: Host, arrays: Arrays) -> list[Array]:
    """As fp32. Contiguous, since a CPU's sums and exponentials depend on the layout."""
    return [None if x is None else host.astype(host.contiguous(x), "float32") for x in arrays]


def _scaled(x: Array, factors: list[Array]) -> Array:
    return x if not factors or factors[0] is None else x * factors[0][:, None]


class Prologue(abc.ABC):
    """An elementwise function of up to `MAX_OPERANDS` arrays, of which the first is a matrix.

    It is computed in fp32 and rounded to the result's dtype, so that fusing it changes no value.
    Backends match it within a tolerance.
    """

    @abc.abstractmethod
    def infer(self, specs: Specs) -> Spec:
        """Checks the operands and describes the result."""

    @abc.abstractmethod
    def _compute(self, host: Host, arrays: Arrays) -> Array: ...

    @abc.abstractmethod
    def labels(self, specs: Specs) -> Labels:
        """The operands' axes, where the result's are "rc". One that the first lacks stays whole."""

    def evaluate(self, host: Host, arrays: Arrays) -> Array:
        dtype = self.infer(tuple(None if x is None else host.spec(x) for x in arrays)).dtype
        return host.astype(self._compute(host, arrays), dtype)


@dataclass(frozen=True)
class Plain(Prologue):
    """The matrix itself."""

    def infer(self, specs: Specs) -> Spec:
        (x,) = specs
        return check_matrix(x)

    def _compute(self, host: Host, arrays: Arrays) -> Array:
        return arrays[0]

    def labels(self, specs: Specs) -> Labels:
        return ("rc",)


PLAIN = Plain()


@dataclass(frozen=True)
class Stacked(Prologue):
    """The operands, one below another: a weight that is stored in parts."""

    def infer(self, specs: Specs) -> Spec:
        parts = [check_matrix(spec) for spec in specs]
        (_, cols), dtype = parts[0]
        if len(parts) > MAX_OPERANDS or any((p.shape[1], p.dtype) != (cols, dtype) for p in parts):
            raise ValueError(f"cannot stack {parts}")
        return Spec((sum(part.shape[0] for part in parts), cols), dtype)

    def _compute(self, host: Host, arrays: Arrays) -> Array:
        return host.xp.concatenate(arrays)

    def labels(self, specs: Specs) -> Labels:
        return (".c",) * len(specs)


@dataclass(frozen=True)
class Added(Prologue):
    """The sum of two matrices, in the dtype of the first."""

    def infer(self, specs: Specs) -> Spec:
        check_operand("the residual", specs[1], *check_matrix(specs[0]).shape)
        return check_matrix(specs[0])

    def _compute(self, host: Host, arrays: Arrays) -> Array:
        x, residual = widen(host, arrays)
        return x + residual

    def labels(self, specs: Specs) -> Labels:
        return "rc", "rc"


@dataclass(frozen=True)
class Normalized(Prologue):
    """Of `x`, its rows' statistics, a gain and a shift."""

    norm: Norm
    dtype: str

    def infer(self, specs: Specs) -> Spec:
        rows, cols = check_matrix(specs[0]).shape
        check_operand("the statistics", specs[1], rows, 2)
        check_operand("the norm's gain", specs[2], cols, optional=True)
        check_operand("the norm's bias", specs[3], cols, optional=True)
        return Spec((rows, cols), self.dtype)

    def _compute(self, host: Host, arrays: Arrays) -> Array:
        return self.norm.value(*widen(host, arrays))

    def labels(self, specs: Specs) -> Labels:
        return "rc", "r.", "c", "c"


@dataclass(frozen=True)
class Activated(Prologue):
    """Of `h`, which holds the activation's branches side by side.

    A third operand, if there is one, has a factor for each row.
    """

    activation: Activation

    def infer(self, specs: Specs) -> Spec:
        (rows, cols), dtype = check_matrix(specs[0])
        if cols % self.activation.branches:
            raise ValueError(f"a gated activation needs an even width; got {cols}")
        for factors in specs[2:]:
            check_operand("the rows' factors", factors, rows, optional=True)
        return Spec((rows, cols // self.activation.branches), dtype)

    def _branches(self, h: Array) -> Arrays:
        half = h.shape[1] // 2
        return (h[:, :half], h[:, half:]) if self.activation.second else (h,)

    def _compute(self, host: Host, arrays: Arrays) -> Array:
        h, *rest = widen(host, arrays)
        return _scaled(self.activation.value(host, *self._branches(h)), rest[1:])

    def labels(self, specs: Specs) -> Labels:
        matrix = "r." if self.activation.second else "rc"
        return (matrix, matrix, "r")[: len(specs)]


@dataclass(frozen=True)
class ActivationGradient(Activated):
    """The gradient of `h`: of `h`, and the gradient of its activation."""

    def infer(self, specs: Specs) -> Spec:
        check_operand("the activation's gradient", specs[1], *super().infer(specs).shape)
        return check_matrix(specs[0])

    def _compute(self, host: Host, arrays: Arrays) -> Array:
        h, g, *factors = widen(host, arrays)
        halves = self.activation.gradients(host, g, *self._branches(h))
        return _scaled(host.xp.concatenate(halves, 1), factors)
