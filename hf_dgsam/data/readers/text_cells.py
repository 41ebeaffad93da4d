"""Tables whose cells are read as text, below a header: CSV and TSV in any dialect, and Excel workbooks."""

import csv
import io
import logging
import re
import zipfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from ...common.formatting import from_csv_cell
from ...common.names import loose_key, tidy
from ...errors import UsageError, require
from .archives import require_sane_size

logger = logging.getLogger(__name__)

DELIMITERS = ",;\t|"
HEADER_SEARCH_ROWS = 50
Line = tuple[int, list[str]]
"""A row's number in its file, and its cells."""


def _header_score(cells: list[str], wanted: set[str]) -> int:
    """`wanted` are the `loose_key`s of the columns that are looked for."""
    found = {loose_key(cell) for cell in cells if len(cell) < 200}
    return 2 * len(wanted & found) + bool(found & {"text", "image", "path"})


def _rows(text: str, delimiter: str, strict: bool = True, has_quotes: bool = True) -> Iterator[Line]:
    file, quote = io.StringIO(text, newline=""), '"' if has_quotes else None
    reader = csv.reader(file, delimiter=delimiter, quotechar=quote, strict=strict, skipinitialspace=True)
    start = 1
    try:
        for cells in reader:
            yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(f"row {start}: {error}") from None


def read_delimited(path: Path, text: str, wanted: set[str]) -> tuple[list[Line], str]:
    """Numbered rows, and the delimiter: the one under which some early row looks most like the header."""
    require("\0" not in text, f"{path} is not a text table. If it is a workbook, save it as .xlsx or .csv.")
    csv.field_size_limit(2**31 - 1)

    def fitness(delimiter: str) -> tuple[int, int]:
        early = [cells for _, cells in islice(_rows(text, delimiter, strict=False), HEADER_SEARCH_ROWS)]
        widths = sorted(len(cells) for cells in early if cells) or [0]
        return max((_header_score(cells, wanted) for cells in early), default=0), widths[len(widths) // 2]

    delimiter = max(DELIMITERS, key=fitness)
    try:
        rows = list(_rows(text, delimiter))
        _require_no_swallowed_rows(rows, delimiter)
        return rows, delimiter
    except csv.Error as error:
        if delimiter != "\t":
            raise UsageError(f"{path}, {error}. Close its quotation marks, and double those inside a field.") from None
        # Tab-separated text is often written with no quoting at all.
        logger.warning("%s, %s. So its quotation marks are read as plain text.", path.name, error)
        return list(_rows(text, delimiter, has_quotes=False)), delimiter


def _require_no_swallowed_rows(rows: list[Line], delimiter: str) -> None:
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


def read_workbook(path: Path, wanted: set[str]) -> list[Line]:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            require_sane_size(archive, path)
        workbook = openpyxl.load_workbook(path, read_only=True, data_only=True)
        try:
            sheets = {sheet.title: _sheet_rows(sheet) for sheet in workbook.worksheets}
        finally:
            workbook.close()
    except (zipfile.BadZipFile, KeyError, SyntaxError, OSError) as error:
        raise UsageError(f"{path} is not a readable workbook ({error}). Save it again as .xlsx or .csv.") from error
    scores = {
        title: max(_header_score(cells, wanted) for _, cells in rows[:HEADER_SEARCH_ROWS])
        for title, rows in sheets.items()
        if rows
    }
    best = [title for title, score in scores.items() if score == max(scores.values())]
    require(len(best) <= 1, f"{path} has several sheets that could be the table: {best}. Keep the rows on one.")
    return sheets[best[0]] if best else []


def _sheet_rows(sheet: Any) -> list[Line]:
    sheet.reset_dimensions()  # some writers state a wrong size, which would cut rows off
    return [(number, [_cell_text(cell) for cell in row]) for number, row in enumerate(sheet.iter_rows(), start=1)]


def _cell_text(cell: Any) -> str:
    if cell.value is None or cell.data_type == "e":
        return ""
    if type(cell.value) is int and re.fullmatch(r"0+", cell.number_format or ""):
        return str(cell.value).zfill(len(cell.number_format))  # as the sheet shows it
    return str(cell.value)


def below_header(
    path: Path, rows: list[Line], wanted: set[str], delimiter: str, keeps_blanks: bool
) -> tuple[pa.Table, list[int]]:
    """And the rows' numbers. With one column, a blank line between two rows is a row, which `keeps_blanks` keeps."""
    blank = [(number, [""]) for number, cells in rows if not any(cell.strip() for cell in cells)]
    quoted = {number for number, cells in rows if delimiter and cells == [""]}
    rows = [(number, cells) for number, cells in rows if any(cell.strip() for cell in cells)]
    require(rows, f"{path} is empty.")
    early = rows[:HEADER_SEARCH_ROWS]
    # Among equals the first wins, but a lone cell is a title.
    top = max(range(len(early)), key=lambda i: (_header_score(early[i][1], wanted), sum(map(bool, early[i][1])) > 1))
    header, rows = [tidy(name) for name in rows[top][1]], rows[top + 1 :]
    require(rows, f"{path} has a header but no rows.")
    if keeps_blanks and len(header) == 1:
        last = max(rows[-1][0], *quoted, 0)
        rows = sorted([*rows, *(row for row in blank if early[top][0] < row[0] <= last)])
    width = max((place for place, name in enumerate(header) if name), default=0) + 1
    for number, cells in rows:
        if any(cell.strip() for cell in cells[len(header) :]) or (delimiter and len(cells) < width):
            raise UsageError(
                f"{path}, row {number}: {len(cells)} fields, but the header has {len(header)}. "
                "Complete the row, or put quotation marks round a field that holds the delimiter."
            )
        if [tidy(cell) for cell in cells[:width]] == header[:width]:
            raise UsageError(f"{path}, row {number}: the header appears again. Remove that row.")

    columns: dict[str, list[str]] = {}
    for place, name in enumerate(header):
        values = [cells[place] if place < len(cells) else "" for _, cells in rows]
        if name or any(value.strip() for value in values):
            require(name not in columns, f"{path} has two columns called {name!r}. Rename one.")
            columns[name or f"column_{place + 1}"] = values
    if header[0] == "row" and "prediction" in header:  # as `predict` writes it
        columns = {from_csv_cell(name): list(map(from_csv_cell, values)) for name, values in columns.items()}
    return pa.table(columns), [number for number, _ in rows]
