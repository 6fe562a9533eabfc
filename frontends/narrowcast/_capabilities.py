"""Capability queries, in our form and in Transformer Engine's."""

import re
from collections.abc import Callable
from typing import Literal, Protocol, overload

from narrowcast_backends import dispatch
from narrowcast_core.capabilities import Capabilities, Support, canonical_arch
from narrowcast_core.recipes import RECIPES


def capabilities(arch: str | None = None) -> Capabilities:
    """What an architecture such as "sm90" or "gfx942" can do; by default, this machine's.

    A query about this machine checks its libraries. One about a named architecture assumes them.
    """
    if arch is None:
        return dispatch.current().capabilities(dispatch.current().default_device())
    if not isinstance(arch, str):
        raise TypeError(f"arch must be a name such as 'sm90' or 'gfx942'; got {arch!r}")
    return Capabilities(canonical_arch(arch))


class Query(Protocol):
    @overload
    def __call__(self, return_reason: Literal[False] = False) -> bool: ...
    @overload
    def __call__(self, return_reason: Literal[True]) -> tuple[bool, str]: ...


def support(here: Capabilities, name: str) -> tuple[bool, str]:
    """For a recipe by its short name, or for "bf16"."""
    answer: Support = here.supports_bf16() if name == "bf16" else here.supports(RECIPES[name])
    return answer.native, answer.reason


def query(here: Callable[[], Capabilities], name: str) -> Query:
    def is_available(return_reason: bool = False) -> bool | tuple[bool, str]:
        answer = support(here(), name)
        return answer if return_reason else answer[0]

    is_available.__doc__ = f"Whether `{name}` is native here; with `return_reason`, also why not."
    return is_available  # type: ignore[return-value]


def compute_capability(arch: str) -> tuple[int, int]:
    """(9, 0) for sm90, and (9, 4) for gfx942, as PyTorch reports them; (0, 0) without a GPU."""
    parts = re.fullmatch(r"sm(\d+)(\d)", arch) or re.fullmatch(r"gfx(\d+)(\d)[\da-f]", arch)
    return (int(parts[1]), int(parts[2])) if parts else (0, 0)
