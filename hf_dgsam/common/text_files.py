"""Reading a text file that a person saved."""

import json
import logging
import re
from pathlib import Path

from bs4 import UnicodeDammit

from ..errors import require

logger = logging.getLogger(__name__)

MAX_BYTES = 4 * 2**30
OTHER_SCRIPT = re.compile(r"[\xc0-\xff]{3,}")
"""In Windows-1252, Cyrillic or Greek is mostly such runs, where a Western language has single accents."""


def _read_bytes(path: Path) -> bytes:
    require(path.stat().st_size <= MAX_BYTES, f"{path} is above the limit of 4 GiB. Split it, or save it as Parquet.")
    return path.read_bytes()


def read_ascii(path: Path) -> str:
    """A file's ASCII characters, in any encoding: enough to tell its format."""
    return _read_bytes(path).decode("ascii", "ignore").replace("\0", "")


def read_text(path: Path, encoding: str | None = None) -> str:
    """The text of a file in `encoding` or, without one, in UTF-8, UTF-16, UTF-32 or Windows-1252."""
    content = _read_bytes(path)
    # A byte order mark comes before these. The first is for UTF-16 without one, and is otherwise UTF-8.
    decoded = UnicodeDammit(
        content, user_encodings=[encoding] if encoding else [json.detect_encoding(content), "cp1252"]
    )
    used = decoded.original_encoding or "utf-8"
    is_expected = used == encoding or (
        decoded.detector.sniffed_encoding if encoding else used.startswith(("utf", "cp1252"))
    )
    require(
        not content or (is_expected and not decoded.contains_replacement_characters),
        f"{path} is not in {encoding or 'Unicode or Windows-1252'}. Save it as UTF-8 or, for a table, set encoding.",
    )
    text = (decoded.unicode_markup or "").rstrip("\x1a")
    if not encoding and used == "cp1252" and (word := re.search(r"\w{0,20}[^\0-\x7f]+\w{0,20}", text)):
        require(
            2 * sum(map(len, OTHER_SCRIPT.findall(text))) <= len(text) - len(text.encode("ascii", "ignore")),
            f"{path} is not UTF-8, and as Windows-1252 it gives {word[0][:40]!r}. Save it as UTF-8 or, for a table, "
            "set encoding, such as to cp1251 for Russian.",
        )
        logger.warning(
            "%s is not UTF-8, so it is read as Windows-1252, which gives %r. If that is wrong, set encoding.",
            path.name,
            word[0][:40],
        )
    return text
