"""Attention as a function."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from narrowcast.jax import _context_parallel, _partition, _sequences
from narrowcast.jax._attention import blocks, cudnn, fp8, kernels, mesh, ring
from narrowcast.jax._attention.mesh import Split
from narrowcast.jax._context_parallel import Context, CPStrategy
from narrowcast.jax._manual import own_key
from narrowcast.jax._mesh import data_axes, tensor_axes
from narrowcast.jax._reorder import (
    ReorderStrategy,
    inverse_reorder_causal_load_balancing,
    reorder_causal_load_balancing,
)
from narrowcast.jax._sequences import SequenceDescriptor
from narrowcast_backends.attention import last_choice
from narrowcast_core.attention import call as checks
from narrowcast_core.attention.call import Call
from narrowcast_core.attention.operands import Operands, Tokens
from narrowcast_core.checks import check_choice
from narrowcast_core.host import Array, Arrays, check_float

__all__ = [
    "CPStrategy",
    "ReorderStrategy",
    "SequenceDescriptor",
    "dot_product_attention",
    "inverse_reorder_causal_load_balancing",
    "last_choice",
    "reorder_causal_load_balancing",
]

_LAYOUTS = {
    "bshd_bshd_bshd": (1, 1, 1),
    "bshd_bs2hd": (1, 2, 0),
    "bs3hd": (3, 0, 0),
    "thd_thd_thd": (1, 1, 1),
    "thd_t2hd": (1, 2, 0),
    "t3hd": (3, 0, 0),
}
"""How many of the three operands each of `query`, `key` and `value` holds."""


def dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    sequence_descriptor: Any = None,
    bias: Array = None,
    *,
    attn_mask_type: str = "causal",
    attn_bias_type: str | None = None,
    qkv_layout: str = "bshd_bshd_bshd",
    scale_factor: float | None = None,
    window_size: Sequence[int] | None = None,
    softmax_type: str = "vanilla",
    softmax_offset: Array = None,
    dropout_rate: float = 0.0,
    dropout_rng: Array = None,
    query_offset: Array = None,
    return_max_logit: bool = False,
    context_parallel_axis: str = "",
    context_parallel_causal_load_balanced: bool = False,
    context_parallel_strategy: CPStrategy | str = CPStrategy.DEFAULT,
) -> Any:
    """`softmax(scale * query @ key.T + bias) @ value`, as `[b, s, h, value size]`.

    Inside `autocast`, a recipe's `fp8_dpa` puts its two products in FP8.

    Args:
        query, key, value: `[b, s, h, d]`, and `[b, t, groups, d]`. Under "bs3hd" and "t3hd" `query`
            is `[b, s, 3, h, d]`; under "bshd_bs2hd" and "thd_t2hd" `key` is `[b, t, 2, groups, d]`.
        sequence_descriptor: a SequenceDescriptor, or a mask that broadcasts to `[b, h, s, t]` and
            is nonzero where hidden. Only the padding and "arbitrary" mask types read it.
        attn_bias_type: None is "post_scale_bias" if there is a bias.
        window_size: how many keys a query sees to its `(left, right)`; -1 is no limit.
        softmax_offset: `[h]`, for `softmax_type="learnable"`.
        query_offset: a scalar or `[b]`: the position of the first query among the keys.
        return_max_logit: also return each head's largest visible logit, without a gradient.
        context_parallel_axis: the mesh axis that splits each row's queries and keys; by default,
            the MeshResource's `cp_resource`. Inside `shard_map`, lengths and offsets still describe
            whole rows, and a mask or a bias has a column for every device's keys.
        context_parallel_causal_load_balanced: the tokens, and every array with an axis of them, are
            in the order of `reorder_causal_load_balancing`: DualChunkSwap's, unless
            `segment_pos` says otherwise. So is the result.
    """
    q, k, v = _unpack(qkv_layout, query, key, value)
    checks.check_shapes("bshd", q.shape, k.shape, v.shape)
    checks.check_dtypes(q.dtype.name, k.dtype.name, v.dtype.name)
    (b, s, h, d), (_, t, g, e) = q.shape, v.shape
    options = (
        context_parallel_axis,
        context_parallel_causal_load_balanced,
        context_parallel_strategy,
    )
    place = _context_parallel.resolve(*options, q, query_offset is not None)
    sizes = s, t
    if place:
        place.check_length("the query", s)
        place.check_length("the key", t)
        sizes = place.total(s), place.total(t)
    logits = b, h, s, sizes[1]
    kind = checks.check_mask_type(attn_mask_type)
    given = sequence_descriptor if kind.padding or kind.arbitrary else None
    packed_layout = qkv_layout.lower().startswith("t")
    if packed_layout and given is None:
        raise ValueError(
            f"qkv_layout={qkv_layout!r} needs a SequenceDescriptor and a padding mask type, "
            f"such as 'padding_causal'; got attn_mask_type={attn_mask_type!r}"
        )
    if kind.arbitrary and given is None:
        raise ValueError("attn_mask_type='arbitrary' needs a mask")
    if attn_bias_type is None:
        attn_bias_type = "no_bias" if bias is None else "post_scale_bias"
    checks.check_bias("attn_bias_type", attn_bias_type, "bias", bias is not None)
    dropout = checks.check_dropout("dropout_rate", dropout_rate)
    if dropout and dropout_rng is None:
        raise ValueError(f"dropout_rate={dropout_rate} needs dropout_rng, a random key")

    x = Operands(q, k, v, sinks=_sinks(softmax_type, softmax_offset, h))
    if bias is not None:
        x = x._replace(bias=_like_logits("bias", bias, logits))
        check_float("bias", x.bias.dtype.name)
    if attn_bias_type == "alibi":
        x = x._replace(slopes=mesh.slopes(h))
    sequences, square = "whole", s == t
    if isinstance(given, SequenceDescriptor):
        if place and place.balanced:
            _sequences.check_balanced(given, packed_layout)
        if place and place.local:
            given = _sequences.joined(given, place)
        _sequences.check(given, b, sizes)
        sequences = "packed" if _sequences.is_packed(given) else "padded"
        square = square and _sequences.is_shared(given)
    elif given is not None:
        x, given = x._replace(hidden=_like_logits("the mask", given, logits) != 0), None
        if place and (kind.bottom_right or (packed_layout and place.balanced)):
            raise ValueError(
                f"under context parallelism, attn_mask_type={attn_mask_type!r} with "
                f"qkv_layout={qkv_layout!r} needs a SequenceDescriptor in place of a mask"
            )
        if kind.bottom_right:
            sequences, square = "padded", False
    if query_offset is not None:
        query_offset = _check_offset(query_offset, b, sequences)
        sequences, square = "cached", False

    call = Call(
        *(q.dtype.name, h, g, d, e, checks.check_scale("scale_factor", scale_factor, d)),
        *checks.check_window(window_size, kind),
        bottom_right=kind.bottom_right and query_offset is None,
        sequences=sequences,
        square=square,
        masked=x.hidden is not None,
        bias=attn_bias_type,
        sinks=x.sinks is not None,
        dropout=dropout,
        max_logit=bool(return_max_logit),
        empty=0 in (b, s, t),
    )
    call = fp8.requested(call, q)
    split = mesh.split_of(q, place)
    # A block can be given any mask, and the sinks are merged in afterwards.
    asked = call._replace(masked=True, sinks=False, partial=True) if place else call
    kernel, asked = kernels.choose(asked, q, lambda: _cudnn_obstacle(call, x, place, split))
    call = call._replace(fp8=asked.fp8, fp8_output=asked.fp8_output)
    mapped = split.sequence or (kernel == "cudnn" and split.manual and not split.unknown)
    rng = own_key(dropout_rng, q, data_axes() + tensor_axes()) if dropout else None
    out, largest = _attend(
        kernel,
        call,
        place,
        split if mapped and not call.empty else None,
        x,
        given,
        query_offset,
        rng,
    )
    return (out, largest) if return_max_logit else out


def _cudnn_obstacle(call: Call, x: Operands, place: Context | None, split: Split) -> str:
    around = _partition.mesh_around(x.query)
    # JAX's own rule fails in a partly manual shard_map, and on a bias under Explicit axes.
    if split.unknown and (
        place or around.manual_axes or (call.bias_array and around.explicit_axes)
    ):
        return f"here it needs a MeshResource that says what the mesh axes {split.unknown} split"
    if place:
        return blocks.cudnn_obstacle(place, call, x)
    return cudnn.obstacle(call, x)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _attend(
    kernel: str, call: Call, place: Context | None, split: Split | None, *arguments: Any
) -> Any:
    def on_device(x: Operands, rng: Array) -> Any:
        if place:
            return ring.run(kernel, call, place, x, rng)
        # cuDNN's call does not sum the gradient of an operand that several devices share.
        x = _partition.alike(x) if kernel == "cudnn" or call.fp8 else x
        if call.fp8:
            return fp8.attend(kernel, call, *x[:3]), None
        return kernels.run(kernel, call, x, rng)

    def attend(x: Operands, given: SequenceDescriptor | None, offset: Array, rng: Array) -> Any:
        sizes = x.query.shape[1], x.key.shape[1]
        if place:
            queries, keys = _sequences.dealt(given, sizes, call.bottom_right, place)
        elif given is not None:
            queries, keys = _sequences.tokens(given, sizes, call.bottom_right)
        else:
            queries, keys = (Tokens(jnp.arange(size, dtype=jnp.int32)[None]) for size in sizes)
            if call.sequences == "padded":
                offset = _sequences.mask_shift(x.hidden, sizes)
        if offset is not None:
            queries = queries._replace(position=queries.position + offset.reshape(-1, 1))
        if place or call.sequences != "whole":
            x = x._replace(queries=queries, keys=keys)
        return mesh.per_device(split, on_device, x, rng) if split else on_device(x, rng)

    spec = _partition.explicit_spec(arguments[0].query)
    out = PartitionSpec(*spec[:3], None), PartitionSpec(spec[2]) if call.max_logit else None
    return _partition.automatically(attend, arguments, out)


def _unpack(layout: str, *arrays: Array) -> Arrays:
    check_choice("qkv_layout", layout.lower() if isinstance(layout, str) else layout, _LAYOUTS)
    operands = []
    for name, x, parts in zip(
        ("query", "key", "value"), arrays, _LAYOUTS[layout.lower()], strict=True
    ):
        if parts and x is None:
            raise ValueError(f"qkv_layout={layout!r} needs a {name}; got None")
        if parts == 1:
            operands.append(jnp.asarray(x))
        elif parts:
            if jnp.ndim(x) != 5 or x.shape[2] != parts:
                raise ValueError(
                    f"with qkv_layout={layout!r}, {name} must have shape [b, s, {parts}, h, d]; "
                    f"got {list(jnp.shape(x))}"
                )
            operands += jnp.unstack(jnp.asarray(x), axis=2)
    return tuple(operands)


def _like_logits(name: str, x: Array, logits: Sequence[int]) -> Array:
    x = jnp.asarray(x)
    return x.reshape(checks.check_broadcast(name, x.shape, logits))


def _sinks(softmax_type: str, offset: Array, heads: int) -> Array:
    softmax_type = softmax_type.replace("_", "-") if isinstance(softmax_type, str) else softmax_type
    check_choice("softmax_type", softmax_type, checks.SOFTMAX_TYPES)
    if (softmax_type == "learnable") != (offset is not None):
        raise ValueError(
            "softmax_offset goes with softmax_type='learnable', and only with it; "
            f"got softmax_type={softmax_type!r} and {'no' if offset is None else 'an'} offset"
        )
    if offset is None:
        return None if softmax_type == "vanilla" else jnp.zeros(heads, jnp.float32)
    if jnp.shape(offset) not in ((heads,), (1, heads, 1, 1)):
        raise ValueError(f"softmax_offset must have shape {(heads,)}; got {jnp.shape(offset)}")
    return jnp.asarray(offset, jnp.float32).reshape(heads)


def _check_offset(offset: Array, batch: int, sequences: str) -> Array:
    offset = jnp.asarray(offset)
    if sequences == "packed":
        raise ValueError("query_offset needs one sequence a row; use segment_pos for packed rows")
    if offset.shape not in ((), (batch,)) or offset.dtype.kind not in "iu":
        raise ValueError(
            f"query_offset must be an integer or {batch} of them; "
            f"got {offset.dtype}{list(offset.shape)}"
        )
    return offset.astype(jnp.int32)
