"""The rotary embedding's ops, and the shapes of their operands."""

from collections.abc import Iterator
from dataclasses import replace

from narrowcast_core.host import Spec
from narrowcast_core.ops.rope import Packing, Rope

TOLERANCE = {"float32": 1e-6, "float16": 1e-4, "bfloat16": 1e-3}
"""Relative L2. XLA may fuse the reference's multiply and add, which moves a last bit at times."""


def cases(length: int) -> Iterator[tuple[str, Rope, list[Spec]]]:
    """Every layout, pairing and packing, forward and backward; whole heads and parts of them."""
    for op, shape, table, dtype in (
        (Rope(), (length, 2, 3, 64), (length, 1, 64), "bfloat16"),
        (Rope(True), (length, 3, 21), (length, 10), "float32"),
        (Rope(False, Packing(1, 4, 2)), (2, length, 8, 40), (1, length, 12), "float16"),
        (Rope(True, Packing(2, 3, 1)), (length, 2, 10, 32), (length, 2, 32), "bfloat16"),
    ):
        whole, tables = Spec(shape, dtype), [Spec(table, "float32")] * 2
        parts = [spec for spec in op.infer((whole, *tables)) if spec]
        label = f"{shape} {dtype}, {table[-1]} channels"
        yield f"rope {label}", op, [whole, *tables]
        yield f"rope backward {label}", replace(op, transposed=True), [*parts, *tables]
