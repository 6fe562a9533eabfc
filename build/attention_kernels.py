"""FP8 attention's ops, as `compile_kernels.py` compiles them."""

from collections.abc import Iterator

from narrowcast_core.capabilities import ARCHITECTURES
from narrowcast_core.host import Spec, Specs
from narrowcast_core.ops.attention import Attend, DequantizeHeads, QuantizeHeads, head_cast
from narrowcast_core.ops.op import Op

DTYPE = "bfloat16"


def cases(arch: str, everything: bool) -> Iterator[tuple[str, Op, Specs]]:
    cast = head_cast((*ARCHITECTURES[arch].fp8, "e4m3")[0])
    rows, columns = QuantizeHeads(cast), QuantizeHeads(cast, True)
    for size, left in ((128, -1), (128, 1023), (80, -1), (64, -1))[: 4 if everything else 1]:
        q, k = (Spec((1, 8192, heads, size), DTYPE) for heads in (32, 8))
        keys, values = rows.infer((k,)), columns.infer((k,))
        op = Attend(cast, DTYPE, size**-0.5, left, 0)
        if arch != "gfx90a":  # It only emulates, and spills with any tile.
            yield f"attention {size}", op, (*rows.infer((q,)), *keys, *values)
        yield f"values {size}", columns, (k,)
        if everything:
            yield f"keys {size}", rows, (k,)
            yield f"keys {size}", DequantizeHeads(cast, DTYPE), keys
            yield f"values {size}", DequantizeHeads(cast, DTYPE, True), values
