"""Excel workbooks, as numbered rows of text."""

import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...errors import UsageError, require
from .archives import require_sane_size
from .delimited import HEADER_SEARCH_ROWS, Row


def read_workbook(path: Path, header_score: Callable[[list[str]], int]) -> list[Row]:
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
        title: max(header_score(cells) for _, cells in rows[:HEADER_SEARCH_ROWS])
        for title, rows in sheets.items()
        if rows
    }
    best = [title for title, score in scores.items() if score == max(scores.values())]
    require(len(best) <= 1, f"{path} has several sheets that could be the table: {best}. Keep the rows on one.")
    return sheets[best[0]] if best else []


def _sheet_rows(sheet: Any) -> list[Row]:
    sheet.reset_dimensions()  # some writers state a wrong size, which would cut rows off
    return [(number, [_cell_text(cell) for cell in row]) for number, row in enumerate(sheet.iter_rows(), start=1)]


def _cell_text(cell: Any) -> str:
    if cell.value is None or cell.data_type == "e":
        return ""
    if type(cell.value) is int and re.fullmatch(r"0+", cell.number_format or ""):
        return str(cell.value).zfill(len(cell.number_format))  # as the sheet shows it
    return str(cell.value)
