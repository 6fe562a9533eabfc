"""A recipe that is bound to modules. The outermost that is called enters it, as `autocast` would.

Every converted layer is bound, and so is every module above one, through a pair of hooks.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules.module import _has_any_global_hook
from torch.utils._pytree import tree_leaves

from narrowcast.torch import _context
from narrowcast.torch._autocast import active_source, traced_bindings
from narrowcast.torch._saving.preflight import check_running_load
from narrowcast.torch._tracing import never_compile_alone
from narrowcast.torch.module._scaled import Scaled
from narrowcast_core.plan import Recipe, Setting

ATTRIBUTE = "_narrowcast_binding"
HOOK = "narrowcast"
"""Our hooks' key. PyTorch's own are serial numbers, which collide after unpickling."""


@dataclass(frozen=True)
class Binding:
    """Equal settings share one, and so a compiled graph. Its name holds only in this process."""

    name: str
    key: str | None = None
    recipe: Recipe | None = None
    emulate: bool = False
    width: int = 0
    """The columns of delayed state that it needs."""

    def __reduce__(self) -> tuple[Any, ...]:
        return binding_for, (self.recipe, self.emulate)


_by_setting: dict[Setting | None, Binding] = {None: Binding("off")}
_by_name = {"off": _by_setting[None]}


def binding_for(recipe: Recipe | None, emulate: bool = False) -> Binding:
    """With no recipe, the binding turns quantization off."""
    setting = None if recipe is None else Setting.of(recipe, emulate)
    if setting and setting not in _by_setting:
        key, width = _context.register(setting), _context.state_width(setting.plan)
        made = Binding(f"{setting.label}_{len(_by_name)}", key, recipe, emulate, width)
        _by_setting[setting] = _by_name[made.name] = made
    return _by_setting[setting]


def binding_of(module: Module) -> Binding | None:
    """Not by `getattr`, since wrappers pass that on to the module that they wrap."""
    return module.__dict__.get(ATTRIBUTE)


def _hook_tables(module: Module) -> tuple[dict[Any, Any], dict[Any, Any]]:
    return module._forward_pre_hooks, module._forward_hooks


def _load_hooks(module: Module) -> dict[Any, Any]:
    return module._load_state_dict_pre_hooks


def bind(module: Module, binding: Binding, *, hooked: bool) -> None:
    """A module that is not `hooked` goes through `call_bound` itself."""
    module.__dict__[ATTRIBUTE] = binding
    _load_hooks(module)[HOOK] = check_running_load  # Before an embedding is overwritten.
    if hooked:
        before, after = _hook_tables(module)
        before[HOOK], after[HOOK] = _enter, _leave


def unbind(module: Module) -> None:
    module.__dict__.pop(ATTRIBUTE, None)
    for table in *_hook_tables(module), _load_hooks(module):
        table.pop(HOOK, None)


def is_observed(part: Module, caller: Module) -> bool:
    """Whether `caller` would lose something by running `part`'s computation without calling it."""
    own, outer = binding_of(part), binding_of(caller)
    before, after = _hook_tables(part)
    return (
        (own is not None and (outer is None or own.name != outer.name))
        or len(before) + len(after) > 2 * (HOOK in after)
        or len(part._backward_pre_hooks) + len(part._backward_hooks) > 0
        or "forward" in part.__dict__
        or part._compiled_call_impl is not None
        or bool(_has_any_global_hook())
    )


def _is_overridden(binding: Binding) -> bool:
    """Or in force already."""
    return active_source() in (_context.EXPLICIT, binding.name)


def _enter(module: Any, inputs: Any) -> None:
    binding = module._narrowcast_binding
    idle = _is_overridden(binding)
    if torch.compiler.is_dynamo_compiling():
        if not idle and binding.width and _context.source:
            torch._dynamo.graph_break(
                msg="this module's delayed scaling is not the recipe of the model around it: "
                "compile the whole model, or only what is inside this module"
            )
        _push("" if idle else binding.name)
    elif not idle:
        _context.enter(binding.key, binding.recipe, binding.name, sys._getframe(1))


def _leave(module: Any, inputs: Any, output: Any) -> None:
    if not torch.compiler.is_dynamo_compiling():
        _context.leave(failed=False, frame=sys._getframe(1))
    elif _pop() and (binding := module._narrowcast_binding).width:
        states = [
            layer._scaling
            for layer in module.modules()
            if isinstance(layer, Scaled) and (own := binding_of(layer)) and own.name == binding.name
        ]
        results = [leaf.detach() for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]
        torch.ops.narrowcast.settle(_KEPT, results, states, binding.name, torch.is_grad_enabled())


def call_bound(module: Any, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    if _is_overridden(module._narrowcast_binding):
        return function(x)
    _enter(module, x)
    y = function(x)
    _leave(module, x, y)
    return y


never_compile_alone(_enter, _leave)
never_compile_alone(call_bound, callees=True)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _push(name: str) -> None:
    """An empty name keeps what is in force."""
    stack = traced_bindings()
    stack.append((_by_name[name].key, name) if name else next(reversed(stack), (None, "")))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _pop() -> bool:
    """Whether that ended a binding's scope."""
    stack = traced_bindings()
    return stack.pop() != next(reversed(stack), (None, ""))


_KEPT = torch.zeros((), dtype=torch.float32, device="cpu")
"""A compiler drops an op that changes nothing, so `settle` claims to change this."""


@torch.library.custom_op(
    "narrowcast::settle", mutates_args=("kept",), tags=(torch.Tag.cudagraph_unsafe,)
)
def _settle(
    kept: Tensor, results: list[Tensor], states: list[Tensor], name: str, grad_enabled: bool
) -> None:
    """Moves the scales. It takes the module's results only so as to run after its layers."""
    if recipe := (binding := _by_name[name]).recipe:
        addresses = [state.data_ptr() for state in states]
        _context.settle(addresses, Setting.of(recipe, binding.emulate), grad_enabled)
