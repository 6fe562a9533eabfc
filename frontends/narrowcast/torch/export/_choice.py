"""Which of a model's weights inference engines take quantized."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.nn import Module

from narrowcast.torch._convert import layers, selection
from narrowcast.torch._convert.selection import is_pretrained, is_router
from narrowcast.torch._wrappers import own_name
from narrowcast.torch.export._architecture import Renamer, natural
from narrowcast.torch.export._experts import Unstacking
from narrowcast.torch.export._formats import Format

_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("w1", "w3"),
    ("wq", "wk", "wv"),
    ("query", "key", "value"),
    ("q", "k", "v"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
"""The layers that vLLM runs as one, each in its order."""

_PROJECTION = re.compile(
    r"(^|\.)((q|k|v|o|qkv|gate|up|down|gate_up|q_a|q_b|kv_b)_proj|kv_a_proj_with_mqa|w[123qkv])$"
)
_OTHER_MODALITY = re.compile(r"vision|visual|audio|image|projector")
EXPERT = re.compile(r"\.experts\.\d+\.")
_STACKED_EXPERTS = re.compile(r"(.*\.experts)\.(?!\d)")
_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|embed_positions|\w*embeddings?|wte|wpe)$")
_LIKE_EMBEDDING = re.compile(r"emb|(^|\.)shared$")
_HEAD = re.compile(r"(^|\.)(\w*head|output|score|classifier)$")
UNKNOWN = "not known to be a linear layer"
STACKED = "its experts are stacked in one tensor, and have no known names one by one"
MISSING = "the checkpoint has no weight of this name"
CONV1D = "it is a Conv1D, which the FP8 readers do not replace"


def stacked_experts(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, str]:
    found = (_STACKED_EXPERTS.match(name) for name, shape in shapes.items() if len(shape) > 1)
    return {match[1]: STACKED for match in found if match}


def fused_with(name: str, among: Mapping[str, Any]) -> list[str]:
    """The parts of the layer that an engine makes of this one, itself included."""
    parent, dot, leaf = name.rpartition(".")
    parts = next((parts for parts in _FUSED if leaf in parts), (leaf,))
    return [sibling for part in parts if (sibling := parent + dot + part) in among]


def _text_modules(model: Any) -> set[Module] | None:
    """Of a multimodal model, the language model's. Engines often cannot quantize the rest."""
    text = model.config.get_text_config() if "text_config" in model.config.sub_configs else None
    towers = [part for part in model.modules() if is_pretrained(part) and part.config is text]
    return {module for tower in towers for module in tower.modules()} or None


def _linear_layers(model: Any) -> dict[str, str | None]:
    """By name: why readers would not take the layer quantized, or None."""
    names = selection.names_in(model)
    text = _text_modules(model) if is_pretrained(model) else None
    lists = "_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"
    pinned = {key for each in lists for key in getattr(model, each, None) or ()}
    pairs = getattr(model, "all_tied_weights_keys", {}).items()
    tied = {name.removesuffix(".weight") for pair in pairs for name in pair}

    def why(layer: Module, name: str) -> str | None:
        stock = layers.stock_class(layer)
        if stock is not nn.Linear:
            return CONV1D if stock.__name__ == "Conv1D" else f"it is a {stock.__name__}"
        if name in tied or len(names[layer]) > 1:
            return "its weight is tied"
        if is_router(name):
            return "a router"
        if text is not None and layer not in text:
            return "not part of the language model"
        if any(re.match(rf"(?:{key})(\.|$)", name) or name.endswith(key) for key in pinned):
            return "the model keeps it in float32"
        return None

    return {
        own_name(name): reason or why(layer, own_name(name))
        for layer, reason in selection.choose(names, ()).items()
        if selection.is_linear(layer)
        for name in names[layer]
    }


def _by_name(name: str) -> str | None:
    """For a weight that transformers has no layer for."""
    if is_router(name):
        return "a router"
    if _OTHER_MODALITY.search(name):
        return "not part of the language model"
    if _HEAD.search(name):
        return "the model's output head"
    if _PROJECTION.search(name):
        return None
    return "it may be an embedding" if _LIKE_EMBEDDING.search(name) else UNKNOWN


def _matching(pattern: str, names: Sequence[str]) -> list[str]:
    if not isinstance(pattern, str):
        raise TypeError(f"skip takes globs, such as 'layers.0.*'; got {pattern!r}")
    for test in selection.glob_tests(pattern):
        if found := list(filter(test, names)):
            return found
    raise ValueError(
        f"skip={pattern!r} matches no linear layer; their names are like {names[-1]!r}"
    )


@dataclass
class Choice:
    """By the modules' names in the checkpoint."""

    quantized: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """With their shapes."""
    left: dict[str, str] = field(default_factory=dict)
    """The layers that a config must list, with the reason."""
    absent: list[str] = field(default_factory=list)
    """Linear layers of the model that the checkpoint has no weight for."""
    renamed: dict[str, str] = field(default_factory=dict)
    """The model's own names for its layers."""

    def reasons(self) -> dict[str, str]:
        return {name: self.left[name] for name in sorted(self.left, key=natural)}

    def listed(self) -> list[str]:
        """Under both names: vLLM looks for the stored one, compressed-tensors for the model's."""
        own = (self.renamed.get(name, name) for name in self.left)
        return sorted({*self.left, *own}, key=natural)

    def leave(self, name: str, reason: str) -> None:
        self.quantized.pop(name, None)
        self.left.setdefault(name, reason)

    def as_stored(self, names: Unstacking) -> "Choice":
        """From one that is by the model's own names."""
        own = {names.layer(name): name for name in self.left}
        return Choice(
            {names.layer(name): shape for name, shape in self.quantized.items()},
            {stored: self.left[name] for stored, name in own.items()},
            renamed=own | names.modules(),
        )


