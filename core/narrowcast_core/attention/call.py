"""The description of an attention call, and the checks of its arguments."""

import operator
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

from narrowcast_core.checks import check_choice
from narrowcast_core.host import Array, check_float

UNBOUNDED = -1
BIAS_TYPES = "no_bias", "pre_scale_bias", "post_scale_bias", "alibi"
SOFTMAX_TYPES = "vanilla", "off-by-one", "learnable"


class MaskType(NamedTuple):
    padding: bool = False
    causal: bool = False
    bottom_right: bool = False
    arbitrary: bool = False


MASK_TYPES = {
    "no_mask": MaskType(),
    "causal": MaskType(causal=True),
    "causal_bottom_right": MaskType(causal=True, bottom_right=True),
    "padding": MaskType(padding=True),
    "padding_causal": MaskType(padding=True, causal=True),
    "padding_causal_bottom_right": MaskType(padding=True, causal=True, bottom_right=True),
    "arbitrary": MaskType(arbitrary=True),
}
_SPELLINGS = {name: name for name in MASK_TYPES} | {
    "causal_padding": "padding_causal",
    "causal_padding_bottom_right": "padding_causal_bottom_right",
    "causal_bottom_right_padding": "padding_causal_bottom_right",
}


class Call(NamedTuple):
    """All that is static about one call, apart from its batch size and lengths."""

    dtype: str
    heads: int
    groups: int
    key_size: int
    value_size: int
    scale: float = 1.0
    left: int = UNBOUNDED
    """How many keys before its own position a query sees."""
    right: int = UNBOUNDED
    """How many after. A causal mask is 0."""
    bottom_right: bool = False
    """Whether a sequence's last query lines up with its last key, rather than first with first."""
    sequences: str = "whole"
    """A row is one sequence ("whole"), one with padding ("padded"), or several ("packed"); or its
    queries continue from earlier keys ("cached")."""
    square: bool = False
    """Whether each sequence is known to have as many keys as queries: the alignments then agree."""
    masked: bool = False
    """Whether there is a mask of any pattern."""
    bias: str = "no_bias"
    sinks: bool = False
    dropout: float = 0.0
    max_logit: bool = False
    empty: bool = False
    """Whether there are no queries or no keys."""
    partial: bool = False
    """Whether it runs block by block, each giving its log-sum-exp."""
    fp8: str = ""
    """The element format of its products, if the recipe asks for FP8."""
    fp8_output: bool = False
    """Whether FP8 attention saves its output as codes too."""

    @property
    def banded(self) -> bool:
        """Whether position decides what a query sees."""
        return self.left != UNBOUNDED or self.right != UNBOUNDED

    @property
    def causal(self) -> bool:
        """Whether the band is the causal mask, and no narrower."""
        return self.left == UNBOUNDED and self.right == 0

    @property
    def bias_array(self) -> bool:
        return self.bias in ("pre_scale_bias", "post_scale_bias")


def check_mask_type(name: Any) -> MaskType:
    """Takes Transformer Engine's older spellings too, such as "causal,padding"."""
    spelling = name.replace(",", "_") if isinstance(name, str) else ""
    if spelling not in _SPELLINGS:
        check_choice("attn_mask_type", name, MASK_TYPES)
    return MASK_TYPES[_SPELLINGS[spelling]]


def check_window(window: Any, mask: MaskType) -> tuple[int, int]:
    """The band that a window and a mask type leave together."""
    if window is None:
        return UNBOUNDED, 0 if mask.causal else UNBOUNDED
    if (
        not isinstance(window, Sequence)
        or len(window) != 2
        or any(isinstance(n, bool) or not isinstance(n, Integral) or int(n) < -1 for n in window)
    ):
        raise ValueError(
            "window_size must be (left, right), each a number of keys or -1 for no limit; "
            f"got {window!r}"
        )
    # Any wider, and a position plus the window might not fit in 32 bits.
    left, right = (operator.index(n) if n < 2**30 else UNBOUNDED for n in window)
    return left, 0 if mask.causal else right


def check_dropout(name: str, rate: Any) -> float:
    if isinstance(rate, bool) or not isinstance(rate, Real) or not 0 <= float(rate) < 1:
        raise ValueError(f"{name} must be at least 0 and less than 1; got {rate!r}")
    return float(rate)


def check_scale(name: str, scale: Any, key_size: int) -> float:
    if scale is None:
        return float(key_size**-0.5)
    if isinstance(scale, bool) or not isinstance(scale, Real) or not abs(float(scale)) < 1e38:
        raise ValueError(f"{name} must be a finite number, or None for 1/sqrt(size); got {scale!r}")
    return float(scale)


def check_dtypes(query: str, key: str, value: str) -> None:
    check_float("the query", query)
    if not query == key == value:
        raise TypeError(
            f"the query, key and value must have one dtype; got {query}, {key} and {value}"
        )


def check_shapes(
    layout: str, query: Sequence[int], key: Sequence[int], value: Sequence[int]
) -> None:
    """`layout` has a letter for each axis, such as "sbhd"."""
    if not len(query) == len(key) == len(value) == len(layout):
        problem = f"each must have the {len(layout)} axes of {layout!r}"
    elif key[:-1] != value[:-1]:
        problem = "the key and the value must agree on all but the last axis"
    elif query[-1] != key[-1] or not key[-1]:
        problem = "the heads of the query and the key must have one size, above 0"
    elif not query[-2] or not key[-2] or query[-2] % key[-2]:
        problem = "the query's heads must be a multiple of the key's"
    elif "b" in layout and query[layout.index("b")] != key[layout.index("b")]:
        problem = f"they must have one batch size, in the layout {layout!r}"
    else:
        return
    raise ValueError(
        f"got a query, key and value of shapes {tuple(query)}, {tuple(key)} and {tuple(value)}, "
        f"but {problem}"
    )


def check_broadcast(name: str, shape: Sequence[int], full: Sequence[int]) -> tuple[int, ...]:
    """`shape` with leading ones, if it broadcasts to the logits' shape."""
    grown = (1,) * (len(full) - len(shape)) + tuple(shape)
    if len(grown) > len(full) or any(n != 1 and n != m for n, m in zip(grown, full, strict=True)):
        raise ValueError(
            f"{name} must broadcast to [batch, heads, queries, keys] = {list(full)}; "
            f"got {list(shape)}"
        )
    return grown


def check_bias(type_name: str, bias_type: Any, name: str, given: bool) -> None:
    check_choice(type_name, bias_type, BIAS_TYPES)
    if given and bias_type in ("no_bias", "alibi"):
        raise ValueError(
            f"{name} was given, but {type_name}={bias_type!r} does not use it; "
            "choose 'post_scale_bias' or 'pre_scale_bias'"
        )
    if not given and bias_type not in ("no_bias", "alibi"):
        raise ValueError(f"{type_name}={bias_type!r} needs {name}; pass it, or choose 'no_bias'")


def alibi_slopes(head: Array) -> Array:
    """A geometric series for the largest power of two; other heads fall between its terms.

    `head` counts the heads from 0 on the device: a copy from the host would break a CUDA graph.
    """
    base = 1 << (operator.index(head.shape[0]).bit_length() - 1)
    return 2.0 ** ((head + 1 - (head >= base) * (base + 0.5)) * (-8 / base))
