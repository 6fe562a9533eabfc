"""Training across devices, on `torch.distributed`."""

from narrowcast.torch.distributed._fsdp import enable_quantized_all_gather

__all__ = ["enable_quantized_all_gather"]
