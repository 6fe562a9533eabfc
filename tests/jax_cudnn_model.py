"""A CPU model of cuDNN's attention, under JAX's own checks, batching rules and partitioning.

It leaves NaN wherever the kernel may write nothing.
"""

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.interpreters import mlir

from narrowcast.jax._attention import kernels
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


def _logits(seen, scale, q, k, bias):
    k = jnp.repeat(k, q.shape[2] // k.shape[2], 2)
    logits = jnp.einsum("bshd,bthd->bhst", q, k, preferred_element_type=jnp.float32) * scale
    if bias.size:
        assert bias.dtype == q.dtype
        logits += jnp.broadcast_to(bias, logits.shape)
    return jnp.where(seen, logits, -jnp.inf)


def _weighted(weights, v):
    v = jnp.repeat(v, weights.shape[1] // v.shape[2], 2)
    return jnp.einsum("bhst,bthd->bshd", weights, v.astype(jnp.float32))


def _where(written, x):
    return jnp.where(written[:, 0, :, None, None], x, jnp.nan)


def _forward(q, k, v, bias, q_lengths, k_lengths, *_, is_training, **how):
    seen = _seen(q, k, q_lengths, k_lengths, **how)
    logits = _logits(seen, how["scale"], q, k, bias)
    out = _where(seen.any(3), _weighted(jax.nn.softmax(logits, where=seen), v))
    return [out.astype(q.dtype), *[jax.nn.logsumexp(logits, 3)] * is_training]


def _backward(q, k, v, bias, q_lengths, k_lengths, *rest, **how):
    """As the kernel does, it trusts the log-sum-exp and the output that it is given."""
    seen, (lse, out, grad) = _seen(q, k, q_lengths, k_lengths, **how), rest[-3:]
    assert (lse.dtype, out.dtype, grad.dtype) == (jnp.float32, q.dtype, q.dtype)
    rows, grad = seen.any(3), grad.astype(jnp.float32)
    lse, mean = jnp.where(rows, lse, 0), jnp.where(rows, (grad * out).sum(3).swapaxes(1, 2), 0)

    def terms(q, k, v, bias):
        weights = jnp.exp(_logits(seen, how["scale"], q, k, bias) - lse[..., None])
        return _weighted(weights, v), weights.sum(3)

    dq, dk, dv, d_bias = jax.vjp(terms, q, k, v, bias)[1]((grad, -mean))
    grads = [_where(rows, dq), dk, dv]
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
    patch(kernels, "device_of", lambda *_: h100)
    patch(kernels, "route", route)
    patch(jax.lax, "platform_dependent", lambda x, cuda, default: stock(x, cpu=cuda, cuda=cuda))
