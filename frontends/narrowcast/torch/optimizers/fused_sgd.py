"""Stochastic gradient descent."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from narrowcast.torch.optimizers._base import FusedOptimizer, check_number
from narrowcast.torch.optimizers._plan import Form
from narrowcast.torch.optimizers._state import Precision
from narrowcast_core.checks import check_defaults
from narrowcast_core.numerics.adam import Settings

_MOMENTUM = "momentum_buffer"


class FusedSGD(FusedOptimizer):
    """`torch.optim.SGD`, in a launch for all the parameters that are alike. Momentum is float32.

    A quantized weight always has a master weight, and is quantized from it at each step.

    Args:
        lr: required, unless every group has its own.
        wd_after_momentum: the weight decay bypasses the momentum, as in AdamW.
        master_weights: keeps a float32 copy of bfloat16 and float16 weights too.
    """

    _OPTIONS = ("wd_after_momentum",)

    def __init__(
        self,
        params: Any,
        lr: float | Tensor | None = None,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool | None = None,
        master_weights: bool = False,
    ) -> None:
        check_defaults("FusedSGD", materialize_master_grads=(materialize_master_grads, True))
        self.wd_after_momentum = bool(wd_after_momentum)
        defaults = {"lr": lr, "momentum": momentum, "dampening": dampening}
        defaults |= {"weight_decay": weight_decay, "nesterov": nesterov}
        precision = Precision({_MOMENTUM: torch.float32}, bool(master_weights))
        super().__init__(params, defaults, precision, set_grad_none)

    def _check_group(self, group: Mapping[str, Any]) -> None:
        for name in "lr", "momentum", "dampening", "weight_decay":
            check_number(name, group[name])
        if group["nesterov"] and (not group["momentum"] or group["dampening"]):
            raise ValueError(
                "nesterov=True needs a momentum and no dampening; "
                f"got momentum={group['momentum']}, dampening={group['dampening']}"
            )

    def _check_saved(self, group: Mapping[str, Any]) -> None:
        if "dampening" not in group:
            raise ValueError("the state dict is not SGD's: its groups have no dampening")

    def _describe(self, group: Mapping[str, Any]) -> tuple[Form, Settings]:
        decay, late = float(group["weight_decay"]), self.wd_after_momentum
        settings = Settings(
            lr=group["lr"],
            penalty=0.0 if late else decay,
            decay=decay if late else 0.0,
            beta1=group["momentum"],
            gain1=1 - group["dampening"],
        )
        moments = (_MOMENTUM,) if group["momentum"] else ()
        return Form("nesterov" if group["nesterov"] else "sgd", moments, not late), settings
