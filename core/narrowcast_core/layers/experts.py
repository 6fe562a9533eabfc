"""The grouped layers: a product and, for an MLP, an activation and a second product.

The activation, times each row's routing probability, is a prologue of the second quantizer.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import NamedTuple

from narrowcast_core.host import Array, Arrays, Host
from narrowcast_core.layers.fused import CODE_ROLES
from narrowcast_core.layers.grouped import Grouped
from narrowcast_core.layers.linear import CODES
from narrowcast_core.layers.operands import Copies, Held
from narrowcast_core.numerics.activations import Activation
from narrowcast_core.numerics.delayed import TENSORS
from narrowcast_core.ops.grouped.slabs import Groups, Slabs
from narrowcast_core.ops.prologue import PLAIN, Activated, ActivationGradient
from narrowcast_core.ops.row_dots import RowDots
from narrowcast_core.plan import Plan
from narrowcast_core.value import Value

_SLABS = Slabs()


def check_sizes(name: str, sizes: Sequence[int], groups: int, rows: int, spare: bool) -> None:
    """Of sizes that the host can see. With `spare`, rows may be left over at the end."""
    if len(sizes) != groups:
        raise ValueError(f"{name} must have a size for each of {groups} groups; got {len(sizes)}")
    for group, size in enumerate(sizes):
        if isinstance(size, bool) or not isinstance(size, Integral) or size < 0:
            raise ValueError(f"{name} must be integers, 0 or more; got {size!r} for group {group}")
    if sum(sizes) > rows or (sum(sizes) < rows and not spare):
        raise ValueError(f"{name} must sum to the input's {rows} rows; got {sum(sizes)}")


class Wanted(NamedTuple):
    """The dtype of each gradient, or None if it is not wanted."""

    x: str | None = None
    bias: str | None = None
    probs: str | None = None
    w: str | None = None
    w2: str | None = None


@dataclass(frozen=True, eq=False)
class Experts(Value):
    """One configuration of a layer. It works out its ops once, so keep it.

    `plans` has one for each product, or is empty. The state has three rows for each group of the
    first product, then of the second. The bias is the first product's. `held` says how each
    product's weights arrive, if that is as codes. The other arguments are those of `Linear`.
    """

    plans: tuple[Plan, ...]
    dtype: str
    groups: int
    wanted: Wanted = Wanted()  # noqa: RUF009 (a tuple)
    activation: Activation | None = None
    held: tuple[Held | None, ...] = None, None
    input_major: bool = False
    keep_input: bool = False
    keep_weight: bool = False
    postponed: bool = False
    others: tuple[int, int] = 0, 0
    """The groups before and after these, which other devices run. The state has their rows too."""

    @functools.cached_property
    def products(self) -> tuple[Grouped, ...]:
        wanted, activation = self.wanted, self.activation
        first = Grouped(
            self.plans[0] if self.plans else None,
            self.dtype,
            wanted.x,
            wanted.w,
            wanted.bias,
            self.input_major,
            self.keep_input,
            self.keep_weight,
            (PLAIN, PLAIN, ActivationGradient(activation) if activation else PLAIN),
            TENSORS * self.others[0],
            held=(None, self.held[0]),
            postponed=self.postponed,
            groups=self.groups,
        )
        if activation is None:
            return (first,)
        through = bool(wanted.x or wanted.w or wanted.bias or wanted.probs)
        return first, replace(
            first,
            plan=self.plans[-1] if self.plans else None,
            dx=self.dtype if through else None,
            dw=wanted.w2,
            db=None,
            keep_input=through,
            prologues=(Activated(activation), PLAIN, PLAIN),
            first_slot=first.first_slot + TENSORS * (self.groups + sum(self.others)),
            held=(None, self.held[1]),
        )

    @property
    def saved_roles(self) -> tuple[str | None, ...]:
        """What the arrays that `forward` saves are. None is a table, or an operand."""
        second = ("hidden", None, None, *CODE_ROLES) * bool(self.activation)
        return *(None,) * 4, *CODE_ROLES, *second

    def delayed_maxima(self) -> tuple[float, ...]:
        """The same for each group of each product: see `Linear`."""
        return self.products[0].delayed_maxima()

    def quantize_weights(
        self, host: Host, weights: Sequence[Arrays], state: Array, key: Array
    ) -> Arrays:
        """Both copies of each, for `forward` to use more than once. None may be held."""
        codes: Arrays = ()
        for product, w in zip(self.products, weights, strict=True):
            whole = replace(product, dx=self.dtype, keep_weight=False)
            copies, state = whole.quantize_weights(host, w, state, key)
            codes += *copies.rows, *copies.cols
        return codes

    def observe(
        self, host: Host, operands: Arrays, weights: Sequence[Arrays], state: Array, key: Array
    ) -> Array:
        """The state, with the amaxes of a forward pass in high precision."""
        (x, bias, probs, sizes), plain = operands, replace(self, plans=()).products[0]
        groups, (first, *rest) = Groups(*host.run(_SLABS, sizes, x)), self.products
        state = first.observe(host, groups, (x,), weights[0], state, key)
        for second in rest:
            h = plain.forward(host, groups, (x,), weights[0], bias, None, None)[0]
            state = second.observe(host, groups, (h, None, probs), weights[1], state, key)
        return state

    def forward(
        self,
        host: Host,
        operands: Arrays,
        weights: Sequence[Arrays],
        state: Array,
        key: Array,
        codes: Arrays = (),
    ) -> tuple[Array, Arrays, Array]:
        """The output, what `backward` needs besides any weights, and the state.

        `operands` are the rows, the bias, the rows' probabilities and the groups' sizes. `codes`
        are what `quantize_weights` gave.
        """
        x, bias, probs, sizes = operands
        groups = Groups(*host.run(_SLABS, sizes, x))
        first, *rest = self.products
        given = (
            Copies(codes[i : i + 3], codes[i + 3 : i + 6]) for i in range(0, len(codes), CODES)
        )
        y, saved, state = first.forward(
            host, groups, (x,), weights[0], bias, state, key, next(given, None)
        )
        saved = *groups, x if first.reads_input else None, *saved
        for second in rest:
            source = y, None, probs
            y, more, state = second.forward(
                host, groups, source, weights[1], None, state, key, next(given, None)
            )
            saved += *(source if second.dx or second.reads_input else (None,) * 3), *more
        return y, saved, state

    def backward(
        self,
        host: Host,
        g: Array,
        saved: Arrays,
        weights: Sequence[Arrays],
        features: Sequence[int],
        state: Array,
        key: Array,
        into: Sequence[Arrays] = ((), ()),
    ) -> tuple[Arrays, tuple[Arrays, ...], Array]:
        """The gradients of the rows, the bias and the probabilities; of the weights; and the state.

        `weights` may be empty for a product that has no `needs_weights`.
        """
        groups, x, codes, later = Groups(*saved[:3]), saved[3], saved[4:10], saved[10:]
        first, *rest = self.products
        source: Arrays = (g,)
        dprobs, more = None, []
        for second in rest:
            taken, state = second.take_gradient(host, groups, source, state, key)
            da, dw = second.backward(
                host, groups, taken, later[:3], weights[1], later[3:], features[1], key, into[1]
            )
            more.append(dw)
            if self.wanted.probs:
                (dprobs,) = host.run(RowDots(second.prologues[0], self.wanted.probs), da, later[0])
            source = later[0], da, later[2]
            del taken, da
        taken, state = first.take_gradient(host, groups, source, state, key)
        del source
        dx, dw = first.backward(
            host, groups, taken, (x,), weights[0], codes, features[0], key, into[0]
        )
        return (dx, taken.db, dprobs), (dw, *more), state
