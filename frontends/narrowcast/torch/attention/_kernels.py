"""Sends an attention call to the kernel that the dispatcher picks."""

from typing import Any

import torch
from torch import Tensor

from narrowcast.torch._host import describe
from narrowcast.torch.attention import _chunked, _flex, _sdpa, _varlen
from narrowcast.torch.attention._sequences import Sides
from narrowcast_backends.attention import Site, route
from narrowcast_core.attention.call import Call
from narrowcast_core.attention.operands import Operands


def site(device: torch.device) -> Site:
    obstacles: tuple[tuple[str, str], ...] = ()
    if device.type == "cuda":
        cuda = torch.backends.cuda
        flash = cuda.is_flash_attention_available() and cuda.flash_sdp_enabled()
        off = "" if flash else "PyTorch's FlashAttention is absent or disabled"
        obstacles = ("varlen", off), ("flex", _flex.obstacle())
    return Site("torch", describe(device), obstacles=obstacles)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _route(device: torch.device, *fields: Any) -> str:
    return route(Call(*fields), site(device))


def choose(call: Call, device: torch.device) -> str:
    # Dynamo may have made the two floats symbolic. No kernel cares for their sizes.
    scale = 0.0 if call.fp8 and call.scale <= 0 else 1.0
    return _route(device, *call._replace(scale=scale, dropout=0.5 if call.dropout else 0.0))  # type: ignore[no-any-return]


def run(kernel: str, call: Call, x: Operands, sides: Sides | None) -> tuple[Tensor, Tensor | None]:
    """The output, `[b, s, h, value size]`, and each head's largest logit if the call asks."""
    device = x.query.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        with torch.autocast(device, enabled=False):  # The operands are already cast.
            return run(kernel, call, x, sides)
    if kernel == "sdpa":
        return _sdpa.direct(call, x), None
    if kernel == "varlen":
        return _varlen.attend(call, x, sides), None
    if sides is not None:
        x = x._replace(queries=sides[0].tokens, keys=sides[1].tokens)
    if kernel == "sdpa_expanded":
        return _sdpa.expanded(call, x), None
    return (_flex if kernel == "flex" else _chunked).attend(call, x)  # type: ignore[no-any-return]
