"""FP8 attention. Backward runs in high precision, from what the codes hold."""

import functools

import jax
from jax import lax

from narrowcast.jax._attention import blocks, kernels
from narrowcast.jax._autocast import active
from narrowcast.jax._host import HOST, bench, device_of
from narrowcast.jax._residuals import named
from narrowcast_backends import dispatch, first_use
from narrowcast_core.attention import fp8
from narrowcast_core.attention.call import Call
from narrowcast_core.attention.operands import Operands
from narrowcast_core.host import Array, Arrays


def requested(call: Call, query: Array) -> Call:
    """The call, with what the recipe in force asks of it."""
    if (setting := fp8.setting_for(active(), None)) is None:
        return call
    dispatcher, device = dispatch.current(), device_of(query)
    element, output = fp8.request(setting, dispatcher.capabilities(device))
    first_use.vouch_attention(dispatcher, device, bench(dispatcher, device), element)
    return call._replace(fp8=element, fp8_output=output)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def attend(kernel: str, call: Call, *operands: Array) -> Array:
    """`kernel` is the backward pass's."""
    return fp8.forward(HOST, call, operands, False)[0]


def _forward(kernel: str, call: Call, *operands: Array) -> tuple[Array, Arrays]:
    out, saved = fp8.forward(HOST, call, operands, True)
    return out, named(saved, ["hidden"] * len(saved))


def _is_one_block(call: Call, x: Operands) -> bool:
    """Whether cuDNN's backward pass can be given our output and log-sum-exp."""
    even = x.query.shape[1] % 2 == x.key.shape[1] % 2 == 0
    plain = not call.banded or (call.causal and call.square)
    return even and plain and blocks.has_backward()


def _backward(kernel: str, call: Call, saved: Arrays, grad: Array) -> Arrays:
    # Without the barrier XLA could dequantize in the forward pass, and keep the result.
    saved, grad = lax.optimization_barrier((saved, grad))
    x, merged = fp8.restore(HOST, call, saved)

    def recomputed(kernel: str, x: Operands) -> Arrays:
        def output(*operands: Array) -> Array:
            return kernels.run(kernel, call, Operands(*operands), None)[0]

        return jax.vjp(output, *x[:3])[1](grad)  # type: ignore[no-any-return]

    def fused(x: Operands) -> Arrays:
        mask = "causal" if call.banded else "none"
        return tuple(blocks.gradients(kernel, call, mask, x, None, merged, grad)[:3])

    if kernel == "cudnn" and _is_one_block(call, x):
        return lax.platform_dependent(  # type: ignore[no-any-return]
            x, cuda=fused, default=functools.partial(recomputed, "chunked")
        )
    return recomputed(kernel, x)


attend.defvjp(_forward, _backward)
