"""CSV and TSV files in whatever encoding and dialect they come."""

import codecs
import csv
import io
import logging
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from ...errors import UsageError, require

logger = logging.getLogger(__name__)

DELIMITERS = ",;\t|"
HEADER_SEARCH_ROWS = 50
Row = tuple[int, list[str]]


def decode(path: Path) -> str:
    content = path.read_bytes()
    head = content[:4096]
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif head.count(0) > len(head) // 8:
        encoding = "utf-16-le" if head[1::2].count(0) > head[0::2].count(0) else "utf-16-be"
    else:
        encoding = "utf-8-sig"
    try:
        return content.decode(encoding).rstrip("\x1a")
    except UnicodeDecodeError as error:
        # Valid multi-byte characters elsewhere mean damaged UTF-8, which Windows-1252 would turn into nonsense.
        if encoding == "utf-8-sig" and _is_mostly_single_byte(content):
            try:
                text = content.decode("cp1252").rstrip("\x1a")
            except UnicodeDecodeError:
                pass
            else:
                logger.warning("%s is not UTF-8, so it is read as Windows-1252.", path.name)
                return text
        line = content[: error.start].count(b"\n") + 1
        raise UsageError(
            f"{path}, row {line}: the text is not in one known encoding. Save the file as UTF-8."
        ) from None


def _is_mostly_single_byte(content: bytes) -> bool:
    text = content.decode("utf-8", errors="replace")
    broken = text.count("\ufffd")
    return len(text) - len(text.encode("ascii", errors="ignore")) - broken < broken


def _rows(text: str, delimiter: str, quoting: Any, strict: bool) -> Iterator[Row]:
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=delimiter, quoting=quoting, strict=strict, skipinitialspace=True
    )
    start = 1
    try:
        for cells in reader:
            yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(f"row {start}: {error}") from None


def read_delimited(path: Path, header_score: Callable[[list[str]], int]) -> tuple[list[Row], str]:
    """Numbered rows, and the delimiter: the one under which some early row looks most like the header."""
    text = decode(path)
    require("\0" not in text, f"{path} is not a text table. If it is a workbook, save it as .xlsx or .csv.")
    csv.field_size_limit(2**31 - 1)

    def fitness(delimiter: str) -> tuple[int, int]:
        early = [cells for _, cells in islice(_rows(text, delimiter, csv.QUOTE_MINIMAL, False), HEADER_SEARCH_ROWS)]
        widths = sorted(len(cells) for cells in early if cells) or [0]
        return max(map(header_score, early), default=0), widths[len(widths) // 2]

    delimiter = max(DELIMITERS, key=fitness)
    try:
        return list(_rows(text, delimiter, csv.QUOTE_MINIMAL, True)), delimiter
    except csv.Error as error:
        if delimiter == "\t":  # tab-separated text often has bare quotation marks
            return list(_rows(text, delimiter, csv.QUOTE_NONE, True)), delimiter
        raise UsageError(f"{path}, {error}. Close its quotation marks, and double those inside a field.") from None
