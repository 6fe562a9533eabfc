"""Runs a Program from XLA: a ctypes function is the FFI handler, so nothing is compiled for it.

The structs mirror the start of those in xla/ffi/api/c_api.h, version 0.3.
"""

import ctypes
import functools
import hashlib
import threading
from ctypes import CFUNCTYPE, POINTER, byref, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_void_p
from typing import Any

import jax

from narrowcast_backends.runtime import Executable
from narrowcast_core.host import Arrays


def _struct(*fields: tuple[str, Any], chained: bool = True) -> Any:
    """Each opens with its size and, usually, a chain of extensions."""
    head = [("size", c_size_t), *[("extension", c_void_p)] * chained]
    return type("Struct", (ctypes.Structure,), {"_fields_": [*head, *fields]})


_Function = CFUNCTYPE(c_void_p, c_void_p)
_Version = _struct(("major", c_int), ("minor", c_int))
_Buffer = _struct(("dtype", c_int), ("data", c_void_p))
_Buffers = _struct(("count", c_int64), ("types", c_void_p), ("items", POINTER(POINTER(_Buffer))))
_StreamArguments = _struct(("context", c_void_p), ("stream", c_void_p))
_ErrorArguments = _struct(("message", c_char_p), ("code", c_int))
_Api = _struct(
    ("version", _Version),
    ("internal", c_void_p),
    ("create_error", _Function),
    ("unused", c_void_p * 3),
    ("get_stream", _Function),
)
_Frame = _struct(
    ("api", POINTER(_Api)),
    ("context", c_void_p),
    ("stage", c_int),
    ("inputs", _Buffers),
    ("outputs", _Buffers),
)
_Metadata = _struct(("version", _Version), ("traits", c_uint32), chained=False)
_Extension = _struct(("kind", c_int), ("next", c_void_p), ("to", POINTER(_Metadata)), chained=False)
_METADATA_QUERY, _COMMAND_BUFFER_COMPATIBLE, _INTERNAL_ERROR = 1, 1, 13


def _stream(frame: Any) -> int:
    arguments = _StreamArguments(ctypes.sizeof(_StreamArguments), None, frame.context)
    if frame.api[0].get_stream(byref(arguments)):
        raise RuntimeError("XLA gave no stream")
    return arguments.stream or 0


def _handle(executable: Executable, positions: list[int], address: int) -> int | None:
    """`positions` are those, in the program, of XLA's operands and then its results."""
    frame = _Frame.from_address(address)
    if (
        frame.extension
        and (query := _Extension.from_address(frame.extension)).kind == _METADATA_QUERY
    ):
        query.to[0].version = _Version(ctypes.sizeof(_Version), None, 0, 3)
        query.to[0].traits = _COMMAND_BUFFER_COMPATIBLE  # XLA may record it into a CUDA graph.
        return None
    try:
        program, runtime = executable.program, executable.runtime
        buffers = [
            side.items[i][0].data
            for side in (frame.inputs, frame.outputs)
            for i in range(side.count)
        ]
        addresses = [0] * (len(program.operands) + len(program.fresh))
        for position, buffer in zip(positions, buffers, strict=True):
            addresses[position] = buffer
        executable.run(
            runtime.active(), 0 if runtime.platform == "cpu" else _stream(frame), addresses
        )
    except BaseException as error:  # ctypes would print it, and return garbage.
        size = ctypes.sizeof(_ErrorArguments)
        arguments = _ErrorArguments(size, None, repr(error).encode(), _INTERNAL_ERROR)
        return frame.api[0].create_error(byref(arguments))  # type: ignore[no-any-return]
    return None


_handlers: dict[str, Any] = {}
"""XLA keeps only a handler's address, and has no way to unregister it."""
_lock = threading.Lock()


def launch(executable: Executable, arrays: Arrays) -> Arrays:
    program, platform = executable.program, executable.runtime.platform
    if program.table is not None:
        raise ValueError("XLA moves buffers, so it cannot run a program that tabulates addresses")
    specs = [*program.operands, *program.fresh]
    inputs = [i for i, x in enumerate(arrays) if x is not None]
    updated = [i for i in inputs if i in program.results]
    outputs = [*updated, *range(len(arrays), len(specs))]

    # Named by content, so that a cached executable finds the same program in another process.
    name = "narrowcast_" + hashlib.sha256(repr((program, platform)).encode()).hexdigest()[:24]
    with _lock:
        if name not in _handlers:
            # Now, since XLA may first call the handler while it is capturing a graph.
            for device in jax.local_devices() if platform != "cpu" else ():
                executable.bind(device.local_hardware_id or 0)
            _handlers[name] = _Function(functools.partial(_handle, executable, inputs + outputs))
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(_handlers[name]), platform)
    call = jax.ffi.ffi_call(
        name,
        [jax.ShapeDtypeStruct(*spec) for i in outputs if (spec := specs[i])],
        vmap_method="sequential",
        input_output_aliases={inputs.index(i): outputs.index(i) for i in updated},
    )
    results = dict(zip(outputs, call(*(arrays[i] for i in inputs)), strict=True))
    return tuple(None if i is None else results[i] for i in program.results)
