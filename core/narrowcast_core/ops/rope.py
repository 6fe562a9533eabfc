"""The rotary position embedding: each pair of a head's channels turns by its token's angle."""

from dataclasses import dataclass
from typing import NamedTuple

from narrowcast_core.host import Array, Arrays, Host, Spec, Specs, check_float
from narrowcast_core.ops.op import Axes, Op


class Packing(NamedTuple):
    """The heads of a projection: `runs` times over, `queries`, then `keys`, then as many values."""

    runs: int
    queries: int
    keys: int

    @property
    def counts(self) -> tuple[int, int, int]:
        return self.queries, self.keys, self.keys

    def split(self, x: Array) -> Arrays:
        """`[..., heads, size]` -> the queries, the keys and the values."""
        *leading, _, size = x.shape
        x = x.reshape(*leading, self.runs, sum(self.counts), size)
        q, k = self.queries, self.queries + self.keys
        parts = x[..., :q, :], x[..., q:k, :], x[..., k:, :]
        return tuple(part.reshape(*leading, self.runs * part.shape[-2], size) for part in parts)

    def join(self, host: Host, parts: Arrays) -> Array:
        *leading, _, size = parts[0].shape
        each = zip(parts, self.counts, strict=True)
        x = host.xp.concatenate([p.reshape(*leading, self.runs, n, size) for p, n in each], -2)
        return x.reshape(*leading, self.runs * sum(self.counts), size)


@dataclass(frozen=True, eq=False)
class Rope(Op):
    """`x`, cosines, sines -> `x`, rotated in fp32.

    `x` is `[*tokens, heads, size]`, with one or two axes of tokens. The tables are fp32
    `[*tokens, dim]`, where an axis of 1 is shared. Channel `i` pairs with `i + dim / 2`, or with
    its neighbour if `interleaved`; those past `dim` are copied.

    With a `packing`, the results are the queries and the keys, rotated, and the values. They own
    their memory, so the projection can be freed. `transposed` is the backward pass: it takes
    gradients like those results, then the tables, and gives that of `x`.
    """

    interleaved: bool = False
    packing: Packing | None = None
    transposed: bool = False

    def infer(self, specs: Specs) -> Specs:
        *given, cos, sin = specs
        if not given or given[0] is None or len(given[0].shape) not in (3, 4):
            raise ValueError(f"only [*tokens, heads, size] can be rotated; got {given}")
        (*tokens, heads, size), dtype = given[0]
        check_float("the tensor to rotate", dtype)
        if not (
            cos is not None
            and cos == sin == (cos.shape, "float32")
            and len(cos.shape) == len(tokens) + 1
            and all(n == m or n == 1 for n, m in zip(cos.shape, tokens, strict=False))
            and cos.shape[-1] % 2 == 0
            and cos.shape[-1] <= size
        ):
            raise ValueError(f"{given[0]} cannot be rotated by the tables {cos} and {sin}")
        counts = [self.packing.runs * n for n in self.packing.counts] if self.packing else [heads]
        whole = (Spec((*tokens, sum(counts), size), dtype),)
        parts = tuple(Spec((*tokens, n, size), dtype) for n in counts)
        wanted, results = (parts, whole) if self.transposed else (whole, parts)
        if tuple(given) != wanted:
            raise ValueError(f"{self} takes {wanted}; got {given}")
        return results

    def _rotate(self, host: Host, x: Array, cos: Array, sin: Array) -> Array:
        dim = cos.shape[-1]
        shape, axis = ((dim // 2, 2), -1) if self.interleaved else ((2, dim // 2), -2)

        def pairs(t: Array) -> tuple[Array, Array]:
            both = host.xp.moveaxis(t.reshape(*t.shape[:-1], *shape), axis, 0)
            return both[0], both[1]  # An array that spans processes cannot be iterated.

        a, b = pairs(host.astype(x[..., :dim], "float32"))
        (cos_a, cos_b), (sin_a, sin_b) = pairs(cos[..., None, :]), pairs(sin[..., None, :])
        if self.transposed:
            turned = a * cos_a + b * sin_b, b * cos_b - a * sin_a
        else:
            turned = a * cos_a - b * sin_a, b * cos_b + a * sin_b
        y = host.astype(host.xp.stack(turned, axis), host.spec(x).dtype).reshape(*x.shape[:-1], dim)
        return y if dim == x.shape[-1] else host.xp.concatenate([y, x[..., dim:]], -1)

    def reference(self, host: Host, arrays: Arrays) -> Arrays:
        """The frameworks can differentiate it."""
        *given, cos, sin = arrays
        if self.packing is None:
            return (self._rotate(host, given[0], cos, sin),)
        q, k, v = given if self.transposed else self.packing.split(given[0])
        q, k = (self._rotate(host, x, cos, sin) for x in (q, k))
        if self.transposed:
            return (self.packing.join(host, (q, k, v)),)
        return q, k, host.xp.concatenate([v], -1)  # A copy.

    def axes(self, specs: Specs) -> Axes:
        x, cos = (spec.shape for spec in (specs[0], specs[-1]) if spec)
        tokens = "st"[: len(x) - 2]
        labels = tokens + (".." if self.packing else "h.")
        table = "".join(s if n == m else "." for s, n, m in zip(tokens, cos, x, strict=False)) + "."
        return Axes(
            (*[labels] * (len(specs) - 2), table, table),
            (labels,) * len(self.infer(specs)),
            dict.fromkeys(labels.rstrip("."), 1),
        )
