"""Writes docs/api*.md from the modules' `__all__`, their signatures and their docstrings.

Run it, with both frameworks installed, after changing any of those. Nothing that it writes depends
on a framework's version, so annotations are left out.
"""

import enum
import functools
import importlib
import inspect
import pkgutil
import textwrap
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from types import ModuleType
from typing import Any

DOCS = Path(__file__).resolve().parent.parent / "docs"

PAGES = {
    "api.md": ("API reference", "narrowcast narrowcast.recipe narrowcast.interop"),
    "api-torch.md": ("API reference: PyTorch", "narrowcast.torch"),
    "api-jax.md": ("API reference: JAX", "narrowcast.jax"),
}
INTRODUCTION = """\
The public names of [the package and its recipes](api.md), of [PyTorch](api-torch.md) and of
[JAX](api-jax.md). Each links to the page that explains it, and `help()` describes its arguments.
`(...)` stands for those of the framework's class that it extends. `python build/api_reference.py`
writes these three pages from the code."""

EXPLAINED = {
    "hardware.md#what-is-native": "capabilities",
    "hardware.md#choosing-a-backend": "FallbackWarning",
    "ops.md#your-own-triton-kernel": "launch",
    "recipes.md#quantizing-one-tensor": "Cast Quantized quantize",
    "recipes.md#your-own-recipe": "*.CustomRecipe *.History *.Plan *.Product *.QuantizerRole",
    "inspection.md#rules": "recipe.Rule*",
    "recipes.md#options": "recipe.Format recipe.MMParams",
    "recipes.md": "recipe.*",
    "jax-weights.md#to-and-from-pytorch": "interop.*",
    "inspection.md": "*.Inspector",
    "inspection.md#advice": "*.Advisor",
    "inspection.md#names": "*.name_layers",
    "cross-entropy.md": "*.parallel_cross_entropy",
    "attention.md#kernels": "*.last_choice",
    "transformer-engine.md#queries": (
        "*.is_*_available *.check_*_support *.get_default_recipe *.get_device_compute_capability "
        "*.FP8GlobalStateManager *.TransformerEngineBaseModule *ScalingMode *_mode_supported"
    ),
    "pytorch.md#autocast": "torch.*autocast",
    "pytorch.md#linear": "torch.Linear",
    "layers.md#norms-and-the-fused-layers": "torch.LayerNorm* torch.RMSNorm",
    "layers.md#multiheadattention": "torch.MultiheadAttention",
    "layers.md#transformerlayer": "torch.TransformerLayer",
    "layers.md#rotary-position-embedding": "torch.Rotary* *.apply_rotary_pos_emb",
    "attention.md#the-kv-cache": "*.InferenceParams *.CacheFullError",
    "attention.md": "*.DotProductAttention *.dot_product_attention *.SequenceDescriptor",
    "context-parallel.md#which-tokens-a-rank-holds": "torch.*.context_parallel.*",
    "convert.md": "torch.convert",
    "checkpoints.md#narrowcasttorchcheckpoints": "torch.checkpoints.*",
    "export.md": "torch.export.*",
    "graphs.md#make_graphed_callables": "torch.make_graphed_callables",
    "memory.md#checkpointing": "torch.checkpoint",
    "memory.md#offload": "torch.*offload*",
    "moe.md#the-layer": "torch.MoE",
    "moe.md#grouped-layers": "torch.Grouped* torch.Fp8*adding",
    "routing.md#permutation": "torch.moe_*",
    "routing.md#the-router": "torch.router.*",
    "ops.md#your-own-op": "torch.ops.BasicOperation torch.ops.Fusible* torch.ops.OperationContext",
    "ops.md#your-own-fusion": "torch.ops.FusedOperation torch.ops.register_*",
    "ops.md#what-is-fused": "torch.ops.Sequential",
    "ops.md#the-ops": "torch.ops.*",
    "optimizers.md#arguments": "torch.optimizers.Fused*",
    "optimizers.md#clipping": "torch.optimizers.[Mm]ulti*",
    "fsdp.md": "*.enable_quantized_all_gather",
    "distributed.md#parallelize_module": "torch.distributed.parallel.*",
    "tensor-parallel.md#random-numbers": "torch.CudaRNGStatesTracker",
    "tensor-parallel.md#overlap": "torch.*_ub torch.UserBuffer*",
    "tensor-parallel.md#gradients-that-you-must-sum": "*.sum_sequence_parallel_grads",
    "tensor-parallel.md#helpers": "torch.distributed.*",
    "weights.md#making-them": "torch.*_model_init",
    "weights.md#quantizedtensor": "torch.QuantizedTensor* *.RoundedUpdateWarning",
    "weights.md#quantizers": "torch.DType torch.*Quantizer torch.*Tensor* torch.tensor.utils.*",
    "flax.md": "jax.*.make_*_cls",
    "jax-moe.md#the-module": "jax.*.MoE",
    "jax-moe.md#grouped-functions": "jax.*.grouped_*",
    "routing.md#jax": "jax.permutation.* jax.router.*",
    "memory.md#jax": "jax.SAVED_NAMES",
    "jax-weights.md#quantizing-kernels": "jax.*quantize_params jax.quantize_kernel",
    "jax-weights.md#quantized-tensors": "jax.leaf_shardings",
    "jax-weights.md#training": "jax.*grad jax.with_master_weights",
    "jax-weights.md#checkpoints": "jax.restore",
    "jax-context-parallel.md#context-parallelism": "jax.attention.*Strategy jax.*_load_balancing",
    "jax-parallel.md#overlapped-products": "jax.dense.*ollective*",
    "jax-parallel.md#resources-and-logical-names": "jax.MeshResource jax.sharding.* *_axis_rules",
    "jax.md#delayed-scalings-state": "jax.NVTE_* jax.next_state jax.shared jax.update_collections",
    "jax.md#linen": "jax.*autocast jax.flax.*",
    "jax.md#nnx": "jax.nnx.*",
    "jax.md#the-functions": "jax.activation.* jax.dense.* jax.layernorm* jax.quantize.*",
}
"""Globs for names without `narrowcast.`, by where they are explained. The first match counts."""

