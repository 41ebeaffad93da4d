"""Reading a text file that a person saved."""

import codecs
import json
import logging
import re
from contextlib import suppress
from pathlib import Path

from ..errors import UsageError, require

logger = logging.getLogger(__name__)

MAX_BYTES = 4 * 2**30
WITH_BYTE_ORDER_MARK = ("utf-8-sig", "utf-16", "utf-32")
DOS_END_OF_FILE = "\x1a"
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
    detected = json.detect_encoding(content)  # which also knows UTF-16 and UTF-32 without a byte order mark
    if not encoding or detected in WITH_BYTE_ORDER_MARK:
        with suppress(UnicodeError):
            return content.decode(detected).rstrip(DOS_END_OF_FILE)
    try:
        text = content.removeprefix(codecs.BOM_UTF8).decode(encoding or "cp1252").rstrip(DOS_END_OF_FILE)
    except (UnicodeError, LookupError):
        raise UsageError(
            f"{path} is not in {encoding or 'Unicode or Windows-1252'}. Save it as UTF-8 or, for a table, set encoding."
        ) from None
    if not encoding and (word := re.search(r"\w{0,20}[^\0-\x7f]+\w{0,20}", text)):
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
