"""Stacked experts as engines read them: a layer for each projection of each expert."""

from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from narrowcast.torch._convert import experts
from narrowcast.torch._convert.selection import is_pretrained
from narrowcast.torch._wrappers import own_name
from narrowcast.torch.export._architecture import Renamer
from narrowcast.torch.export._source import Entry, Source

_SPELLINGS = {
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")),
    "up_proj": (("up_proj",),),
    "down_proj": (("down_proj",), ("w2",)),
}
"""By stack: what checkpoints call the layers whose rows make one expert's matrix."""


class Part(NamedTuple):
    """Some rows of one expert's matrix."""

    stack: Tensor
    expert: int
    top: int
    shape: tuple[int, int]

    def of(self, values: Tensor) -> Tensor:
        return values[self.expert, self.top : self.top + self.shape[0]]


class Layer(NamedTuple):
    """It stands where a linear layer would."""

    weight: Part


Matrices = list[dict[str, Layer]]
"""For each expert, the layers of one stack, by their names in a checkpoint."""


def _stacks_rows(converter: Any) -> bool:
    steps = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
    return steps == [("MergeModulelist", 0), ("Concatenate", 1)][: len(converter.source_patterns)]


def _matrices(rename: Renamer, key: str, stack: Tensor) -> Matrices | None:
    """None unless transformers would make this very stack of them again."""
    module, _, leaf = key.rpartition(".")
    for leaves in _SPELLINGS.get(leaf, ()) if stack.dim() == 3 and len(stack) else ():
        probes = [rename.backwards(f"{module}.0.{each}.weight") for each in leaves]
        targets = list(map(rename, probes))
        if (
            all(target.name == key and target.converter for target in targets)
            and [target.pattern for target in targets] == targets[0].converter.source_patterns
            and _stacks_rows(targets[0].converter)
            and probes[0].endswith(ending := f".0.{leaves[0]}.weight")
        ):
            parent, rows = probes[0].removesuffix(ending), stack.shape[1] // len(leaves)
            return [
                {
                    f"{parent}.{e}.{each}": Layer(Part(stack, e, i * rows, (rows, stack.shape[2])))
                    for i, each in enumerate(leaves)
                }
                for e in range(len(stack))
            ]
    return None


class Unstacking:
    """The names that a model's checkpoints have, if they store its stacked experts one by one.

    Any other model keeps its own names.
    """

    def __init__(self, model: Module | None) -> None:
        self.stacks: dict[str, Matrices] = {}
        """By the parameter's name in the model."""
        self.layers: dict[str, Layer] = {}
        if model is None or not is_pretrained(model):
            return
        found = {own_name(k): each for k, each in model.named_modules() if experts.is_stacked(each)}
        try:
            self.rename = Renamer(model if found else Module())
        except ImportError:
            return
        for name, module in found.items():
            stacks = {f"{name}.{key}": x for key, x in module.named_parameters(recurse=False)}
            split: Any = {key: _matrices(self.rename, key, x) for key, x in stacks.items()}
            if all(split.values()):
                self.stacks |= split
        for key in self.stacks:
            self.layers |= self.layers_of(key)

    def layers_of(self, key: str) -> dict[str, Layer]:
        return {name: layer for matrix in self.stacks[key] for name, layer in matrix.items()}

    def key(self, own: str) -> str:
        """A checkpoint's name for a tensor."""
        if not self.stacks or own.removesuffix(".weight") in self.layers:
            return own
        stored = self.rename.backwards(own)
        return stored if self.rename(stored)[:2] == (own, None) else own

    def layer(self, own: str) -> str:
        return self.key(f"{own}.weight").removesuffix(".weight")

    def modules(self) -> dict[str, str]:
        """The model's name for each layer's experts, by a checkpoint's."""
        return {
            next(iter(matrices[0])).rsplit(".", 2)[0]: key.rpartition(".")[0]
            for key, matrices in self.stacks.items()
        }


class Unstacked:
    """A folder's tensors, as they would be had it been saved with its experts one by one.

    The scaling state that training may have saved is left out: it means nothing to an engine.
    """

    def __init__(self, source: Source, model: Module | None) -> None:
        self._source, names = source, Unstacking(model)
        self.entries: dict[str, Entry] = {}
        self._origins: dict[str, tuple[str, Part | None]] = {}
        self._last: tuple[str, Tensor] | None = None
        own = {}
        if names.stacks and any(len(entry.shape) == 3 for entry in source.entries.values()):
            targets = {key: names.rename(key) for key in source.entries}
            own = {key: target.name for key, target in targets.items() if not target.converter}
        if names.stacks.keys().isdisjoint(own.values()):
            own = {}
        for key, entry in source.entries.items():
            if key.endswith("_extra_state"):
                continue
            if own.get(key) not in names.stacks:
                self._add(names.key(own[key]) if key in own else key, entry, key, None)
                continue
            for name, (part,) in names.layers_of(own[key]).items():
                if entry.shape != (shape := tuple(part.stack.shape)):
                    raise ValueError(f"{key!r} is {entry.shape}, and the config calls for {shape}")
                self._add(f"{name}.weight", entry._replace(shape=part.shape), key, part)
        self.held = {name for name, (key, _) in self._origins.items() if key in source.held}

    def _add(self, name: str, entry: Entry, key: str, part: Part | None) -> None:
        if name in self.entries:
            raise ValueError(f"{self._origins[name][0]!r} and {key!r} both hold {name!r}")
        self.entries[name], self._origins[name] = entry, (key, part)

    def read(self, name: str) -> Tensor:
        """A stack is kept for as long as its parts are asked for."""
        key, part = self._origins[name]
        if self._last and self._last[0] != key:
            self._last = None
        if part is None:
            return self._source.read(key)
        self._last = self._last or (key, self._source.read(key))
        return part.of(self._last[1])
