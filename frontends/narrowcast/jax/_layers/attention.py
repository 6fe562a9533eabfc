"""Attention on queries, keys and values."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.nn import initializers

from narrowcast.jax import _context_parallel
from narrowcast.jax._autocast import within
from narrowcast.jax._layers import axes, shards
from narrowcast.jax._layers.base import Layer, Parameter, Parts
from narrowcast.jax.attention import CPStrategy, dot_product_attention
from narrowcast_core.attention import fp8
from narrowcast_core.attention.call import check_dropout, check_mask_type, check_window
from narrowcast_core.checks import check_defaults
from narrowcast_core.host import Array
from narrowcast_core.layers.transformer import check_heads


@dataclass(eq=False, repr=False)
class DotProductAttention(Layer):
    """`attention.dot_product_attention`, which explains the options. It gives `[b, s, h, d]`.

    With `softmax_type="learnable"`, its parameter is `softmax_offset`, `[1, h, 1, 1]`.

    Attributes:
        head_dim: of the queries and keys. The values may have another size.
        transpose_batch_sequence: the operands and the result are sequence first; masks are not.
        context_checkpoint_name: the result's name, for a checkpoint policy.
        float32_logits, max_segments_per_seq: hints. The logits are always summed in float32.
    """

    head_dim: int
    num_attention_heads: int
    num_gqa_groups: int | None = None
    attention_dropout: float = 0.0
    attn_mask_type: str = "causal"
    attn_bias_type: str | None = None
    dtype: Any = jnp.float32
    dropout_rng_name: str = "dropout"
    float32_logits: bool = False
    qkv_layout: str = "bshd_bshd_bshd"
    scale_factor: float | None = None
    transpose_batch_sequence: bool = False
    window_size: Sequence[int] | None = None
    max_segments_per_seq: int | None = 1
    context_parallel_causal_load_balanced: bool = False
    context_parallel_axis: str = ""
    context_parallel_strategy: CPStrategy | str = "DEFAULT"
    context_checkpoint_name: str = "context"
    softmax_type: str = "vanilla"
    score_mod: Any = None
    score_mod_bprop: Any = None
    score_mod_tensors: Any = None
    score_mod_bprop_tensors: Any = None
    _sharded: bool = field(default=False, repr=False)
    """Whether, inside `shard_map`, it is given only a device's share of these heads."""

    def __post_init__(self) -> None:
        check_defaults(
            "DotProductAttention",
            score_mod=(self.score_mod, None),
            score_mod_bprop=(self.score_mod_bprop, None),
            score_mod_tensors=(self.score_mod_tensors, None),
            score_mod_bprop_tensors=(self.score_mod_bprop_tensors, None),
        )
        check_heads(self.num_attention_heads, self.num_gqa_groups, self.head_dim)
        _context_parallel.check_options(*_context_parallel.options_of(self).values())
        check_dropout("attention_dropout", self.attention_dropout)
        check_window(self.window_size, check_mask_type(self.attn_mask_type))

    def _dropout_stream(self) -> str | None:
        return self.dropout_rng_name if self.attention_dropout else None

    def _parts(self) -> Parts:
        if self.softmax_type != "learnable":
            return {}
        shape, names = (1, self.num_attention_heads, 1, 1), (None, axes.HEAD, None, None)
        whole = Parameter(shape, initializers.zeros, names)
        return {"softmax_offset": shards.cut(whole, 1, shards.tensor_group(self._sharded))}

    def _check_heads(self, query: Array, key: Array) -> None:
        heads = check_heads(self.num_attention_heads, self.num_gqa_groups, self.head_dim)
        heads = shards.of_heads(heads, self._sharded)
        for name, x, count in ("query", query, heads.queries), ("key", key, heads.groups):
            if x.shape[-2:] != (count, heads.size):
                raise ValueError(
                    f"with head_dim={heads.size}, num_attention_heads={heads.queries} and "
                    f"num_gqa_groups={heads.groups}, the {name} must end in the axes "
                    f"{(count, heads.size)}; got the shape {x.shape}"
                )

    def __call__(
        self,
        query: Array,
        key: Array = None,
        value: Array = None,
        sequence_descriptor: Any = None,
        bias: Array = None,
        *,
        deterministic: bool | None = None,
        mask: Any = None,
        query_offset: Array = None,
    ) -> Array:
        """`deterministic` turns dropout off. `mask` is the older name of `sequence_descriptor`."""
        if mask is not None and sequence_descriptor is not None:
            raise ValueError("mask is the older name of sequence_descriptor; pass only one of them")

        def arranged(x: Array) -> Array:
            return x.swapaxes(0, 1) if self.transpose_batch_sequence else x

        q, k, v = (None if x is None else arranged(self._input(x)) for x in (query, key, value))
        self._check_heads(q, q if k is None or "3" in self.qkv_layout else k)
        dropout_rng = self._dropout_key(deterministic)
        with within(fp8.setting_for(self._setting(), self._path())):
            y = dot_product_attention(
                q,
                k,
                v,
                sequence_descriptor if mask is None else mask,
                bias,
                attn_mask_type=self.attn_mask_type,
                attn_bias_type=self.attn_bias_type,
                qkv_layout=self.qkv_layout,
                scale_factor=self.scale_factor,
                window_size=self.window_size,
                softmax_type=self.softmax_type,
                softmax_offset=self._bind(self._parts()).get("softmax_offset"),
                dropout_rate=0.0 if dropout_rng is None else self.attention_dropout,
                dropout_rng=dropout_rng,
                query_offset=query_offset,
                **_context_parallel.options_of(self),
            )
        return checkpoint_name(arranged(y), self.context_checkpoint_name)
