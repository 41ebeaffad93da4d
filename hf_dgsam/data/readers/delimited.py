"""CSV and TSV text in any dialect, as rows with their line numbers."""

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
        _require_no_swallowed_rows(rows, delimiter)
        return rows, delimiter
    except csv.Error as error:
        if delimiter != "\t":
            raise UsageError(f"{path}, {error}. Close its quotation marks, and double those inside a field.") from None
        # Tab-separated text is often written with no quoting at all.
        logger.warning("%s, %s. So its quotation marks are read as plain text.", path.name, error)
        return list(_rows(text, delimiter, csv.QUOTE_NONE, True)), delimiter


def _require_no_swallowed_rows(rows: list[Row], delimiter: str) -> None:
    """Two stray quotation marks make one field of all between them, with the other columns' values inside it."""
    suspects = [
        (number, cells, place)
        for number, cells in rows
        for place, cell in enumerate(cells)
        if cell.count(delimiter) >= len(cells) - 1 > 0 and ("\n" in cell or "\r" in cell)
    ]
    known = {(place, cell) for _, cells in rows for place, cell in enumerate(cells) if cell} if suspects else set()
    for number, cells, own in suspects:
        lines = cells[own].splitlines()
        pieces = {piece for line in lines for piece in line.split(delimiter)}
        recognised = sum(
            any((place, piece) in known for piece in pieces) for place in range(len(cells)) if place != own
        )
        # Running text rarely holds tabs, so with them the shape alone is enough.
        fits_exactly = cells[own].count(delimiter) == (len(lines) - 1) * (len(cells) - 1) and all(pieces)
        if recognised >= min(2, len(cells) - 1) or (delimiter == "\t" and fits_exactly):
            raise csv.Error(f"row {number}: a quotation mark there would make one row of {len(lines)}")
