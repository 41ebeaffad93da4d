"""A saved model's predictions, as the rows of a file."""

import csv
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets
from PIL import Image

from ...common.compat import selected_rows
from ...common.files import replacing
from ...common.formatting import csv_cell
from ...errors import require
from ...tables.columns import named_values
from .model import SavedModel

AS_JSON = ("objects", "prediction")
"""The columns whose mappings a CSV file holds as JSON, as it does lists of words and tags."""


def predict_rows(name: str, dataset: datasets.Dataset, batch_size: int) -> Iterator[dict[str, Any]]:
    known, kept = _known_columns(dataset), selected_rows(dataset)
    # A row keeps its place in the table, though others were skipped or are of other domains.
    numbers = range(len(dataset)) if kept is None else kept.to_pylist()
    for row, output in enumerate(SavedModel.load(name, dataset).predict(dataset, batch_size)):
        yield {"row": numbers[row], **{column: entries[row] for column, entries in known.items()}, **output}


def _known_columns(dataset: datasets.Dataset) -> dict[str, list[Any]]:
    """Every column that a table can hold. One with the name of an output gets the suffix `_original`."""
    first = [column for column in ("path", "image_path", "text", "domain", "label") if column in dataset.column_names]
    plain = [
        column
        for column in dict.fromkeys([*first, *dataset.column_names])
        if "binary" not in str(dataset.data.schema.field(column).type)
    ]
    values = {column: named_values(dataset, column, joined="words" not in plain) for column in plain}
    return {name + "_original" * bool(re.match(r"row$|(prediction|score)(_|$)", name)): values[name] for name in plain}


def write_predictions(records: Iterator[dict[str, Any]], path: Path) -> int:
    require(path.suffix in (".csv", ".jsonl"), f"Cannot write {path}. Give a name that ends in .csv or .jsonl.")
    require(not path.exists(), f"{path} exists. Delete it, or give another --output.")
    count = 0
    with replacing(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        for count, record in enumerate(records, start=1):
            if isinstance(record.get("prediction"), Image.Image):
                record["prediction"] = _save_mask(record, path, is_first=count == 1)
            if path.suffix == ".jsonl":
                file.write(json.dumps(record, ensure_ascii=False, default=str) + "\n")
                continue
            if count == 1:
                writer.writerow(map(csv_cell, record))
            writer.writerow(csv_cell(_as_text(key, each, "words" in record)) for key, each in record.items())
    return count


def _as_text(column: str, value: object, has_words: bool) -> object:
    is_json = (isinstance(value, dict) and column in AS_JSON) or (isinstance(value, list) and has_words)
    return json.dumps(value, ensure_ascii=not has_words) if is_json else value


def _save_mask(record: dict[str, Any], table: Path, is_first: bool) -> str:
    """In a folder beside the table, under its image's path if that stays inside. Returns its path from the table."""
    folder, image = table.with_name(f"{table.stem}_masks"), Path(record.get("path") or "/")
    require(not (is_first and folder.exists()), f"{folder} exists. Delete it, or give another --output.")
    path = folder / image.with_suffix(".png") if not image.anchor and ".." not in image.parts else None
    path = folder / f"row_{record['row']}.png" if path is None or path.exists() else path
    path.parent.mkdir(parents=True, exist_ok=True)
    record["prediction"].save(path)
    return path.relative_to(table.parent).as_posix()
