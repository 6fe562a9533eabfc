"""A CPU model of cuDNN's attention, under JAX's own checks, batching rules and partitioning.

It leaves NaN wherever the kernel may write nothing.
"""

import functools

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.interpreters import mlir

from narrowcast.jax import _attention_kernels
from narrowcast_backends import attention
from narrowcast_backends.dispatch import Device


def _seen(q, k, q_lengths, k_lengths, *, mask_type, sliding_window_length, **_):
    (b, s), t = q.shape[:2], k.shape[1]
    rows, keys = jnp.arange(s)[None, None, :, None], jnp.arange(t)[None, None, None]
    seen = jnp.ones((1, 1, s, t), bool)
    if "PADDING" in mask_type.name:
        assert q_lengths.shape == k_lengths.shape == (b,)
        seen &= (rows < q_lengths.reshape(b, 1, 1, 1)) & (keys < k_lengths.reshape(b, 1, 1, 1))
    if "CAUSAL" in mask_type.name:
        seen &= keys <= rows
    return seen & (keys > rows - (sliding_window_length or s))


def _attend(seen, scale, q, k, v, bias):
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], 2) for x in (k, v))
    logits = jnp.einsum("bshd,bthd->bhst", q, k, preferred_element_type=jnp.float32) * scale
    if bias.size:
        assert bias.dtype == q.dtype
        logits += jnp.broadcast_to(bias, logits.shape)
    weights = jax.nn.softmax(logits, where=seen)
    return jnp.einsum("bhst,bthd->bshd", weights, v.astype(jnp.float32)).astype(q.dtype)


def _where(written, x):
    return jnp.where(written[:, 0, :, None, None], x, jnp.nan)


def _forward(q, k, v, bias, q_lengths, k_lengths, *_, is_training, **how):
    seen = _seen(q, k, q_lengths, k_lengths, **how)
    out = _where(seen.any(3), _attend(seen, how["scale"], q, k, v, bias))
    return [out, *[jnp.zeros((len(q), q.shape[2], q.shape[1]), jnp.float32)] * is_training]


def _backward(q, k, v, bias, q_lengths, k_lengths, *rest, **how):
    seen = _seen(q, k, q_lengths, k_lengths, **how)
    attend = functools.partial(_attend, seen, how["scale"])
    dq, dk, dv, d_bias = jax.vjp(attend, q, k, v, bias)[1](rest[-1])
    grads = [_where(seen.any(3), dq), dk, dv]
    return [*grads, jnp.where(seen, d_bias, jnp.nan)] if how["variadic_args"][1] else grads


mlir.register_lowering(cudnn._dot_product_attention_fwd_p, mlir.lower_fun(_forward), "cpu")
mlir.register_lowering(cudnn._dot_product_attention_bwd_p, mlir.lower_fun(_backward), "cpu")


def install(patch):
    """Calls are routed as on an H100."""
    stock, h100 = jax.lax.platform_dependent, Device("gpu", 0, "sm90")

    def route(call, site):
        attention._last = attention.choose(call, site)
        return attention._last.kernel

    patch(cudnn, "check_cudnn_version", lambda: 91000)
    patch(_attention_kernels, "device_of", lambda *_: h100)
    patch(_attention_kernels, "route", route)
    patch(jax.lax, "platform_dependent", lambda x, cuda, default: stock(x, cpu=cuda, cuda=cuda))
