"""The product of two quantized matrices."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from narrowcast_core.host import Array, Arrays, Host, Spec, Specs, check_float
from narrowcast_core.ops.amax import shard_multiples
from narrowcast_core.ops.dequantize import values
from narrowcast_core.ops.op import Axes, Op, Shard, check_stored, stored_labels
from narrowcast_core.plan import Product


def add_terms(host: Host, y: Array, bias: Array, into: Array, dtype: str) -> Array:
    """`y + bias + into`, summed in fp32, as `dtype`."""
    for term in (None if bias is None else bias[None], into):
        if term is not None:
            y = host.astype(y, "float32") + host.astype(term, "float32")
    return host.astype(y, dtype)


@dataclass(frozen=True, eq=False)
class Matmul(Op):
    """`lhs[m, k] @ rhs[n, k].T + bias + into`, as `dtype`.

    Operands: codes, scales and tensor scale of each side; a bias `[n]`; and `into`, a matrix to
    accumulate in. The order of summation is not specified.
    """

    product: Product
    dtype: str

    def sizes(self, specs: Specs) -> tuple[int, int, int]:
        """m, n and k. The two sides may be padded differently; k is the narrower."""
        m, lhs_k = check_stored("the left operand", self.product.lhs, specs[:3])
        n, rhs_k = check_stored("the right operand", self.product.rhs, specs[3:6])
        if self.product.rhs.width(lhs_k) != self.product.lhs.width(rhs_k):
            raise ValueError(f"cannot multiply rows of {lhs_k} values by rows of {rhs_k}")
        return m, n, lhs_k if self.product.rhs.packed else rhs_k

    def infer(self, specs: Specs) -> Specs:
        check_float("the product", self.dtype)
        m, n, _ = self.sizes(specs)
        out = Spec((m, n), self.dtype)
        for name, given, due in ("bias", specs[6], Spec((n,), self.dtype)), ("sum", specs[7], out):
            if given is not None and given != due:
                raise ValueError(f"the {name} of this product must be {due}; got {given}")
        return (out,)

    def updates(self, specs: Specs) -> Mapping[int, int]:
        return {0: 7} if specs[7] else {}

    def reference(self, host: Host, arrays: Arrays) -> Arrays:
        a = values(host, self.product.lhs, *arrays[:3])
        b = values(host, self.product.rhs, *arrays[3:6])
        k = min(a.shape[1], b.shape[1])
        y = host.dot(a[:, :k], b[:, :k], "float32")
        return (add_terms(host, y, arrays[6], arrays[7], self.dtype),)

    def axes(self, specs: Specs) -> Axes:
        lhs, rhs = self.product.lhs, self.product.rhs
        left, right = shard_multiples(lhs, None), shard_multiples(rhs, None)
        multiples = {"m": left["r"], "n": right["r"]}
        k = self.sizes(specs)[2]
        if lhs.width(k) == rhs.width(k):  # Else the two sides are padded differently.
            multiples["k"] = math.lcm(left["c"], right["c"]) * lhs.element.bits // 8
        inputs = *stored_labels(lhs, "mk"), *stored_labels(rhs, "nk"), "n", "mn"
        return Axes(inputs, ("mn",), multiples)

    def run_shard(self, host: Host, shard: Shard, arrays: Arrays) -> Arrays:
        if not shard.splits("k"):
            return host.run(self, *arrays)
        (part,) = host.run(self, *arrays[:6], None, None)
        return (add_terms(host, shard.sum(part, "k"), arrays[6], arrays[7], self.dtype),)
