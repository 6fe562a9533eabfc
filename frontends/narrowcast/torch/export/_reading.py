"""From a checkpoint's tensors to quantized weights, with the codes as they were written."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from narrowcast.torch._host import HOST, dtype_name
from narrowcast.torch._saving.foreign import adopted
from narrowcast.torch.export._formats import BLOCK, COMPRESSED, MODELOPT
from narrowcast.torch.export._source import Source
from narrowcast_core import recipes
from narrowcast_core.cast import Cast, block_grid
from narrowcast_core.checks import UnsupportedError
from narrowcast_core.formats import FLOAT_MAX
from narrowcast_core.layout import Layout
from narrowcast_core.numerics import scales
from narrowcast_core.plan import Recipe
from narrowcast_core.quantized import Quantized

_METHODS = "fp8", "mxfp8", MODELOPT, COMPRESSED
_CODES = "weight", "weight_packed"
_SCALES = "weight_scale_inv", "weight_scale"
_TENSOR_SCALES = "weight_scale_2", "weight_global_scale"
_UNUSED = "input_scale", "activation_scale", "input_global_scale", "k_scale", "v_scale", "kv_scale"
"""Of activations, which recipes scale as they run."""

_MX, _NVFP4 = Cast("e4m3", (1, 32), "mx_round_up"), Cast("e2m1", (1, 16), "nvfp4")


def _declared_block(config: dict[str, Any]) -> tuple[int, int]:
    """Ragged edges make it impossible to tell from the shapes."""
    groups = config.get("config_groups")
    found = [config.get("weight_block_size")]
    for group in groups.values() if isinstance(groups, dict) else ():
        weights = group.get("weights") if isinstance(group, dict) else None
        found.append(weights.get("block_structure") if isinstance(weights, dict) else None)
    block = next(filter(None, found), [BLOCK, BLOCK])
    if not isinstance(block, list) or [type(n) is int and n > 0 for n in block] != [True, True]:
        raise ValueError(f"the config's block size must be two positive integers; got {block!r}")
    return block[0], block[1]


class Reader:
    """Each weight's format is told by its own tensors, so a checkpoint may mix them."""

    def __init__(self, source: Source) -> None:
        config, where = source.quantization_config(), repr(str(source.folder))
        if config is None:
            raise ValueError(
                f"{where} has no quantization_config; load it with transformers, and then use "
                "convert(model, recipe, quantize_weights=True)"
            )
        method = config.get("quant_method") if isinstance(config, dict) else config
        if not isinstance(config, dict) or method not in _METHODS:
            raise UnsupportedError(
                f"{where} has the quant_method {method!r}; those that can be loaded are "
                f"{', '.join(_METHODS)}"
            )
        if config.get("transform_config"):
            raise UnsupportedError(f"{where} has a transform_config: its weights are rotated")
        self._source, self._block = source, _declared_block(config)
        self._blocked = bool(config.get("weight_block_size"))

    def _find(self, module: str, leaves: tuple[str, ...]) -> str | None:
        names = (f"{module}.{leaf}".removeprefix(".") for leaf in leaves)
        return next((name for name in names if name in self._source.entries), None)

    def names(self) -> Iterator[str]:
        """As a high-precision checkpoint would have them."""
        for name in self._source.entries:
            module, _, leaf = name.rpartition(".")
            if leaf == "weight_packed":
                yield name.removesuffix("_packed")
            elif leaf in (*_SCALES, *_TENSOR_SCALES) and self._find(module, _CODES):
                continue
            elif leaf not in _UNUSED:
                yield name

    def scale_of(self, name: str) -> str | None:
        module, _, leaf = name.rpartition(".")
        return self._find(module, _SCALES) if leaf == "weight" else None

    def read(self, name: str) -> Tensor | Quantized:
        """In memory of its own."""
        module, _, leaf = name.rpartition(".")
        scale_name = self.scale_of(name)
        tensor = self._source.read(self._find(module, _CODES) or name if leaf == "weight" else name)
        if scale_name is None:
            if tensor.element_size() == 1 and (leaf == "weight" or tensor.is_floating_point()):
                raise UnsupportedError(
                    f"{name!r} is {tensor.dtype}, and has no scale in a layout that is known"
                )
            return tensor.clone()
        scale = self._source.read(scale_name)
        if (found := self._interpret(module, tensor, scale)) is None:
            raise UnsupportedError(
                f"{name!r} is {tensor.dtype} {tuple(tensor.shape)}, and {scale_name!r} is "
                f"{scale.dtype} {tuple(scale.shape)}. That is not E4M3 with a scale a tensor, a "
                f"row or a block of {self._block}, nor MXFP8, nor NVFP4"
            )
        return _stored(scale_name, tensor, *found)

    def _interpret(
        self, module: str, codes: Tensor, scale: Tensor
    ) -> tuple[Cast, Tensor, Tensor | None] | None:
        """The Cast, the scales as `[block rows, block columns]`, and the tensor scale."""
        if codes.dim() != 2:
            return None
        (rows, cols), outer = codes.shape, self._find(module, _TENSOR_SCALES)
        if outer is not None:
            top = self._source.read(outer).float().reshape(-1)
            kinds = codes.dtype, scale.dtype, scale.shape, len(top)
            if kinds != (torch.uint8, torch.float8_e4m3fn, (rows, cols / 8), 1):
                return None
            top = HOST.divide(1.0, top) if outer.endswith("global_scale") else top.clone()
            return _NVFP4, scale.view(torch.uint8), top
        if codes.dtype is not torch.float8_e4m3fn:
            return None
        if scale.dtype in (torch.uint8, torch.float8_e8m0fnu):
            scale = scale.view(torch.uint8)
            if scale.shape == (rows, cols / 32):
                return _MX, scale, None
            scale = scales.decode(HOST, _MX, scale)
        if dtype_name(scale.dtype) not in FLOAT_MAX:
            return None
        if scale.dim() == 4:  # ModelOpt's blocks.
            scale = scale.squeeze((1, 3))
        if scale.shape == block_grid(self._block, rows, cols):
            block = self._block
        elif scale.numel() == 1 and not self._blocked:
            block, scale = (0, 0), scale.reshape(1, 1)
        elif scale.shape in ((rows, 1), (rows,)):
            block, scale = (1, 0), scale.reshape(rows, 1)
        else:
            return None
        rule = "pow2" if (torch.frexp(scale.float())[0] == 0.5).all() else "float32"
        return Cast("e4m3", block, rule), scale.float(), None


