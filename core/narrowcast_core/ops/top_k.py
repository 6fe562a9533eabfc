"""The router: from each token's logits to its experts and their probabilities, in fp32."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from narrowcast_core.host import Array, Arrays, Host, Spec, Specs, check_float
from narrowcast_core.ops.op import Axes, Op

FUNCTIONS = "softmax", "sigmoid", "sqrtsoftplus"
TINY = 1e-20
"""Added to a sum of scores, as Megatron-LM does. A softmax's is at least 1."""


class Router(NamedTuple):
    """How experts are scored and chosen. `layers.routing.router` makes one from users' arguments.

    Args:
        among: the scores are divided by their sum over "all" the experts, over the "chosen", or
            over "none".
        groups: the experts are so many equal runs. Only the `best_groups` may be chosen from, by
            the sum of the `k // best_groups` best in each.
        form: the probabilities are "compact", fp32 `[tokens, k]`; or "dense", like the logits and
            zero where not chosen; or "scores", fp32 and for every expert.
    """

    k: int
    function: str = "softmax"
    among: str = "chosen"
    groups: int = 1
    best_groups: int = 1
    factor: float = 1.0
    form: str = "compact"

    @property
    def limited(self) -> bool:
        return self.best_groups < self.groups

    def ranks_scores(self, biased: bool) -> bool:
        """Otherwise the logits are ranked: they have the same order, with no rounding to ties."""
        return biased or (self.limited and (self.function, self.among) != ("softmax", "chosen"))

    def results(self, logits: Spec | None) -> tuple[Spec, Spec, Spec | None]:
        if logits is None or len(logits.shape) != 2:
            raise ValueError(f"logits must be [tokens, experts]; got {logits}")
        check_float("logits", logits.dtype)
        tokens, experts = logits.shape
        if experts % self.groups:
            raise ValueError(f"num_groups={self.groups} must divide the {experts} experts")
        if self.k > (allowed := experts // self.groups * self.best_groups):
            raise ValueError(f"topk={self.k} is more than the {allowed} experts to choose from")
        indices = Spec((tokens, self.k), "int32")
        if self.form == "compact":
            return Spec(indices.shape, "float32"), indices, None
        dtype = logits.dtype if self.form == "dense" else "float32"
        return Spec(logits.shape, dtype), indices, Spec(logits.shape, "bool")

    def scores(self, host: Host, x: Array, counted: Array = None) -> tuple[Array, Array]:
        """Before any division, and their slopes. A softmax is shifted by the largest `counted`."""
        xp = host.xp
        if self.function == "softmax":
            x = x if counted is None else xp.where(counted, x, -math.inf)
            score = xp.exp(x - xp.amax(x, 1)[:, None])
            return score, score
        sigmoid = host.sigmoid(x)
        if self.function == "sigmoid":
            return sigmoid, sigmoid * host.sigmoid(-x)
        score = xp.sqrt(xp.logaddexp(x, xp.zeros_like(x)))
        return score, xp.where(score == 0, 0.0, sigmoid / (2 * score))

    def shares(self, host: Host, x: Array, chosen: Array) -> tuple[Array, Array]:
        """Every expert's score and its slope, both over the sum that `among` names."""
        xp, counted = host.xp, chosen if self.among == "chosen" else None
        score, slope = self.scores(host, x, counted)
        if counted is not None:
            score, slope = xp.where(counted, score, 0.0), xp.where(counted, slope, 0.0)
        if self.among == "none":
            return score, slope
        total = score.sum(1)[:, None] + TINY
        return score / total, slope / total


def _spoiled(host: Host, x: Array, by: Array) -> Array:
    """NaN for each token whose `by` holds a NaN or +inf. -inf only rules an expert out."""
    return host.xp.where((by < math.inf).all(1)[:, None], x, math.nan)


def _best_first(host: Host, keys: Array) -> Array:
    """Along the last axis. The lower index wins a tie, and NaN is as -inf."""
    return host.xp.argsort(0.0 - host.xp.where(keys == keys, keys, -math.inf), stable=True)


def _hits(host: Host, indices: Array, count: int) -> Array:
    return indices[:, :, None] == host.arange(count, indices)[None, None]


def _along(host: Host, x: Array, indices: Array) -> Array:
    return x[host.arange(x.shape[0], x)[:, None], indices]


@dataclass(frozen=True, eq=False)
class TopK(Op):
    """Logits, bias -> probabilities, the int32 experts `[tokens, k]`, best first, and their mask.

    The optional bias, `[experts]`, is added to the scores only to choose. There is no mask in the
    compact form. Whatever the logits hold, a token gets `k` different experts.
    """

    router: Router

    def infer(self, specs: Specs) -> Specs:
        logits, bias = specs
        results = self.router.results(logits)
        if logits and bias:
            check_float("expert_bias", bias.dtype)
            if self.router.function == "softmax":
                raise ValueError("expert_bias needs score_function 'sigmoid' or 'sqrtsoftplus'")
            if bias.shape != logits.shape[1:]:
                raise ValueError(
                    f"expert_bias must have shape {logits.shape[1:]}; got {bias.shape}"
                )
        return results

    def _choose(self, host: Host, keys: Array) -> Array:
        xp, router, (tokens, experts) = host.xp, self.router, keys.shape
        order = _best_first(host, keys)
        if router.limited:
            size = experts // router.groups
            runs = xp.where(keys == keys, keys, -math.inf).reshape(tokens * router.groups, size)
            best = _along(host, runs, _best_first(host, runs)[:, : router.k // router.best_groups])
            total: Array = sum(best[:, i] for i in range(best.shape[1]))  # In a fixed order.
            groups = _best_first(host, total.reshape(tokens, router.groups))
            allowed = _hits(host, groups[:, : router.best_groups], router.groups).any(1)
            barred = host.astype(~_along(host, allowed, order // size), "int32")
            order = _along(host, order, xp.argsort(barred, stable=True))
        return host.astype(order[:, : router.k], "int32")

    def reference(self, host: Host, arrays: Arrays) -> Arrays:
        xp, router, (logits, bias) = host.xp, self.router, arrays
        x = keys = host.astype(logits, "float32")
        if router.ranks_scores(bias is not None):
            keys = router.scores(host, x)[0]
        if bias is not None:
            keys = keys + host.astype(bias, "float32")[None]
        indices = self._choose(host, _spoiled(host, keys, x))
        chosen = _hits(host, indices, x.shape[1]).any(1)
        probs = _spoiled(host, router.shares(host, x, chosen)[0] * router.factor, x)
        if bias is not None:
            probs = _spoiled(host, probs, bias[None])
        if router.form == "compact":
            return _along(host, probs, indices), indices, None
        if router.form == "dense":
            probs = host.astype(xp.where(chosen, probs, 0.0), host.spec(logits).dtype)
        return probs, indices, chosen

    def axes(self, specs: Specs) -> Axes:
        return Axes(("r.", "."), ("r.",) * 3, {"r": 1})


@dataclass(frozen=True, eq=False)
class TopKGradient(Op):
    """The probabilities' gradient, the logits, the chosen experts -> the logits' gradient."""

    router: Router

    def infer(self, specs: Specs) -> Specs:
        g, logits, indices = specs
        if (g, indices) != (wanted := self.router.results(logits)[:2]):
            raise ValueError(f"{self} takes a gradient and indices {wanted}; got {g} and {indices}")
        return (logits,)

    def reference(self, host: Host, arrays: Arrays) -> Arrays:
        xp, router, (g, logits, indices) = host.xp, self.router, arrays
        g, x = host.astype(g, "float32"), host.astype(logits, "float32")
        hits = _hits(host, indices, x.shape[1])
        chosen = hits.any(1)
        if router.form == "compact":
            g = xp.where(hits, g[:, :, None], 0.0).sum(1)
        elif router.form == "dense":
            g = xp.where(chosen, g, 0.0)
        share, slope = router.shares(host, x, chosen)
        if router.among != "none":
            g = g - (g * share).sum(1)[:, None]
        return (host.astype(_spoiled(host, g * slope * router.factor, x), host.spec(logits).dtype),)

    def axes(self, specs: Specs) -> Axes:
        return Axes(("r.",) * 3, ("r.",), {"r": 1})
