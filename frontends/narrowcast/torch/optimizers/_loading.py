"""Writing a state dict, and reading ours or another optimizer's into new tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from narrowcast.torch._callers import DCP, running
from narrowcast.torch._host import HOST
from narrowcast.torch.optimizers import _sharded, _state
from narrowcast.torch.optimizers._settings import own_count
from narrowcast.torch.optimizers._state import COUNT, MASTER, SCALE, Precision, State
from narrowcast.torch.tensor._tensor import QuantizedTensor, local
from narrowcast_core.numerics import narrow

DTYPES = "state_dtypes"


def tidy_group(group: dict[str, Any], states: dict[Any, State], params: Sequence[Tensor]) -> None:
    for index, param in zip(group["params"], params, strict=True):
        if index in states:
            own = MASTER if _state.is_own_master(param) else None
            states[index] = {k: _saved(param, k, x) for k, x in states[index].items() if k != own}
    if running(DCP):
        _add_checks(group, states)


def _saved(param: Tensor, name: str, x: Tensor) -> Tensor:
    if name.endswith(SCALE) and _sharded.is_sharded(param):
        return _sharded.like(param, _sharded.spread(x, local(param).shape))
    return _sharded.like(param, local(x).contiguous()) if _sharded.is_sharded(x) else x.contiguous()


def _add_checks(group: dict[str, Any], states: Mapping[Any, State]) -> None:
    """A distributed checkpoint loads only the keys that the loader has, in the loader's dtypes.

    So each parameter gets its count, and the group says how its state was stored.
    """
    own = [states[index] for index in group["params"] if states.get(index)]
    group[DTYPES] = " ".join(sorted({kind for state in own for kind in _kinds(state)}))
    for state in own:
        if COUNT in group and state.keys() - {MASTER}:
            state[COUNT] = own_count(state.get(COUNT, group[COUNT]))


def _kinds(state: State) -> set[str]:
    arrays = (name for name in state if name != COUNT and not name.endswith(SCALE))
    return {f"{name}:{HOST.dtype_name(state[name].dtype)}" for name in arrays}


def _check_dtypes(entry: State, stored: str | None) -> None:
    if not stored:
        return
    saved = stored.split()
    for kind in _kinds(entry).difference(saved):
        name = kind.partition(":")[0]
        kinds = [kind, *(other for other in saved if other.startswith(f"{name}:"))]
        if not all(each.endswith((":float32", ":bfloat16")) for each in kinds):
            raise ValueError(
                f"it was saved as {' or '.join(kinds[1:])}, and its numbers were cast to {kind}; "
                "load a distributed checkpoint into an optimizer with the dtypes that saved it"
            )


def _parts(entry: State, param: Tensor) -> State:
    """This rank's parts. A sharded parameter's scales are saved with one for each value."""
    found = {
        name: _sharded.part_for(param, x) if isinstance(x, Tensor) else x
        for name, x in entry.items()
    }
    for name in [name.removesuffix(SCALE) for name in entry if name.endswith(SCALE)]:
        x, scale = entry.get(name), entry[name + SCALE]
        if not isinstance(x, Tensor) or not isinstance(scale, Tensor) or x.shape != param.shape:
            continue
        if scale.shape != x.shape:
            if not _sharded.is_sharded(param) or HOST.spec(scale) != narrow.scale_spec(
                HOST.spec(x)
            ):
                continue
            found[name + SCALE] = _sharded.part_for(
                param, _sharded.spread(found[name + SCALE], x.shape)
            )
        x, each = found[name], found[name + SCALE]
        found[name + SCALE] = scale = each.flatten()[:: narrow.BLOCK].contiguous()
        if not torch.equal(_sharded.spread(scale, x.shape), each):  # Its blocks have moved.
            found[name] = narrow.widen(HOST, x, None) * (each.int() << 23).view(torch.float32)
            del found[name + SCALE]
    return found


def pair_groups(saved: Any, groups: Sequence[dict[str, Any]]) -> list[tuple[Any, Any]]:
    """Each saved group with the optimizer's, once they are known to match."""
    if not isinstance(saved, Mapping) or not {"state", "param_groups"} <= saved.keys():
        raise ValueError("expected an optimizer's state dict, with 'state' and 'param_groups'")
    theirs, ours = ([len(g["params"]) for g in each] for each in (saved["param_groups"], groups))
    if theirs != ours:
        raise ValueError(
            f"the state dict has groups of {theirs} parameters, and this optimizer {ours}; "
            "build it with the same groups"
        )
    known = {index for group in saved["param_groups"] for index in group["params"]}
    if strangers := saved["state"].keys() - known:
        raise ValueError(f"the state dict has state for {strangers}, which no group lists")
    return list(zip(saved["param_groups"], groups, strict=True))


