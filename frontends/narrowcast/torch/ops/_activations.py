"""The activations. A gated one puts the first half of its input through the curve."""

from typing import Any, ClassVar

from torch import Tensor

from narrowcast.torch import _activation, _functional, _grouped
from narrowcast.torch.ops._builtin import Builtin
from narrowcast.torch.tensor._tensor import plain
from narrowcast_core.checks import check_defaults, check_size
from narrowcast_core.numerics import activations


class Activation(Builtin):
    _NAME: ClassVar[str]
    glu_interleave_size: int | None = None

    def __init__(self, *, cache_quantized_input: bool = False) -> None:
        super().__init__()
        check_defaults(type(self).__name__, cache_quantized_input=(cache_quantized_input, False))
        self._branches = activations.from_name(self._NAME).branches

    def _interleave(self, size: int | None) -> None:
        if size is not None:
            self.glu_interleave_size = check_size("glu_interleave_size", size)

    def _settings(self) -> tuple[str, tuple[tuple[str, float], ...]]:
        return self._NAME, ()

    def _forward(self, x: Tensor, *extras: Any) -> Tensor:
        _functional.check_input(x, None, None)
        x = plain(x)
        x = x.to(_functional.output_dtype(x))
        if run := self.glu_interleave_size:
            if x.shape[-1] % (2 * run):
                raise ValueError(
                    f"with glu_interleave_size={run}, the input's last axis must be a multiple of "
                    f"{2 * run}; got shape {tuple(x.shape)}"
                )
            x = x.unflatten(-1, (x.shape[-1] // (2 * run), 2, run)).transpose(-3, -2).flatten(-3)
        probs = _grouped.row_factors(x, extras[0]) if extras else None
        return _activation.activate(x, probs, self._settings())  # type: ignore[no-any-return]


class GELU(Activation):
    """The tanh form."""

    _NAME = "gelu"


class QGELU(Activation):
    """`x * sigmoid(1.702 * x)`."""

    _NAME = "qgelu"


class ReLU(Activation):
    """`max(x, 0)`."""

    _NAME = "relu"


class SReLU(Activation):
    """`max(x, 0) ** 2`."""

    _NAME = "srelu"


class SiLU(Activation):
    """`x * sigmoid(x)`."""

    _NAME = "silu"


class GLU(Activation):
    """`sigmoid(a) * b`, of the input's two halves. PyTorch's has them the other way round."""

    _NAME = "glu"


class GEGLU(Activation):
    """`GELU(a) * b`, of the input's two halves."""

    _NAME = "geglu"


class QGEGLU(Activation):
    """`QGELU(a) * b`, of the input's two halves."""

    _NAME = "qgeglu"


class ReGLU(Activation):
    """`ReLU(a) * b`, of the input's two halves."""

    _NAME = "reglu"


class SReGLU(Activation):
    """`SReLU(a) * b`, of the input's two halves."""

    _NAME = "sreglu"


class SwiGLU(Activation):
    """`SiLU(a) * b`, of the input's two halves; or of alternate runs of `glu_interleave_size`."""

    _NAME = "swiglu"

    def __init__(
        self, *, glu_interleave_size: int | None = None, cache_quantized_input: bool = False
    ) -> None:
        super().__init__(cache_quantized_input=cache_quantized_input)
        self._interleave(glu_interleave_size)


class _Clamped(Activation):
    _NAME = "clamped_swiglu"

    def _clamp(self, limit: float, alpha: float, offset: float) -> None:
        self.limit, self.alpha, self.glu_linear_offset = limit, alpha, offset
        activations.from_name(self._NAME, dict(self._settings()[1]))

    def _settings(self) -> tuple[str, tuple[tuple[str, float], ...]]:
        offset = "glu_linear_offset", self.glu_linear_offset
        return self._NAME, (("alpha", self.alpha), offset, ("limit", self.limit))


class ClampedSwiGLU(_Clamped):
    """`a * sigmoid(alpha * a) * (b + glu_linear_offset)`, with `a` and `|b|` at most `limit`."""

    def __init__(
        self,
        *,
        limit: float = 7.0,
        alpha: float = 1.702,
        glu_linear_offset: float = 1.0,
        glu_interleave_size: int | None = None,
        cache_quantized_input: bool = False,
    ) -> None:
        super().__init__(cache_quantized_input=cache_quantized_input)
        self._clamp(limit, alpha, glu_linear_offset)
        self._interleave(glu_interleave_size)


class ScaledSwiGLU(Activation):
    """`SwiGLU`, times its extra input, which has a probability for each row."""

    _NAME = "swiglu"
    num_extra_inputs = 1

    def __init__(self, glu_interleave_size: int | None = None) -> None:
        super().__init__()
        self._interleave(glu_interleave_size)


class ScaledSReLU(Activation):
    """`SReLU`, times its extra input, which has a probability for each row."""

    _NAME = "srelu"
    num_extra_inputs = 1


class ScaledClampedQGeGLU(_Clamped):
    """`ClampedSwiGLU`, times its extra input, which has a probability for each row."""

    num_extra_inputs = 1

    def __init__(
        self,
        glu_interleave_size: int | None = None,
        *,
        limit: float = 7.0,
        alpha: float = 1.702,
        glu_linear_offset: float = 1.0,
    ) -> None:
        super().__init__()
        self._clamp(limit, alpha, glu_linear_offset)
        self._interleave(glu_interleave_size)
