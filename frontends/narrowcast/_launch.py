"""Running a user's own Triton kernel, from either framework."""

import importlib
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from narrowcast._arrays import framework_of
from narrowcast_backends.program import MAX_SIZE
from narrowcast_backends.target import Tile
from narrowcast_backends.user_kernel import UserKernel
from narrowcast_core.checks import check_choice, check_integer
from narrowcast_core.host import Spec

_DTYPES = "float32", "bfloat16", "float16", "int32", "int64", "uint8"


def _host(arrays: Mapping[str, Any]) -> Any:
    frameworks = set(map(framework_of, arrays.values()))
    if len(frameworks) != 1:
        raise TypeError(
            "a kernel's arguments must include torch tensors or JAX arrays, and not both; "
            f"got {len(arrays)} arrays"
        )
    if "jax" in frameworks:
        return importlib.import_module("narrowcast.jax._host").HOST
    return importlib.import_module("narrowcast.torch._user_kernel").HOST


def _output(host: Any, name: str, given: Any) -> Spec:
    if not (isinstance(given, tuple | list) and len(given) == 2 and isinstance(given[0], Sequence)):
        raise TypeError(f"outputs[{name!r}] must be (shape, dtype); got {given!r}")
    shape = tuple(check_integer(f"each size of {name}", n, 0, MAX_SIZE) for n in given[0])
    return Spec(shape, given[1] if isinstance(given[1], str) else host.dtype_name(given[1]))


def _source(kernel: Any) -> str:
    triton: Any = sys.modules.get("triton")
    if triton is None or not isinstance(kernel, triton.JITFunction):
        raise TypeError(
            "the kernel must be a function under @triton.jit alone, with TRITON_INTERPRET unset; "
            f"got {type(kernel).__name__}"
        )
    from narrowcast_backends.compiler import TRITON_LOCK

    with TRITON_LOCK:
        return str(kernel.cache_key)


def _bound(kernel: Any, outputs: Mapping[str, Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments that are not outputs, in the kernel's order."""
    wanted = [p for p in kernel.params if p.name not in outputs]
    given = {p.name: p.default for p in wanted if p.has_default} | arguments
    if given.keys() != {p.name for p in wanted} or not outputs.keys() <= set(kernel.arg_names):
        raise TypeError(
            f"{kernel.__name__} takes ({', '.join(kernel.arg_names)}), each once; got the outputs "
            f"({', '.join(outputs)}) and the arguments ({', '.join(arguments)})"
        )
    return {p.name: given[p.name] for p in wanted}


def launch(
    kernel: Any,
    programs: int,
    outputs: Mapping[str, tuple[Sequence[int], Any]],
    /,
    *,
    num_warps: int = 4,
    num_stages: int = 1,
    **arguments: Any,
) -> tuple[Any, ...]:
    """Runs a Triton kernel on torch tensors or JAX arrays, and returns its outputs.

    On a GPU it is compiled, and runs on the framework's stream. On the CPU it is interpreted. No
    gradient flows through it.

    Args:
        kernel: a `@triton.jit` function whose arrays come before its integers. Each array is
            contiguous. It must write the whole of each output, and nothing else.
        programs: the size of the grid, which has one axis. With 0, the outputs are zeros.
        outputs: the `(shape, dtype)` of each array that the kernel writes, by its name there.
        **arguments: the others, by name: arrays, sizes (int32, not negative), None, and for a
            `tl.constexpr` a number, a bool or a string.
    """
    if (torch := sys.modules.get("torch")) and torch.compiler.is_dynamo_compiling():
        eagerly = torch.compiler.disable(launch)
        options = {"num_warps": num_warps, "num_stages": num_stages}
        return eagerly(kernel, programs, outputs, **options, **arguments)  # type: ignore[no-any-return]
    source = _source(kernel)
    if not isinstance(outputs, Mapping) or not outputs:
        raise TypeError(f"outputs must be a dict of name to (shape, dtype); got {outputs!r}")
    check_choice("num_warps", num_warps, (1, 2, 4, 8, 16, 32))
    tile = Tile(0, 0, num_warps, check_integer("num_stages", num_stages, 1, 16))
    given, arrays, constants = _bound(kernel, outputs, arguments), {}, {}
    sizes: dict[str, int] = {}
    for parameter in kernel.params:
        value = given.get(name := parameter.name)
        if parameter.is_constexpr or (value is None and name in given):
            if name in outputs or not isinstance(value, int | float | str | None):
                raise TypeError(f"the constant {name} must be a number, a bool, a string or None")
            constants[name] = value
        elif name in outputs or framework_of(value):
            if sizes:
                raise TypeError(f"{kernel.__name__} must take {name} before {', '.join(sizes)}")
            if name in given:
                arrays[name] = value
        else:
            label = f"{name}, which is no array and no tl.constexpr,"
            sizes[name] = check_integer(label, value, 0, MAX_SIZE)
    host = _host(arrays)
    results = {name: _output(host, name, each) for name, each in outputs.items()}
    for name, spec in (*results.items(), *((name, host.spec(x)) for name, x in arrays.items())):
        check_choice(f"the dtype of {name}", spec.dtype, _DTYPES)
    count = check_integer("programs", programs, 0, MAX_SIZE)
    named: Any = (tuple(each.items()) for each in (results, sizes, constants))
    op = UserKernel(kernel, source, count, tile, tuple(arrays), *named)
    return tuple(host.run(op, *arrays.values()))
