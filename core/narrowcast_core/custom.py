"""The recipe whose Casts come from a user's function, tensor by tensor."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from narrowcast_core.cast import Cast
from narrowcast_core.checks import UnsupportedError, check_choice
from narrowcast_core.plan import Plan, Product
from narrowcast_core.recipes import Format, Named


@dataclass(frozen=True)
class QuantizerRole:
    """Which tensor a quantizer is wanted for.

    Attributes:
        module_type: "linear".
        tensor_type: "input", "weight" or "grad_output".
        name: the layer's, if it has one. An MLP's two products add ".fc1" and ".fc2".
    """

    module_type: str = ""
    tensor_type: str = ""
    name: str = ""


class CastPair:
    """Whatever says how a tensor and its transpose are quantized."""

    _casts: tuple[Cast, Cast]


@dataclass(frozen=True)
class CustomRecipe(Named):
    """Calls `qfactory(role)` for the input, the weight and the output gradient of each layer.

    It returns a quantizer, or a Cast for both orientations. `fp8_format` is only a label: the
    formats are those of the quantizers.
    """

    qfactory: Callable[[QuantizerRole], Any]
    fp8_format: Format = Format.HYBRID

    def _build(self, name: str = "") -> Plan:
        if not callable(self.qfactory):
            raise TypeError(f"qfactory must be a function of a role; got {self.qfactory!r}")
        check_choice("fp8_format", self.fp8_format, tuple(Format))
        (x, x_t), (w, w_t), (g, g_t) = (
            self._ask(QuantizerRole("linear", tensor, name))
            for tensor in ("input", "weight", "grad_output")
        )
        return Plan(Product(x, w), Product(g, w_t), Product(g_t, x_t))

    def _ask(self, role: QuantizerRole) -> tuple[Cast, Cast]:
        answer = self.qfactory(role)
        if not isinstance(answer, Cast | CastPair):
            raise TypeError(f"qfactory must return a quantizer or a Cast; for {role}: {answer!r}")
        casts = (answer, answer) if isinstance(answer, Cast) else answer._casts
        if any(cast.delayed for cast in casts):
            raise UnsupportedError(
                f"CustomRecipe keeps no delayed scales, but qfactory gave {answer!r} for {role}; "
                "use DelayedScaling, or a Plan with delayed Casts"
            )
        return casts

    def _plan_for(self, name: str) -> Plan:
        return self._overridden(self._build(name)) if name else self.plan()
