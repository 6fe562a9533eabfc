"""The transformer block."""

import enum
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax.nn import initializers

from narrowcast.jax import _context_parallel
from narrowcast.jax._constraints import constrained
from narrowcast.jax._layers import axes, shards
from narrowcast.jax._layers.base import Axes, Child, Initializer, Layer, Parts
from narrowcast.jax._layers.cache import Cache
from narrowcast.jax._layers.dense import refuse_low_rank
from narrowcast.jax._layers.dropout import dropout
from narrowcast.jax._layers.mlp import Activations, LayerNormMLP
from narrowcast.jax._layers.multi_head import MultiHeadAttention
from narrowcast.jax._layers.norm import LayerNorm, check_norm_type
from narrowcast.jax._layers.relative_bias import RelativePositionBiases, dealt_bias
from narrowcast_core.attention.call import check_dropout
from narrowcast_core.checks import check_choice, check_size
from narrowcast_core.host import Array
from narrowcast_core.layers.transformer import Function, check_heads, transformer_block

_RELATIVE_INIT = initializers.variance_scaling(1.0, "fan_avg", "uniform")
_FOR_BOTH = "layernorm_type", "zero_centered_gamma", "use_bias", "bias_init"
"""Options that attention and the MLP take under the same name."""
_FOR_ATTENTION = (
    "num_attention_heads",
    "num_gqa_groups",
    "layernorm_epsilon",
    "attention_dropout",
    "dropout_rng_name",
    "enable_rotary_pos_emb",
    "rotary_pos_emb_windows",
    "rotary_pos_emb_group_method",
    "fuse_qkv_params",
    "transpose_batch_sequence",
    "enable_sequence_parallel",
    "overlap_collectives",
    "scale_attn_logits",
    "scaled_query_init",
    "window_size",
    "softmax_type",
    *_context_parallel.OPTIONS,
)


class TransformerLayerType(enum.Enum):
    """A decoder also attends to an encoder's result."""

    ENCODER = "encoder"
    DECODER = "decoder"