def _classify(shapes: Mapping[str, tuple[int, ...]], model: Module | None) -> Choice:
    choice = Choice(left=stacked_experts(shapes))
    linear = {} if model is None else _linear_layers(model)
    modules = {} if model is None else dict(model.named_modules(remove_duplicate=False))
    rename, strays = Renamer(Module() if model is None else model), False
    for key, shape in shapes.items():
        if len(shape) > 2 and not _STACKED_EXPERTS.match(key):  # Older names, such as Granite's.
            if renamed := stacked_experts({rename(key).name: shape}):
                choice.left |= renamed | {key.rpartition(".")[0]: STACKED}
            elif re.search("moe|expert", key):
                choice.left[key.rpartition(".")[0]] = STACKED
        if not key.endswith(".weight") or len(shape) != 2 or _STACKED_EXPERTS.match(key):
            continue
        name, target = key.removesuffix(".weight"), rename(key)
        own = target.name.removesuffix(".weight")
        if target.converter is not None and not EXPERT.search(name):
            reason: str | None = "transformers rearranges it on loading"
        elif own in linear:
            reason = linear[own]
            choice.renamed[name] = own
        elif not is_router(name) and (own in modules or _EMBEDDING.search(name)):
            continue
        else:
            reason = _by_name(name)
            if EXPERT.search(name) and target.converter is not None:
                choice.renamed[name.rsplit(".", 2)[0]] = target.name.rpartition(".")[0]
            elif own in modules:
                choice.renamed[name] = own
        if reason:
            choice.left[name] = reason
            strays |= reason == UNKNOWN
        else:
            choice.quantized[name] = shape
    rearranged = any("rearranges" in reason for reason in choice.left.values())
    seen = set(choice.renamed.values())
    for name, reason in linear.items():
        if name in seen:
            continue
        # A tied head is not stored, and other layers may be made of weights that were left.
        if reason or rearranged or strays:
            choice.left.setdefault(name, reason or MISSING)
        if not (reason or rearranged):
            choice.absent.append(name)
    if model is None:
        choice.left.setdefault("lm_head", "the model's output head")
    return choice


def choose(
    shapes: Mapping[str, tuple[int, ...]],
    model: Module | None,
    form: Format,
    skip: Sequence[str],
    held: Collection[str],
    guess: bool,
) -> Choice:
    """`shapes` are those of the stored tensors. Without a model, their names decide.

    If no name is known, `guess` takes the matrices for linear layers' weights. If any weights are
    `held` as codes already, no others are quantized, but for experts that could not have been.
    """
    choice = _classify(shapes, model)
    if guess and not choice.quantized:
        for name in [name for name, reason in choice.left.items() if reason == UNKNOWN]:
            del choice.left[name]
            choice.quantized[name] = shapes[f"{name}.weight"]
    stacked = not any(map(EXPERT.search, held))
    for name in list(choice.quantized) if held else ():
        if f"{name}.weight" not in held and not (stacked and EXPERT.search(name)):
            choice.leave(name, "training kept it in high precision")
    names = [*choice.left, *choice.quantized]
    for pattern in skip if names else ():
        for name in _matching(pattern, names):
            choice.leave(name, "matched by skip")
    return _settled(choice, form)


def choose_live(
    shapes: Mapping[str, tuple[int, ...]], model: Module, form: Format, experts: Iterable[str]
) -> Choice:
    """The same for a model in memory, by its own names. `experts` are the layers in its stacks."""
    choice = Choice(left=stacked_experts(shapes))
    for name, reason in (_linear_layers(model) | {key: _by_name(key) for key in experts}).items():
        if reason is None and (shape := shapes.get(f"{name}.weight".removeprefix("."))):
            choice.quantized[name] = shape
        else:
            choice.left[name] = reason or "its weight is tied"
    for name in shapes:
        if name.endswith(".weight") and is_router(module := name.removesuffix(".weight")):
            choice.leave(module, "a router")
    return _settled(choice, form)


def _settled(choice: Choice, form: Format) -> Choice:
    for name, shape in list(choice.quantized.items()):
        if reason := "its weight is empty" if 0 in shape else form.obstacle(shape[1]):
            choice.leave(name, reason)
    # Engines hold a fused layer in one format, and all of a layer's experts too.
    spoiled = _with_experts_left(choice)
    stored = {name: reason for name, reason in choice.left.items() if reason != MISSING}
    for name in list(choice.quantized):
        if EXPERT.search(name) and EXPERT.split(name)[0] in spoiled:
            choice.leave(name, "another of its layer's experts is left")
        elif others := fused_with(name, stored):
            choice.leave(
                name, f"engines fuse it with {others[0].rpartition('.')[2]}, which is left"
            )
    return listing_experts(choice)


def _with_experts_left(choice: Choice) -> set[str]:
    return {EXPERT.split(name)[0] for name in choice.left if EXPERT.search(name)}


def listing_experts(choice: Choice) -> Choice:
    """Readers ask about a layer's experts as a whole, too."""
    for parent in sorted(_with_experts_left(choice)):
        choice.leave(f"{parent}.experts", "its experts are left")
    return choice
