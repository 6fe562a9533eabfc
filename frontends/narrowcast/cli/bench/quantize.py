"""Both copies of a bfloat16 matrix: two bytes read and two written an element, as in a copy."""

import functools

from narrowcast.cli.bench.training import randn, wait
from narrowcast.cli.bench.workload import Variant, Variants, Workload, for_each, titled
from narrowcast.torch._delayed import fresh_state
from narrowcast.torch._host import HOST, capabilities
from narrowcast_core.cast import Cast
from narrowcast_core.ops.quantize import Quantize
from narrowcast_core.plan import Plan, Product

_CASTS = {
    "delayed": Cast("e4m3", scale="delayed"),
    "current": Cast("e4m3"),
    "1x128": Cast("e4m3", (1, 128), "pow2"),
    "128x128": Cast("e4m3", (128, 128), "pow2"),
}


def workload(shape: tuple[int, int]) -> Workload:
    x = randn(shape, "bfloat16")

    def ours(cast: Cast) -> Variant:
        plan = Plan(Product(cast, cast), None, None)
        cast = capabilities().resolve(plan, emulate=True)._forward.lhs  # FNUZ, on some chips.
        state = fresh_state(x.device) if cast.delayed else None
        return Variant(
            functools.partial(HOST.run, Quantize(cast, cast), x, state, None, None, None)
        )

    copy: Variants = {"copy": lambda: Variant(x.clone)}
    return Workload(titled("quantize", *shape), copy | for_each(ours, _CASTS), wait, 2 * x.nbytes)
