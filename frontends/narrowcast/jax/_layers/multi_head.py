"""Attention with its norm and its projections."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.nn import initializers

from narrowcast.jax import _context_parallel, _partition
from narrowcast.jax._layers import axes, rotary, shards
from narrowcast.jax._layers.attention import DotProductAttention
from narrowcast.jax._layers.base import Child, Initializer, Layer, Parts
from narrowcast.jax._layers.cache import Cache, opening
from narrowcast.jax._layers.dense import DenseGeneral, refuse_low_rank
from narrowcast.jax._layers.kernels import kernel_initializer, side_by_side
from narrowcast.jax._layers.norm import LayerNormDenseGeneral
from narrowcast.jax._quantized import dequantized
from narrowcast_core.attention.call import check_mask_type, check_window
from narrowcast_core.checks import check_defaults, check_size
from narrowcast_core.host import Array, Arrays
from narrowcast_core.layers.parallel import COLUMN, ROW
from narrowcast_core.layers.transformer import Heads, check_heads, multi_head_attention

_DEFAULT_KERNEL_INIT = initializers.variance_scaling(1.0, "fan_in", "normal")
_FOR_CORE = (
    "attention_dropout",
    "dropout_rng_name",
    "attn_mask_type",
    "attn_bias_type",
    "window_size",
    "softmax_type",
    *_context_parallel.OPTIONS,
)
"""Options that `DotProductAttention` takes under the same name."""
_OLD_NAMES = {
    "num_heads": "num_attention_heads",
    "dropout_rate": "attention_dropout",
    "apply_residual_connection_post_layernorm": "return_layernorm_output",
    "fuse_qkv": "fuse_qkv_params",
}


@dataclass(eq=False, repr=False)
class MultiHeadAttention(Layer):
    """A norm, projections, attention and a projection. It gives the result, and the norm's or None.

    Its children are `qkv` for fused self attention without groups; otherwise `query` and `kv`; or,
    unfused, `query`, `key` and `value`. The first of them holds the norm. Then come
    `core_attention` and `out`. Inside a `shard_map` over the `MeshResource`'s tensor axis, each
    device has the parameters of its own heads, and the layer sums their results.

    Attributes:
        kernel_init: by default, normal by fan-in.
        rotary_pos_emb_windows: the shortest and the longest time scale.
        rotary_pos_emb_group_method: "consecutive" pairs neighbours, and "alternate" the two halves.
        enable_sequence_parallel: splits the input, its norm and the result by sequence, over the
            `MeshResource`'s `tpsp_resource`.
        overlap_collectives: overlaps the projections with that parallelism's collectives.
        scale_attn_logits: divides the logits by `sqrt(head_dim)`. It is off by default.
        scaled_query_init: divides the query kernel's initial values by that.
        float32_logits: a hint. The logits are always summed in float32.
        num_heads, dropout_rate, apply_residual_connection_post_layernorm, fuse_qkv: older names of
            `num_attention_heads`, `attention_dropout`, `return_layernorm_output` and
            `fuse_qkv_params`.
    """

    head_dim: int
    num_attention_heads: Any = None
    num_gqa_groups: int | None = None
    attention_dropout: float = 0.0
    dropout_rng_name: str = "dropout"
    input_layernorm: bool = True
    layernorm_type: str = "layernorm"
    layernorm_epsilon: float = 1e-6
    return_layernorm_output: bool = False
    zero_centered_gamma: bool = False
    kernel_init: Initializer | None = None
    use_bias: bool = False
    bias_init: Initializer = initializers.zeros
    attn_mask_type: str = "causal"
    attn_bias_type: str | None = None
    enable_rotary_pos_emb: bool = False
    rotary_pos_emb_windows: Sequence[float] = (1, 10000)
    rotary_pos_emb_group_method: str = "consecutive"
    low_rank_adaptation_scope: str = "none"
    low_rank_adaptation_dim: int = 32
    low_rank_adaptation_alpha: float | None = None
    dtype: Any = jnp.float32
    fuse_qkv_params: bool = True
    transpose_batch_sequence: bool = False
    enable_sequence_parallel: bool = False
    scale_attn_logits: bool = False
    scaled_query_init: bool = True
    float32_logits: bool = False
    window_size: Sequence[int] | None = None
    softmax_type: str = "vanilla"
    num_heads: int | None = None
    dropout_rate: float | None = None
    output_layernorm: bool | None = None
    apply_residual_connection_post_layernorm: bool | None = None
    fuse_qkv: bool | None = None
    context_parallel_axis: str = ""
    context_parallel_causal_load_balanced: bool = False
    context_parallel_strategy: _context_parallel.CPStrategy | str = "DEFAULT"
    overlap_collectives: bool = False

    def __post_init__(self) -> None:
        for old, new in _OLD_NAMES.items():
            if getattr(self, old) is not None:
                setattr(self, new, getattr(self, old))
        refuse_low_rank(self)
        check_defaults("MultiHeadAttention", output_layernorm=(self.output_layernorm, None))
        axes.collective_op_sets(self)
        size = self._heads().size
        if self.enable_rotary_pos_emb:
            rotary.check_rotary(size, self.rotary_pos_emb_windows, self.rotary_pos_emb_group_method)

    @abc.abstractmethod
    def _made_for(self) -> str | None:
        """The kind of attention, "self" or "cross", that it holds; None if either will do."""

    @abc.abstractmethod
    def _load_cache(self) -> Cache | None:
        """None if this call is to make it."""

    @abc.abstractmethod
    def _store_cache(self, cache: Cache) -> None: ...

    def _heads(self) -> Heads:
        size = check_size("head_dim", self.head_dim)
        return check_heads(self.num_attention_heads, self.num_gqa_groups, size)

    def _packs_qkv(self) -> bool:
        """Whether self attention has one projection."""
        heads = self._heads()
        return self.fuse_qkv_params and heads.groups == heads.queries

    def _parts(self, width: int, memory_width: int | None) -> Parts:
        """Without `memory_width`, it is self attention."""
        heads, plain = self._heads(), kernel_initializer(self.kernel_init, _DEFAULT_KERNEL_INIT)
        own_memory = memory_width is None
        stream = axes.between_products(self.enable_sequence_parallel)
        gather, scatter = axes.collective_op_sets(self)

        def for_queries(*arguments: Any) -> Array:
            return plain(*arguments) / (heads.size**0.5 if self.scaled_query_init else 1)

        def linear(features: int, *each: Initializer) -> dict[str, Any]:
            joined = len(each) > 1
            names = (axes.JOINED,) * joined + (axes.TENSOR,)
            return {
                "features": (len(each), features) if joined else features,
                "kernel_init": side_by_side(*each),
                "kernel_axes": (axes.FSDP, *names),
                "use_bias": self.use_bias,
                "bias_init": self.bias_init,
                "bias_axes": names,
                "collective_op_set": gather,
                "_split": COLUMN,
            }

        def first(needs_norm: bool, *each: Initializer) -> Child:
            norm = axes.NORM | {
                "enable_layernorm": self.input_layernorm,
                "layernorm_type": self.layernorm_type,
                "epsilon": self.layernorm_epsilon,
                "zero_centered_gamma": self.zero_centered_gamma,
                "return_layernorm_output": self.return_layernorm_output or needs_norm,
                "layernorm_input_axes": stream,
                "dot_input_axes": axes.first_input(),
            }
            return Child(LayerNormDenseGeneral, (width,), linear(heads.query_width, *each) | norm)

        def from_memory(*each: Initializer) -> Child:
            options = linear(heads.key_width, *each) | {"input_axes": axes.first_input()}
            return Child(DenseGeneral, (memory_width or width,), options)

        parts: Parts
        if own_memory and self._packs_qkv():
            parts = {"qkv": first(False, for_queries, plain, plain)}
        else:
            parts = {"query": first(own_memory and self.input_layernorm, for_queries)}
            if self.fuse_qkv_params:
                parts["kv"] = from_memory(plain, plain)
            else:
                parts["key"] = parts["value"] = from_memory(plain)
        core = {name: getattr(self, name) for name in _FOR_CORE} | {
            "head_dim": heads.size,
            "num_attention_heads": heads.queries,
            "num_gqa_groups": heads.groups,
            "scale_factor": None if self.scale_attn_logits else 1.0,
            "_sharded": True,
        }
        names: dict[str, Any] = {
            "kernel_axes": (axes.TENSOR, axes.FSDP),
            "bias_axes": (axes.WHOLE,),
        }
        names |= {
            "input_axes": axes.last_input(),
            "output_axes": stream,
            "collective_op_set": scatter,
            "_split": ROW,
        }
        return parts | {
            "core_attention": Child(DotProductAttention, (), core),
            "out": Child(DenseGeneral, (heads.query_width,), linear(width, plain) | names),
        }

    def _children(self, x: Array, memory: Array) -> dict[str, Any]:
        for name, given in ("inputs_q", x), ("inputs_kv", memory):
            if given is not None and given.ndim != 3:
                raise ValueError(f"{name} must be [batch, sequence, hidden]; got {given.shape}")
        held, called = self._made_for(), "self" if memory is None else "cross"
        if held not in (None, called):
            raise ValueError(
                f"this MultiHeadAttention has the parameters of {held} attention, but was "
                f"called for {called} attention. For self attention leave inputs_kv out: a "
                "transform such as jit turns one array, passed twice, into two. For cross "
                "attention, initialise it with inputs_kv; in NNX, with in_kv_features"
            )
        axes.check_heads(self._heads())
        return self._bind(self._parts(x.shape[-1], None if memory is None else memory.shape[-1]))

    def _on_shards(self, x: Array, memory: Array, decoding: bool) -> Array:
        """Checks how `shard_map` has split the inputs, and returns `x`."""
        by_sequence = shards.sequence_group(self.enable_sequence_parallel)
        if not by_sequence and (group := shards.tensor_group()):
            way_out = "set enable_sequence_parallel=True, and name that axis as tpsp_resource"
            for name, given in ("the input", x), ("the keys' input", memory):
                shards.check_whole(name, given, group, way_out)
            # Then the projections' terms of its gradient are added before they travel.
            return (
                x if self.return_layernorm_output else _partition.vary(x, frozenset({group.name}))
            )
        if by_sequence and decoding:
            raise ValueError(
                "inside shard_map, a sequence that is split takes no KV cache or query_offset; "
                "decode with enable_sequence_parallel=False, which has the same parameters"
            )
        return x

    def _mask_for_cache(self, cache: Cache, mask: Any, count: int) -> Any:
        """This step's mask. It hides the unfilled part of the cache, unless the mask type does."""
        kind = check_mask_type(self.attn_mask_type)
        mask = cache.rows(mask, count)
        if check_window(self.window_size, kind)[1] == 0:
            return mask
        if mask is None or not hasattr(mask, "shape") or not (kind.padding or kind.arbitrary):
            raise ValueError(
                f"with attn_mask_type={self.attn_mask_type!r} a token sees later ones, which "
                "decode=True does not have yet; use a causal type, or 'padding' with a mask array"
            )
        unfilled = jnp.arange(cache.capacity) >= cache.cache_index + count
        return (mask != 0) | unfilled.reshape(*[1] * (mask.ndim - 1), -1)

    def __call__(
        self,
        inputs_q: Array,
        inputs_kv: Array = None,
        mask: Any = None,
        bias: Array = None,
        *,
        decode: bool = False,
        deterministic: bool | None = None,
        max_decode_length: int | None = None,
        query_offset: Array = None,
    ) -> tuple[Array, Array]:
        """Self attention if `inputs_kv` is None, or is `inputs_q` itself.

        Args:
            mask: `[b, 1, queries, keys]`, nonzero where hidden; or a `SequenceDescriptor`.
            decode: appends the keys and values to the cache, and attends to all that it holds. A
                mask or a bias then has a row for each of this step's tokens, or for every position.
            deterministic: turns dropout off.
            max_decode_length: the cache's length; by default, that of the input which makes it.
            query_offset: the position of the first query, for cross attention in a decoder.
        """
        if decode and query_offset is not None:
            raise ValueError(
                "with decode=True the cache gives the position; leave query_offset out"
            )

        def arranged(x: Array) -> Array:
            turned = self.transpose_batch_sequence and x is not None
            return dequantized(x).swapaxes(0, 1) if turned else x

        x = arranged(self._operand(inputs_q))
        own_memory = inputs_kv is None or inputs_kv is inputs_q
        memory = None if own_memory else arranged(self._operand(inputs_kv).astype(x.dtype))
        own, heads = self._children(x, memory), shards.of_heads(self._heads())
        x = self._on_shards(x, memory, decode or query_offset is not None)
        mask, bias = (shards.own_heads(given, self.num_attention_heads) for given in (mask, bias))
        cache = self._load_cache() if decode else None
        if cache is not None:
            if max_decode_length not in (None, cache.capacity):
                raise ValueError(
                    f"max_decode_length={max_decode_length}, but the KV cache was made for "
                    f"{cache.capacity} tokens; make it with that length"
                )
            query_offset = cache.cache_index
            mask, bias = self._mask_for_cache(cache, mask, x.shape[1]), cache.rows(bias, x.shape[1])
        elif decode and max_decode_length is not None:
            check_size("max_decode_length", max_decode_length)
            mask, bias = (opening(given, x.shape[1], max_decode_length) for given in (mask, bias))

        place = _context_parallel.of_layer(self, x, decode or query_offset is not None)

        def apart(y: Array, name: str) -> Arrays:
            return tuple(jnp.unstack(checkpoint_name(y, name), axis=2))

        def project(x: Array) -> tuple[Any, Array]:
            if "qkv" in own:
                y, normed = own["qkv"](x)
                return apart(y, "combined_qkv_proj"), normed
            y, normed = own["query"](x)
            return checkpoint_name(y, "query_proj"), normed

        def project_memory(x: Array) -> Any:
            if "kv" in own:
                return apart(own["kv"](x), "combined_kv_proj")
            return tuple(checkpoint_name(own[name](x), f"{name}_proj") for name in ("key", "value"))

        def rotate(q: Array, k: Array) -> Arrays:
            options = self.rotary_pos_emb_windows, self.rotary_pos_emb_group_method
            start = 0 if query_offset is None else query_offset
            places = start + jnp.arange(q.shape[1]), jnp.arange(k.shape[1])
            if cache is not None:
                places = places[0], start + places[1]
            if place:
                places = rotary.dealt(place, self.attn_mask_type, mask, q, k)
            return tuple(
                rotary.rotate(*each, *options) for each in zip((q, k), places, strict=True)
            )

        def attend(q: Array, k: Array, v: Array) -> Array:
            if cache is not None:
                self._store_cache(after := cache.appended(k, v))
                k, v = after.cached_key.astype(q.dtype), after.cached_value.astype(q.dtype)
            elif decode:
                length = k.shape[1] if max_decode_length is None else max_decode_length
                self._store_cache(Cache.empty((len(k), length, *k.shape[2:]), k.dtype, k))
            y = own["core_attention"](
                q, k, v, mask, bias, deterministic=deterministic, query_offset=query_offset
            )
            return y.reshape(*y.shape[:2], heads.query_width)

        y, normed = multi_head_attention(
            heads,
            x,
            memory,
            project=project,
            project_memory=None if "qkv" in own else project_memory,
            attend=attend,
            project_output=own["out"],
            rotate=rotate if self.enable_rotary_pos_emb else None,
        )
        y = checkpoint_name(y if cache is None else cache.spoil_overflow(y), "out_proj")
        return arranged(y), arranged(normed) if self.return_layernorm_output else None
