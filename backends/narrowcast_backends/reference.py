"""The reference backend: each op's plain implementation, in the framework, on any device."""

from narrowcast_backends.runtime import Route
from narrowcast_core.ops.op import Op


def route(op: Op) -> Route:
    return op.reference
