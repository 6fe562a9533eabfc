"""How an attention layer applies the rotary embedding."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from narrowcast.torch._layer_host import is_eager
from narrowcast.torch._rope import checked, rotate
from narrowcast.torch.attention._arithmetic import ARITHMETIC
from narrowcast.torch.attention._context import Context
from narrowcast.torch.attention._sequences import check_chunks
from narrowcast.torch.attention.inference import InferenceParams
from narrowcast_core.attention import context
from narrowcast_core.host import Arrays
from narrowcast_core.layers.rope import Positions
from narrowcast_core.layers.transformer import Heads


def _pair(angles: Any) -> tuple[Tensor, Tensor]:
    pair = angles if isinstance(angles, (tuple, list)) else (angles, angles)
    if len(pair) != 2 or not all(isinstance(each, Tensor) for each in pair):
        raise TypeError(
            "rotary_pos_emb must be the angles that calling a RotaryPositionEmbedding gives, or a "
            f"pair of them; got {type(angles).__name__}"
        )
    return pair[0], pair[1]


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def rotate_share(
    t: Tensor,
    freqs: Tensor,
    layout: str,
    starts: Tensor | None,
    cu_seqlens: Tensor | None,
    interleaved: bool,
    packing: tuple[int, int, int] | None,
    rank: int,
    size: int,
) -> Arrays:
    """`rotate`, for one rank's tokens under context parallelism. All but `t` is of whole rows."""
    shape = [n * size if axis in "st" else n for axis, n in zip(layout, t.shape, strict=False)]
    whole = t.new_empty(()).expand(shape if t.ndim == len(layout) else t.shape)
    positions = checked(Positions(layout, starts, cu_seqlens), whole, freqs)
    total = shape[layout == "bshd"]
    context.check_length("the tensor to rotate", total, size)
    if cu_seqlens is not None and cu_seqlens.is_cpu and is_eager(cu_seqlens):
        check_chunks("cu_seqlens", cu_seqlens, size)
    spans = None if cu_seqlens is None else positions.cu_seqlens[None]
    if not positions.on_device:
        freqs, each = freqs[context.held(ARITHMETIC, total, rank, size, freqs)[0]], None
    else:
        held = context.held(ARITHMETIC, total, rank, size, t, spans)[0]
        each = positions.locate(ARITHMETIC, whole)[held]
    return rotate(t, freqs, layout, None, None, interleaved, packing, each)  # type: ignore[no-any-return]


class Rotation(NamedTuple):
    layout: str
    interleaved: bool
    heads: Heads
    cp: Context | None = None

    def _continued(self, x: Tensor, cache: InferenceParams, covered: int) -> Tensor:
        """The position of each token of the cache's step. Padding gets any that is covered."""
        if (step := cache._step) is None:
            raise RuntimeError("the KV cache has no step; call pre_step() before each forward pass")
        if (longest := step.places.shape[1]) > covered:
            raise ValueError(
                f"rotary_pos_emb covers {covered} positions, but a sequence in the KV cache has "
                f"reached {longest}; give the angles of all positions, from 0"
            )
        before = cache.get_seqlens_pre_step()
        if self.layout == "thd":
            sequence, offset = step.new
            return pad(before[sequence] + offset, (0, x.shape[0] - offset.shape[0])).to(x.device)
        length, batch = (x.shape[self.layout.index(axis)] for axis in "sb")
        starts = pad(before, (0, batch - before.shape[0])).to(x.device)
        return (torch.arange(length, device=x.device)[:, None] + starts).clamp(max=covered - 1)

    def _apply(self, x: Tensor, angles: Tensor, cu: Any, cache: Any, packing: Any = None) -> Any:
        each = None if cache is None else self._continued(x, cache, angles.shape[0])
        cu = cu if self.layout == "thd" else None
        if self.cp is not None and self.cp.size > 1:
            place = self.cp.rank, self.cp.size
            return rotate_share(x, angles, self.layout, None, cu, self.interleaved, packing, *place)
        return rotate(x, angles, self.layout, None, cu, self.interleaved, packing, each)

    def functions(
        self,
        angles: Any,
        cu_q: Tensor | None,
        cu_kv: Tensor | None,
        cache: InferenceParams | None,
        cross: bool,
    ) -> tuple[Any, Any]:
        """The `rotate` and `rotate_packed` of `multi_head_attention`."""
        q_angles, k_angles = _pair(angles)

        def apart(q: Tensor, k: Tensor) -> Any:
            (q,) = self._apply(q, q_angles, cu_q, cache)
            return q, *self._apply(k, k_angles, cu_kv, None if cross else cache)

        def packed(x: Tensor) -> Any:
            packing = tuple(self.heads.packing)
            return self._apply(self.heads.divide(x), q_angles, cu_q, cache, packing)

        return apart, packed if q_angles is k_angles and cu_q is cu_kv else None
