"""Seeing through what training wraps around a model, to Hugging Face's own names."""

from torch import nn
from torch.nn import Module

from narrowcast_core.checks import UnsupportedError

_INNER = "_orig_mod", "_checkpoint_wrapped_module"
"""Where `torch.compile` and `checkpoint_wrapper` keep their module."""


def own_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _INNER)


def unwrapped(model: Module) -> Module:
    """Without the wrappers at its top. `own_name` takes care of those further down."""
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    for key in _INNER:
        if (inner := model._modules.get(key)) is not None:
            return unwrapped(inner)
    for name, module in model.named_modules():
        if hasattr(type(module), "adapter_layer_names") or hasattr(type(module), "get_base_model"):
            raise UnsupportedError(
                "this model has PEFT adapters, which a quantized checkpoint has no place for; "
                "merge them first, with merge_and_unload(), or load before adding them"
            )
        if "_fsdp_wrapped_module" in module._modules:
            raise UnsupportedError(f"{name or 'the model'} is sharded by FSDP; gather it first")
    return model
