"""Reading a text file that a person saved."""

import json
import logging
import re
from pathlib import Path

from bs4 import UnicodeDammit

from ..errors import require

logger = logging.getLogger(__name__)


def read_text(path: Path, encoding: str | None = None) -> str:
    """The text of a file in `encoding` or, without one, in UTF-8, UTF-16, UTF-32 or Windows-1252."""
    content = path.read_bytes()
    encodings = [encoding.lower()] if encoding else [json.detect_encoding(content), "cp1252"]
    decoded = UnicodeDammit(content, known_definite_encodings=encodings)
    require(
        not content or (decoded.original_encoding in encodings and not decoded.contains_replacement_characters),
        f"{path} is not in {encoding or 'Unicode or Windows-1252'}. Save it as UTF-8 or, for a table, set encoding.",
    )
    text = (decoded.unicode_markup or "").rstrip("\x1a")
    if (
        not encoding
        and decoded.original_encoding == "cp1252"
        and (word := re.search(r"\w{0,20}[^\0-\x7f]+\w{0,20}", text))
    ):
        logger.warning(
            "%s is not UTF-8, so it is read as Windows-1252, which gives %r. If that is wrong, set encoding.",
            path.name,
            word[0][:40],
        )
    return text
