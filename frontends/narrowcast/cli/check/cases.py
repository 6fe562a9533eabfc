"""Every op, on awkward inputs, against the reference backend. The test suite runs these too."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from narrowcast.cli.check import (
    attention_cases,
    cross_entropy_cases,
    fused_cases,
    grouped_cases,
    rope_cases,
    routing_cases,
)
from narrowcast.cli.check.comparing import Case, Framework, difference
from narrowcast_backends import dispatch
from narrowcast_core.capabilities import Capabilities
from narrowcast_core.cast import Cast
from narrowcast_core.formats import ELEMENTS
from narrowcast_core.host import Array, Arrays, Spec, Specs
from narrowcast_core.numerics.delayed import AMAX, FITTED, GRAD, INPUT, MULTIPLIER, WEIGHT, History
from narrowcast_core.ops.amax import Amax
from narrowcast_core.ops.apply import Apply
from narrowcast_core.ops.attention import Attend, DequantizeHeads, QuantizeHeads, head_cast
from narrowcast_core.ops.dequantize import Dequantize
from narrowcast_core.ops.matmul import Matmul
from narrowcast_core.ops.op import Op
from narrowcast_core.ops.quantize import STATE, SUMS, Quantize
from narrowcast_core.ops.quantize_both import QuantizeBoth
from narrowcast_core.ops.transpose import Transpose
from narrowcast_core.ops.update_scales import UpdateScales
from narrowcast_core.plan import Plan, Product, Recipe
from narrowcast_core.recipes import (
    RECIPES,
    Float8BlockScaling,
    MXFP4BlockScaling,
    NVFP4BlockScaling,
)

PRODUCT_TOLERANCE = 4e-3
"""Relative L2: twice the rounding of bfloat16, which also covers Hopper's narrow accumulator."""

_RECIPES = RECIPES | {
    "block, fp32 scales, 2-D input": Float8BlockScaling(
        True, x_block_scaling_dim=2, w_block_scaling_dim=1
    ),
    "mxfp4, Hadamard": MXFP4BlockScaling(use_hadamard=True),
}
_OTHER_CASTS = (
    *(Cast(name, scale="pow2", amax_epsilon=1e-6) for name in ELEMENTS),
    Cast("e5m2", (0, 1)),
    Cast("e2m1", (1, 0)),
    Cast("e4m3", (64, 16), stochastic=True),
    Cast("e5m2", (32, 32), "mx_floor"),
)


