"""LayerNorm and RMSNorm over the last axis, in fp32."""

import math
from dataclasses import dataclass
from numbers import Real

from narrowcast_core.checks import check_choice
from narrowcast_core.host import Array, Host


@dataclass(frozen=True)
class Norm:
    """`(x - mean) / sqrt(variance + epsilon) * gain + shift`. RMSNorm takes the mean to be 0.

    With `zero_centered`, what is stored is the gain less 1. Gain and shift may each be absent.
    """

    centered: bool
    epsilon: float
    zero_centered: bool = False

    @staticmethod
    def of(kind: str, epsilon: object, zero_centered: bool = False) -> "Norm":
        """From a user's arguments. `kind` is "layernorm" or "rmsnorm", in any case."""
        kind = kind.lower() if isinstance(kind, str) else kind
        check_choice("the normalization", kind, ("layernorm", "rmsnorm"))
        if not isinstance(epsilon, Real) or not 0 <= float(epsilon) < math.inf:
            raise ValueError(f"a norm's epsilon must be finite, and 0 or more; got {epsilon!r}")
        return Norm(kind == "layernorm", float(epsilon), bool(zero_centered))

    def _mean(self, host: Host, x: Array) -> Array:
        return host.xp.mean(x, -1)[..., None]

    def statistics(self, host: Host, x: Array) -> Array:
        """`[..., 2]`: each row's mean, and the reciprocal of its deviation."""
        mean = self._mean(host, x) if self.centered else host.xp.zeros_like(x[..., :1])
        x = x - mean if self.centered else x
        inverse = 1 / host.xp.sqrt(self._mean(host, x * x) + self.epsilon)
        return host.xp.concatenate([mean, inverse], -1)

    def _standard(self, x: Array, statistics: Array) -> Array:
        return (x - statistics[..., :1] if self.centered else x) * statistics[..., 1:]

    def _amplify(self, x: Array, gain: Array) -> Array:
        if gain is None:
            return x
        return x * _as_row(gain + 1 if self.zero_centered else gain, x)

    def value(self, x: Array, statistics: Array, gain: Array, shift: Array) -> Array:
        y = self._amplify(self._standard(x, statistics), gain)
        return y if shift is None else y + _as_row(shift, y)

    def gradients(
        self, host: Host, g: Array, x: Array, statistics: Array, gain: Array
    ) -> tuple[Array, Array]:
        """That of `x`, and the terms whose column sums are that of the gain."""
        standard, pulled = self._standard(x, statistics), self._amplify(g, gain)
        dx = pulled - standard * self._mean(host, pulled * standard)
        dx = dx - self._mean(host, pulled) if self.centered else dx
        return dx * statistics[..., 1:], g * standard


def _as_row(vector: Array, x: Array) -> Array:
    """JAX can be set to refuse operands of different ranks."""
    return vector[(None,) * (x.ndim - 1)]
