"""A layer that computes what it always does, and measures on the side.

Each of its products is stood in for. An inspection listens to the product's Host, so it sees the
very codes that are multiplied. A trial runs the product again under each of several plans.
"""

import copy
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from narrowcast_core.checks import UnsupportedError
from narrowcast_core.host import Array, Arrays, Host
from narrowcast_core.inspection import measures
from narrowcast_core.layers.experts import Experts
from narrowcast_core.layers.fused import Fused
from narrowcast_core.layers.grouped import Grouped
from narrowcast_core.layers.operands import Copies
from narrowcast_core.numerics.delayed import GRAD, INPUT, TENSORS, WEIGHT
from narrowcast_core.ops.apply import Apply
from narrowcast_core.ops.grouped import stacks
from narrowcast_core.ops.grouped.quantize import REST, GroupedQuantize
from narrowcast_core.ops.grouped.slabs import GROUP, SLAB, cut
from narrowcast_core.ops.op import Op
from narrowcast_core.ops.prologue import PLAIN, Prologue
from narrowcast_core.ops.quantize import Quantize
from narrowcast_core.plan import Plan, Product

OPERANDS = "input", "weight", "grad_output"
RESULTS = {"fprop": "output", "dgrad": "grad_input", "wgrad": "grad_weight"}
_READERS = ("fprop", "wgrad"), ("fprop", "dgrad"), ("dgrad", "wgrad")
"""For each of `OPERANDS`, the products that read it and its transpose."""

_Layer = TypeVar("_Layer", Fused, Experts)


class Label(NamedTuple):
    """What a measure is of. In a trial, `format` is the plan's position among the candidates."""

    layer: str
    product: str
    tensor: str
    format: str


class Probe(NamedTuple):
    """How a layer is watched.

    Args:
        names: of its products.
        candidates: for each recipe to try, each product's plan. With none, it is inspected.
        send: takes the labels of one pass of one product; for each, a matrix whose rows are
            measures; and one of the pass's results, which it returns so that a graph keeps it.
        plain: makes an array of whatever the Host's ops give.
    """

    names: tuple[str, ...]
    candidates: tuple[tuple[Plan, ...], ...]
    send: Callable[[tuple[Label, ...], Arrays, Array], Array]
    plain: Callable[[Any], Array] = lambda x: x


def probed(layer: _Layer, probe: Probe) -> _Layer:
    """For one pass."""
    twin, kind = copy.copy(layer), _Tried if probe.candidates else _Inspected
    field = "_products" if isinstance(layer, Fused) else "products"
    products = enumerate(getattr(layer, field))
    vars(twin)[field] = tuple(
        kind(each, min(i, len(probe.names) - 1), probe) for i, each in products
    )
    return twin


class _StandIn:
    """For a `Linear` or a `Grouped`. The latter's methods take `groups` after the Host."""

    def __init__(self, product: Any, index: int, probe: Probe) -> None:
        self._product, self._probe, self._name = product, probe, probe.names[index]
        self._plans = [plans[index] for plans in probe.candidates]
        self._grouped = isinstance(product, Grouped)
        self._found: dict[Label, Array] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._product, name)

    def _parted(self, arguments: Arrays) -> tuple[Arrays, Arrays]:
        return arguments[: self._grouped], arguments[self._grouped :]

    def _note(self, product: str, tensor: str, how: str, found: Array) -> None:
        self._found[Label(self._name, product, tensor, how)] = found.reshape(-1, found.shape[-1])

    def _sent(self, results: Arrays) -> Arrays:
        """`results`, of which the first array now depends on all that was found."""
        found, self._found = self._found, {}
        for i, result in enumerate(results):
            parts = result if isinstance(result, tuple) else (result,)
            if found and parts and parts[0] is not None:
                first = self._probe.send(tuple(found), tuple(found.values()), parts[0])
                result = (first, *parts[1:]) if isinstance(result, tuple) else first
                return *results[:i], result, *results[i + 1 :]
        return results


def _gradients(product: Any, results: Arrays) -> dict[str, Arrays]:
    """By product, those that backward has computed."""
    dx, dw = results[:2]
    found: dict[str, Arrays] = {"dgrad": (dx,)} if product.dx else {}
    if product.dw and not product.postponed:
        found["wgrad"] = dw if isinstance(product, Grouped) else (dw,)
    return found


