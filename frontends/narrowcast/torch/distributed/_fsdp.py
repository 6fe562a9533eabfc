"""The one call that has FSDP2 gather high-precision weights as codes."""

from typing import TypeVar

from torch.nn import Module

from narrowcast.torch._checks import check_model
from narrowcast_core.checks import check_flag
from narrowcast_core.plan import Recipe, check_recipe

_M = TypeVar("_M", bound=Module)


def enable_quantized_all_gather(
    model: _M, recipe: Recipe | None = None, *, emulate: bool = False
) -> _M:
    """Has FSDP2 gather the matrices of a model's quantized layers as codes, and returns the model.

    Call it on every rank, after `fully_shard` and before the first forward pass. The parameters
    stay as they are, and so do the results.

    Args:
        recipe: the one that the model will run under. By default, that of `convert`, or else
            `get_default_recipe()`.
        emulate: allows a recipe that is not native on this GPU, which otherwise raises.
    """
    check_model(model)
    check_flag("emulate", emulate)
    from narrowcast.torch.distributed import _opt_in  # It imports FSDP, which is slow.

    _opt_in.enable(model, None if recipe is None else check_recipe(recipe), emulate)
    return model
