"""The quantized layers, as one chain: norm, product, activation, product, residual.

All but the first product are optional. The norm and the activation are prologues of the quantizers
that follow them. An MLP holds only its first product's output and the codes of its input: backward
quantizes the activation and the weights again.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

from narrowcast_core.host import Array, Arrays, Host
from narrowcast_core.layers.joint import Joint
from narrowcast_core.layers.linear import CODES, Gradient, Linear
from narrowcast_core.layers.operands import Copies, Held
from narrowcast_core.layers.parallel import ROW, Parallel, Split
from narrowcast_core.numerics.activations import Activation
from narrowcast_core.numerics.delayed import TENSORS
from narrowcast_core.numerics.norms import Norm
from narrowcast_core.ops.apply import Apply
from narrowcast_core.ops.norm import Normalize, NormGradient
from narrowcast_core.ops.prologue import (
    PLAIN,
    Activated,
    ActivationGradient,
    Added,
    Normalized,
    Stacked,
)
from narrowcast_core.plan import Plan, Product
from narrowcast_core.value import Value

X, W, BIAS, W2, BIAS2, GAIN, SHIFT, MORE = range(8)
"""The order of a layer's operands and gradients. From `MORE` on come further parts of `W`."""
WEIGHTS = W, W2
HOLDABLE = X, W, W2

CODE_ROLES = ("input",) * 3 + ("weight",) * 3

_ADD = Apply(Added())


class Form(NamedTuple):
    """Which links the chain has.

    Args:
        activation: with one, there is a second product.
        residual: adds the input, which has the layer's dtype, to the output.
        stacked: the first weight comes in parts, each some of its rows. Its gradient comes whole.
        input_major, keep_input, keep_weight, postponed, turned: as for `Linear`. An MLP always
            keeps its weights.
        held: for each of `HOLDABLE`, how it arrives if that is as codes. A held input has no norm
            and no residual, and a held weight no parts.
        split: how devices share the layer. The operands are then this device's shards.
        partitioned: a compiler splits each op over devices, and may turn a copy to spare a gather.
    """

    norm: Norm | None = None
    activation: Activation | None = None
    residual: bool = False
    stacked: bool = False
    input_major: bool = False
    keep_input: bool = False
    held: tuple[Held | None, ...] = None, None, None
    split: Split | None = None
    keep_weight: bool = False
    postponed: bool = False
    turned: bool = False
    partitioned: bool = False


