"""The header of a stored quantized tensor."""

import json

import pytest

from narrowcast_core.cast import Cast
from narrowcast_core.host import Spec
from narrowcast_core.layout import Layout
from narrowcast_core.stored_format import HEADER_BYTES, CheckpointError, Header
from support import RECIPES, every_recipe

FIELDS = json.loads(Header(Spec((4, 8), "float32"), Layout(Cast("e4m3"))).encode())


@every_recipe
def test_a_header_reads_back(name):
    for plan in RECIPES[name].plan(), RECIPES[name].plan().as_fnuz():
        header = Header(Spec((3, 5, 7), "bfloat16"), Layout.of_weight(plan, True).flipped(), 1)
        assert Header.decode(header.encode()) == header


def test_headers_are_of_one_size():
    longest = Cast("e4m3fnuz", (2**31 - 1,) * 2, "float32", 1e-12 / 3, hadamard="signed")
    header = Header(Spec((2**31,) * 6, "bfloat16"), Layout(longest, longest))
    assert len(header.encode()) == HEADER_BYTES


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2, "more": 1}, "w is in version 2 .* upgrade narrowcast"),
        ({"version": True}, "format version is True"),
        ({"format": "other"}, "not written by narrowcast"),
        ({"more": 1}, "expected the fields"),
        ({"shape": [4, -8]}, "got -8"),
        ({"dtype": "int8"}, "got 'int8'"),
        ({"split": 3}, "got 3"),
        ({"first": None}, "expected the fields"),
        ({"second": FIELDS["first"] | {"format": "e3m4"}}, "got 'e3m4'"),
    ],
)
def test_a_faulty_header_is_refused(change, message):
    with pytest.raises(CheckpointError, match=message):
        Header.decode(json.dumps(FIELDS | change).encode(), "w")


def test_bytes_that_are_no_header_are_refused():
    for data in b"", b"\xff" * 512, json.dumps(FIELDS).encode()[:60], b"[" * 9999, b" " * 10**5:
        with pytest.raises(CheckpointError, match="damaged"):
            Header.decode(data)