class Suite:
    """`shapes` are three of (rows, inputs, outputs). The second, ragged, gets odd values too."""

    def __init__(
        self, framework: Framework, arch: str, shapes: tuple[tuple[int, int, int], ...]
    ) -> None:
        self._framework, self._here, self._shapes = framework, Capabilities(arch), shapes
        self._reference = dispatch.Dispatcher("reference", arch)

    def _values(
        self, shape: tuple[int, ...], dtype: str, odd: bool = False, seed: int = 0
    ) -> Array:
        """Rows of differing size; if `odd`, with zero rows and columns, an inf and a NaN."""
        rng = np.random.default_rng((*shape, seed))
        x = rng.standard_normal(shape) * np.exp(rng.standard_normal((*shape[:-1], 1)))
        if odd:
            x[2], x[:, 1], x[1, 2], x[-1, -1] = 0, -0.0, math.inf, math.nan
        return self._framework.array(x.astype(np.float32), dtype)

    def _state(self, width: int = 8) -> Array:
        state = np.random.default_rng(width).uniform(0.5, 40, (3, width)).astype(np.float32)
        state[:, FITTED], state[1, AMAX], state[0, MULTIPLIER] = (0, 448, 57344), 0, 300
        return self._framework.array(state, "float32")

    def _operands(self, op: Quantize, x: Array) -> Arrays:
        key = self._framework.array(np.array([7, -3, 32, 64], np.int32), "int32")
        return (
            x,
            self._state() if op.delayed_max else None,
            key if op.stochastic else None,
            None,
            None,
        )

    def _expected(self, op: Op, operands: Arrays) -> Arrays:
        with dispatch.using(self._reference):
            return self._framework.HOST.run(op, *operands)

    def _stored(self, cast: Cast, shape: tuple[int, int], odd: bool) -> Arrays:
        op = Quantize(cast, None)
        return self._expected(op, self._operands(op, self._values(shape, "float32", odd)))[:3]

    def _compare(self, got: Arrays, want: Arrays, tolerance: float) -> str | None:
        numpy = self._framework.numpy
        for i, (a, b) in enumerate(zip(got, want, strict=True)):
            if (a is None) != (b is None):
                return f"result {i} is {'missing' if a is None else 'unexpected'}"
            if a is not None and (fault := difference(numpy(a), numpy(b), tolerance)):
                return f"result {i}: {fault}"
        return None

    def _op(self, op: Op, operands: Arrays, tolerance: float = 0) -> str | None:
        moved = [None if x is None else self._framework.move(x) for x in operands]
        return self._compare(
            self._framework.HOST.run(op, *moved), self._expected(op, operands), tolerance
        )

    def _quantize(self, op: Quantize, shape: tuple[int, int], dtype: str, odd: bool) -> str | None:
        x = self._values(shape, dtype, odd)
        first = Amax(op.rows, op.cols)
        return (any(first.blocks) and self._op(first, (x,))) or self._op(op, self._operands(op, x))

    def _dequantize(self, cast: Cast, shape: tuple[int, int], dtype: str, odd: bool) -> str | None:
        return self._op(Dequantize(cast, dtype), self._stored(cast, shape, odd))

    def _transpose(self, cast: Cast, shape: tuple[int, int]) -> str | None:
        op = Transpose(cast, cast.width(shape[1]) - shape[1])
        return self._op(op, self._stored(cast, shape, True)[:2])

    def _matmul(
        self, product: Product, shape: tuple[int, int, int], dtype: str, extra: str
    ) -> str | None:
        m, k, n = shape
        odd = extra == "NaN" and product.lhs.block[0] == 1  # An inf spoils all under its scale.
        sides = *self._stored(product.lhs, (m, k), odd), *self._stored(product.rhs, (n, k), False)
        bias = self._values((n,), dtype) if extra == "bias" else None
        into = self._values((m, n), dtype) if extra == "sum" else None
        return self._op(Matmul(product, dtype), (*sides, bias, into), PRODUCT_TOLERANCE)

    def _each(self, specs: Sequence[Spec | None], odd: bool = False) -> Arrays:
        return tuple(
            spec and self._values(*spec, odd and i == 0, seed=i) for i, spec in enumerate(specs)
        )

    def _close(self, op: Op, specs: Sequence[Any], tolerances: Mapping[str, float]) -> str | None:
        return self._op(op, self._each(specs), tolerances[specs[0].dtype])

    def _fusion(self, op: Quantize, specs: Specs) -> str | None:
        """The codes are exactly the reference's for the prologue's values, as computed here."""
        run, move = self._framework.HOST.run, self._framework.move
        x, *rest = (None if a is None else move(a) for a in self._each(specs, odd=True))
        values, sums = run(Apply(op.prologue, op.sums), x, *rest)
        on_cpu = self._framework.array(
            self._framework.numpy(values), op.prologue.infer(specs).dtype
        )
        whole = Quantize(op.rows, op.cols, op.slot)
        want = self._expected(whole, self._operands(whole, on_cpu))
        state, key = (None if a is None else move(a) for a in self._operands(whole, x)[1:3])
        got = list(run(op, x, state, key, None, None, *rest))
        if op.deferred is not None:
            copy = slice(3 * op.deferred, 3 * op.deferred + 3)
            notes = [got[copy][1] if i == op.deferred else None for i in range(2)]
            got[copy] = run(op.resume(op.deferred), x, None, key, *notes, *rest)[copy]
        fault = self._compare(tuple(got[: STATE + 1]), want[: STATE + 1], 0)
        return fault or self._compare((got[SUMS],), (sums,), fused_cases.TOLERANCE["float32"])

    def _joint(self, op: QuantizeBoth, specs: Specs) -> str | None:
        """The codes are exactly those of the two ops that it stands for, as computed here."""
        run, move = self._framework.HOST.run, self._framework.move
        (h, g), (gradient, activation) = map(move, self._each(specs, odd=True)), op.parts
        note = move(self._framework.array(np.full((1, 1), 20, np.float32), "float32"))
        states = [move(self._state()) if op.delayed_max else None for _ in range(2)]
        got = run(op, h, states[0], None, None, note, g)
        want = list(run(gradient, h, states[1], None, None, None, g))
        want[3:6] = run(activation, h, None, None, None, note)[3:6]
        fault = self._compare(got[:SUMS], tuple(want[:SUMS]), 0)
        return fault or self._compare(got[SUMS:], (want[SUMS],), fused_cases.TOLERANCE["float32"])

    def _update(self, rule: History) -> str | None:
        states = tuple(self._state(1500) * (i + 1) for i in range(3))
        op = UpdateScales(rule, (448.0, 448.0, 448.0))
        given = self._framework.array(np.arange(9, dtype=np.float32).reshape(3, 3) % 4, "float32")
        return self._op(op, states) or self._op(
            UpdateScales(rule, op.maxima, given=True), (*states, given)
        )

    def _layer(self, recipe: Recipe, shape: tuple[int, int, int]) -> str | None:
        m, k, n = shape
        operands = [self._values(size, "bfloat16") for size in ((m, k), (n, k), (n,), (m, n))]
        got = self._framework.train(recipe, *map(self._framework.move, operands))
        with dispatch.using(self._reference):
            return self._compare(got, self._framework.train(recipe, *operands), PRODUCT_TOLERANCE)

    def _both(self, run: grouped_cases.Run, tolerance: float) -> str | None:
        framework = self._framework

        def results(place: Callable[[Array], Array]) -> Arrays:
            def make(what: Any, dtype: str) -> Array:
                shaped = isinstance(what, tuple)
                return place(self._values(what, dtype) if shaped else framework.array(what, dtype))

            return run(framework.HOST, make)

        got = results(framework.move)
        with dispatch.using(self._reference):
            return self._compare(got, results(lambda x: x), tolerance)

    def _attention(self, op: Attend, shapes: Sequence[tuple[int, ...]]) -> str | None:
        codes: list[Array] = []
        for i, shape in enumerate(shapes):
            quantize, x = QuantizeHeads(op.cast, i == 2, op.sequence_first), (shape, op.dtype)
            operand = self._values(*x, seed=i)
            codes += (stored := self._expected(quantize, (operand,)))
            back = DequantizeHeads(op.cast, op.dtype, i == 2)
            if fault := self._op(quantize, (operand,)) or self._op(back, stored):
                return f"operand {i}: {fault}"
        return self._op(op, tuple(codes), attention_cases.TOLERANCE)

    def _grouped_cases(self) -> Iterator[Case]:
        plans, shape = self._plans(RECIPES), self._shapes[1]
        for name, run in grouped_cases.exact(plans, shape):
            yield Case(name, partial(self._both, run, 0))
        for name, run in grouped_cases.close(plans, shape, self._framework.UPDATES_IN_PLACE):
            yield Case(name, partial(self._both, run, grouped_cases.TOLERANCE))

    def _plans(self, recipes: Mapping[str, Recipe] = _RECIPES) -> dict[str, Plan]:
        return {name: self._here.resolve(recipe, emulate=True) for name, recipe in recipes.items()}

    def _every_plan(self) -> dict[str, Plan]:
        """Also as a layer arranges it on this chip, where that differs."""
        plans = self._plans()
        ours = {name: self._here._swizzled(plan) for name, plan in plans.items()}
        return plans | {f"{name}, swizzled": p for name, p in ours.items() if p != plans[name]}

    def _cast_cases(self) -> Iterator[Case]:
        ops = {f"{c.format} {c.block} {c.scale}": Quantize(c, None) for c in _OTHER_CASTS}
        for name, plan in self._every_plan().items():
            x, w, g = plan.pairs()
            ops[f"{name} input"] = Quantize(*x, INPUT)
            if w[0] != x[0]:
                ops[f"{name} weight"] = Quantize(*w, WEIGHT)
            ops[f"{name} gradient"] = Quantize(*g, GRAD)
        for name, op in ops.items():
            for (m, k, _), dtype in zip(
                self._shapes, ("bfloat16", "float32", "float16"), strict=True
            ):
                label, operand = f"{name} {m, k} {dtype}", ((m, k), dtype, dtype == "float32")
                yield Case(f"quantize {label}", partial(self._quantize, op, *operand))
                if op.slot != GRAD:
                    yield Case(
                        f"dequantize {label}", partial(self._dequantize, op.casts[-1], *operand)
                    )
        for name, plan in self._plans(RECIPES).items():
            if name != "delayed" and plan._forward.rhs.mirrors:
                for m, k, _ in self._shapes[:2]:
                    run = partial(self._transpose, plan._forward.rhs, (m, k))
                    yield Case(f"transpose {name} {m, k}", run)

    def _product_cases(self) -> Iterator[Case]:
        ragged = self._shapes[1]
        for name, plan in self._every_plan().items():
            fprop, dgrad, wgrad = plan.products()
            variants = (
                (fprop, "bfloat16", "bias"),
                (fprop, "float32", "bias"),
                (dgrad, "float16", "NaN"),
                (wgrad, "float32", "sum"),
            )
            few = 16, *self._shapes[0][1:]
            if few < min(self._shapes):  # So few rows get a tile of their own.
                yield Case(
                    f"matmul {name} {few}", partial(self._matmul, fprop, few, "bfloat16", "")
                )
            for shape, (product, dtype, extra) in itertools.product(self._shapes, variants):
                run = partial(self._matmul, product, shape, dtype, extra)
                # One shape is enough for the portable path: XLA is slow to compile FP8 products.
                yield Case(f"matmul {name} {shape} {dtype} {extra}", run, portable=shape == ragged)
        # Each device would draw its own random numbers.
        steady = RECIPES | {"nvfp4": NVFP4BlockScaling(disable_stochastic_rounding=True)}
        for name, recipe in steady.items():
            # Only an aligned layer reads its matrices turned.
            for shape in self._shapes[0 if self._here._turns(recipe.plan()) else 1 : 2]:
                run = partial(self._layer, recipe, shape)
                yield Case(f"layer {name} {shape}", run, portable=True)

    def _fused_cases(self) -> Iterator[Case]:
        shapes = self._shapes[0][:2], self._shapes[1][:2]
        for name, op, specs in fused_cases.alone(*shapes):
            yield Case(name, partial(self._close, op, specs, fused_cases.TOLERANCE))
        for name, op, specs in fused_cases.fused(self._plans(RECIPES), *shapes):
            yield Case(name, partial(self._fusion, op, specs))
        for name, both, specs in fused_cases.joint(self._plans(RECIPES), *shapes):
            yield Case(name, partial(self._joint, both, specs))

    def __iter__(self) -> Iterator[Case]:
        yield from self._cast_cases()
        yield from self._product_cases()
        for name, op, specs in rope_cases.cases(self._shapes[1][0]):
            yield Case(name, partial(self._close, op, specs, rope_cases.TOLERANCE))
        for case in routing_cases.cases(self._framework.array, self._shapes[2][0]):
            yield Case(case[0], partial(self._op, *case[1:]))
        yield from self._fused_cases()
        yield from self._grouped_cases()
        cast = head_cast(self._plans(RECIPES)["current"]._forward.lhs.format)
        for name, attend, sides in attention_cases.cases(cast, max(self._shapes)[0]):
            yield Case(f"attention {name} {sides[0]}", partial(self._attention, attend, sides))
        yield from cross_entropy_cases.cases(self._framework)
        if self._framework.UPDATES_IN_PLACE:
            for rule in History(1498), History(1, 2), History(1100, 1, "most_recent"):
                yield Case(f"update scales, history {rule.length}", partial(self._update, rule))
            from narrowcast.cli.check import optimizer_cases  # It needs PyTorch.

            (m, k, _), (rows, cols, _) = self._shapes[:2]
            shapes = [(m, k), (rows // 2 + 1, cols // 2)]
            yield from optimizer_cases.cases(self._plans(RECIPES), shapes)
