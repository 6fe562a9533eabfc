"""The norm at the start of a fused layer."""

from torch import Tensor

from narrowcast.torch import _functional
from narrowcast.torch._exchanges import GATHER, exchange
from narrowcast.torch.module.base import TransformerEngineBaseModule
from narrowcast_core.checks import check_choice
from narrowcast_core.numerics.norms import Norm


class Normed(TransformerEngineBaseModule):
    layer_norm_weight: Tensor
    layer_norm_bias: Tensor | None
    return_layernorm_output_gathered = False

    def _add_norm(
        self, size: int, eps: float, normalization: str, zero_centered: bool, returned: bool
    ) -> None:
        check_choice("normalization", normalization, ("LayerNorm", "RMSNorm"))
        self.eps, self.normalization = Norm.of(normalization, eps).epsilon, normalization
        self.zero_centered_gamma, self.return_layernorm_output = bool(zero_centered), bool(returned)
        self._add_vector("layer_norm_weight", size, float(not zero_centered))
        if normalization == "LayerNorm":
            self._add_vector("layer_norm_bias", size, 0.0)
        else:
            self.register_parameter("layer_norm_bias", None)

    def _norm(self) -> _functional.Norm:
        gain, shift = self.layer_norm_weight, self.layer_norm_bias
        return _functional.Norm(self.normalization, gain, shift, self.eps, self.zero_centered_gamma)

    def _start(self, inp: Tensor) -> tuple[Tensor, _functional.Norm | None, Tensor | None]:
        """The product's input, the norm to fuse into it, and any norm's output to return."""
        if not self.return_layernorm_output:
            return inp, self._norm(), None
        normed = _functional.normalize(inp, self._norm())
        return normed, None, normed

    def _returned(self, normed: Tensor | None) -> Tensor | None:
        """Call it after the product, which makes sure that the ranks agree."""
        split = self._split() if self.return_layernorm_output_gathered else None
        if normed is None or split is None or not split.sequence:
            return normed
        return exchange(normed, GATHER, *split.group)  # type: ignore[no-any-return]
