"""Wherever these tests interpret a kernel, every access is held to its buffer."""

from narrowcast_backends import dispatch

if dispatch.current().interpreted:
    from bounds import within_bounds  # noqa: F401
