"""Attention and the transformer block in stock PyTorch, over a dict of parameters by name.

Tensors are `[batch, sequence, ...]`. `options` are the layer's constructor arguments.
"""

import torch
from torch.nn import functional as F


def under(p, prefix):
    return {key.removeprefix(prefix): x for key, x in p.items() if key.startswith(prefix)}


def norm(p, x, eps, zero_centered=False):
    gain = p["weight"] + zero_centered
    if "bias" in p:
        return F.layer_norm(x, gain.shape, gain, p["bias"], eps)
    return F.rms_norm(x, gain.shape, gain, eps)


def input_norm(p, x, options):
    eps, centered = options.get("layernorm_epsilon", 1e-5), "zero_centered_gamma" in options
    return norm(p, x, eps, centered) if p else x


def dense(p, x):
    return F.linear(x, p["weight"], p.get("bias"))


def project(p, x, counts, options):
    """`counts` gives the heads of each part, by name."""
    if "weight" not in p:
        return [dense(under(p, f"{n}_"), x).unflatten(-1, (h, -1)) for n, h in counts.items()]
    runs = counts.get("key", 1) if options.get("qkv_weight_interleaved", True) else 1
    owners = [name for _ in range(runs) for name, h in counts.items() for _ in range(h // runs)]
    y = dense(p, x).unflatten(-1, (len(owners), -1))
    return [y[:, :, [i for i, owner in enumerate(owners) if owner == name]] for name in counts]


def rotate(x, angles, interleaved=False):
    angles = angles[: x.shape[1], 0]
    x, rest = x[..., : angles.shape[-1]], x[..., angles.shape[-1] :]
    if interleaved:
        partner = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    else:
        partner = torch.cat([-x.chunk(2, -1)[1], x.chunk(2, -1)[0]], -1)
    return torch.cat([x * angles.cos() + partner * angles.sin(), rest], -1)


def attention(p, x, options, hidden=None, angles=None, memory=None, bias=0):
    """The output, and the normed input. `hidden` is True for the scores to leave out."""
    heads = options["num_attention_heads"]
    groups, eps = options.get("num_gqa_groups", heads), options.get("qk_norm_eps", 1e-6)
    if memory is None:
        first = under(p, "layernorm_qkv.") or under(p, "qkv.")
    else:
        first = under(p, "layernorm_query.") or under(p, "query_layer.")
    x, kv = input_norm(under(first, "layer_norm_"), x, options), {"key": groups, "value": groups}
    if memory is None:
        q, k, v = project(first, x, {"query": heads} | kv, options)
    else:
        (q,) = project(first, x, {"query": heads}, options)
        k, v = project(under(p, "key_value."), memory, kv, options)

    def normed(q, k):
        if options.get("qk_norm_type") == "L2Normalization":
            return [t / (t.square().sum(-1, keepdim=True) + eps).sqrt() for t in (q, k)]
        if "qk_norm_type" in options:
            return norm(under(p, "q_norm."), q, eps), norm(under(p, "k_norm."), k, eps)
        return q, k

    def rotated(q, k):
        if angles is None:
            return q, k
        each = zip((q, k), angles if isinstance(angles, tuple) else (angles, angles), strict=True)
        return [rotate(t, a, "rotary_pos_interleaved" in options) for t, a in each]

    q, k = rotated(*normed(q, k)) if "qk_norm_before_rope" in options else normed(*rotated(q, k))
    k, v = (t.repeat_interleave(heads // groups, 2) for t in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5 + bias
    weights = scores.exp() if hidden is None else scores.exp() * ~hidden
    total = weights.sum(-1, keepdim=True) + (options.get("softmax_type") == "off-by-one")
    if "core_attention.softmax_offset" in p:
        total = total + p["core_attention.softmax_offset"].exp().view(-1, 1, 1)
    mixed = torch.einsum("bhqk,bkhd->bqhd", weights / total, v).flatten(2)
    return dense(under(p, "proj."), mixed), x


def mlp(p, x, options):
    x = input_norm(under(p, "layer_norm_"), x, options)
    y = dense(under(p, "fc1_"), x)
    if options.get("activation") == "swiglu":
        y = F.silu(y.chunk(2, -1)[0]) * y.chunk(2, -1)[1]
    else:
        y = F.gelu(y, approximate="tanh")
    return dense(under(p, "fc2_"), y), x


def block(p, x, options, hidden=None, angles=None, memory=None, memory_hidden=None):
    def added(x, result):
        return result[0] + (
            result[1] if "apply_residual_connection_post_layernorm" in options else x
        )

    attended = attention(under(p, "self_attention."), x, options, hidden, angles)
    if "parallel_attention_mlp" in options:
        return x + attended[0] + mlp(under(p, "layernorm_mlp."), x, options)[0]
    x = added(x, attended)
    if memory is not None:
        cross = under(p, "inter_attention.")
        x = added(x, attention(cross, x, options, memory_hidden, angles, memory))
    x = added(x, mlp(under(p, "layernorm_mlp."), x, options))
    return input_norm(under(p, "layernorm."), x, options)