@dataclass(eq=False, repr=False)
class TransformerLayer(Layer):
    """Self attention, a decoder's cross attention, then an MLP, each added to its input.

    Its children are `relpos_bias`; `attention`, or a decoder's `self_attention` and
    `encoder_decoder_attention`; `mlp`; and `output_layernorm`. `MultiHeadAttention` and
    `LayerNormMLP` explain the options that they are given.

    Attributes:
        hidden_dropout: on each branch's result, sharing its mask along `hidden_dropout_dims`.
        apply_residual_connection_post_layernorm: adds a branch to the norm of its input instead.
        output_layernorm: moves self attention's norm to the end of the block.
        enable_relative_embedding: T5's bias on self attention. It is on by default.
        relative_embedding: a module to use for it, called as `RelativePositionBiases` is.
        drop_path: the chance that an example skips self attention, and likewise the MLP.
        enable_sequence_parallel: splits the input, the result and all between the branches by
            sequence, over the `MeshResource`'s `tpsp_resource`.
        overlap_collectives: overlaps the products with that parallelism's collectives.
        window_size: applies to cross attention too.
        float32_attention_logits: a hint. The logits are always summed in float32.
    """

    hidden_size: int = 512
    mlp_hidden_size: int = 2048
    num_attention_heads: int = 8
    num_gqa_groups: int | None = None
    layernorm_type: str = "layernorm"
    layernorm_epsilon: float = 1e-6
    zero_centered_gamma: bool = False
    hidden_dropout: float = 0.1
    hidden_dropout_dims: Sequence[int] = ()
    attention_dropout: float = 0.1
    intermediate_dropout: float = 0.0
    intermediate_dropout_dims: Sequence[int] = ()
    dropout_rng_name: str = "dropout"
    mha_kernel_init: Initializer | None = None
    mlp_kernel_init: Initializer | None = None
    mlp_activations: Activations = ("gelu",)
    mlp_activation_params: Mapping[str, float] | None = None
    use_bias: bool = False
    bias_init: Initializer = initializers.zeros
    apply_residual_connection_post_layernorm: bool = False
    output_layernorm: bool = False
    float32_attention_logits: bool = False
    layer_type: TransformerLayerType = TransformerLayerType.ENCODER
    self_attn_mask_type: str = "causal"
    self_attn_bias_type: str | None = None
    enable_relative_embedding: bool = True
    relative_embedding: Any = None
    enable_rotary_pos_emb: bool = False
    rotary_pos_emb_windows: Sequence[float] = (1, 10000)
    rotary_pos_emb_group_method: str = "consecutive"
    low_rank_adaptation_scope: str = "none"
    low_rank_adaptation_dim: int = 32
    low_rank_adaptation_alpha: float | None = None
    dtype: Any = jnp.float32
    drop_path: float = 0.0
    fuse_qkv_params: bool = True
    transpose_batch_sequence: bool = False
    enable_sequence_parallel: bool = False
    scale_attn_logits: bool = False
    scaled_query_init: bool = True
    window_size: Sequence[int] | None = None
    softmax_type: str = "vanilla"
    context_parallel_axis: str = ""
    context_parallel_causal_load_balanced: bool = False
    context_parallel_strategy: _context_parallel.CPStrategy | str = "DEFAULT"
    overlap_collectives: bool = False

    def __post_init__(self) -> None:
        refuse_low_rank(self)
        axes.collective_op_sets(self)
        check_choice("layer_type", self.layer_type, tuple(TransformerLayerType))
        check_heads(self.num_attention_heads, self.num_gqa_groups, None, self.hidden_size)
        check_size("mlp_hidden_size", self.mlp_hidden_size)
        check_norm_type(self.layernorm_type)
        for name in "hidden_dropout", "attention_dropout", "intermediate_dropout", "drop_path":
            check_dropout(name, getattr(self, name))

    @property
    def _decoder(self) -> bool:
        return self.layer_type is TransformerLayerType.DECODER

    @property
    def _attention_name(self) -> str:
        return "self_attention" if self._decoder else "attention"

    def _stream_axes(self) -> Axes:
        return axes.between_products(self.enable_sequence_parallel, self.transpose_batch_sequence)

    def _dropout_stream(self) -> str | None:
        return self.dropout_rng_name if self.hidden_dropout or self.drop_path else None

    def _parts(self, encoded_width: int | None) -> Parts:
        width, heads = self.hidden_size, self.num_attention_heads
        both = {name: getattr(self, name) for name in _FOR_BOTH}
        both["return_layernorm_output"] = self.apply_residual_connection_post_layernorm
        attention = both | {name: getattr(self, name) for name in _FOR_ATTENTION}
        attention |= {"head_dim": width // heads, "kernel_init": self.mha_kernel_init}
        own = {
            "input_layernorm": not self.output_layernorm,
            "attn_mask_type": self.self_attn_mask_type,
            "attn_bias_type": self.self_attn_bias_type,
        }
        mlp = {
            "intermediate_dim": self.mlp_hidden_size,
            "epsilon": self.layernorm_epsilon,
            "kernel_init": self.mlp_kernel_init,
            "kernel_axes_1": (axes.FSDP, axes.JOINED, axes.TENSOR),
            "kernel_axes_2": (axes.TENSOR, axes.FSDP),
            "bias_axes_1": (axes.JOINED, axes.TENSOR),
            "bias_axes_2": (axes.WHOLE,),
            "layernorm_input_axes": self._stream_axes(),
            "dot_1_input_axes": axes.first_input(self.transpose_batch_sequence),
            "dot_2_input_axes": axes.last_input(self.transpose_batch_sequence),
            "transpose_batch_sequence": self.transpose_batch_sequence,
            "collective_op_sets": axes.collective_op_sets(self),
            "activations": self.mlp_activations,
            "activation_params": self.mlp_activation_params,
            "intermediate_dropout_rng_name": self.dropout_rng_name,
            "intermediate_dropout_rate": self.intermediate_dropout,
            "intermediate_hidden_dropout_dims": self.intermediate_dropout_dims,
        }
        parts: Parts = {}
        if self.enable_relative_embedding and self.relative_embedding is None:
            sizes = {"num_buckets": 32, "max_distance": 128, "num_attention_heads": heads}
            options = sizes | {"embedding_init": _RELATIVE_INIT, "_sharded": True}
            parts["relpos_bias"] = Child(RelativePositionBiases, (), options)
        parts[self._attention_name] = Child(MultiHeadAttention, (width, None), attention | own)
        if self._decoder:
            parts["encoder_decoder_attention"] = Child(
                MultiHeadAttention,
                (width, encoded_width or width),
                attention | {"attn_mask_type": "padding"},
            )
        parts["mlp"] = Child(LayerNormMLP, (width,), both | mlp | axes.NORM)
        if self.output_layernorm:
            norm = {
                "epsilon": self.layernorm_epsilon,
                "layernorm_type": self.layernorm_type,
                "zero_centered_gamma": self.zero_centered_gamma,
                "scale_axes": (axes.WHOLE,),
                "bias_axes": (axes.WHOLE,),
            }
            parts["output_layernorm"] = Child(LayerNorm, (width,), norm)
        return parts

    def _relative_bias(
        self, own: Mapping[str, Any], length: int, cache: Cache | None, place: Any, mask: Any
    ) -> Array:
        if not self.enable_relative_embedding:
            return None
        module, bidirectional = own.get("relpos_bias", self.relative_embedding), not self._decoder
        if place:
            return dealt_bias(place, self.self_attn_mask_type, mask, module, length, bidirectional)
        if cache is None:
            return module(length, length, bidirectional)
        if isinstance(module, RelativePositionBiases):
            return module(length, cache.capacity, bidirectional, query_offset=cache.cache_index)
        return module(cache.capacity, cache.capacity, bidirectional)

    def _dropping(
        self, rate: float, shared: Sequence[int], deterministic: bool | None
    ) -> Function | None:
        if not rate or self._is_deterministic(deterministic):
            return None
        group = shards.sequence_group(self.enable_sequence_parallel)
        tokens = self.context_parallel_axis, group and group.name
        layout = self.transpose_batch_sequence, *tokens
        return lambda y: dropout(y, self._dropout_key(deterministic), rate, shared, *layout)

    def __call__(
        self,
        inputs: Array,
        encoded: Array = None,
        attention_mask: Any = None,
        encoder_decoder_mask: Any = None,
        deterministic: bool | None = None,
        decode: bool = False,
        max_decode_length: int | None = None,
    ) -> Array:
        """`[batch, sequence, hidden]` -> the same.

        Args:
            encoded: what a decoder attends to, through `encoder_decoder_mask`.
            attention_mask: for self attention, if `self_attn_mask_type` has "padding" in it.
            deterministic: turns dropout off.
            decode, max_decode_length: self attention's KV cache; see `MultiHeadAttention`.
        """
        x = self._input(inputs)
        if x.ndim != 3 or x.shape[-1] != self.hidden_size:
            raise ValueError(
                f"inputs must be [batch, sequence, hidden_size={self.hidden_size}]; got {x.shape}"
            )
        if self._decoder and encoded is None:
            raise ValueError("a DECODER needs `encoded`; without an encoder, use a causal ENCODER")
        if not self._decoder and (encoded is not None or encoder_decoder_mask is not None):
            raise ValueError(
                "an ENCODER takes no `encoded` or encoder_decoder_mask; set "
                "layer_type=TransformerLayerType.DECODER, or pass attention_mask by keyword"
            )
        x = constrained("the input", x, self._stream_axes())
        own = self._bind(self._parts(None if encoded is None else encoded.shape[-1]))
        attention, sequence = own[self._attention_name], 0 if self.transpose_batch_sequence else 1
        cache, length = attention._load_cache() if decode else None, x.shape[sequence]
        length *= shards.count(shards.sequence_group(self.enable_sequence_parallel))
        place = _context_parallel.of_layer(self, x.swapaxes(sequence, 1), decode)
        self_attention = functools.partial(
            attention,
            mask=attention_mask,
            bias=self._relative_bias(own, length, cache, place, attention_mask),
            decode=decode,
            deterministic=deterministic,
            max_decode_length=max_decode_length,
        )

        def cross_attention(x: Array) -> Any:
            mask, offset = encoder_decoder_mask, None
            if cache is not None:
                mask, offset = cache.rows(mask, length), cache.cache_index
            return own["encoder_decoder_attention"](
                x, encoded, mask, deterministic=deterministic, query_offset=offset
            )

        return transformer_block(
            x,
            self_attention=self_attention,
            cross_attention=cross_attention if self._decoder else None,
            mlp=lambda x: own["mlp"](x, deterministic),
            mlp_with_residual=lambda x: own["mlp"](x, deterministic, add_residual=True)[0],
            dropout=self._dropping(self.hidden_dropout, self.hidden_dropout_dims, deterministic),
            drop_path=self._dropping(self.drop_path, (sequence, 2), deterministic),
            output_norm=own.get("output_layernorm"),
            residual_from_norm=self.apply_residual_connection_post_layernorm,
        )
