"""A quantized tensor's header, spelled as a key of its pytree.

Checkpointers store a tree's keys and compare them with the target's, so codes cannot be restored
under another meaning. Keys become file names, for which the header's JSON is too long:

    narrowcast1;bfloat16;256x2x512;1;transposed;e4m3,1x32,mx_round_up,0.0,none,nearest;none
"""

import functools
import json
import re
from typing import Any

from narrowcast_core.cast import Cast
from narrowcast_core.stored_format import FORMAT, VERSION, CheckpointError, Header, check_version

_START = re.compile(rf"{FORMAT}(\d{{1,9}});")
_ORDERS = "straight", "transposed"
_ROUNDINGS = "nearest", "stochastic"


def is_key(key: object) -> bool:
    return isinstance(key, str) and bool(_START.match(key))


def _spell_sizes(sizes: tuple[int, ...]) -> str:
    return "x".join(map(str, sizes))


def _spell_cast(cast: Cast | None) -> str:
    if cast is None:
        return "none"
    how = cast.scale, repr(cast.amax_epsilon), cast.hadamard or "none", _ROUNDINGS[cast.stochastic]
    return ",".join((cast.format, _spell_sizes(cast.block), *how))


@functools.lru_cache(maxsize=1024)
def to_key(header: Header) -> str:
    spec, layout, split = header
    matrix = spec.dtype, _spell_sizes(spec.shape), str(split), _ORDERS[layout.transposed]
    casts = map(_spell_cast, (layout.first, layout.second))
    return ";".join((f"{FORMAT}{VERSION}", *matrix, *casts))


def _read_sizes(text: str) -> list[int]:
    return [int(size) for size in text.split("x")] if text else []


def _read_cast(text: str) -> dict[str, Any] | None:
    if text == "none":
        return None
    element, block, scale, epsilon, hadamard, rounding = text.split(",")
    return {
        "format": element,
        "block": _read_sizes(block),
        "scale": scale,
        "amax_epsilon": float(epsilon),
        "hadamard": None if hadamard == "none" else hadamard,
        "stochastic": bool(_ROUNDINGS.index(rounding)),
    }


def from_key(key: str, name: str) -> Header:
    """`name` is what errors call the tensor."""
    start = _START.match(key)
    version = start and int(start[1])
    check_version(name, version)
    try:
        _, dtype, shape, split, order, first, second = key.split(";")
        fields = {
            "format": FORMAT,
            "version": version,
            "shape": _read_sizes(shape),
            "dtype": dtype,
            "split": int(split),
            "transposed": bool(_ORDERS.index(order)),
            "first": _read_cast(first),
            "second": _read_cast(second),
        }
    except ValueError:
        raise CheckpointError(f"{name} is damaged: its header is {key!r:.200}") from None
    return Header.decode(json.dumps(fields).encode(), name)
