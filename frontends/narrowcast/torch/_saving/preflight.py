"""Checks a whole state dict before any of it is loaded.

`load_state_dict` writes module by module, shows each only its own keys, and raises at the end. So
the first of our modules that it reaches finds the call on the stack, and checks everything.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from narrowcast.torch._callers import running
from narrowcast.torch._saving import scales, weights
from narrowcast.torch._wrappers import CHECKPOINTED, own_name
from narrowcast_core.stored_format import CheckpointError

_FAITHFUL = (
    Module.__module__,
    "narrowcast.torch.module.",
    "narrowcast.torch.moe",
    "narrowcast.torch.ops.",
)
_SHOWN = 20


def _listed(keys: list[str]) -> str:
    more = f" and {len(keys) - _SHOWN} more" * (len(keys) > _SHOWN)
    return ", ".join(f'"{key}"' for key in keys[:_SHOWN]) + more


def _misfit(key: str, own: Any, given: Any) -> str | None:
    if not isinstance(own, Tensor) or is_lazy(own) or scales.is_key(key):
        return None
    if not hasattr(given, "shape"):
        return f"{key} must be a tensor; got {type(given).__name__}."
    if given.shape == own.shape or (given.shape, own.shape) == ((1,), ()):
        return None
    return (
        f"size mismatch for {key}: copying a param with shape {given.shape} from checkpoint, "
        f"the shape in current model is {own.shape}."
    )


def compare(owner: Module, own: Mapping[str, Any], given: Mapping[str, Any], strict: bool) -> None:
    """Keys and shapes. The error is worded as PyTorch's, which scripts search."""
    faults = [_misfit(key, own[key], given[key]) for key in own if key in given]
    for kind, some, others in ("Unexpected", given, own), ("Missing", own, given):
        if strict and (keys := [key for key in some if key not in others]):
            faults.insert(0, f"{kind} key(s) in state_dict: {_listed(keys)}.")
    if any(faults):
        heading = f"Error(s) in loading state_dict for {type(owner).__name__}:"
        raise CheckpointError("\n\t".join([heading, *[*filter(None, faults)][:_SHOWN]]))


def own_tensors(module: Module, prefix: str) -> dict[str, Tensor]:
    held, unsaved = {**module._parameters, **module._buffers}, module._non_persistent_buffers_set
    return {prefix + name: x for name, x in held.items() if x is not None and name not in unsaved}


def may_rewrite(module: Module) -> bool:
    """Whether its entries pass through code that is not PyTorch's own or ours."""
    homes = [
        kind.__module__ for kind in type(module).__mro__ if "_load_from_state_dict" in vars(kind)
    ]
    return (
        any(not home.startswith(_FAITHFUL) for home in homes)
        or any(
            hook is not check_running_load for hook in module._load_state_dict_pre_hooks.values()
        )
        or "_load_from_state_dict" in vars(module)
    )


def _reached(module: Module, prefix: str, hidden: list[str]) -> Iterator[tuple[str, Module]]:
    """The modules whose entries will arrive as they are. The others' prefixes go in `hidden`."""
    yield prefix, module
    for name, child in module._modules.items():
        if child is None or may_rewrite(child):
            hidden.append(f"{prefix}{name}.")
        else:
            yield from _reached(child, f"{prefix}{name}.", hidden)


def check(root: Module, state_dict: Mapping[str, Any], strict: bool) -> None:
    """Raises what loading would, as far as that can be foreseen."""
    given, own, hidden = dict(state_dict), {}, list[str]()
    for prefix, module in _reached(root, "", hidden):
        if module is root and may_rewrite(root):  # It loads its own entries in its own way.
            given = {k: v for k, v in given.items() if k.partition(".")[0] in root._modules}
            continue
        own.update(own_tensors(module, prefix))
        if read := getattr(type(module), "_read_entries", None):
            read(module, given, prefix)
    skipped = tuple(hidden)
    given = {k: v for k, v in given.items() if not k.startswith(skipped) and not scales.is_key(k)}
    forgiving = any(module._load_state_dict_post_hooks for module in root.modules())
    compare(root, own, given, strict and not forgiving)


def _running_load() -> dict[str, Any] | None:
    return running(Module.__module__, "load_state_dict")


def fetch_strays(state_dict: dict[str, Any], key: str) -> None:
    """`set_state_dict` adds the names of wrappers to a weight's key, but not to those beside it."""
    own = own_name(key)
    bare = {own, own.removeprefix("module.")} - {key}
    if not bare or key not in state_dict or not (call := _running_load()):
        return
    for start, end in itertools.product(bare, (*weights.SUFFIXES[1:], weights.HEADER)):
        if start + end in call["state_dict"] and key + end not in state_dict:
            state_dict.pop(start + end, None)
            state_dict[key + end] = call["state_dict"][start + end]
            unexpected = call["unexpected_keys"]
            unexpected[:] = [
                x for x in unexpected if x.replace(f"{CHECKPOINTED}.", "") != start + end
            ]


def check_running_load(state_dict: Any, prefix: str, *rest: Any) -> None:
    """Once for each call of `load_state_dict`. It also serves as a pre-hook."""
    if (call := _running_load()) is None:
        return
    root, whole = call["self"], call["state_dict"]  # That is the call's own copy.
    if not hasattr(whole, "_narrowcast_checked") and (prefix or not may_rewrite(root)):
        whole._narrowcast_checked = True
        check(root, whole, call["strict"])
