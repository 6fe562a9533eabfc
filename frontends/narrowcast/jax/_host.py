"""JAX as a Host."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from narrowcast.jax import _divide, _ffi, _partition, _rules
from narrowcast.jax._collectives import JaxCollectives
from narrowcast.jax._folded import Folded, as_folded
from narrowcast.jax._split_op import SplitOp, operand_specs
from narrowcast_backends import dispatch, first_use, reference
from narrowcast_backends.dispatch import Device, Dispatcher
from narrowcast_core.capabilities import Capabilities, canonical_arch
from narrowcast_core.host import Array, Arrays, Spec, Specs
from narrowcast_core.ops.op import Op

_LAST_AXES = ((1,), (1,)), ((), ())


def default_device() -> Any:
    device = jax.default_device.value
    named = device is None or isinstance(device, str)
    return jax.local_devices(backend=device)[0] if named else device


def describe(device: Any) -> Device:
    if device.platform not in ("gpu", "cuda", "rocm"):
        return Device(device.platform)
    arch = str(device.compute_capability)  # "9.0", or "gfx942".
    arch = arch if arch.startswith("gfx") else "sm" + arch.replace(".", "")
    return Device("gpu", device.local_hardware_id or 0, canonical_arch(arch))


def device_of(*arrays: Array) -> Device:
    """Where these arrays live. While tracing that is unknown, so it is the default device."""
    real = (x for x in arrays if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer))
    first = next(real, None)
    return describe(
        default_device() if first is None else next(iter(first.sharding.addressable_devices))
    )


def capabilities() -> Capabilities:
    return dispatch.current().capabilities(device_of())


class _Arithmetic:
    xp = jnp
    collectives = JaxCollectives()
    launch = staticmethod(_ffi.launch)

    def spec(self, x: Array) -> Spec:
        return Spec(x.shape, x.dtype.name)

    def specs(self, arrays: Arrays) -> Specs:
        return tuple(None if x is None else self.spec(x) for x in arrays)

    def dtype_name(self, dtype: Any) -> str:
        return str(jnp.dtype(dtype).name)

    def contiguous(self, x: Array) -> Array:
        return x

    def astype(self, x: Array, dtype: str) -> Array:
        return x.astype(dtype)

    def bitcast(self, x: Array, dtype: str) -> Array:
        # XLA would take a copy for another array, and gather it again.
        return x if x.dtype == dtype else lax.bitcast_convert_type(x, jnp.dtype(dtype))

    def constant(self, values: Sequence[Any] | float, dtype: str, like: Array) -> Array:
        return jnp.asarray(values, dtype)

    def arange(self, size: int, like: Array) -> Array:
        return jnp.arange(size, dtype=jnp.int32)

    def pad(self, x: Array, rows: int, cols: int) -> Array:
        return (
            x
            if x.shape == (rows, cols)
            else jnp.pad(x, ((0, rows - x.shape[0]), (0, cols - x.shape[1])))
        )

    def take(self, table: Array, index: Array) -> Array:
        return table.at[index.astype(jnp.int32)].get(mode="promise_in_bounds")

    def rows(self, x: Array, index: Array) -> Array:
        return x.at[index].get(mode="clip")

    def add_rows(self, x: Array, index: Array, size: int) -> Array:
        return jax.ops.segment_sum(x, index, size)

    def put(self, x: Array, index: Array, value: Array) -> Array:
        return x.at[index].set(value)

    def scan(self, step: Any, carry: Arrays, xs: Arrays) -> tuple[Arrays, Arrays]:
        varying = _partition.varying_axes(carry, xs)
        return lax.scan(step, tuple(_partition.vary(x, varying) for x in carry), xs)

    def divide(self, a: Array | float, b: Array) -> Array:
        a, b = self.settle(jnp.zeros_like(b) + a), self.settle(b)
        quotient = lax.div(a, b)
        return quotient if jax.default_backend() == "cpu" else _divide.corrected(a, b, quotient)

    def settle(self, x: Array) -> Array:
        return lax.optimization_barrier(x)

    def after(self, x: Array, other: Array) -> Array:
        return lax.optimization_barrier((x, other))[0]

    def column_sums(self, x: Array, dtype: str) -> Array:
        return x.sum(0, dtype=jnp.float32).astype(dtype)

    def sigmoid(self, x: Array) -> Array:
        return lax.logistic(x)

    def dot(self, a: Array, b: Array, dtype: str, bias: Array = None) -> Array:
        y = self._contract(a, b, _LAST_AXES[0])
        return (y if bias is None else y + bias[None]).astype(dtype)

    def _contract(self, a: Array, b: Array, axes: Any) -> Array:
        exact = lax.Precision.HIGHEST if a.dtype == jnp.float32 else None
        return lax.dot_general(a, b, (axes, ((), ())), exact, jnp.float32)

    def scaled_dot(
        self,
        a: Array,
        a_scale: Array,
        b: Array,
        b_scale: Array,
        bias: Array,
        dtype: str,
        fast: bool,
    ) -> Array:
        """XLA gives an FP8 product to the vendor's BLAS; the precision picks its accumulation."""
        precision = lax.Precision.DEFAULT if fast else lax.Precision.HIGHEST
        y = lax.dot_general(a, b, _LAST_AXES, precision, jnp.float32) * a_scale * b_scale.T
        return (y if bias is None else y + bias[None]).astype(dtype)


