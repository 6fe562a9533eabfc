"""The stored format: its version, and the header that says what a quantized tensor's arrays mean.

A header is JSON, padded with spaces. Every version keeps that, and the keys "format" and "version",
so that a newer one is always known as such. docs/checkpoints.md specifies the rest. Whatever is
written here must be read for ever: change it only together with `VERSION`.
"""

from __future__ import annotations

import json
from collections.abc import Collection
from typing import Any, NamedTuple

from narrowcast_core.cast import Cast
from narrowcast_core.checks import check_choice, check_flag, check_integer
from narrowcast_core.formats import FLOAT_MAX
from narrowcast_core.host import Spec, Specs
from narrowcast_core.layout import Layout
from narrowcast_core.quantized import Quantized, as_matrix

VERSION = 1
FORMAT = "narrowcast"
HEADER_BYTES = 512
"""Loaders that fill arrays in place need their shapes first, so headers are of one size."""
ARRAYS = "codes", "scales", "tensor_scale", "second_codes", "second_scales", "second_tensor_scale"
"""The names of `Quantized._stored`."""

_LIMIT = 1 << 16
_FIELDS = "format", "version", "shape", "dtype", "split", "transposed", "first", "second"
_CAST_FIELDS = "format", "block", "scale", "amax_epsilon", "hadamard", "stochastic"


class CheckpointError(ValueError, RuntimeError):
    """What was stored is damaged, is too new, or does not fit what it is loaded into.

    It is also a RuntimeError, which is what PyTorch raises for a state dict that does not fit.
    """


def check_version(name: str, version: object) -> None:
    if type(version) is not int or version < 1:
        raise CheckpointError(f"{name} is damaged: its format version is {version!r:.40}")
    if version > VERSION:
        raise CheckpointError(
            f"{name} is in version {version} of narrowcast's stored format, and this release "
            f"reads up to version {VERSION}; upgrade narrowcast to load it"
        )


def parse(name: str, text: str | bytes) -> dict[str, Any]:
    """A JSON object that names our format, in a version that can be read."""
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{name} is truncated or damaged: {error}") from None
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise CheckpointError(f"{name} was not written by narrowcast: it begins {text[:40]!r}")
    check_version(name, fields.get("version"))
    return fields


class Header(NamedTuple):
    """All of a `Quantized` but its arrays."""

    spec: Spec
    layout: Layout
    split: int = -1

    @staticmethod
    def of(q: Quantized) -> Header:
        return Header(q._spec, q._layout, q._split)

    def stored(self) -> Specs:
        """What the arrays must be, in the order of `ARRAYS`."""
        return self.layout.stored(*as_matrix(self.spec.shape, self.split))

    def encode(self) -> bytes:
        shape, layout = [int(size) for size in self.spec.shape], self.layout
        first, second = (
            cast and {field: getattr(cast, field) for field in _CAST_FIELDS}
            for cast in (layout.first, layout.second)
        )
        values = FORMAT, VERSION, shape, self.spec.dtype, self.split, layout.transposed
        fields = dict(zip(_FIELDS, (*values, first, second), strict=True))
        return json.dumps(fields, separators=(",", ":")).encode().ljust(HEADER_BYTES)

    @staticmethod
    def decode(data: bytes, name: str = "the header") -> Header:
        """`name` is what errors call it."""
        if len(data) > _LIMIT:
            raise CheckpointError(f"{name} is damaged: {len(data)} bytes are too many for a header")
        fields = parse(name, data)
        try:
            return _header(**_exactly(fields, _FIELDS))
        except (TypeError, ValueError) as error:
            raise CheckpointError(f"{name} is damaged: {error}") from None


def _exactly(fields: Any, names: Collection[str]) -> dict[str, Any]:
    """A field that is unknown could change what the others mean."""
    if not isinstance(fields, dict) or fields.keys() != set(names):
        raise ValueError(f"expected the fields {', '.join(names)}; got {fields!r:.200}")
    return fields


def _header(
    shape: Any, dtype: Any, split: Any, transposed: Any, first: Any, second: Any, **_: Any
) -> Header:
    if not isinstance(shape, list):
        raise ValueError(f"shape must be a list; got {shape!r}")
    sizes = tuple(check_integer("each size in shape", size, 0, 2**63 - 1) for size in shape)
    check_choice("dtype", dtype, FLOAT_MAX)
    check_integer("split", split, -max(len(sizes), 1), len(sizes))
    check_flag("transposed", transposed)
    other = None if second is None else Cast(**_exactly(second, _CAST_FIELDS))
    layout = Layout(Cast(**_exactly(first, _CAST_FIELDS)), other, transposed)
    return Header(Spec(sizes, dtype), layout, split)
