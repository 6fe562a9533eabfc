"""Training across devices, on `torch.distributed`."""

from narrowcast.torch._random import CudaRNGStatesTracker
from narrowcast.torch._recompute import checkpoint
from narrowcast.torch.distributed._fsdp import enable_quantized_all_gather
from narrowcast.torch.distributed._tensor_parallel import (
    allreduce,
    gather_along_first_dim,
    get_distributed_rank,
    get_distributed_world_size,
    reduce_scatter_along_first_dim,
    sum_sequence_parallel_grads,
)
from narrowcast.torch.module._parallel import set_tensor_model_parallel_attributes

__all__ = [
    "CudaRNGStatesTracker",
    "allreduce",
    "checkpoint",
    "enable_quantized_all_gather",
    "gather_along_first_dim",
    "get_distributed_rank",
    "get_distributed_world_size",
    "reduce_scatter_along_first_dim",
    "set_tensor_model_parallel_attributes",
    "sum_sequence_parallel_grads",
]
