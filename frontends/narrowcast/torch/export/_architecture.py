"""What transformers knows of a model: its class, and which parameter a stored tensor is."""

import copy
import functools
import re
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from narrowcast.torch._convert.selection import is_pretrained
from narrowcast.torch._wrappers import SHARDED, own_name, unwrapped
from narrowcast.torch.export._source import first_line
from narrowcast_core.checks import UnsupportedError

MAX_LAYERS = 4096
_OLDEST = 5, 27


class UnknownModelError(UnsupportedError):
    """transformers has no model for a config, and so would read no checkpoint that has it."""


def _transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise ImportError(
            f"transformers cannot be imported ({first_line(error)}; install narrowcast[export])"
        ) from error
    version = transformers.__version__
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST:
        raise ImportError(f"transformers {version} is too old (install narrowcast[export])")
    return transformers


def bare_model(model: Module) -> Module:
    """Without the wrappers at its top. It raises for those that change what its weights mean."""
    model = unwrapped(model)
    for name, module in model.named_modules():
        if hasattr(type(module), "adapter_layer_names") or hasattr(type(module), "get_base_model"):
            raise UnsupportedError(
                "this model has PEFT adapters, which a quantized checkpoint has no place for; "
                "merge them first, with merge_and_unload(), or load before adding them"
            )
        if SHARDED in module._modules:
            raise UnsupportedError(f"{name or 'the model'} is sharded by FSDP; gather it first")
    return model


def natural(name: str) -> list[str]:
    """A sort key that puts layer 2 before layer 10."""
    return [part.zfill(20) if part.isdecimal() else part for part in name.split(".")]


def build(content: dict[str, Any], **options: Any) -> Any:
    """The unquantized model that a config describes. No code of the model's own is ever run."""
    kind, content = content.get("model_type"), copy.deepcopy(content)
    if not isinstance(kind, str):
        raise UnknownModelError("the config names no model_type")
    library = _transformers()
    if kind not in library.CONFIG_MAPPING:
        raise UnknownModelError(f"transformers does not know the model_type {kind!r}")
    for part in content, content.get("text_config"):
        if isinstance(part, dict):
            part.pop("quantization_config", None)
            if isinstance(depth := part.get("num_hidden_layers"), int) and depth > MAX_LAYERS:
                raise ValueError(f"num_hidden_layers is {depth}; the limit is {MAX_LAYERS}")
    try:
        config_class = library.CONFIG_MAPPING[kind]
        config = config_class.from_dict(config_class._decode_special_floats(content))
        named = getattr(library, next(iter(config.architectures or ()), ""), None)
        if isinstance(named, type) and issubclass(named, library.PreTrainedModel):
            return named._from_config(config, **options)  # type: ignore[attr-defined]
        causal = type(config) in library.MODEL_FOR_CAUSAL_LM_MAPPING
        auto = library.AutoModelForCausalLM if causal else library.AutoModel
        return auto.from_config(config, trust_remote_code=False, **options)
    except Exception as error:
        raise UnsupportedError(
            f"transformers cannot build a {kind!r} from this config: {first_line(error)}"
        ) from error


def skeleton(content: dict[str, Any]) -> Any:
    with torch.device("meta"):
        return build(content, attn_implementation="eager")


class Target(NamedTuple):
    """A stored tensor's name in the model."""

    name: str
    converter: Any = None
    """transformers' `WeightConverter`, if the tensor is split, stacked or permuted on the way."""
    pattern: str | None = None


def _unsharded(module: Module) -> Any:
    """A shallow copy without `fully_shard`'s classes, for which transformers has no rules."""
    if not any(map(is_pretrained, module.modules())):
        return module
    kind = type(module)
    bare: Module = object.__new__(kind.__bases__[-1] if kind.__name__.startswith("FSDP") else kind)
    inside = {key: part and _unsharded(part) for key, part in module._modules.items()}
    vars(bare).update(vars(module), _modules=inside)
    return bare


class Renamer:
    """Checkpoints keep the names of the release that wrote them; transformers maps those."""

    def __init__(self, model: Module) -> None:
        own = (*model.named_parameters(remove_duplicate=False), *model.named_buffers())
        self._names = {own_name(name): True for name, _ in own}
        self._model = model
        self._rules: tuple[list[Any], list[Any]] | None = None
        if is_pretrained(model):
            _transformers()
            from transformers.conversion_mapping import get_model_conversion_mapping
            from transformers.core_model_loading import WeightConverter

            rules = get_model_conversion_mapping(_unsharded(model))
            self._prefix: Any = model.base_model_prefix
            self._rules = (
                [rule for rule in rules if not isinstance(rule, WeightConverter)],
                [rule for rule in rules if isinstance(rule, WeightConverter)],
            )

    def __call__(self, stored: str) -> Target:
        if self._rules is None:
            return Target(stored)
        from transformers.core_model_loading import rename_source_key

        name, pattern = rename_source_key(stored, *self._rules, self._prefix, self._names)
        if name not in self._names and stored in self._names:
            return Target(stored)
        converter = next((rule for rule in self._rules[1] if pattern in rule.source_patterns), None)
        return Target(name, converter, pattern)

    @functools.cached_property
    def _reversed(self) -> list[Any]:
        """Those that transformers saves a new model by."""
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import PrefixChange, WeightRenaming

        rules = get_model_conversion_mapping(_unsharded(self._model), add_legacy=False)
        return [
            rule.reverse_transform()
            for rule in reversed(rules)
            if isinstance(rule, WeightRenaming) and not isinstance(rule, PrefixChange)
        ]

    def backwards(self, name: str) -> str:
        """From a Hugging Face model's name towards its checkpoints'. Nothing is split or joined."""
        for rule in self._reversed:
            name = rule.rename_source_key(name)[0]
        return name
