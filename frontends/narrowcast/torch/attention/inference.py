"""The KV cache."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from narrowcast.torch._host import dtype_name, resolve_device
from narrowcast.torch.attention import _kernels
from narrowcast.torch.attention._sequences import Sides, padded
from narrowcast_core.attention.cache import CacheFullError, Ledger
from narrowcast_core.attention.call import Call
from narrowcast_core.attention.operands import Operands
from narrowcast_core.checks import check_choice, check_defaults, check_size
from narrowcast_core.host import check_float

__all__ = ["CacheFullError", "InferenceParams"]

LAYOUTS = "sbhd", "bshd", "thd"


class _Step(NamedTuple):
    """One step, as every layer needs it. There are `n` sequences, and `N` new tokens in all."""

    sides: Sides
    """Queries are `[n, most new tokens]`, and keys `[n, longest]`."""
    places: Tensor
    """For each of those keys, its row of the cache."""
    new: tuple[Tensor, Tensor]
    """`[N]`: each new token's sequence, and its index among that sequence's new tokens."""
    new_places: Tensor
    starts: Tensor
    """int32 `[n + 1]`: the row of each sequence's first token."""
    lengths: Tensor


class InferenceParams:
    """The keys and values of earlier tokens, for every layer of a model.

    Call `pre_step` before each forward pass, and give this object to the layers, each of which
    needs a `layer_number` of its own.

    Args:
        num_heads_kv, head_dim_k, dtype, head_dim_v: None takes them from a layer's first keys.
        is_paged: sequences borrow pages of `page_size` tokens from a pool of `total_num_pages`,
            which may be too few for all of them to reach `max_sequence_length`.
        max_ctx_len, qkv_format: hints; each call has its own layout and lengths.
    """

    def __init__(
        self,
        max_batch_size: int,
        max_sequence_length: int,
        num_heads_kv: int | None = None,
        head_dim_k: int | None = None,
        dtype: torch.dtype | None = None,
        head_dim_v: int | None = None,
        is_paged: bool = False,
        total_num_pages: int | None = None,
        page_size: int | None = None,
        max_ctx_len: int | None = None,
        qkv_format: str = "bshd",
        custom_cache_manager: Any = None,
    ) -> None:
        check_defaults("InferenceParams", custom_cache_manager=(custom_cache_manager, None))
        check_choice("qkv_format", qkv_format, LAYOUTS)
        if dtype is not None:
            check_float("the KV cache", dtype_name(dtype))
        self.max_batch_size = pages = check_size("max_batch_size", max_batch_size)
        self.max_sequence_length = size = check_size("max_sequence_length", max_sequence_length)
        self.num_heads_kv = _optional_size("num_heads_kv", num_heads_kv)
        self.head_dim_k = _optional_size("head_dim_k", head_dim_k)
        self.head_dim_v = _optional_size("head_dim_v", head_dim_v) or self.head_dim_k
        self.dtype, self.is_paged, self.max_ctx_len = dtype, bool(is_paged), max_ctx_len
        if is_paged:
            size = check_size("with is_paged=True, page_size", page_size)
            enough = pages * -(-self.max_sequence_length // size)
            pages = _optional_size("total_num_pages", total_num_pages) or enough
        self.total_num_pages, self.page_size = pages, size
        self._ledger = Ledger(self.max_batch_size, self.max_sequence_length, pages, size)
        self._device = resolve_device(None)
        self._caches: dict[int, tuple[Tensor, Tensor]] = {}
        """By layer, keys and values: `[pages * page_size, heads, size]`."""
        self.reset()

    @property
    def sequences(self) -> OrderedDict[Hashable, int]:
        """Each sequence's length, this step's tokens included, in the order of the batch."""
        return OrderedDict((name, entry.length) for name, entry in self._ledger.entries.items())

    def reset(self) -> None:
        """Forgets every sequence, and keeps the memory."""
        self._ledger.clear()
        self._caches = {layer: (k.detach(), v.detach()) for layer, (k, v) in self._caches.items()}
        self._step: _Step | None = None
        self._written: dict[int, bool] = {}
        self._fed: list[Hashable] = []
        """The sequences that have new tokens in this step."""
        self._holders: dict[Hashable, frozenset[int]] = {}
        """For each sequence with earlier tokens, the layers that stored them all."""
        self._ready: frozenset[int] | None = None
        """The layers that can take this step; None if any can."""
        self._before = torch.zeros(self.max_batch_size, dtype=torch.int32, device=self._device)

    def allocate_memory(self, layer_number: int) -> None:
        """Makes one layer's cache now, rather than at its first step."""
        if layer_number in self._caches:
            return
        if self.num_heads_kv is None or self.head_dim_k is None or self.dtype is None:
            raise ValueError("allocate_memory needs num_heads_kv, head_dim_k and dtype to be given")
        key, value = (
            torch.empty(0, self.num_heads_kv, size or 0, dtype=self.dtype, device=self._device)
            for size in (self.head_dim_k, self.head_dim_v)
        )
        self._allocate(layer_number, key, value)

    def pre_step(self, step_dict: Mapping[Hashable, int]) -> None:
        """Announces the next batch: in its order, each sequence's id and number of new tokens.

        A new id starts a sequence, and one that is left out ends. If the step does not fit,
        `CacheFullError` is raised and nothing changes.
        """
        before = self._ledger.advance(step_dict)
        self._note_holders(step_dict)
        spare = [0] * (self.max_batch_size - len(before))
        self._before = torch.tensor(before + spare, dtype=torch.int32, device=self._device)
        self._step = self._plan(before, list(self.sequences.values()))

    def get_seqlens_pre_step(self) -> Tensor:
        """int32 `[max_batch_size]`: each sequence's tokens before this step; then zeros."""
        return self._before

    def __repr__(self) -> str:
        return (
            f"InferenceParams(max_batch_size={self.max_batch_size}, "
            f"max_sequence_length={self.max_sequence_length}, is_paged={self.is_paged}, "
            f"sequences={dict(self.sequences)})"
        )

    def _note_holders(self, step: Mapping[Hashable, int]) -> None:
        """Closes the last step. A layer that missed it has others' keys in those places."""
        written = frozenset(self._written)
        held = self._holders | {n: self._holders.get(n, written) & written for n in self._fed}
        self._holders = {name: held[name] for name in step if name in held}
        self._ready = frozenset.intersection(*self._holders.values()) if self._holders else None
        self._fed, self._written = [name for name, count in step.items() if count], {}

    def _plan(self, before: list[int], after: list[int]) -> _Step:
        device, size = self._device, self.page_size
        counts = [b - a for a, b in zip(before, after, strict=True)]
        table = torch.tensor(self._ledger.table() or [[0]], device=device)[: len(after)]
        lengths = torch.tensor(after, dtype=torch.int32, device=device)
        index = torch.arange(max(after, default=0), device=device)
        places = table[:, index // size] * size + index % size
        most = max(counts, default=0)
        real = torch.arange(most, device="cpu") < torch.tensor(counts, device="cpu")[:, None]
        sequence, offset = real.nonzero().T.contiguous().to(device)
        queries, keys = padded(real.to(device), index < lengths[:, None], bottom_right=True)
        queries = queries._replace(gaps=any(count != most for count in counts))
        new_places = places[sequence, self._before[sequence] + offset]
        starts = pad(table[:, 0] * size, (0, 1), value=self.total_num_pages * size).int()
        return _Step((queries, keys), places, (sequence, offset), new_places, starts, lengths)

    def _allocate(self, layer: int, key: Tensor, value: Tensor) -> None:
        rows = self.total_num_pages * self.page_size
        with torch.inference_mode(False):  # So that it can be written in any mode.
            k, v = (
                torch.zeros(rows, *x.shape[-2:], dtype=x.dtype, device=x.device)
                for x in (key, value)
            )
        self._caches[layer] = k, v

    def _begin(self, layer: int, layout: str, query: Tensor, key: Tensor, value: Tensor) -> _Step:
        """Checks a layer's operands, `[b, s, heads, size]`, against the step and the cache."""
        if self._step is None or layer in self._written:
            raise RuntimeError(
                f"layer {layer} has no step to run: call pre_step() before each forward pass, "
                "and give each layer a layer_number of its own"
            )
        if self._ready is not None and layer not in self._ready:
            raise RuntimeError(
                f"layer {layer} never stored the tokens of an earlier pre_step(): run each layer "
                "once in each step. Now end those sequences, or call reset()"
            )
        step = self._step
        if step.places.device != key.device:
            step = torch.utils._pytree.tree_map_only(Tensor, lambda x: x.to(key.device), step)
        b, s = (1, len(step.new_places)) if layout == "thd" else step.sides[0].tokens.position.shape
        if query.shape[1] != key.shape[1] or key.shape[0] < b or key.shape[1] < s:
            raise ValueError(
                f"pre_step() announced {b} rows of up to {s} tokens, but there are {key.shape[0]} "
                f"rows of {query.shape[1]} queries and {key.shape[1]} keys, in layout {layout!r}"
            )
        got = key.shape[2], key.shape[3], value.shape[3], key.dtype
        wanted = self.num_heads_kv, self.head_dim_k, self.head_dim_v, self.dtype
        if layer in self._caches:
            k, v = self._caches[layer]
            wanted = k.shape[1], k.shape[2], v.shape[2], k.dtype
        if any(w is not None and w != g for w, g in zip(wanted, got, strict=True)):
            raise ValueError(
                f"the KV cache has (num_heads_kv, head_dim_k, head_dim_v, dtype) = {wanted}, "
                f"but layer {layer} has {got}; make the cache to match"
            )
        return step

    def _attend(
        self, layer: int, step: _Step, layout: str, kernel: str, call: Call, x: Operands
    ) -> tuple[Tensor, Tensor | None]:
        """Stores the new keys and values of `x`, and attends to all that its sequences have."""
        (rows, size), count = x.query.shape[:2], len(step.new_places)
        n, most = step.sides[0].tokens.position.shape
        if layout == "thd":
            key, value = x.key[0, :count], x.value[0, :count]
            query = x.query.new_zeros(n, most, *x.query.shape[2:])
            query = query.index_put(step.new, x.query[0, :count])
        else:
            query, key, value = x.query[:n, :most], x.key[step.new], x.value[step.new]
        in_place = kernel == "varlen" and not torch.is_grad_enabled()
        key, value, sides = self._extend(layer, step, key, value, in_place)
        x = x._replace(query=query, key=key, value=value)
        out, largest = _kernels.run(kernel, call, x, sides)
        if layout == "thd":
            out = out[step.new][None]
        if out.shape[:2] != (rows, size):
            out = pad(out, (0, 0, 0, 0, 0, size - out.shape[1], 0, rows - out.shape[0]))
        return out, largest

    def _extend(
        self, layer: int, step: _Step, key: Tensor, value: Tensor, in_place: bool
    ) -> tuple[Tensor, Tensor, Sides]:
        """Stores the `[N, heads, size]` new tokens, and returns all the keys and values.

        They are `[n, longest, heads, size]`. With `in_place` they are as the variable-length
        kernel can read them without gradients, which for a plain cache takes no copy.
        """
        if layer not in self._caches:
            self._allocate(layer, key, value)
        elif self._caches[layer][0].device != key.device:
            k, v = self._caches[layer]
            self._caches[layer] = k.to(key.device), v.to(key.device)
        k, v = self._caches[layer]
        k.index_copy_(0, step.new_places, key)
        v.index_copy_(0, step.new_places, value)
        self._written[layer] = True
        queries, keys = step.sides
        if not in_place:
            return k[step.places], v[step.places], step.sides
        keys = keys._replace(bounds=step.starts, gaps=False, used=step.lengths)
        if not self.is_paged:
            return k[None], v[None], (queries, keys)
        n, longest = step.places.shape
        starts = torch.arange(n + 1, dtype=torch.int32, device=k.device) * longest
        return k[step.places], v[step.places], (queries, keys._replace(bounds=starts))


def _optional_size(name: str, size: int | None) -> int | None:
    return None if size is None else check_size(name, size)