class _Listener:
    """A Host that tells of each quantization."""

    def __init__(self, host: Host, heard: Callable[[Any, Arrays, Arrays], None]) -> None:
        self._host, self._heard = host, heard

    def __getattr__(self, name: str) -> Any:
        return getattr(self._host, name)

    def run(self, op: Op, *arrays: Array) -> Arrays:
        results = self._host.run(op, *arrays)
        if isinstance(op, Quantize | GroupedQuantize):
            self._heard(op, arrays, results)
        return results


def _applied(host: Host, prologue: Prologue, source: Arrays) -> Array:
    return source[0] if prologue == PLAIN else host.run(Apply(prologue), *source)[0]


class _Inspected(_StandIn):
    def _listener(self, host: Host, x: Arrays = (None,)) -> Any:
        def heard(op: Any, arrays: Arrays, results: Arrays) -> None:
            each = op.each if self._grouped else op
            # Codes that are held may be made anew, under no slot of their own.
            if each.slot % TENSORS != INPUT or not any(self.held) or arrays[0] is x[0]:
                self._compare(host, each, arrays, results)

        return _Listener(host, heard)

    def _compare(self, host: Host, op: Quantize, arrays: Arrays, results: Arrays) -> None:
        tensor, plain = op.slot % TENSORS, self._probe.plain
        made = [(i, cast) for i, cast in enumerate((op.rows, op.cols)) if cast]
        made = [(i, cast) for i, cast in made if results[3 * i] is not None]
        if not made or 0 in arrays[0].shape:
            return
        if not self._grouped:
            x = plain(_applied(host, op.prologue, (arrays[0], *arrays[5:])))
        elif tensor == WEIGHT:
            (x,) = stacks.whole(host, tuple(map(plain, arrays[REST:] or arrays[:1])), 1)
        else:
            x = plain(_applied(host, op.prologue, (arrays[0], *arrays[REST:])))
            x = cut(host, x, plain(arrays[5]), self.groups)
        found = None
        for i, cast in made:

            def step(_: Arrays, one: Arrays, i: int = i, cast: Any = cast) -> tuple[Arrays, Arrays]:
                return (), (measures.of_codes(host, cast, one[0].T if i else one[0], one[1:]),)

            if found is None or not op.mirrored:
                given = x, *map(plain, results[3 * i : 3 * i + 3])
                (found,) = (host.scan(step, (), given) if self._grouped else step((), given))[1]
            for reader in self._readers(tensor, i):
                self._note(reader, OPERANDS[tensor], cast.format, found)

    def _readers(self, tensor: int, result: int) -> list[str]:
        """The products that read a quantizer's first or second result."""
        if self.turned and (quantizer := self._quantizers[tensor]).once:
            pairs = zip(_READERS[tensor], quantizer.casts, strict=True)
            return [reader for reader, cast in pairs if cast]
        return [_READERS[tensor][result ^ (tensor == WEIGHT and self.input_major)]]

    def _lacks(self, product: str, tensor: int) -> bool:
        return all(label[1:3] != (product, OPERANDS[tensor]) for label in self._found)

    def _values(
        self, host: Host, product: str, tensor: str, parts: Arrays, lead: Arrays = (), how: str = ""
    ) -> None:
        """`lead` has the groups, if these are their rows. Rows that no group has are left out."""
        parts = tuple(self._probe.plain(x) for x in parts if x is not None and 0 not in x.shape)
        if lead and parts:
            slabs, _, places = map(self._probe.plain, lead[0])
            ours = host.rows(slabs[:, GROUP], places // SLAB) < self.groups
            parts = (host.xp.where(ours[:, None], parts[0], 0),)
        if parts:
            found = host.xp.stack([measures.of_values(host, x) for x in parts])
            self._note(product, tensor, how or host.spec(parts[0]).dtype, found)

    def forward(self, host: Host, *arguments: Any) -> Arrays:
        product, (lead, (x, w, *_, cached)) = self._product, self._parted(arguments)
        results = product.forward(self._listener(host, x), *arguments)
        if cached is not None and not product.held[WEIGHT]:
            self._compare_cached(host, w, cached)
        for tensor, source in (INPUT, x), (WEIGHT, w):
            if self._lacks("fprop", tensor):
                if not self._grouped:
                    parts = (product._original(host, tensor, source),)
                elif tensor == WEIGHT:
                    parts = product._weight_values(host, source)
                else:
                    parts = product._computed(host, tensor, source)
                how = held.first.format if (held := product.held[tensor]) else ""
                rows = lead if tensor == INPUT else ()
                self._values(host, "fprop", OPERANDS[tensor], parts, rows, how)
        self._values(host, "fprop", RESULTS["fprop"], results[:1], lead)
        return self._sent(results)

    def _compare_cached(self, host: Host, w: Arrays, cached: Copies) -> None:
        quantizer = self._quantizers[WEIGHT]
        first, second = cached[:: -1 if quantizer.swap else 1]
        arrays = (w[0], *[None] * (REST - 1), *w) if self._grouped else (w[0], *[None] * 4, *w[1:])
        self._compare(host, quantizer.op, arrays, (*first, *second))

    def take_gradient(self, host: Host, *arguments: Any) -> Any:
        product, (lead, (g, *_)) = self._product, self._parted(arguments)
        results = product.take_gradient(self._listener(host), *arguments)
        for reader, wanted in ("dgrad", product.dx), ("wgrad", product.dw):
            if wanted and self._lacks(reader, GRAD):
                values = _applied(host, product.prologues[GRAD], g)
                self._values(host, reader, OPERANDS[GRAD], (values,), lead)
        return results

    def backward(self, host: Host, *arguments: Any) -> Arrays:
        lead, (_, x, *_) = self._parted(arguments)
        results = self._product.backward(self._listener(host, x), *arguments)
        for product, parts in _gradients(self._product, results).items():
            self._values(host, product, RESULTS[product], parts, lead if product == "dgrad" else ())
        return self._sent(results)


@functools.lru_cache(maxsize=1024)
def _under(product: Any, plan: Plan | None, backward: bool) -> Any:
    """The product, needing no state. A delayed scale is taken to have caught up with its tensor."""

    def settled(each: Product | None) -> Product | None:
        return each and Product(
            each.lhs.standalone(key=True), each.rhs.standalone(key=True), each.fast_accumulate
        )

    if plan and plan.delayed:
        products = settled(plan.fprop), settled(plan.dgrad), settled(plan.wgrad)
        plan = Plan(*products, dequantize_saved=plan.dequantize_saved)
    product = product if backward else replace(product, dx=None, dw=None)
    return replace(product, plan=plan, db=None, keep_input=False, postponed=False, turned=False)


class _Tried(_StandIn):
    reads_input = reads_weight = True

    def _try(self, host: Host, backward: bool, run: Callable[[Any], dict[str, Arrays]]) -> None:
        exact = run(_under(self._product, None, backward))
        for i, plan in enumerate(self._plans):
            for product, (got,) in run(_under(self._product, plan, backward)).items():
                if 0 not in got.shape:
                    pair = map(self._probe.plain, (got, exact[product][0]))
                    self._note(product, RESULTS[product], str(i), measures.of_product(host, *pair))

    def _key(self, host: Host, x: Arrays) -> Array:
        return host.constant([1, 2, 0, 0], "int32", x[0])

    def forward(self, host: Host, *arguments: Any) -> Arrays:
        if any(self.held):
            raise UnsupportedError(
                f"{self._name!r} has an operand that is quantized already, so recipes cannot be "
                "compared on it; give the advisor a model with weights in high precision"
            )
        lead, (x, w, *_) = self._parted(arguments)
        given = host, *lead, x, w, None, None, self._key(host, x)
        self._try(host, False, lambda trial: {"fprop": trial.forward(*given)[:1]})
        return self._sent(self._product.forward(host, *arguments))

    def take_gradient(self, host: Host, *arguments: Any) -> Any:
        self._g = self._parted(arguments)[1][0]
        return self._product.take_gradient(host, *arguments)

    def backward(self, host: Host, *arguments: Any) -> Arrays:
        lead, (_, x, w, _, features, *_) = self._parted(arguments)
        key = self._key(host, x)

        def run(trial: Any) -> dict[str, Arrays]:
            saved = trial.forward(host, *lead, x, w, None, None, key)[1]
            g = trial.take_gradient(host, *lead, self._g, None, key)[0]
            return _gradients(trial, trial.backward(host, *lead, g, x, w, saved, features, key))

        self._try(host, True, run)
        del self._g
        return self._sent(self._product.backward(host, *arguments))
