"""The rotary position embedding."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any, Self

import torch
from torch import Tensor

from narrowcast.torch import _rope
from narrowcast.torch._checks import check_tensors
from narrowcast.torch._host import default_device, resolve_device
from narrowcast.torch.attention._rotation import rotate_share
from narrowcast_core.checks import check_choice, check_integer, check_size
from narrowcast_core.layers.rope import FORMATS

__all__ = ["RotaryPositionEmbedding", "apply_rotary_pos_emb"]


def _check_positive(name: str, value: object, most: float = math.inf) -> None:
    if not isinstance(value, Real) or not 0 < float(value) <= most or math.isinf(value):
        limit = "finite" if math.isinf(most) else f"at most {most}"
        raise ValueError(f"{name} must be a number above 0, and {limit}; got {value!r}")


class RotaryPositionEmbedding(torch.nn.Module):
    """Makes the angles that `rotary_pos_emb=` and `apply_rotary_pos_emb` take.

    The buffer `inv_freq` follows the module's device, but stays float32. A state dict may lack it.

    Args:
        dim: the size of a head.
        rotary_percent: the share of its channels that turn.
        seq_len_interpolation_factor, pretrained_max_position_embeddings: given both, positions are
            divided by the factor, or by as much as it takes to fit the pretrained length.
        rotary_base: pair `i` of `n` turns by `rotary_base ** (-i / n)` for each position.
        interleaved: lays the angles out for pairs of neighbours.
    """

    inv_freq: Tensor

    def __init__(
        self,
        dim: int,
        rotary_percent: float = 1.0,
        seq_len_interpolation_factor: float | None = None,
        pretrained_max_position_embeddings: int | None = None,
        rotary_base: float = 10000.0,
        interleaved: bool = False,
    ) -> None:
        super().__init__()
        _check_positive("rotary_percent", rotary_percent, 1)
        _check_positive("rotary_base", rotary_base)
        if seq_len_interpolation_factor is not None:
            _check_positive("seq_len_interpolation_factor", seq_len_interpolation_factor)
        if pretrained_max_position_embeddings is not None:
            check_size("pretrained_max_position_embeddings", pretrained_max_position_embeddings)
        self.dim = int(check_size("dim", dim) * rotary_percent)
        if not self.dim or self.dim + self.dim % 2 > dim:
            raise ValueError(
                f"dim={dim} with rotary_percent={rotary_percent} turns {self.dim} channels; "
                "they go in pairs, so make that a positive, even number"
            )
        self.seq_len_interpolation_factor = seq_len_interpolation_factor
        self.pretrained_max_position_embeddings = pretrained_max_position_embeddings
        self.rotary_base, self.interleaved = rotary_base, bool(interleaved)
        self.register_buffer("inv_freq", self._frequencies(resolve_device(None)))

    def _frequencies(self, device: torch.device) -> Tensor:
        steps = torch.arange(0, self.dim, 2, dtype=torch.float32, device=device)
        return (self.rotary_base ** (steps / self.dim)).reciprocal()

    def reset_parameters(self) -> None:
        """Computes `inv_freq` again. If it is on "meta", it gets the default device."""
        self.inv_freq = self._frequencies(
            default_device() if self.inv_freq.is_meta else self.inv_freq.device
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """In bfloat16, the angle of position 1000 would be off by radians."""
        kept = self.inv_freq
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        device = self.inv_freq.device
        self.inv_freq = self._frequencies(device) if kept.is_meta else kept.to(device)
        return self

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: Any, *rest: Any
    ) -> None:
        """A rounded copy of its own frequencies does not replace them."""
        key = f"{prefix}inv_freq"
        if self.inv_freq.is_meta and metadata.get("assign_to_params_buffers"):
            self.reset_parameters()
        given = state_dict.setdefault(key, self.inv_freq)  # `load_state_dict`'s own copy.
        if isinstance(given, Tensor) and given.dtype is not torch.float32 and not given.is_meta:
            exact = self._frequencies(given.device)
            state_dict[key] = exact if torch.equal(exact.to(given.dtype), given) else given.float()
        super()._load_from_state_dict(state_dict, prefix, metadata, *rest)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, rotary_base={self.rotary_base}, interleaved={self.interleaved}"

    def forward(self, max_seq_len: int, offset: int = 0) -> Tensor:
        """float32 `[max_seq_len, 1, 1, dim]`, for any layout, from position `offset` on."""
        if isinstance(max_seq_len, (bool, float)) or max_seq_len < 0:
            raise ValueError(f"max_seq_len must be an integer, 0 or more; got {max_seq_len!r}")
        inv_freq = self.inv_freq
        if inv_freq.dtype is not torch.float32:  # Cast behind its back, as FSDP does to buffers.
            inv_freq = self._frequencies(inv_freq.device)
        positions = torch.arange(max_seq_len, dtype=torch.float32, device=inv_freq.device) + offset
        factor, learned = self.seq_len_interpolation_factor, self.pretrained_max_position_embeddings
        if factor is not None and learned is not None:
            positions = positions * (1 / max(factor, max_seq_len / learned))
        angles = positions[:, None] * inv_freq
        return torch.stack([angles, angles], 2 if self.interleaved else 1).flatten(1)[:, None, None]


def apply_rotary_pos_emb(
    t: Tensor,
    freqs: Tensor,
    tensor_format: str = "sbhd",
    start_positions: Tensor | None = None,
    interleaved: bool = False,
    fused: bool = False,
    cu_seqlens: Tensor | None = None,
    cp_size: int = 1,
    cp_rank: int = 0,
) -> Tensor:
    """`t`, with each pair of a head's channels turned by the angle for its token's position.

    Args:
        t: `[s, b, h, d]`, `[b, s, h, d]` or packed `[t, h, d]`, as `tensor_format` says.
        freqs: angles, `[positions, 1, 1, dim]`. Channels past `dim` are left alone. Positions on a
            GPU are not read back to be checked: a token that it does not cover becomes NaN.
        start_positions: `[b]`, the position of each sequence's first token.
        interleaved: pairs neighbours, not channel `i` with `i + dim / 2`.
        fused: a hint. The kernel is always used.
        cu_seqlens: `[b + 1]`, where each packed sequence starts, and the last ends. Only "thd" has
            a use for it.
        cp_size, cp_rank: `t` has the tokens of that rank under context parallelism. The other
            arguments are those of the whole sequences, and `cu_seqlens` counts their padding.
    """
    check_tensors(t=t, freqs=freqs)
    if start_positions is not None:
        check_tensors(start_positions=start_positions)
    if tensor_format != "thd":
        cu_seqlens = None
    elif cu_seqlens is not None:
        check_tensors(cu_seqlens=cu_seqlens)
    given = t, freqs, tensor_format, start_positions, cu_seqlens, bool(interleaved)
    if cp_size == 1 and cp_rank == 0:
        return _rope.rotate(*given)[0]  # type: ignore[no-any-return]
    check_choice("tensor_format", tensor_format, FORMATS)
    size = check_size("cp_size", cp_size)
    return rotate_share(*given, None, check_integer("cp_rank", cp_rank, 0, size - 1), size)[0]  # type: ignore[no-any-return]