@dataclass(frozen=True, eq=False)
class Fused(Value):
    """One configuration of a layer. It works out its ops once, so keep it.

    `gradients` has the dtype of each operand's, or None if it is not wanted. The state has three
    rows for each product. The second product follows `second_plan`, if there is one. The other
    arguments are those of `Linear`.
    """

    plan: Plan | None
    dtype: str
    form: Form = Form()  # noqa: RUF009 (a tuple)
    gradients: tuple[str | None, ...] = (None,) * MORE
    second_plan: Plan | None = None

    @functools.cached_property
    def _norm_gradient(self) -> NormGradient | None:
        dtypes = self.gradients[X], self.gradients[GAIN], self.gradients[SHIFT]
        return NormGradient(self.form.norm, dtypes) if self.form.norm and any(dtypes) else None

    @functools.cached_property
    def _products(self) -> tuple[Linear, ...]:
        form, split = self.form, self.form.split
        if split is None:
            return self._whole_products()
        if split.mode == ROW and (form.norm or form.activation):
            raise ValueError("a layer with a norm or an activation must be split by column")
        if form.residual and (split.outside or not form.activation):
            raise ValueError(f"a residual cannot be added to what {split} gives")
        splits = split, split._replace(mode=ROW)
        return tuple(
            Parallel(**{f.name: getattr(whole, f.name) for f in fields(whole)}, split=how)
            for whole, how in zip(self._whole_products(), splits, strict=False)
        )

    def _whole_products(self) -> tuple[Linear, ...]:
        form, wanted, activation = self.form, self.gradients, self.form.activation
        dx = self.dtype if self._norm_gradient else wanted[X]
        prologues = (
            Normalized(form.norm, self.dtype) if form.norm else PLAIN,
            Stacked() if form.stacked else PLAIN,
            ActivationGradient(activation) if activation else PLAIN,
        )
        first = Linear(
            self.plan,
            self.dtype,
            dx,
            wanted[W],
            wanted[BIAS],
            form.input_major,
            form.keep_input,
            keep_weight=bool(activation) or form.keep_weight,
            prologues=prologues,
            held=(form.held[0], form.held[1]),
            postponed=form.postponed,
            turned=form.turned,
        )
        if activation is None:
            return (first,)
        through = bool(dx or wanted[W] or wanted[BIAS])
        return first, replace(
            first,
            plan=self.second_plan or self.plan,
            dx=self.dtype if through else None,
            dw=wanted[W2],
            db=wanted[BIAS2],
            keep_input=through,
            prologues=(Activated(activation), PLAIN, PLAIN),
            first_slot=TENSORS,
            held=(None, form.held[2]),
        )

    def products(self) -> Iterator[Product]:
        """Those that are quantized, under the Casts that their operands really have."""
        return (product for each in self._products for product in each.quantized())

    def delayed_maxima(self) -> tuple[float, ...]:
        """The same for each product: see `Linear`."""
        return self._products[0].delayed_maxima()

    @property
    def saved_roles(self) -> tuple[str | None, ...]:
        """What the first of the arrays that `forward` saves are. The rest are its operands."""
        return (*CODE_ROLES, "hidden", None) * bool(self.form.activation) + CODE_ROLES

    def with_gradient(self, operand: int, dtype: str | None) -> "Fused":
        """For a backward pass that accumulates one in another dtype, or no longer wants it."""
        return _with_gradient(self, operand, dtype)

    @functools.cached_property
    def _caching(self) -> tuple[Linear, ...]:
        return tuple(replace(each, dx=self.dtype, keep_weight=False) for each in self._products)

    def quantize_weights(self, host: Host, operands: Arrays, state: Array, key: Array) -> Arrays:
        """Both copies of each, for `forward` to use more than once. None may be held."""
        codes: Arrays = ()
        weights = (operands[W], *operands[MORE:]), (operands[W2],)
        for product, w in zip(self._caching, weights, strict=False):
            copies, state = product.quantize_weight(host, w, state, key)
            codes += *copies.rows, *copies.cols
        return codes

    def weight_gradient(self, host: Host, operand: int, sides: Arrays, into: Array) -> Array:
        """One that was postponed."""
        return self._products[WEIGHTS.index(operand)].weight_gradient(host, sides, into)

    def observe(
        self, host: Host, operands: Arrays, state: Array, key: Array, codes: Arrays = ()
    ) -> Array:
        """The state, with the amaxes of a forward pass in high precision."""
        plain = replace(self, plan=None, second_plan=None)
        return plain.forward(host, operands, state, key, codes, self._products)[2]

    def forward(
        self,
        host: Host,
        operands: Arrays,
        state: Array,
        key: Array,
        codes: Arrays = (),
        observers: tuple[Linear, ...] = (),
    ) -> tuple[Array, Arrays, Array]:
        """The output, what `backward` needs, and the state.

        `codes` are six arrays for each held operand, in order; the operand itself is not read. If
        no weight is held, what `quantize_weights` gave may follow.
        """
        x, w, bias, w2, bias2, gain, shift, *more = operands
        first, *rest = self._products
        given = (codes[i : i + CODES] for i in range(0, len(codes), CODES))
        source, of_w, of_w2 = (
            next(given) if held else plain
            for held, plain in zip(self.form.held, ((x,), (w, *more), (w2,)), strict=True)
        )
        weight, weight2, *_ = *(Copies(each[:3], each[3:]) for each in given), None, None
        if self.form.norm:
            source = x, host.run(Normalize(self.form.norm), x, None, None)[1], gain, shift
        if observers:
            state = observers[0].observe(host, source, of_w, state, key)
        y, saved, state = first.forward(host, source, of_w, bias, state, key, weight)
        originals = source if self.form.norm else (x,)
        saved += _if(first.reads_input or self._norm_gradient, *originals)
        saved += _if(first.reads_weight, w, *more)
        for second in rest:
            h = y
            if observers:
                state = observers[1].observe(host, (h,), of_w2, state, key)
            y, codes, state = second.forward(host, (h,), of_w2, bias2, state, key, weight2)
            originals = *_if(second.dx or second.reads_input, h), *_if(second.reads_weight, w2)
            saved = *codes, *originals, *saved
        return host.run(_ADD, y, x)[0] if self.form.residual else y, saved, state

    def backward(
        self,
        host: Host,
        g: Array,
        saved: Arrays,
        features: tuple[int, ...],
        state: Array,
        key: Array,
        into: Arrays = (None, None),
    ) -> tuple[Arrays, Array]:
        """The gradients and the state. `features` and `into` have an entry for each product."""
        first = self._products[0]
        dw2 = db2 = dgain = dshift = None
        if self.form.activation:
            own, saved = saved[: CODES + 2], saved[CODES + 2 :]
            taken, dw2, db2, state = self._through(host, g, own, features[1], state, key, into[1])
        else:
            taken, state = first.take_gradient(host, (g,), state, key)
        end = CODES + (4 if self.form.norm else 1)
        codes, x, w = saved[:CODES], saved[CODES:end], saved[end:]
        dx, dw, db = first.backward(host, taken, x, w, codes, features[0], key, into[0])
        del taken
        residual = g if self.form.residual and self.gradients[X] else None
        if self._norm_gradient:
            dx, dgain, dshift = host.run(self._norm_gradient, dx, *x[:3], residual)
        elif residual is not None:
            dx = host.run(_ADD, dx, residual)[0]
        return (dx, dw, db, dw2, db2, dgain, dshift), state

    @functools.cached_property
    def _joint(self) -> Joint | None:
        (first, second), activation = self._products, self.form.activation
        if activation is None or self.form.partitioned:
            return None
        return Joint.of(first, second, activation.branches)

    def _through(
        self, host: Host, g: Array, saved: Arrays, width: int, state: Array, key: Array, into: Array
    ) -> tuple[Gradient, Array, Array, Array]:
        """Back through the second product and the activation, which is where memory peaks.

        Gives the gradient of the first product's output, dw2, db2 and the state.
        """
        (first, second), codes, (h, w2) = self._products, saved[:CODES], saved[CODES:]
        outer, state = second.take_gradient(host, (g,), state, key)
        # A product that is split, or watched, must see each of its own steps.
        if type(first) is Linear and self._joint:
            da = second.to_input(host, outer, (w2,), codes, width, key)
            inner, a, state = self._joint(host, h, da, codes[1], width, state, key)
            del da
            return inner, second.to_weight(host, outer, a, into), outer.db, state
        da, dw2, db2 = second.backward(host, outer, (h,), (w2,), codes, width, key, into)
        del outer
        inner, state = first.take_gradient(host, (h, da), state, key)
        return inner, dw2, db2, state


def _if(needed: object, *arrays: Array) -> Arrays:
    return arrays if needed else (None,) * len(arrays)


@functools.lru_cache(maxsize=256)
def _with_gradient(layer: Fused, operand: int, dtype: str | None) -> Fused:
    wanted = layer.gradients
    return replace(layer, gradients=(*wanted[:operand], dtype, *wanted[operand + 1 :]))
