"""Fuses the second norm and the gated MLP of Hugging Face's Llama-family decoder layers."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from narrowcast.torch import _context, _functional
from narrowcast.torch._autocast import active_key, is_idle
from narrowcast.torch._convert.binding import call_bound, is_observed
from narrowcast.torch._convert.layers import Converted, ConvertedLinear, stock_class
from narrowcast.torch.tensor._tensor import QuantizedTensor, local

_FAMILIES = "Llama", "Mistral", "Ministral", "Qwen2", "Qwen3"
GATED = {
    "SiLU": "swiglu",
    "SiLUActivation": "swiglu",
    "GELUTanh": "geglu",
    "NewGELUActivation": "geglu",
    "ReLU": "reglu",
}
_PROJECTIONS = "gate_proj", "up_proj", "down_proj"


@functools.lru_cache(maxsize=64)
def _belongs_to(forward: Any, part: str) -> bool:
    """A class is known by its `forward`, which a subclass may keep and a patch may replace."""
    family = getattr(forward, "__qualname__", "").removesuffix(f"{part}.forward")
    home = "transformers.models.{0}.modeling_{0}".format(family.lower())
    return family in _FAMILIES and forward.__module__ == home


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_stock(kind: type[Module], part: str) -> bool:
    return _belongs_to(kind.forward, part) and not hasattr(kind.forward, "__wrapped__")


def is_decoder(module: Module) -> bool:
    if isinstance(module, FusedDecoder):
        return True
    return _belongs_to(stock_class(module).forward, "DecoderLayer")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _block_rows(key: str) -> int:
    fprop = _context.SETTINGS[key].plan.fprop
    return (fprop.rhs.block[0] if fprop else 0) or 1


def obstacle(decoder: Any, key: str | None = None) -> str | None:
    """What fusing would bypass or change, under the recipe with that key, or else the one in force.

    It is asked at each call, since the model may have changed.
    """
    if not isinstance(decoder, FusedDecoder):
        return "its MLP is not converted"
    mlp, norm = decoder.mlp, decoder.post_attention_layernorm
    if not _is_stock(type(norm), "RMSNorm") or not _is_stock(type(mlp), "MLP"):
        return "the norm or the MLP is not the stock one"
    if type(mlp.act_fn).__name__ not in GATED:
        return f"{type(mlp.act_fn).__name__} has no fused form"
    for name in _PROJECTIONS:
        if not isinstance(getattr(mlp, name), ConvertedLinear):
            return f"{name} is wrapped or not converted"
    weights = local(mlp.gate_proj.weight), local(mlp.up_proj.weight)
    if any(isinstance(weight, QuantizedTensor) and not weight._stands_in for weight in weights):
        return "gate_proj and up_proj are stored quantized, each with its own scales"
    if (mlp.gate_proj.bias is None) != (mlp.up_proj.bias is None):
        return "only one of gate_proj and up_proj has a bias"
    for part in norm, mlp, mlp.act_fn, mlp.gate_proj, mlp.up_proj, mlp.down_proj:
        if is_observed(part, decoder):
            return "a part is hooked or compiled, or has its own forward or recipe"
    key = key or active_key() or decoder._narrowcast_binding.key
    if key and key.endswith(_context.BY_NAME):
        return "a CustomRecipe or Rules may quantize each projection differently"
    # Stacked, they would share a block, and no checkpoint could hold the codes that were trained.
    if key and mlp.gate_proj.out_features % _block_rows(key):
        return "gate_proj's rows do not fill whole blocks"
    return None


class _Fusing:
    """Stands for a decoder layer in the stock `forward`, whose arguments vary between releases.

    The norm passes its input through, and the MLP does the work of both.
    """

    forward = None  # Only the wrapper that is this class's `forward` would checkpoint: none is.

    def __init__(self, layer: "FusedDecoder") -> None:
        self._layer = layer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    def post_attention_layernorm(self, x: Tensor) -> Tensor:
        return x

    def mlp(self, x: Tensor) -> Tensor:
        return call_bound(self._layer, self._layer._norm_and_mlp, x)


class FusedDecoder(Converted):
    """It holds the delayed scales of the fused MLP. The unfused layers keep their own."""

    products = 2
    mlp: Any
    post_attention_layernorm: Any

    def _product_names(self) -> dict[str, str]:
        mlp = f"{self._narrowcast_name or ''}.mlp".lstrip(".")
        return {"up_proj": f"{mlp}.gate_proj+up_proj", "down_proj": f"{mlp}.down_proj"}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        layer: Any = self if obstacle(self) else _Fusing(self)
        return self._stock.forward(layer, *args, **kwargs)

    def _norm_and_mlp(self, x: Tensor) -> Tensor:
        if active_key() is not None:
            return self._fused_mlp(x)
        if not is_idle():  # The fused layer's scales are the ones to calibrate.
            with torch.no_grad():
                self._fused_mlp(x)
        return self.mlp(self.post_attention_layernorm(x))  # type: ignore[no-any-return]

    def _fused_mlp(self, x: Tensor) -> Tensor:
        mlp, norm = self.mlp, self.post_attention_layernorm
        gate, up, down = mlp.gate_proj, mlp.up_proj, mlp.down_proj
        return _functional.mlp(
            self,
            x,
            [gate.weight, up.weight],
            None if gate.bias is None else [gate.bias, up.bias],
            down.weight,
            down.bias,
            GATED[type(mlp.act_fn).__name__],
            _functional.Norm("rmsnorm", norm.weight, None, norm.variance_epsilon),
        )
