"""Reading a text file that a person saved."""

import json
import logging
from pathlib import Path

from bs4 import UnicodeDammit

from ..errors import require

logger = logging.getLogger(__name__)


def read_text(path: Path) -> str:
    """The text of a file in UTF-8, UTF-16, UTF-32 or Windows-1252."""
    content = path.read_bytes()
    encodings = [json.detect_encoding(content), "cp1252"]
    decoded = UnicodeDammit(content, known_definite_encodings=encodings)
    require(not content or decoded.original_encoding in encodings, f"{path} is in no known encoding. Save it as UTF-8.")
    if decoded.original_encoding == "cp1252":
        logger.warning("%s is not UTF-8, so it is read as Windows-1252.", path.name)
    return (decoded.unicode_markup or "").rstrip("\x1a")
