"""CSV, TSV, Excel, JSON Lines and Parquet tables. Names stay text: `NA` is a domain, and `01` is not `1`."""

import json
import logging
import re
import zipfile
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ...common.names import find_name, loose_key, tidy
from ...common.text_files import read_text
from ...errors import UsageError, require
from ..raw import ColumnNames, RawData, dataset_from
from .archives import require_sane_size
from .delimited import HEADER_SEARCH_ROWS, Row, read_delimited
from .numbers import ambiguity_message, ambiguous_number, parse_number

logger = logging.getLogger(__name__)

SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".xlsx", ".xlsm", ".jsonl", ".ndjson", ".json", ".parquet")
MISSING_NUMBER = {"", "na", "n/a", "nan", "null", "none", "#n/a"}


def read_table(path: Path, names: ColumnNames) -> RawData:
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        try:
            table = pq.read_table(path)
        except pa.ArrowException as error:
            raise UsageError(f"{path} is not a readable Parquet file: {error}") from error
        return RawData(dataset_from(table), str(path), lambda row: f"row {row + 1}", path.parent)
    if suffix in (".jsonl", ".ndjson", ".json"):
        return _read_json(path, names)

    wanted = {loose_key(name) for name in (names.domain, names.label, names.text, names.image) if name}

    def header_score(cells: list[str]) -> int:
        found = {loose_key(cell) for cell in cells if len(cell) < 200}
        return 2 * len(wanted & found) + bool(found & {"text", "image", "path"})

    if suffix in (".xlsx", ".xlsm"):
        rows, delimiter = _read_workbook(path, header_score), ""
    else:
        rows, delimiter = read_delimited(path, header_score)
    rows = [(number, cells) for number, cells in rows if any(cell.strip() for cell in cells)]
    require(rows, f"{path} is empty.")
    early = rows[:HEADER_SEARCH_ROWS]
    # Among equals the first wins, but a lone cell is a title.
    top = max(range(len(early)), key=lambda i: (header_score(early[i][1]), sum(map(bool, early[i][1])) > 1))
    return _from_rows(path, rows[top][1], rows[top + 1 :], names, delimiter)


def _from_rows(path: Path, header: list[str], rows: list[Row], names: ColumnNames, delimiter: str) -> RawData:
    header = [tidy(name) for name in header]
    require(rows, f"{path} has a header but no rows.")
    width = max(place for place, name in enumerate(header) if name) + 1
    for number, cells in rows:
        if any(cell.strip() for cell in cells[len(header) :]) or (delimiter and len(cells) < width):
            raise UsageError(
                f"{path}, row {number}: {len(cells)} fields, but the header has {len(header)}. "
                "Complete the row, or put quotation marks round a field that holds the delimiter."
            )
        if [tidy(cell) for cell in cells[:width]] == header[:width]:
            raise UsageError(f"{path}, row {number}: the header appears again. Remove that row.")

    numbers = [number for number, _ in rows]
    columns: dict[str, list[str]] = {}
    for place, name in enumerate(header):
        values = [cells[place] if place < len(cells) else "" for _, cells in rows]
        if name or any(value.strip() for value in values):
            require(name not in columns, f"{path} has two columns called {name!r}. Rename one.")
            columns[name or f"column_{place + 1}"] = values

    decimal_comma = delimiter == ";"
    as_text = _text_columns(list(columns), names)
    arrays = {}
    for name, values in columns.items():
        arrays[name] = pa.array(values, pa.string()) if name in as_text else _typed(values)
        if (
            name not in as_text
            and pa.types.is_string(arrays[name].type)
            and (row := _first_non_number(values)) is not None
        ):
            logger.warning(
                "%s, row %d: %r is not a number, so the column %r is read as text.",
                path,
                numbers[row],
                values[row],
                name,
            )
        if pa.types.is_floating(arrays[name].type) and (row := ambiguous_number(values, decimal_comma)) is not None:
            raise UsageError(f"{path}, row {numbers[row]}, column {name!r}: {ambiguity_message(values[row])}")
    dataset = dataset_from(pa.table(arrays))
    return RawData(dataset, str(path), lambda row: f"row {numbers[row]}", path.parent, decimal_comma=decimal_comma)


def _text_columns(present: list[str], names: ColumnNames) -> set[str | None]:
    return {find_name(name, present) for name in (names.domain, names.label, names.text or "text", names.image) if name}


def _first_non_number(values: list[str]) -> int | None:
    """The row of the first non-number in a column that mostly holds numbers."""
    given = [row for row, value in enumerate(values) if value.strip().lower() not in MISSING_NUMBER]
    words = [row for row in given if parse_number(values[row]) is None]
    return words[0] if 0 < 2 * len(words) < len(given) else None


def _typed(values: list[str]) -> pa.Array:
    """Numbers if every value is one. Leading zeros and very long digit runs mark identifiers, which stay text."""
    parsed: list[float | None] = []
    whole = True
    for value in map(str.strip, values):
        number = parse_number(value)
        if (number is None and value.lower() not in MISSING_NUMBER) or re.fullmatch(r"0[0-9]+|[0-9]{16,}", value):
            return pa.array(values, pa.string())
        whole = whole and (number is None or value.lstrip("+-").isdigit())
        parsed.append(number)
    if all(number is None for number in parsed):
        return pa.array(values, pa.string())
    return pa.array([n if n is None else int(n) for n in parsed]) if whole else pa.array(parsed, pa.float64())


def _read_workbook(path: Path, header_score: Any) -> list[Row]:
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


def _read_json(path: Path, names: ColumnNames) -> RawData:
    text = read_text(path)
    is_array = text.lstrip().startswith("[")
    records: dict[int, Any] = {}
    for number, line in enumerate([text] if is_array else re.split(r"\r\n|\n|\r", text), start=1):
        try:
            if line.strip():
                records.update(enumerate(json.loads(line), start=1) if is_array else [(number, json.loads(line))])
        except ValueError as error:
            raise UsageError(f"{path}, row {number}: not valid JSON ({error}). Write one object per line.") from None
    require(records, f"{path} is empty.")
    for number, record in records.items():
        require(isinstance(record, dict), f"{path}, row {number}: expected a JSON object, with a key for each column.")

    keys = list(dict.fromkeys(key for record in records.values() for key in record))
    as_text = _text_columns(keys, names)
    arrays = {}
    for key in keys:
        values = [record.get(key) for record in records.values()]
        if key in as_text and not any(isinstance(value, list | dict) for value in values):
            values = ["" if value is None or value != value else str(value) for value in values]
        try:
            arrays[key] = pa.array(values)
        except (pa.ArrowException, OverflowError) as error:
            raise UsageError(
                f"{path}: {key!r} holds values of several kinds ({error}). Use one kind in every row."
            ) from None
    numbers = list(records)
    return RawData(dataset_from(pa.table(arrays)), str(path), lambda row: f"row {numbers[row]}", path.parent)
