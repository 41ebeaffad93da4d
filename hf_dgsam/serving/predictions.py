"""A saved model's predictions, as the rows of a file."""

import csv
import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import datasets
from PIL import Image

from ..common.compat import selected_rows
from ..common.formatting import csv_cell
from ..common.outputs import writing
from ..common.types import Row
from ..data.readers.folders import MARK_OF_OUTPUT
from ..data.tables.columns import named_values
from ..data.tables.provenance import read_provenance
from ..errors import UsageError, require
from ..tasks.classes import RowClasses
from ..tasks.label_cells import SEPARATOR
from .model import SavedModel
from .new_data import NewDataCheck

AS_JSON = ("objects", "prediction")
"""The columns whose mappings a CSV file holds as JSON, as it does lists of words and tags."""


def row_numbers(dataset: datasets.Dataset) -> Sequence[int]:
    """A row keeps its place in the user's table, though others were skipped or are of other domains."""
    kept = selected_rows(dataset)
    return range(len(dataset)) if kept is None else kept.to_pylist()


def predict_rows(check: NewDataCheck, batch_size: int, coverage: float | None) -> Iterator[Row]:
    """With the data's own columns."""
    known, numbers = known_columns(check.dataset, has_sets=coverage is not None), row_numbers(check.dataset)
    for row, output in enumerate(check.predict(batch_size, coverage)):
        yield {"row": numbers[row], **{column: entries[row] for column, entries in known.items()}, **output}


def least_certain_first(saved: SavedModel, records: Iterable[Row]) -> list[Row]:
    task, outputs = saved.task, saved.outputs()
    if not isinstance(task, RowClasses):
        raise UsageError(f"A row has no certainty in {task.name}. Leave out least_certain_first.")
    return sorted(records, key=lambda each: -math.inf if each["prediction"] is None else task.certainty(each, outputs))


def known_columns(dataset: datasets.Dataset, has_sets: bool = False) -> dict[str, Sequence[object]]:
    """Every column that a table can hold. One with the name of an output gets the suffix `_original`."""
    first = [column for column in ("path", "image_path", "text", "domain", "label") if column in dataset.column_names]
    plain = [
        column
        for column in dict.fromkeys([*first, *dataset.column_names])
        if "binary" not in str(dataset.data.schema.field(column).type)
    ]
    values = {column: named_values(dataset, column, joined="words" not in plain) for column in plain}
    taken = r"(row|truncated)$|(prediction|score)(_|$)" + (r"|(lower|upper)$" if has_sets else "")
    own = {name: name_in_output(dataset, name) for name in plain}
    return {f"{new}_original" if re.match(taken, new) else new: values[name] for name, new in own.items()}


def name_in_output(dataset: datasets.Dataset, column: str) -> str:
    """A column that only the model knew as its label or domain keeps the user's name."""
    return str(read_provenance(dataset).get("names_in_output", {}).get(column, column))


def writing_predictions(path: Path) -> AbstractContextManager[Path]:
    require(path.suffix in (".csv", ".jsonl"), f"Cannot write {path}. Give a name that ends in .csv or .jsonl.")
    masks, other = f"{path.stem}_masks", path.with_suffix(".jsonl" if path.suffix == ".csv" else ".csv")
    require(
        not (other.exists() and path.with_name(masks).exists()), f"{masks} belongs to {other}. Choose another name."
    )
    return writing(path, [masks], replaces=None)


def write_predictions(records: Iterable[Row], path: Path) -> int:
    count = 0
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        for count, record in enumerate(records, start=1):
            if isinstance(record.get("prediction"), Image.Image):
                record["prediction"] = _save_mask(record, path)
            if path.suffix == ".jsonl":
                file.write(json.dumps(record, ensure_ascii=False, default=str) + "\n")
                continue
            if count == 1:
                writer.writerow(map(csv_cell, record))
            writer.writerow(csv_cell(_as_text(key, each, "words" in record)) for key, each in record.items())
    return count


def _as_text(column: str, value: object, has_words: bool) -> object:
    if column == "prediction_set" and isinstance(value, list):
        return SEPARATOR.join(value)
    is_json = (isinstance(value, dict) and column in AS_JSON) or (isinstance(value, list) and has_words)
    return json.dumps(value, ensure_ascii=not has_words) if is_json else value


def _save_mask(record: Row, table: Path) -> str:
    """In a folder beside the table, under its image's path if that stays inside. Returns its path from the table."""
    folder, image = table.with_name(f"{table.stem}_masks"), Path(record.get("path") or "/")
    path = folder / image.with_suffix(".png") if not image.anchor and ".." not in image.parts else None
    path = folder / f"row_{record['row']}.png" if path is None or path.exists() else path
    path.parent.mkdir(parents=True, exist_ok=True)
    (folder / MARK_OF_OUTPUT).touch()
    record["prediction"].save(path)
    return path.relative_to(table.parent).as_posix()
