"""A stack of matrices that are alike: as arrays with a leading axis, or in parts, one by one."""

from narrowcast_core.host import Array, Arrays, Host, Spec, Specs

STORED = 3
"""The arrays of a member: its codes, scales and tensor scale; or its values, and two None."""


def stacked(count: int, specs: Specs) -> Specs:
    return tuple(spec and Spec((count, *spec.shape), spec.dtype) for spec in specs)


def in_parts(specs: Specs) -> bool:
    return specs[0] is not None and len(specs[0].shape) == 2


def members(specs: Specs, each: int = STORED) -> tuple[int, Specs]:
    """How many there are, and the `each` arrays of one."""
    first = specs[0]
    if in_parts(specs):
        count, one = len(specs) // each, specs[:each]
        if specs == one * count:
            return count, one
    elif first and len(first.shape) == 3:
        one = tuple(spec and Spec(spec.shape[1:], spec.dtype) for spec in specs[:each])
        if specs == stacked(first.shape[0], one):
            return first.shape[0], one
    raise ValueError(f"the groups' matrices must be alike; got {sorted(set(map(str, specs)))}")


def whole(host: Host, arrays: Arrays, each: int = STORED) -> Arrays:
    """With a leading axis."""
    if arrays[0].ndim == 3:
        return arrays

    def stack(parts: Arrays) -> Array:
        dtype = host.spec(parts[0]).dtype
        carrier = "uint8" if dtype.startswith("float8") else dtype
        return host.bitcast(host.xp.stack([host.bitcast(x, carrier) for x in parts]), dtype)

    return tuple(None if arrays[i] is None else stack(arrays[i::each]) for i in range(each))


def pick(host: Host, arrays: Arrays, index: Array) -> Arrays:
    return tuple(None if x is None else host.rows(x, index) for x in arrays)


def zeros(host: Host, shape: tuple[int, ...], like: Array) -> Array:
    return host.xp.tile(host.constant(0.0, "float32", like), shape)
