"""Which of a model's linear layers to convert, and why the others are left."""

import difflib
import inspect
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

import torch
from torch import nn
from torch.nn import Module
from torch.nn.utils.parametrize import ParametrizationList, is_parametrized

from narrowcast.torch._convert import experts
from narrowcast.torch._convert.layers import (
    Converted,
    ConvertedConv1D,
    ConvertedLinear,
    has_own_forward,
    stock_class,
)
from narrowcast.torch.module._scaled import Scaled
from narrowcast.torch.tensor._tensor import is_known

Rule: TypeAlias = str | re.Pattern[str] | Callable[[str], Any] | Callable[[str, Module], Any]
Skip: TypeAlias = Rule | Iterable[Rule] | None
Names: TypeAlias = dict[Module, list[str]]
"""Each module's names; a shared one has several."""

_ROUTER = re.compile(
    r"(^|\.)(gate|shared_expert_gate|\w*router\w*)(\.(wg|layer|classifier|proj))?$"
)
_IN_EXPERTS = *experts.STACKS, "gate_proj", "up_proj"


def names_in(model: Module) -> Names:
    names = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        names[module].append(name)
    return dict(names)


def _loaded(module: str, name: str) -> tuple[type[Any], ...]:
    """A class, for `isinstance`. If its library is not imported, no model holds one."""
    found = getattr(sys.modules.get(module), name, None)
    return (found,) if found else ()


def _conv1d() -> tuple[type[Any], ...]:
    return _loaded("transformers.pytorch_utils", "Conv1D")


def is_pretrained(module: Module) -> bool:
    """Whether it is a Hugging Face model."""
    return isinstance(module, _loaded("transformers.modeling_utils", "PreTrainedModel"))


def is_native(module: Module) -> bool:
    return isinstance(module, Scaled) and not isinstance(module, Converted)


def is_linear(module: Module) -> bool:
    return isinstance(module, (nn.Linear, *_conv1d())) or is_native(module)


def is_layer(module: Module) -> bool:
    """Whether it is either converted or reported as left."""
    return is_linear(module) or experts.is_stacked(module)


def is_router(name: str) -> bool:
    return bool(_ROUTER.search(name))


def mixin_for(layer: Module) -> type[Converted]:
    if experts.is_stacked(layer):
        return experts.ConvertedExperts
    return ConvertedLinear if isinstance(layer, nn.Linear) else ConvertedConv1D


def _spellings(module: Module, own: list[str]) -> list[str]:
    """Stacked experts also answer to the names of their projections."""
    leaves = _IN_EXPERTS if experts.is_stacked(module) else ()
    return own + [f"{name}.{leaf}".lstrip(".") for name in own for leaf in leaves]


def glob_tests(pattern: str) -> list[Callable[[str], Any]]:
    """A glob is tried from the model's root and, if that finds nothing, from any dot."""
    return [
        lambda name: fnmatchcase(f"{name}.", f"{pattern}.*"),
        lambda name: fnmatchcase(f"{name}.", f"*.{pattern}.*"),
    ]


def _by_pattern(pattern: str | re.Pattern[str], names: Names) -> set[Module]:
    names = {module: _spellings(module, own) for module, own in names.items()}
    kind, among = "module", list(names)
    if isinstance(pattern, re.Pattern):
        tests: list[Callable[[str], Any]] = [pattern.search]
        kind, among = "linear layer", list(filter(is_layer, names))
    else:
        tests = glob_tests(pattern)
    for test in tests:
        if found := {module for module in among if any(map(test, names[module]))}:
            return found
    known = {part for own in names.values() for name in own for part in (name, *name.split("."))}
    near = difflib.get_close_matches(getattr(pattern, "pattern", str(pattern)), known, 1)
    hint = f"did you mean {near[0]!r}?" if near else "see model.named_modules() for the names."
    if isinstance(pattern, str):
        hint += " A string is a glob, such as '*_proj'; use re.compile for a regular expression"
    raise ValueError(f"skip={pattern!r} matches no {kind}; {hint}")


