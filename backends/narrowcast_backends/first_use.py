"""A small trial before a chip's microscaling paths, or FP8 attention, first serve.

Those paths were written from the vendors' documents, with no such chip at hand.
"""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from narrowcast_backends.dispatch import Device, Dispatcher
from narrowcast_core.arranged import arranged
from narrowcast_core.capabilities import ARCHITECTURES, dotted, microscaling
from narrowcast_core.cast import Cast
from narrowcast_core.host import Array, Arrays, Host
from narrowcast_core.ops.attention import Attend, QuantizeHeads, head_cast
from narrowcast_core.ops.dequantize import values
from narrowcast_core.ops.grouped.products import GroupedMatmul, GroupedWgrad
from narrowcast_core.ops.grouped.quantize import GroupedQuantize
from narrowcast_core.ops.grouped.slabs import SLAB, Slabs
from narrowcast_core.ops.matmul import Matmul
from narrowcast_core.ops.op import Op
from narrowcast_core.ops.quantize import Quantize
from narrowcast_core.plan import Product

TOLERANCE = 1e-2
"""Relative L2. Rounding to bfloat16 gives 2e-3, and one misplaced scale in a hundred 1e-1."""
_M, _N, _K = 272, 144, 288
"""More than a tile of scales each way, and no whole number of them."""
_FEW = 24
"""A width that a BLAS leaves to the Triton product, and rows that get a tile of their own."""


class MismatchError(RuntimeError):
    """The GPU's result is not the reference's."""


class Bench(NamedTuple):
    """A Host that runs ops at once; how to put values on its device, as a dtype; any `jit`."""

    host: Host
    make: Callable[[Any, str], Array]
    compiled: Callable[[Any], Any] = lambda function: function


class _Trial:
    def __init__(self, bench: Bench) -> None:
        (self._host, self._make, self._compiled), self._random = bench, np.random.default_rng(0)

    def expected(self, op: Op, arrays: Arrays) -> Arrays:
        return self._compiled(functools.partial(op.reference, self._host))(arrays)  # type: ignore[no-any-return]

    def matrix(self, *shape: int, dtype: str = "bfloat16", transposed: bool = False) -> Array:
        """Each run of 16 values has a size of its own, so that a misplaced scale shows."""
        sizes = 2.0 ** self._random.integers(-3, 4, (*shape[:-1], shape[-1] // 16, 1))
        x = (self._random.standard_normal((*sizes.shape[:-1], 16)) * sizes).reshape(shape)
        return self._make((x.T if transposed else x).astype(np.float32, order="C"), dtype)

    def compare(self, what: str, got: Array, want: Array, tolerance: float) -> None:
        got, want = (self._host.astype(x, "float32") for x in (got, want))
        error = float(((got - want) ** 2).sum() / (want**2).sum()) ** 0.5
        if not error <= tolerance:
            raise MismatchError(f"{what} has a relative error of {error:.2g}, over {tolerance:g}")

    def run(self, op: Op, *arrays: Array) -> None:
        want = self.expected(op, arrays)[0]  # First, since the op may add to an operand.
        self.compare(type(op).__name__, self._host.run(op, *arrays)[0], want, TOLERANCE)

    def side(self, cast: Cast, rows: int, second: bool = False) -> Arrays:
        """An operand, as a quantizer's first copy or its second."""
        host, made = self._host, cast.standalone()
        if cast.turned:
            made, second = arranged(Cast, made), False
        op = Quantize(None, made) if second else Quantize(made, None)
        given = self.matrix(rows, _K, transposed=second or cast.turned), None, None, None, None
        copy = slice(3, 6) if second else slice(3)
        got, want = host.run(op, *given)[copy], self.expected(op, given)[copy]
        decode = self._compiled(functools.partial(values, host, cast))
        self.compare("Quantize", decode(*got), decode(*want), 0)
        return got

    def dense(self, product: Product) -> None:
        lhs, rhs = self.side(product.lhs, _M), self.side(product.rhs, _N, second=True)
        self.run(op := Matmul(product, "bfloat16"), *lhs, *rhs, self.matrix(_N), None)
        self.run(Matmul(product, "float32"), *lhs, *rhs, None, self.matrix(_M, _N, dtype="float32"))
        if microscaling(product):
            narrow = self.side(product.rhs, _FEW, second=True)
            for side in lhs, self.side(product.lhs, _FEW):
                self.run(op, *side, *narrow, None, None)

    def grouped(self, product: Product) -> None:
        host, x, unused = self._host, self.matrix(_M, _K), (None,) * 4
        sizes = self._make(np.array([SLAB + 1, _M - SLAB - 1], np.int32), "int32")
        slabs, spans, places = host.run(Slabs(), sizes, x)
        lhs, rhs = product.lhs.standalone(), product.rhs.standalone()
        rows = host.run(GroupedQuantize(Quantize(lhs, lhs), 2), x, *unused, slabs, spans)
        cols = host.run(GroupedQuantize(Quantize(None, rhs), 2), x, *unused, slabs, spans)
        w = host.run(
            GroupedQuantize(Quantize(rhs, None), 2), self.matrix(2, _N, _K), *unused, None, None
        )
        self.run(GroupedMatmul(product, "bfloat16"), slabs, places, None, *rows[:3], *w[:3])
        self.run(GroupedWgrad(product, "float32"), slabs, spans, *rows[3:6], *cols[3:6])

    def attention(self, element: str) -> None:
        cast, codes = head_cast(element), list[Array]()
        for heads, transposed in (2, False), (1, False), (1, True):
            op, x = QuantizeHeads(cast, transposed), self.matrix(1, _M, heads, 128)
            got = self._host.run(op, x)
            for found, want in zip(got, self.expected(op, (x,)), strict=True):
                self.compare("QuantizeHeads", found, want, 0)
            codes += got
        self.run(Attend(cast, "bfloat16", 2**-7, right=0), *codes)


_passed: set[tuple[object, ...]] = set()


def vouch(
    dispatcher: Dispatcher,
    device: Device,
    bench: Bench,
    products: tuple[Product, ...],
    grouped: bool = False,
) -> None:
    """Raises unless these products match the reference on this device."""
    arch = dispatcher.capabilities(device).arch
    if not (
        dispatcher.serves(device) and arch in ARCHITECTURES and ARCHITECTURES[arch].microscaled
    ):
        return
    for product in products:
        method = _Trial.grouped if grouped else _Trial.dense
        _try_once(dispatcher, device, bench, method, product)


def vouch_attention(dispatcher: Dispatcher, device: Device, bench: Bench, element: str) -> None:
    """The same for FP8 attention in that format, on any GPU."""
    if device.kind == "gpu" and dispatcher.serves(device):
        _try_once(dispatcher, device, bench, _Trial.attention, element)


def _try_once(
    dispatcher: Dispatcher, device: Device, bench: Bench, method: Callable[..., None], subject: Any
) -> None:
    if (key := (dispatcher, device, subject, method)) in _passed:
        return
    try:
        # Whatever this thread is tracing or recording, a new one is not.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(method, _Trial(bench), subject).result()
    except MismatchError as fault:
        arch = dispatcher.capabilities(device).arch
        versions = ", ".join(f"{name} {dotted(v)}" for name, v in dispatcher.versions.items())
        raise MismatchError(
            f"on {arch} ({versions}), a trial of {subject} failed: {fault}. Nothing was "
            "computed with it. Please report this with the output of `narrowcast check`; "
            "until it is mended, use another recipe, or NARROWCAST_BACKEND=reference"
        ) from None
    _passed.add(key)