CALLS = "forward", "__call__"
METHODS = """
    add allocate_memory backward_dw codes copy create create_set dequantize explain fork
    from_segment_ids_and_pos from_seqlens from_seqlens_and_offsets fuser_backward fuser_forward
    get_fp8_group get_fp8_recipe get_seqlens_pre_step get_states get_unscaled_state init_cache
    initialize_state is_fp8_enabled make_empty op_backward op_forward plot pre_step quantize
    quantize_ reset rules save_for_backward scales set_context_parallel_group set_scaled_state
    set_states set_tensor_parallel_group set_usage step table tensor_scale update_expert_bias
    update_quantized update_usage with_fp8_parameters
"""
"""Those that are for users. The rest are the frameworks' hooks, or serve narrowcast itself."""

NOT_BUILT_BY_USERS = """
    FP8GlobalStateManager OperationContext Quantized QuantizerFactory QuantizerSet Recipe
    SequenceDescriptor TransformerEngineBaseModule
"""
OLD_PATHS = "narrowcast.torch.fp8", "narrowcast.jax.cpp_extensions"
Names = dict[int, str]
"""Public names, by their object's id."""


def _modules(name: str) -> Iterator[ModuleType]:
    module = importlib.import_module(name)
    yield module
    if name != "narrowcast":
        for child in pkgutil.iter_modules(getattr(module, "__path__", ())):
            if not child.name.startswith("_"):
                yield from _modules(f"{name}.{child.name}")


def _exports(module: ModuleType) -> dict[str, Any]:
    held = {name: getattr(module, name) for name in getattr(module, "__all__", ())}
    names = sorted((name for name in held if not inspect.ismodule(held[name])), key=str.lower)
    return {name: held[name] for name in names}


def _is_ours(thing: Any) -> bool:
    return bool(thing.__module__.startswith("narrowcast"))


def _value(value: Any, names: Names) -> str:
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, tuple):
        return f"({', '.join(_value(x, names) for x in value)}{',' * (len(value) == 1)})"
    if isinstance(value, str):
        return f'"{value}"'
    if callable(value):
        return "..." if "<locals>" in value.__qualname__ else str(value.__name__)
    return names.get(id(value), repr(value).replace("'", '"'))


def _signature(function: Any, names: Names) -> str:
    parts: list[str] = []
    for p in inspect.signature(function).parameters.values():
        if p.name in ("self", "cls", "parent") or p.name.startswith("_"):  # Linen adds `parent`.
            continue
        if p.kind is p.KEYWORD_ONLY and not any(part.startswith("*") for part in parts):
            parts.append("*")
        stars = "*" if p.kind is p.VAR_POSITIONAL else "**" if p.kind is p.VAR_KEYWORD else ""
        parts.append(
            stars + p.name + ("" if p.default is p.empty else f"={_value(p.default, names)}")
        )
    return f"({', '.join(parts)})"


def _owner(cls: type, attribute: str) -> type:
    return next((base for base in cls.__mro__ if attribute in vars(base)), object)


