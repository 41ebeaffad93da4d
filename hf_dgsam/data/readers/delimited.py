"""CSV and TSV files in whatever encoding and dialect they come."""

import csv
import io
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from ...common.text_files import read_text
from ...errors import UsageError, require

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


def read_delimited(path: Path, header_score: Callable[[list[str]], int]) -> tuple[list[Row], str]:
    """Numbered rows, and the delimiter: the one under which some early row looks most like the header."""
    text = read_text(path)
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
