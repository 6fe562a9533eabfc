"""The text to train on, as bytes of UTF-8."""

import codecs
import unicodedata
from pathlib import Path

MAX_BYTES = 256 << 20
_MARKS = (  # UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def builtin() -> bytes:
    """Python's language reference."""
    from pydoc_data.topics import topics

    return "\n".join(topics[name] for name in sorted(topics)).encode()


def read(path: Path) -> bytes:
    """The same bytes however the text was saved: in any Unicode encoding, with any line ends."""
    name = repr(str(path))
    try:
        with path.open("rb") as file:
            too_big = path.stat().st_size > MAX_BYTES
            raw = b"" if too_big else file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ValueError(
            f"cannot read --text {name}: {error.strerror}; give a text file"
        ) from error
    if too_big or len(raw) > MAX_BYTES:
        raise ValueError(
            f"--text {name} is over the limit of {MAX_BYTES >> 20} MiB; give a part of it"
        )
    encoding = next((encoding for mark, encoding in _MARKS if raw.startswith(mark)), "utf-8-sig")
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        raise ValueError(
            f"--text {name} is not {error.encoding.upper()} text (byte {error.start}); "
            "save it as UTF-8"
        ) from error
    if "\0" in text:
        raise ValueError(
            f"--text {name} holds NUL bytes, so it is binary, or UTF-16 without a byte-order mark; "
            "save it as UTF-8"
        )
    text = text.replace("\r\n", "\n").replace("\r", "\n").rstrip()
    return unicodedata.normalize("NFC", text).encode()
