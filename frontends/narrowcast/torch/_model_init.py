"""The context in which layers are built with quantized weights."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

import torch

from narrowcast.torch._autocast import get_default_recipe
from narrowcast.torch._host import default_device, device_capabilities
from narrowcast.torch.tensor._storage import Initial
from narrowcast.torch.tensor._tensor import QuantizedTensor
from narrowcast_backends import dispatch
from narrowcast_core.checks import check_flag
from narrowcast_core.layout import Layout
from narrowcast_core.plan import Recipe, Setting, check_recipe


class Storing(NamedTuple):
    """How weights are to be stored."""

    setting: Setting
    preserve: bool

    def layout(self, name: str, device: torch.device) -> Layout | None:
        """Of the weight `[out, in]` of the product with that name. Grad mode decides the copies.

        None if that product is in high precision.
        """
        found = device_capabilities(default_device() if device.type == "meta" else device)
        plan = found.admit(self.setting.for_layer(name))
        return Layout.of_weight(plan, torch.is_grad_enabled()) if plan.fprop else None

    def blank(
        self, layout: Layout, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> QuantizedTensor:
        weight = QuantizedTensor._blank(layout, shape, dtype, device)
        weight._initial = Initial() if self.preserve else None
        return weight


STORING: ContextVar[Storing | None] = ContextVar("narrowcast_storing", default=None)


@contextlib.contextmanager
def quantized_model_init(
    enabled: bool = True,
    recipe: Recipe | None = None,
    preserve_high_precision_init_val: bool = False,
    *,
    emulate: bool = False,
) -> Iterator[None]:
    """The narrowcast layers that are built inside it hold their matrices only as codes.

    Under `torch.no_grad()` a weight gets only its forward copy. Train such weights with
    `optimizers.FusedAdam(master_weights=True)`.

    Args:
        enabled: False builds high-precision weights.
        recipe: by default, `get_default_recipe()`.
        preserve_high_precision_init_val: keeps each weight's first values on the CPU, for a master
            weight to start from: see `QuantizedTensor.get_high_precision_init_val`.
        emulate: allows a recipe that is not native on this GPU, which otherwise raises.
    """
    if isinstance(enabled, Recipe):
        raise TypeError(f"a recipe is not the first argument; write recipe={enabled!r}")
    check_flag("preserve_high_precision_init_val", preserve_high_precision_init_val)
    check_flag("emulate", emulate)
    recipe = None if recipe is None else check_recipe(recipe)
    storing = None
    if enabled:
        setting = Setting.of(recipe or get_default_recipe(), emulate)
        dispatch.current().admit_if_forced(setting)
        storing = Storing(setting, preserve_high_precision_init_val)
    token = STORING.set(storing)
    try:
        yield
    finally:
        STORING.reset(token)


fp8_model_init = quantized_model_init