def _by_predicate(predicate: Callable[..., Any], names: Names) -> set[Module]:
    def takes(count: int) -> bool:
        try:
            inspect.signature(predicate).bind(*[None] * count)
        except TypeError:
            return False
        except ValueError:  # A builtin with no signature, such as a set's `__contains__`.
            return count == 1
        return True

    method = inspect.isbuiltin(predicate)  # Such as `re.Pattern.match`, with its optional `pos`.
    if not (count := next((count for count in (2, 1)[method:] if takes(count)), 0)):
        raise TypeError(f"a skip predicate takes (name) or (name, layer); got {predicate!r}")
    # Other libraries' filters take (module, name). One that compares names would match nothing.
    if count == 2 and {"name", "fqn"} & set(list(inspect.signature(predicate).parameters)[1:2]):
        raise TypeError(f"a skip predicate takes (name, layer), the name first; got {predicate!r}")

    def holds(layer: Module) -> bool:
        return any(predicate(*(name, layer)[:count]) for name in names[layer])

    found = set(filter(holds, filter(is_linear, names)))
    for layer in filter(experts.is_stacked, names):
        if not experts.obstacle(layer):
            with experts.with_features(layer):
                found.update(filter(holds, [layer]))
    return found


def _skipped(skip: Skip, names: Names) -> set[Module]:
    several = isinstance(skip, Iterable) and not isinstance(skip, str | bytes | Module)
    rules: Any = () if skip is None else skip if several else [skip]
    found: set[Module] = set()
    for rule in rules:
        if isinstance(rule, str | re.Pattern):
            found |= _by_pattern(rule, names)
        elif callable(rule) and not isinstance(rule, Module | type):
            found |= _by_predicate(rule, names)
        else:
            raise TypeError(
                "skip takes name patterns, such as 'layers.0.*', or a predicate of (name, layer); "
                f"got {rule!r}"
            )
    return found


def _heads(model: Any) -> Iterator[Module]:
    """Of a Hugging Face model: its output embedding, and the layers that sit on its base model."""
    if (embedding := model.get_output_embeddings()) is not None:
        yield embedding
    if (base := model.base_model) is not model:
        for child in model.children():
            if not any(part is base or is_pretrained(part) for part in child.modules()):
                yield child


def _spared_by(parent: Any) -> Iterator[tuple[Module, str]]:
    """The parts of `parent` whose linear layers are to be left, with the reason."""
    if isinstance(parent, nn.MultiheadAttention):
        yield parent.out_proj, "nn.MultiheadAttention reads its weight without calling it"
    elif isinstance(parent, ParametrizationList):
        yield parent, "part of a parametrization"
    elif is_pretrained(parent):
        for head in _heads(parent):
            yield head, "the model's output head"
    elif isinstance(parent, _loaded("peft.tuners.tuners_utils", "BaseTunerLayer")):
        for name, child in parent.named_children():
            if name in parent.adapter_layer_names:
                yield child, "an adapter, too narrow to gain"
    if "experts" in parent._modules or any(map(experts.is_stacked, parent.children())):
        for name, child in parent.named_children():
            if is_router(name):
                yield child, "a router"


def _obstacle(layer: Module) -> str | None:
    """Why converting this layer would change what it means."""
    if isinstance(layer, Scaled):
        return None
    stock, stacked = stock_class(layer), experts.is_stacked(layer)
    if stacked:
        if reason := experts.obstacle(layer):
            return reason
    elif stock.forward not in (nn.Linear.forward, *(known.forward for known in _conv1d())):
        return f"{stock.__name__} has its own forward"
    if has_own_forward(layer):
        return "its forward has been replaced"
    if stock.get_extra_state is not Module.get_extra_state:
        return f"{stock.__name__} has its own extra state"
    # Computing a parametrized weight may change the layer, as a spectral norm's does.
    indirect = stacked or is_parametrized(layer)
    weight: Any = next(layer.parameters(), None) if indirect else layer.weight
    if nn.parameter.is_lazy(weight):
        return "it is lazy; run the model once first"
    if not is_known(weight) or next(layer.parameters(), None) is None:
        return f"its weight is a {type(weight).__name__}; convert before sharding or quantizing"
    if weight.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return f"its weight is {weight.dtype}"
    return None if weight.numel() else "its weight is empty"


def choose(names: Names, skip: Skip) -> dict[Module, str | None]:
    """For each linear layer and each stack of experts, why it is left, or None to convert it."""
    spared = dict.fromkeys(_skipped(skip, names), "matched by skip")
    for parent in names:
        for part, reason in _spared_by(parent):
            spared = dict.fromkeys(part.modules(), reason) | spared
    return {layer: spared.get(layer) or _obstacle(layer) for layer in filter(is_layer, names)}