def _constructor(cls: type, names: Names) -> str:
    if issubclass(cls, BaseException) or cls.__name__ in NOT_BUILT_BY_USERS.split():
        return ""
    if _is_ours(owner := _owner(cls, "__init__")):
        return _signature(vars(owner)["__init__"], names)
    return "()" if owner.__name__ in ("object", "Module") else "(...)"


def _summary(thing: Any) -> str:
    return " ".join((thing.__doc__ or "").split("\n\n")[0].split())


def _methods(cls: type, names: Names) -> tuple[list[str], set[str]]:
    """Its own with their signatures, and the public bases whose entries have the rest."""
    own, bases = [], set()
    for method in (*CALLS, *METHODS.split()):
        owner = _owner(cls, method)
        if not _is_ours(owner) or not inspect.isroutine(getattr(cls, method)):
            continue
        above = [b for b in cls.__mro__[1:] if id(b) in names and _is_ours(_owner(b, method))]
        if not above or owner is cls:
            own.append(f"`.{method}{_signature(getattr(cls, method), names)}`")
        elif method not in CALLS and not method.startswith(("op_", "fuser_")):  # Every op has them.
            bases.add(names[id(above[-1])])
    return own, bases


def _describe(name: str, thing: Any, names: Names) -> tuple[str, str, list[str]]:
    """What follows the name, its line, and its methods."""
    if names.get(id(thing), name) != name:
        return "", f"Another name for `{names[id(thing)]}`.", []
    if isinstance(thing, functools.partial):
        arguments = ", ".join(map(repr, thing.args))
        return "()", f"`{names[id(thing.func)]}({arguments})`.", []
    if isinstance(thing, str | int | tuple):
        return f" = {_value(thing, {})}", "", []
    if isinstance(thing, enum.EnumType):
        members = ", ".join(f"`{member}`" for member in thing.__members__)
        return "", f"{_summary(thing)} One of {members}.".strip(), []
    if inspect.isclass(thing):
        methods, bases = _methods(thing, names)
        inherited = (f"It has the methods of `{base}`." for base in sorted(bases))
        return _constructor(thing, names), " ".join((_summary(thing), *inherited)).strip(), methods
    if inspect.isroutine(thing):
        return _signature(thing, names), _summary(thing), []
    return "", f"A ready-made `{type(thing).__name__}`.", []


def _link(qualified: str) -> str:
    for target, globs in EXPLAINED.items():
        if any(fnmatchcase(qualified.removeprefix("narrowcast."), glob) for glob in globs.split()):
            return target
    raise LookupError(f"{qualified} is public; explain it in docs/, and say where in EXPLAINED")


def _fill(text: str, first: str, rest: str) -> str:
    return textwrap.fill(
        text,
        100,
        initial_indent=first,
        subsequent_indent=rest,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _entry(module: ModuleType, name: str, thing: Any, names: Names) -> str:
    tail, line, methods = _describe(name, thing, names)
    head = f"[`{name}`]({_link(f'{module.__name__}.{name}')})" + (f"`{tail}`" if tail else "")
    lines = [_fill(head, "- ", "  ") + "<br>" * bool(line), _fill(line, "  ", "  ")]
    return "\n".join(filter(None, [*lines, *(_fill(m, "  - ", "    ") for m in methods)]))


def _page(title: str, roots: str) -> str:
    modules = [module for root in roots.split() for module in _modules(root)]
    homes: dict[tuple[str, int], ModuleType] = {}  # A name is listed once, at its shortest path.
    names: Names = {}
    for module in sorted(modules, key=lambda m: (m.__name__.count("."), m.__name__ in OLD_PATHS)):
        for name, thing in _exports(module).items():
            homes.setdefault((name, id(thing)), module)
            is_alias = id(thing) in names and getattr(thing, "__name__", name) != name
            if not is_alias and not isinstance(thing, str | int | tuple):
                names[id(thing)] = name
    blocks, others = [f"# {title}", INTRODUCTION], []
    for module in modules:
        exports = _exports(module)
        own = [name for name in exports if homes[name, id(exports[name])] is module]
        if own:
            entries = "\n".join(_entry(module, name, exports[name], names) for name in own)
            paragraphs = (" ".join(text.split()) for text in (module.__doc__ or "").split("\n\n"))
            blocks += [f"## `{module.__name__}`", *(_fill(p, "", "") for p in paragraphs), entries]
        if again := ", ".join(f"`{name}`" for name in exports if name not in own):
            others.append(f"| `{module.__name__.removeprefix(roots)}` | {again} |")
    if others:
        blocks += ["## Other paths", "\n".join([f"| `{roots}` | also has |", "|---|---|", *others])]
    return "\n\n".join(blocks) + "\n"


def pages() -> dict[Path, str]:
    return {DOCS / file: _page(*parts) for file, parts in PAGES.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
