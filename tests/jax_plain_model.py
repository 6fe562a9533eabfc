"""The transformer's layers in plain JAX, on the parameter trees of the Flax modules."""

import math

import jax
import jax.numpy as jnp
import numpy as np


def norm(p, x, zero_centered=False, epsilon=1e-6):
    if "scale" not in p:
        return x
    if "ln_bias" in p:
        x = x - x.mean(-1, keepdims=True)
    x = x / jnp.sqrt((x * x).mean(-1, keepdims=True) + epsilon)
    return x * (p["scale"] + zero_centered) + p.get("ln_bias", 0)


def linear(p, x, prefix=""):
    return jnp.tensordot(x, p[f"{prefix}kernel"], 1) + p.get(f"{prefix}bias", 0)


def mlp(p, x, functions):
    """`x` has been through the norm."""
    h = linear(p, x, "wi_")
    return linear(p, math.prod(f(h[..., i, :]) for i, f in enumerate(functions)), "wo_")


def relative_bias(table, queries, keys, bidirectional, max_distance=128):
    def bucket(behind):
        count = table.shape[1] // (1 + bidirectional)
        first = count if bidirectional and behind < 0 else 0
        n, exact = abs(behind) if bidirectional else max(behind, 0), count // 2
        if n >= exact:
            n = exact + int(math.log(n / exact, max_distance / exact) * (count - exact) + 1e-9)
        return first + min(n, count - 1)

    return table[:, np.array([[bucket(i - j) for j in range(keys)] for i in range(queries)])]


def rotate(x, consecutive, longest=10000):
    """Each pair as a complex number."""
    _, length, _, size = x.shape
    pairs = np.arange(size).reshape(-1, 2).T if consecutive else np.arange(size).reshape(2, -1)
    turn = np.exp(1j * np.arange(length)[:, None, None] / longest ** (np.arange(0, size, 2) / size))
    z = (x[..., pairs[0]] + 1j * x[..., pairs[1]]) * turn
    return jnp.concatenate([z.real, z.imag], -1)[..., np.argsort(pairs.ravel())]


def attention(p, x, memory, size, hidden, bias=0, scale=1, rotary=None):
    """`x` has been through the norm. `rotary` is `rotate`'s `consecutive`, or None."""
    if "qkv" in p:
        q, k, v = jnp.unstack(linear(p["qkv"], x), axis=2)
    elif "kv" in p:
        q, (k, v) = linear(p["query"], x), jnp.unstack(linear(p["kv"], memory), axis=2)
    else:
        q, k, v = linear(p["query"], x), linear(p["key"], memory), linear(p["value"], memory)
    q, k, v = (a.reshape(*a.shape[:2], -1, size) for a in (q, k, v))
    if rotary is not None:
        q, k = rotate(q, rotary), rotate(k, rotary)
    k, v = (jnp.repeat(a, q.shape[2] // a.shape[2], 2) for a in (k, v))
    logits = jnp.where(hidden, -1e30, scale * jnp.einsum("bshd,bthd->bhst", q, k) + bias)
    if "core_attention" in p:
        sink = jnp.broadcast_to(p["core_attention"]["softmax_offset"], (*logits.shape[:3], 1))
        logits = jnp.concatenate([logits, sink], -1)
    weights = jnp.where(hidden, 0, jax.nn.softmax(logits)[..., : k.shape[1]])
    return linear(p["out"], jnp.einsum("bhst,bthd->bshd", weights, v).reshape(*x.shape[:2], -1))


def block(
    p,
    x,
    encoded=None,
    *,
    hidden,
    encoded_hidden=False,
    functions=(jax.nn.gelu,),
    zero_centered=False,
    from_norm=False,
    **options,
):
    def branch(x, holder, function):
        normed = norm(holder.get("qkv", holder.get("query", holder)), x, zero_centered)
        return (normed if from_norm else x) + function(holder, normed)

    bias, length = 0, x.shape[1]
    if "relpos_bias" in p:
        bias = relative_bias(p["relpos_bias"]["rel_embedding"], length, length, encoded is None)
    own = p["attention" if encoded is None else "self_attention"]
    x = branch(x, own, lambda p, x: attention(p, x, x, hidden=hidden, bias=bias, **options))
    if encoded is not None:
        cross = p["encoder_decoder_attention"]
        x = branch(
            x, cross, lambda p, x: attention(p, x, encoded, hidden=encoded_hidden, **options)
        )
    x = branch(x, p["mlp"], lambda p, x: mlp(p, x, functions))
    return norm(p.get("output_layernorm", {}), x, zero_centered)
