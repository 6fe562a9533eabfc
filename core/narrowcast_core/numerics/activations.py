"""Activations and their derivatives, in fp32. Each is one curve, or the product of two."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from narrowcast_core.checks import check_choice
from narrowcast_core.host import Array, Host


@dataclass(frozen=True)
class Curve:
    """A function of one value.

    Args:
        kind: "linear" is `x + offset`, and "swish" is `x * sigmoid(a * x + b * x**3)`; the others
            are "sigmoid", "relu" and "srelu", its square.
        limit: clamps `x` first: from above, and if the curve is linear also from below.
    """

    kind: str
    a: float = 1.0
    b: float = 0.0
    offset: float = 0.0
    limit: float | None = None

    def _clamp(self, host: Host, x: Array) -> Array:
        if self.limit is None:
            return x
        x = host.xp.where(x > self.limit, self.limit, x)
        return host.xp.where(x < -self.limit, -self.limit, x) if self.kind == "linear" else x

    def _sigmoid(self, host: Host, x: Array) -> Array:
        return host.sigmoid(x * (self.a + self.b * x * x) if self.b else x * self.a)

    def value(self, host: Host, x: Array) -> Array:
        """NaN where `x` is not finite: a flat curve must not hide an overflow."""
        y = self._clamp(host, x)
        if self.kind == "linear":
            y = y + self.offset
        elif self.kind == "sigmoid":
            y = self._sigmoid(host, y)
        elif self.kind == "swish":
            y = y * self._sigmoid(host, y)
        else:
            y = host.xp.where(y > 0, y if self.kind == "relu" else y * y, 0.0)
        return y + x * 0.0

    def slope(self, host: Host, x: Array) -> Array:
        xp, y = host.xp, self._clamp(host, x)
        if self.kind in ("sigmoid", "swish"):
            s = self._sigmoid(host, y)
            inner = s * (1 - s) * (self.a + 3 * self.b * y * y if self.b else self.a)
            slope = s + y * inner if self.kind == "swish" else inner
        elif self.kind == "linear":
            slope = xp.ones_like(y)
        else:
            slope = xp.where(y > 0, xp.ones_like(y) if self.kind == "relu" else 2 * y, 0.0)
        return slope if self.limit is None else xp.where(y == x, slope, 0.0)


@dataclass(frozen=True)
class Activation:
    """`first(x)`; or, gated, `first` of the left half of `x` times `second` of the right half."""

    first: Curve
    second: Curve | None = None

    @property
    def branches(self) -> int:
        return 2 if self.second else 1

    def value(self, host: Host, *branches: Array) -> Array:
        y = self.first.value(host, branches[0])
        return y * self.second.value(host, branches[1]) if self.second else y

    def gradients(self, host: Host, g: Array, *branches: Array) -> list[Array]:
        left = g * self.first.slope(host, branches[0])
        if self.second is None:
            return [left]
        right = g * self.second.slope(host, branches[1])
        return [
            left * self.second.value(host, branches[1]),
            right * self.first.value(host, branches[0]),
        ]


# The tanh form of GELU is a swish, since 1 + tanh(z) = 2 * sigmoid(2 * z).
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
_CLAMPED = {"limit": 7.0, "alpha": 1.702, "glu_linear_offset": 1.0}

CURVES = {
    "linear": Curve("linear"),
    "sigmoid": Curve("sigmoid"),
    "gelu": Curve("swish", _GELU_SLOPE, _GELU_SLOPE * 0.044715),
    "quick_gelu": Curve("swish", 1.702),
    "silu": Curve("swish"),
    "relu": Curve("relu"),
    "squared_relu": Curve("srelu"),
    "clamped_silu": Curve("swish"),
    "clamped_linear": Curve("linear"),
}
"""By the names of the JAX interface. The clamped ones get their parameters in `from_branches`."""

NAMED = {
    "gelu": ("gelu",),
    "qgelu": ("quick_gelu",),
    "relu": ("relu",),
    "srelu": ("squared_relu",),
    "silu": ("silu",),
    "geglu": ("gelu", "linear"),
    "qgeglu": ("quick_gelu", "linear"),
    "reglu": ("relu", "linear"),
    "sreglu": ("squared_relu", "linear"),
    "swiglu": ("silu", "linear"),
    "glu": ("sigmoid", "linear"),
    "clamped_swiglu": ("clamped_silu", "clamped_linear"),
}
"""The names of the PyTorch interface."""


def from_name(name: str, parameters: Mapping[str, float] | None = None) -> Activation:
    check_choice("activation", name, NAMED)
    return from_branches(NAMED[name], parameters)


def from_branches(
    names: Sequence[str], parameters: Mapping[str, float] | None = None
) -> Activation:
    """A linear branch goes second, whichever way round the two are named."""
    if not isinstance(names, tuple | list) or len(names) not in (1, 2):
        raise ValueError(
            f"activations must be one or two names, such as ('silu', 'linear'); got {names!r}"
        )
    for name in names:
        check_choice("each activation", name, CURVES)
    values = _parameters(names, parameters)
    clamped = {
        "clamped_silu": {"limit": values["limit"], "a": values["alpha"]},
        "clamped_linear": {"limit": values["limit"], "offset": values["glu_linear_offset"]},
    }
    curves = [replace(CURVES[name], **clamped.get(name, {})) for name in names]  # type: ignore[arg-type]
    return Activation(*sorted(curves, key=lambda curve: curve.kind == "linear"))


def _parameters(names: Sequence[str], given: Mapping[str, float] | None) -> dict[str, float]:
    if given is None:
        return _CLAMPED
    if not isinstance(given, Mapping):
        raise TypeError(f"activation_params must be a dict; got {given!r}")
    if given and not any(name.startswith("clamped") for name in names):
        raise ValueError(f"only the clamped activations take activation_params; got {given!r}")
    for key, value in given.items():
        check_choice("each key of activation_params", key, _CLAMPED)
        lowest = 0 if key == "limit" else -math.inf
        if not isinstance(value, int | float) or not lowest < value < math.inf:
            raise ValueError(
                f"activation_params[{key!r}] must be finite, and a limit positive; got {value!r}"
            )
    return _CLAMPED | {key: float(value) for key, value in given.items()}
