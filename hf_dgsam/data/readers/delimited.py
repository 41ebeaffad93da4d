"""CSV and TSV text in any dialect, as rows with their line numbers."""

import csv
import io
import logging
import re
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from ...errors import UsageError, require

logger = logging.getLogger(__name__)

DELIMITERS = ",;\t|"
HEADER_SEARCH_ROWS = 50
Row = tuple[int, list[str]]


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


def read_delimited(path: Path, text: str, header_score: Callable[[list[str]], int]) -> tuple[list[Row], str]:
    """Numbered rows, and the delimiter: the one under which some early row looks most like the header."""
    require("\0" not in text, f"{path} is not a text table. If it is a workbook, save it as .xlsx or .csv.")
    csv.field_size_limit(2**31 - 1)

    def fitness(delimiter: str) -> tuple[int, int]:
        early = [cells for _, cells in islice(_rows(text, delimiter, csv.QUOTE_MINIMAL, False), HEADER_SEARCH_ROWS)]
        widths = sorted(len(cells) for cells in early if cells) or [0]
        return max(map(header_score, early), default=0), widths[len(widths) // 2]

    delimiter = max(DELIMITERS, key=fitness)
    try:
        rows = list(_rows(text, delimiter, csv.QUOTE_MINIMAL, True))
        _require_no_swallowed_rows(rows, text, delimiter)
        return rows, delimiter
    except csv.Error as error:
        if delimiter != "\t":
            raise UsageError(f"{path}, {error}. Close its quotation marks, and double those inside a field.") from None
        # Tab-separated text is often written with no quoting at all.
        logger.warning("%s, %s. So its quotation marks are read as plain text.", path.name, error)
        return list(_rows(text, delimiter, csv.QUOTE_NONE, True)), delimiter


def _require_no_swallowed_rows(rows: list[Row], text: str, delimiter: str) -> None:
    """Two stray quotation marks make one field of all between them, whose lines then each look like a whole row."""
    lines = re.split(r"\r\n|\n|\r", text)
    ends = [*(number for number, _ in rows[1:]), len(lines) + 1]
    for (number, cells), end in zip(rows, ends, strict=False):
        spanned = [line.split(delimiter) for line in lines[number - 1 : end - 1] if line.strip()]
        filled = sum(bool(cell.strip()) for cell in cells)
        if len(spanned) > 1 < len(cells) and all(
            len(line) == len(cells) and sum(bool(cell.strip()) for cell in line) >= filled for line in spanned
        ):
            raise csv.Error(f"row {number}: a quotation mark there would make one row of {len(spanned)}")
