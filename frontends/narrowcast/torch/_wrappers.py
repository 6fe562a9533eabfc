"""Sees through what training wraps around a model, to the model's own modules and names."""

from collections.abc import Collection

from torch.nn import DataParallel, Module
from torch.nn.parallel import DistributedDataParallel

from narrowcast.torch._checks import check_model

COMPILED, CHECKPOINTED, SHARDED = "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"
"""Where `torch.compile`, `checkpoint_wrapper` and the first FSDP keep their module."""


def own_name(name: str) -> str:
    """A module's or a tensor's path, without those three."""
    wrappers = COMPILED, CHECKPOINTED, SHARDED
    return ".".join(part for part in name.split(".") if part not in wrappers)


def unwrapped(model: Module, keys: Collection[str] = ()) -> Module:
    """Without the wrappers at its top, down to the first that a state dict's `keys` name.

    FSDP's stays, since the module inside it has no whole parameters.
    """
    check_model(model)
    parallel = isinstance(model, DataParallel | DistributedDataParallel)
    for name in ("module",) if parallel else (COMPILED, CHECKPOINTED):
        inner = model._modules.get(name)
        if inner is not None and not any(key.startswith(f"{name}.") for key in keys):
            return unwrapped(inner, keys)
    return model
