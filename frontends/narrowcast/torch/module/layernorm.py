"""LayerNorm on its own."""

from narrowcast.torch.module._norm import NormModule

__all__ = ["LayerNorm"]


class LayerNorm(NormModule):
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, over the last axes, computed in fp32.

    The result has the input's dtype, or that of `torch.autocast`.

    Args:
        normalized_shape: the sizes of those axes. `hidden_size` is its older name.
        zero_centered_gamma: `weight` starts at 0, and 1 is added to it in use.
        device: by default, the GPU if there is one. On "meta", call `reset_parameters` later.
        dtype: of the parameters; `params_dtype` is its older name.
        sequence_parallel: marks the parameters for `distributed.sum_sequence_parallel_grads`.
    """

    _KIND = "layernorm"