def _stored(
    name: str, codes: Tensor, cast: Cast, scale: Tensor, tensor_scale: Tensor | None
) -> Quantized:
    q = adopted(cast, "float32", codes, scale.T if cast.scales_transposed else scale, tensor_scale)
    for values in q.scales(), tensor_scale:
        if values is not None and not (values.isfinite() & (values >= 0)).all():
            raise ValueError(f"{name!r} holds a scale that is negative or not finite")
    return q


def as_square(q: Quantized, cast: Cast) -> Quantized | None:
    """Under a Cast of square blocks, if its scales are those of one, repeated for each row."""
    own, (codes, scale, *rest), high = q._layout.first, q._stored, cast.block[0]
    if not own.byte_scales or not cast.mirrors or own.block != (1, high):
        return None
    if (own.format, own.storage()[2]) != (cast.format, cast.storage()[2]):
        return None
    tops = scale[::high].contiguous()
    if not torch.equal(tops.repeat_interleave(high, 0)[: len(scale)], scale):
        return None
    return Quantized(Layout(cast), q._spec, q._host, (codes, tops, *rest))


def recipe_for(q: Quantized) -> Recipe:
    """The one that would have made this weight, or else the nearest."""
    cast = q._layout.first
    pow2 = cast.scale == "pow2"
    if cast.scale == "nvfp4":
        square = as_square(q, recipes.RECIPES["nvfp4"].plan()._forward.rhs)
        return recipes.NVFP4BlockScaling(disable_2d_quantization=square is None)
    if cast.byte_scales:
        return recipes.MXFP8BlockScaling()
    if cast.block == (0, 0):
        return recipes.Float8CurrentScaling(use_power_2_scales=pow2)
    if cast.block == (1, 0):
        return recipes.Float8RowScaling(use_power_2_scales=pow2)
    return recipes.Float8BlockScaling(use_f32_scales=not pow2)
