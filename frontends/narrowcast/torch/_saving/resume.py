"""The optimizer's and the generators' parts of a checkpoint."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from narrowcast_core.stored_format import CheckpointError

_ELEMENTWISE = "exp_avg", "exp_avg_sq", "momentum_buffer", "master_param"
"""In PyTorch's optimizers and ours, these have their parameter's shape."""


def _accelerators(model: Module) -> list[torch.device]:
    """Only the model's own, since asking another for its state would start it up."""
    devices = dict.fromkeys(parameter.device for parameter in model.parameters())
    return [device for device in devices if device.type not in ("cpu", "meta")]


def generator_states(model: Module) -> dict[str, list[Tensor]]:
    """By type of device, in the order that the model uses them."""
    states = {"cpu": [torch.get_rng_state()]}
    for device in _accelerators(model):
        state = torch.get_device_module(device).get_rng_state(device)
        states.setdefault(device.type, []).append(state)
    return states


def fitted_generators(model: Module, saved: Any) -> dict[torch.device, Tensor]:
    """A device for which nothing was saved keeps its state."""
    left = {kind: list(states) for kind, states in (saved or {}).items()}
    devices = torch.device("cpu"), *_accelerators(model)
    found = {device: left[device.type].pop(0) for device in devices if left.get(device.type)}
    for device, state in found.items():
        try:
            torch.Generator(device).set_state(state)
        except (RuntimeError, TypeError) as error:
            raise CheckpointError(
                f"the saved state of the generator for {device} does not fit ({error}); "
                "pass generators=False to load the rest"
            ) from None
    return found


def set_generators(states: dict[torch.device, Tensor]) -> None:
    for device, state in states.items():
        if device.type == "cpu":
            torch.set_rng_state(state)
        else:
            torch.get_device_module(device).set_rng_state(state, device)


def _check_groups(optimizer: Optimizer, saved: Any) -> None:
    groups = list(zip(optimizer.param_groups, saved["param_groups"], strict=False))
    own, given = (
        [len(g["params"]) for g in x] for x in (optimizer.param_groups, saved["param_groups"])
    )
    if own != given:
        raise ValueError(f"its groups have {given} parameters, not {own}")
    known = type(optimizer).__module__.startswith(("torch.optim.", "narrowcast."))
    for mine, theirs in groups:
        if lacking := [key for key in ("betas", "momentum", "eps") if key in mine.keys() - theirs]:
            raise ValueError(f"it has no {lacking[0]!r}, so it is another kind of optimizer's")
        for parameter, index in zip(mine["params"], theirs["params"], strict=True):
            for name, value in saved["state"].get(index, {}).items():
                checked = known and name in _ELEMENTWISE and isinstance(value, Tensor)
                if checked and value.shape != parameter.shape:
                    raise ValueError(
                        f"{name} of parameter {index} has shape {tuple(value.shape)}, "
                        f"not {tuple(parameter.shape)}"
                    )


def check_optimizer(optimizer: Optimizer, saved: Any, source: str) -> None:
    """By a trial: loading replaces its state and groups, so the old ones can be put back.

    The real load comes after the model's, since master weights are read against the weights.
    """
    if saved is None:
        raise CheckpointError(f"{source} holds no optimizer state; load it without an optimizer")
    optimizer = getattr(optimizer, "optimizer", optimizer)  # Accelerate's is a wrapper.
    before = dict(vars(optimizer))
    try:
        _check_groups(optimizer, saved)
        optimizer.load_state_dict(saved)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        why = error if isinstance(error, ValueError) else repr(error)
        raise CheckpointError(
            f"the optimizer state in {source} does not fit this {type(optimizer).__name__}: {why}"
        ) from error
    finally:
        vars(optimizer).update(before)