class _ShardHost(_Arithmetic):
    """Runs ops on one device's own arrays."""

    def __init__(self, dispatcher: Dispatcher, device: Device) -> None:
        self._dispatcher, self._device = dispatcher, device

    def __repr__(self) -> str:
        """All that decides what an op runs as, in the same words in every process."""
        dispatcher = self._dispatcher
        return repr((dispatcher.name, dispatcher.arch, dispatcher.tuned, self._device.arch))

    def run(self, op: Op, *arrays: Array) -> Arrays:
        return self._dispatcher.route(op, self.specs(arrays), self._device)(self, arrays)


class _PlainHost(_Arithmetic):
    def __repr__(self) -> str:
        return "reference"

    def run(self, op: Op, *arrays: Array) -> Arrays:
        return reference.route(op)(self, arrays)


def can_be_split() -> bool:
    """Whether XLA's partitioner has any say in what is being traced."""
    mesh = jax.sharding.get_abstract_mesh()
    return jax.device_count() > 1 and not (mesh.manual_axes and mesh.are_all_axes_manual)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def run_by_rule(
    op: Op, dispatcher: Dispatcher, device: Device, tight: bool, *arrays: Folded | None
) -> tuple[Folded | None, ...]:
    """Runs `op` on each device's shards, wherever XLA puts them. See `SplitOp` for `tight`."""
    whole, host = SplitOp.of(op, arrays, tight), _ShardHost(dispatcher, device)
    varying = _partition.varying_axes(*arrays)
    carriers = [
        _partition.vary(host.bitcast(x, place.carrier), varying)
        for x, place in zip(jax.tree.leaves(arrays), whole.operands, strict=True)
    ]
    run = _rules.partitioned(whole, host)
    if dispatcher.route(op, operand_specs(arrays, tight), device) == reference.route(op):
        found = run(*carriers)
    else:
        found = _unless_on_cpu(device, run, _rules.partitioned(whole, _PlainHost()), carriers)
    results: list[Folded | None] = [None] * whole.arity[1]
    for x, place in zip(found, whole.results, strict=True):
        results[place.index] = Folded(
            x, place.folds, False, place.dtype if place.dtype != place.carrier else None
        )
    return tuple(results)


def _unless_on_cpu(device: Device, kernels: Any, plain: Any, arrays: Sequence[Array]) -> Any:
    """A traced function may yet be given arrays that live on the CPU."""
    if device.kind == "cpu":
        return kernels(*arrays)
    return lax.platform_dependent(*arrays, cpu=plain, default=kernels)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run(op: Op, dispatcher: Dispatcher, device: Device, *arrays: Array) -> Arrays:
    host = _ShardHost(dispatcher, device)
    varying = _partition.varying_axes(*arrays)
    arrays = tuple(_partition.vary(x, varying) for x in arrays)

    def kernels(*arrays: Array) -> Arrays:
        # JAX takes the results of a custom call to be the same on every device.
        return tuple(_partition.vary(x, varying) for x in host.run(op, *arrays))

    def run(*arrays: Array) -> Arrays:
        plain = functools.partial(_PlainHost().run, op)
        if dispatcher.route(op, host.specs(arrays), device) == reference.route(op):
            # XLA partitions and batches its own operations. An empty result is a constant to JAX.
            return tuple(_partition.vary(x, varying) for x in plain(*arrays))
        if can_be_split():
            results = run_by_rule(op, dispatcher, device, False, *map(as_folded, arrays))
            return tuple(x and host.bitcast(x.array, x.dtype) for x in results)
        return _unless_on_cpu(device, kernels, plain, arrays)  # type: ignore[no-any-return]

    return _partition.automatically(run, arrays, _explicit_results(op, host.specs(arrays), arrays))  # type: ignore[no-any-return]


def _explicit_results(op: Op, specs: Specs, arrays: Arrays) -> tuple[PartitionSpec | None, ...]:
    """On Explicit mesh axes, a result is split as the first operand is, where it is as long."""
    axes, first = op.axes(specs), arrays[0]
    split = dict(
        zip(
            zip(axes.inputs[0], first.shape, strict=True),
            _partition.explicit_spec(first),
            strict=True,
        )
    )
    return tuple(
        spec and PartitionSpec(*map(split.get, zip(labels, spec.shape, strict=True)))
        for labels, spec in zip(axes.outputs, op.infer(specs), strict=True)
    )


class JaxHost(_Arithmetic):
    """Runs ops on global arrays, with batching and partitioning rules. No gradient flows."""

    def __init__(self, dispatcher: Dispatcher | None = None, device: Device | None = None) -> None:
        self._where = dispatcher, device

    def run(self, op: Op, *arrays: Array) -> Arrays:
        dispatcher, device = self._where
        where = dispatcher or dispatch.current(), device or device_of(*arrays)
        return _run(op, *where, *lax.stop_gradient(arrays))  # type: ignore[no-any-return]


HOST = JaxHost()


def bench(dispatcher: Dispatcher, device: Device) -> first_use.Bench:
    return first_use.Bench(JaxHost(dispatcher, device), jnp.asarray, jax.jit)


def vouch(dispatcher: Dispatcher, device: Device, plan: Any, grouped: bool = False) -> None:
    """For a plan that has been admitted, or None."""
    products = tuple(plan.products()) if plan else ()
    first_use.vouch(dispatcher, device, bench(dispatcher, device), products, grouped)
