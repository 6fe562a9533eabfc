"""The grouped ops that `compile_kernels.py` compiles: those that the layers really run."""

from collections.abc import Iterator
from typing import Any, cast

from narrowcast_core.capabilities import ARCHITECTURES, Capabilities
from narrowcast_core.host import Host, Spec, Specs
from narrowcast_core.layers.experts import Experts, Wanted
from narrowcast_core.layers.operands import Held
from narrowcast_core.layout import Layout
from narrowcast_core.numerics.activations import from_name
from narrowcast_core.ops.grouped.stacks import stacked
from narrowcast_core.ops.op import Op
from narrowcast_core.ops.quantize import KEY
from narrowcast_core.recipes import RECIPES

GROUPS, SIZE, DTYPE = 8, 4096, "bfloat16"
_USUAL = {"delayed MLP": (0, 2, 5, 11), "block, held": (2, 6)}
"""Positions among a layer's ops."""


class _Tracer:
    """A Host whose arrays are their Specs."""

    def __init__(self) -> None:
        self.calls: list[tuple[Op, Specs]] = []

    def run(self, op: Op, *specs: Any) -> Specs:
        self.calls.append((op, specs))
        return op.infer(specs)


def _ops(layer: Experts, weights: list[Specs]) -> list[tuple[Op, Specs]]:
    tracer, state = _Tracer(), Spec((6 * GROUPS, 1026), "float32")
    x, probs = Spec((SIZE, SIZE), DTYPE), Spec((SIZE,), "float32") if layer.activation else None
    operands, host = (x, None, probs, Spec((GROUPS,), "int32")), cast(Host, tracer)
    _, saved, _ = layer.forward(host, operands, weights, state, KEY)
    layer.backward(host, x, saved, weights, (SIZE, SIZE), state, KEY)
    return tracer.calls


def cases(arch: str, everything: bool) -> Iterator[tuple[str, Op, Specs]]:
    """Each first weight comes in parts, and each second one whole."""
    plans = {name: Capabilities(arch).resolve(how, emulate=True) for name, how in RECIPES.items()}
    square = Spec((SIZE, SIZE), DTYPE)
    weights = [(Spec((2 * SIZE, SIZE), DTYPE),) * GROUPS, stacked(GROUPS, (square,))]
    gated, linear = Wanted(DTYPE, None, "float32", DTYPE, DTYPE), Wanted(DTYPE, DTYPE, None, DTYPE)
    layers: dict[str, tuple[Experts, list[Specs]]] = {
        "plain": (Experts((), DTYPE, GROUPS, linear), [(square,) * GROUPS])
    }
    for name, plan in plans.items():
        layers[f"{name} MLP"] = Experts((plan,), DTYPE, GROUPS, gated, from_name("swiglu")), weights
        first = Layout.of_weight(plan, False).first
        held = Experts((plan,), DTYPE, GROUPS, linear, held=(Held(first, None, SIZE), None))
        layers[f"{name}, held"] = held, [first.stored(SIZE, SIZE) * GROUPS + (None,) * 3 * GROUPS]
    usual = _USUAL | {f"{name}, held": (2,) for name in ARCHITECTURES[arch].microscaled[-1:]}
    for name in layers if everything else usual:
        for i, (op, specs) in enumerate(_ops(*layers[name])):
            if everything or i in usual[name]:
                yield f"grouped {name} {i}", op, specs
