"""The products of grouped rows: by each group's weight, and for each group's weight gradient."""

from collections.abc import Mapping
from dataclasses import dataclass

from narrowcast_core.host import Array, Arrays, Host, Spec, Specs, check_float
from narrowcast_core.ops.grouped import stacks
from narrowcast_core.ops.grouped.slabs import Unsplit, cut, join, length, owner
from narrowcast_core.ops.matmul import Matmul, add_terms
from narrowcast_core.ops.prologue import check_matrix
from narrowcast_core.plan import Product

WEIGHTS, INTO = 6, 8
"""Where the stack of weights, and of sums to add to, begins among the operands."""


@dataclass(frozen=True, eq=False)
class _GroupedProduct(Unsplit):
    """`product` has the operands' Casts. Or it is a dtype, to which plain values are rounded."""

    product: Product | str
    dtype: str

    def _slabs(self, specs: Specs, slabs: Spec | None) -> Specs:
        """One member of an operand that is cut into slabs."""
        count, one = stacks.members(specs)
        if count != length(slabs) or stacks.in_parts(specs):
            raise ValueError(f"{specs} is not a stack of {length(slabs)} slabs")
        return one

    def _times(self, host: Host, a: Arrays, b: Arrays) -> Array:
        """Of two members, in fp32."""
        if isinstance(self.product, str):
            lhs, rhs = (host.astype(x[0], self.product) for x in (a, b))
            return host.dot(lhs, rhs, "float32")
        return Matmul(self.product, "float32").reference(host, (*a, *b, None, None))[0]


@dataclass(frozen=True, eq=False)
class GroupedMatmul(_GroupedProduct):
    """`lhs @ weight.T + bias`, for each group's rows. Rows that no group has are zeros.

    Operands: `slabs` and `places`; a bias `[groups, n]`; the slabs' codes, scales and tensor
    scales; and the stack of weights. A plain `lhs` is a matrix, and plain weights may be
    `transposed`, as `[k, n]`.
    """

    transposed: bool = False

    def sizes(self, specs: Specs) -> tuple[int, int, int]:
        """The groups, n and k."""
        groups, weight = stacks.members(specs[WEIGHTS:])
        if isinstance(self.product, Product):
            lhs = self._slabs(specs[3:WEIGHTS], specs[0])
            return groups, *Matmul(self.product, self.dtype).sizes((*lhs, *weight))[1:]
        n, k = check_matrix(weight[0]).shape[:: -1 if self.transposed else 1]
        if check_matrix(specs[3]).shape != (length(specs[1]), k):
            raise ValueError(f"cannot multiply {specs[3]} by weights of {weight[0]}")
        return groups, n, k

    def infer(self, specs: Specs) -> Specs:
        check_float("the product", self.dtype)
        groups, n, _ = self.sizes(specs)
        if specs[2] not in (None, due := Spec((groups, n), self.dtype)):
            raise ValueError(f"the bias of this product must be {due}; got {specs[2]}")
        return (Spec((length(specs[1]), n), self.dtype),)

    def reference(self, host: Host, arrays: Arrays) -> Arrays:
        (slabs, places, bias), lhs = arrays[:3], arrays[3:WEIGHTS]
        weights = stacks.whole(host, arrays[WEIGHTS:])
        groups = weights[0].shape[0]
        if isinstance(self.product, str):
            lhs = (cut(host, lhs[0], slabs, groups),)

        def step(_: Arrays, member: Arrays) -> tuple[Arrays, Arrays]:
            added, *weight = stacks.pick(host, (bias, *weights), owner(host, member[0], groups)[0])
            y = self._times(host, member[1:], (weight[0].T,) if self.transposed else tuple(weight))
            return (), (add_terms(host, y, added, None, self.dtype),)

        return (join(host, host.scan(step, (), (slabs, *lhs))[1][0], slabs, places, groups),)


@dataclass(frozen=True, eq=False)
class GroupedWgrad(_GroupedProduct):
    """`lhs.T @ rhs + into`, over each group's rows: `[groups, m, n]`, with zeros for an empty one.

    Operands: `slabs` and `spans`; for each side, the codes, scales and tensor scales of its slabs'
    transposes, or a plain matrix; and any stack to accumulate in, which is then the result.
    """

    def sizes(self, specs: Specs) -> tuple[int, int, int]:
        """The groups, m and n."""
        groups = length(specs[1])
        if isinstance(self.product, Product):
            sides = *self._slabs(specs[2:5], specs[0]), *self._slabs(specs[5:INTO], specs[0])
            return groups, *Matmul(self.product, self.dtype).sizes(sides)[:2]
        (rows, m), (others, n) = check_matrix(specs[2]).shape, check_matrix(specs[5]).shape
        if rows != others:
            raise ValueError(f"cannot sum over {rows} rows of one side and {others} of the other")
        return groups, m, n

    def infer(self, specs: Specs) -> Specs:
        check_float("the product", self.dtype)
        (groups, m, n), into = self.sizes(specs), specs[INTO:]
        one = (Spec((m, n), self.dtype),)
        if into and stacks.members(into, 1) != (groups, one):
            raise ValueError(f"the sums of this product must be {groups} of {one[0]}; got {into}")
        return into or stacks.stacked(groups, one)

    def updates(self, specs: Specs) -> Mapping[int, int]:
        return {i: INTO + i for i in range(len(specs) - INTO)}

    def reference(self, host: Host, arrays: Arrays) -> Arrays:
        slabs, sides, into = arrays[0], arrays[2:INTO], arrays[INTO:]
        shape = self.sizes(tuple(None if x is None else host.spec(x) for x in arrays))
        if isinstance(self.product, str):
            lhs, rhs = (cut(host, x, slabs, shape[0]).swapaxes(1, 2) for x in sides[::3])
            sides = lhs, None, None, rhs

        def step(total: Arrays, member: Arrays) -> tuple[Arrays, Arrays]:
            group, used = owner(host, member[0], shape[0])
            part = host.xp.where(used, self._times(host, member[1:4], member[4:]), 0)
            return (host.put(total[0], group, host.rows(total[0], group) + part),), ()

        (y,), _ = host.scan(step, (stacks.zeros(host, shape, slabs),), (slabs, *sides))
        added = stacks.whole(host, into, 1)[0] if into else None
        y = add_terms(host, y, None, added, self.dtype)
        return tuple(y) if into and into[0].ndim == 2 else (y,)
