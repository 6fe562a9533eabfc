"""Codes that another library wrote, in our layout."""

import torch
from torch import Tensor

from narrowcast.torch._host import HOST
from narrowcast.torch.tensor._storage import own_memory
from narrowcast_core.cast import Cast
from narrowcast_core.host import Spec
from narrowcast_core.layout import ABSENT, Layout
from narrowcast_core.quantized import Quantized, as_matrix


def adopted(
    cast: Cast, dtype: str, codes: Tensor, scales: Tensor, tensor_scale: Tensor | None
) -> Quantized:
    """Copies them, with our padding. They have none, and `scales` lie as `cast` stores them."""
    shape = *codes.shape[:-1], codes.shape[-1] * 8 // cast.element.bits
    matrix = codes.reshape(as_matrix(codes.shape)).view(getattr(torch, cast.element.dtype))
    pairs = zip((matrix, scales), cast.stored(*as_matrix(shape)), strict=False)
    arrays = [own_memory(HOST.pad(x, *spec.shape)) for x, spec in pairs if spec]
    return Quantized(Layout(cast), Spec(shape, dtype), HOST, (*arrays, tensor_scale, *ABSENT))
