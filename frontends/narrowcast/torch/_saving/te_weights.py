"""Transformer Engine's quantized tensors, from the arguments that they are pickled with.

Only the copy for the forward product is read. TE pads its scales, and we our codes.
"""

import io
from typing import Any

import torch
from torch import Tensor

from narrowcast.torch._host import dtype_name
from narrowcast.torch._saving.foreign import adopted
from narrowcast.torch._saving.inert import Object
from narrowcast.torch._saving.weights import describe
from narrowcast.torch.tensor._tensor import QuantizedTensor
from narrowcast_core.cast import Cast, block_grid
from narrowcast_core.host import check_float
from narrowcast_core.numerics.scales import NVFP4_MAX
from narrowcast_core.quantized import as_matrix

_E4M3 = 6, 7
"""Its number in TE's enum, before and after another type was put ahead of it. No recipe gives a
weight E5M2, which was 7 before."""


def _fp8(kind: Any, fnuz: bool) -> str:
    number = kind
    if isinstance(kind, Object):
        number = kind.args[0] if kind.args else kind.state
    if number not in _E4M3:
        raise ValueError("it holds a quantized tensor of Transformer Engine's that is not E4M3")
    return "e4m3fnuz" if fnuz else "e4m3"


def _built(
    cast: Cast, codes: Any, scales: Any, dtype: torch.dtype, tensor_scale: Any = None
) -> QuantizedTensor:
    if not isinstance(codes, Tensor) or codes.dtype is not torch.uint8 or not codes.dim():
        raise ValueError(f"a quantized tensor's rowwise data is {describe(codes)}")
    check_float("a quantized tensor", dtype_name(dtype))
    shape = (*codes.shape[:-1], codes.shape[-1] * (2 if cast.packed else 1))
    high, wide = block_grid(cast.block, *as_matrix(shape))[:: -1 if cast.scales_transposed else 1]
    scales = scales.reshape(1, 1) if cast.block == (0, 0) else scales[:high, :wide]
    due = torch.uint8 if cast.byte_scales else torch.float32
    if scales.shape != (high, wide) or scales.dtype is not due:
        raise ValueError(f"a quantized tensor of shape {shape} has scales {describe(scales)}")
    if not cast.packed and not cast.byte_scales and _has_nan(codes, cast):
        raise ValueError(
            f"a weight has codes that are NaN in {cast.format}. Transformer Engine does not record "
            "the vendor: pass fnuz=True if, and only if, it ran on an MI300 (gfx942)"
        )
    return QuantizedTensor._wrap(adopted(cast, dtype_name(dtype), codes, scales, tensor_scale))


def _has_nan(codes: Tensor, cast: Cast) -> bool:
    return bool((codes == 0x80 if cast.element.fnuz else codes & 0x7F == 0x7F).any())


def _tensor(path: str, args: tuple[Any, ...], fnuz: bool) -> QuantizedTensor:
    family = next(
        name for name in ("nvfp4", "mxfp8", "blockwise", "float8_tensor", "") if name in path
    )
    if family == "blockwise" and len(args) == 6:  # Its first form had no shape.
        args = None, *args, None, True
    match family, args:
        case "float8_tensor", (codes, kind, scale, dtype, *_):
            return _built(Cast(_fp8(kind, fnuz)), codes, scale, dtype)
        case "mxfp8", (codes, scales, _, _, kind, dtype, *rest) if _plain(rest[2:]):
            return _built(Cast(_fp8(kind, False), (1, 32), "mx_round_up"), codes, scales, dtype)
        case "blockwise", (_, codes, scales, _, _, kind, dtype, _, bool() as square, *_):
            cast = Cast(_fp8(kind, fnuz), (128 if square else 1, 128))
            return _built(cast, codes, scales, dtype)
        case "nvfp4", (_, codes, scales, _, _, amax, _, _, dtype, _, *rest) if _plain(rest):
            tensor_scale = (amax.reshape(1) / NVFP4_MAX).float()
            return _built(Cast("e2m1", (1, 16), "nvfp4"), codes, scales, dtype, tensor_scale)
    raise ValueError(f"this form of {path} is not known; save it dequantized")


def _plain(options: list[Any]) -> bool:
    """Later releases add options, such as swizzled scales, that change what the arrays mean."""
    return all(option is None or option is False for option in options)


def convert(found: Object, fnuz: bool) -> Any:
    path = found.path
    if path.startswith("transformer_engine.") and path.endswith("_in_reduce_ex"):
        return _tensor(path, found.args, fnuz)
    return found


def as_buffer(value: Any) -> Any:
    """TE's older `_extra_state`."""
    if isinstance(value, Object) and value.path == "_io.BytesIO":
        match value.state:
            case (bytes() as data, *_):
                return io.BytesIO(data)
    return value
