"""T5's buckets: the entry of a learned table that biases a key at each offset from its query."""

import math

from narrowcast_core.host import Array, Host

_EPSILON = 2.0**-23
"""T5's. It settles the distances that fall on a boundary."""


def _by_distance(count: int, max_distance: int) -> list[int]:
    """The bucket of each distance up to `max_distance`: half exact, and half logarithmic."""
    exact = count // 2

    def far(distance: int) -> int:
        share = math.log(distance / exact + _EPSILON) / math.log(max_distance / exact)
        return min(exact + int(share * (count - exact)), count - 1)

    return [*range(exact), *map(far, range(exact, max_distance + 1))]


def buckets(host: Host, ahead: Array, total: int, max_distance: int, bidirectional: bool) -> Array:
    """Of keys that are `ahead` of their queries. If `bidirectional`, later keys get half of all."""
    xp, count = host.xp, total // 2 if bidirectional else total
    if max_distance <= count // 2:
        raise ValueError(
            f"max_distance={max_distance} must exceed {count // 2}, the distances that "
            f"num_buckets={total} tells apart exactly"
        )
    distance = xp.clip(abs(ahead) if bidirectional else -ahead, 0, max_distance)
    bucket = host.constant(_by_distance(count, max_distance), "int32", ahead)[distance]
    return bucket + count * (ahead > 0) if bidirectional else bucket