def read_group(
    saved: Mapping[str, Any], states: Mapping[Any, Any], params: Sequence[Tensor], how: Precision
) -> tuple[int, dict[Tensor, State]]:
    """The group's count, and its parameters' states. `torch.optim` counts for each, if at all."""
    loaded: dict[Tensor, State] = {}
    counts = {}
    for index, param in zip(saved["params"], params, strict=True):
        entry = {name: x for name, x in states.get(index, {}).items() if x is not None}
        if COUNT in entry:
            counts[param] = int(entry.pop(COUNT))
        if entry:
            try:
                _check_dtypes(entry, saved.get(DTYPES))
                loaded[param] = {}
                parts = _read(_parts(entry, param), local(param), how)
                _state.local_state(param, loaded[param]).update(parts)
            except ValueError as error:
                raise ValueError(f"cannot load the state of parameter {index}: {error}") from None
    count = int(saved.get(COUNT, max(counts.values(), default=int(bool(loaded)))))
    for param, own in counts.items():
        if param in loaded and own != count:
            loaded[param][COUNT] = own_count(own)
    return count, loaded


def _read(entry: State, param: Tensor, how: Precision) -> State:
    names = *how.moments, MASTER
    known = {*names, *(name + SCALE for name in names)}
    missing = how.moments.keys() - entry.keys() if len(how.moments) > 1 else ()
    if missing or entry.keys() - known:
        raise ValueError(
            f"it holds {', '.join(entry)}, where this optimizer keeps {', '.join(how.moments)}; "
            "use the kind of optimizer that saved it"
        )
    state: State = {}
    for name, dtype in {**how.moments, MASTER: how.of_master(param)}.items():
        if name in entry:
            _check(entry, name, param)
            given = {
                key: entry[key].to(param.device) for key in (name, name + SCALE) if key in entry
            }
            state.update(_convert(given, name, dtype, param) if dtype else {})
    return state


def _check(entry: State, name: str, param: Tensor) -> None:
    x, scale = entry[name], entry.get(name + SCALE)
    if not isinstance(x, Tensor) or x.shape != param.shape:
        found = f"has shape {tuple(x.shape)}" if isinstance(x, Tensor) else f"is {x!r:.40}"
        raise ValueError(f"{name} {found}, and the parameter has shape {tuple(param.shape)}")
    if scale is None:
        if not x.is_floating_point() and (name, x.dtype) != (MASTER, torch.int16):
            raise ValueError(f"{name} is {x.dtype}, with no {name + SCALE} to give it a meaning")
    elif not isinstance(scale, Tensor) or HOST.spec(scale) != narrow.scale_spec(HOST.spec(x)):
        raise ValueError(f"{name + SCALE} is not the scales of {name}, which is {HOST.spec(x)}")


def _convert(given: State, name: str, dtype: torch.dtype, param: Tensor) -> State:
    x = given[name]
    if x.dtype is dtype and (len(given) == 2) == bool(narrow.scale_spec(HOST.spec(x))):
        return {
            k: v.detach().clone(memory_format=torch.contiguous_format) for k, v in given.items()
        }
    if x.dtype is torch.int16:
        if param.dtype is not torch.bfloat16 or isinstance(param, QuantizedTensor):
            return {}  # The remainder of a weight that is gone. A step starts a new master.
        return _state.encode(name, narrow.join(HOST, param.detach(), x), dtype)
    values = _state.read(given, name)
    if dtype is not torch.int16:
        return _state.encode(name, values, dtype)
    # The saved weight was rounded to even, which at a tie may be down.
    weight, remainder = narrow.split(HOST, values.contiguous())
    return {name: torch.where(weight == values.bfloat16(), remainder, 0x7FFF)}
